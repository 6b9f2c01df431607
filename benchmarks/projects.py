"""Groups, time order, updates and weights: ``python -m benchmarks.projects [PART ...]``."""

import tempfile
import warnings

import dask.array as da
import numpy as np
from sklearn.datasets import make_friedman1
from sklearn.metrics import root_mean_squared_error as rmse

import kfc_dask
from benchmarks import baseline
from benchmarks.measure import limited_cluster, report, run_chosen, timed
from kfc_dask import AutoCOBRARegressor, GradientCOBRA
from kfc_dask.flights import raw_flights


def _near_copies(groups, copies, seed):
    """Friedman's first law. A group's noise of 2 is shared by its rows, which differ a little."""
    rng, (X, y) = np.random.default_rng(seed), make_friedman1(groups, 5, noise=2, random_state=seed)
    group = rng.permutation(np.repeat(np.arange(groups), copies))
    noise = rng.normal(size=(len(group), 6))
    return X[group] + 0.002 * noise[:, :5], y[group] + 0.1 * noise[:, 5], group


def _covered(bounds, truth):
    return np.mean((bounds[:, 0] <= truth) & (truth <= bounds[:, 1]))


def groups():
    for seed in range(3):
        (X, y, group), (Q, truth, _) = _near_copies(1000, 10, seed), _near_copies(5000, 1, 9 + seed)
        model = GradientCOBRA(cross_fit=5, random_state=seed)
        without, given = (
            _covered(model.fit(X, y, groups=g).predict_interval(Q), truth) for g in (None, group)
        )
        auto = AutoCOBRARegressor(random_state=seed).fit(X, y, groups=group)
        ratio = rmse(truth, auto.predict(Q)) / rmse(truth, auto.stack_(auto.prediction_space(Q)))
        cover = f"covers {without:.1%} without groups, {given:.1%} with"
        its = f"Auto covers {_covered(auto.predict_interval(Q), truth):.1%}"
        report(f"seed {seed}", cover, f"Auto {ratio:.4f} of its stack ({auto.metric_kind_})", its)


def days():
    X, y = raw_flights()
    X = X.sort_values(["month", "day"], kind="stable")
    y, month, day = (
        y[X.index].to_numpy(),
        X["month"].to_numpy(),
        (100 * X["month"] + X["day"]).to_numpy(),
    )
    past, model = month <= 6, AutoCOBRARegressor(split="ordered", random_state=0)
    fit, _ = timed(lambda: model.fit(X[past], y[past], groups=day[past]))
    report(f"fit on {past.sum():,} flights", f"{fit:.0f} s", model.metric_kind_)
    # Calibrating takes seconds after each update, so intervals are asked for on every eighth day.
    later = np.unique(day[~past])
    checked = np.isin(day, later[::8])
    guesses, bounds, updating = (
        [model.predict(X[~past])],
        [model.predict_interval(X[checked], method="spread")],
        0.0,
    )
    for today in (day == each for each in later):
        guesses.append(model.predict(X[today]))
        bounds += [model.predict_interval(X[today], method="spread")] if checked[today][0] else []
        updating += timed(lambda today=today: model.update(X[today], y[today]))[0]
    for name, parts in {"left alone": slice(1), "updated daily": slice(1, None)}.items():
        error = rmse(y[~past], np.concatenate(guesses[parts]))
        report(
            name,
            f"RMSE {error:.3f}",
            f"covers {_covered(np.concatenate(bounds[parts]), y[checked]):.1%}",
        )
    report("an update", f"{updating / len(later):.2f} s")
    numbers = baseline.as_numbers(X)
    seconds, rival = timed(
        lambda: [
            baseline.latest_stopped(numbers[month < m], y[month < m], numbers[month == m])
            for m in range(7, 13)
        ]
    )
    report(
        "LightGBM, refitted monthly",
        f"RMSE {rmse(y[~past], np.concatenate(rival)):.3f}",
        f"{seconds:.0f} s",
    )


def _predictions(rows, seed=0):
    """Six noisy predictions of a signal, a target, weights, and groups of ten scattered rows."""
    rng, chunk = da.random.default_rng(seed), 250_000
    signal = 3 * rng.normal(size=rows, chunks=chunk)
    P = signal[:, None] + rng.normal(size=(rows, 6), chunks=(chunk, 6)) * np.linspace(0.3, 1, 6)
    y = signal + da.sin(signal) + 0.5 * rng.normal(size=rows, chunks=chunk)
    return (
        P,
        y,
        rng.uniform(0.1, 2, rows, chunks=chunk),
        da.arange(rows, chunks=chunk) % (rows // 10),
    )


def _stored(arrays, folder):
    return [
        da.to_zarr(a, f"{folder}/{i}.zarr") or da.from_zarr(f"{folder}/{i}.zarr")
        for i, a in enumerate(arrays)
    ]


def _time_updates(rows, algorithm):
    with tempfile.TemporaryDirectory() as folder, limited_cluster("2GB"):
        P, y = _stored(_predictions(rows)[:2], folder)
        model = GradientCOBRA(algorithm=algorithm, store=f"{folder}/store", random_state=0)
        fit, _ = timed(lambda: model.fit(P, y, as_predictions=True))
        model.set_params(store=None).save(f"{folder}/model")
        times, (load, model) = [], timed(lambda: kfc_dask.load(f"{folder}/model"))
        for turn in range(5):
            new = [array.compute() for array in _predictions(10_000, turn + 1)[:2]]
            times.append(timed(lambda new=new: model.update(*new).save(f"{folder}/model"))[0])
    update = np.median(times)
    cells = (
        f"fit {fit:.0f} s",
        f"update and save {update:.3f} s",
        f"{update / fit:.2%}",
        f"load {load:.2f} s",
    )
    report(f"{rows:,} rows, {model.algorithm_}", *cells)
    return update


def updates():
    small, large = (_time_updates(rows, "tree") for rows in (500_000, 5_000_000))
    report("5 million against 500,000", f"{large / small:.2f}x")


def costs():
    with tempfile.TemporaryDirectory() as folder:
        P, y, weights, group = _stored(_predictions(10_000_000), folder)
        plain = None
        for name, given in {
            "plain": {},
            "weights": {"sample_weight": weights},
            "groups": {"groups": group},
        }.items():
            with limited_cluster("1GB") as (_, peak):
                model = GradientCOBRA(
                    store=f"{folder}/{name}", max_validation_rows=2000, random_state=0
                )
                fit, _ = timed(
                    lambda m=model, given=given: m.fit(P, y, as_predictions=True, **given)
                )
                predict, _ = timed(lambda m=model: m.predict(P[:2000].compute()))
                found = np.array([fit, predict, peak()])
            plain = found if plain is None else plain
            cells = zip(
                ("fit {:.1f} s", "predict {:.1f} s", "{:.0f} MB"), found, found / plain, strict=True
            )
            report(name, *(f"{text.format(value)} ({ratio:.2f}x)" for text, value, ratio in cells))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    run_chosen(groups, days, updates, costs)
