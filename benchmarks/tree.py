"""The tree beside the exact sum: its speed, and its deviation on every query that is checked."""

import numpy as np
import zarr
from scipy.spatial import cKDTree
from sklearn.metrics import root_mean_squared_error as rmse

from benchmarks import data
from benchmarks.measure import report, run_chosen, timed, versus
from benchmarks.promise import deviation
from kfc_dask import GradientCOBRA


def fitted(P, y, **options):
    return GradientCOBRA(random_state=0, **options).fit(P, y, as_predictions=True)


def compare(name, P, y, Q, truth=None, checked=100_000, **options):
    """The exact sum runs on the first ``checked`` queries, and its time is scaled to all."""
    fit, tree = timed(lambda: fitted(P, y, algorithm="tree", **options))
    exact = fitted(P, y, **options | {"bandwidth_list": [tree.bandwidth_]})
    fast, found = timed(lambda: tree.predict(Q), 3)
    slow, expected = timed(lambda: exact.predict(Q[:checked]))
    slow, found = slow * len(Q) / len(expected), found[:checked]
    rms, worst = deviation(tree, Q, found, expected)
    loss = truth is not None and rmse(truth[:checked], found) / rmse(truth[:checked], expected) - 1
    report(
        f"{name}, n = {len(P):,}, q = {len(Q):,}",
        f"fit {fit:.1f} s ({tree.algorithm_})",
        f"{fast:.2f} s against {slow:.1f} s",
        f"{slow / fast:.0f}x",
        f"RMS {rms:.2%}, worst {worst:.1%}",
        f"test RMSE {loss:+.3%}" if loss else "-",
    )
    return tree


def speed():
    P, y, Q, truth = data.split(*data.flights()[:2], 200_000)
    fitted(P[:60_000], y[:60_000], algorithm="tree")
    tree = compare("flights", P, y, Q, truth)
    seconds, exact = timed(lambda: fitted(P, y))
    losses = [rmse(truth, tree.predict(Q)), rmse(truth, exact.predict(Q))]
    report(
        "the same, tuned exactly", f"fit {seconds:.1f} s", f"tree {losses[0] / losses[1] - 1:+.3%}"
    )
    P, y, _ = data.friedman(300_000)
    compare("Friedman 1", *data.split(P, y, 200_000))


def _flights_like(rows, seed):
    group = zarr.open_group(data.flights_like({}, rows, seed, data.RIPPLE))
    return group["X"][:], group["y"][:]


def two_million():
    (P, y), (Q, truth) = _flights_like(2 * 10**6, 0), _flights_like(10**6, 1)
    fitted(P[:60_000], y[:60_000], algorithm="tree").neighbors(Q[:1000], k=10)
    tree, Q = compare("flights-like", P, y, Q, truth, checked=4000), Q[:200_000]
    mine, found = timed(lambda: tree.neighbors(Q, k=10), 2)
    build, index = timed(lambda: cKDTree(P))
    other, (_, expected) = timed(lambda: index.query(Q, k=10, workers=-1), 2)
    assert np.array_equal(np.sort(found[0], axis=1), np.sort(expected, axis=1))
    versus(f"neighbors(k=10), q = {len(Q):,}", mine, f"cKDTree, built in {build:.1f} s,", other)


def learned_space():
    """Auto's own sum: a kernel mean of residuals with its prior, in units of the kernel."""
    P, y, Q = data.learned_like(2 * 10**6, 100_000)
    unit = fitted(P, y, bandwidth_list=[1], max_validation_rows=10).normalize_constant_
    prior = {"prior": data.learned_flights()[2]}
    options = {"aggregator": "residual_mean", "aggregator_params": prior}
    name = f"flights' learned space, {P.shape[1]} columns"
    compare(name, P, y, Q, checked=2000, bandwidth_list=[1 / unit], **options)


def awkward_data():
    for name, table in data.awkward_flights().items():
        compare(name, *table)


if __name__ == "__main__":
    run_chosen(speed, two_million, learned_space, awkward_data)
