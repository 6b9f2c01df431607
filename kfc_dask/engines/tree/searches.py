"""What queries look for in the tree's cells: sums, histograms, or their nearest rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np

from kfc_dask.arrays.blocks import Records
from kfc_dask.components.aggregators import Aggregator
from kfc_dask.components.weighting import Weighting
from kfc_dask.compute.distances import EUCLIDEAN, Metric
from kfc_dask.compute.kernels import Profile
from kfc_dask.compute.sums import Sums
from kfc_dask.compute.tiles import plain
from kfc_dask.engines.base import Summands
from kfc_dask.engines.tree.box_walks import (
    SLACK,
    add_histograms,
    add_nearest,
    in_leaves,
    weight_bounds,
)
from kfc_dask.engines.tree.cells import Cells, Placed
from kfc_dask.engines.tree.nodes import Tree, summarised
from kfc_dask.engines.tree.summaries import Accuracy
from kfc_dask.engines.tree.sums import (
    BOUND,
    MOST_LOG_PRIOR,
    WEIGHT_BOUND,
    add_tree_sums,
    no_errors,
    no_sums,
)

_DISTANCES = np.append(np.geomspace(1e-6, 1e12, 4096), np.inf)
# Single precision is for numbers of about this size or smaller, whose fourth powers it still holds.
_MODERATE = 1e8
# The shares of a query's allowance for the cells that it walks, and for those that it leaves out.
# Like the errors within a walk, the two add up in squares.
_WALKED_CELLS, _FAR_CELLS = 0.9, 0.3
# The part of the latter for cells beyond the query's reach. It is the smaller one, since a look at
# a cell's outline costs far less than a visit.
_BEYOND_REACH = 0.3
# A query searches again with these shares of its allowance, until its bound is narrow enough.
_TIGHTER = (0.5, 0.1, 0.01, 0.001, 0.0)
# A weight is surely on its side of the fallback's if they are this many of its errors apart.
_WEIGHT_MARGIN = 16.0


@cache
def _halvings(profile: Profile) -> np.ndarray:
    values = profile.formula(_DISTANCES[:-1])
    with np.errstate(divide="ignore"):
        return (values / np.log(2) if profile.decays else -np.log2(values)) * (1 + profile.squared)


class FarCells:
    """Decides which cells a query may leave out, by a bound on all the weight that they hold.

    A query loses a share of its weight, with the prior, and its answer moves by that times a
    ``pull``. Each may move by ``allowed`` in all. Part of that goes to cells beyond the query's
    reach. The rest is ``spent`` on cells whose outline shows them to be light enough.
    ``lost`` bounds the share of its weight that all of those hold.
    """

    def __init__(
        self,
        cells: Cells,
        queries: Placed,
        weighting: Weighting,
        sums: Sums,
        log_prior: float = -np.inf,
        power: int = 1,
    ) -> None:
        self.cells, self.queries, self.sums = cells, queries, sums
        self.metric = weighting.metric(queries.turned.shape[1])
        self.profile = weighting.profile
        self.log_prior, self.power = log_prior, power
        self.allowed, (self.spent, self.lost) = 0.0, np.zeros((2, len(queries.order)))

    def weights(self, chosen: Any = slice(None)) -> np.ndarray:
        """The queries' weights so far, with the prior, on the scale of their sums."""
        prior = np.exp2(np.minimum(self.log_prior + self.sums.shift[chosen], MOST_LOG_PRIOR))
        return self.sums.totals[:, 0][chosen] + prior  # faster than one index into both axes

    def reach(self, allowed: float, pull: np.ndarray | float = 1.0) -> np.ndarray:
        assert self.cells.top is not None
        self.allowed, self.lost[:] = allowed, _BEYOND_REACH * allowed / pull
        whole = (self.cells.top.weights**self.power).sum()
        with np.errstate(divide="ignore"):
            halvings = self.sums.shift - np.log2(self.weights() * self.lost / whole)
        return _DISTANCES[np.searchsorted(_halvings(self.profile), halvings)]

    def needing(self, cell: int, near: np.ndarray, pull: np.ndarray | float = 1.0) -> np.ndarray:
        assert self.cells.outline is not None
        boxes, weights = self.cells.outline.boxes[cell], self.cells.outline.weights[cell]
        bounds = weight_bounds(
            self.metric,
            self.profile,
            boxes,
            weights**self.power,
            self.queries.turned,
            near,
            self.sums.shift,
        )
        with np.errstate(over="ignore"):
            shares = bounds / np.maximum(self.weights(near), 1e-300)
            moves = shares * pull
        # A cell takes at most half of what is left, so the limit is never passed.
        light = moves <= ((1 - _BEYOND_REACH) * self.allowed - self.spent[near]) / 2
        leaving = np.flatnonzero(light)
        np.add.at(self.spent, near[leaving], moves[leaving])
        np.add.at(self.lost, near[leaving], shares[leaving])
        return near.compress(~light)


def _tree(
    cells: Cells,
    cell: int,
    block: Records,
    values: np.ndarray,
    summands: Summands | None,
    split: int,
    steering: int = 0,
    single: bool = False,
) -> Tree:
    kept = np.ones(len(block), bool) if summands is None else summands.kept(block)
    points, box = block.points, cells.box(cell)
    # Double precision needs no origin of its own, and a wild row would drag it far from the others.
    origin = box.mean(axis=0) if single and box is not None else np.zeros(points.shape[1])
    dtype = np.float32 if single else np.float64
    return summarised(points, cells.frame, values, kept, origin, split, steering, dtype)


def _read(cells: Cells, cell: int, summands: Summands) -> Records:
    return cells.read(cell, [] if summands.seen is None else ["fold"])


def weight_leads(aggregator: Aggregator) -> bool:
    """Whether its first value is the row's weight, as a tree needs. Else that is put in front."""
    mass = aggregator.mass(Sums(np.eye(aggregator.width), np.zeros(aggregator.width)))
    return bool(mass[0] == 1 and not mass[1:].any())


def _tree_of_sums(
    summands: Summands | None,
    power: int,
    split: int,
    unit: float,
    largest: float,
    cells: Cells,
    cell: int,
) -> Tree:
    """A cell's tree of the summands' values, or without them of a power of the rows' weights.

    It is in single precision if all numbers are moderate, and no value is above ``largest``.
    """
    if summands is None:
        block, steering = cells.read(cell, []), 0
        values = block.weights[:, None] ** power
    else:
        block = _read(cells, cell, summands)
        leads = weight_leads(summands.aggregator)
        _, values = replace(summands, seen=None).of(block, queries=0)
        values = values if leads else np.column_stack([block.weights, values])
        steering = summands.aggregator.width - leads
    weights = values[:, 0]
    sizes = np.abs(values[:, 1 : 1 + steering])
    moderate = max(weights.max(), 1 / weights.min(), unit, 1 / unit) < _MODERATE
    single = moderate and largest > 0 and (sizes <= largest * weights[:, None]).all()
    return _tree(cells, cell, block, values, summands, split, steering, bool(single))


@dataclass(frozen=True)
class Allowance:
    """How far a query's sums may be off, with what it takes to hold them to that.

    ``span`` is the range of the values in the tree's table, and ``digits`` how many units single
    precision can resolve. A query with less than ``min_weight`` gets the aggregator's fallback.
    """

    accuracy: Accuracy
    span: float
    digits: float
    min_weight: float = 0.0

    def tightened(self, factor: float) -> "Allowance":
        """With a smaller share, which also bounds the error of the weight itself."""
        share = self.accuracy.share * factor
        outside = max(self.accuracy.outside, 1.0)
        return replace(self, accuracy=self.accuracy._replace(share=share, outside=outside))


class SumSearch:
    """The sums of ``summands``, or without them of the rows' weights, squared if the kernel is."""

    def __init__(
        self,
        cells: Cells,
        queries: Placed,
        weighting: Weighting,
        summands: Summands | None,
        allowance: Allowance,
    ) -> None:
        self.cells, self.queries, self.allowance, self.cost = cells, queries, allowance, 0
        self.weighting, self.summands = weighting, summands
        self.metric = weighting.metric(queries.turned.shape[1])
        self.profile = weighting.profile
        self.added_columns, self.steering, width, power = 0, 0, 1, 1 + weighting.squared
        if summands is not None:
            self.added_columns, power = int(not weight_leads(summands.aggregator)), 1
            self.steering = self.added_columns + summands.aggregator.width - 1
            width = 1 + self.steering + summands.squares
        count, accuracy = len(queries.order), allowance.accuracy
        self.accuracy = accuracy._replace(share=_WALKED_CELLS * accuracy.share)
        self.sums = no_sums(self.profile, count, width)
        self.errors = no_errors(count, self.steering)
        self.far = FarCells(cells, queries, weighting, self.sums, accuracy.log_prior, power)
        # How far loose rows have moved each prediction, maybe out of the range of the table's.
        self.moved = np.zeros(count)
        # The predictions before any far cell, by which those cells are judged.
        self.first_means = np.zeros((count, self.steering))
        self.first_sizes = np.zeros(count)
        self.make = partial(_tree_of_sums, summands, power, self.metric.split, accuracy.unit)
        self.trees: dict[bool, Callable[[int], Tree]] = {}

    def _suits_single(self, cell: int) -> bool:
        """Rounding must move no distance in this cell by much, and decide no row's membership."""
        if (box := self.cells.box(cell)) is None:
            return False
        size = float(np.linalg.norm(box[1] - box[0]))
        scale = max(self.metric.first, self.metric.second)
        scale = scale if self.metric.code == EUCLIDEAN else 10 * scale**0.5
        moderate = 1 / _MODERATE < size < _MODERATE and 1 / _MODERATE < scale < _MODERATE
        return moderate and size * scale < self.allowance.digits and not self.profile.is_compact

    def _means(self) -> np.ndarray:
        weights = np.maximum(self.far.weights(), 1e-300)
        return self.sums.totals[:, 1 : 1 + self.steering] / weights[:, None]

    def visit(self, cell: int, chosen: np.ndarray) -> None:
        single = self._suits_single(cell)
        if single not in self.trees:
            largest = single * self.allowance.digits * self.accuracy.unit
            self.trees[single] = self.cells.trees(partial(self.make, largest))
        before = self._means() if self.cells.box(cell) is None else None
        self.cost += add_tree_sums(
            self.metric,
            self.profile,
            self.accuracy,
            self.trees[single](cell),
            self.queries.turned,
            chosen,
            self.sums,
            self.errors,
        )
        if before is not None:
            self.moved += np.abs(self._means() - before).sum(axis=1)

    def _pull(self, size: float, chosen: Any = slice(None)) -> np.ndarray:
        """How many units from the queries' predictions the values of this mean size can lie.

        The range of all values alone would let a few huge ones send every query to many cells.
        """
        by_size = size + self.first_sizes[chosen]
        gaps = np.minimum(by_size, self.allowance.span + self.moved[chosen])
        return 1 + self.accuracy.outside + gaps / self.accuracy.unit

    def reach(self) -> np.ndarray:
        assert self.cells.top is not None and self.cells.outline is not None
        self.first_means, weights = self._means(), self.cells.top.weights
        self.first_sizes = np.abs(self.first_means).sum(axis=1)
        size = np.average(self.cells.outline.sizes[weights > 0], weights=weights[weights > 0])
        return self.far.reach(_FAR_CELLS * self.allowance.accuracy.share, self._pull(size))

    def needing(self, cell: int, within_reach: np.ndarray) -> np.ndarray:
        assert self.cells.outline is not None
        pull = self._pull(self.cells.outline.sizes[cell], within_reach)
        return self.far.needing(cell, within_reach, pull)

    def _unsure(self, share: float) -> np.ndarray:
        """Which queries have a bound over this share, or may lie on either side of the fallback."""
        with np.errstate(divide="ignore", invalid="ignore"):
            above = (
                np.log2(self.sums.totals[:, 0])
                - self.sums.shift
                - np.log2(self.allowance.min_weight)
            )
        doubt = _WEIGHT_MARGIN * (self.errors[:, WEIGHT_BOUND] + self.far.lost)
        # Cells that were left out pull harder on a prediction that has since moved away from them.
        drift = np.abs(self._means() - self.first_means).sum(axis=1) / self.accuracy.unit
        bounds = self.errors[:, BOUND] + self.far.lost * drift
        return self.queries.restored((bounds > share) | (np.abs(above) < doubt))

    def result(self) -> Sums:
        """The sums as they are, in the order of the queries."""
        restored = self.queries.restored
        return Sums(restored(self.sums.totals[:, self.added_columns :]), restored(self.sums.shift))

    def bounded_result(self, points: np.ndarray) -> Sums:
        """The sums, after those of the ``points`` whose bound was too wide have searched again.

        A bound grows too wide where a later cell moves the prediction far from an earlier one's.
        """
        sums = self.result()
        search = self
        again = np.arange(len(points))
        for factor in _TIGHTER:
            again = again[search._unsure(self.accuracy.share)]
            if not len(again):
                break
            placed = self.cells.place(points[again])
            allowance = self.allowance.tightened(factor)
            search = SumSearch(self.cells, placed, self.weighting, self.summands, allowance)
            self.cells.search(placed, [search])
            better = search.result()
            sums.totals[again], sums.shift[again] = better.totals, better.shift
        return sums


def _tree_of_bins(
    places: Callable[[Records], np.ndarray], summands: Summands, split: int, cells: Cells, cell: int
) -> tuple[Tree, np.ndarray]:
    block = _read(cells, cell, summands)
    return _tree(cells, cell, block, block.weights[:, None], summands, split), places(block)


class HistogramSearch:
    """The weight in each of ``count`` bins, less far rows that have at most ``lost`` of it all."""

    def __init__(
        self,
        cells: Cells,
        queries: Placed,
        weighting: Weighting,
        summands: Summands,
        places: Callable[[Records], np.ndarray],
        count: int,
        lost: float,
    ) -> None:
        # Half of the loss is for the cells that are opened, and half for those that are not.
        self.queries, self.lost = queries, lost / 2
        self.metric = weighting.metric(queries.turned.shape[1])
        self.profile = weighting.profile
        self.trees = cells.trees(partial(_tree_of_bins, places, summands, self.metric.split))
        self.sums = no_sums(self.profile, len(queries.order), count + 2)
        self.far = FarCells(cells, queries, weighting, self.sums)

    def visit(self, cell: int, chosen: np.ndarray) -> None:
        (tree, bins), points = self.trees(cell), self.queries.turned
        add_histograms(self.metric, self.profile, self.lost, tree, bins, points, chosen, self.sums)

    def reach(self) -> np.ndarray:
        return self.far.reach(self.lost)

    def needing(self, cell: int, within_reach: np.ndarray) -> np.ndarray:
        return self.far.needing(cell, within_reach)

    def result(self) -> Sums:
        restored = self.queries.restored
        return Sums(restored(self.sums.totals[:, :-1]), restored(self.sums.shift))


def _tree_of_rows(split: int, cells: Cells, cell: int) -> tuple[Tree, np.ndarray, np.ndarray]:
    block = cells.read(cell, ["number"])
    tree = _tree(cells, cell, block, block.weights[:, None], None, split)
    return tree, in_leaves(block.points), plain(block.number)


class NearestSearch:
    """Each query's k nearest rows, exactly, as (distance, number, weight)."""

    def __init__(
        self, cells: Cells, queries: Placed, points: np.ndarray, metric: Metric, k: int
    ) -> None:
        self.queries, self.metric, self.points = queries, metric, plain(points[queries.order])
        self.trees = cells.trees(partial(_tree_of_rows, metric.split))
        self.found = np.full((len(points), k, 3), [np.inf, np.inf, 0.0])

    def visit(self, cell: int, chosen: np.ndarray) -> None:
        (tree, rows, numbers), turned = self.trees(cell), self.queries.turned
        add_nearest(self.metric, tree, rows, numbers, turned, self.points, chosen, self.found)

    def needing(self, cell: int, within_reach: np.ndarray) -> np.ndarray:
        return within_reach

    def reach(self) -> np.ndarray:
        return self.found[:, -1, 0] * SLACK

    def result(self) -> np.ndarray:
        return self.queries.restored(self.found)
