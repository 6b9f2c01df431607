"""What queries look for in the tree's cells: sums, histograms, or their nearest rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from kfc_dask.arrays.blocks import Records
from kfc_dask.components.aggregators import Aggregator
from kfc_dask.components.weighting import Weighting
from kfc_dask.compute.distances import EUCLIDEAN, Metric
from kfc_dask.compute.families import Profile
from kfc_dask.compute.sums import Sums
from kfc_dask.compute.tiles import plain
from kfc_dask.engines.base import Summands
from kfc_dask.engines.tree.box_walks import SLACK, add_histograms, add_nearest, in_leaves
from kfc_dask.engines.tree.cells import Cells, Placed
from kfc_dask.engines.tree.nodes import Tree, summarised
from kfc_dask.engines.tree.sums import Accuracy, add_tree_sums, no_sums

_DISTANCES = np.append(np.geomspace(1e-6, 1e12, 4096), np.inf)
# Single precision is for numbers of about this size or smaller, whose fourth powers it still holds.
_MODERATE = 1e8


@cache
def _halvings(profile: Profile) -> np.ndarray:
    values = profile.formula(_DISTANCES[:-1])
    with np.errstate(divide="ignore"):
        return (values / np.log(2) if profile.decays else -np.log2(values)) * (1 + profile.squared)


def _reach(profile: Profile, sums: Sums, prior: float, share: float) -> np.ndarray:
    """The distance from which a row weighs at most this share of each query's weight so far."""
    with np.errstate(divide="ignore"):
        weight = np.logaddexp2(np.log2(sums.totals[:, 0]) - sums.shift, np.log2(prior))
    return _DISTANCES[np.searchsorted(_halvings(profile), -weight - np.log2(share))]


def _tree(
    cells: Cells,
    cell: int,
    block: Records,
    values: np.ndarray,
    summands: Summands | None,
    split: int,
    steering: int = 0,
    dtype: type = np.float64,
) -> Tree:
    kept = cells.kept(block) & (True if summands is None else summands.kept(block))
    # Double precision needs no origin of its own, and a wild row would drag it far from the others.
    origin = cells.top.boxes[cell].mean(axis=0) * (dtype is np.float32)
    return summarised(
        cells.frame.turned(block.points), values, kept, origin, split, steering, dtype
    )


def _read(cells: Cells, cell: int, summands: Summands) -> Records:
    return cells.read(cell, [] if summands.seen is None else ["fold"])


def weight_leads(aggregator: Aggregator) -> bool:
    """Whether its first value is the row's weight, as a tree needs. Else that is put in front."""
    mass = aggregator.mass(Sums(np.eye(aggregator.width), np.zeros(aggregator.width)))
    return bool(mass[0] == 1 and not mass[1:].any())


def _tree_of_sums(
    summands: Summands | int, split: int, unit: float, largest: float, cells: Cells, cell: int
) -> Tree:
    """Of the terms, or else of that power of the weights; single if no value passes ``largest``."""
    if isinstance(summands, int):
        block, steering = cells.read(cell, []), 0
        values = block.weights[:, None] ** summands
    else:
        block, leads = _read(cells, cell, summands), weight_leads(summands.aggregator)
        values, steering = (
            replace(summands, seen=None).of(block, 0)[1],
            summands.aggregator.width - leads,
        )
        values = values if leads else np.column_stack([block.weights, values])
    weights, sizes = values[:, 0], np.abs(values[:, 1 : 1 + steering])
    moderate = max(weights.max(), 1 / weights.min(), unit, 1 / unit) < _MODERATE
    single = moderate and largest > 0 and (sizes <= largest * weights[:, None]).all()
    how = None if isinstance(summands, int) else summands, split, steering
    return _tree(cells, cell, block, values, *how, np.float32 if single else np.float64)


@dataclass(frozen=True)
class Allowance:
    """``span`` is the values' range, and ``digits`` how many units single precision can resolve."""

    accuracy: Accuracy
    span: float
    digits: float


class SumSearch:
    """The sums of ``summands``, or of that power of the rows' weights alone."""

    def __init__(
        self,
        cells: Cells,
        queries: Placed,
        weighting: Weighting,
        summands: Summands | int,
        allowance: Allowance,
    ) -> None:
        self.cells, self.queries, self.allowance, self.cost = cells, queries, allowance, 0
        self.metric = weighting.metric(queries.turned.shape[1])
        self.profile = weighting.kernel.profile._replace(squared=weighting.squared)
        self.extra, width, self.heaviest = 0, 1, float(cells.top.weights.max())
        if isinstance(summands, int):
            self.heaviest **= summands
        else:
            self.extra = int(not weight_leads(summands.aggregator))
            width = self.extra + summands.aggregator.width + summands.squares
        self.sums, unit = no_sums(self.profile, len(queries.order), width), allowance.accuracy.unit
        self.make = partial(_tree_of_sums, summands, self.metric.split, unit)
        self.trees: dict[bool, Callable[[int], Tree]] = {}

    def _suits_single(self, cell: int) -> bool:
        """Rounding must move no distance in this cell by much, and decide no row's membership."""
        metric, size = (
            self.metric,
            float(np.linalg.norm(np.diff(self.cells.top.boxes[cell], axis=0))),
        )
        scale = max(metric.first, metric.second)
        scale = scale if metric.code == EUCLIDEAN else 10 * scale**0.5
        moderate = 1 / _MODERATE < size < _MODERATE and 1 / _MODERATE < scale < _MODERATE
        return moderate and size * scale < self.allowance.digits and not self.profile.is_compact

    def visit(self, cell: int, chosen: np.ndarray) -> None:
        accuracy, single = self.allowance.accuracy, self._suits_single(cell)
        if single not in self.trees:
            largest = single * self.allowance.digits * accuracy.unit
            self.trees[single] = self.cells.trees(partial(self.make, largest))
        given = self.trees[single](cell), self.queries.turned, chosen, self.sums
        self.cost += add_tree_sums(self.metric, self.profile, accuracy, *given)

    def reach(self) -> np.ndarray:
        share, unit, prior = self.allowance.accuracy
        pull = 4 * self.heaviest * (1 + self.allowance.span / unit)
        return _reach(self.profile, self.sums, prior, share / pull)

    def result(self) -> Sums:
        restored = self.queries.restored
        return Sums(restored(self.sums.totals[:, self.extra :]), restored(self.sums.shift))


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
        self.queries, self.lost, self.weight = queries, lost / 2, float(cells.top.weights.sum())
        self.metric, self.profile = (
            weighting.metric(queries.turned.shape[1]),
            weighting.kernel.profile,
        )
        self.trees = cells.trees(partial(_tree_of_bins, places, summands, self.metric.split))
        self.sums = no_sums(self.profile, len(queries.order), count + 2)

    def visit(self, cell: int, chosen: np.ndarray) -> None:
        tree, bins = self.trees(cell)
        given = tree, bins, self.queries.turned, chosen, self.sums
        add_histograms(self.metric, self.profile, self.lost, *given)

    def reach(self) -> np.ndarray:
        return _reach(self.profile, self.sums, 0.0, self.lost / self.weight)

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
        given = self.queries.turned, self.points, chosen, self.found
        tree, rows, numbers = self.trees(cell)
        add_nearest(self.metric, tree, rows, numbers, *given)

    def reach(self) -> np.ndarray:
        return self.found[:, -1, 0] * SLACK

    def result(self) -> np.ndarray:
        return self.queries.restored(self.found)
