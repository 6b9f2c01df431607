"""The trees of format 1: one for each block of calibration rows. Fits no longer grow them.

Each block is stored in tree order, with its splits, and is summarised by the task that needs it.
Their accuracy was measured for this walk, so they keep it. ``update(retune=True)`` grows today's.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from kfc_dask.arrays.blocks import Records
from kfc_dask.arrays.rows import Rows, chain
from kfc_dask.components.weighting import Weighting
from kfc_dask.compute.block_tree_sums import tree_sums
from kfc_dask.compute.block_trees import summarised, tree_order
from kfc_dask.compute.sums import Sums
from kfc_dask.engines.base import Engine, Summands, Summation
from kfc_dask.engines.exact import ExactEngine
from kfc_dask.engines.tree.sums import Accuracy
from kfc_dask.state import stored

# Making a block's summaries costs as much as this many queries' exact sums.
_FEWEST_QUERIES = 64


@stored("centre", "axes", "unit", "share")
@dataclass(frozen=True, eq=False)
class BlockTreeSums:
    """The principal axes that the trees split along, and the accuracy of their summaries.

    A summary may move a prediction by ``share`` of ``unit``, a typical error of the model.
    """

    centre: np.ndarray
    axes: np.ndarray
    unit: float
    share: float

    def turned(self, points: np.ndarray) -> np.ndarray:
        return (points - self.centre) @ self.axes

    def in_tree_order(self, block: Records) -> Records:
        order, splits = tree_order(self.turned(block.points))
        return replace(replace(block, number=None)[order], splits=splits)

    def __call__(
        self, queries: Records, block: Records, weighting: Weighting, summands: Summands
    ) -> Sums:
        block = self.in_tree_order(block) if block.splits is None else block
        rows, values = summands.of(block, queries=0)
        tree = summarised(block.splits, summands.kept(block), self.turned(rows), values)
        points, accuracy = self.turned(queries.points), Accuracy(self.share, self.unit)
        metric = weighting.metric(points.shape[1])
        return tree_sums(metric, weighting.kernel.profile, accuracy, points, tree)


@stored("sums", "rows", "chunk", "cost", "rms_error", "worst_error", "dropped")
@dataclass(frozen=True)
class BlockTreeEngine:
    """``rows`` has a tree in every ``chunk`` of them. The errors were measured, in RMSEs.

    Updates have since ``dropped`` that many of the oldest calibration rows.
    """

    sums: BlockTreeSums
    rows: Rows
    chunk: int
    cost: float = 0.0
    rms_error: float = 0.0
    worst_error: float = 0.0
    dropped: int = 0

    def summation(self, calibration: Rows, queries: int) -> Summation:
        if queries < _FEWEST_QUERIES:
            return self.exact().summation(calibration, queries)
        if not self.dropped and len(calibration) == len(self.rows):
            return Summation(self.rows.recut(self.chunk), self.sums, self.chunk, self.cost)
        # Positions among the rows that the trees were grown on: where the whole trees are.
        start, stop = -(-self.dropped // self.chunk) * self.chunk, len(self.rows)
        parts = [calibration]
        if start < stop:
            ends = (0, start - self.dropped), (stop - self.dropped, len(calibration))
            parts = [calibration.window(*span) for span in ends if span[0] < span[1]]
        parts = [rows.recut(self.chunk) for rows in parts]
        parts += [self.rows.recut(self.chunk).window(start, stop)] if start < stop else []
        return Summation(chain(parts), self.sums, self.chunk, self.cost)

    def updated(self, added: Rows, dropped: Rows | None, calibration: Callable[[], Rows]) -> Self:
        return replace(self, dropped=self.dropped + len(dropped or ()))

    def exact(self) -> Engine:
        return ExactEngine()
