"""The fitted kernel smoother: every result is the same sum over the calibration rows."""

import math
import threading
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
from kfc_dask.arrays.pairwise import pairwise_matrix, pairwise_reduce
from kfc_dask.arrays.plan import ChunkSetting, Workload, choose_chunks
from kfc_dask.arrays.rows import Rows
from kfc_dask.arrays.sampling import sample_of
from kfc_dask.arrays.shuffling import routed
from kfc_dask.components.aggregators import Aggregator, LocalCorrection, ResidualMean
from kfc_dask.components.histogram import Domain
from kfc_dask.components.ranked import TooFewRows
from kfc_dask.components.registry import look_up, positive
from kfc_dask.components.weighting import Weighting
from kfc_dask.compute.sums import Sums
from kfc_dask.engines import neighbors
from kfc_dask.engines.base import Engine, Summands, Summation, answers_of
from kfc_dask.engines.exact import ExactEngine
from kfc_dask.smoother.calibration import CalibrationSet
from kfc_dask.smoother.embedding import Embedding
from kfc_dask.smoother.queries import Answers, Queries
from kfc_dask.smoother.spread import (
    Conformal,
    Spread,
    best_factor,
    conformalise,
    mean_score,
)
from kfc_dask.state import stored
from kfc_dask.tuning.validation import HoldOut, Validation

# Two shuffles of a query cost about as much as reading and summarising this many of a tree's rows.
_ROUTING_ROWS = 48
_FEWEST_ROUTED_BLOCKS = 4


def _without_blanks(sums: Sums, queries: Records) -> Sums:
    """No weight reaches a query that has no prediction."""
    return replace(sums, totals=(sums.totals.T * ~queries.blank).T)


def _unreached(sums: Sums, aggregator: Aggregator) -> np.ndarray:
    reached = aggregator.reached(sums)
    return ~reached.reshape(len(reached), -1)[:, 0]


def _side_by_side(marks: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.column_stack([marks, values])


def _columns(table: np.ndarray, index: int | slice) -> np.ndarray:
    return np.ascontiguousarray(table[:, index])


@dataclass(frozen=True)
class Reduction:
    """``finish(sums, points, aggregator)`` gives a block of results, such as ``like``."""

    summation: Summation
    weighting: Weighting
    aggregator: Aggregator
    finish: Callable[[Any, Records, Aggregator], np.ndarray]
    like: np.ndarray

    def _workload(self, queries: Queries, sums_a_query: int) -> Workload:
        X, pool, summation, rows = queries.inputs, queries.pool, self.summation, self.summation.rows
        return Workload(
            queries=len(X),
            rows=min(len(rows), (summation.chunk or len(rows)) * len(rows.sizes)),
            width=rows.width,
            values=self.aggregator.width * sums_a_query,
            input_width=X.cells,
            estimators=len(pool.members) if pool else 0,
            estimator_bytes=pool.shared.nbytes if pool else 0,
            held_bytes=summation.held_bytes,
            tree_cost=summation.cost,
        )

    def _results(self, rows: Rows, points: Rows) -> tuple[Rows, Callable[[], Rows]]:
        how = self.weighting, Summands(self.aggregator)
        sums = pairwise_reduce(self.summation.block_sums, points, rows, *how)
        sums = sums if points.like.blank is None else sums.map(_without_blanks, points)
        values = sums.map(self.finish, points, self.aggregator, like=self.like, label="aggregate")
        return values, partial(sums.map, _unreached, self.aggregator, like=np.empty(0, bool))

    def _routed_results(self, rows: Rows, points: Rows) -> tuple[Rows, Callable[[], Rows]]:
        def work(moved: Rows) -> Rows:
            values, unreached = self._results(rows, moved)
            like = np.empty((0, 1 + math.prod(self.like.shape[1:])))
            return unreached().map(_side_by_side, values, like=like)

        assert self.summation.homes
        table = routed(points, self.summation.homes, work, table_rows=len(rows))
        values = table.map(_columns, slice(1, None) if self.like.ndim == 2 else 1, like=self.like)
        return values, partial(table.map, _columns, 0, like=np.empty(0))

    def answers(self, queries: Queries, points: Rows, sums_a_query: int) -> Answers:
        summation = self.summation
        wanted = queries.chunks
        work = self._workload(queries, sums_a_query)
        chunks = choose_chunks(work, wanted.query, summation.chunk or wanted.calibration)
        X, rows = queries.inputs, summation.blocks(chunks.calibration)
        X = X.limit(chunks.query) if wanted.query == "auto" else X.recut(chunks.query)
        # Small blocks are joined for a tree, and their answers are cut again.
        points = points.with_sizes(X.recut(chunks.query).sizes if summation.walks else X.sizes)
        single = len(points.sizes) == 1 and (summation.walks or len(rows.sizes) == 1)
        if not (work.is_small and rows.eager and single):
            points = points.scheduled()
        # Each block of queries as they come would read all of a large tree.
        scattered = summation.homes and len(rows) > _ROUTING_ROWS * chunks.query
        routes = scattered and len(points.sizes) >= _FEWEST_ROUTED_BLOCKS
        values, unreached = (self._routed_results if routes else self._results)(rows, points)
        return Answers(values.with_sizes(X.sizes), chunks.query, work, unreached)


T = TypeVar("T")


@stored("value")
@dataclass(eq=False)
class Deferred:
    """A result that costs passes over the pairs: made at its first use, and then kept.

    Threads that ask at the same time wait for the first of them.
    """

    value: Any = None

    def get(self, make: Callable[[], T]) -> T:
        if self.value is None:
            with vars(self).setdefault("lock", threading.Lock()):
                if self.value is None:
                    self.value = make()
        return self.value

    def __getstate__(self) -> dict[str, Any]:
        return {"value": self.value}


MOST_NEIGHBORS = 1000
HELD_OUT_ROWS, _CHOOSING_ROWS, _DOMAIN_ROWS = 10_000, 1000, 200_000
_SPREAD_FACTORS = tuple(4.0 ** np.array([0, -1, 1, -2, 2, -3, 3, -4, 4]))


def check_neighbor_count(k: int, rows: int = MOST_NEIGHBORS) -> None:
    check_scalar(k, "k", Integral, min_val=1, max_val=min(rows, MOST_NEIGHBORS))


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

    def calibrated_spread(self, chunk: ChunkSetting) -> Conformal:
        """Found at its first use, and then kept."""
        return self.conformal.get(partial(self.conformalise, chunk))

    def interval(self, queries: Queries, coverages: list[float], blank_variance: float) -> Answers:
        """The prediction, and then the lower and upper bound for each coverage, by the spread."""
        conformal = self.calibrated_spread(queries.chunks.calibration)
        conformal = replace(
            conformal, spread=replace(conformal.spread, blank_variance=blank_variance)
        )
        sides = [0.0, *(side * conformal.multiple(each) for each in coverages for side in (-1, 1))]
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
        check_neighbor_count(k, len(self.calibration))
        summation = self.walked_or_exact(len(queries.inputs))
        nearest = partial((summation.walks or neighbors).nearest_sums, k=k)
        summation = replace(summation, block_sums=nearest)
        finish = partial(neighbors.numbers_and_shares, weighting=self.weighting)
        return self.reduce(queries, summation, finish, np.empty((0, 2 * k)), 1 + k)

    def distances(self, queries: Queries, chunks: Any, space: str | None = None) -> da.Array:
        scales: tuple[float, ...] = (1.0,)
        if len(self.weighting.scales) == 2:
            scales = look_up("space", {"x": (1.0, 0.0), "p": (0.0, 1.0)}, space)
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
        targets = self.calibration.column("target")
        sample = sample_of(targets, _DOMAIN_ROWS, self.holdout.seed, "bins").gather("sampling")
        has_negative = min(targets.per_block(np.min, stage="sampling")) < 0
        domain = Domain.of(sample, np.ones(len(sample)), has_negative)
        found = replace(found, floor=domain.floor, cap=domain.cap)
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
