"""One row from a loaded model, and 60 by command: ``python -m benchmarks.small``."""

import compileall
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import kfc_dask
from benchmarks import tables
from benchmarks.measure import report, timed


def main(folder):
    X, y = tables.RAW_REGRESSION["diamonds"]()
    X, y = X.sample(frac=1, random_state=0), y.sample(frac=1, random_state=0)
    fresh = kfc_dask.AutoCOBRARegressor(random_state=0).fit(X[:50_000], y[:50_000])
    fresh.save(folder / "model")
    loaded, rows = kfc_dask.load(folder / "model"), [X[i : i + 1] for i in range(50_000, 50_200)]
    members, new, old = (
        1000 * np.median([timed(lambda row=row, call=call: call(row))[0] for row in rows])
        for call in (loaded.prediction_space, fresh.predict, loaded.predict)
    )
    cells = f"fresh {new:.1f} ms", f"loaded {old:.1f} ms", f"its members {members:.1f} ms"
    report(f"one row ({fresh.metric_kind_} metric)", *cells, f"{old / members:.2f}x")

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
