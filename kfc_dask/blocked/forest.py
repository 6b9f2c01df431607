"""One tree for each block of calibration rows, and sums through them.

A forest's table is the calibration table with each block's rows in tree order, and its splits in
the last column. Node summaries take one quick pass, and are made by the task that needs them: they
depend on the aggregator and on the fold that is left out.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from kfc_dask.blocked.calibration import FOLD, POINT, SOURCE, TARGET, Operands
from kfc_dask.blocked.rows import Rows
from kfc_dask.components.weighting import Weighting, side_by_side
from kfc_dask.compute.distances import EUCLIDEAN, SQEUCLIDEAN
from kfc_dask.compute.sums import Sums
from kfc_dask.compute.tree_building import Tree, summarised, tree_order
from kfc_dask.compute.tree_sums import Accuracy, tiling, tree_sums


def why_no_tree(weighting: Weighting) -> str | None:
    if weighting.distance.code not in (EUCLIDEAN, SQEUCLIDEAN):
        return "the tree needs the euclidean or the sqeuclidean distance"
    return "the tree needs a built-in kernel" if weighting.kernel.function else None


@dataclass(frozen=True, eq=False)
class Forest:
    """The trees' principal axes, their rows a block, and the accuracy of their summaries."""

    centre: np.ndarray
    axes: np.ndarray
    chunk: int
    unit: float
    share: float

    @classmethod
    def planned(cls, sample: np.ndarray, chunk: int, share: float) -> Self:
        """From some calibration rows. The axes are turned, as predictions are nearly collinear."""
        centre, y = sample[:, POINT].mean(axis=0), sample[:, TARGET] - sample[:, TARGET].mean()
        points = sample[:, POINT] - centre
        errors = y - points @ np.linalg.lstsq(points, y)[0]
        return cls(centre, np.linalg.eigh(points.T @ points)[1], chunk, float(errors.std()), share)

    def turned(self, points: np.ndarray) -> np.ndarray:
        return (points - self.centre) @ self.axes

    def grown(self, rows: Rows) -> Rows:
        """The forest's table."""
        rows = rows.recut(self.chunk).scheduled().map(self._in_tree_order)
        return Rows.from_blocks(rows.blocks(), rows.sizes, rows.like)

    def _in_tree_order(self, block: np.ndarray) -> np.ndarray:
        order, splits = tree_order(self.turned(block[:, POINT]))
        ordered = block[order]
        ordered[:, SOURCE] = splits
        return ordered

    def tree(self, block: np.ndarray, operands: Operands) -> Tree:
        kept = block[:, FOLD] != (-1 if operands.fold is None else operands.fold)
        points, values = operands(block, queries=0)
        return summarised(block[:, SOURCE], kept, self.turned(points), values)

    def sums(
        self, queries: np.ndarray, block: np.ndarray, weighting: Weighting, operands: Operands
    ) -> Sums:
        settings = [(weighting.scales[0], self.share)]
        return self.trials(queries, block, weighting, operands, settings)[0][:, 0]

    def trials(
        self,
        queries: np.ndarray,
        block: np.ndarray,
        weighting: Weighting,
        operands: Operands,
        settings: list[tuple[float, float]],
        alone: bool = False,
    ) -> tuple[Sums, np.ndarray]:
        """Sums of shape (query, setting, value) for each (bandwidth, share), and their costs."""
        tree, queries = self.tree(block, operands), self.turned(queries)
        order, profile = tiling(queries, alone), weighting.kernel.profile
        found = [
            tree_sums(
                weighting.scaled(bandwidth).metric(queries.shape[1]),
                profile,
                Accuracy(float(share), self.unit),
                queries,
                order,
                tree,
            )
            for bandwidth, share in settings
        ]
        return side_by_side([sums for sums, _ in found]), np.array([cost for _, cost in found])
