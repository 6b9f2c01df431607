"""A first small Auto fit with intervals, with nothing compiled, beside the second: CPU time."""

import os
import subprocess
import sys
import tempfile

from sklearn.datasets import make_friedman1

from benchmarks.measure import cpu_timed, report
from kfc_dask import AutoCOBRARegressor


def cpu_seconds(X, y):
    model = AutoCOBRARegressor(random_state=0)
    return cpu_timed(lambda: model.fit(X, y).predict_interval(X[:100]))[0]


def two_fits():
    X, y = make_friedman1(1000, noise=1.0, random_state=0)
    first, second = cpu_seconds(X, y), cpu_seconds(X, y)
    report(f"first fit {first:.1f} s", f"second {second:.1f} s", f"{first / second:.1f}x")


if __name__ == "__main__":
    if sys.argv[1:] == ["--here"]:
        two_fits()
    else:  # Numba reads the variable as it is imported, so the fits need a new process
        with tempfile.TemporaryDirectory() as empty:
            command = [sys.executable, "-m", "benchmarks.first_use", "--here"]
            subprocess.run(command, env=os.environ | {"NUMBA_CACHE_DIR": empty}, check=True)
