"""Kernel sums at any number of bandwidths from one pass over the pairs: compact kernels.

Bin edges lie at the bandwidths' cut-offs, and between two of them the kernel is a polynomial, so
four moments a bin give the exact sums.
"""

import numpy as np
from numpy.polynomial.polynomial import polyfit, polyval
from scipy.special import comb

from kfc_dask.compute.distances import Metric, scaled_distance
from kfc_dask.compute.families import Profile
from kfc_dask.compute.jit import compiled
from kfc_dask.compute.lanes import maximum, minimum, store
from kfc_dask.compute.log_bins import ORDER, empty_moments, moments_by_query, scatter_row
from kfc_dask.compute.sums import Sums
from kfc_dask.compute.tiles import plain, to_tiles

# A distance's exponent and first six mantissa bits say where the search for its bin starts.
_DROPPED_BITS = 46


@compiled
def _fill(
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
    bins, offsets = np.empty(len(distances), np.int64), np.empty(len(distances))
    first_mark, per_limit = marks.view(np.int64)[0] >> _DROPPED_BITS, 1.0 / limit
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
            scatter_row(tile_moments, bins, offsets, values, j)


def _coefficients(profile: Profile) -> np.ndarray:
    """The kernel before its cut-off, as a polynomial in t = 1 - u / reach."""
    if not profile.is_compact:
        raise ValueError("A kernel without a cut-off needs LogBins.")
    t = np.arange(1, 17) / 16
    weights = profile.formula((1 - t) * profile.reach)
    # Rounding restores exact zeros, so that tiny weights near the cut-off keep their digits.
    coefficients = polyfit(t, weights, ORDER - 1).round(12)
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
        moments, padded = empty_moments(tiles, values, len(self.bandwidths))
        edges = self.bandwidths, self.limit, self.marks, self.first_bins
        _fill(metric, tiles, *edges, plain(rows), padded, moments)
        return moments_by_query(moments, len(queries), values.shape[1])

    def sums(self, moments: np.ndarray) -> Sums:
        """Kernel sums, shape (query, bandwidth, value)."""
        queries, width, count = moments.shape[:3]
        by_bin = moments.transpose(2, 0, 1, 3).reshape(count, -1, ORDER)
        totals = np.empty((count - 1, queries * width))
        old, new = np.arange(ORDER)[:, None], np.arange(ORDER)
        reached, binomials = np.zeros_like(by_bin[0]), comb(new, old)
        for at in range(count - 1):
            reached += by_bin[at]
            totals[at] = reached @ self.coefficients
            # 1 - r h d = (1 - r) + r (1 - h d): all terms positive, so nothing cancels.
            r = self.bandwidths[at + 1] / self.bandwidths[at]
            reached = reached @ (binomials * r**old * (1 - r) ** np.maximum(new - old, 0))
        totals = totals[self.places].reshape(-1, queries, width).transpose(1, 0, 2)
        return Sums(totals, np.zeros(totals.shape[:2]))
