"""The Auto estimators beside bagged LightGBM: accuracy, intervals, time and size.

``python -m benchmarks.boosting [--seeds N ...] [--only NAME ...] [FILE ...]`` adds regression
tables of your own, Parquet or CSV, whose last column is the target.
"""

import argparse
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss
from sklearn.metrics import root_mean_squared_error as rmse
from sklearn.model_selection import train_test_split

from benchmarks import baseline, tables
from benchmarks.measure import report, timed
from kfc_dask import AutoCOBRAClassifier, AutoCOBRARegressor


def split(X, y, seed, classes=False):
    y = np.asarray(y)
    train, test = train_test_split(
        np.arange(len(y)), test_size=0.2, random_state=seed, stratify=y if classes else None
    )
    numbers = baseline.as_numbers(X)
    return (
        (X.iloc[train], y[train], X.iloc[test]),
        (numbers[train], y[train], numbers[test]),
        y[test],
    )


def megabytes(model):
    with tempfile.TemporaryDirectory() as folder:
        model.save(folder)
        return sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file()) / 1e6


def _stack_alone(model, Q):
    """The ridge stack, as it was before the metric's descent moved it."""
    return model.stack_(model.prediction_space(Q))[:, 0]


def regress(X, y, seed):
    (X, y, Q), numbers, truth = split(X, y, seed)
    model = AutoCOBRARegressor(random_state=seed)
    ours, guess = timed(lambda: model.fit(X, y).predict(Q))
    theirs, rival = timed(lambda: baseline.bagged(*numbers))
    size, some = megabytes(model), slice(20_000)
    low, high = model.predict_interval(Q[some], method="spread").T
    return {
        "LightGBM": rmse(truth, rival),
        "stack": rmse(truth, _stack_alone(model, Q)) / rmse(truth, rival),
        "Auto": rmse(truth, guess) / rmse(truth, rival),
        "coverage": np.mean((low <= truth[some]) & (truth[some] <= high)),
        "our seconds": ours,
        "its seconds": theirs,
        "MB": size,
    }


def classify(X, y, seed):
    (X, y, Q), numbers, truth = split(X, y, seed, classes=True)
    model = AutoCOBRAClassifier(random_state=seed)
    ours, shares = timed(lambda: model.fit(X, y).predict_proba(Q))
    theirs, rival = timed(lambda: baseline.bagged(*numbers, classes=True))
    happened = truth[:, None] == model.classes_
    brier, its_brier = (((p - happened) ** 2).sum(axis=1).mean() for p in (shares, rival))
    logs, its_logs = (log_loss(truth, p, labels=model.classes_) for p in (shares, rival))
    return {
        "rarest class": happened.mean(axis=0).min(),
        "its Brier": its_brier,
        "Brier": brier / its_brier,
        "its log loss": its_logs,
        "log loss": logs / its_logs,
        "our seconds": ours,
        "its seconds": theirs,
        "MB": megabytes(model),
    }


def compare_boosters(X, y, seed):
    _, numbers, truth = split(X, y, seed)
    theirs, rival = timed(lambda: baseline.bagged(*numbers))
    other, guess = timed(lambda: baseline.bagged(*numbers, booster=baseline.scikit_learn))
    ratio = rmse(truth, guess) / rmse(truth, rival)
    return {"scikit-learn": ratio, "our seconds": other, "its seconds": theirs}


def own_table(path):
    table = pd.read_parquet(path) if path.suffix == ".parquet" else pd.read_csv(path)
    return table.iloc[:, :-1], table.iloc[:, -1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--only", nargs="+", help="the tables to run")
    parser.add_argument("--boosters", action="store_true", help="run scikit-learn's as ours")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    warm = tables.RAW_REGRESSION["diabetes"]()
    AutoCOBRARegressor().fit(*warm).predict(warm[0])
    own = {path.stem: lambda path=path: own_table(path) for path in options.files}
    jobs = [(regress, own | tables.RAW_REGRESSION), (classify, tables.RAW_CLASSIFICATION)]
    for run, group in [(compare_boosters, jobs[0][1])] if options.boosters else jobs:
        for name in filter(lambda name: name in (options.only or group), group):
            X, y = group[name]()
            found = pd.DataFrame(run(X, y, seed) for seed in options.seeds)
            mean, worst = found.mean(), found.filter(["Auto", "Brier", "log loss"]).max()
            cells = [f"{key} {value:.5g}" for key, value in mean.items()]
            cells += [f"worst {key} {value:.4f}" for key, value in worst.items()]
            report(
                name,
                f"{len(y):,} rows",
                *cells,
                f"{mean['our seconds'] / mean['its seconds']:.2f}x",
            )


if __name__ == "__main__":
    main()
