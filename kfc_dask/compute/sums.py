"""The one reduction: for each query, the sum over rows of K(scaled distance) x values.

Where the values are the indicators of bins, it gives each query a weighted histogram.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from kfc_dask.compute.distances import EUCLIDEAN, Metric, distance_run, scaled_distance
from kfc_dask.compute.jit import compiled, inlined
from kfc_dask.compute.kernels import Profile, add_run, first_shift, weigh_run
from kfc_dask.compute.lanes import any_less, filled, load, minimum, multiply_add, quick_sqrt, store
from kfc_dask.compute.tiles import (
    RUN,
    aligned_zeros,
    from_tiles,
    plain,
    run_buffers,
    to_tiles,
    zero_tiles,
)

# A sum over fewer pairs takes milliseconds, so no shortcut repays the second it takes to compile.
FEWEST_SHORTCUT_PAIRS = 2_000_000

# Wide Euclidean distances as |q|² + |r|² - 2 q·r, which takes half the arithmetic of differences.
#
# That form cancels where two points are close beside their distance from the centre. Such a row is
# measured again by its differences.

_FEWEST_COLUMNS, _FEWEST_QUERIES = 12, 128
# A square below this share of |q|² has lost 12 of its 53 bits.
_CANCELLED = 2.0**-12
# A tile goes back to differences once this many rows of one run were measured twice.
_TOO_MANY = RUN // 4
_LARGEST, _TINY = 1e100, 1e-290


def products_pay(metric: Metric, queries: np.ndarray, rows: np.ndarray) -> bool:
    plain_euclidean = metric.code == EUCLIDEAN and metric.second == 0.0
    large = metric.split >= _FEWEST_COLUMNS and len(queries) >= _FEWEST_QUERIES
    large = large and len(queries) * len(rows) >= FEWEST_SHORTCUT_PAIRS
    sizes = (max(each.max(), -each.min()) for each in (queries, rows))
    return plain_euclidean and large and all(1 / _LARGEST < size < _LARGEST for size in sizes)


@inlined
def _squares_run(factors: np.ndarray, centred: np.ndarray, count: int, run: np.ndarray) -> None:
    """Two rows at a time share each load of the tile. Both sides have their norms last."""
    width = centred.shape[1] - 1
    for j in range(0, count, 2):
        first, second = np.uintp(j), np.uintp(j + 1)
        one = load(factors, width) + centred[first, width]
        other = load(factors, width) + centred[second, width]
        for m in range(width):
            column = load(factors, m)
            one = multiply_add(column, centred[first, np.uintp(m)], one)
            other = multiply_add(column, centred[second, np.uintp(m)], other)
        store(run, j, one)
        store(run, j + 1, other)


@compiled
def _add_rows_by_products(
    metric: Metric,
    profile: Profile,
    tiles: np.ndarray,
    factors: np.ndarray,
    centre: np.ndarray,
    rows: np.ndarray,
    values: np.ndarray,
    centred: np.ndarray,
    run: np.ndarray,
    totals: np.ndarray,
    shifts: np.ndarray,
) -> None:
    width, repeated = metric.split, np.zeros(len(tiles), np.int64)
    for start in range(0, len(rows), RUN):
        some, weighed = rows[start : start + RUN], values[start : start + RUN]
        for j in range(len(some)):
            norm = 0.0
            for m in range(width):
                centred[j, m] = some[j, m] - centre[m]
                norm += centred[j, m] * centred[j, m]
            centred[j, width] = norm
        for t in range(len(tiles)):
            tile, sums = tiles[t], totals[t]
            if repeated[t] > _TOO_MANY:
                nearest = distance_run(metric, tile, some, run)
            else:
                _squares_run(factors[t], centred, len(some), run)
                least, repeated[t] = load(factors[t], width) * _CANCELLED + _TINY, 0
                nearest = filled(least, np.inf)
                for j in range(len(some)):
                    square = load(run, j)
                    if any_less(square, least):
                        distance = scaled_distance(metric, tile, some, j)
                        repeated[t] += 1
                    else:
                        distance = quick_sqrt(square) * metric.first
                    store(run, j, distance)
                    nearest = minimum(distance, nearest)
            store(shifts, t, weigh_run(profile, run, len(some), nearest, load(shifts, t), sums))
            add_run(sums, 0, run, weighed)


def add_by_products(
    metric: Metric,
    profile: Profile,
    queries: np.ndarray,
    tiles: np.ndarray,
    rows: np.ndarray,
    values: np.ndarray,
    run: np.ndarray,
    totals: np.ndarray,
    shifts: np.ndarray,
) -> None:
    """Add the rows to the ``totals`` of the queries' ``tiles``, in double precision."""
    queries = queries[:, : metric.split]
    centre = plain(np.median(queries[:: len(queries) // _FEWEST_QUERIES], axis=0))
    gaps = queries - centre
    factors = to_tiles(np.column_stack([-2 * gaps, np.einsum("ij,ij->i", gaps, gaps)]))
    centred = aligned_zeros((RUN, metric.split + 1))
    # These many tiles stay in the second-level cache while all rows pass.
    step = max(500_000 // (2 * tiles[0].nbytes), 1)
    for at in range(0, len(tiles), step):
        some = slice(at, at + step)
        given = tiles[some], factors[some], centre, rows, values, centred, run
        _add_rows_by_products(metric, profile, *given, totals[some], shifts[some])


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
        tile = tiles[t]
        sums = totals[t]
        shift = load(shifts, t)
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


@compiled
def _add_rows_in_lanes(
    metric: Metric,
    profile: Profile,
    queries: np.ndarray,
    row_tiles: np.ndarray,
    value_tiles: np.ndarray,
    run: np.ndarray,
    totals: np.ndarray,
    shifts: np.ndarray,
) -> None:
    for t in range(len(row_tiles)):
        rows, values = row_tiles[t], value_tiles[t]
        for i in range(len(queries)):
            distance = scaled_distance(metric, rows, queries, i)
            sums = totals[i]
            store(run, 0, distance)
            store(shifts, i, weigh_run(profile, run, 1, distance, load(shifts, i), sums))
            for k in range(len(values)):
                store(sums, k, multiply_add(load(run, 0), load(values, k), load(sums, k)))


@dataclass(frozen=True, eq=False)
class TiledRows:
    """Rows and their values in the lanes, for so few queries that they would leave a tile idle."""

    rows: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray, values: np.ndarray) -> "TiledRows":
        value_tiles = to_tiles(values)
        # Spare lanes repeat the last row, which must count only once.
        value_tiles[-1, :, len(rows) - (len(value_tiles) - 1) * value_tiles.shape[-1] :] = 0.0
        return cls(to_tiles(rows), value_tiles)

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes + self.values.nbytes

    def sums(self, metric: Metric, profile: Profile, queries: np.ndarray) -> Sums:
        """Each lane sums its own rows with its own shift, and the lanes are added at the end."""
        lanes = self.rows.shape[-1]
        run = np.empty((1, lanes))
        totals = np.zeros((len(queries), self.values.shape[1], lanes))
        shifts = np.full((len(queries), lanes), first_shift(profile, totals.dtype))
        _add_rows_in_lanes(
            metric, profile, plain(queries), self.rows, self.values, run, totals, shifts
        )
        shift = shifts.min(axis=1)
        return Sums(np.einsum("ikl,il->ik", totals, np.exp2(shift[:, None] - shifts)), shift)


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
    tiles = to_tiles(queries, dtype)
    rows = plain(rows, dtype)
    values = plain(values, dtype)
    shifts = fresh_shifts(profile, tiles)
    totals, part = (zero_tiles(tiles, values.shape[1]) for _ in range(2))
    totals = totals.astype(np.float64, copy=False)
    step = _FLOAT32_ROWS if tiles.dtype == np.float32 else len(rows) + 1
    (run,) = run_buffers(tiles, 1)
    # Rounding must not decide on which side of a cut-off a row lies.
    smooth = tiles.dtype == np.float64 and not profile.is_compact
    by_products = smooth and products_pay(metric, queries, rows)
    for start in range(0, len(rows), step):
        before = shifts.astype(np.float64)
        some = slice(start, start + step)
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


@compiled
def _add_rows_to_bins(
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
        tile = tiles[t]
        sums = totals[t]
        shift = load(shifts, t)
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
    totals = zero_tiles(tiles, 1 + count)
    shifts = fresh_shifts(profile, tiles)
    lines = 1 + values[:, 0].astype(np.int64)
    weights = plain(values[:, 1])
    (run,) = run_buffers(tiles, 1)
    _add_rows_to_bins(metric, profile, tiles, plain(rows), lines, weights, run, totals, shifts)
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
