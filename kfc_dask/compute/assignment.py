"""Rows to their best centroids, where a centroid's score is linear in the row.

``planes`` has shape (clusterings, centroids, columns + 1): the slopes, then the offset.
"""

import numpy as np

from kfc_dask.compute.jit import compiled, inlined
from kfc_dask.compute.lanes import (
    Lanes,
    filled,
    load,
    minimum,
    multiply_add,
    store,
    where_equal,
    where_less,
)
from kfc_dask.compute.tiles import aligned_zeros, from_tiles, plain, to_tiles, zero_tiles

# Tiles that stay in the cache while every clustering goes over them.
_TILES_AT_ONCE = 64


@inlined
def _best(tile: np.ndarray, planes: np.ndarray) -> tuple[Lanes, Lanes]:
    width = planes.shape[1] - 1
    place = filled(load(tile, 0), 0.0)
    lowest = filled(load(tile, 0), np.inf)
    for c in range(len(planes)):
        score = filled(place, planes[c, width])
        for m in range(width):
            score = multiply_add(load(tile, m), planes[c, m], score)
        place = where_less(score, lowest, float(c), place)
        lowest = minimum(score, lowest)
    return place, lowest


@compiled
def _label(tiles: np.ndarray, planes: np.ndarray, out: np.ndarray) -> None:
    for t in range(len(tiles)):
        store(out, t, _best(tiles[t], planes)[0])


@compiled
def _add_up(tiles: np.ndarray, planes: np.ndarray, totals: np.ndarray) -> None:
    width = planes.shape[2] - 1
    for start in range(0, len(tiles), _TILES_AT_ONCE):
        for s in range(len(planes)):
            own_planes, own_totals = planes[s], totals[s]
            for t in range(start, min(start + _TILES_AT_ONCE, len(tiles))):
                tile = tiles[t]
                place, lowest = _best(tile, own_planes)
                for c in range(len(own_planes)):
                    sums = own_totals[c]
                    member = where_equal(place, float(c), load(tile, width), 0.0)
                    for m in range(width):
                        store(sums, m, multiply_add(member, load(tile, m), load(sums, m)))
                    store(sums, width, load(sums, width) + member)
                    store(sums, width + 1, multiply_add(member, lowest, load(sums, width + 1)))


def best_centroids(rows: np.ndarray, planes: np.ndarray) -> np.ndarray:
    """Each row's centroid of lowest score, in one clustering; the first among equals."""
    tiles = to_tiles(rows)
    out = zero_tiles(tiles)
    _label(tiles, plain(planes), out)
    return from_tiles(out, len(rows)).astype(np.int64)


def cluster_totals(
    rows: np.ndarray, planes: np.ndarray, weights: np.ndarray | None = None
) -> np.ndarray:
    """For each clustering and centroid: its rows' column sums, weight and summed score."""
    tiles = to_tiles(np.column_stack([rows, np.ones(len(rows)) if weights is None else weights]))
    lanes = tiles.shape[-1]
    tiles[-1, -1, len(rows) % lanes or lanes :] = 0  # padding must not add to the counts
    totals = aligned_zeros((*planes.shape[:2], rows.shape[1] + 2, lanes))
    _add_up(tiles, plain(planes), totals)
    return totals.sum(axis=-1)
