"""Cross-validated scores of bandwidths, any number of them in one pass over the pairs."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from kfc_dask.blocked.calibration import COUNT, POINT, TARGET, Operands
from kfc_dask.blocked.execute import keep
from kfc_dask.blocked.graph import Lazy, call, share
from kfc_dask.blocked.pairs import over_parts
from kfc_dask.blocked.validation import HeldOut, Validation
from kfc_dask.components.aggregators import Aggregator
from kfc_dask.components.losses import Loss
from kfc_dask.components.weighting import Weighting, spans, widest
from kfc_dask.compute.cutoff_bins import CutoffBins
from kfc_dask.compute.distances import Metric
from kfc_dask.compute.duplicates import group_rows
from kfc_dask.compute.log_bins import LogBins
from kfc_dask.compute.sums import Sums

_PILOT_ROWS = 512
# Rows whose sums for all candidates are made and scored at a time, to stay in cache.
_SCORED_AT_ONCE = 256
# Counted patterns are scored without bins, exactly, up to this many (pair, candidate) weights.
_FEW_WEIGHTS = 2e9
_CANDIDATES_A_PASS = 1024


def _extent(held: np.ndarray, block: np.ndarray, ray: Weighting, operands: Operands) -> np.ndarray:
    return ray.extent(held[:, POINT], operands(block, len(held))[0])


def total_losses(sums: Sums, held: np.ndarray, aggregator: Aggregator, loss: Loss) -> np.ndarray:
    return loss.totals(held[:, TARGET], aggregator.finalize(sums, held[:, POINT]), held[:, COUNT])


@dataclass(frozen=True)
class _Binning:
    """Bandwidths along one ray, binned for a block of validation rows."""

    ray: Weighting
    bandwidths: np.ndarray
    loss: Loss
    operands: Operands

    def bins(self, extent: Any) -> Any:
        profile = self.ray.kernel.profile
        if self.ray.kernel.is_compact:
            return CutoffBins(profile, self.bandwidths)
        # A logarithm looks at the relative error of tiny shares, which needs finer bins.
        return LogBins(profile, self.bandwidths, extent, 5 if self.loss.name == "log_loss" else 3)

    def moments(self, held: np.ndarray, block: np.ndarray, extent: Any) -> np.ndarray:
        bins = self.bins(extent)

        def routine(some: slice, metric: Metric, *arrays: np.ndarray) -> np.ndarray:
            return bins[some].fill(metric, *arrays)

        parts = self.ray.run(routine, held[:, POINT], *self.operands(block, len(held)))
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def losses(self, moments: np.ndarray, held: np.ndarray, extent: Any) -> np.ndarray:
        bins, aggregator = self.bins(extent), self.operands.aggregator
        at_once = len(held) if self.loss.function or self.ray.kernel.is_compact else _SCORED_AT_ONCE
        parts = [
            total_losses(bins[some].sums(moments[some]), held[some], aggregator, self.loss)
            for some in spans(len(held), at_once)
        ]
        return np.sum(parts, axis=0)


def _candidate_sums(
    held: np.ndarray,
    block: np.ndarray,
    weighting: Weighting,
    scales: np.ndarray,
    operands: Operands,
) -> Sums:
    firsts, groups = group_rows(held[:, POINT])
    sums = weighting.candidate_sums(scales, held[firsts, POINT], *operands(block, len(held)))
    return sums if len(firsts) == len(held) else sums[groups]


def _slope_sums(
    held: np.ndarray, block: np.ndarray, weighting: Weighting, operands: Operands
) -> Sums:
    return weighting.slope_sums(held[:, POINT], *operands(block, len(held)))


def _loss_and_gradient(
    both: Sums, held: np.ndarray, aggregator: Aggregator, loss: Loss
) -> np.ndarray:
    totals, *slopes = np.hsplit(both.totals, both.totals.shape[1] // aggregator.width)
    sums, y, counts = Sums(totals, both.shift), held[:, TARGET], held[:, COUNT]
    guess = aggregator.finalize(sums, held[:, POINT])
    pull = loss.slopes(y, guess) * counts
    gradient = [pull @ aggregator.derivative(sums, slope) for slope in slopes]
    return np.array([*loss.totals(y, guess[:, None], counts), *gradient])


class Scorer:
    """Scores of scales for one weighting, loss and set of validation rows."""

    def __init__(self, validation: Validation, weighting: Weighting, loss: Loss) -> None:
        self.validation, self.weighting, self.loss = validation, weighting, loss
        self._extents: dict[tuple[float, ...], dict[HeldOut, Lazy]] = {}

    @property
    def candidates_are_free(self) -> bool:
        """Whether one pass scores many bandwidths for the cost of one."""
        return self.weighting.kernel.function is None

    @property
    def pairs(self) -> int:
        return len(self.validation.sample) * len(self.validation.calibration.rows)

    @cached_property
    def _pattern_pairs(self) -> float:
        """The distinct pairs of a direct pass over counted patterns."""
        validation = self.validation
        if not validation.calibration.counted:
            return np.inf
        patterns = len(group_rows(validation.calibration.rows.gather()[:, POINT])[0])
        return min(len(validation.sample), patterns * validation.folds) * patterns

    def along(self, bandwidths: np.ndarray, direction: tuple[float, ...] = (1.0,)) -> np.ndarray:
        """The score of ``h * direction`` for each bandwidth h."""
        if self.weighting.kernel.function or self._pattern_pairs * len(bandwidths) <= _FEW_WEIGHTS:
            return self.at(np.outer(bandwidths, direction))
        ray, parts = self.weighting.scaled(*direction), self.validation.parts
        extents = {} if ray.kernel.is_compact else self._extents_along(ray)

        def totals(block: HeldOut) -> Lazy:
            binning, extent = (
                _Binning(ray, bandwidths, self.loss, block.operands),
                extents.get(block),
            )
            moments = over_parts(binning.moments, block.rows, parts, extent)
            return call(binning.losses, moments, block.rows, extent)

        return self.validation.mean(totals)

    def at(self, candidates: np.ndarray) -> np.ndarray:
        """The score of each row of scales, summed directly: the cost grows with their number."""
        if len(candidates) > _CANDIDATES_A_PASS:
            passes = spans(len(candidates), _CANDIDATES_A_PASS)
            return np.concatenate([self.at(candidates[some]) for some in passes])
        weighting, parts = self.weighting, self.validation.parts

        def totals(block: HeldOut) -> Lazy:
            sums = over_parts(
                _candidate_sums, block.rows, parts, weighting, candidates, block.operands
            )
            return call(total_losses, sums, block.rows, block.operands.aggregator, self.loss)

        return self.validation.mean(totals)

    def with_gradient(self, scales: np.ndarray) -> tuple[float, np.ndarray]:
        """The score, and its gradient with respect to the logarithms of the scales."""
        weighting, parts = self.weighting.scaled(*scales), self.validation.parts

        def totals(block: HeldOut) -> Lazy:
            sums = over_parts(_slope_sums, block.rows, parts, weighting, block.operands)
            return call(_loss_and_gradient, sums, block.rows, block.operands.aggregator, self.loss)

        score, *slopes = self.validation.mean(totals)
        gradient = np.zeros(len(scales))
        gradient[scales > 0] = slopes[: np.count_nonzero(scales)]
        return float(score), gradient

    def pilot_distances(self, direction: tuple[float, ...] = (1.0,)) -> np.ndarray:
        """The positive distances among some evenly spaced validation rows."""
        sample = self.validation.sample
        step = -(-len(sample) // _PILOT_ROWS)
        points = sample.map(_every, sample.positions(), step).gather("sampling")[:, POINT]
        distances = self.weighting.scaled(*direction).matrix(points, points)
        distances = distances[np.triu_indices(len(points), 1)]
        return distances[(distances > 0) & (distances < np.inf)]

    def _extents_along(self, ray: Weighting) -> dict[HeldOut, Lazy]:
        """Bins start at a row's nearest neighbour over all parts, so chunks cannot move them."""
        if ray.scales not in self._extents:
            parts, extents = self.validation.parts, {}
            for block in self.validation.blocks:
                extent = over_parts(_extent, block.rows, parts, ray, block.operands, merge=widest)
                extents[block] = share(extent, "nearest")
            keep(list(extents.values()), here=self.validation.here)
            self._extents[ray.scales] = extents
        return self._extents[ray.scales]


def _every(block: np.ndarray, positions: np.ndarray, step: int) -> np.ndarray:
    return block[positions % step == 0]
