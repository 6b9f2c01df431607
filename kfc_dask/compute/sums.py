"""The one reduction: for each query, the sum over rows of K(scaled distance) x values."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from kfc_dask.compute.distances import Metric, scaled_distance
from kfc_dask.compute.jit import compiled
from kfc_dask.compute.kernels import Profile, add_row, first_shift, weigh
from kfc_dask.compute.lanes import load, store
from kfc_dask.compute.tiles import from_tiles, plain, to_tiles, zero_tiles

# Rows that are added up in float32 before their sum joins the float64 total.
_FLOAT32_RUN = 2048


@dataclass(frozen=True)
class Sums:
    """Kernel sums ``totals * 2**-shift``, a form in which they cannot underflow.

    ``shift`` has shape (queries,) or (queries, candidates); ``totals`` has one more axis, for the
    values.
    """

    totals: np.ndarray
    shift: np.ndarray

    def __add__(self, other: "Sums") -> "Sums":
        shift = np.minimum(self.shift, other.shift)
        mine, theirs = (np.exp2(shift - part.shift)[..., None] for part in (self, other))
        return Sums(self.totals * mine + other.totals * theirs, shift)

    def __getitem__(self, queries: np.ndarray) -> "Sums":
        return Sums(self.totals[queries], self.shift[queries])

    def __sizeof__(self) -> int:
        return self.totals.nbytes + self.shift.nbytes


@compiled
def _add_rows(
    metric: Metric,
    profile: Profile,
    tiles: np.ndarray,
    rows: np.ndarray,
    values: np.ndarray,
    totals: np.ndarray,
    shifts: np.ndarray,
) -> None:
    last = len(rows) - 1
    for t in range(len(tiles)):
        tile, sums, shift = tiles[t], totals[t], load(shifts, t)
        ahead = scaled_distance(metric, tile, rows, 0)
        for j in range(len(rows)):
            # One row ahead, so that the divider takes a root while the multipliers exponentiate.
            u, ahead = ahead, scaled_distance(metric, tile, rows, min(j + 1, last))
            weight, shift = weigh(profile, u, shift, sums)
            add_row(sums, 0, weight, values, j)
        store(shifts, t, shift)


def fresh_shifts(profile: Profile, tiles: np.ndarray, *lines: int) -> np.ndarray:
    shifts = zero_tiles(tiles, *lines)
    shifts[:] = first_shift(profile, tiles.dtype)
    return shifts


def kernel_sums(
    metric: Metric,
    profile: Profile,
    queries: np.ndarray,
    rows: np.ndarray,
    values: np.ndarray,
    dtype: DTypeLike = np.float64,
) -> Sums:
    """Sum over all rows, with pairs computed in ``dtype`` and totals kept in float64."""
    tiles, rows, values = to_tiles(queries, dtype), plain(rows, dtype), plain(values, dtype)
    shifts = fresh_shifts(profile, tiles)
    totals, part = (zero_tiles(tiles, values.shape[1]) for _ in range(2))
    totals = totals.astype(np.float64, copy=False)
    run = _FLOAT32_RUN if tiles.dtype == np.float32 else len(rows) + 1
    for start in range(0, len(rows), run):
        before, stop = shifts.astype(np.float64), start + run
        _add_rows(metric, profile, tiles, rows[start:stop], values[start:stop], part, shifts)
        if start:
            totals *= np.exp2(shifts - before)[:, None]
        totals += part
        part[:] = 0
    return Sums(from_tiles(totals, len(queries)), from_tiles(shifts, len(queries)))
