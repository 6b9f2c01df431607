"""One tree over all rows, cut into cells that are stored one after the other and read singly."""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, Protocol, Self

import cloudpickle
import numpy as np
from dask.base import tokenize

from kfc_dask.arrays.blocks import Records, edges_of, uniform_sizes
from kfc_dask.arrays.layers import InMemory, Reader
from kfc_dask.compute.distances import Metric
from kfc_dask.compute.lanes import CHILDREN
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
# The rows of one box of the outline: a whole node of the cell's tree, three levels up.
_OUTLINED_ROWS = CHILDREN**3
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

    ``boxes`` has the shape (cell, low or high, axis). After rows were dropped, the boxes and the
    weights are upper bounds.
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


@stored("boxes", "weights", "sizes")
@dataclass(frozen=True, eq=False)
class Outline:
    """Some dozens of boxes that cover each cell's rows, with a bound on the weight in each.

    They tell a query that a cell cannot matter to it, before the cell is read. ``boxes`` has the
    shape (cell, box, low or high, axis). In no box is the mean size of the values that are averaged
    above its cell's number in ``sizes``, which is infinite where that is not known.
    """

    boxes: np.ndarray
    weights: np.ndarray
    sizes: np.ndarray

    @classmethod
    def of_cell(cls, block: Records, frame: Frame, values: np.ndarray) -> "Outline":
        """Of one cell's rows, in tree order, and their values."""
        runs = np.arange(len(block)) // _OUTLINED_ROWS
        weights = np.bincount(runs, block.weights)
        boxes = np.stack(boxes_of(frame.turned(block.points), runs, len(weights)), axis=1)
        sizes = np.bincount(runs, block.weights * np.linalg.norm(values, axis=1)) / weights
        return cls(boxes[None], weights[None], sizes.max(keepdims=True))

    @classmethod
    def joined(cls, outlines: Sequence["Outline"], counts: np.ndarray) -> "Outline":
        """Of all cells, from the outlines of those whose count of rows is not zero."""
        shape = len(counts), max(outline.weights.size for outline in outlines)
        boxes = np.zeros(shape + outlines[0].boxes.shape[2:])
        weights = np.zeros(shape)
        for cell, outline in zip(np.flatnonzero(counts), outlines, strict=True):
            size = outline.weights.size
            boxes[cell, :size], weights[cell, :size] = outline.boxes[0], outline.weights[0]
        sizes = np.zeros(len(counts))
        sizes[counts > 0] = [outline.sizes[0] for outline in outlines]
        return cls(boxes, weights, sizes)

    def without_sizes(self) -> "Outline":
        return replace(self, sizes=np.full(len(self.sizes), np.inf))


def homes_of(frame: Frame, planes: np.ndarray, block: Records) -> np.ndarray:
    """The cell that each row lies in."""
    return cells_of(planes, frame.stretched(frame.turned(block.points)), block.number)


def read_rows(source: Any, start: int, stop: int, needed: Sequence[str]) -> Records:
    """Rows from memory or from a reader, which may skip folds and numbers if not ``needed``."""
    if isinstance(source, InMemory):
        return source.read(start, stop)
    if hasattr(source, "without"):
        source = source.without({"fold", "number"} - set(needed))
    return source(start, stop)()


class Search(Protocol):
    """What some queries look for, one cell at a time."""

    metric: Metric

    def visit(self, cell: int, chosen: np.ndarray) -> None:
        """Take in this cell's rows, for these queries."""

    def reach(self) -> np.ndarray:
        """The scaled distance beyond which a cell no longer matters to each query."""

    def needing(self, cell: int, within_reach: np.ndarray) -> np.ndarray:
        """Those of these queries that must visit the cell, on a closer look."""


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
    """The tree as a task gets it: the cells of its table, and after them those of loose rows.

    Loose rows are calibration rows that the table does not have. Their cells have no known place,
    so every query visits them, and they are put in tree order as they are read.
    """

    frame: Frame
    top: Top | None = None
    outline: Outline | None = None
    source: InMemory | Reader | None = None
    loose: InMemory | Reader | None = None
    loose_counts: tuple[int, ...] = ()

    def with_loose(self, source: InMemory | Reader, count: int) -> Self:
        sizes = uniform_sizes(count, cell_rows(len(self.frame.centre)))
        return replace(self, loose=source, loose_counts=sizes)

    def with_block(self, block: Records) -> Self:
        """With these rows as the loose ones."""
        return self.with_loose(InMemory([block], [len(block)]), len(block))

    @cached_property
    def counts(self) -> list[int]:
        """The number of rows in each cell of the table."""
        return self.top.counts.tolist() if self.top else []

    def box(self, cell: int) -> np.ndarray | None:
        """The cell's lowest and highest coordinates, or None for loose rows."""
        return self.top.boxes[cell] if self.top and cell < len(self.counts) else None

    @cached_property
    def _token(self) -> str:
        return tokenize(self.frame.axes, self.counts, self.source, self.loose, self.loose_counts)

    def __dask_tokenize__(self) -> str:
        return self._token

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_cached"}

    def read(self, cell: int, needed: Sequence[str]) -> Records:
        """The cell's rows in tree order. Folds and numbers may be absent unless ``needed``."""
        if cell < len(self.counts):
            start, stop = edges_of(self.counts)[cell : cell + 2]
            return read_rows(self.source, start, stop, needed)
        start, stop = edges_of(self.loose_counts)[cell - len(self.counts) :][:2]
        return self.frame.in_tree_order(read_rows(self.loose, start, stop, needed))

    @cached_property
    def _cached(self) -> Callable[[bytes, int], Any]:
        # A copy without this cache, so that no cycle keeps the trees alive after the model.
        plain, held = replace(self), not (callable(self.source) or callable(self.loose))
        # Room for a second tree of each cell, as intervals need one beside that of the mean.
        size = 2 * (len(self.counts) + len(self.loose_counts)) + 2 if held else _CACHED_CELLS
        return lru_cache(size)(lambda make, cell: pickle.loads(make)(plain, cell))

    def trees(self, make: Callable[["Cells", int], Any]) -> Callable[[int], Any]:
        """``make(self, cell)`` for any cell. The latest ones are kept for later calls."""
        key = cloudpickle.dumps(make)
        return lambda cell: self._cached(key, cell)

    def place(self, points: np.ndarray) -> Placed:
        """Sort the queries by their cells, and within those into runs of neighbours."""
        points = self.frame.turned(points)
        planes = self.top.planes if self.top else np.empty((0, 4))
        homes = cells_of(planes, self.frame.stretched(points))
        order = np.argsort(homes, kind="stable")
        edges = np.append(0, np.bincount(homes, minlength=len(planes) + 1).cumsum())
        for cell in np.flatnonzero(np.diff(edges) > _QUERY_RUN):
            some = order[edges[cell] : edges[cell + 1]]
            some[:] = some[tree_order(self.frame.stretched(points.take(some, axis=0)), _QUERY_RUN)]
        return Placed(points.take(order, axis=0), order, edges)

    def search(self, queries: Placed, searches: Sequence[Search]) -> None:
        """Each query visits its own cell, the loose ones, and those others that still matter."""
        points, edges, count = queries.turned, queries.edges, len(self.counts)
        for cell in np.flatnonzero(np.diff(edges)).tolist() if count else []:
            for search in searches if self.counts[cell] else []:
                search.visit(cell, np.arange(edges[cell], edges[cell + 1]))
        for cell in range(count, count + len(self.loose_counts)):
            for search in searches:
                search.visit(cell, np.arange(len(points)))
        if self.top is None or count == 1:
            return
        starts = np.arange(0, len(points), GROUP)
        boxes = boxes_of(points, np.arange(len(points)) // GROUP, len(starts))
        reaches = [search.reach() for search in searches]
        groups = [(*boxes, np.maximum.reduceat(reach, starts)) for reach in reaches]
        # Backwards, to begin with the cells that are still in the cache.
        for cell in np.flatnonzero(self.counts)[::-1].tolist():
            box = self.top.boxes[cell]
            home_start, home_stop = edges[cell : cell + 2]
            for search, reach, group in zip(searches, reaches, groups, strict=True):
                near = within_reach(search.metric, box, points, reach, group, home_start, home_stop)
                if len(near) and len(chosen := search.needing(cell, near)):
                    search.visit(cell, chosen)
