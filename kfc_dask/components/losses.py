"""Losses that tuning minimises."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from kfc_dask.components.registry import build, positive
from kfc_dask.state import stored

_EPSILON = float(np.finfo(np.float64).eps)
Formula = Callable[[np.ndarray, np.ndarray, float], np.ndarray]


def _huber(y: np.ndarray, predicted: np.ndarray, delta: float) -> np.ndarray:
    size = np.abs(y - predicted)
    inner = np.minimum(size, delta)
    return inner * (size - inner / 2)


def _true_share(y: np.ndarray, shares: np.ndarray) -> np.ndarray:
    return np.take_along_axis(shares, y.astype(np.intp)[..., None], axis=-1)[..., 0]


def _brier(y: np.ndarray, shares: np.ndarray, _: float) -> np.ndarray:
    errors = shares - (y[..., None] == np.arange(shares.shape[-1]))
    return np.einsum("...k,...k->...", errors, errors)


# Classification losses get class codes for y, and class shares on the last axis.
_FORMULAS: dict[str, Formula] = {
    "mse": lambda y, predicted, _: (y - predicted) ** 2,
    "mae": lambda y, predicted, _: np.abs(y - predicted),
    "huber": _huber,
    "quantile": lambda y, predicted, tau: (y - predicted) * (tau - (y < predicted)),
    "mape": lambda y, predicted, _: np.abs(y - predicted) / np.maximum(np.abs(y), _EPSILON),
    "brier": _brier,
    "log_loss": lambda y, shares, _: -np.log(np.maximum(_true_share(y, shares), _EPSILON)),
    "zero_one": lambda y, shares, _: (shares.argmax(axis=-1) != y).astype(np.float64),
    # The margin is the true class's share less the other's.
    "hinge": lambda y, shares, _: 2 - 2 * _true_share(y, shares),
}
_SLOPES: dict[str, Formula] = {
    "mse": lambda y, predicted, _: 2 * (predicted - y),
    "mae": lambda y, predicted, _: np.sign(predicted - y),
    "huber": lambda y, predicted, delta: np.clip(predicted - y, -delta, delta),
    "quantile": lambda y, predicted, tau: (y < predicted) - tau,
    "mape": lambda y, predicted, _: np.sign(predicted - y) / np.maximum(np.abs(y), _EPSILON),
}


@stored("name", "parameter", "function")
@dataclass(frozen=True)
class Loss:
    """A built-in loss, or the user's ``function(y_true, y_pred)``: row losses or their mean."""

    name: str
    parameter: float = 0.0
    function: Callable[..., Any] | None = None

    @property
    def has_gradient(self) -> bool:
        return self.name in _SLOPES

    def totals(self, y: np.ndarray, predictions: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Each candidate's summed loss. ``predictions`` is (rows, candidates[, classes])."""
        if self.function is None:
            return counts @ _FORMULAS[self.name](y[:, None], predictions, self.parameter)
        truth = y.astype(np.intp) if predictions.ndim == 3 else y
        losses = [self.function(truth, predicted) for predicted in predictions.swapaxes(0, 1)]
        if (counts == counts[0]).all():
            return np.array(list(map(np.mean, losses))) * counts.sum()
        if np.shape(losses[0]) != y.shape:
            raise ValueError("With weights, your loss must return one value for each row.")
        return np.array(losses) @ counts

    def each(self, y: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """Each row's loss, for a built-in one."""
        return _FORMULAS[self.name](y, predicted, self.parameter)

    def slopes(self, y: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """Each row's derivative with respect to its prediction."""
        return _SLOPES[self.name](y, predicted, self.parameter)


def _huber_loss(delta: float = 1) -> Loss:
    return Loss("huber", positive("delta", delta))


def _quantile(tau: float = 0.5) -> Loss:
    if positive("tau", tau) >= 1:
        raise ValueError(f"tau must lie between 0 and 1, got {tau!r}.")
    return Loss("quantile", float(tau))


REGRESSION_LOSSES: dict[str, Callable[..., Loss]] = {
    "mse": lambda: Loss("mse"),
    "l2": lambda: Loss("mse"),
    "squared_error": lambda: Loss("mse"),
    "mae": lambda: Loss("mae"),
    "l1": lambda: Loss("mae"),
    "huber": _huber_loss,
    "quantile": _quantile,
    "mape": lambda: Loss("mape"),
}
CLASSIFICATION_LOSSES: dict[str, Callable[..., Loss]] = {
    "brier": lambda: Loss("brier"),
    "mse": lambda: Loss("brier"),
    "log_loss": lambda: Loss("log_loss"),
    "cross_entropy": lambda: Loss("log_loss"),
    "zero_one": lambda: Loss("zero_one"),
    "hinge": lambda: Loss("hinge"),
}


def resolve_loss(
    spec: Any, params: Mapping[str, Any] | None, known: Mapping[str, Callable[..., Loss]]
) -> Loss:
    if isinstance(spec, Loss) and not params:
        return spec
    if callable(spec):
        return Loss("own", function=partial(spec, **params) if params else spec)
    return build("loss", known, spec, params)
