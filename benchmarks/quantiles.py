"""Quantiles, intervals and sets of the Auto estimators, beside three peers.

``python -m benchmarks.quantiles [--seeds N ...] [--only NAME ...] [--alone] [FILE ...]`` adds
tables of your own, whose last column is the target. The names ``sets`` and ``memory`` are those
two measurements. ``--alone`` leaves the peers out.
"""

import argparse
import logging
import tempfile
import warnings
from pathlib import Path

import dask.array as da
import lightgbm
import numpy as np
import pandas as pd
from mapie.regression import ConformalizedQuantileRegressor
from quantile_forest import RandomForestQuantileRegressor
from sklearn.model_selection import train_test_split

from benchmarks import tables
from benchmarks.boosting import megabytes, own_table, split
from benchmarks.measure import limited_cluster, report, timed
from kfc_dask import AutoCOBRAClassifier, AutoCOBRARegressor, GradientCOBRA

LEVELS, MANY = np.array([0.05, 0.5, 0.95]), np.arange(1, 100) / 100


def _pinball(truth, quantiles):
    gaps = truth[:, None] - quantiles
    return float((gaps * (LEVELS - (gaps < 0))).mean())


def _lightgbm(level, X, y, X_stop, y_stop):
    model = lightgbm.LGBMRegressor(objective="quantile", alpha=level, random_state=0, verbose=-1)
    model.set_params(n_estimators=3000, learning_rate=0.05, num_leaves=63)
    model.set_params(subsample=0.8, subsample_freq=1, colsample_bytree=0.8)
    stopping = lightgbm.early_stopping(50, verbose=False)
    return model.fit(X, y, eval_set=[(X_stop, y_stop)], callbacks=[stopping])


def _peers(X, y, Q, truth, seed):
    """A tenth of the rows stops LightGBM's three models, and calibrates MAPIE around them."""
    X_fit, X_stop, y_fit, y_stop = train_test_split(X, y, test_size=0.1, random_state=seed)
    seconds, (low, middle, high) = timed(
        lambda: [_lightgbm(level, X_fit, y_fit, X_stop, y_stop) for level in LEVELS]
    )
    boosted = np.sort([model.predict(Q) for model in (low, middle, high)], axis=0).T
    mapie = ConformalizedQuantileRegressor([low, high, middle], confidence_level=0.9, prefit=True)
    bounds = mapie.conformalize(X_stop, y_stop).predict_interval(Q)[1][..., 0]
    forest = RandomForestQuantileRegressor(
        100,
        min_samples_leaf=5,
        max_samples_leaf=None,
        max_features=1 / 3,
        n_jobs=-1,
        random_state=0,
    )
    forest.set_params(max_samples=min(len(y), 60_000))
    return {
        "LightGBM": _pinball(truth, boosted),
        "its seconds": seconds,
        "forest": _pinball(truth, forest.fit(X, y).predict(Q, LEVELS.tolist())),
        "MAPIE covers": np.mean((bounds[:, 0] <= truth) & (truth <= bounds[:, 1])),
        "MAPIE width": np.mean(np.abs(bounds[:, 1] - bounds[:, 0])),
    }


def regress(X, y, seed, with_peers):
    (X, y, Q), (numbers, _, their_Q), truth = split(X, y, seed)
    Q, their_Q, truth = Q[:20_000], their_Q[:20_000], truth[:20_000]
    fit, model = timed(lambda: AutoCOBRARegressor(random_state=seed).fit(X, y))
    first, _ = timed(lambda: model.predict_quantiles(Q[:1], LEVELS))
    plain, guess = timed(lambda: model.predict(Q))
    many, quantiles = timed(lambda: model.predict_quantiles(Q, MANY))
    low, high = model.predict_interval(Q).T
    covered, fifths = (low <= truth) & (truth <= high), np.array_split(np.argsort(guess), 5)
    found = {
        "pinball": _pinball(truth, quantiles[:, [4, 49, 94]]),
        "covers": covered.mean(),
        "below": np.mean(truth < low),
        "above": np.mean(truth > high),
        "worst fifth": min(covered[fifth].mean() for fifth in fifths),
        "width": np.mean(high - low),
        "fit seconds": fit,
        "first call": first,
        "99 against predict": many / plain,
        "MB": megabytes(model),
    }
    if with_peers:
        found |= _peers(numbers, y, their_Q, truth, seed)
        found["against LightGBM"] = found["pinball"] / found["LightGBM"]
        found["against the forest"] = found["pinball"] / found["forest"]
        found["against MAPIE"] = found["width"] / found["MAPIE width"]
    return found


def sets(seeds):
    X, y = tables.RAW_CLASSIFICATION["cancelled-flights"]()
    for seed in seeds:
        (X_fit, y_fit, Q), _, truth = split(X, y, seed, classes=True)
        model = AutoCOBRAClassifier(random_state=seed).fit(X_fit, y_fit)
        for per_class in (False, True):
            found, cells = model.predict_set(Q, 0.9, per_class), []
            for place, label in enumerate(model.classes_):
                own = found[truth == label, place]
                cells.append(
                    f"{label}: {own.mean():.1%} of {len(own):,} (± {0.3 / len(own) ** 0.5:.1%})"
                )
            report(
                f"seed {seed}, per_class={per_class}",
                *cells,
                f"size {found.sum(axis=1).mean():.2f}",
            )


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
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--only", nargs="+", help="the tables to run")
    parser.add_argument("--alone", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)  # MAPIE reports each crossing of its quantiles
    group = {path.stem: lambda path=path: own_table(path) for path in options.files}
    group |= {"rain": tables.rain} | {n: tables.RAW_REGRESSION[n] for n in ("diamonds", "flights")}
    for name in options.only or [*group, "sets", "memory"]:
        if name not in group:
            {"sets": lambda: sets(options.seeds), "memory": memory}[name]()
            continue
        X, y = group[name]()
        found = pd.DataFrame(regress(X, y, seed, not options.alone) for seed in options.seeds)
        report(name, f"{len(y):,} rows")
        for key, values in found.items():
            report(key, f"{values.mean():.5g}", f"{values.min():.5g} to {values.max():.5g}")


if __name__ == "__main__":
    main()
