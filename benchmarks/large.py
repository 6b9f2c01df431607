"""The tree from Zarr into Zarr on two workers of 2 GB: ``python -m benchmarks.large [ROWS ...]``.

Each size is fitted, and then predicts as many queries, but at least ten million.
"""

import sys
import tempfile

import zarr
from joblib import Parallel, delayed

from benchmarks import data
from benchmarks.measure import in_new_process, limited_cluster, peak_megabytes, report, timed
from benchmarks.promise import deviation
from kfc_dask import GradientCOBRA

FEWEST_QUERIES = 10**7


def run(size):
    with tempfile.TemporaryDirectory() as folder:
        jobs = (
            delayed(data.flights_like)(f"{folder}/{seed}", count, seed, data.RIPPLE)
            for seed, count in enumerate([size, max(size, FEWEST_QUERIES)])
        )
        rows, queries = map(zarr.open_group, Parallel(2, backend="threading")(jobs))
        model = GradientCOBRA(algorithm="tree", store=f"{folder}/store", random_state=0)
        with limited_cluster("2GB") as (_, peak):
            fit, _ = timed(lambda: model.fit(rows["X"], rows["y"], as_predictions=True))
            report(f"n = {size:,}", f"fit {fit:.0f} s", f"workers so far {peak():.0f} MB")
            predict, output = timed(lambda: model.predict_to_zarr(queries["X"], f"{folder}/out"))
            workers, client = peak(), peak_megabytes()
            rms, worst = deviation(model, queries["X"][:1000], output[:1000])
    report(
        f"n = {size:,}",
        f"{output.shape[0]:,} queries {predict:.0f} s",
        f"workers {workers:.0f} MB, client {client:.0f} MB",
        f"RMS {rms:.2%}, worst {worst:.1%}",
        f"RMSE {model.optimization_outputs_['score'] ** 0.5:.2f}",
    )
    return predict / output.shape[0], fit + predict, workers


if __name__ == "__main__":
    sizes = list(map(int, sys.argv[1:])) or [200_000, 10**7]
    found = [in_new_process(run, size) for size in sizes]
    for size, before, after in zip(sizes[1:], found, found[1:], strict=False):
        ratios = zip(("a query", "fit and predict", "memory"), before, after, strict=True)
        report(f"n = {size:,} against the last", *(f"{name} {b / a:.2f}x" for name, a, b in ratios))
