"""Aggregators: which values the calibration rows add to the kernel sums, and what the sums mean."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, Self

import numpy as np

from kfc_dask.components.registry import build, positive
from kfc_dask.components.stack import gram, ridge
from kfc_dask.compute.sums import Sums
from kfc_dask.state import stored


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

    def anchored(self, point: np.ndarray, target: float, split: int) -> Self:
        """Adapt to a typical calibration row, whose predictions start at column ``split``."""
        return self

    def for_classes(self, count: int) -> Self:
        """Adapt to the number of classes. An aggregator for labels has a field ``classes``."""
        return replace(self, classes=count)  # type: ignore[call-arg]

    @abstractmethod
    def statistics(
        self, points: np.ndarray, targets: np.ndarray, weights: np.ndarray | None = None
    ) -> np.ndarray:
        """Totals that add up over rows. ``weights`` is passed by name, if there are any."""

    @abstractmethod
    def learn(self, statistics: np.ndarray) -> Self:
        """A copy that has learned from the summed ``statistics`` of the calibration rows."""

    @abstractmethod
    def values(self, points: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """What each calibration row adds to the sums, of shape (rows, ``width``)."""

    @abstractmethod
    def finalize(self, sums: Sums, queries: np.ndarray) -> np.ndarray:
        """The answers, from each query's kernel sums of the values."""

    def unbounded(self, sums: Sums, queries: np.ndarray) -> np.ndarray:
        """The answers before they are held within any bounds."""
        return self.finalize(sums, queries)

    def stack(self, points: np.ndarray) -> np.ndarray:
        """The prediction whose residuals are summed, if there is one."""
        return np.zeros(len(points))

    def mass(self, sums: Sums) -> np.ndarray:
        """The sum of the weights, on the scale of ``sums.totals``."""
        return sums.totals[..., 0]

    def divisor(self, sums: Sums) -> np.ndarray:
        """What the sums of the values are divided by: the weights' sum, and any prior."""
        return self.mass(sums)

    def reached(self, sums: Sums) -> np.ndarray:
        """Where the sum of the weights exceeds ``min_weight``; elsewhere the fallback answers."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.log2(self.mass(sums)) - sums.shift > np.log2(self.min_weight)

    def ratios(self, sums: Sums, column: int) -> np.ndarray:
        """The weighted mean of one value; zero where the fallback answers."""
        out = np.zeros(sums.shift.shape)
        return np.divide(
            sums.totals[..., column], self.divisor(sums), out, where=self.reached(sums)
        )

    def derivative(self, sums: Sums, slopes: np.ndarray) -> np.ndarray:
        """How a regressor's answers change when ``sums.totals`` changes by ``slopes``."""
        change = slopes[:, 1] - self.ratios(sums, 1) * slopes[:, 0]
        return self.ratios(Sums(np.column_stack([sums.totals[:, 0], change]), sums.shift), 1)


def _count_and_totals(values: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    if weights is None:
        return np.append(len(values), values.sum(axis=0))
    return np.append(weights.sum(), weights @ values)


@stored("min_weight", "learned")
@dataclass(frozen=True, eq=False)
class WeightedMean(Aggregator):
    """The weighted mean of the targets, or their plain mean where no weight arrives."""

    def statistics(
        self, points: np.ndarray, targets: np.ndarray, weights: np.ndarray | None = None
    ) -> np.ndarray:
        return _count_and_totals(targets[:, None], weights)

    def learn(self, statistics: np.ndarray) -> Self:
        return replace(self, learned=statistics[1:] / statistics[0])

    def values(self, points: np.ndarray, targets: np.ndarray) -> np.ndarray:
        values = np.ones((len(targets), 2))
        # Centred, so that a large offset in y costs no digits.
        values[:, 1] = targets - self.learned[0]
        return values

    def finalize(self, sums: Sums, queries: np.ndarray) -> np.ndarray:
        return self.learned[0] + self.ratios(sums, 1)


def _with_prior(mass: np.ndarray, prior: float, shift: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return mass + (prior and prior * np.exp2(shift))


@stored("min_weight", "learned", "prior", "origin")
@dataclass(frozen=True, eq=False)
class ResidualMean(Aggregator):
    """A ridge stack of the predictions, plus the weighted mean of its residuals.

    That mean counts ``prior`` rows of residual zero beside the real ones, so that the stack answers
    where the weight is thin. ``learned`` has the mean target, the predictions' means, and their
    coefficients.
    """

    prior: float = 10.0
    origin: np.ndarray = field(default_factory=lambda: np.empty(0))

    def anchored(self, point: np.ndarray, target: float, split: int) -> Self:
        # Products are taken from a point among the data, so that an offset costs no digits.
        return replace(self, origin=np.append(point[split:], target))

    def _predictions(self, points: np.ndarray) -> np.ndarray:
        return points[:, 1 - len(self.origin) :]

    def statistics(
        self, points: np.ndarray, targets: np.ndarray, weights: np.ndarray | None = None
    ) -> np.ndarray:
        return gram(np.column_stack([self._predictions(points), targets]) - self.origin, weights)

    def learn(self, statistics: np.ndarray) -> Self:
        means, coefficients = ridge(statistics)
        return replace(self, learned=np.append(np.roll(means + self.origin, 1), coefficients))

    def stack(self, points: np.ndarray) -> np.ndarray:
        """The stack's predictions."""
        means, coefficients = np.split(self.learned[1:], 2)
        return self.learned[0] + (self._predictions(points) - means) @ coefficients

    def values(self, points: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return np.column_stack([np.ones(len(targets)), targets - self.stack(points)])

    def divisor(self, sums: Sums) -> np.ndarray:
        return _with_prior(self.mass(sums), self.prior, sums.shift)

    def finalize(self, sums: Sums, queries: np.ndarray) -> np.ndarray:
        return (self.ratios(sums, 1).T + self.stack(queries)).T


def _residual_mean(prior: float = ResidualMean.prior) -> Aggregator:
    return ResidualMean(prior=positive("prior", prior, or_zero=True))


@stored("min_weight", "learned", "classes")
@dataclass(frozen=True, eq=False)
class WeightedVote(Aggregator):
    """Each class's share of the weight, or the class frequencies where no weight arrives."""

    classes: int = 2

    @property
    def width(self) -> int:
        return self.classes

    def statistics(
        self, points: np.ndarray, targets: np.ndarray, weights: np.ndarray | None = None
    ) -> np.ndarray:
        return np.bincount(targets.astype(np.intp), weights, self.classes).astype(np.float64)

    def learn(self, statistics: np.ndarray) -> Self:
        return replace(self, learned=statistics / statistics.sum())

    def values(self, points: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return (targets[:, None] == np.arange(self.classes)).astype(np.float64)

    def mass(self, sums: Sums) -> np.ndarray:
        return sums.totals @ np.ones(self.classes)

    def finalize(self, sums: Sums, queries: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore", invalid="ignore"):
            shares = np.maximum(sums.totals, 0.0) / self.mass(sums)[..., None]
        shares[~self.reached(sums)] = self.learned
        # Shares that differ by rounding alone are a tie, whatever the order of summation was.
        largest = reduce(np.maximum, np.moveaxis(shares, -1, 0))[..., None]
        np.copyto(shares, largest, where=shares >= largest - 1e-12)
        return shares


@stored("min_weight", "learned", "prior", "gain", "classes")
@dataclass(frozen=True, eq=False)
class LocalCorrection(Aggregator):
    """A stack's answer, which comes with each row, plus ``gain`` times its residuals' mean.

    That mean counts ``prior`` rows of residual zero. With ``classes``, a residual is the class's
    indicator less its probability.
    """

    prior: float = 1.0
    gain: float = 1.0
    classes: int = 0

    @property
    def width(self) -> int:
        return 1 + max(self.classes, 1)

    def _truth(self, targets: np.ndarray) -> np.ndarray:
        column = targets[:, None]
        return 1.0 * (column == np.arange(self.classes)) if self.classes else column

    def statistics(
        self, base: np.ndarray, targets: np.ndarray, weights: np.ndarray | None = None
    ) -> np.ndarray:
        return _count_and_totals(self._truth(targets), weights)

    def learn(self, statistics: np.ndarray) -> Self:
        return replace(self, learned=statistics[1:] / statistics[0])

    def values(self, base: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return np.column_stack([np.ones(len(targets)), self._truth(targets) - base])

    def divisor(self, sums: Sums) -> np.ndarray:
        return _with_prior(self.mass(sums), self.prior, sums.shift)

    def ratios(self, sums: Sums, column: int) -> np.ndarray:
        return self.gain * super().ratios(sums, column)

    def stack(self, base: np.ndarray) -> np.ndarray:
        return base[:, 0]

    def unbounded(self, sums: Sums, base: np.ndarray) -> np.ndarray:
        local = np.stack([self.ratios(sums, column) for column in range(1, self.width)], axis=-1)
        answers = base.reshape(len(base), *[1] * (local.ndim - 2), -1) + local
        return answers if self.classes else answers[..., 0]

    def finalize(self, sums: Sums, base: np.ndarray) -> np.ndarray:
        answers = self.unbounded(sums, base)
        if not self.classes:
            return answers
        return as_probabilities(base.reshape(len(base), *[1] * (answers.ndim - 2), -1), answers)


def as_probabilities(base: np.ndarray, corrected: np.ndarray) -> np.ndarray:
    """A correction takes at most three quarters of a probability, so none becomes zero."""
    shares = np.maximum(corrected, base / 4)
    return shares / shares.sum(axis=-1, keepdims=True)


REGRESSION_AGGREGATORS: dict[str, Callable[..., Aggregator]] = {
    "weighted_mean": lambda: WeightedMean(),
    "wm": lambda: WeightedMean(),
    "residual_mean": _residual_mean,
}


CLASSIFICATION_AGGREGATORS: dict[str, Callable[..., Aggregator]] = {
    "weighted_vote": lambda: WeightedVote(),
    "wv": lambda: WeightedVote(),
}


def resolve_aggregator(spec: Any, params: Mapping[str, Any] | None, classifier: bool) -> Aggregator:
    if not isinstance(spec, Aggregator) or params:
        known = CLASSIFICATION_AGGREGATORS if classifier else REGRESSION_AGGREGATORS
        return build("aggregator", known, spec, params)
    if classifier != bool(getattr(spec, "classes", 0)):
        wanted = "class shares, as WeightedVote does" if classifier else "numbers"
        raise ValueError(f"The aggregator must give {wanted}, and {type(spec).__name__} does not.")
    return spec
