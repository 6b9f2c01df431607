"""The loss of a batch's leave-one-out estimates, its gradient, and Adam's descent on it."""

from dataclasses import dataclass, replace

import numpy as np

from kfc_dask.arrays.blocks import Records
from kfc_dask.components.kernels import Kernel
from kfc_dask.components.losses import Loss
from kfc_dask.compute.neighbors import pair_distances, pair_forces, pair_products, pair_sums
from kfc_dask.metric.neighbors import Batch, project


@dataclass(frozen=True)
class LocalFit:
    """The estimate base + z . slopes + gain x sum(w x residual) / (sum(w) + prior).

    The weight is w = K(|matrix (z - z')|), and a residual is what the first two terms leave.
    """

    matrix: np.ndarray
    prior: float
    gain: float
    slopes: np.ndarray  # (columns, outputs)

    def base(self, rows: Records) -> np.ndarray:
        return rows.base + rows.points @ self.slopes.astype(rows.points.dtype)


@dataclass(frozen=True)
class Thresholds:
    """Some values, the share of all rows below each, and the stretch that each stands for."""

    at: np.ndarray
    overall: np.ndarray
    widths: np.ndarray


def _projected(batch: Batch, matrix: np.ndarray) -> np.ndarray:
    return project(batch.rows.points, matrix.astype(batch.rows.points.dtype))


@dataclass(frozen=True)
class Objective:
    """With ``classes``, the targets are class codes and the loss is the Brier score. With
    ``thresholds`` it is the CRPS of their distribution.

    Gradients are divided by ``unit``, a typical loss, so that they do not depend on y's unit.
    """

    kernel: Kernel
    loss: Loss
    classes: int = 0
    unit: float = 1.0
    thresholds: Thresholds | None = None

    def truth(self, rows: Records) -> np.ndarray:
        column = rows.target[:, None]
        if cuts := self.thresholds:
            return ((column < cuts.at) - cuts.overall) * np.sqrt(cuts.widths)
        return 1.0 * (column == np.arange(self.classes)) if self.classes else column

    def losses(self, truth: np.ndarray, guess: np.ndarray) -> np.ndarray:
        """One for each row."""
        return self.loss.each(truth, guess).sum(axis=-1)

    def distances(self, matrix: np.ndarray, batch: Batch) -> np.ndarray:
        return pair_distances(_projected(batch, matrix), batch.own, batch.others)

    def _shares(
        self, at: LocalFit, u: np.ndarray, counts: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each neighbour's share of the weight, and the prior's."""
        # Relative to the largest weight, so that none underflows.
        logs = np.where(counts > 0, self.kernel.log2(u), -np.inf)
        top = np.maximum(logs.max(axis=1, keepdims=True), -900.0 if at.prior else -1e300)
        weights = np.exp2(np.maximum(logs - top, -100.0)) * counts * (logs > -np.inf)
        prior = at.prior and at.prior * np.exp2(-top)
        divisor = np.maximum(weights.sum(axis=1, keepdims=True) + prior, 1e-300)
        return weights / divisor, prior / divisor

    def guesses(self, at: LocalFit, batch: Batch) -> np.ndarray:
        base = at.base(batch.rows)
        shares, _ = self._shares(at, self.distances(at.matrix, batch), batch.counts)
        local = pair_sums(shares, batch.others, self.truth(batch.rows) - base)
        return base[batch.own] + at.gain * local

    def with_gradient(self, at: LocalFit, batch: Batch) -> tuple[float, LocalFit]:
        """The mean loss, and its derivatives; that for the prior is by its logarithm."""
        rows, own, others = batch.rows, batch.own, batch.others
        points = _projected(batch, at.matrix)
        truth = self.truth(rows)
        base = at.base(rows)
        u = pair_distances(points, own, others)
        residuals = truth - base
        shares, prior_share = self._shares(at, u, batch.counts)
        local = pair_sums(shares, others, residuals)
        guess = base[own] + at.gain * local
        counts = np.ones(len(own)) if rows.weight is None else rows.weight[own]
        pull = self.loss.slopes(truth[own], guess) * counts[:, None] / (len(own) * self.unit)

        # The derivative by the logarithm of each weight, and from that by each squared distance.
        by_mean = (pull * local).sum(axis=1, keepdims=True)
        by_weight = at.gain * shares * (pair_products(pull, others, residuals) - by_mean)
        with np.errstate(divide="ignore", invalid="ignore"):
            strengths = by_weight * self.kernel.profile.elasticity(u) / (u * u)
        strengths[(u < 1e-9) | (shares < 1e-12)] = 0.0
        forces = pair_forces(points, own, others, strengths)
        by_matrix = (
            np.einsum("um,um->m", forces, rows.points)
            if at.matrix.ndim == 1
            else forces.T @ rows.points
        )
        by_slopes = (rows.points[own] - at.gain * pair_sums(shares, others, rows.points)).T @ pull
        by_prior = -at.gain * float((by_mean * prior_share).sum())
        gradient = LocalFit(by_matrix.astype(np.float64), by_prior, float(by_mean.sum()), by_slopes)
        return float((self.losses(truth[own], guess) * counts).mean()) / self.unit, gradient


_MEMORY, _SQUARED_MEMORY = 0.9, 0.99
# The step ends at this share of its first length.
_LAST_STEP = 0.1


@dataclass(frozen=True)
class Parameters:
    """The matrix is ``mix`` times exp(``log_scales``); without a mix it is diagonal.

    The same fields also hold a gradient, or the step length of each parameter.
    """

    log_scales: np.ndarray
    log_prior: np.ndarray
    gain: np.ndarray
    slopes: np.ndarray
    mix: np.ndarray

    def local_fit(self) -> LocalFit:
        scales = np.exp(self.log_scales)
        matrix = self.mix * scales if self.mix.size else scales
        return LocalFit(matrix, float(np.exp(self.log_prior)), float(self.gain), self.slopes)

    def chained(self, by: LocalFit) -> "Parameters":
        """The gradient by these parameters, from that by the smoothing's."""
        scales, mixed = np.exp(self.log_scales), self.mix.size > 0
        by_scales = (by.matrix * self.mix).sum(axis=0) if mixed else by.matrix
        by_mix = by.matrix * scales if mixed else self.mix
        return Parameters(
            by_scales * scales, np.array(by.prior), np.array(by.gain), by.slopes, by_mix
        )

    def of_columns(self, kept: np.ndarray) -> "Parameters":
        return replace(self, log_scales=self.log_scales[kept], slopes=self.slopes[kept])


class Adam:
    """A descent of ``steps`` steps, whose length falls from ``rates``."""

    def __init__(self, start: Parameters, rates: Parameters, steps: int) -> None:
        self.at, self.rates, self.steps, self.taken = start, rates, steps, 0
        self.moments = {
            name: np.zeros((2, *np.shape(value))) for name, value in vars(start).items()
        }

    def step(self, by_local_fit: LocalFit) -> None:
        self.taken += 1
        length, moved = 1 - (1 - _LAST_STEP) * self.taken / self.steps, {}
        for name, gradient in vars(self.at.chained(by_local_fit)).items():
            moments = self.moments[name]
            moments[0] += (1 - _MEMORY) * (gradient - moments[0])
            moments[1] += (1 - _SQUARED_MEMORY) * (gradient**2 - moments[1])
            mean = moments[0] / (1 - _MEMORY**self.taken)
            size = np.sqrt(moments[1] / (1 - _SQUARED_MEMORY**self.taken))
            # The floor keeps a gradient that is only rounding from becoming a whole step.
            direction = mean / (size + 1e-7)
            moved[name] = getattr(self.at, name) - length * getattr(self.rates, name) * direction
        self.at = Parameters(**moved)
