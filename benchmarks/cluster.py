"""Cluster jobs: a table larger than memory, the chunk tuner, the memory plan, and scaling."""

import json
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

import dask.array as da
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zarr
from sklearn.datasets import make_friedman1

import kfc_dask
from benchmarks import data
from benchmarks.measure import (
    RESULTS,
    in_new_process,
    limited_cluster,
    peak_megabytes,
    report,
    run_chosen,
    timed,
)
from kfc_dask import GradientCOBRA, tune_chunks
from kfc_dask.arrays.plan import Workers, choose_chunks
from kfc_dask.cluster.tuner import workload_of


def _command(*arguments):
    """A command's JSON result, its time, and its process's peak memory."""
    program, started, peak = Path(sys.executable).parent / "kfc-dask", time.perf_counter(), 0
    line = [program, *arguments, "--json"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            try:
                peak = peak_megabytes(process.pid)
            except (OSError, TypeError):  # it has just ended
                break
            time.sleep(0.1)
        result = json.load(process.stdout)
    assert "error" not in result, result
    return result, f"{time.perf_counter() - started:.0f} s", f"client {peak:.0f} MB"


def big_table(rows=50_000_000):
    names = [*(f"x{i}" for i in range(10)), "y"]
    with tempfile.TemporaryDirectory() as folder:
        table, model, out = (f"{folder}/{name}" for name in ("in.parquet", "model", "out.parquet"))
        schema = pa.schema(dict.fromkeys(names, pa.float64()))
        with pq.ParquetWriter(table, schema, use_dictionary=False) as writer:
            for seed in range(rows // 10**6):
                X, y = make_friedman1(10**6, noise=1.0, random_state=seed)
                writer.write_table(pa.table([*X.T, y], schema=schema))
        with limited_cluster() as (client, workers_peak):
            there = ["--scheduler", client.scheduler.address, "--scratch", folder]
            pool = "estimators=[ridge, [decision_tree_regressor, {max_depth: 10}]]"
            settings = ["--set", pool, "--set", "max_calibration_rows=10000", "--seed", "0"]
            settings += ["--estimator", "gradient"]
            _, *cost = _command("fit", table, "--target", "y", "--model", model, *settings, *there)
            setting = "ridge and a decision tree, 10,000 calibration rows"
            report(f"fit, {rows:,} rows, {rows * 88 / 1e9:.1f} GB; {setting}", *cost)
            _, *cost = _command("predict", model, table, out, *there)
            report("predict", *cost, f"workers {workers_peak():.0f} MB")
        assert pq.ParquetFile(out).metadata.num_rows == rows


def _model_and_queries(folder, n, q):
    rows = zarr.open_group(data.flights_like(f"{folder}/rows", n))
    model = GradientCOBRA(bandwidth_list=[50], store=folder)
    queries = zarr.open_group(data.flights_like(f"{folder}/queries", q))["X"]
    return model.fit(rows["X"], rows["y"], as_predictions=True), queries


def _time_job(model, queries, folder, sizes, repeats=1):
    model.set_params(query_chunk=sizes[0], calibration_chunk=sizes[1])
    return timed(lambda: model.predict_to_zarr(queries, f"{folder}/out", overwrite=True), repeats)[
        0
    ]


def tuner():
    for n, q in (2000, 1_500_000), (60_000, 60_000), (2_000_000, 1500):
        with tempfile.TemporaryDirectory() as folder, limited_cluster():
            model, queries = _model_and_queries(folder, n, q)
            tuning = tune_chunks(model, queries, time_budget=25)
            tuning.plot().figure.savefig(RESULTS / f"chunks-{n}.png")
            chosen, table = tuple(tuning.best.values()), tuning.table
            grid = product(table["query_chunk"].unique(), table["calibration_chunk"].unique())
            sweep = {sizes: _time_job(model, queries, folder, sizes) for sizes in grid}
            # Timed again in turns, since the least of many single timings is a lucky one.
            finalists = [*sorted(sweep, key=sweep.get)[:2], chosen, ("auto", "auto")]
            rounds = [[_time_job(model, queries, folder, s) for s in finalists] for _ in range(9)]
            *_, tuned, auto = times = np.median(rounds, axis=0)
            report(
                f"n = {n:,}, q = {q:,}, {len(sweep)} sizes",
                f"best {min(times):.1f} s, worst {max(sweep.values()):.1f} s",
                f"tuner {tuned / min(times) - 1:+.0%} (projected {tuning.seconds:.1f} s)",
                f"auto {auto / min(times) - 1:+.0%}",
            )


def _peak(folder, sizes):
    model, queries = kfc_dask.load(f"{folder}/model"), zarr.open_group(f"{folder}/queries")["X"]
    model.set_params(query_chunk=sizes[0], calibration_chunk=sizes[1])
    with limited_cluster("4GB") as (_, peak):
        work = workload_of(model, queries, "predict", {})
        projected = work.peak_bytes(choose_chunks(work, *sizes), Workers.current()) / 1e6
        model.predict_to_zarr(queries, f"{folder}/out", overwrite=True)
        return projected, peak()


def memory():
    jobs = [
        (50_000, 50_000, ("auto", "auto")),
        (500, 4_000_000, (2_000_000, 500)),
        (4_000_000, 600, (300, 2_000_000)),
        (4000, 1_000_000, (500_000, 250)),
        ("the default pool", 20_000, ("auto", "auto")),
    ]
    for n, q, sizes in jobs:
        with tempfile.TemporaryDirectory() as folder:
            if isinstance(n, int):
                model, _ = _model_and_queries(folder, n, q)
            else:
                X, y = make_friedman1(q, noise=1.0, random_state=0)
                model = GradientCOBRA(bandwidth_list=[5], random_state=0).fit(X, y)
                zarr.open_group(f"{folder}/queries").create_array("X", data=X)
            model.save(f"{folder}/model")
            projected, measured = in_new_process(_peak, folder, sizes)
        cells = f"projected {projected:.0f} MB", f"measured {measured:.0f} MB"
        report(f"n = {n}, q = {q:,}, chunks {sizes}", *cells, f"{projected / measured:.2f}x")


def two_workers():
    for q in 80_000, 800_000:
        with tempfile.TemporaryDirectory() as folder:
            model, queries = _model_and_queries(folder, 100_000, q)
            times = []
            for workers in (1, 2):
                with limited_cluster(workers=workers):
                    times.append(_time_job(model, queries, folder, ("auto", "auto"), repeats=3))
        cells = *(f"{t:.1f} s" for t in times), f"{times[0] / times[1]:.2f}x"
        report(f"1 and 2 workers, n = 100,000, q = {q:,}", *cells)


def _build_graph(folder):
    model = kfc_dask.load(f"{folder}/model")
    with limited_cluster("4GB"):
        seconds, lazy = timed(lambda: model.predict(da.zeros((10**9, 6), chunks=(10**6, 6))))
    return f"{len(lazy.dask):,} tasks", f"{seconds:.1f} s", f"{peak_megabytes():.0f} MB"


def huge_graph():
    with tempfile.TemporaryDirectory() as folder:
        _model_and_queries(folder, 10**7, 1)[0].save(f"{folder}/model")
        report("graph for q = 1 billion, n = 10 million", *in_new_process(_build_graph, folder))


if __name__ == "__main__":
    run_chosen(big_table, tuner, memory, two_workers, huge_graph)
