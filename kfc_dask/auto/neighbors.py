"""The calibration rows of one neighbourhood of an Auto model: how near each is, and how many count.

Both kinds of neighbourhood answer as a ``Smoother`` does, so ``Model`` need not tell them apart.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd

from kfc_dask.arrays.blocks import Records
from kfc_dask.arrays.pairwise import pairwise_matrix, pairwise_reduce
from kfc_dask.arrays.rows import Rows
from kfc_dask.auto.corrections import Estimates
from kfc_dask.auto.metric import MetricCorrection
from kfc_dask.auto.neighborhoods import Neighborhood, addresses
from kfc_dask.compute.neighbors import merge_nearest
from kfc_dask.engines.keyed.sweeps import RunningSums, sorting_order
from kfc_dask.smoother.queries import Answers, Queries
from kfc_dask.smoother.smoother import check_neighbor_count

# The number of a neighbour that a query does not have.
NO_ROW = -1
_VALUES_A_BLOCK = 2_000_000


@dataclass(frozen=True)
class KeyedNearest:
    """Each query's sums of the weights and of their squares, and its nearest ``rows``.

    Those have the shape (query, neighbour, column), with the columns distance, number and kernel
    weight, and then any values of the row times its kernel.
    """

    sums: np.ndarray
    rows: np.ndarray

    def __add__(self, later: "KeyedNearest") -> "KeyedNearest":
        return KeyedNearest(self.sums + later.sums, merge_nearest(self.rows, later.rows))

    @property
    def numbers(self) -> np.ndarray:
        return self.rows[..., 1]

    @property
    def values(self) -> np.ndarray:
        return self.rows[..., 3:]

    @property
    def is_reached(self) -> np.ndarray:
        return self.sums[:, 1] > 0

    def shares(self) -> np.ndarray:
        totals = np.where(self.is_reached, self.sums[:, 0], np.inf)
        return np.minimum(self.rows[..., 2] / totals[:, None], 1.0)

    def support(self) -> np.ndarray:
        return self.sums[:, 0] ** 2 / np.where(self.is_reached, self.sums[:, 1], np.inf)

    def numbers_and_shares(self) -> np.ndarray:
        return np.hstack([self.numbers, self.shares()])


def _next_rows(queries: Records, rows: Records, k: int, *, backward: bool) -> np.ndarray:
    """The positions of the k rows from each query's place on, or else of those before it.

    Rows of one place come earliest first, and ``NO_ROW`` follows the last row of a key.
    """
    codes = pd.factorize(np.append(queries.key, rows.key))[0]
    places = np.append(queries.place, rows.place)
    ranks = np.unique(-places if backward else places, return_inverse=True)[1]
    wanted, known = np.split(codes * len(ranks) + ranks, [len(queries)])
    order = np.argsort(known, kind="stable")
    steps = np.searchsorted(known[order], wanted, "right" if backward else "left")[:, None]
    found = np.append(order, NO_ROW)[np.minimum(steps + np.arange(k), len(rows))]
    return np.where(rows.key[found] == queries.key[:, None], found, NO_ROW)


@dataclass(frozen=True)
class KeyedNeighbors:
    """Those of the calibration ``rows`` that share a query's key.

    With ``classes``, rows of the classes that came after the fit have no weight.
    """

    neighborhood: Neighborhood
    rows: Rows
    classes: int = 0

    def support(self, queries: Queries) -> Answers:
        found = self.nearest(queries.inputs, 0)
        return Answers.of(found.map(KeyedNearest.support, like=np.empty(0)))

    def neighbors(self, queries: Queries, k: int) -> Answers:
        check_neighbor_count(k, len(self.rows))
        found = self.nearest(queries.inputs, k)
        return Answers.of(found.map(KeyedNearest.numbers_and_shares, like=np.empty((0, 2 * k))))

    def distances(self, queries: Queries, chunks: Any, space: str | None = None) -> da.Array:
        block = partial(_keyed_distances, neighborhood=self.neighborhood)
        return pairwise_matrix(block, queries.inputs, self.rows, chunks, "distance")

    def kernel_weights(self, queries: Queries, chunks: Any) -> da.Array:
        block = partial(_keyed_weights, neighborhood=self.neighborhood, classes=self.classes)
        return pairwise_matrix(block, queries.inputs, self.rows, chunks, "kernel")

    def nearest(
        self, X: Rows, k: int, values: Callable[[Records], np.ndarray] | None = None
    ) -> Rows:
        """A ``KeyedNearest`` for each block of queries, with the ``values`` of its rows."""
        X = X.limit(max(_VALUES_A_BLOCK // (k + 1) // (3 + self.classes), 1))
        return pairwise_reduce(
            _nearest_in_block, X, self.rows, self.neighborhood, self.classes, k, values
        )


def _addressed(rows: Records, neighborhood: Neighborhood) -> Records:
    keys, places = addresses([neighborhood], rows.points)
    return replace(rows, key=keys[0], place=places[0])


def _keyed_distances(X: np.ndarray, rows: Records, neighborhood: Neighborhood) -> np.ndarray:
    """In the units of the axis, and infinite to a row of another key."""
    unscaled = replace(neighborhood, width=1.0)
    queries = _addressed(Records(X), unscaled)
    rows = _addressed(rows, unscaled)
    distances = np.abs(queries.place[:, None] - rows.place)
    distances[queries.key[:, None] != rows.key] = np.inf
    return distances


def _keyed_weights(
    X: np.ndarray, rows: Records, neighborhood: Neighborhood, classes: int
) -> np.ndarray:
    width = 1.0 if neighborhood.axis is None else neighborhood.width
    weights = rows.weights * (rows.target < classes) if classes else rows.weights
    return np.exp(_keyed_distances(X, rows, neighborhood) / -width) * weights


def _nearest_in_block(
    X: np.ndarray,
    block: Records,
    neighborhood: Neighborhood,
    classes: int,
    k: int,
    values: Callable[[Records], np.ndarray] | None,
) -> KeyedNearest:
    queries = _addressed(Records(X), neighborhood)
    rows = _addressed(block, neighborhood)
    rows = rows[np.isin(rows.key, queries.key) & (rows.target < classes if classes else True)]
    columns = np.column_stack([rows.weights, *([values(rows)] if values else [])])
    nearest = np.zeros((len(X), k, 2 + columns.shape[1]))
    nearest[..., :2] = np.inf, NO_ROW
    if not len(rows):
        return KeyedNearest(np.zeros((len(X), 2)), nearest)

    # The squares of the weights fall twice as fast along the axis.
    ordered = rows.taken(sorting_order(rows.key, rows.place))
    sums = [
        RunningSums.of(ordered.key, power * ordered.place, ordered.weights[:, None] ** power).at(
            queries.key, power * queries.place
        )
        for power in (1, 2)
    ]
    found = np.hstack([_next_rows(queries, rows, k, backward=way) for way in (False, True)])
    distances = np.abs(rows.place[found] - queries.place[:, None])
    distances[found == NO_ROW] = np.inf
    order = np.lexsort((found, distances), axis=1)[:, :k]
    found, distances = (np.take_along_axis(each, order, axis=1) for each in (found, distances))
    nearest[..., 0] = distances
    nearest[..., 1] = np.where(found == NO_ROW, NO_ROW, rows.number[found])
    nearest[..., 2:] = columns[found] * np.exp(-distances)[..., None]
    return KeyedNearest(np.hstack(sums), nearest)


@dataclass(frozen=True)
class MetricNeighbors:
    """The rows of a ``correction``, which may be only some of the model's calibration ``rows``.

    A query's point includes the answer so far, which ``estimates`` gives.
    """

    correction: MetricCorrection
    estimates: Callable[[Queries], Estimates]
    rows: Rows

    def queries(self, queries: Queries) -> Queries:
        """As the smoother takes them."""
        return self.correction.queries(self.estimates(queries))

    def support(self, queries: Queries) -> Answers:
        return self.correction.smoother.support(self.queries(queries))

    def neighbors(self, queries: Queries, k: int) -> Answers:
        check_neighbor_count(k, len(self.rows))
        smoother = self.correction.smoother
        found = smoother.neighbors(self.queries(queries), min(k, len(smoother.calibration)))
        return replace(found, values=found.values.map(_padded, k, like=np.empty((0, 2 * k))))

    def distances(self, queries: Queries, chunks: Any, space: str | None = None) -> da.Array:
        return self._matrix(queries, chunks, weights=False)

    def kernel_weights(self, queries: Queries, chunks: Any) -> da.Array:
        return self._matrix(queries, chunks, weights=True)

    def _matrix(self, queries: Queries, chunks: Any, *, weights: bool) -> da.Array:
        smoother = self.correction.smoother
        own = smoother.calibration.rows
        # A column for every row of the model, so that the matrix lines up with its targets.
        rows = pairwise_reduce(_weights_and_points, self.rows.scheduled(), own)
        rows = rows.map(np.asarray, like=np.empty((0, 1 + own.width)))
        weighting = smoother.weighting if weights else smoother.weighting.scaled(1.0)
        block = partial(_metric_matrix, weighting=weighting, weights=weights)
        points = smoother.points(self.queries(queries))
        return pairwise_matrix(block, points, rows, chunks, "kernel" if weights else "distance")


def _padded(numbers_and_shares: np.ndarray, k: int) -> np.ndarray:
    numbers, shares = np.hsplit(numbers_and_shares, 2)
    absent = np.zeros((len(numbers), k - numbers.shape[1]))
    return np.hstack([numbers, absent + NO_ROW, shares, absent])


def _weights_and_points(wanted: Records, block: Records) -> np.ndarray:
    """Zeros for a wanted row that the block does not have."""
    at = pd.Index(block.number).get_indexer(wanted.number)
    return np.column_stack([block.weights, block.points])[at] * (at >= 0)[:, None]


def _metric_matrix(queries: Records, rows: np.ndarray, weighting: Any, weights: bool) -> np.ndarray:
    matrix = weighting.matrix(queries.points, np.ascontiguousarray(rows[:, 1:]), weights)
    return matrix * rows[:, 0] if weights else np.where(rows[:, 0] > 0, matrix, np.inf)
