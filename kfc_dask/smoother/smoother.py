"""The fitted kernel smoother: every result is the same sum over the calibration rows."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Integral
from typing import Any, TypeVar

import dask.array as da
import numpy as np
from sklearn.utils import check_scalar

from kfc_dask.arrays.blocks import Records
from kfc_dask.arrays.inputs import from_memory
from kfc_dask.arrays.pairwise import pairwise_matrix
from kfc_dask.arrays.plan import ChunkSetting
from kfc_dask.arrays.rows import Rows
from kfc_dask.components.aggregators import Aggregator, LocalCorrection, ResidualMean
from kfc_dask.components.ranked import TooFewRows
from kfc_dask.components.registry import positive
from kfc_dask.components.weighting import Weighting
from kfc_dask.engines import neighbors
from kfc_dask.engines.base import Engine, Summation, answers_of
from kfc_dask.engines.exact import ExactEngine
from kfc_dask.smoother.calibration import CalibrationSet
from kfc_dask.smoother.embedding import Embedding
from kfc_dask.smoother.queries import Answers, Queries
from kfc_dask.smoother.reduction import Reduction
from kfc_dask.smoother.spread import (
    Conformal,
    Spread,
    best_factor,
    conformalise,
    mean_score,
)
from kfc_dask.state import stored
from kfc_dask.tuning.validation import HoldOut, Validation

T = TypeVar("T")


@stored("value")
@dataclass(eq=False)
class Deferred:
    """A result that costs passes over the pairs: made at its first use, and then kept."""

    value: Any = None

    def get(self, make: Callable[[], T]) -> T:
        if self.value is None:
            self.value = make()
        return self.value


MOST_NEIGHBORS = 1000
HELD_OUT_ROWS, _CHOOSING_ROWS = 10_000, 1000
_SPREAD_FACTORS = tuple(4.0 ** np.array([0, -1, 1, -2, 2, -3, 3, -4, 4]))


def _marked(queries: Records, blank: np.ndarray) -> Records:
    return replace(queries, blank=blank)


def _matrix(weighting: Weighting, weights: bool, queries: Records, rows: Records) -> np.ndarray:
    matrix = weighting.matrix(queries.points, rows.points, weights)
    if weights and rows.weight is not None:
        matrix *= rows.weight
    if weights and queries.blank is not None:
        matrix[queries.blank] = 0.0
    return matrix


@stored(
    "embedding",
    "calibration",
    "weighting",
    "aggregator",
    "holdout",
    "engine",
    "conformal",
    "distribution",
    "spread_metric",
    "sets",
    "sets_by_class",
)
@dataclass(frozen=True, eq=False)
class Smoother:
    """For query i: the aggregate of the sum over rows j of K(scaled D_ij) x values_j."""

    embedding: Embedding
    calibration: CalibrationSet
    weighting: Weighting
    aggregator: Aggregator
    holdout: HoldOut
    engine: Engine = field(default_factory=ExactEngine)
    conformal: Deferred = field(default_factory=Deferred)
    distribution: Deferred = field(default_factory=Deferred)
    spread_metric: Deferred = field(default_factory=Deferred)
    sets: Deferred = field(default_factory=Deferred)
    sets_by_class: Deferred = field(default_factory=Deferred)

    def uncalibrated(self) -> "Smoother":
        """Without what was measured on held-out rows, for when the rows have changed."""
        names = ("conformal", "distribution", "sets", "sets_by_class")
        fresh: dict[str, Any] = {name: Deferred() for name in names}
        return replace(self, spread_metric=Deferred(self.spread_metric.value), **fresh)

    def rescaled(
        self, bandwidth: float | None = None, alpha: float | None = None, beta: float | None = None
    ) -> "Smoother":
        """The smoother with other scales than the fitted ones."""
        scales = self.weighting.scales
        if len(scales) == 2:
            if bandwidth is not None:
                raise ValueError("bandwidth is for one_parameter=True: pass alpha and beta.")
            scales = tuple(
                fitted if given is None else positive(name, given, or_zero=True)
                for name, given, fitted in zip(
                    ("alpha", "beta"), (alpha, beta), scales, strict=True
                )
            )
        elif beta is not None or None not in (alpha, bandwidth):
            raise ValueError("With one_parameter=True pass bandwidth (or alpha) alone.")
        elif (given := alpha if bandwidth is None else bandwidth) is not None:
            scales = (positive("bandwidth", given),)
        if scales == self.weighting.scales:
            return self
        # A tree's error was measured at the fitted scales alone, and float32's up to them.
        weighting = self.weighting.scaled(*scales)
        if np.greater(scales, self.weighting.scales).any():
            weighting = replace(weighting, dtype="float64")
        return replace(self, weighting=weighting, engine=self.engine.exact())

    # Results.

    def predict(self, queries: Queries, like: np.ndarray) -> Answers:
        """The aggregate: a mean, or class shares."""
        summation = self.engine.summation(self.calibration.rows, len(queries.inputs))
        return self.reduce(queries, summation, answers_of, like)

    def interval(
        self, queries: Queries, coverages: list[float], with_prediction: bool, blank_variance: float
    ) -> Answers:
        """Any prediction, and then the lower and upper bound for each coverage, by the spread."""
        conformal = self.conformal.get(partial(self.conformalise, queries.chunks.calibration))
        conformal = replace(
            conformal, spread=replace(conformal.spread, blank_variance=blank_variance)
        )
        sides = [0.0] * with_prediction
        sides += [side * conformal.multiple(each) for each in coverages for side in (-1, 1)]
        bounds = partial(conformal.bounds, sides=np.array(sides))
        summation = self.engine.summation(self.calibration.rows, len(queries.inputs))
        sums = partial(conformal.spread.sums, summation.block_sums)
        summation = replace(summation, block_sums=sums)
        return self.reduce(queries, summation, bounds, np.empty((0, len(sides))), 3)

    def support(self, queries: Queries) -> Answers:
        rows = self.calibration.rows
        summation = self.engine.summation(rows, len(queries.inputs))
        # Patterns have the sum of their rows' weights, but not that of the squares.
        if not (summation.walks or (summation.counted and rows.like.weight is None)):
            summation = ExactEngine().summation(rows, len(queries.inputs))
        summation = replace(summation, block_sums=(summation.walks or neighbors).plain_and_squared)
        return self.reduce(queries, summation, neighbors.effective_rows, np.empty(0), 2)

    def neighbors(self, queries: Queries, k: int) -> Answers:
        """The numbers of the k nearest rows, and then their shares of the weight."""
        check_scalar(
            k, "k", Integral, min_val=1, max_val=min(len(self.calibration), MOST_NEIGHBORS)
        )
        summation = self.walked_or_exact(len(queries.inputs))
        nearest = partial((summation.walks or neighbors).nearest_sums, k=k)
        summation = replace(summation, block_sums=nearest)
        finish = partial(neighbors.numbers_and_shares, weighting=self.weighting)
        return self.reduce(queries, summation, finish, np.empty((0, 2 * k)), 1 + k)

    def distances(self, queries: Queries, scales: tuple[float, ...], chunks: Any) -> da.Array:
        block = partial(_matrix, self.weighting.scaled(*scales), False)
        return pairwise_matrix(
            block, self.points(queries), self.calibration.rows, chunks, "distance"
        )

    def kernel_weights(self, queries: Queries, chunks: Any) -> da.Array:
        block = partial(_matrix, self.weighting, True)
        return pairwise_matrix(block, self.points(queries), self.calibration.rows, chunks, "kernel")

    # The one reduction.

    def walked_or_exact(self, queries: int) -> Summation:
        """The tree, if it can find more than the aggregator's sums, and else the plain rows."""
        summation = self.engine.summation(self.calibration.rows, queries)
        return summation if summation.walks else ExactEngine().summation(self.calibration.rows, 0)

    def points(self, queries: Queries) -> Rows:
        P = queries.predictions
        points = self.embedding.transform(queries.inputs, P, P.positions())
        if queries.blank is None:
            return points
        return points.map(_marked, queries.blank, like=_marked(points.like, queries.blank.like))

    def reduce(
        self,
        queries: Queries,
        summation: Summation,
        finish: Callable[[Any, Records, Aggregator], np.ndarray],
        like: np.ndarray,
        sums_a_query: int = 1,
    ) -> Answers:
        """``finish(sums, points, aggregator)`` for each block of queries."""
        reduction = Reduction(summation, self.weighting, self.aggregator, finish, like)
        return reduction.answers(queries, self.points(queries), sums_a_query)

    # Held-out calibration rows.

    def validation(self, summation: Summation, chunk: ChunkSetting, **how: Any) -> Validation:
        sample = self.holdout.sample(self.calibration.rows)
        return Validation(sample, summation, self.holdout.summands(self.aggregator), chunk, **how)

    def held_out(
        self, summation: Summation, chunk: ChunkSetting, most: int | None = None, **how: Any
    ) -> Validation:
        """At most this many of the rows that calibrate intervals and sets."""
        self.check_held_out()
        most = min(most or len(self.calibration), self.holdout.most or HELD_OUT_ROWS)
        return replace(self, holdout=replace(self.holdout, most=most)).validation(
            summation, chunk, **how
        )

    def check_held_out(self) -> None:
        if not self.holdout.splits.usable:
            count = len(self.calibration)
            raise TooFewRows(
                f"Intervals and sets need held-out rows, and there are {count} in all."
            )

    def conformalise(self, chunk: ChunkSetting) -> Conformal:
        rows, embedding = self.calibration.rows, self.embedding
        summation = self.engine.summation(rows, len(rows))
        space = embedding.predictions
        unit = None if embedding.projection else 1 / space.scale
        spread = Spread((1.0,), embedding.split, unit)
        if isinstance(self.aggregator, ResidualMean | LocalCorrection):
            # Where the stack leaves nothing local, the bandwidth says nothing of the errors' size.
            spread = replace(spread, factors=_SPREAD_FACTORS)
            spread = best_factor(
                self.held_out(summation, chunk, _CHOOSING_ROWS), spread, self.weighting
            )
        found = conformalise(self.held_out(summation, chunk), spread, self.weighting)
        if (comparison := self.holdout.comparison) is None:
            return found
        summands = self.holdout.summands(self.aggregator)
        better, worse = (
            mean_score(
                found, Validation(from_memory(rows), summation, summands, chunk), self.weighting
            )
            for rows in (comparison.better, comparison.worse)
        )
        return replace(
            found, scores=found.scores * (better / worse if worse else 1) ** comparison.power
        )
