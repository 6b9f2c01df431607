"""The one reduction: for each query, the sum over rows of K(scaled distance) x values."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from kfc_dask.compute.distances import Metric, distance_run
from kfc_dask.compute.families import Profile
from kfc_dask.compute.jit import compiled
from kfc_dask.compute.kernels import add_run, first_shift, weigh_run
from kfc_dask.compute.lanes import load, store
from kfc_dask.compute.products import add_by_products, products_pay
from kfc_dask.compute.tiles import RUN, from_tiles, plain, run_buffers, to_tiles, zero_tiles

# Rows that are added up in float32 before their sum joins the float64 total.
_FLOAT32_ROWS = 2048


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

    def __getitem__(self, index: Any) -> "Sums":
        return Sums(self.totals[index], self.shift[index])

    def __sizeof__(self) -> int:
        return self.totals.nbytes + self.shift.nbytes


@compiled
def _add_rows(
    metric: Metric,
    profile: Profile,
    tiles: np.ndarray,
    rows: np.ndarray,
    values: np.ndarray,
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
            add_run(sums, 0, run, values[start : start + RUN])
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
    *,
    dtype: DTypeLike = np.float64,
) -> Sums:
    """Sum over all rows, with pairs computed in ``dtype`` and totals kept in float64."""
    tiles, rows, values = to_tiles(queries, dtype), plain(rows, dtype), plain(values, dtype)
    shifts = fresh_shifts(profile, tiles)
    totals, part = (zero_tiles(tiles, values.shape[1]) for _ in range(2))
    totals = totals.astype(np.float64, copy=False)
    step = _FLOAT32_ROWS if tiles.dtype == np.float32 else len(rows) + 1
    (run,) = run_buffers(tiles, 1)
    # Rounding must not decide on which side of a cut-off a row lies.
    smooth = tiles.dtype == np.float64 and not profile.is_compact
    by_products = smooth and products_pay(metric, queries, rows)
    for start in range(0, len(rows), step):
        before, some = shifts.astype(np.float64), slice(start, start + step)
        given = tiles, rows[some], values[some], run, part, shifts
        if by_products:
            add_by_products(metric, profile, queries, *given)
        else:
            _add_rows(metric, profile, *given)
        if start:
            totals *= np.exp2(shifts - before)[:, None]
        totals += part
        part[:] = 0
    return Sums(from_tiles(totals, len(queries)), from_tiles(shifts, len(queries)))
