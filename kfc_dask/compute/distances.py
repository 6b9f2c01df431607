"""Distances from a tile of queries to one calibration row, and whole blocks of them."""

from typing import NamedTuple

import numpy as np

from kfc_dask.compute.jit import compiled, inlined, inlined_unless
from kfc_dask.compute.lane_math import power
from kfc_dask.compute.lanes import (
    Lanes,
    absolute,
    filled,
    load,
    maximum,
    minimum,
    multiply_add,
    sqrt,
    store,
    where_equal,
    where_less,
)
from kfc_dask.compute.tiles import from_tiles, plain, to_tiles, zero_tiles

EUCLIDEAN, SQEUCLIDEAN, MANHATTAN, CHEBYSHEV, MINKOWSKI, COSINE, HAMMING = range(7)
# LOOKUP reads distances that a user's function has computed. A query's columns hold its distances
# to the rows, and a row holds only the number of its column in that table.
LOOKUP = 7
CONSENSUS = 8


class _MetricFields(NamedTuple):
    code: int
    p: float
    split: int
    first: float
    second: float


class Metric(_MetricFields):
    """``first`` x the distance over the columns before ``split`` + ``second`` x that after."""

    def __new__(
        cls, code: int, p: float, split: int, first: float = 1.0, second: float = 0.0
    ) -> "Metric":
        kind = SquaresMetric if code in (EUCLIDEAN, SQEUCLIDEAN) and second == 0.0 else Metric
        return super().__new__(kind, code, p, split, first, second)


class SquaresMetric(Metric):
    """The usual metric: Euclidean, or its square, in one space. It compiles without the others."""


@inlined
def _squares(tile: np.ndarray, rows: np.ndarray, j: int, start: int, stop: int) -> Lanes:
    # Unsigned indices let Numba skip its check for negative ones.
    gap = load(tile, start) - rows[np.uintp(j), np.uintp(start)]
    total = gap * gap
    for m in range(start + 1, stop):
        gap = load(tile, m) - rows[np.uintp(j), np.uintp(m)]
        total = multiply_add(gap, gap, total)
    return total


@inlined
def _kth_gap(k: int, tile: np.ndarray, rows: np.ndarray, j: int, start: int, stop: int) -> Lanes:
    """The k-th smallest |query - row| over the columns.

    Lanes cannot branch apart to sort, so each pass moves on to the next larger gap, until k gaps
    are at or below it. Negated gaps count down from the largest, where that takes fewer passes.
    """
    from_top = stop - start + 1 - k
    rank, sign = (k, 1.0) if k <= from_top else (from_top, -1.0)
    found = filled(load(tile, 0), -np.inf)
    for _ in range(rank):
        following = filled(found, np.inf)
        passed = filled(found, 0.0)
        for m in range(start, stop):
            gap = absolute(load(tile, m) - rows[j, m]) * sign
            following = where_less(found, gap, minimum(gap, following), following)
            passed = where_less(found, gap, passed, passed + 1.0)
        found = where_less(passed, rank, following, found)
    return absolute(found)


@inlined
def column_distance(
    metric: Metric, tile: np.ndarray, rows: np.ndarray, j: int, start: int, stop: int
) -> Lanes:
    """From each query of the tile to ``rows[j]``, over the columns from start to stop."""
    code = metric.code
    if code in (EUCLIDEAN, SQEUCLIDEAN):
        total = _squares(tile, rows, j, start, stop)
        return sqrt(total) if code == EUCLIDEAN else total
    total = filled(load(tile, 0), 0.0)
    if code == MANHATTAN:
        for m in range(start, stop):
            total = total + absolute(load(tile, m) - rows[j, m])
    elif code == CHEBYSHEV:
        for m in range(start, stop):
            total = maximum(total, absolute(load(tile, m) - rows[j, m]))
    elif code == MINKOWSKI:
        for m in range(start, stop):
            total = total + power(absolute(load(tile, m) - rows[j, m]), metric.p)
        total = power(total, 1.0 / metric.p)
    elif code == COSINE:  # the rows come with length 1, or 0
        for m in range(start, stop):
            total = multiply_add(load(tile, m), rows[j, m], total)
        total = maximum(1.0 - total, 0.0)
    elif code == HAMMING:
        for m in range(start, stop):
            total = where_equal(load(tile, m), rows[j, m], total, total + 1.0)
        total = total / (stop - start)
    elif code == CONSENSUS:
        total = _kth_gap(int(metric.p), tile, rows, j, start, stop)
    else:
        total = load(tile, int(rows[j, start]))
    return total


def _scaled_squares(metric: Metric, tile: np.ndarray, rows: np.ndarray, j: int) -> Lanes:
    total = _squares(tile, rows, j, 0, metric.split)
    return (sqrt(total) if metric.code == EUCLIDEAN else total) * metric.first


@inlined_unless(SquaresMetric, _scaled_squares)
def scaled_distance(metric: Metric, tile: np.ndarray, rows: np.ndarray, j: int) -> Lanes:
    total = column_distance(metric, tile, rows, j, 0, metric.split) * metric.first
    if metric.second != 0.0:
        rest = column_distance(metric, tile, rows, j, metric.split, rows.shape[1])
        total = total + rest * metric.second
    return total


@inlined
def distance_run(metric: Metric, tile: np.ndarray, rows: np.ndarray, run: np.ndarray) -> Lanes:
    """Fill ``run`` with the scaled distances to the rows, and give the smallest."""
    nearest = filled(load(tile, 0), np.inf)
    for j in range(len(rows)):
        distance = scaled_distance(metric, tile, rows, j)
        store(run, j, distance)
        nearest = minimum(distance, nearest)
    return nearest


@compiled
def _fill_matrix(metric: Metric, tiles: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    for t in range(len(tiles)):
        tile, lines = tiles[t], out[t]
        for j in range(len(rows)):
            store(lines, j, scaled_distance(metric, tile, rows, j))


@compiled
def _fill_extent(metric: Metric, tiles: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    for t in range(len(tiles)):
        tile = tiles[t]
        nearest = filled(load(tile, 0), np.inf)
        farthest = filled(load(tile, 0), 0.0)
        for j in range(len(rows)):
            distance = scaled_distance(metric, tile, rows, j)
            nearest, farthest = minimum(distance, nearest), maximum(distance, farthest)
        store(out[t], 0, nearest)
        store(out[t], 1, farthest)


def distance_matrix(metric: Metric, queries: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """All (queries, rows) scaled distances."""
    # Distances are symmetric, and with the rows in the lanes the result needs no transposing.
    tiles = to_tiles(rows)
    out = zero_tiles(tiles, len(queries))
    _fill_matrix(metric, tiles, plain(queries), out)
    by_query = out.transpose(1, 0, 2).reshape(len(queries), len(tiles) * tiles.shape[-1])
    return by_query[:, : len(rows)]


def distance_extent(metric: Metric, queries: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Each query's smallest and largest scaled distance, shape (queries, 2)."""
    tiles = to_tiles(queries)
    out = zero_tiles(tiles, 2)
    _fill_extent(metric, tiles, plain(rows), out)
    return from_tiles(out, len(queries))
