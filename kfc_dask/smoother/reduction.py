"""The one reduction: plan the chunks, sum each block of queries over the rows, and finish."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from kfc_dask.arrays.blocks import Records
from kfc_dask.arrays.pairwise import pairwise_reduce
from kfc_dask.arrays.plan import Workload, choose_chunks
from kfc_dask.arrays.rows import Rows
from kfc_dask.arrays.shuffling import routed
from kfc_dask.components.aggregators import Aggregator
from kfc_dask.components.weighting import Weighting
from kfc_dask.compute.sums import Sums
from kfc_dask.engines.base import Summands, Summation
from kfc_dask.smoother.queries import Answers, Queries

# Two shuffles of a query cost about as much as reading this many of a tree's rows.
_ROUTING_ROWS = 16
_FEWEST_ROUTED_BLOCKS = 4


def _without_blanks(sums: Sums, queries: Records) -> Sums:
    """No weight reaches a query that has no prediction."""
    return replace(sums, totals=(sums.totals.T * ~queries.blank).T)


def _unreached(sums: Sums, aggregator: Aggregator) -> np.ndarray:
    reached = aggregator.reached(sums)
    return ~reached.reshape(len(reached), -1)[:, 0]


def _side_by_side(marks: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.column_stack([marks, values])


def _columns(table: np.ndarray, index: int | slice) -> np.ndarray:
    return np.ascontiguousarray(table[:, index])


@dataclass(frozen=True)
class Reduction:
    """``finish(sums, points, aggregator)`` gives a block of results, such as ``like``."""

    summation: Summation
    weighting: Weighting
    aggregator: Aggregator
    finish: Callable[[Any, Records, Aggregator], np.ndarray]
    like: np.ndarray

    def _workload(self, queries: Queries, sums_a_query: int) -> Workload:
        X, pool, summation, rows = queries.inputs, queries.pool, self.summation, self.summation.rows
        return Workload(
            queries=len(X),
            rows=min(len(rows), (summation.chunk or len(rows)) * len(rows.sizes)),
            width=rows.width,
            values=self.aggregator.width * sums_a_query,
            input_width=X.cells,
            estimators=len(pool.members) if pool else 0,
            estimator_bytes=pool.shared.nbytes if pool else 0,
            held_bytes=summation.held_bytes,
            tree_cost=summation.cost,
        )

    def _results(self, rows: Rows, points: Rows) -> tuple[Rows, Callable[[], Rows]]:
        how = self.weighting, Summands(self.aggregator)
        sums = pairwise_reduce(self.summation.block_sums, points, rows, *how)
        sums = sums if points.like.blank is None else sums.map(_without_blanks, points)
        values = sums.map(self.finish, points, self.aggregator, like=self.like, label="aggregate")
        return values, partial(sums.map, _unreached, self.aggregator, like=np.empty(0, bool))

    def _routed_results(self, rows: Rows, points: Rows) -> tuple[Rows, Callable[[], Rows]]:
        def work(moved: Rows) -> Rows:
            values, unreached = self._results(rows, moved)
            like = np.empty((0, 1 + math.prod(self.like.shape[1:])))
            return unreached().map(_side_by_side, values, like=like)

        assert self.summation.homes
        table = routed(points, self.summation.homes, work)
        values = table.map(_columns, slice(1, None) if self.like.ndim == 2 else 1, like=self.like)
        return values, partial(table.map, _columns, 0, like=np.empty(0))

    def answers(self, queries: Queries, points: Rows, sums_a_query: int) -> Answers:
        summation, wanted, work = (
            self.summation,
            queries.chunks,
            self._workload(queries, sums_a_query),
        )
        chunks = choose_chunks(work, wanted.query, summation.chunk or wanted.calibration)
        X, rows = queries.inputs, summation.blocks(chunks.calibration)
        X = X.limit(chunks.query) if wanted.query == "auto" else X.recut(chunks.query)
        # Small blocks are joined for a tree, and their answers are cut again.
        points = points.with_sizes(X.recut(chunks.query).sizes if summation.walks else X.sizes)
        single = len(points.sizes) == 1 and (summation.walks or len(rows.sizes) == 1)
        if not (work.is_small and rows.eager and single):
            points = points.scheduled()
        # Each block of queries as they come would read all of a large tree.
        scattered = summation.homes and len(rows) > _ROUTING_ROWS * chunks.query
        routes = scattered and len(points.sizes) >= _FEWEST_ROUTED_BLOCKS
        values, unreached = (self._routed_results if routes else self._results)(rows, points)
        return Answers(values.with_sizes(X.sizes), chunks.query, work, unreached)
