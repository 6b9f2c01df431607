"""Adam on a smoothing's parameters: the columns' scales, and then a matrix that mixes them."""

from dataclasses import dataclass, replace

import numpy as np

from kfc_dask.metric.objective import Smoothing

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

    def smoothing(self) -> Smoothing:
        scales = np.exp(self.log_scales)
        matrix = self.mix * scales if self.mix.size else scales
        return Smoothing(matrix, float(np.exp(self.log_prior)), float(self.gain), self.slopes)

    def chained(self, by: Smoothing) -> "Parameters":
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

    def step(self, by_smoothing: Smoothing) -> None:
        self.taken += 1
        length, moved = 1 - (1 - _LAST_STEP) * self.taken / self.steps, {}
        for name, gradient in vars(self.at.chained(by_smoothing)).items():
            moments = self.moments[name]
            moments[0] += (1 - _MEMORY) * (gradient - moments[0])
            moments[1] += (1 - _SQUARED_MEMORY) * (gradient**2 - moments[1])
            mean = moments[0] / (1 - _MEMORY**self.taken)
            size = np.sqrt(moments[1] / (1 - _SQUARED_MEMORY**self.taken))
            # The floor keeps a gradient that is only rounding from becoming a whole step.
            direction = mean / (size + 1e-7)
            moved[name] = getattr(self.at, name) - length * getattr(self.rates, name) * direction
        self.at = Parameters(**moved)
