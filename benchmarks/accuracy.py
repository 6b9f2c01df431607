"""Accuracy beside stacking and the best base model, and the coverage of intervals.

``python -m benchmarks.accuracy [FILE.csv:TARGET ...]`` adds regression tables of your own.
"""

import sys
import warnings
from functools import partial
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
from sklearn.ensemble import StackingClassifier, StackingRegressor
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.metrics import root_mean_squared_error as rmse

from benchmarks import tables
from benchmarks.measure import report
from kfc_dask import AutoCOBRAClassifier, CombinedClassifier, GradientCOBRA
from kfc_dask.estimators import classifier, gradient
from kfc_dask.pool.specs import resolve_estimators

SEEDS, TRAINING_ROWS, TEST_ROWS = range(5), 5000, 10_000


def _split(X, y, seed):
    """80/20, each capped. Every method gets the same rows, and no budget bites below the cap."""
    order, cut = np.random.default_rng(seed).permutation(len(y)), int(0.8 * len(y))
    train, test = order[:cut][:TRAINING_ROWS], order[cut:][:TEST_ROWS]
    return X[train], y[train], X[test], y[test]


def _pool(kind, task, seed):
    return list(resolve_estimators(kind.DEFAULT_POOL, None, task, seed).items())


def _intervals(model, Q, truth):
    """Coverage overall and by quintile, and the width over that of a constant conformal band."""
    low, high = model.predict_interval(Q).T
    inside = ((low <= truth) & (truth <= high))[np.argsort(low + high)]
    held_out = GradientCOBRA(aggregator="residual_mean", bandwidth_list=[model.bandwidth_])
    P, y, errors = model.Y_l_norm_ / model.normalize_constant_, model.y_l_, []
    for train, test, _ in model.cv_folds_:
        held_out.norm_constant = 30 * np.abs(y[train]).max() / np.abs(y).max()  # the same scale
        errors += list(
            held_out.fit(P[train], y[train], as_predictions=True).predict(P[test]) - y[test]
        )
    constant = 2 * np.quantile(np.abs(errors), 0.9)
    quintiles = {f"quintile {i}": part.mean() for i, part in enumerate(np.array_split(inside, 5))}
    return {"coverage": inside.mean(), "width": np.mean(high - low) / constant} | quintiles


def _regress(X, y, seed):
    warnings.simplefilter("ignore")
    large, (X, y, Q, truth) = len(y) > 20_000, _split(X, y, seed)
    pool = _pool(gradient, "regressor", seed)
    stacking = StackingRegressor(pool, RidgeCV()).fit(X, y)
    ours = GradientCOBRA(pool, aggregator="residual_mean", cross_fit=5, random_state=seed).fit(X, y)
    P, out_of_fold = stacking.transform(Q), ours.Y_l_norm_ / ours.normalize_constant_
    weighted = GradientCOBRA(random_state=seed).fit(out_of_fold, y, as_predictions=True)
    guesses = dict(zip(dict(pool), P.T, strict=True)) | {
        "stacking": stacking.final_estimator_.predict(P),
        "default": GradientCOBRA(pool, random_state=seed).fit(X, y).predict(Q),
        "weighted_mean": weighted.predict(P),
        "residual_mean": ours.predict(Q),
    }
    errors = {name: rmse(truth, guess) for name, guess in guesses.items()}
    return errors | (_intervals(ours, Q, truth) if large else {})


def _cover(X, y, seed):
    X, y, Q, truth = _split(X, y, seed)
    model = GradientCOBRA(aggregator="residual_mean", random_state=seed).fit(X, y)
    return _intervals(model, Q, truth)


def _report_intervals(name, found):
    worst = found.filter(like="quintile").min()
    cover = f"cover {found['coverage']:.1%}", f"worst quintile {worst:.1%}"
    report(f"90% intervals, {name}", *cover, f"width {found['width']:.2f} of constant")


def _classify(X, y, seed):
    warnings.simplefilter("ignore")
    (X, y, Q, truth), pool = _split(X, y, seed), _pool(classifier, "classifier", seed)
    models = {
        "stacking": StackingClassifier(pool),
        "labels": CombinedClassifier(pool, cross_fit=5, random_state=seed),
        "probabilities": CombinedClassifier(
            pool, response="predict_proba", cross_fit=5, random_state=seed
        ),
        "Auto": AutoCOBRAClassifier(n_jobs=1, random_state=seed),
    }
    happened = truth[:, None] == np.unique(y)
    errors = {name: model.fit(X, y).predict_proba(Q) - happened for name, model in models.items()}
    # Stacking sees the SVC's margins, and our space only its label. This is stacking without them.
    soft = models["probabilities"]
    same_space = LogisticRegression(max_iter=1000).fit(soft.pred_l_, y)
    errors["same space"] = same_space.predict_proba(soft.prediction_space(Q)) - happened
    return {name: (error**2).sum(axis=1).mean() for name, error in errors.items()}


def _means(run, X, y):
    return pd.DataFrame(joblib.Parallel(-1)(joblib.delayed(run)(X, y, s) for s in SEEDS)).mean()


def main(extra):
    own = {
        Path(p).stem: partial(tables.from_csv, p, t) for p, t in (e.rsplit(":", 1) for e in extra)
    }
    ours = ["default", "weighted_mean", "residual_mean"]
    report("table", "rows", "best base", "stacking", *ours, "against stacking", "against the best")
    for name, load in (tables.REGRESSION | own).items():
        X, y = load()
        found = _means(_regress, X, y)
        best, last = found[gradient.DEFAULT_POOL].min(), found["residual_mean"]
        errors = (f"{error:.4g}" for error in [best, *found[["stacking", *ours]]])
        report(
            name,
            f"{len(y):,}",
            *errors,
            *(f"{last / e - 1:+.2%}" for e in (found["stacking"], best)),
        )
        if "coverage" in found:
            _report_intervals(f"{name}, cross_fit=5", found)
            _report_intervals(f"{name}, default split", _means(_cover, X, y))
    classifiers()


def classifiers():
    ours = "labels", "probabilities", "Auto", "stacking on our space"
    report("table", "stacking", *ours, "probabilities against stacking")
    for name, load in tables.CLASSIFICATION.items():
        found = _means(_classify, *load())
        change = f"{found['probabilities'] / found['stacking'] - 1:+.2%}"
        report(name, *(f"{score:.4f}" for score in found), change)


if __name__ == "__main__":
    main(sys.argv[1:])
