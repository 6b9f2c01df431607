"""Approximate sums through one k-d tree over all calibration rows.

The rows are stored in tree order, cell after cell. Node summaries take one quick pass over a cell,
and are made by the task that opens it: they depend on the aggregator and on the folds it may see.
Rows that an update added are put in order by that task too.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from kfc_dask.arrays.blocks import Records
from kfc_dask.arrays.layers import InMemory
from kfc_dask.arrays.rows import Rows, chain
from kfc_dask.components.weighting import Weighting, side_by_side
from kfc_dask.compute.sums import Sums
from kfc_dask.engines.base import Engine, Summands, Summation
from kfc_dask.engines.exact import ExactEngine, exact_sums
from kfc_dask.engines.neighbors import Nearest
from kfc_dask.engines.tree.cells import Cells, Frame, Placed, Top, cell_rows, homes_of
from kfc_dask.engines.tree.searches import Allowance, HistogramSearch, NearestSearch, SumSearch
from kfc_dask.engines.tree.sums import Accuracy
from kfc_dask.state import stored

_FEWEST_ROWS = 2000
# Putting loose rows in order costs as much as this many queries' exact sums over them.
FEWEST_QUERIES = 256
_LOOSE_CELLS = 3
# Single precision is off by 1e-7 of a cell's size, which may be a tenth of the tolerance.
_DIGITS_A_TOLERANCE = 1e6
# A histogram may leave out this share of the tolerance, as a share of its weight.
_LOST = 0.1
# The share for a sum of weights alone, in tolerances. Unlike a mean's, its errors do not cancel.
_WEIGHT_SHARE = 0.4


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

    A summary may move a prediction by ``share`` of ``unit``, a typical error of the model.
    ``span`` is the range of the targets.
    """

    frame: Frame
    unit: float
    span: float
    tolerance: float
    share: float

    def _placed(self, queries: Records, block: Cells | Records) -> tuple[Cells, Placed]:
        cells = block if isinstance(block, Cells) else Cells.of_loose(block, self.frame)
        return cells, cells.place(queries.points)

    def _allowance(self, summands: Summands, share: float, weights_only: bool = False) -> Allowance:
        # With no least weight, a query at any distance is answered, and needs all its digits.
        digits = self.tolerance * _DIGITS_A_TOLERANCE * (summands.aggregator.min_weight > 0)
        if weights_only:
            return Allowance(Accuracy(share, 1.0), 0.0, digits)
        accuracy = Accuracy(
            float(share), self.unit, float(getattr(summands.aggregator, "prior", 0))
        )
        return Allowance(accuracy, self.span, digits)

    def __call__(
        self, queries: Records, block: Any, weighting: Weighting, summands: Summands
    ) -> Sums:
        if isinstance(block, Records) and len(queries) < FEWEST_QUERIES:
            return exact_sums(queries, block, weighting, summands)
        (search,) = self._sums(queries, block, summands, [(weighting, self.share)])
        return search.result()

    def _sums(
        self,
        queries: Records,
        block: Any,
        summands: Summands,
        settings: Sequence[tuple[Weighting, float]],
    ) -> list[SumSearch]:
        cells, placed = self._placed(queries, block)
        searches = [
            SumSearch(cells, placed, weighting, summands, self._allowance(summands, share))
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
        """Sums of shape (query, setting, value) for each (weighting, share), and their costs."""
        searches = self._sums(queries, block, summands, settings)
        costs = np.array([search.cost for search in searches])
        return side_by_side([search.result() for search in searches]), costs

    def _weights(
        self, cells: Cells, placed: Placed, weighting: Weighting, summands: Summands, power: int
    ) -> SumSearch:
        weighting = replace(weighting, squared=power == 2)
        allowance = self._allowance(summands, _WEIGHT_SHARE * self.tolerance, weights_only=True)
        return SumSearch(cells, placed, weighting, power, allowance)

    def plain_and_squared(
        self, queries: Records, block: Any, weighting: Weighting, summands: Summands
    ) -> Sums:
        cells, placed = self._placed(queries, block)
        searches = [self._weights(cells, placed, weighting, summands, power) for power in (1, 2)]
        cells.search(placed, searches)
        return side_by_side([_as_values(search.result(), summands) for search in searches])

    def nearest_sums(
        self, queries: Records, block: Any, weighting: Weighting, summands: Summands, k: int
    ) -> Nearest:
        cells, placed = self._placed(queries, block)
        weights = self._weights(cells, placed, weighting, summands, 1)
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


@stored("walks", "top", "rows", "cost", "rms_error", "worst_error", "dropped", "first_number")
@dataclass(frozen=True)
class TreeEngine:
    """``rows`` are in tree order; without them all rows are loose. The errors are in RMSEs.

    Updates have since ``dropped`` that many of the oldest rows: those below ``first_number``.
    """

    walks: TreeWalks
    top: Top | None = None
    rows: Rows | None = None
    cost: float = 0.0
    rms_error: float = 0.0
    worst_error: float = 0.0
    dropped: int = 0
    first_number: int = 0

    @cached_property
    def _cells(self) -> Rows | None:
        """The whole tree as one block."""
        if self.top is None or self.rows is None or (size := len(self.rows) - self.dropped) <= 0:
            return None
        source: Any = self.rows.source
        cells = Cells(self.walks.frame, self.top, source, self.first_number)
        return Rows(InMemory([cells], [size], "tree"), (size,), self.rows.like, eager=True)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_cells"}

    def summation(self, calibration: Rows, queries: int) -> Summation:
        parts, cell = [self._cells] if self._cells else [], cell_rows(calibration.width)
        grown, cost, held = sum(map(len, parts)), self.cost, 0
        homes = None
        if self.rows is not None and self.rows.eager:
            held += len(self.rows)
        else:  # each query may have to read a cell
            cost += min(len(calibration) / max(queries, 1), cell)
            homes = partial(homes_of, self.walks.frame, self.top.planes) if self.top else None
        if grown < len(calibration):
            parts.append(calibration.window(grown, len(calibration)).recut(_LOOSE_CELLS * cell))
            held += len(parts[-1]) * parts[-1].eager
        chunk = min(_LOOSE_CELLS * cell, len(calibration))
        return Summation(chain(parts), self.walks, chunk, cost, False, held, self.walks, homes)

    def updated(self, added: Rows, dropped: Rows | None, calibration: Callable[[], Rows]) -> Self:
        if dropped is None:
            return self
        last = dropped.window(len(dropped) - 1, len(dropped)).gather("reading the model")
        first_number = int(last.number[0]) + 1
        engine = replace(self, dropped=self.dropped + len(dropped), first_number=first_number)
        return engine if engine._cells else replace(engine, top=None, rows=None)

    def for_other_points(self, width: int) -> "TreeEngine":
        """For the same rows in another space, where all are loose and only bounds are trusted."""
        frame = Frame(np.zeros(width), np.eye(width), np.ones(width))
        return TreeEngine(replace(self.walks, frame=frame), cost=self.cost)

    def exact(self) -> Engine:
        return ExactEngine()
