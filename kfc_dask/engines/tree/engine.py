"""Approximate sums through one k-d tree over all calibration rows.

The rows are stored in tree order, cell after cell. Node summaries take one quick pass over a cell,
and are made by the task that opens it: they depend on the aggregator and on the folds it may see.
Loose rows, such as those that an update added, are put in order by that task too.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self
from weakref import WeakKeyDictionary

import dask.array as da
import numpy as np

from kfc_dask.arrays.blocks import Records, edges_of
from kfc_dask.arrays.inputs import from_memory
from kfc_dask.arrays.layers import OPAQUE, InMemory
from kfc_dask.arrays.rows import Rows, chain
from kfc_dask.components.aggregators import Aggregator
from kfc_dask.components.weighting import Weighting, side_by_side
from kfc_dask.compute.sums import Sums
from kfc_dask.engines.base import Engine, Summands, Summation
from kfc_dask.engines.exact import ExactEngine, exact_sums
from kfc_dask.engines.neighbors import Nearest
from kfc_dask.engines.tree.cells import (
    Cells,
    Frame,
    Outline,
    Placed,
    Top,
    cell_rows,
    homes_of,
    read_rows,
)
from kfc_dask.engines.tree.searches import Allowance, HistogramSearch, NearestSearch, SumSearch
from kfc_dask.engines.tree.summaries import Accuracy
from kfc_dask.io.store.records import joined, window_of
from kfc_dask.state import stored

_FEWEST_ROWS = 2000
# Putting loose rows in order costs as much as this many queries' exact sums over them.
FEWEST_QUERIES = 256
# Loose rows on the workers join the tree if they fill at most this many cells. More are summed
# apart from it, in blocks of ``_BLOCK_CELLS`` cells.
_JOINED_CELLS, _BLOCK_CELLS = 8, 3
# Single precision is off by 1e-7 of a cell's size, which may be a tenth of the tolerance.
_DIGITS_A_TOLERANCE = 1e6
# A histogram may leave out this share of the tolerance, as a share of its weight.
_LOST = 0.1
# The bound on the error of a sum of weights alone, in tolerances.
_WEIGHT_SHARE = 4.0
# Weight this far below the aggregator's least no longer matters, since the fallback answers.
_BELOW_MIN_WEIGHT = 2.0**-10
_DROPPING = "dropping rows from the tree"


def why_no_tree(weighting: Weighting, rows: int) -> str | None:
    if weighting.distance.name not in ("euclidean", "sqeuclidean"):
        return "the tree needs the euclidean or the sqeuclidean distance"
    if weighting.kernel.function:
        return "the tree needs a built-in kernel"
    return f"the tree needs {_FEWEST_ROWS:,} calibration rows" if rows < _FEWEST_ROWS else None


@stored("frame", "unit", "span", "tolerance", "share")
@dataclass(frozen=True, eq=False)
class TreeWalks:
    """The results of a block of queries over the tree's cells, or over a block of loose rows.

    Each query's error is held to ``share`` of ``unit``, a typical error of the model. ``span`` is
    the range of the values that are averaged. A block that is summed ``apart`` from other rows does
    not know where in that range the prediction will lie, and so must get its weight right as well.
    """

    frame: Frame
    unit: float
    span: float
    tolerance: float
    share: float
    apart: bool = False

    def _placed(self, queries: Records, block: Cells | Records) -> tuple[Cells, Placed]:
        cells = block if isinstance(block, Cells) else Cells(self.frame).with_block(block)
        return cells, cells.place(queries.points)

    def _digits(self, aggregator: Aggregator) -> float:
        # With no least weight, a query at any distance is answered, and needs all its digits.
        return self.tolerance * _DIGITS_A_TOLERANCE * (aggregator.min_weight > 0)

    def _allowance(self, aggregator: Aggregator, share: float) -> Allowance:
        unit = self.unit / max(float(getattr(aggregator, "gain", 1.0)), 1.0)
        prior = getattr(aggregator, "prior", 0.0) + _BELOW_MIN_WEIGHT * aggregator.min_weight
        # An error in one part's weight moves the whole mean most where two parts weigh the same.
        outside = self.span / unit / 4 if self.apart else 0.0
        accuracy = Accuracy(float(share), unit, math.log2(prior) if prior else -math.inf, outside)
        return Allowance(accuracy, self.span, self._digits(aggregator), aggregator.min_weight)

    def __call__(
        self, queries: Records, block: Any, weighting: Weighting, summands: Summands
    ) -> Sums:
        if isinstance(block, Records) and len(queries) < FEWEST_QUERIES:
            return exact_sums(queries, block, weighting, summands)
        (search,) = self._searched(queries, block, summands, [(weighting, self.share)])
        return search.bounded_result(queries.points)

    def _searched(
        self,
        queries: Records,
        block: Any,
        summands: Summands,
        settings: Sequence[tuple[Weighting, float]],
    ) -> list[SumSearch]:
        (cells, placed), aggregator = self._placed(queries, block), summands.aggregator
        searches = [
            SumSearch(cells, placed, weighting, summands, self._allowance(aggregator, share))
            for weighting, share in settings
        ]
        cells.search(placed, searches)
        return searches

    def trials(
        self,
        queries: Records,
        block: Any,
        summands: Summands,
        settings: Sequence[tuple[Weighting, float]],
    ) -> tuple[Sums, np.ndarray]:
        """Sums of shape (query, setting, value) for each (weighting, share), and their costs.

        They serve means over many queries, so no query searches twice: that reads cells again.
        """
        searches = self._searched(queries, block, summands, settings)
        costs = np.array([search.cost for search in searches])
        return side_by_side([search.result() for search in searches]), costs

    def _weights(
        self, cells: Cells, placed: Placed, weighting: Weighting, summands: Summands
    ) -> SumSearch:
        accuracy = Accuracy(_WEIGHT_SHARE * self.tolerance, unit=1.0, outside=1.0)
        allowance = Allowance(accuracy, span=0.0, digits=self._digits(summands.aggregator))
        return SumSearch(cells, placed, weighting, None, allowance)

    def plain_and_squared(
        self, queries: Records, block: Any, weighting: Weighting, summands: Summands
    ) -> Sums:
        cells, placed = self._placed(queries, block)
        weightings = weighting, replace(weighting, squared=True)
        searches = [self._weights(cells, placed, each, summands) for each in weightings]
        cells.search(placed, searches)
        return side_by_side([_as_values(search.result(), summands) for search in searches])

    def nearest_sums(
        self, queries: Records, block: Any, weighting: Weighting, summands: Summands, k: int
    ) -> Nearest:
        cells, placed = self._placed(queries, block)
        weights = self._weights(cells, placed, weighting, summands)
        nearest = NearestSearch(cells, placed, queries.points, weights.metric, k)
        cells.search(placed, [weights, nearest])
        sums = _as_values(weights.result(), summands)
        return Nearest(sums.totals, sums.shift, nearest.result())

    def binned_sums(
        self,
        queries: Records,
        block: Any,
        weighting: Weighting,
        summands: Summands,
        places: Callable[[Records], np.ndarray],
        count: int,
    ) -> Sums:
        cells, placed = self._placed(queries, block)
        lost = _LOST * self.tolerance
        search = HistogramSearch(cells, placed, weighting, summands, places, count, lost)
        cells.search(placed, [search])
        return search.result()


def _as_values(weights: Sums, summands: Summands) -> Sums:
    """The whole weight, where the aggregator looks for it."""
    return replace(
        weights, totals=np.pad(weights.totals, ((0, 0), (0, summands.aggregator.width - 1)))
    )


def _number_bits(block: Records) -> np.ndarray:
    """A bit for each row number up to the block's highest, set for the block's own."""
    bits = np.zeros(int(block.number.max()) // 8 + 1, np.uint8)
    np.bitwise_or.at(bits, block.number >> 3, (1 << (block.number & 7)).astype(np.uint8))
    return bits


def _either(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    size = max(len(a), len(b))
    return np.pad(a, (0, size - len(a))) | np.pad(b, (0, size - len(b)))


def _is_set(bits: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    set_bits = bits.take(numbers >> 3, mode="clip") >> (numbers & 7) & 1
    return (numbers < 8 * len(bits)) & (set_bits == 1)


def _count_set(block: Records, bits: np.ndarray) -> int:
    return int(_is_set(bits, block.number).sum())


@dataclass(frozen=True, eq=False)
class _ThinnedCell:
    """A reader of one cell without the rows whose numbers are ``dropped``, in tree order again."""

    read_cell: Callable[[], Records]
    dropped: np.ndarray
    frame: Frame

    def read(self, start: int, stop: int) -> Records:
        block = self.read_cell()
        return self.frame.in_tree_order(block[~_is_set(self.dropped, block.number)])[start:stop]

    def __call__(self, start: int, stop: int) -> Callable[[], Records]:
        return partial(self.read, start, stop)


@stored("walks", "top", "outline", "rows", "cost", "rms_error", "worst_error")
@dataclass(frozen=True)
class TreeEngine:
    """``rows`` is the tree's table. It has the first calibration rows, and the rest are loose.

    A query costs as much as ``cost`` pairs of the exact sum. The errors were measured, in RMSEs.
    """

    walks: TreeWalks
    top: Top | None = None
    outline: Outline | None = None
    rows: Rows | None = None
    cost: float = 0.0
    rms_error: float = 0.0
    worst_error: float = 0.0

    @cached_property
    def _blocks(self) -> WeakKeyDictionary[Rows, Rows]:
        """The tree's one block for these calibration rows. It keeps the cells that were opened."""
        return WeakKeyDictionary()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_blocks"}

    def _one_block(self, calibration: Rows, loose: Rows | None) -> Rows:
        """The table and these loose rows as one block of ``Cells``, so that a task has all."""
        if calibration not in self._blocks:
            table: Any = self.rows.source if self.rows else None
            cells = Cells(self.walks.frame, self.top, self.outline, table)
            size = len(self.rows or ()) + len(loose or ())
            if loose and isinstance(loose.source, da.Array):
                block = loose.recut(len(loose)).map(cells.with_block, sizes=[size])
            else:
                cells = cells.with_loose(loose.source, len(loose)) if loose else cells
                block = Rows(InMemory([cells], [size], "tree"), (size,), calibration.like, True)
            self._blocks[calibration] = block
        return self._blocks[calibration]

    def summation(self, calibration: Rows, queries: int) -> Summation:
        cell = cell_rows(calibration.width)
        grown = len(self.rows or ())
        cost = self.cost
        loose = calibration.window(grown, len(calibration)) if grown < len(calibration) else None
        held = sum(len(rows) for rows in (self.rows, loose) if rows and rows.eager)
        homes, walks, chunk = None, self.walks, min(_BLOCK_CELLS * cell, len(calibration))
        if not (self.rows and self.rows.eager):  # each query may have to read a cell
            cost += min(len(calibration) / max(queries, 1), cell)
            homes = partial(homes_of, walks.frame, self.top.planes) if self.top else None
        if loose and not grown and 0 < queries < FEWEST_QUERIES:  # those are summed exactly
            blocks = loose.recut(chunk)
        elif loose and isinstance(loose.source, da.Array) and len(loose) > _JOINED_CELLS * cell:
            table = [self._one_block(calibration, None)] if grown else []
            blocks = chain([*table, loose.recut(chunk)])
            walks = replace(walks, apart=True)
        else:
            blocks = self._one_block(calibration, loose)
        return Summation(blocks, walks, chunk, cost, held=held, walks=walks, homes=homes)

    def updated(self, added: Rows, dropped: Rows | None, remaining: Callable[[], Rows]) -> Self:
        """Added rows are loose. Dropped ones leave the table, where only their cells change."""
        # Values are taken from a mean or a stack, which the update moves.
        outline = self.outline and self.outline.without_sizes()
        return replace(self, outline=outline)._without(dropped)

    def _without(self, dropped: Rows | None) -> Self:
        if not dropped or self.top is None or self.rows is None:
            return self
        bits = dropped.map(_number_bits, like=OPAQUE).total(_either, _DROPPING)
        # Numbers decide, and not the planes: another CPU may round a row to their other side.
        lost, counts = np.zeros_like(self.top.counts), self.top.counts
        lost[counts > 0] = self.rows.with_sizes(counts.tolist()).per_block(
            _count_set, bits, stage=_DROPPING
        )
        if not lost.any():
            return self
        if (lost == counts).all():
            return replace(self, top=None, outline=None, rows=None)
        parts, unchanged_from, edges = [], 0, edges_of(counts.tolist())
        for cell in np.flatnonzero(lost).tolist():
            start = edges[cell]
            stop = edges[cell + 1]
            left = int(counts[cell] - lost[cell])
            if unchanged_from < start:
                parts.append(window_of(self.rows, unchanged_from, start))
            if left:
                parts.append(self._thinned(self.rows, start, stop, bits, left))
            unchanged_from = stop
        if unchanged_from < len(self.rows):
            parts.append(window_of(self.rows, unchanged_from, len(self.rows)))
        return replace(self, top=replace(self.top, counts=counts - lost), rows=joined(parts))

    def _thinned(self, rows: Rows, start: int, stop: int, dropped: np.ndarray, left: int) -> Rows:
        """The ``left`` rows of one cell: in memory if the table is, and else made as it is read."""
        read_cell = partial(read_rows, rows.source, start, stop, needed=("fold", "number"))
        reader = _ThinnedCell(read_cell, dropped, self.walks.frame)
        return (
            from_memory(reader.read(0, left), "tree")
            if rows.eager
            else Rows(reader, (left,), rows.like)
        )

    def for_other_points(self, width: int) -> "TreeEngine":
        """For the same rows in another space, where all are loose and only bounds are trusted."""
        frame = Frame(np.zeros(width), np.eye(width), np.ones(width))
        return TreeEngine(replace(self.walks, frame=frame), cost=self.cost)

    def exact(self) -> Engine:
        return ExactEngine()
