"""Each query's whole distribution: the kernel sum with a histogram as its values."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri

from kfc_dask.arrays.blocks import Records
from kfc_dask.components.aggregators import Aggregator
from kfc_dask.components.histogram import Bins, Domain
from kfc_dask.components.ranked import Ranked
from kfc_dask.components.weighting import Weighting
from kfc_dask.compute.sums import Sums
from kfc_dask.engines.base import Engine, Summands, Summation, Walks
from kfc_dask.engines.exact import ExactEngine
from kfc_dask.engines.tree.engine import FEWEST_QUERIES, TreeEngine
from kfc_dask.smoother.calibration import CalibrationSet
from kfc_dask.smoother.queries import Answers, Queries
from kfc_dask.smoother.smoother import Smoother
from kfc_dask.smoother.spread_features import SpreadMetric, SpreadProjection
from kfc_dask.state import stored

MOST_QUANTILES = 1000


def check_quantiles(quantiles: Any) -> np.ndarray:
    try:
        levels = np.atleast_1d(np.asarray(quantiles, np.float64))
    except (TypeError, ValueError):
        raise ValueError(f"quantiles must be a list of numbers, got {quantiles!r}.") from None
    if levels.ndim != 1 or not 1 <= len(levels) <= MOST_QUANTILES:
        raise ValueError(
            f"quantiles must be a flat list of 1 to {MOST_QUANTILES:,} numbers, and not empty; "
            f"got the shape {levels.shape}."
        )
    if len(outside := levels[~((levels > 0) & (levels < 1))]):
        raise ValueError(f"quantiles must lie strictly between 0 and 1, got {outside[0]:g}.")
    return levels


@stored("domain", "residuals", "scales", "margin", "prior", "metric", "sharpness", "tails")
@dataclass(frozen=True, eq=False)
class Distribution:
    """The weighted histogram of the targets, or of the stack's ``residuals`` if they have bins.

    Its kernel has ``scales``, and maybe a ``metric``, of its own. Queries err ``sharpness`` times
    as much as the calibration rows, in normal scores. ``tails`` has the held-out rows' levels
    in their own distributions: negated for the lower tail, and then for the upper.
    """

    domain: Domain
    residuals: Bins | None
    scales: tuple[float, ...]
    margin: float = 0.0
    prior: float = 1.0
    metric: SpreadMetric | None = None
    sharpness: float = 1.0
    tails: list[Ranked] = field(default_factory=list)

    @property
    def bins(self) -> Bins:
        return self.residuals or self.domain.bins

    def centres(self, rows: Records, aggregator: Aggregator) -> np.ndarray:
        return aggregator.stack(rows.features) if self.residuals else np.zeros(len(rows))

    def values(self, rows: Records, aggregator: Aggregator) -> np.ndarray:
        """What is binned. A row on a floor or cap counts as ``margin`` beyond it.

        That keeps it there when the residual is added to a slightly other prediction.
        """
        beyond = self.margin * self.domain.side(rows.target)
        return rows.target + beyond - self.centres(rows, aggregator)

    def view_of(self, smoother: Smoother) -> Smoother:
        """The smoother with the neighbourhoods that suit this distribution."""
        weighting = replace(smoother.weighting.scaled(*self.scales), dtype="float64")
        smoother = replace(smoother, weighting=weighting)
        if self.metric is None or smoother.embedding.spread_features is None:
            return smoother
        projection = SpreadProjection(smoother.embedding.spread_features, self.metric)
        engine: Engine = ExactEngine()
        if isinstance(smoother.engine, TreeEngine):
            engine = smoother.engine.for_other_points(len(self.metric.matrix))
        return replace(
            smoother,
            engine=engine,
            embedding=replace(smoother.embedding, projection=projection),
            calibration=CalibrationSet.of(smoother.calibration.on_spread_features(self.metric)),
        )

    def places(self, aggregator: Aggregator, rows: Records) -> np.ndarray:
        return self.bins.place(self.values(rows, aggregator))

    def sums(
        self,
        walks: Walks | None,
        queries: Records,
        block: Any,
        weighting: Weighting,
        summands: Summands,
    ) -> Sums:
        if walks and not (isinstance(block, Records) and len(queries) < FEWEST_QUERIES):
            places = partial(self.places, summands.aggregator)
            return walks.binned_sums(queries, block, weighting, summands, places, len(self.bins))
        block = block if summands.seen is None else block[summands.kept(block)]
        bins = self.places(summands.aggregator, block)
        return weighting.binned_sums(
            queries.points, block.points, bins, block.weights, len(self.bins)
        )

    def summation(self, view: Smoother, queries: int = 0) -> Summation:
        """The histograms over the rows of ``view_of``."""
        summation, light = view.walked_or_exact(queries), replace(self, tails=[])  # tasks carry it
        return replace(summation, block_sums=partial(light.sums, summation.walks))

    def quantiles(
        self, sums: Sums, queries: Records, aggregator: Aggregator, levels: np.ndarray
    ) -> np.ndarray:
        found = self.bins.quantiles(self.bins.shares(sums, self.prior), levels)
        if self.residuals:
            found = self.domain.nearest(found + self.centres(queries, aggregator)[:, None])
        if queries.blank is not None:
            found[queries.blank] = self.domain.bins.overall_quantiles(levels)
        return found

    def levels_of(self, sums: Sums, rows: Records, aggregator: Aggregator) -> np.ndarray:
        """Each row's probabilities of less than its own target, and of at most that."""
        shares = self.bins.shares(sums, self.prior)
        centres = self.centres(rows, aggregator)
        ends = self.domain.span(rows.target) if self.residuals else (rows.target, rows.target)
        return np.column_stack(
            [self.bins.share_below(shares, ends[side] - centres, bool(side)) for side in (0, 1)]
        )

    def bounds(self, coverage: float) -> list[float]:
        """The levels beyond each of which half of the misses lie."""
        lower, upper = (tail.bound(coverage, tails=2) for tail in self.tails)
        return [min(-lower, 0.5), min(max(upper + 1e-9, 0.5), 1.0)]

    def answers(self, smoother: Smoother, queries: Queries, levels: np.ndarray) -> Answers:
        """A column for each level."""
        view = self.view_of(smoother)
        if self.sharpness != 1:
            levels = ndtr(self.sharpness * ndtri(levels))
        light = replace(self, tails=[])  # every task carries it
        summation = self.summation(view, len(queries.inputs))
        like = np.empty((0, len(levels)))
        finish = partial(light.quantiles, levels=levels)
        numbers = len(self.bins) + len(levels)
        return view.reduce(queries, summation, finish, like, numbers // view.aggregator.width + 1)
