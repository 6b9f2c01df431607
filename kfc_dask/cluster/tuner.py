"""Choosing chunk sizes by timing a few tasks of each size on the real cluster."""

import json
import math
import os
import time
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kfc_dask.arrays.execute import compute, with_data_sent
from kfc_dask.arrays.inputs import as_table
from kfc_dask.arrays.layers import OPAQUE
from kfc_dask.arrays.plan import Chunks, Workers, Workload, auto_chunks, check_chunk, even_chunk
from kfc_dask.arrays.progress import listener, reporting_to
from kfc_dask.arrays.rows import Rows
from kfc_dask.auto.metric import MetricCorrection
from kfc_dask.auto.model import AutoModel
from kfc_dask.auto.neighbors import MetricNeighbors
from kfc_dask.components.registry import positive
from kfc_dask.displays.base import pyplot
from kfc_dask.model.model import Model
from kfc_dask.smoother.queries import Answers
from kfc_dask.smoother.smoother import Smoother

_FACTORS = (1 / 16, 1 / 4, 1, 4)
_PROBE_WAVES, _MOST_ROUNDS = 2, 5
# A probe shorter than this measures the scheduler's latency and not its throughput.
_SHORTEST_PROBE = 0.5
# What identical jobs vary by, where the probes are too few to show it.
_USUAL_NOISE = 1.2


@dataclass(frozen=True)
class ChunkTuning:
    """What ``tune_chunks`` found.

    Attributes
    ----------
    table : DataFrame
        For each ``query_chunk`` and ``calibration_chunk``: a worker's projected peak
        ``memory_mb``, the full job's projected ``seconds``, and a ``status``. A size is
        ``tied`` if its probes cannot be told from those of the best.
    best : dict
        The sizes whose probes were fastest, for ``set_params(**best)``.
    seconds : float
        The full job's projected time with them.
    """

    table: pd.DataFrame
    best: dict[str, int]
    seconds: float

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the file that ``kfc-dask predict --chunks`` takes."""
        Path(path).write_text(json.dumps(self.best | {"projected_seconds": self.seconds}, indent=1))

    def plot(self, ax: Any = None) -> Any:
        """Draw the projected times as a heat map, and return its axes. Needs matplotlib."""
        ax = ax or pyplot().subplots(layout="constrained")[1]
        cells = self.table.set_index(["calibration_chunk", "query_chunk"])
        seconds, status = cells["seconds"].unstack(), cells["status"].unstack()
        slowdown = seconds / self.seconds
        image = ax.imshow(slowdown, cmap="YlOrRd", vmin=1, vmax=3, origin="lower", aspect="auto")
        for (i, j), value in np.ndenumerate(seconds):
            text = status.iloc[i, j] if math.isnan(value) else f"{value:,.1f} s"
            weight = "bold" if value == self.seconds else "normal"
            color = "white" if slowdown.iloc[i, j] > 2.2 else "black"
            ax.text(j, i, text, ha="center", va="center", weight=weight, color=color)
        ax.set_xticks(range(seconds.shape[1]), [f"{size:,}" for size in seconds.columns])
        ax.set_yticks(range(seconds.shape[0]), [f"{size:,}" for size in seconds.index])
        ax.set(xlabel="query_chunk", ylabel="calibration_chunk", title="Projected time of the job")
        ax.figure.colorbar(image, label="times the fastest", extend="max")
        return ax


def read_chunks(path: str | os.PathLike[str]) -> dict[str, int]:
    try:
        found = json.loads(Path(path).read_text("utf-8-sig"))
        return {n: check_chunk(n, found[n]) for n in ("query_chunk", "calibration_chunk")}
    except (json.JSONDecodeError, KeyError, TypeError):
        raise ValueError(
            f"{path} is not JSON with a query_chunk and a calibration_chunk."
        ) from None


def workload_of(estimator: Any, X: Any, method: str, arguments: dict[str, Any]) -> Workload | None:
    """The shape of the pairwise sum that a method runs, if it runs one."""
    model = estimator.fitted_model().with_chunks(query="auto", calibration="auto")
    X = estimator.model_input(X).scheduled()
    result = model.result_named(method)(model, X, **arguments)
    if not (isinstance(model, AutoModel) and isinstance(result, Answers)):
        return getattr(result, "work", None)
    # The members' work counts, and any sum under a learned metric. Keyed sums have no chunks.
    queries = model.queries(X)
    leading = model.leading_neighborhood()
    if isinstance(leading, MetricNeighbors):
        return leading.correction.smoother.predict(leading.queries(queries), np.empty(0)).work
    assert model.pool is not None
    members = {"estimators": len(model.pool.members), "estimator_bytes": model.pool.shared.nbytes}
    return Workload(len(X), rows=1, width=1, values=0, input_width=X.cells, **members)


def _with_first_rows(model: Model, count: int) -> Model:
    """The model with each pairwise sum cut down to this many calibration rows."""

    def cut(smoother: Smoother) -> Smoother:
        return replace(smoother, calibration=smoother.calibration.first(count))

    if not isinstance(model, AutoModel):
        return replace(model, combiner=cut(model.smoother))
    corrections = [
        replace(each, smoother=cut(each.smoother)) if isinstance(each, MetricCorrection) else each
        for each in model.combiner.corrections
    ]
    return replace(model, combiner=replace(model.combiner, corrections=corrections))


@dataclass
class _Prober:
    """Times the start of a job, and scales that to the whole."""

    model: Model
    X: Rows
    method: str
    arguments: dict[str, Any]
    work: Workload
    cores: int
    latency: float = 0.0
    seconds_a_pair: float = 0.0
    seconds_a_query: float = 0.0

    def time(self, chunks: Chunks, blocks: int, parts: int) -> float:
        count = min(blocks * chunks.query, len(self.X))
        model = _with_first_rows(self.model, parts * chunks.calibration)
        model = model.with_chunks(**chunks._asdict())
        given = dict(self.arguments)
        if given.get("pred_X") is not None:
            given["pred_X"] = as_table(given["pred_X"]).window(0, count)
        answers: Any = model.result_named(self.method)(
            model, self.X.window(0, count).scheduled(), **given
        )
        # A job sends its data once, however long it is.
        probe = with_data_sent(answers.values.map(len, like=OPAQUE).array())
        started = time.perf_counter()
        compute([probe], "timing")
        return time.perf_counter() - started

    def warm_up(self) -> None:
        """Load the compiled code everywhere, and tell a query's own cost from its pairs'."""
        query = min(2048, math.ceil(self.work.queries / self.cores))
        rows = min(self.work.rows, 32_768)
        self.time(Chunks(query, 1), 2 * self.cores, 1)
        self.latency = min(self.time(Chunks(1, 1), 1, 1) for _ in range(2))
        alone = self.time(Chunks(query, 1), self.cores, 1)
        paired = self.time(Chunks(query, rows), self.cores, 1)
        self.seconds_a_query = alone / query if self.work.estimators else 0.0
        self.seconds_a_pair = max(paired - alone, paired / 20) / (query * rows)

    def shape(self, chunks: Chunks) -> tuple[int, int, float]:
        """A probe's blocks and parts, and the seconds that it should take."""
        blocks, all_parts = self._grid(chunks)
        parts = min(all_parts, 4)
        task = chunks.query * (
            chunks.calibration * self.seconds_a_pair + self.seconds_a_query / parts
        )
        waves = max(_PROBE_WAVES, math.ceil(_SHORTEST_PROBE / (task + 0.005)))
        blocks = min(blocks, math.ceil(waves / parts) * self.cores)
        # With few queries, only more calibration rows can make the probe long enough.
        parts = min(all_parts, max(parts, math.ceil(waves * self.cores / blocks)))
        return blocks, parts, math.ceil(blocks * parts / self.cores) * (task + 0.005)

    def project(self, chunks: Chunks) -> float:
        blocks, parts, _ = self.shape(chunks)
        seconds = self.time(chunks, blocks, parts)
        once = min(self.latency, seconds / 2)  # a job pays this however long it is
        probed = min(blocks * chunks.query, self.work.queries)
        whole = self._cost(chunks, self.work.queries, self.work.rows)
        rows = min(parts * chunks.calibration, self.work.rows)
        return once + (seconds - once) * whole / self._cost(chunks, probed, rows)

    def _grid(self, chunks: Chunks) -> tuple[int, int]:
        return -(-self.work.queries // chunks.query), -(-self.work.rows // chunks.calibration)

    def _cost(self, chunks: Chunks, queries: int, rows: int) -> float:
        """Work in proportion to pairs and queries, spread over waves of tasks with idle cores."""
        blocks = math.ceil(queries / chunks.query)
        tasks = blocks * math.ceil(rows / chunks.calibration)
        pairs = rows * self.seconds_a_pair * math.ceil(tasks / self.cores) / tasks
        return queries * (pairs + self.seconds_a_query * math.ceil(blocks / self.cores) / blocks)


def _sizes(name: str, given: Any, usual: int, total: int, multiple: int) -> list[int]:
    if given is None:
        return sorted(
            {even_chunk(total, usual * factor, multiple) for factor in _FACTORS} | {usual}
        )
    return sorted({min(check_chunk(name, size), total) for size in given})


def tied_with_the_best(probes: dict[Chunks, list[float]]) -> set[Chunks]:
    """The sizes with a probe as fast as one of the best size's own."""
    best = min(probes.values(), key=min)
    slowest = max(best) if len(best) > 2 else max(*best, _USUAL_NOISE * min(best))
    return {chunks for chunks, times in probes.items() if min(times) <= slowest}


def tune_chunks(
    model: Any,
    X: Any,
    *,
    query_chunks: Any = None,
    calibration_chunks: Any = None,
    time_budget: float = 60.0,
    method: str = "predict",
    **kwargs: Any,
) -> ChunkTuning:
    """Find good chunk sizes for a job on the active cluster. The model is not changed.

    Sizes whose projected memory does not fit the workers are dropped. The others each run a few
    tasks of the job, several times over while the budget lasts.

    Parameters
    ----------
    model : fitted estimator of this package
    X : array-like, Dask collection or Zarr array
        All the job's queries; only the first rows are read.
    query_chunks, calibration_chunks : list of int, optional
        The sizes to try. By default, from a sixteenth to four times the automatic ones.
    time_budget : float, default=60.0
        Seconds to spend. At least one size is timed, however long that takes.
    method : str, default="predict"
        The job's method.
    **kwargs
        Passed to the method.

    Returns
    -------
    ChunkTuning
    """
    deadline = time.perf_counter() + positive("time_budget", time_budget)
    X, workers = as_table(X), Workers.current()
    work = workload_of(model, X, method, kwargs)
    if work is None or work.tree_cost is not None:
        raise ValueError(f"This model's {method} runs no exact sum, and has no chunks to tune.")
    usual = auto_chunks(work, "auto", "auto", workers)
    queries = _sizes("query_chunks", query_chunks, usual.query, work.queries, workers.cores)
    parts = _sizes("calibration_chunks", calibration_chunks, usual.calibration, work.rows, 1)
    memory = {
        Chunks(*pair): work.peak_bytes(Chunks(*pair), workers) for pair in product(queries, parts)
    }
    fitting = [chunks for chunks, peak in memory.items() if peak <= workers.bytes_each]
    if not fitting:
        raise MemoryError(work.refusal(min(memory, key=memory.__getitem__), workers))

    prober = _Prober(
        model.fitted_model(), model.model_input(X), method, kwargs, work, workers.cores
    )
    times: dict[Chunks, float] = {}
    probes: dict[Chunks, list[float]] = {}
    report = listener.get() or (lambda *_: None)
    with reporting_to(None):
        prober.warm_up()
        fitting.sort(key=lambda chunks: (chunks != usual, prober.shape(chunks)[2]))
        for done, chunks in enumerate(fitting * _MOST_ROUNDS):
            report("timing", min(done, len(fitting)), len(fitting))
            # Later rounds go to the close contenders, whose order noise could have decided.
            beaten = times.get(chunks, 0) > 1.5 * min(times.values(), default=0)
            if not times or not (
                beaten or time.perf_counter() + prober.shape(chunks)[2] > deadline
            ):
                probes.setdefault(chunks, []).append(prober.project(chunks))
                times[chunks] = min(probes[chunks])

    def row(chunks: Chunks) -> tuple[Any, ...]:
        status = "timed" if chunks in times else "not timed" if chunks in fitting else "too large"
        return (
            *chunks,
            round(memory[chunks] / 1e6),
            times.get(chunks, math.nan),
            status,
            chunks in tied,
        )

    columns = ["query_chunk", "calibration_chunk", "memory_mb", "seconds", "status", "tied"]
    best = min(times, key=times.__getitem__)
    tied = tied_with_the_best(probes)
    table = pd.DataFrame(map(row, memory), columns=columns)
    return ChunkTuning(table, dict(zip(columns, best, strict=False)), times[best])
