"""The exact path on one core: its ceiling, float32, each component, and small calls."""

import subprocess
import sys
import time

import dask
import numpy as np
from numba import njit

from benchmarks import data
from benchmarks.measure import report, run_chosen, timed
from kfc_dask import GradientCOBRA
from kfc_dask.components.distances import DISTANCES
from kfc_dask.components.kernels import KERNELS
from kfc_dask.compute.lane_math import weight_exp2
from kfc_dask.compute.lanes import load, multiply_add, sqrt, store
from kfc_dask.compute.tiles import RUN, run_buffers, to_tiles

N, Q = 50_000, 2048


@njit(error_model="numpy")
def _bare(run, out, repeats):
    """One square root, one exponential and one multiply-add a pair, on values in the cache."""
    total = load(out, 0)
    for _ in range(repeats):
        root = sqrt(load(run, 0))
        for i in range(RUN):
            u, root = root, sqrt(load(run, (i + 1) % RUN))
            total = multiply_add(weight_exp2(0.0 - u), 0.5, total)
    store(out, 0, total)


def _job(P=None, h=80.0, **options):
    flights, y, _ = data.flights()
    P = flights if P is None else P
    model = GradientCOBRA(bandwidth_list=[h], **options).fit(P[:N], y[:N], as_predictions=True)
    return lambda: model.predict(P[-Q:])


def _rates(jobs, rounds=7):
    """Million pairs a second on one core, the best of rounds taken in turns."""
    with dask.config.set(scheduler="synchronous", num_workers=1):
        times = [[timed(job)[0] for job in jobs] for _ in range(rounds)]
    return N * Q / np.min(times, axis=0) / 1e6


def ceiling_and_float32():
    run, out = run_buffers(to_tiles(np.ones((1, 1))), 2)
    run += 1.5
    single, double = _job(dtype="float32"), _job()
    bare, ours, fast = _rates([lambda: _bare(run, out, N * Q // run.size), double, single], 15)
    report("float64", f"{ours:.0f} M pairs/s", f"ceiling {bare:.0f}", f"{ours / bare:.0%}")
    error = np.abs(single() - double()).max() / data.flights()[1].std()
    report("float32", f"{fast:.0f} M pairs/s", f"{fast / ours:.2f}x", f"{error:.1e} of the spread")


def components():
    distances = [name for name in DISTANCES if name not in ("l1", "l2", "lp")]
    kernels = [
        k for k in KERNELS if k not in ("radial", "gaussian", "exponential", "triangular", "naive")
    ]
    report("time over the default pair's", *kernels)
    for distance in distances:
        usual, *rates = _rates([_job(), *(_job(distance=distance, kernel=k) for k in kernels)], 4)
        report(distance, *(f"{usual / rate:.2f}" for rate in rates))
    P = data.flights()[0]
    wide = P[:, np.arange(50) % 6] + np.random.default_rng(0).normal(size=(len(P), 50))
    usual, rate = _rates([_job(), _job(wide)], 4)
    report("M = 50", f"{rate:.0f} M pairs/s", f"{usual / rate:.1f}x the time of M = 6")


_FIRST_CALL = """
import time, numpy as np, kfc_dask
from kfc_dask.compute.sums import _add_rows
P = np.random.default_rng(0).random((100, 6))
started = time.perf_counter()
kfc_dask.GradientCOBRA(bandwidth_list=[1]).fit(P, P[:, 0], as_predictions=True).predict(P)
print(f"{time.perf_counter() - started:.2f} s, {len(_add_rows.stats.cache_misses)} compiled")
"""


def small_calls():
    P, y, _ = data.flights()
    model = GradientCOBRA(random_state=0).fit(P[:10_000], y[:10_000], as_predictions=True)
    times = []
    for row in range(500):
        started = time.perf_counter()
        model.predict(P[None, -row])
        times.append(time.perf_counter() - started)
    report("one query, n = 10,000", f"median {np.median(times) * 1000:.2f} ms")
    first = subprocess.run([sys.executable, "-c", _FIRST_CALL], capture_output=True, check=True)
    report("first fit and predict of a new process", first.stdout.decode().strip())


if __name__ == "__main__":
    run_chosen(ceiling_and_float32, components, small_calls)
