"""One row from a loaded model, and 60 by command: ``python -m benchmarks.small``."""

import compileall
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from lightgbm import LGBMRegressor

import kfc_dask
from benchmarks import tables
from benchmarks.measure import report, timed


def one_by_one(table):
    return [table[row : row + 1] for row in range(len(table))]


def median_milliseconds(call, rows):
    return 1000 * np.median([timed(lambda row=row: call(row))[0] for row in rows])


def main(folder):
    X, y = tables.RAW_REGRESSION["diamonds"]()
    X, y = X.sample(frac=1, random_state=0), y.sample(frac=1, random_state=0)
    fresh = kfc_dask.AutoCOBRARegressor(random_state=0).fit(X[:50_000], y[:50_000])
    fresh.save(folder / "model")
    loaded, queries = kfc_dask.load(folder / "model"), X[50_000:50_200]
    coded = X.astype(dict.fromkeys(X.select_dtypes(exclude="number"), "category"))
    numbers = pd.get_dummies(X, dtype=float)
    frame = median_milliseconds(loaded.predict, one_by_one(queries))
    record = median_milliseconds(loaded.predict, queries.to_dict("records"))
    report(f"one row ({len(loaded.neighborhoods_)} neighbourhoods)", f"{frame:.2f} ms")
    for name, table in {"native categories": coded, "numbers alone": numbers}.items():
        rival = LGBMRegressor(n_estimators=500, n_jobs=1, verbose=-1).fit(
            table[:50_000], y[:50_000]
        )
        theirs = median_milliseconds(rival.predict, one_by_one(table[50_000:50_200]))
        ratios = f"a frame {frame / theirs:.2f}x", f"a dict {record / theirs:.2f}x"
        report(f"LightGBM on {name}", f"{theirs:.2f} ms", *ratios)

    compileall.compile_dir(Path(kfc_dask.__file__).parent, quiet=1)  # as an installation does
    X[-60:].to_csv(folder / "new.csv", index=False)
    predict = [Path(sys.executable).parent / "kfc-dask", "predict", "model", "new.csv", "out.csv"]
    imports = [sys.executable, "-c", "import sklearn, dask, zarr, numba"]
    ours, floor = (
        timed(lambda job=job: subprocess.run(job, cwd=folder, check=True, capture_output=True), 3)[
            0
        ]
        for job in ([*predict, "--overwrite"], imports)
    )
    report(
        "60 rows by command", f"{ours:.2f} s", f"the imports {floor:.2f} s", f"{ours / floor:.2f}x"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
