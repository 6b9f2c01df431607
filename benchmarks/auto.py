"""The Auto estimators beside LightGBM and CatBoost: accuracy, time, and what each step adds.

``python -m benchmarks.auto FOLDER [--only NAME ...] [--seeds N ...] [--effort E] [--weekly T]``.
FOLDER has the tables that no package ships, as Parquet or CSV files with the target last.
"""

import argparse
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd

from benchmarks import quantiles, real_tables
from benchmarks.measure import cpu_timed, report
from kfc_dask import AutoCOBRAClassifier, AutoCOBRARegressor
from kfc_dask.auto.keyed import KeyedCorrection
from kfc_dask.auto.metric import MetricCorrection

# CatBoost takes minutes on a larger table.
_CATBOOST_ROWS = 50_000


def fitted(task, seed, effort="normal"):
    kind = AutoCOBRAClassifier if task.classifies else AutoCOBRARegressor
    return kind(random_state=seed, effort=effort, **task.arguments).fit(task.X, task.y)


def answers(model, task):
    return (model.predict_proba if task.classifies else model.predict)(task.queries)


def shortened_models(whole):
    """The model's steps up to each kind of correction."""
    steps = whole.combiner
    keyed = [each for each in steps.corrections if not isinstance(each, MetricCorrection)]
    unmixed = [
        replace(each, mixer=replace(each.mixer, boosters=[]))
        if isinstance(each, KeyedCorrection)
        else each
        for each in keyed
    ]
    for name, corrections in {"stack": [], "+ keyed sums": unmixed, "+ mix": keyed}.items():
        yield name, replace(whole, combiner=replace(steps, corrections=corrections))


def losses_of_steps(model, task):
    booster = np.asarray(model.prediction_space(task.queries))[:, : 2 if task.classifies else 1]
    if exposure := task.arguments.get("exposure"):
        booster = booster * task.queries[[exposure]].to_numpy()
    losses, whole = {"our booster": task.loss(booster.squeeze())}, model.model_
    for name, shortened in shortened_models(whole):
        model.model_ = shortened
        losses[name] = task.loss(answers(model, task))
    model.model_ = whole
    return losses


def is_share(name):
    """Such figures stand by themselves, and the others as ratios to LightGBM's."""
    return name.startswith(("covers", "worst quarter", "summary", "total"))


def compared(task, seed, efforts):
    """Losses and CPU seconds on one split, and how well the ranges hold."""
    is_counts = "exposure" in task.arguments
    rival = real_tables.tuned_poisson if is_counts else real_tables.boosted
    seconds, theirs = cpu_timed(lambda: rival(task, threads=1))
    found = {"LightGBM": task.loss(theirs), "LightGBM s": seconds}
    if len(task.y) < _CATBOOST_ROWS:
        found["CatBoost"] = task.loss(real_tables.catboost(task, threads=1))
    for effort in efforts:
        fitting, model = cpu_timed(lambda effort=effort: fitted(task, seed, effort))
        predicting, ours = cpu_timed(lambda model=model: answers(model, task))
        found |= {effort: task.loss(ours), f"{effort} s": fitting + predicting}
        if effort == efforts[0]:
            found |= losses_of_steps(model, task)
            of_ranges = quantiles.of_classifier if task.classifies else quantiles.of_regressor
            checks = {key: value for key, value in of_ranges(task, model).items() if is_share(key)}
            checks |= {"total": ours.sum() / task.truth.sum()} if is_counts else {}
    return found | checks


def weekly(name, folder):
    """Groceries with an update after each week, against LightGBM refitted each month."""
    task = real_tables.task(name, folder, seed=0)
    days = task.queries["transaction_timestamp"]
    days = (days - days.min()).dt.days.to_numpy()
    model, ours, theirs, seconds = fitted(task, seed=0), [], [], np.zeros(2)
    alone = task.loss(answers(model, task))
    for week in np.unique(days // 7):
        X, y = task.queries[days // 7 == week], task.truth[days // 7 == week]
        ours.append(model.predict(X))
        seconds[0] += cpu_timed(lambda X=X, y=y: model.update(X, y))[0]
    for month in np.unique(days // 30):
        known = days // 30 < month
        X, y = pd.concat([task.X, task.queries[known]]), np.append(task.y, task.truth[known])
        part = replace(task, X=X, y=y, queries=task.queries[days // 30 == month])
        took, guesses = cpu_timed(lambda part=part: real_tables.boosted(part, threads=1))
        theirs.append(guesses)
        seconds[1] += took * (month > 0)  # the first fit is counted on neither side
    report("Auto, left alone", f"{alone:.4f}")
    for name, each, took in zip(("Auto", "LightGBM"), (ours, theirs), seconds, strict=True):
        report(name, f"{task.loss(np.concatenate(each)):.4f}", f"{took:.1f} CPU s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--only", nargs="+", default=real_tables.NAMES, help="the tables to run")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--effort", nargs="+", default=["normal", "fast"])
    parser.add_argument("--weekly", help="groceries, or groceries-first-N: update it each week")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    warm_up = real_tables.task("diamonds", options.folder, seed=0)
    fitted(replace(warm_up, X=warm_up.X[:2000], y=warm_up.y[:2000]), seed=0).predict(warm_up.X[:9])
    if options.weekly:
        return weekly(options.weekly, options.folder)
    for name in options.only:
        splits = ((real_tables.task(name, options.folder, seed), seed) for seed in options.seeds)
        mean = pd.DataFrame(compared(*split, options.effort) for split in splits).mean()
        cells = [f"LightGBM {mean['LightGBM']:.5g} in {mean['LightGBM s']:.1f} s"]
        for key, value in mean.drop(["LightGBM", "LightGBM s"]).items():
            unit = mean["LightGBM s" if key.endswith(" s") else "LightGBM"]
            cells.append(f"{key} {value if is_share(key) else value / unit:.3f}")
        report(name, *cells)


if __name__ == "__main__":
    main()
