"""What the Auto estimators minimise: a loss, its link, and its derivatives.

Members, stack and corrections add up on the scale of the link, as ``scores`` of shape
(rows, outputs). There is one output, or one for each of three or more classes. ``means`` are on the
scale of the target: one column of numbers, or a probability for each class.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from scipy.special import expit, log_softmax, xlogy

from kfc_dask.state import stored

# A member that rules a class or a count out is taken as merely very sure.
_LEAST_SHARE = 1e-6


class Objective:
    """The base has the identity link. A subclass gives at least its loss and its derivatives."""

    name: ClassVar[str]
    outputs = 1

    def checked(self, y: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        """The targets of the rows with these numbers, or an error if one is impossible."""
        return y

    def adapted(self, y: np.ndarray, means: np.ndarray) -> Self:
        """The objective with any constants that depend on the size of y, or of a model's errors."""
        return self

    def means(self, scores: np.ndarray) -> np.ndarray:
        return scores

    def scores(self, means: np.ndarray) -> np.ndarray:
        return means

    def observed(self, y: np.ndarray) -> np.ndarray:
        """The targets in the shape of ``means``."""
        return y[:, None]

    def losses(self, y: np.ndarray, means: np.ndarray) -> np.ndarray:
        """Each row's loss."""
        raise NotImplementedError

    def derivatives(self, y: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The negative gradient and the Hessian's diagonal, both in the shape of ``scores``."""
        raise NotImplementedError

    def step(self, gradient: np.ndarray, hessian: np.ndarray) -> np.ndarray:
        """The change of score that suits rows whose derivatives have these sums."""
        return gradient / hessian

    def lightgbm_settings(self) -> dict[str, Any]:
        raise NotImplementedError

    @property
    def has_identity_link(self) -> bool:
        return type(self).means is Objective.means


@stored()
@dataclass(frozen=True)
class SquaredError(Objective):
    """The mean, with errors that count alike everywhere."""

    name = "squared_error"

    def losses(self, y: np.ndarray, means: np.ndarray) -> np.ndarray:
        return (y - means[:, 0]) ** 2

    def derivatives(self, y: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return y[:, None] - scores, np.ones(scores.shape)

    def lightgbm_settings(self) -> dict[str, Any]:
        return {"objective": "l2"}


@stored("smoothing")
@dataclass(frozen=True)
class AbsoluteError(Objective):
    """The median. Its derivatives are Huber's: errors under ``smoothing`` count as squared."""

    name = "absolute_error"
    smoothing: float = 1.0

    def adapted(self, y: np.ndarray, means: np.ndarray) -> Self:
        errors = np.abs(y - means[:, 0])
        return replace(self, smoothing=float(max(np.median(errors), errors.mean() / 10) / 3) or 1.0)

    def losses(self, y: np.ndarray, means: np.ndarray) -> np.ndarray:
        return np.abs(y - means[:, 0])

    def derivatives(self, y: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # As in iteratively reweighted least squares, so that a step is a robust mean of errors.
        errors = y[:, None] - scores
        curvature = 1 / np.maximum(np.abs(errors), self.smoothing)
        return errors * curvature, curvature

    def lightgbm_settings(self) -> dict[str, Any]:
        return {"objective": "l1"}


@stored("unit")
@dataclass(frozen=True)
class Tweedie(Objective):
    """A mean with a log link, for a target whose variance grows with the mean to ``power``.

    ``unit`` is a typical mean, which scores are relative to.
    """

    name = "tweedie"
    power: ClassVar[float] = 1.5
    unit: float = 1.0

    def checked(self, y: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        if (impossible := y < 0 if self.power < 2 else y <= 0).any():
            row = impossible.argmax()
            wanted = "of zero or more" if self.power < 2 else "above zero"
            raise ValueError(
                f"The objective {self.name!r} needs targets {wanted}, and row {numbers[row]} has "
                f"{y[row]:g}."
            )
        return y

    def adapted(self, y: np.ndarray, means: np.ndarray) -> Self:
        return self if self.unit != 1 else replace(self, unit=float(y.mean()) or 1.0)

    def means(self, scores: np.ndarray) -> np.ndarray:
        return self.unit * np.exp(np.minimum(scores, 50.0))

    def scores(self, means: np.ndarray) -> np.ndarray:
        return np.log(np.maximum(means / self.unit, _LEAST_SHARE))

    def losses(self, y: np.ndarray, means: np.ndarray) -> np.ndarray:
        """The deviance."""
        mean, power = np.maximum(means[:, 0], _LEAST_SHARE * self.unit), self.power
        if power == 1:
            return 2 * (xlogy(y, y / mean) - y + mean)
        if power == 2:
            return 2 * (np.log(mean / y) + y / mean - 1)
        return 2 * (
            y ** (2 - power) / ((1 - power) * (2 - power))
            - y * mean ** (1 - power) / (1 - power)
            + mean ** (2 - power) / (2 - power)
        )

    def derivatives(self, y: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        means = self.means(np.maximum(scores, -50.0))
        information = (means / self.unit) ** (2 - self.power)
        return (y[:, None] / means - 1) * information, information

    def step(self, gradient: np.ndarray, hessian: np.ndarray) -> np.ndarray:
        # The logarithm of observed over expected, which is exact where Newton's step overshoots.
        return np.log(np.maximum(1 + gradient / hessian, _LEAST_SHARE))

    def lightgbm_settings(self) -> dict[str, Any]:
        return {"objective": self.name, "tweedie_variance_power": 1.5}


@stored("unit")
class Poisson(Tweedie):
    """Counts and rates."""

    name = "poisson"
    power = 1.0


@stored("unit")
class Gamma(Tweedie):
    """Amounts above zero, whose errors are relative to their size."""

    name = "gamma"
    power = 2.0


@stored("unit")
class LogLinkSquaredError(Poisson):
    """The squared error of a mean whose effects multiply.

    Its steps are Poisson's, which also lead to the mean and which large targets upset less.
    """

    name = "squared_error"

    def losses(self, y: np.ndarray, means: np.ndarray) -> np.ndarray:
        return (y - means[:, 0]) ** 2

    def checked(self, y: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        return y  # the user did not ask for this link, so a refund in an update is no mistake

    def lightgbm_settings(self) -> dict[str, Any]:
        # LightGBM's usual guard halves every step, and the boosting then takes twice the rounds.
        return {"objective": "poisson", "metric": "l2", "poisson_max_delta_step": 0.2}


@stored("classes")
@dataclass(frozen=True)
class LogLoss(Objective):
    """Class probabilities. A target is its class's place, and two classes share one log-odds."""

    name = "log_loss"
    classes: int = 2

    @property
    def outputs(self) -> int:  # type: ignore[override]
        return self.classes if self.classes > 2 else 1

    def means(self, scores: np.ndarray) -> np.ndarray:
        return expit(scores * [-1, 1]) if self.outputs == 1 else np.exp(log_softmax(scores, axis=1))

    def scores(self, means: np.ndarray) -> np.ndarray:
        logs = np.log(np.maximum(means, _LEAST_SHARE))
        return np.diff(logs) if self.outputs == 1 else logs - logs.mean(axis=1, keepdims=True)

    def observed(self, y: np.ndarray) -> np.ndarray:
        return 1.0 * (y[:, None] == np.arange(self.classes))

    def losses(self, y: np.ndarray, means: np.ndarray) -> np.ndarray:
        return -np.log(np.maximum(means[np.arange(len(y)), y.astype(np.intp)], 1e-15))

    def derivatives(self, y: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        means = self.means(scores)[:, -self.outputs :]
        return self.observed(y)[:, -self.outputs :] - means, np.maximum(means * (1 - means), 1e-9)

    def step(self, gradient: np.ndarray, hessian: np.ndarray) -> np.ndarray:
        # Newton's step is far too long where a class that was thought rare turns out common.
        return 2 * np.arcsinh(gradient / hessian / 2)

    def lightgbm_settings(self) -> dict[str, Any]:
        name = "binary" if self.outputs == 1 else "multiclass"
        return {"objective": name, "num_class": self.outputs, "lambda_l2": 1.0}


OBJECTIVES: dict[str, Callable[[], Objective]] = {
    "squared_error": SquaredError,
    "absolute_error": AbsoluteError,
    "poisson": Poisson,
    "gamma": Gamma,
    "tweedie": Tweedie,
}
