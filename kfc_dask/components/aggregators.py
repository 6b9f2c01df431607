"""Aggregators: which values the calibration rows add to the kernel sums, and what the sums mean."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from kfc_dask.components.registry import build
from kfc_dask.compute.sums import Sums


@dataclass(frozen=True, eq=False)
class Aggregator(ABC):
    """An aggregation in three steps: ``values``, their kernel sums, ``finalize``.

    What it must know of the calibration rows as a whole comes from ``statistics``, which add up
    over blocks and folds, so that tuning can leave a fold out of them.
    """

    min_weight: float = 1e-300
    learned: np.ndarray = field(default_factory=lambda: np.empty(0))

    @property
    def width(self) -> int:
        """The number of values a row."""
        return 2

    @abstractmethod
    def statistics(self, points: np.ndarray, targets: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def learn(self, statistics: np.ndarray) -> Self: ...

    @abstractmethod
    def values(self, points: np.ndarray, targets: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def finalize(self, sums: Sums, queries: np.ndarray) -> np.ndarray: ...

    def mass(self, sums: Sums) -> np.ndarray:
        """The sum of the weights, on the scale of ``sums.totals``."""
        return sums.totals[..., 0]

    def reached(self, sums: Sums) -> np.ndarray:
        """Where the sum of the weights exceeds ``min_weight``; elsewhere the fallback answers."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.log2(self.mass(sums)) - sums.shift > np.log2(self.min_weight)

    def ratios(self, sums: Sums, column: int) -> np.ndarray:
        """The weighted mean of one value; zero where the fallback answers."""
        out = np.zeros(sums.shift.shape)
        return np.divide(sums.totals[..., column], self.mass(sums), out, where=self.reached(sums))


@dataclass(frozen=True, eq=False)
class WeightedMean(Aggregator):
    """The weighted mean of the targets, or their plain mean where no weight arrives."""

    def statistics(self, points: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return np.array([len(targets), targets.sum()])

    def learn(self, statistics: np.ndarray) -> Self:
        return replace(self, learned=statistics[1:] / statistics[0])

    def values(self, points: np.ndarray, targets: np.ndarray) -> np.ndarray:
        values = np.ones((len(targets), 2))
        # Centred, so that a large offset in y costs no digits.
        values[:, 1] = targets - self.learned[0]
        return values

    def finalize(self, sums: Sums, queries: np.ndarray) -> np.ndarray:
        return self.learned[0] + self.ratios(sums, 1)


REGRESSION_AGGREGATORS: dict[str, Callable[..., Aggregator]] = {
    "weighted_mean": lambda: WeightedMean(),
    "wm": lambda: WeightedMean(),
}


def resolve_aggregator(
    spec: Any, params: Mapping[str, Any] | None, known: Mapping[str, Callable[..., Aggregator]]
) -> Aggregator:
    if isinstance(spec, Aggregator) and not params:
        return spec
    return build("aggregator", known, spec, params)
