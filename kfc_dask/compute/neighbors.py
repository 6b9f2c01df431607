"""Each query's nearest rows, and the sums over such lists that a metric's gradient needs.

In those sums, the row ``own[i]`` is paired with each of ``others[i]``.
"""

from itertools import pairwise

import numpy as np
from scipy.sparse import csr_array

from kfc_dask.compute.distances import SQEUCLIDEAN, Metric, scaled_distance
from kfc_dask.compute.jit import compiled
from kfc_dask.compute.lanes import any_less, load, store
from kfc_dask.compute.tiles import aligned_zeros, plain, to_tiles


@compiled
def _fill_nearest(
    metric: Metric,
    tiles: np.ndarray,
    rows: np.ndarray,
    numbers: np.ndarray,
    scratch: np.ndarray,
    found: np.ndarray,
) -> None:
    lanes, last = tiles.shape[2], found.shape[1] - 1
    for t in range(len(tiles)):
        for lane in range(lanes):  # a slice's assignment would take seconds to compile
            scratch[1, lane] = found[t * lanes + lane, last, 0]  # its k-th distance so far
        tile = tiles[t]
        for j in range(len(rows)):
            distance = scaled_distance(metric, tile, rows, j)
            if not any_less(distance, load(scratch, 1)):
                continue
            store(scratch, 0, distance)
            for lane in range(lanes):
                if scratch[0, lane] < scratch[1, lane]:
                    best, at = found[t * lanes + lane], last
                    while at and best[at - 1, 0] > scratch[0, lane]:
                        best[at, 0], best[at, 1] = best[at - 1, 0], best[at - 1, 1]
                        at -= 1
                    best[at, 0], best[at, 1] = scratch[0, lane], numbers[j, 0]
                    scratch[1, lane] = best[last, 0]


def nearest_rows(
    metric: Metric, k: int, queries: np.ndarray, rows: np.ndarray, numbers: np.ndarray
) -> np.ndarray:
    """(scaled distance, number) of shape (query, k, 2), nearest and then earliest first."""
    tiles = to_tiles(queries)
    found = np.full((len(tiles) * tiles.shape[-1], k, 2), [np.inf, -1.0])
    _fill_nearest(
        metric, tiles, plain(rows), plain(numbers), aligned_zeros((2, tiles.shape[-1])), found
    )
    return found[: len(queries)]


def nearest_in_prefixes(
    k: int, queries: np.ndarray, rows: np.ndarray, numbers: np.ndarray, ends: np.ndarray
) -> np.ndarray:
    """The same among ``rows[:end]`` for each of the rising ``ends``: shape (query, end, k, 2).

    The distances are squared Euclidean ones, in single precision.
    """
    tiles = to_tiles(queries, np.float32)
    metric = Metric(SQEUCLIDEAN, 0.0, rows.shape[1])
    rows = plain(rows, np.float32)
    numbers = plain(numbers[:, None])
    lanes = tiles.shape[-1]
    found = np.full((len(tiles) * lanes, k, 2), [np.inf, -1.0])
    scratch = aligned_zeros((2, lanes), np.float32)
    prefixes = np.empty((len(queries), len(ends), k, 2))
    for i, (start, stop) in enumerate(pairwise([0, *ends])):
        _fill_nearest(metric, tiles, rows[start:stop], numbers[start:stop], scratch, found)
        prefixes[:, i] = found[: len(queries)]
    return prefixes


def merge_nearest(earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
    both = np.concatenate([earlier, later], axis=1)
    order = np.argsort(both[..., 0], axis=1, kind="stable")[:, : earlier.shape[1], None]
    return np.take_along_axis(both, order, axis=1)


@compiled
def _fill_squares(
    points: np.ndarray, own: np.ndarray, others: np.ndarray, squares: np.ndarray
) -> None:
    for i in range(len(own)):
        query = points[own[i]]
        for k in range(others.shape[1]):
            row, total = points[others[i, k]], 0.0
            for m in range(len(query)):
                gap = query[m] - row[m]
                total += gap * gap
            squares[i, k] = total


def pair_distances(points: np.ndarray, own: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The Euclidean distance of each pair."""
    squares = np.empty(others.shape)
    _fill_squares(points, own, others, squares)
    return np.sqrt(squares, out=squares)


def pair_sums(weights: np.ndarray, others: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each i, the sum over k of ``weights[i, k] * values[others[i, k]]``."""
    starts = np.arange(len(others) + 1) * others.shape[1]
    return csr_array((weights.ravel(), others.ravel(), starts), (len(others), len(values))) @ values


def pair_products(left: np.ndarray, others: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each pair, the dot product of ``left[i]`` and ``values[others[i, k]]``."""
    products = np.zeros(others.shape)
    for own_column, column in zip(left.T, values.T, strict=True):
        products += own_column[:, None] * column.take(others)
    return products


@compiled
def _add_forces(
    points: np.ndarray,
    own: np.ndarray,
    others: np.ndarray,
    strengths: np.ndarray,
    pulled: np.ndarray,
    forces: np.ndarray,
) -> None:
    for i in range(len(own)):
        query = points[own[i]]
        for k in range(others.shape[1]):
            if strengths[i, k] != 0.0:
                row, pushed = points[others[i, k]], forces[others[i, k]]
                for m in range(len(query)):
                    force = strengths[i, k] * (query[m] - row[m])
                    pulled[m] += force
                    pushed[m] -= force
        for m in range(len(query)):
            forces[own[i], m] += pulled[m]
            pulled[m] = 0.0


def pair_forces(
    points: np.ndarray, own: np.ndarray, others: np.ndarray, strengths: np.ndarray
) -> np.ndarray:
    """The gradient, by every point, of half the sum of strength x squared distance."""
    forces = np.zeros(points.shape, points.dtype)
    _add_forces(points, own, others, strengths, np.zeros(points.shape[1], points.dtype), forces)
    return forces
