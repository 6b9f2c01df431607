"""Each query's k nearest rows."""

from itertools import pairwise

import numpy as np

from kfc_dask.compute.distances import SQEUCLIDEAN, Metric, scaled_distance
from kfc_dask.compute.jit import compiled
from kfc_dask.compute.lanes import any_less, load, store
from kfc_dask.compute.tiles import aligned_zeros, plain, to_tiles


@compiled
def _fill(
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
    _fill(metric, tiles, plain(rows), plain(numbers), aligned_zeros((2, tiles.shape[-1])), found)
    return found[: len(queries)]


def nearest_in_prefixes(
    k: int, queries: np.ndarray, rows: np.ndarray, numbers: np.ndarray, ends: np.ndarray
) -> np.ndarray:
    """The same among ``rows[:end]`` for each of the rising ``ends``: shape (query, end, k, 2).

    The distances are squared Euclidean ones, in single precision.
    """
    tiles, metric = to_tiles(queries, np.float32), Metric(SQEUCLIDEAN, 0.0, rows.shape[1])
    rows, numbers, lanes = plain(rows, np.float32), plain(numbers[:, None]), tiles.shape[-1]
    found, scratch = (
        np.full((len(tiles) * lanes, k, 2), [np.inf, -1.0]),
        aligned_zeros((2, lanes), np.float32),
    )
    prefixes = np.empty((len(queries), len(ends), k, 2))
    for i, (start, stop) in enumerate(pairwise([0, *ends])):
        _fill(metric, tiles, rows[start:stop], numbers[start:stop], scratch, found)
        prefixes[:, i] = found[: len(queries)]
    return prefixes


def merge_nearest(earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
    both = np.concatenate([earlier, later], axis=1)
    order = np.argsort(both[..., 0], axis=1, kind="stable")[:, : earlier.shape[1], None]
    return np.take_along_axis(both, order, axis=1)
