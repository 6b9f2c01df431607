"""Chunk sizes that keep every core busy and fit the workers' memory."""

import math
import os
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal, NamedTuple

import dask
from dask.system import CPU_COUNT

from kfc_dask.arrays.execute import active_client

ChunkSetting = int | Literal["auto"]

# A task is some seconds of work, unless that leaves cores idle; below ~20 ms scheduling dominates.
_MOST_PAIRS, _FEWEST_PAIRS, _TASKS_A_CORE = 4e9, 2e7, 4
# Reading and preparing a calibration row costs as much as some hundreds of pairs.
_ENOUGH_QUERIES = 8192
_MOST_TASKS = 50_000
# Twice this overfills workers of 2 GB, where the blocks are shuffled to the tree's cells.
_TREE_QUERY_BYTES = 256_000_000
_WAITING_SUMS = 12
_SIDE_BYTES = 48_000_000
# What one row through one base estimator costs, in pairs, roughly.
_ESTIMATOR_PAIRS = 10_000
_IMPORT_BYTES = 430_000_000
# Dask pauses a worker at this share of its limit.
_USABLE_SHARE = 0.8


class Chunks(NamedTuple):
    query: int
    calibration: int


class ChunkSettings(NamedTuple):
    """What the user asked for."""

    query: ChunkSetting = "auto"
    calibration: ChunkSetting = "auto"

    @classmethod
    def of(cls, estimator: Any) -> "ChunkSettings":
        names = ("query_chunk", "calibration_chunk")
        return cls(*(check_chunk(name, getattr(estimator, name, "auto")) for name in names))


def check_chunk(name: str, value: Any) -> Any:
    if isinstance(value, str) and value == "auto":
        return value
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise ValueError(f"{name} must be 'auto' or a positive number of rows, got {value!r}.")
    return int(value)


def usable_threads() -> int:
    """The threads that this process should run at once.

    These are the cores within its affinity and CPU quota, and at most ``OMP_NUM_THREADS``.
    """
    # OpenMP takes a list, with a number for each level of nesting, and ignores other values.
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(CPU_COUNT, int(asked) or CPU_COUNT) if asked.isdecimal() else CPU_COUNT


@dataclass(frozen=True)
class Workers:
    """The cores of the active scheduler, and the threads and memory of its tightest worker."""

    cores: int
    threads_each: int = 1
    bytes_each: float = math.inf

    @classmethod
    def current(cls) -> "Workers":
        client = active_client()
        if client is None:
            return cls(dask.config.get("num_workers", None) or usable_threads())
        workers = client.scheduler_info(n_workers=-1)["workers"].values()
        if not workers:  # an adaptive cluster starts them once there is work
            return cls(CPU_COUNT)
        return cls(
            sum(worker["nthreads"] for worker in workers),
            max(worker["nthreads"] for worker in workers),
            min(worker["memory_limit"] or math.inf for worker in workers),
        )


@dataclass(frozen=True)
class Workload:
    """The shape of a sum of ``queries`` against calibration ``rows``.

    A point has ``width`` columns and an input row ``input_width``, and ``values`` numbers are
    summed for each query. The pool has ``estimators`` members of ``estimator_bytes`` in all.
    ``held_bytes`` of calibration rows travel in the graph. Through a tree, a query costs as much as
    ``tree_cost`` rows of the exact sum.
    """

    queries: int
    rows: int
    width: int
    values: int
    input_width: int = 0
    estimators: int = 0
    estimator_bytes: int = 0
    held_bytes: int = 0
    tree_cost: float | None = None

    @property
    def query_bytes(self) -> int:
        """A task's memory for each query: its input, point and sums, and their working copies."""
        return 8 * (3 * self.input_width + 4 * self.width + 6 * (self.values + 1))

    @property
    def row_bytes(self) -> int:
        """A task's memory for each calibration row."""
        nodes = 0 if self.tree_cost is None else self.width + 2
        return 8 * (3 * (self.width + 3) + 2 * self.values + 4 + nodes)

    @property
    def pairs(self) -> int:
        rows = self.rows if self.tree_cost is None else int(self.tree_cost)
        return self.queries * (rows + self.estimators * _ESTIMATOR_PAIRS)

    @property
    def is_small(self) -> bool:
        return self.pairs <= _FEWEST_PAIRS

    @property
    def standing_bytes(self) -> int:
        """A worker's memory between tasks. What is shipped is held twice while it arrives."""
        return _IMPORT_BYTES + 3 * self.estimator_bytes + 2 * self.held_bytes

    def peak_bytes(self, chunks: Chunks, workers: Workers) -> float:
        """A worker's projected peak: its running tasks, and the sums that wait to be combined."""
        task = chunks.query * self.query_bytes + chunks.calibration * self.row_bytes
        waiting = min(math.ceil(self.rows / chunks.calibration) - 1, _WAITING_SUMS)
        sums = 8 * chunks.query * (self.values + 1) * waiting
        return self.standing_bytes + workers.threads_each * (task + sums)

    def refusal(self, chunks: Chunks, workers: Workers) -> str:
        """The message for chunks that do not fit the workers, with sizes that would."""
        usual = auto_chunks(self, "auto", "auto", workers)
        remedy = f"query_chunk={usual.query} and calibration_chunk={usual.calibration} would fit."
        if self.peak_bytes(usual, workers) > workers.bytes_each:
            remedy = (
                f"No sizes would fit: libraries take {_IMPORT_BYTES / 1e6:.0f} MB, base estimators "
                f"{3 * self.estimator_bytes / 1e6:.0f} MB and calibration rows "
                f"{2 * self.held_bytes / 1e6:.0f} MB. Use larger workers, a lower max_train_rows, "
                "or store=."
            )
        return (
            f"With query_chunk={chunks.query} and calibration_chunk={chunks.calibration} a worker "
            f"would need {self.peak_bytes(chunks, workers) / 1e6:.0f} MB, and its limit is "
            f"{workers.bytes_each / 1e6:.0f} MB. {remedy}"
        )


def even_chunk(total: int, most: float, multiple: int = 1) -> int:
    """The size that cuts ``total`` into equal blocks of at most ``most``.

    If there are several blocks, their number is a multiple of ``multiple``.
    """
    blocks = math.ceil(total / max(most, 1))
    return math.ceil(total / (blocks + -blocks % multiple if blocks > 1 else 1))


def choose_chunks(
    work: Workload, query: ChunkSetting, calibration: ChunkSetting, workers: Workers | None = None
) -> Chunks:
    """Fill in what is ``"auto"``, and refuse a plan that cannot fit the workers."""
    if work.is_small and query == calibration == "auto":
        return Chunks(work.queries, work.rows)
    workers = workers or Workers.current()
    chunks = auto_chunks(work, query, calibration, workers)
    if work.peak_bytes(chunks, workers) > workers.bytes_each:
        raise MemoryError(work.refusal(chunks, workers))
    return chunks


def auto_chunks(
    work: Workload, query: ChunkSetting, calibration: ChunkSetting, workers: Workers
) -> Chunks:
    """Fill in what is ``"auto"`` with sizes that keep the cores busy within the memory."""
    # Finished blocks wait beside the running task.
    free = workers.bytes_each * _USABLE_SHARE - work.standing_bytes
    room = max(free / workers.threads_each / 3, 4e6)
    if work.tree_cost is not None and calibration != "auto" and query == "auto":
        # Few and large, since each task reads and summarises the cells that its queries open.
        left = free / workers.threads_each - calibration * work.row_bytes
        room = min(max(left * 0.6, 4e6), _TREE_QUERY_BYTES) / work.query_bytes
        tasks = workers.cores * (1 + bool(work.estimators))
        query = even_chunk(work.queries, min(room, max(work.queries / tasks, 4096)), workers.cores)
    pairs = min(max(work.pairs / (workers.cores * _TASKS_A_CORE), _FEWEST_PAIRS), _MOST_PAIRS)
    # A huge job gets larger blocks, as far as memory allows, so that its graph stays small.
    crowded = work.pairs / _MOST_TASKS > pairs
    pairs = max(pairs, work.pairs / _MOST_TASKS)
    needed = math.sqrt(pairs * work.query_bytes * work.row_bytes) if crowded else 0
    side = min(room, max(_SIDE_BYTES, needed))

    few = min(work.queries, _ENOUGH_QUERIES) if query == "auto" else min(work.queries, query)
    if calibration == "auto":
        calibration = even_chunk(work.rows, min(side / work.row_bytes, max(pairs / few, 65_536)))
    calibration = min(calibration, work.rows)
    if query == "auto":
        # Base estimators run once a query block, however many calibration blocks follow.
        cost = calibration + work.estimators * _ESTIMATOR_PAIRS
        query = even_chunk(work.queries, min(side / work.query_bytes, pairs / cost), workers.cores)
    return Chunks(min(query, work.queries), calibration)
