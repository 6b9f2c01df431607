"""The kernel sum whose values are the indicators of bins: a weighted histogram for each query."""

import numpy as np

from kfc_dask.compute.distances import Metric, distance_run
from kfc_dask.compute.families import Profile
from kfc_dask.compute.jit import compiled
from kfc_dask.compute.kernels import weigh_run
from kfc_dask.compute.lanes import load, multiply_add, store
from kfc_dask.compute.sums import Sums, fresh_shifts
from kfc_dask.compute.tiles import RUN, from_tiles, plain, run_buffers, to_tiles, zero_tiles


@compiled
def _add_rows(
    metric: Metric,
    profile: Profile,
    tiles: np.ndarray,
    rows: np.ndarray,
    lines: np.ndarray,
    weights: np.ndarray,
    run: np.ndarray,
    totals: np.ndarray,
    shifts: np.ndarray,
) -> None:
    for t in range(len(tiles)):
        tile, sums, shift = tiles[t], totals[t], load(shifts, t)
        for start in range(0, len(rows), RUN):
            some = rows[start : start + RUN]
            nearest = distance_run(metric, tile, some, run)
            shift = weigh_run(profile, run, len(some), nearest, shift, sums)
            for i in range(len(some)):
                line = lines[start + i]
                store(sums, line, multiply_add(load(run, i), weights[start + i], load(sums, line)))
        store(shifts, t, shift)


def binned_sums(
    metric: Metric,
    profile: Profile,
    count: int,
    queries: np.ndarray,
    rows: np.ndarray,
    values: np.ndarray,
) -> Sums:
    """The whole weight, and then that of each of ``count`` bins.

    ``values`` has each row's bin and weight. A pair costs the same for any number of bins.
    """
    tiles = to_tiles(queries)
    totals, shifts = zero_tiles(tiles, 1 + count), fresh_shifts(profile, tiles)
    lines, weights, (run,) = (
        1 + values[:, 0].astype(np.int64),
        plain(values[:, 1]),
        run_buffers(tiles, 1),
    )
    _add_rows(metric, profile, tiles, plain(rows), lines, weights, run, totals, shifts)
    totals[:, 0] = totals[:, 1:].sum(axis=1)
    return Sums(from_tiles(totals, len(queries)), from_tiles(shifts, len(queries)))


@compiled
def _invert(
    shares: np.ndarray, low: np.ndarray, high: np.ndarray, levels: np.ndarray, found: np.ndarray
) -> None:
    for i in range(len(shares)):
        total = 0.0
        for at in range(shares.shape[1]):
            total += shares[i, at]
        at, running = 0, shares[i, 0]
        for k in range(len(levels)):
            if k and levels[k] < levels[k - 1]:
                at, running = 0, shares[i, 0]
            # A level that a bin ends on stays in that bin, whatever the order of summation was.
            level = max(levels[k] * total - 1e-11, 1e-300)
            while running < level and at + 1 < shares.shape[1]:
                at += 1
                running += shares[i, at]
            inside = min(max(1 - (running - level) / shares[i, at], 0.0), 1.0)
            found[i, k] = min(low[at] + inside * (high[at] - low[at]), high[at])


def binned_quantiles(
    shares: np.ndarray, low: np.ndarray, high: np.ndarray, levels: np.ndarray
) -> np.ndarray:
    """Shape (query, level), where a bin's share lies evenly between its ``low`` and ``high``."""
    found = np.empty((len(shares), len(levels)))
    _invert(plain(shares), plain(low), plain(high), plain(np.minimum(levels, 1.0)), found)
    return found
