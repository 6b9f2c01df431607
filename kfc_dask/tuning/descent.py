"""Descent on the logarithms of the scales, and the optimizers that choose its direction."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from kfc_dask.components.registry import build, look_up, positive
from kfc_dask.tuning.search import Search


@dataclass(frozen=True)
class Optimizer:
    """``memory`` is the decay of past gradients; ``scaling``, for Adam, that of their squares."""

    learning_rate: float
    tol: float
    memory: float = 0.0
    scaling: float | None = None

    def direction(self, gradients: list[np.ndarray]) -> np.ndarray:
        """Where to go after these gradients, oldest first."""
        past = np.array(gradients)
        ages = np.arange(len(past))[::-1]
        mean = np.average(past, axis=0, weights=self.memory**ages)
        if self.scaling is None:
            return -mean
        size = np.sqrt(np.average(past**2, axis=0, weights=self.scaling**ages))
        return -np.divide(mean, size, out=np.zeros_like(mean), where=size > 0)


def _decay(name: str, value: Any) -> float:
    if positive(name, value, or_zero=True) >= 1:
        raise ValueError(f"{name} must be below 1, got {value!r}.")
    return float(value)


def resolve_optimizer(
    name: Any, params: Mapping[str, Any] | None, method: Any, rate: float
) -> Optimizer | None:
    """The rule of a descent, or None for a grid search."""
    implied = look_up("opt_method", {"grid": "grid", "grad": "gd"}, method)
    positive("learning_rate", rate)

    def gd(learning_rate: float = rate, tol: float = 0.01) -> Optimizer:
        return Optimizer(positive("learning_rate", learning_rate), positive("tol", tol))

    def momentum(
        learning_rate: float = rate, tol: float = 0.01, momentum: float = 0.9
    ) -> Optimizer:
        plain = gd(learning_rate, tol)
        return Optimizer(plain.learning_rate, plain.tol, _decay("momentum", momentum))

    def adam(
        learning_rate: float = rate, tol: float = 0.01, beta1: float = 0.9, beta2: float = 0.999
    ) -> Optimizer:
        plain, decays = gd(learning_rate, tol), (_decay("beta1", beta1), _decay("beta2", beta2))
        return Optimizer(plain.learning_rate, plain.tol, *decays)

    known: dict[str, Callable[..., Optimizer | None]] = {
        "grid": lambda: None,
        "gd": gd,
        "momentum": momentum,
        "adam": adam,
    }
    return build("optimizer", known | {"auto": known[implied]}, name, params)


_LONGEST_STEP = 2.0
_NO_GAIN = 1e-7


def descend(
    evaluate: Callable[[np.ndarray], tuple[float, np.ndarray]],
    start: np.ndarray,
    optimizer: Optimizer,
    max_steps: int,
) -> Search:
    """Minimise the score that ``evaluate(scales)`` gives with its gradient. Zero scales stay zero.

    A cross-validated score is so flat that its gradient says nothing of how far to go. The
    optimizer gives the direction; the step grows while it pays and shrinks when it does not.
    """
    scales, step = start, optimizer.learning_rate
    score, gradient = evaluate(scales)
    gradients, tried, scores = [gradient], [scales], [score]
    while len(tried) < max_steps:
        direction = optimizer.direction(gradients)
        length = np.linalg.norm(direction)
        if not 0 < length < np.inf:
            break
        tried.append(scales * np.exp(step * direction / length))
        new_score, gradient = evaluate(tried[-1])
        scores.append(new_score)
        if new_score < score - _NO_GAIN * abs(score):
            scales, score, step = tried[-1], new_score, min(2 * step, _LONGEST_STEP)
            gradients.append(gradient)
        else:
            gradients, step = gradients[-1:], step / 3  # momentum may be what overshot
            if step < optimizer.tol:
                break
    return Search("grad", np.array(tried), np.array(scores), len(tried))
