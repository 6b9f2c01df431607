"""Tune the chunk sizes of a prediction job on a local cluster, then run it."""

import sys
import tempfile

import dask.array as da

from kfc_dask import GradientCOBRA, connect, tune_chunks


def main(rows):
    rng = da.random.default_rng(0)
    y = rng.normal(size=rows, chunks=50_000)
    P = y[:, None] + rng.normal(0, 0.5, size=(rows, 4), chunks=(50_000, 4))

    with connect(), tempfile.TemporaryDirectory() as folder:
        model = GradientCOBRA(max_calibration_rows=50_000).fit(P, y, as_predictions=True)
        tuning = tune_chunks(model, P, time_budget=rows / 10_000)
        print(tuning.table.to_string(index=False))
        print(f"best {tuning.best}, projected {tuning.seconds:.1f} s")
        model.set_params(**tuning.best).predict_to_zarr(P, f"{folder}/predictions.zarr")


if __name__ == "__main__":  # workers import this file
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 300_000)
