"""Approximate sums through one k-d tree for each block of calibration rows.

Each block is stored in tree order, with its splits. Node summaries take one quick pass, and are
made by the task that needs them: they depend on the aggregator and on the fold that is left out.
Rows that an update added, or left over from a block, are put in order by that task too.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from kfc_dask.arrays.blocks import Records
from kfc_dask.arrays.rows import Rows, chain
from kfc_dask.components.weighting import Weighting, side_by_side
from kfc_dask.compute.sums import Sums
from kfc_dask.compute.tree_building import summarised, tree_order
from kfc_dask.compute.tree_sums import Accuracy, tiling, tree_sums
from kfc_dask.engines.base import Engine, Summation, Terms
from kfc_dask.engines.exact import ExactEngine
from kfc_dask.state import stored

_FEWEST_ROWS = 2000
# Making a block's summaries costs as much as this many queries' exact sums.
_FEWEST_QUERIES = 64


def why_no_tree(weighting: Weighting, rows: int) -> str | None:
    if weighting.distance.name not in ("euclidean", "sqeuclidean"):
        return "the tree needs the euclidean or the sqeuclidean distance"
    if weighting.kernel.function:
        return "the tree needs a built-in kernel"
    return f"the tree needs {_FEWEST_ROWS:,} calibration rows" if rows < _FEWEST_ROWS else None


@stored("centre", "axes", "unit", "share")
@dataclass(frozen=True, eq=False)
class TreeSums:
    """The principal axes that the trees split along, and the accuracy of their summaries.

    A summary may move a prediction by ``share`` of ``unit``, a typical error of the model.
    """

    centre: np.ndarray
    axes: np.ndarray
    unit: float
    share: float

    @classmethod
    def planned(cls, sample: Records, share: float) -> Self:
        """From some calibration rows. The axes are turned, as predictions are nearly collinear."""
        centre, y = sample.points.mean(axis=0), sample.target - sample.target.mean()
        points = sample.points - centre
        stacked = sample.base is not None
        errors = y - (sample.base[:, 0] if stacked else points @ np.linalg.lstsq(points, y)[0])
        return cls(centre, np.linalg.eigh(points.T @ points)[1], float(errors.std()), share)

    def turned(self, points: np.ndarray) -> np.ndarray:
        return (points - self.centre) @ self.axes

    def in_tree_order(self, block: Records) -> Records:
        order, splits = tree_order(self.turned(block.points))
        return replace(replace(block, number=None)[order], splits=splits)

    def __call__(
        self, queries: Records, block: Records, weighting: Weighting, terms: Terms
    ) -> Sums:
        settings = [(weighting.scales[0], self.share)]
        return self.trials(queries, block, weighting, terms, settings)[0][:, 0]

    def trials(
        self,
        queries: Records,
        block: Records,
        weighting: Weighting,
        terms: Terms,
        settings: list[tuple[float, float]],
        alone: bool = False,
    ) -> tuple[Sums, np.ndarray]:
        """Sums of shape (query, setting, value) for each (bandwidth, share), and their costs."""
        block = self.in_tree_order(block) if block.splits is None else block
        rows, values = terms.of(block, queries=0)
        tree = summarised(block.splits, terms.kept(block), self.turned(rows), values)
        points = self.turned(queries.points)
        order, profile = tiling(points, alone), weighting.kernel.profile
        found = [
            tree_sums(
                weighting.scaled(bandwidth).metric(points.shape[1]),
                profile,
                Accuracy(float(share), self.unit),
                points,
                order,
                tree,
            )
            for bandwidth, share in settings
        ]
        return side_by_side([sums for sums, _ in found]), np.array([cost for _, cost in found])


@stored("sums", "rows", "chunk", "cost", "rms_error", "worst_error", "dropped")
@dataclass(frozen=True)
class TreeEngine:
    """``rows`` has a tree in every ``chunk`` of them. The errors were measured, in RMSEs.

    Updates have since ``dropped`` that many of the oldest calibration rows.
    """

    sums: TreeSums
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
            return self.trees()
        # Positions among the rows that the trees were grown on: where the whole trees are.
        start, stop = -(-self.dropped // self.chunk) * self.chunk, len(self.rows)
        parts = [calibration]
        if start < stop:
            ends = (0, start - self.dropped), (stop - self.dropped, len(calibration))
            parts = [calibration.window(*span) for span in ends if span[0] < span[1]]
        parts = [rows.recut(self.chunk) for rows in parts]
        parts += [self.rows.recut(self.chunk).window(start, stop)] if start < stop else []
        return Summation(chain(parts), self.sums, self.chunk, self.cost)

    def trees(self) -> Summation:
        return Summation(self.rows.recut(self.chunk), self.sums, self.chunk, self.cost)

    def updated(self, added: Rows, dropped: Rows | None, calibration: Callable[[], Rows]) -> Self:
        return replace(self, dropped=self.dropped + len(dropped or ()))

    def exact(self) -> Engine:
        return ExactEngine()


def ordered_for_trees(rows: Rows, sums: TreeSums, chunk: int) -> Rows:
    like = replace(rows.like, number=None, splits=np.empty(0))
    return rows.recut(chunk).scheduled().map(sums.in_tree_order, like=like)
