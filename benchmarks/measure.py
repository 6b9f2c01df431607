"""Clocks, memory gauges and the lines of a report."""

import multiprocessing
import re
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from distributed import Client, LocalCluster

RESULTS = Path(__file__).parent / "results"


def timed(work, repeats=1):
    """The shortest wall time, and the result."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - started)
    return min(times), result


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
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    cluster = LocalCluster(n_workers=workers, memory_limit=memory, **options)
    with cluster, Client(cluster) as client:
        pids = [nanny.pid for nanny in cluster.workers.values()]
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
