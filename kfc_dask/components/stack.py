"""Stacks of the predictions: ridge, from sums that add up over blocks, and logistic."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from kfc_dask.state import stored

# Penalties, as shares of the largest eigenvalue, among which generalised cross-validation picks.
_PENALTIES = np.geomspace(1e-11, 1.0, 45)


def gram(columns: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """The products of [1, columns]; the last column is the target."""
    table = np.column_stack([np.ones(len(columns)), columns])
    return table.T @ (table if weights is None else table * weights[:, None])


def ridge(products: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The columns' means, and the coefficients of all but the last."""
    if not np.isfinite(products).all():
        raise ValueError("The targets or predictions are too large: their squares overflow.")
    count = products[0, 0]
    means = products[0, 1:] / products[0, 0]
    centred = products[1:, 1:] - count * np.outer(means, means)
    spreads, axes = np.linalg.eigh(centred[:-1, :-1])
    if spreads[-1] <= 1e-13 * products.diagonal()[1:-1].max():  # constant predictions
        return means, np.zeros(len(spreads))
    spreads = np.maximum(spreads, 0)
    along = axes.T @ centred[:-1, -1]
    inverse = 1 / (spreads + _PENALTIES[:, None] * spreads[-1])
    errors = centred[-1, -1] - (along**2 * inverse * (2 - spreads * inverse)).sum(axis=1)
    spare = np.maximum(count - 1 - (spreads * inverse).sum(axis=1), 1e-9)
    scores = np.maximum(errors, 1e-12 * abs(centred[-1, -1])) / spare**2
    # The largest of the penalties that only rounding tells apart.
    chosen = np.flatnonzero(scores <= scores.min() * (1 + 1e-6))[-1]
    return means, axes @ (along * inverse[chosen])


@stored("centre", "coefficients", "intercept")
@dataclass(frozen=True, eq=False)
class LinearStack:
    """The column intercept + (P - centre) . coefficients."""

    centre: np.ndarray
    coefficients: np.ndarray
    intercept: float

    @classmethod
    def fitted(cls, P: np.ndarray, y: np.ndarray, weights: np.ndarray | None = None) -> Self:
        table = np.column_stack([P, y])
        centre = np.average(table, axis=0, weights=weights)
        return cls(centre[:-1], ridge(gram(table - centre, weights))[1], float(centre[-1]))

    def __call__(self, P: np.ndarray) -> np.ndarray:
        return (self.intercept + (P - self.centre) @ self.coefficients)[:, None]


def _log_probabilities(P: np.ndarray, classes: int) -> np.ndarray:
    """Shape (row, class, model). A model that rules a class out is taken as merely very sure."""
    return (
        np.log(np.maximum(P, 1e-6))
        .reshape(len(P), P.shape[1] // classes, classes)
        .transpose(0, 2, 1)
    )


@stored("weights", "biases")
@dataclass(frozen=True, eq=False)
class LogisticStack:
    """Multinomial logistic regression on log probabilities: a weight a model, a bias a class."""

    weights: np.ndarray
    biases: np.ndarray

    @classmethod
    def fitted(
        cls, P: np.ndarray, codes: np.ndarray, classes: int, weights: np.ndarray | None = None
    ) -> Self:
        counts = 1.0 if weights is None else weights[:, None]
        logs = _log_probabilities(P, classes)
        happened = codes[:, None] == np.arange(classes)
        models = logs.shape[2]
        # A weak pull towards the models' plain mean, for classes with few rows or none wrong.
        usual = np.append(np.full(models, 1 / models), np.zeros(classes))

        def loss(theta: np.ndarray) -> tuple[float, np.ndarray]:
            scores = log_softmax(logs @ theta[:models] + theta[models:], axis=1)
            errors = (np.exp(scores) - happened) * counts
            gap = theta - usual
            slopes = np.append(np.tensordot(errors, logs, 2), errors.sum(axis=0))
            total = 2 * gap @ gap - (scores * counts)[happened].sum()
            return total / len(P), (slopes + 4 * gap) / len(P)

        bounds = [(0, None)] * models + [(None, None)] * classes
        theta = minimize(loss, usual, jac=True, method="L-BFGS-B", bounds=bounds, tol=1e-12).x
        return cls(theta[:models], theta[models:])

    def __call__(self, P: np.ndarray) -> np.ndarray:
        scores = _log_probabilities(P, len(self.biases)) @ self.weights + self.biases
        return np.exp(log_softmax(scores, axis=1))
