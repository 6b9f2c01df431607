"""One tree over all rows, cut into cells that are stored one after the other and read singly."""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, Protocol, Self

import cloudpickle
import numpy as np
from dask.base import tokenize

from kfc_dask.arrays.blocks import Records
from kfc_dask.arrays.layers import InMemory, Reader
from kfc_dask.compute.distances import Metric
from kfc_dask.engines.tree.partition import (
    GROUP,
    boxes_of,
    cells_of,
    tree_order,
    turned,
    within_reach,
)
from kfc_dask.state import stored

_CELL_BYTES = 16_000_000
_CACHED_CELLS = 6
# Queries walk in runs of neighbours, which find the same nodes in the CPU's cache.
_QUERY_RUN = 64


def cell_rows(width: int) -> int:
    return max(_CELL_BYTES // (8 * (width + 2)), 256)


@stored("centre", "axes", "stretch")
@dataclass(frozen=True, eq=False)
class Frame:
    """The principal ``axes``, a row each, and how much each counts when rows are put in order."""

    centre: np.ndarray
    axes: np.ndarray
    stretch: np.ndarray

    @classmethod
    def of(cls, points: np.ndarray, split: int, scales: Sequence[float]) -> Self:
        """The axes are turned, as predictions are nearly collinear; two spaces each on its own."""
        centre, width = np.median(points, axis=0), points.shape[1]
        axes, stretch = np.zeros((width, width)), np.ones(width)
        spaces = [slice(split), slice(split, None)] if len(scales) == 2 else [slice(None)]
        for space, scale in zip(spaces, scales, strict=True):
            gaps = points[:, space] - centre[space]
            axes[space, space], stretch[space] = np.linalg.eigh(gaps.T @ gaps)[1].T, scale
        return cls(centre, axes, stretch / max(scales) if any(scales) else np.ones(width))

    def turned(self, points: np.ndarray) -> np.ndarray:
        return turned(points, self.centre, self.axes)

    def stretched(self, turned: np.ndarray) -> np.ndarray:
        return turned if (self.stretch == 1).all() else turned * self.stretch

    def in_tree_order(self, block: Records) -> Records:
        return block.taken(tree_order(self.stretched(self.turned(block.points))))


@stored("planes", "boxes", "counts", "weights")
@dataclass(frozen=True, eq=False)
class Top:
    """The small top of the tree: where cells lie, and how many rows and how much weight they hold.

    ``boxes`` has the shape (cell, low or high, axis).
    """

    planes: np.ndarray
    boxes: np.ndarray
    counts: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, block: Records, frame: Frame, planes: np.ndarray) -> "Top":
        points, count = frame.turned(block.points), len(planes) + 1
        cells = cells_of(planes, frame.stretched(points), block.number)
        totals = (np.bincount(cells, weights, count) for weights in (None, block.weights))
        return cls(planes, np.stack(boxes_of(points, cells, count), axis=1), *totals)

    def __add__(self, other: "Top") -> "Top":
        both = np.stack([self.boxes, other.boxes])
        boxes = np.stack([both[:, :, 0].min(axis=0), both[:, :, 1].max(axis=0)], axis=1)
        return Top(self.planes, boxes, self.counts + other.counts, self.weights + other.weights)


def homes_of(frame: Frame, planes: np.ndarray, block: Records) -> np.ndarray:
    """The cell that each row lies in."""
    return cells_of(planes, frame.stretched(frame.turned(block.points)), block.number)


class Search(Protocol):
    """What some queries look for, one cell at a time."""

    metric: Metric

    def visit(self, cell: int, chosen: np.ndarray) -> None:
        """Take in this cell's rows, for these queries."""

    def reach(self) -> np.ndarray:
        """The scaled distance beyond which a cell no longer matters to each query."""


@dataclass(frozen=True, eq=False)
class Placed:
    """Queries in the ``order`` of their home cells, which start at ``edges``."""

    turned: np.ndarray
    order: np.ndarray
    edges: np.ndarray

    def restored(self, found: np.ndarray) -> np.ndarray:
        """What was found for each of them, in the order that they came in."""
        result = np.empty_like(found)
        result[self.order] = found
        return result


@dataclass(frozen=True, eq=False)
class Cells:
    """The tree as a task gets it. Rows with a number below ``first_number`` no longer count."""

    frame: Frame
    top: Top
    source: InMemory | Reader
    first_number: int = 0

    @classmethod
    def of_loose(cls, block: Records, frame: Frame) -> Self:
        """A tree of one cell, for rows that the stored tree does not have."""
        top = Top.of(block, frame, np.empty((0, 4)))
        return cls(frame, top, InMemory([frame.in_tree_order(block)], [len(block)]))

    @cached_property
    def _token(self) -> str:
        return tokenize(self.frame.axes, self.top.counts, self.source, self.first_number)

    def __dask_tokenize__(self) -> str:
        return self._token

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_cached"}

    def read(self, cell: int, needed: Sequence[str]) -> Records:
        """The cell's rows. Of their folds and numbers, only what is ``needed`` is surely there."""
        start = int(self.top.counts[:cell].sum())
        source, stop = self.source, start + int(self.top.counts[cell])
        if isinstance(source, InMemory):
            return source.read(start, stop)
        spared = {"fold", "number"} - {*needed, "number" if self.first_number else ""}
        return (source.without(spared) if hasattr(source, "without") else source)(start, stop)()

    def kept(self, block: Records) -> np.ndarray:
        return block.number >= self.first_number if self.first_number else np.ones(len(block), bool)

    @cached_property
    def _cached(self) -> Callable[[bytes, int], Any]:
        # A copy without this cache, so that no cycle keeps the trees alive after the model.
        plain, held = replace(self), isinstance(self.source, InMemory)
        # Room for a second tree of each cell, as intervals need one beside that of the mean.
        size = 2 * len(self.top.counts) + 2 if held else _CACHED_CELLS
        return lru_cache(size)(lambda make, cell: pickle.loads(make)(plain, cell))

    def trees(self, make: Callable[["Cells", int], Any]) -> Callable[[int], Any]:
        """``make(self, cell)`` for any cell. The latest ones are kept for later calls."""
        key = cloudpickle.dumps(make)
        return lambda cell: self._cached(key, cell)

    def place(self, points: np.ndarray) -> Placed:
        points = self.frame.turned(points)
        homes = cells_of(self.top.planes, self.frame.stretched(points))
        order = np.argsort(homes, kind="stable")
        edges = np.append(0, np.bincount(homes, minlength=len(self.top.counts)).cumsum())
        for cell in np.flatnonzero(np.diff(edges) > _QUERY_RUN):
            some = order[edges[cell] : edges[cell + 1]]
            some[:] = some[tree_order(self.frame.stretched(points.take(some, axis=0)), _QUERY_RUN)]
        return Placed(points.take(order, axis=0), order, edges)

    def search(self, queries: Placed, searches: Sequence[Search]) -> None:
        """Each query visits its own cell, and then those others that can still matter to it."""
        points, edges = queries.turned, queries.edges
        for cell in np.flatnonzero(np.diff(edges)).tolist():
            for search in searches:
                search.visit(cell, np.arange(edges[cell], edges[cell + 1]))
        if len(self.top.counts) == 1:
            return
        starts = np.arange(0, len(points), GROUP)
        boxes = boxes_of(points, np.arange(len(points)) // GROUP, len(starts))
        reaches = [search.reach() for search in searches]
        groups = [(*boxes, np.maximum.reduceat(reach, starts)) for reach in reaches]
        # Backwards, to begin with the cells that are still in the cache.
        for cell in reversed(range(len(self.top.counts))):
            box, home = self.top.boxes[cell], edges[cell : cell + 2]
            for search, reach, group in zip(searches, reaches, groups, strict=True):
                chosen = within_reach(search.metric, box, points, reach, group, *home)
                if len(chosen):
                    search.visit(cell, chosen)
