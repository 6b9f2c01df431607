"""Intervals, quantiles, sets and ``summary()`` of the Auto estimators on real tables.

``python -m benchmarks.quantiles FOLDER [--only NAME ...] [--seeds N ...] [--alone]`` takes the
tables of ``benchmarks.real_tables``. ``--alone`` leaves the peers out. The name ``memory`` measures
a worker's peak while it streams 99 quantiles.
"""

import argparse
import logging
import tempfile
import warnings
from dataclasses import replace

import dask.array as da
import lightgbm
import numpy as np
import pandas as pd
from mapie.regression import ConformalizedQuantileRegressor
from sklearn.model_selection import train_test_split

from benchmarks import real_tables
from benchmarks.measure import cpu_timed, limited_cluster, report
from kfc_dask import AutoCOBRAClassifier, AutoCOBRARegressor, GradientCOBRA

LEVELS, MANY, COVERAGE = np.array([0.05, 0.5, 0.95]), np.arange(1, 100) / 100, 0.9


def pinball(truth, quantiles):
    gaps = truth[:, None] - quantiles
    return float((gaps * (LEVELS - (gaps < 0))).mean())


def boosted_quantiles(task):
    """A LightGBM for each level, bagged as ours is. An exposure is one of its features."""
    task = replace(task, arguments={"split": "ordered"} if task.ordered else {})
    each = [real_tables.boosted(task, objective="quantile", alpha=level) for level in LEVELS]
    return np.sort(each, axis=0).T


def mapie_bounds(task):
    """Conformalised quantile regression. A tenth of the rows stops LightGBM and calibrates."""
    X, queries = real_tables.for_boosters(task)
    X_fit, X_stop, y_fit, y_stop = train_test_split(
        X, task.y, test_size=0.1, shuffle=not task.ordered, random_state=0
    )
    settings = {"n_estimators": 3000, "learning_rate": 0.05, "num_leaves": 63, "verbose": -1}
    settings |= {"subsample": 0.8, "subsample_freq": 1, "colsample_bytree": 0.8, "random_state": 0}
    low, middle, high = (
        lightgbm.LGBMRegressor(objective="quantile", alpha=level, n_jobs=0, **settings).fit(
            X_fit,
            y_fit,
            eval_set=[(X_stop, y_stop)],
            callbacks=[lightgbm.early_stopping(50, verbose=False)],
        )
        for level in LEVELS
    )
    mapie = ConformalizedQuantileRegressor([low, high, middle], COVERAGE, prefit=True)
    return np.sort(mapie.conformalize(X_stop, y_stop).predict_interval(queries)[1][..., 0], axis=1)


def covered(truth, bounds):
    return (bounds[:, 0] <= truth) & (truth <= bounds[:, 1])


def of_regressor(task, model):
    seconds, _ = cpu_timed(lambda: model.predict_interval(task.queries[:1]))
    frame = model.predict_frame(task.queries, interval=COVERAGE, quantiles=LEVELS).to_numpy()
    guesses, bounds, quantiles = frame[:, 0], frame[:, 1:3], frame[:, 3:]
    hits = covered(task.truth, bounds)
    found = {
        "covers": hits.mean(),
        "worst fifth by prediction": min(map(np.mean, np.array_split(hits[guesses.argsort()], 5))),
        "width": np.ptp(bounds, axis=1).mean(),
        "pinball": pinball(task.truth, quantiles),
        "first call, CPU seconds": seconds,
    }
    if task.ordered:
        found["worst quarter in time"] = min(map(np.mean, np.array_split(hits, 4)))
    stated = model.summary().iloc[-1]["deviance" if "exposure" in task.arguments else "rmse"]
    return found | {"summary over test": stated / task.loss(guesses)}


def against_peers(task, ours):
    bounds = mapie_bounds(task)
    return {
        "pinball over LightGBM's": ours["pinball"] / pinball(task.truth, boosted_quantiles(task)),
        "MAPIE covers": covered(task.truth, bounds).mean(),
        "width over MAPIE's": ours["width"] / np.ptp(bounds, axis=1).mean(),
    }


def of_classifier(task, model):
    sets, stated = model.predict_set(task.queries, COVERAGE), model.summary().iloc[-1]["log_loss"]
    found = {
        f"covers class {label}": sets[task.truth == label, place].mean()
        for place, label in enumerate(model.classes_)
    }
    return found | {
        "set size": sets.sum(axis=1).mean(),
        "summary over test": stated / task.loss(model.predict_proba(task.queries)),
    }


def measured(task, seed, with_peers):
    kind = AutoCOBRAClassifier if task.classifies else AutoCOBRARegressor
    model = kind(random_state=seed, **task.arguments)
    seconds, _ = cpu_timed(lambda: model.fit(task.X, task.y))
    found = (of_classifier if task.classifies else of_regressor)(task, model)
    if with_peers and not task.classifies:
        found |= against_peers(task, found)
    return found | {"fit, CPU seconds": seconds}


def memory():
    rng = np.random.default_rng(0)
    P = rng.normal(size=(10_000, 1)) + 0.3 * rng.normal(size=(10_000, 6))
    model = GradientCOBRA(random_state=0).fit(
        P, P.mean(axis=1) + rng.normal(size=len(P)), as_predictions=True
    )
    model.predict_quantiles(P[:1], MANY)
    for queries in (100_000, 1_000_000):
        Q = da.random.default_rng(0).normal(size=(queries, 6), chunks=(50_000, 6))
        with tempfile.TemporaryDirectory() as folder, limited_cluster("1GB") as (_, peak):
            model.predict_to_zarr(Q, f"{folder}/q.zarr", "predict_quantiles", quantiles=MANY)
            report(f"99 quantiles of {queries:,} queries", f"a worker's peak {peak():.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="where the tables' files lie")
    parser.add_argument("--only", nargs="+", default=[*real_tables.NAMES, "memory"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--alone", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)  # MAPIE reports each crossing of its quantiles
    for name in options.only:
        if name == "memory":
            memory()
            continue
        tasks = ((real_tables.task(name, options.folder, seed), seed) for seed in options.seeds)
        found = pd.DataFrame(measured(task, seed, not options.alone) for task, seed in tasks)
        report(name, f"mean of {len(found)} seeds", "range")
        for key, values in found.items():
            report(key, f"{values.mean():.4g}", f"{values.min():.4g} to {values.max():.4g}")


if __name__ == "__main__":
    main()
