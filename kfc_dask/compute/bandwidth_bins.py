"""Kernel sums at any number of bandwidths from one pass over the pairs.

Each query's distances fall into bins, and a bin keeps four moments of them.

- ``LogBins`` serve smooth kernels. They are fine beside the query's nearest row, and widen in
  proportion to the gap from it. Within a bin the kernel is replaced by its cubic interpolant.
- ``CutoffBins`` serve compact kernels. Their edges lie at the bandwidths' cut-offs. Between two of
  those the kernel is a polynomial, so the sums are exact.
"""

import copy
import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.polynomial.polynomial import polyfit, polyval
from scipy.special import comb

from kfc_dask.compute.distances import Metric, scaled_distance
from kfc_dask.compute.jit import compiled, inlined
from kfc_dask.compute.kernels import EXPONENTIAL, Profile, weigh_run
from kfc_dask.compute.lane_math import LOG2_E, power, round_down
from kfc_dask.compute.lanes import broadcast, call_llvm, load, maximum, minimum, multiply_add, store
from kfc_dask.compute.sums import Sums, fresh_shifts
from kfc_dask.compute.tiles import RUN, from_tiles, plain, run_buffers, to_tiles, zero_tiles

# A bin holds the sums of value x (1, t, t^2, t^3), for two values at a time: one cache line.
_ORDER = 4
_LINE = 2 * _ORDER


@intrinsic
def _add_moments(typing: Any, flat: Any, at: Any, t: Any, first: Any, second: Any) -> Any:
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        array, offset, *scalars = arguments
        t, first, second = (broadcast(builder, scalar, _LINE) for scalar in scalars)
        ones = t.type([1.0] * _LINE)

        def pick(flags: list[int], yes: ir.Value, no: ir.Value) -> ir.Value:
            return builder.select(ir.VectorType(ir.IntType(1), _LINE)(flags), yes, no)

        powers = builder.fmul(
            pick([0, 1, 0, 1] * 2, t, ones), pick([0, 0, 1, 1] * 2, builder.fmul(t, t), ones)
        )
        values = pick([1] * _ORDER + [0] * _ORDER, first, second)
        data = context.make_array(signature.args[0])(context, builder, array).data
        line = builder.bitcast(builder.gep(data, [offset]), t.type.as_pointer())
        total = call_llvm(builder, "fmuladd", powers, values, builder.load(line, align=8))
        builder.store(total, line, align=8)

    return types.void(flat, types.intp, types.float64, types.float64, types.float64), lower


@inlined
def _scatter_row(
    moments: np.ndarray, bins: np.ndarray, offsets: np.ndarray, values: np.ndarray, j: int
) -> None:
    """Add ``values[j]`` to each lane's bin, at the lane's offset within it."""
    pairs, lanes, count = moments.shape[:3]
    for pair in range(pairs):
        first, second = values[j, 2 * pair], values[j, 2 * pair + 1]
        if first != 0.0 or second != 0.0:  # class indicators are mostly zero
            for lane in range(lanes):
                at = ((pair * lanes + lane) * count + bins[lane]) * _LINE
                _add_moments(moments, at, offsets[lane], first, second)


def _empty_moments(
    tiles: np.ndarray, values: np.ndarray, bins: int
) -> tuple[np.ndarray, np.ndarray]:
    """Zero moments (tile, value pair, lane, bin, line), and the values padded to whole pairs."""
    padded = np.zeros((len(values), values.shape[1] + values.shape[1] % 2))
    padded[:, : values.shape[1]] = values
    line_tiles = np.empty((len(tiles), _LINE))
    return zero_tiles(line_tiles, padded.shape[1] // 2, tiles.shape[-1], bins), padded


def _moments_by_query(moments: np.ndarray, queries: int, values: int) -> np.ndarray:
    """The same moments as (query, value, bin, power)."""
    tiles, pairs, lanes, bins, _ = moments.shape
    split = moments.reshape(tiles, pairs, lanes, bins, 2, _ORDER).transpose(0, 2, 1, 4, 3, 5)
    return split.reshape(tiles * lanes, 2 * pairs, bins, _ORDER)[:queries, :values]


# Chebyshev-Lobatto points: the nearest row, at a bin's edge, gets its exact weight.
_NODES = np.array([0.0, 0.25, 0.75, 1.0])
_MOMENTS_TO_NODES = np.linalg.inv(np.vander(_NODES, increasing=True))
# A row whose weight is exp(-_REACH) of the nearest row's is left out.
_REACH = 64.0
_MOST_OCTAVES = 200


@compiled
def _fill_log_bins(
    metric: Metric,
    exponent: float,
    tiles: np.ndarray,
    origins: np.ndarray,
    rate: float,
    bits: int,
    rows: np.ndarray,
    values: np.ndarray,
    moments: np.ndarray,
) -> None:
    scratch = np.empty((2, tiles.shape[2]))
    edge_bits, offsets = scratch[0].view(np.int64), scratch[1]
    bins = np.empty(tiles.shape[2], np.int64)
    step = 1.0 / (1 << bits)
    last_edge = 2.0 ** (moments.shape[3] >> bits)
    for t in range(len(tiles)):
        tile = tiles[t]
        origin = load(origins[t], 0)
        tile_moments = moments[t]
        for j in range(len(rows)):
            gap = power(scaled_distance(metric, tile, rows, j), exponent) - origin
            x = minimum(maximum(multiply_add(gap, rate, 1.0), 1.0), last_edge)
            edge = round_down(x, step)
            store(scratch, 0, edge)
            store(scratch, 1, x - edge)
            for lane in range(len(bins)):  # the float's leading bits are the bin's number
                bins[lane] = (edge_bits[lane] >> (52 - bits)) - (1023 << bits)
            _scatter_row(tile_moments, bins, offsets, values, j)


@compiled
def _weigh_nodes(
    profile: Profile,
    origins: np.ndarray,
    gaps: np.ndarray,
    masses: np.ndarray,
    bandwidths: np.ndarray,
    run: np.ndarray,
    totals: np.ndarray,
    shifts: np.ndarray,
) -> None:
    width = totals.shape[2]
    for t in range(len(origins)):
        origin, tile_masses = load(origins[t], 0), masses[t]
        for c in range(len(bandwidths)):
            sums, shift = totals[t, c], load(shifts[t], c)
            for start in range(0, len(gaps), RUN):
                count = min(RUN, len(gaps) - start)
                for i in range(count):
                    store(run, i, (origin + gaps[start + i]) * bandwidths[c])
                shift = weigh_run(profile, run, count, load(run, 0), shift, sums)
                for k in range(width):
                    total = load(sums, k)
                    for i in range(count):
                        mass = load(tile_masses, k * len(gaps) + start + i)
                        total = multiply_add(load(run, i), mass, total)
                    store(sums, k, total)
            store(shifts[t], c, shift)


def _steepness(profile: Profile) -> float:
    """The slope of -log K(u) for large u, which sets how fine the bins are and how far they go."""
    near, far = np.diff(profile.formula(np.array([100.0, 200.0, 400.0]))) / [100.0, 200.0]
    if not math.isclose(near, far, rel_tol=0.05):
        raise ValueError("To be tuned in bins, -log K(u) must approach a straight line.")
    return float(far)


class LogBins:
    """Bins for these bandwidths and these queries' (nearest, farthest) distances.

    They depend on nothing else, so the moments of different calibration blocks add up.
    An octave has ``2**bits`` bins; each further bit cuts the error sixteenfold.
    """

    def __init__(
        self, profile: Profile, bandwidths: np.ndarray, extent: np.ndarray, bits: int
    ) -> None:
        if profile.is_compact:
            raise ValueError("A kernel with a cut-off needs CutoffBins.")
        self.profile, self.bits = profile, bits
        # exp(-(h d)^p) is exp(-h^p d^p): binned in d^p, it is a plain exponential.
        self.exponent = profile.p if profile.code == EXPONENTIAL else 1.0
        steepness = _steepness(profile) if profile.decays and profile.code != EXPONENTIAL else 1.0
        self.bandwidths = bandwidths**self.exponent
        self.origins, farthest = (extent**self.exponent).T
        self.rate = float(self.bandwidths.max() * max(steepness, 1.0) / 2)
        span = np.max(farthest - np.nan_to_num(self.origins))
        if profile.decays:
            span = min(span, (_REACH / steepness + 1) / self.bandwidths.min())
        octaves = math.ceil(min(math.log2(span * self.rate + 2), _MOST_OCTAVES))
        octave, place = np.divmod(np.arange((octaves << bits) + 1), 1 << bits)
        self.widths = np.exp2(octave - bits)
        self.edges = np.exp2(octave) + place * self.widths

    def __getitem__(self, queries: slice) -> "LogBins":
        """The same bins for some of the queries."""
        some = copy.copy(self)
        some.origins = self.origins[queries]
        return some

    def fill(
        self, metric: Metric, queries: np.ndarray, rows: np.ndarray, values: np.ndarray
    ) -> np.ndarray:
        """Moments of these rows, shape (query, value, bin, power)."""
        tiles = to_tiles(queries)
        origins = to_tiles(self.origins[:, None])
        moments, padded = _empty_moments(tiles, values, len(self.edges))
        _fill_log_bins(
            metric,
            self.exponent,
            tiles,
            origins,
            self.rate,
            self.bits,
            plain(rows),
            padded,
            moments,
        )
        return _moments_by_query(moments, len(queries), values.shape[1])

    def sums(self, moments: np.ndarray) -> Sums:
        """Kernel sums, shape (query, bandwidth, value)."""
        queries, width = moments.shape[:2]
        gaps = (self.edges[:, None] - 1 + self.widths[:, None] * _NODES) / self.rate
        to_nodes = _MOMENTS_TO_NODES / (self.widths[:, None] ** np.arange(_ORDER))[:, :, None]
        if self.profile.code == EXPONENTIAL:
            # Relative to its nearest row every query has the same weights: one matrix serves all.
            decay = gaps[:, :, None] * self.bandwidths
            weights = np.exp(-np.minimum(decay, 2 * _REACH)) * (decay[:, :1] < _REACH)
            matrix = (to_nodes @ weights).reshape(gaps.size, -1)
            totals = (moments.reshape(-1, gaps.size) @ matrix).reshape(queries, width, -1)
            shift = np.outer(self.origins * LOG2_E, self.bandwidths)
            return Sums(totals.transpose(0, 2, 1), shift)
        masses = np.einsum("qvbp,bpn->qvbn", moments, to_nodes, optimize=True)
        origins = to_tiles(self.origins[:, None])
        totals = zero_tiles(origins, len(self.bandwidths), width)
        shifts = fresh_shifts(self.profile, origins, len(self.bandwidths))
        mass_tiles = to_tiles(masses.reshape(queries, -1))
        (run,) = run_buffers(origins, 1)
        _weigh_nodes(
            self.profile, origins, gaps.ravel(), mass_tiles, self.bandwidths, run, totals, shifts
        )
        return Sums(from_tiles(totals, queries), from_tiles(shifts, queries))


# A distance's exponent and first six mantissa bits say where the search for its bin starts.
_DROPPED_BITS = 46


@compiled
def _fill_cutoff_bins(
    metric: Metric,
    tiles: np.ndarray,
    bandwidths: np.ndarray,
    limit: float,
    marks: np.ndarray,
    first_bins: np.ndarray,
    rows: np.ndarray,
    values: np.ndarray,
    moments: np.ndarray,
) -> None:
    scratch = np.empty((2, tiles.shape[2]))
    distances, mark_bits = scratch[0], scratch[1].view(np.int64)
    bins = np.empty(len(distances), np.int64)
    offsets = np.empty(len(distances))
    first_mark = marks.view(np.int64)[0] >> _DROPPED_BITS
    per_limit = 1.0 / limit
    for t in range(len(tiles)):
        tile, tile_moments = tiles[t], moments[t]
        for j in range(len(rows)):
            distance = minimum(scaled_distance(metric, tile, rows, j), 1e300)
            store(scratch, 0, distance)
            store(scratch, 1, minimum(maximum(distance, marks[0]), marks[-1]))
            for lane in range(len(bins)):
                at = first_bins[(mark_bits[lane] >> _DROPPED_BITS) - first_mark]
                # Compare exactly as prediction does, so that rows on the cut-off agree.
                while bandwidths[at] * distances[lane] >= limit:
                    at += 1
                bins[lane], offsets[lane] = at, 1.0 - bandwidths[at] * distances[lane] * per_limit
            _scatter_row(tile_moments, bins, offsets, values, j)


def _coefficients(profile: Profile) -> np.ndarray:
    """The kernel before its cut-off, as a polynomial in t = 1 - u / reach."""
    if not profile.is_compact:
        raise ValueError("A kernel without a cut-off needs LogBins.")
    t = np.arange(1, 17) / 16
    weights = profile.formula((1 - t) * profile.reach)
    # Rounding restores exact zeros, so that tiny weights near the cut-off keep their digits.
    coefficients = polyfit(t, weights, _ORDER - 1).round(12)
    if not np.allclose(polyval(t, coefficients), weights, rtol=0, atol=1e-10):
        raise ValueError("To be tuned in bins, a compact kernel must be a cubic or simpler.")
    return coefficients


class CutoffBins:
    """One bin for each bandwidth: the rows that it reaches and no narrower one does."""

    def __init__(self, profile: Profile, bandwidths: np.ndarray) -> None:
        self.limit, self.coefficients = profile.reach, _coefficients(profile)
        rising, places = np.unique(bandwidths, return_inverse=True)
        self.places = len(rising) - 1 - places
        # A last bin, with bandwidth zero, collects the rows that no candidate reaches.
        self.bandwidths = np.append(rising[::-1], 0.0)
        ends = (self.limit / rising[[-1, 0]] * [0.5, 2.0]).view(np.int64) >> _DROPPED_BITS
        self.marks = (np.arange(ends[0], ends[1] + 1) << _DROPPED_BITS).view(np.float64)
        self.first_bins = np.searchsorted(self.limit / rising[::-1], self.marks * (1 - 1e-9))

    def __getitem__(self, queries: slice) -> "CutoffBins":
        """All queries have the same bins."""
        return self

    def fill(
        self, metric: Metric, queries: np.ndarray, rows: np.ndarray, values: np.ndarray
    ) -> np.ndarray:
        """Moments of 1 - h x distance / reach, shape (query, value, bin, power)."""
        tiles = to_tiles(queries)
        moments, padded = _empty_moments(tiles, values, len(self.bandwidths))
        edges = self.bandwidths, self.limit, self.marks, self.first_bins
        _fill_cutoff_bins(metric, tiles, *edges, plain(rows), padded, moments)
        return _moments_by_query(moments, len(queries), values.shape[1])

    def sums(self, moments: np.ndarray) -> Sums:
        """Kernel sums, shape (query, bandwidth, value)."""
        queries, width, count = moments.shape[:3]
        by_bin = moments.transpose(2, 0, 1, 3).reshape(count, -1, _ORDER)
        totals = np.empty((count - 1, queries * width))
        old, new = np.arange(_ORDER)[:, None], np.arange(_ORDER)
        reached = np.zeros_like(by_bin[0])
        binomials = comb(new, old)
        for at in range(count - 1):
            reached += by_bin[at]
            totals[at] = reached @ self.coefficients
            # 1 - r h d = (1 - r) + r (1 - h d): all terms positive, so nothing cancels.
            r = self.bandwidths[at + 1] / self.bandwidths[at]
            reached = reached @ (binomials * r**old * (1 - r) ** np.maximum(new - old, 0))
        totals = totals[self.places].reshape(-1, queries, width).transpose(1, 0, 2)
        return Sums(totals, np.zeros(totals.shape[:2]))
