"""What a billion rows ask of the client and the scheduler, in CPU time.

Their work depends on the number of blocks and not on the rows in a block. So these jobs have as
many blocks as a large one, with a few rows in each.
"""

import tempfile
import time
from contextlib import contextmanager
from unittest.mock import patch

import dask.array as da
import psutil
from distributed import Client, SubprocessCluster

from benchmarks.measure import report, run_chosen
from kfc_dask import AutoCOBRARegressor, GradientCOBRA
from kfc_dask.engines.keyed import table as keyed
from kfc_dask.engines.tree import cells

WIDTH, BLOCK, SIZES = 6, 256, (16, 64)


@contextmanager
def as_if_large():
    """Cells of one block, and no table small enough to be held by the client."""
    with (
        patch.object(cells, "_CELL_BYTES", 8 * (WIDTH + 2) * BLOCK),
        patch("kfc_dask.io.store.scratch.HELD_BYTES", 0),
        patch("kfc_dask.io.store.records.LOADED_BYTES", 0),
        patch("kfc_dask.arrays.sampling._RANK_LOCALLY", 0),
        patch("kfc_dask.auto.calibration._TUNING_ROWS", 4 * BLOCK),
        patch.object(keyed, "_SORTED_AT_ONCE_BYTES", 0),
        patch.object(keyed, "_PART_BYTES", 32 * BLOCK),
        patch("kfc_dask.io.store.records._CHUNK_BYTES", 16 * BLOCK),
    ):
        yield


def table(blocks, seed=0):
    return da.random.default_rng(seed).random((blocks * BLOCK, WIDTH), chunks=(BLOCK, WIDTH))


def keyed_table(blocks, seed=0):
    """The first column is one of 200 keys, which each have a level of their own."""
    X = table(blocks, seed)
    key = da.floor(200 * X[:, :1])
    return da.hstack([key, X[:, 1:]]), da.sin(key[:, 0] ** 2 + 6 * X[:, 1]) + X[:, 2]


def fitted_tree(blocks, folder):
    model = GradientCOBRA(
        algorithm="tree",
        store=f"{folder}/store",
        max_validation_rows=500,
        query_chunk=BLOCK,
        calibration_chunk=BLOCK,
        random_state=0,
    )
    P = table(blocks)
    return model.fit(P, P.sum(axis=1), as_predictions=True)


def _scheduler_totals(dask_scheduler):
    memory = psutil.Process().memory_info().rss
    return time.process_time(), dask_scheduler.n_tasks, memory, len(dask_scheduler.tasks)


@contextmanager
def measured(client, name, blocks):
    cpu, tasks, _, _ = client.run_on_scheduler(_scheduler_totals)
    own = time.process_time()
    yield
    own = time.process_time() - own
    cpu_after, tasks_after, memory, _ = client.run_on_scheduler(_scheduler_totals)
    tasks = tasks_after - tasks
    report(
        f"{name}, {blocks:,} blocks",
        f"{tasks / blocks:.1f} tasks a block",
        f"scheduler {1000 * (cpu_after - cpu) / tasks:.2f} ms a task, {memory / 1e6:.0f} MB",
        f"client {1000 * own / tasks:.2f} ms a task",
    )


@contextmanager
def cluster():
    """A client whose scheduler has a process of its own."""
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": "127.0.0.1:0"}
    with SubprocessCluster(host="127.0.0.1", **options) as workers, Client(workers) as client:
        yield client


def auto():
    with cluster() as client:
        for blocks in SIZES:
            with as_if_large(), tempfile.TemporaryDirectory() as folder:
                model = AutoCOBRARegressor(
                    effort="fast", store=f"{folder}/store", query_chunk=BLOCK, random_state=0
                )
                with measured(client, "Auto, fit", blocks):
                    model.fit(*keyed_table(blocks))
                with measured(client, "Auto, predict_to_zarr", blocks):
                    model.predict_to_zarr(keyed_table(blocks, seed=1)[0], f"{folder}/out")
                report(f"{len(model.neighborhoods_)} neighbourhoods")


def tree():
    with cluster() as client:
        for blocks in SIZES:
            with as_if_large(), tempfile.TemporaryDirectory() as folder:
                with measured(client, "tree, fit", blocks):
                    model = fitted_tree(blocks, folder)
                with measured(client, "tree, predict_to_zarr", blocks):
                    model.predict_to_zarr(table(blocks, seed=1), f"{folder}/out")


if __name__ == "__main__":
    run_chosen(auto, tree)
