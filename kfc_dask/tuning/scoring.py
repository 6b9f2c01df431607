"""Cross-validated scores of bandwidths, any number of them in one pass over the pairs."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from kfc_dask.arrays.blocks import Records
from kfc_dask.arrays.rows import Rows
from kfc_dask.arrays.sampling import Subset
from kfc_dask.components.aggregators import Aggregator
from kfc_dask.components.losses import Loss
from kfc_dask.components.weighting import Weighting, spans, widest
from kfc_dask.compute.bandwidth_bins import CutoffBins, LogBins
from kfc_dask.compute.distances import Metric
from kfc_dask.compute.hashing import group_rows
from kfc_dask.compute.sums import Sums
from kfc_dask.engines.base import Summands
from kfc_dask.io.store.checkpoints import staged
from kfc_dask.tuning.validation import Validation

_PILOT_ROWS = 512
# Rows whose sums for all candidates are made and scored at a time, to stay in cache.
_SCORED_AT_ONCE = 256
# Counted patterns are scored without bins, exactly, up to this many (pair, candidate) weights.
_FEW_WEIGHTS = 2e9
_CANDIDATES_A_PASS = 1024


def _extent(held_out: Records, block: Records, summands: Summands, ray: Weighting) -> np.ndarray:
    return ray.extent(held_out.points, summands.of(block, len(held_out))[0])


def total_losses(sums: Sums, held_out: Records, aggregator: Aggregator, loss: Loss) -> np.ndarray:
    """The held-out rows' summed loss for each candidate."""
    return loss.totals(
        held_out.target, aggregator.finalize(sums, held_out.features), held_out.weight
    )


@dataclass(frozen=True)
class _BinnedScoring:
    """Scores many bandwidths in one pass, from each held-out row's binned distances.

    ``ray`` fixes the ratio of the scales, and the bandwidths multiply them. An ``extent`` has each
    held-out row's nearest and farthest distance.
    """

    ray: Weighting
    bandwidths: np.ndarray
    loss: Loss

    def bins(self, extent: Any) -> Any:
        profile = self.ray.kernel.profile
        if self.ray.kernel.is_compact:
            return CutoffBins(profile, self.bandwidths)
        # A logarithm looks at the relative error of tiny shares, which needs finer bins.
        return LogBins(profile, self.bandwidths, extent, 5 if self.loss.name == "log_loss" else 3)

    def moments(
        self, held_out: Records, block: Records, summands: Summands, extent: Any
    ) -> np.ndarray:
        bins = self.bins(extent)

        def routine(some: slice, metric: Metric, *arrays: np.ndarray) -> np.ndarray:
            return bins[some].fill(metric, *arrays)

        parts = self.ray.run(routine, held_out.points, *summands.of(block, len(held_out)))
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def losses(
        self, moments: np.ndarray, held_out: Records, aggregator: Aggregator, extent: Any
    ) -> np.ndarray:
        bins = self.bins(extent)
        at_once = (
            len(held_out) if self.loss.function or self.ray.kernel.is_compact else _SCORED_AT_ONCE
        )
        parts = [
            total_losses(bins[some].sums(moments[some]), held_out[some], aggregator, self.loss)
            for some in spans(len(held_out), at_once)
        ]
        return np.sum(parts, axis=0)


def _candidate_sums(
    held_out: Records, block: Records, summands: Summands, weighting: Weighting, scales: np.ndarray
) -> Sums:
    firsts, groups = group_rows(held_out.points)
    sums = weighting.candidate_sums(
        scales, held_out.points[firsts], *summands.of(block, len(held_out))
    )
    return sums if len(firsts) == len(held_out) else sums[groups]


def _slope_sums(
    held_out: Records, block: Records, summands: Summands, weighting: Weighting
) -> Sums:
    return weighting.slope_sums(held_out.points, *summands.of(block, len(held_out)))


def _loss_and_gradient(
    both: Sums, held_out: Records, aggregator: Aggregator, loss: Loss
) -> np.ndarray:
    totals, *slopes = np.hsplit(both.totals, both.totals.shape[1] // aggregator.width)
    sums = Sums(totals, both.shift)
    predictions = aggregator.finalize(sums, held_out.features)
    loss_slopes = loss.slopes(held_out.target, predictions) * held_out.weight
    gradient = [loss_slopes @ aggregator.derivative(sums, slope) for slope in slopes]
    return np.array(
        [*loss.totals(held_out.target, predictions[:, None], held_out.weight), *gradient]
    )


def _is_multiple(positions: np.ndarray, step: int) -> np.ndarray:
    return positions % step == 0


class Scorer:
    """Scores of scales for one weighting, loss and set of validation rows."""

    def __init__(self, validation: Validation, weighting: Weighting, loss: Loss) -> None:
        self.validation, self.weighting, self.loss = validation, weighting, loss
        self._extents: dict[tuple[float, ...], Rows] = {}

    @property
    def candidates_are_free(self) -> bool:
        """Whether one pass scores many bandwidths for the cost of one."""
        return self.weighting.kernel.function is None

    @property
    def pairs(self) -> int:
        return len(self.validation.sample) * len(self.validation.calibration)

    @cached_property
    def _pattern_pairs(self) -> float:
        """The distinct pairs of a direct pass over counted patterns."""
        validation = self.validation
        if not validation.summation.counted:
            return np.inf
        patterns = len(group_rows(validation.summation.rows.gather().points)[0])
        return min(len(validation.sample), patterns * validation.folds) * patterns

    @cached_property
    def _pilot_points(self) -> np.ndarray:
        sample = self.validation.sample
        chosen = Subset.where(sample.positions().map(_is_multiple, -(-len(sample) // _PILOT_ROWS)))
        return chosen.of(sample).gather("sampling").points

    @staged("scoring")
    def along(self, bandwidths: np.ndarray, direction: tuple[float, ...] = (1.0,)) -> np.ndarray:
        """The score of ``h * direction`` for each bandwidth h."""
        if self.weighting.kernel.function or self._pattern_pairs * len(bandwidths) <= _FEW_WEIGHTS:
            return self.at(np.outer(bandwidths, direction))
        ray = self.weighting.scaled(*direction)
        binning = _BinnedScoring(ray, bandwidths, self.loss)
        extents = None if ray.kernel.is_compact else self._extents_along(ray)
        moments = self.validation.reduce(binning.moments, extents)
        return self.validation.mean(moments, binning.losses, extents)

    @staged("scoring")
    def at(self, candidates: np.ndarray) -> np.ndarray:
        """The score of each row of scales, summed directly: the cost grows with their number."""
        if len(candidates) > _CANDIDATES_A_PASS:
            passes = spans(len(candidates), _CANDIDATES_A_PASS)
            return np.concatenate([self.at(candidates[some]) for some in passes])
        sums = self.validation.reduce(_candidate_sums, self.weighting, candidates)
        return self.validation.mean(sums, total_losses, self.loss)

    @staged("scoring")
    def with_gradient(self, scales: np.ndarray) -> tuple[float, np.ndarray]:
        """The score, and its gradient with respect to the logarithms of the scales."""
        sums = self.validation.reduce(_slope_sums, self.weighting.scaled(*scales))
        score, *slopes = self.validation.mean(sums, _loss_and_gradient, self.loss)
        gradient = np.zeros(len(scales))
        gradient[scales > 0] = slopes[: np.count_nonzero(scales)]
        return float(score), gradient

    def pilot_distances(self, direction: tuple[float, ...] = (1.0,)) -> np.ndarray:
        """The positive distances among some evenly spaced validation rows."""
        points = self._pilot_points
        distances = self.weighting.scaled(*direction).matrix(points, points)
        distances = distances[np.triu_indices(len(points), 1)]
        return distances[(distances > 0) & (distances < np.inf)]

    def _extents_along(self, ray: Weighting) -> Rows:
        """Bins start at a row's nearest neighbour over all blocks, so chunks cannot move them."""
        if ray.scales not in self._extents:
            extents = self.validation.reduce(_extent, ray, merge=widest)
            self._extents[ray.scales] = extents.persisted()
        return self._extents[ray.scales]
