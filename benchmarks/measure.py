"""Clocks, memory gauges and the lines of a report."""

import multiprocessing
import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import yaml

from kfc_dask import connect

RESULTS = Path(__file__).parent / "results"


def timed(work, repeats=1):
    """The shortest wall time, and the result."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - started)
    return min(times), result


def cpu_timed(work):
    """CPU seconds, so that a model gains nothing from using more threads, and the result."""
    started = time.process_time()
    result = work()
    return time.process_time() - started, result


def report(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def versus(work, ours, name, theirs):
    report(work, f"{ours:.3g} s", f"{name} {theirs:.3g} s", f"{theirs / ours:.1f}x")


def peak_megabytes(pid="self"):
    """A process's highest resident memory so far (Linux)."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) * 1024 / 1e6


@contextmanager
def limited_cluster(memory="1GB", workers=2):
    """A client, and a gauge of the workers' peak that fails if any of them was restarted."""
    cluster = {"class": "distributed.LocalCluster", "n_workers": workers, "memory_limit": memory}
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as config:
        Path(config.name).write_text(yaml.dump({"cluster": cluster}))
        with connect(config.name) as client:
            pids = [nanny.pid for nanny in client.cluster.workers.values()]
            yield client, lambda: max(map(peak_megabytes, pids))


def in_new_process(function, *arguments):
    """So that one job's peak memory does not hide the next one's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def run_chosen(*parts):
    """Run the parts named on the command line, or all."""
    for part in parts:
        if part.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            part()
