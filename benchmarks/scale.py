"""Jobs larger than memory on two workers of 1 GB, and their peak memory at a tenth of the rows."""

import tempfile

import zarr

from benchmarks import data
from benchmarks.measure import (
    in_new_process,
    limited_cluster,
    peak_megabytes,
    report,
    run_chosen,
    timed,
)
from kfc_dask import GradientCOBRA


def _job(folder, method, options):
    rows, queries = zarr.open_group(f"{folder}/rows"), zarr.open_group(f"{folder}/queries")
    with limited_cluster() as (_, workers_peak):
        model = GradientCOBRA(store=folder, random_state=0, **options)
        fit, _ = timed(lambda: model.fit(rows["X"], rows["y"], as_predictions=True))
        run, _ = timed(lambda: model.predict_to_zarr(queries["X"], f"{folder}/out", method))
        return fit, run, max(workers_peak(), peak_megabytes())


def measure(n, q, method="predict", **options):
    with tempfile.TemporaryDirectory() as folder:
        data.flights_like(f"{folder}/rows", n)
        data.flights_like(f"{folder}/queries", q)
        fit, run, peak = in_new_process(_job, folder, method, options)
    report(
        f"{method}, n = {n:,}, q = {q:,}", f"fit {fit:.1f} s", f"run {run:.1f} s", f"{peak:.0f} MB"
    )
    return peak


def many_rows():
    small, large = measure(10**6, 2000), measure(10**7, 2000)
    report("peak memory, ten times the calibration rows", f"{large / small:.2f}x")


def many_queries():
    small, large = measure(2000, 10**6), measure(2000, 10**7)
    report("peak memory, ten times the queries", f"{large / small:.2f}x")


def weights():
    measure(50_000, 20_000, "kernel_weights")


if __name__ == "__main__":
    run_chosen(many_rows, many_queries, weights)
