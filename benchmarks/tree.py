"""The tree beside the exact sum: its speed, and its deviation on every query that is checked."""

import tempfile

import numpy as np
import zarr
from sklearn.metrics import root_mean_squared_error as rmse

from benchmarks import data
from benchmarks.measure import limited_cluster, peak_megabytes, report, run_chosen, timed
from kfc_dask import GradientCOBRA


def fitted(P, y, **options):
    return GradientCOBRA(random_state=0, **options).fit(P, y, as_predictions=True)


def compare(name, P, y, Q, truth=None, checked=100_000):
    """The exact sum runs on the first ``checked`` queries, and its time is scaled to all."""
    fit, tree = timed(lambda: fitted(P, y, algorithm="tree"))
    exact = fitted(P, y, bandwidth_list=[tree.bandwidth_])
    fast, found = timed(lambda: tree.predict(Q), 3)
    slow, expected = timed(lambda: exact.predict(Q[:checked]))
    slow, found = slow * len(Q) / len(expected), found[:checked]
    errors = np.abs(found - expected) / np.sqrt(tree.optimization_outputs_["score"])
    loss = truth is not None and rmse(truth[:checked], found) / rmse(truth[:checked], expected) - 1
    report(
        f"{name}, n = {len(P):,}, q = {len(Q):,}",
        f"fit {fit:.1f} s ({tree.algorithm_})",
        f"{fast:.2f} s against {slow:.1f} s",
        f"{slow / fast:.0f}x",
        f"RMS {np.sqrt(np.mean(errors**2)):.2%}, worst {errors.max():.1%}",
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


def two_million():
    compare("Friedman 1", *data.split(*data.friedman(2_100_000)[:2], 2_000_000), checked=10_000)


def awkward_data():
    for name, table in data.awkward_flights().items():
        compare(name, *table)


def ten_million():
    with tempfile.TemporaryDirectory() as folder:
        rows = zarr.open_group(data.flights_like(f"{folder}/rows", 10**7))
        queries = zarr.open_group(data.flights_like(f"{folder}/queries", 10**7, seed=1))
        with limited_cluster("2GB") as (_, peak):
            fit, model = timed(lambda: fitted(rows["X"], rows["y"], algorithm="tree", store=folder))
            run, _ = timed(lambda: model.predict_to_zarr(queries["X"], f"{folder}/out"))
            report(
                f"n = q = 10 million ({model.algorithm_})",
                f"fit {fit:.0f} s, predict {run:.0f} s",
                f"workers {peak():.0f} MB, client {peak_megabytes():.0f} MB",
                f"measured at fit {model.approximation_error_:.2%}",
            )


if __name__ == "__main__":
    run_chosen(ten_million, speed, two_million, awkward_data)
