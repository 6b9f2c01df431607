"""Fit GradientCOBRA on Dask arrays and stream its predictions into Zarr."""

import sys
import tempfile

import dask.array as da
from distributed import Client
from sklearn.datasets import make_friedman1

from kfc_dask import GradientCOBRA, format_score


def main(rows):
    X, y = make_friedman1(rows, noise=1.0, random_state=0)
    X, y, cut = da.from_array(X, (10_000, -1)), da.from_array(y, 10_000), int(0.8 * rows)

    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with Client(**local), tempfile.TemporaryDirectory() as folder:
        model = GradientCOBRA(random_state=0).fit(X[:cut], y[:cut])
        stored = model.predict_to_zarr(X[cut:], f"{folder}/predictions.zarr")
        rmse = da.sqrt(((da.from_zarr(stored) - y[cut:]) ** 2).mean()).compute()
    print(f"bandwidth {model.bandwidth_:.3g}, test RMSE {format_score(rmse)}")


if __name__ == "__main__":  # workers import this file
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 50_000)
