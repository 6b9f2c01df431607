"""Kernel sums for tuning: at a list of scales, and with their derivatives by the scales."""

import numpy as np

from kfc_dask.compute.distances import Metric, column_distance
from kfc_dask.compute.jit import compiled
from kfc_dask.compute.kernels import Profile, add_run, elasticity, weigh_run
from kfc_dask.compute.lanes import filled, load, minimum, store, where_less
from kfc_dask.compute.sums import Sums, fresh_shifts
from kfc_dask.compute.tiles import RUN, from_tiles, plain, run_buffers, to_tiles, zero_tiles


@compiled
def _add_rows(
    metric: Metric,
    profile: Profile,
    tiles: np.ndarray,
    scales: np.ndarray,
    rows: np.ndarray,
    values: np.ndarray,
    runs: np.ndarray,
    totals: np.ndarray,
    shifts: np.ndarray,
) -> None:
    first = runs[0]
    second = runs[1]
    run = runs[2]
    split = metric.split
    width = rows.shape[1]
    for t in range(len(tiles)):
        tile, tile_shifts = tiles[t], shifts[t]
        for start in range(0, len(rows), RUN):
            some = values[start : start + RUN]
            for i in range(len(some)):
                store(first, i, column_distance(metric, tile, rows, start + i, 0, split))
                if split < width:
                    store(second, i, column_distance(metric, tile, rows, start + i, split, width))
            for c in range(len(scales)):
                sums, shift = totals[t, c], load(tile_shifts, c)
                alpha = scales[c, 0]
                beta = scales[c, -1]
                nearest = filled(shift, np.inf)
                for i in range(len(some)):
                    u = load(first, i) * alpha + load(second, i) * beta
                    store(run, i, u)
                    nearest = minimum(u, nearest)
                store(tile_shifts, c, weigh_run(profile, run, len(some), nearest, shift, sums))
                add_run(sums, 0, run, some)


def candidate_sums(
    metric: Metric,
    profile: Profile,
    scales: np.ndarray,
    queries: np.ndarray,
    rows: np.ndarray,
    values: np.ndarray,
) -> Sums:
    """Sums of shape (query, candidate, value); a row of ``scales`` replaces the metric's own."""
    tiles = to_tiles(queries)
    totals = zero_tiles(tiles, len(scales), values.shape[1])
    shifts = fresh_shifts(profile, tiles, len(scales))
    arrays = plain(scales), plain(rows), plain(values)
    _add_rows(metric, profile, tiles, *arrays, run_buffers(tiles, 3), totals, shifts)
    return Sums(from_tiles(totals, len(queries)), from_tiles(shifts, len(queries)))


@compiled
def _add_rows_with_slopes(
    metric: Metric,
    profile: Profile,
    tiles: np.ndarray,
    rows: np.ndarray,
    values: np.ndarray,
    runs: np.ndarray,
    totals: np.ndarray,
    shifts: np.ndarray,
) -> None:
    split = metric.split
    width = rows.shape[1]
    count = values.shape[1]
    weights = runs[0]
    first_slopes = runs[1]
    second_slopes = runs[2]
    for t in range(len(tiles)):
        tile = tiles[t]
        sums = totals[t]
        shift = load(shifts, t)
        for start in range(0, len(rows), RUN):
            some = values[start : start + RUN]
            nearest = filled(shift, np.inf)
            for i in range(len(some)):
                u = first = column_distance(metric, tile, rows, start + i, 0, split) * metric.first
                share = filled(u, 1.0)
                if split < width:
                    second = column_distance(metric, tile, rows, start + i, split, width)
                    u = u + second * metric.second
                    share = where_less(0.0, u, first / u, 0.0)
                slope, nearest = elasticity(profile, u), minimum(u, nearest)
                store(weights, i, u)
                store(first_slopes, i, slope * share)
                store(second_slopes, i, slope * (1.0 - share))
            shift = weigh_run(profile, weights, len(some), nearest, shift, sums)
            add_run(sums, 0, weights, some)
            for scale in range(1, len(sums) // count):
                slopes = runs[scale]
                for i in range(len(some)):
                    store(slopes, i, load(slopes, i) * load(weights, i))
                add_run(sums, scale * count, slopes, some)
        store(shifts, t, shift)


def slope_sums(
    metric: Metric, profile: Profile, queries: np.ndarray, rows: np.ndarray, values: np.ndarray
) -> Sums:
    """The kernel sums, followed along the last axis by their derivatives for each scale."""
    tiles = to_tiles(queries)
    totals = zero_tiles(tiles, values.shape[1] * (2 + (metric.split < rows.shape[1])))
    shifts = fresh_shifts(profile, tiles)
    _add_rows_with_slopes(
        metric, profile, tiles, plain(rows), plain(values), run_buffers(tiles, 3), totals, shifts
    )
    return Sums(from_tiles(totals, len(queries)), from_tiles(shifts, len(queries)))
