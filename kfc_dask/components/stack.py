"""A ridge stack of the predictions, from sums that add up over blocks."""

import numpy as np

# Penalties, as shares of the largest eigenvalue, among which generalised cross-validation picks.
_PENALTIES = np.geomspace(1e-11, 1.0, 45)


def gram(columns: np.ndarray) -> np.ndarray:
    """The products of [1, columns]; the last column is the target."""
    table = np.column_stack([np.ones(len(columns)), columns])
    return table.T @ table


def ridge(products: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The columns' means, and the coefficients of all but the last."""
    if not np.isfinite(products).all():
        raise ValueError("The targets or predictions are too large: their squares overflow.")
    count, means = products[0, 0], products[0, 1:] / products[0, 0]
    centred = products[1:, 1:] - count * np.outer(means, means)
    spreads, axes = np.linalg.eigh(centred[:-1, :-1])
    if spreads[-1] <= 1e-13 * products.diagonal()[1:-1].max():  # constant predictions
        return means, np.zeros(len(spreads))
    spreads, along = np.maximum(spreads, 0), axes.T @ centred[:-1, -1]
    inverse = 1 / (spreads + _PENALTIES[:, None] * spreads[-1])
    errors = centred[-1, -1] - (along**2 * inverse * (2 - spreads * inverse)).sum(axis=1)
    spare = np.maximum(count - 1 - (spreads * inverse).sum(axis=1), 1e-9)
    scores = np.maximum(errors, 1e-12 * abs(centred[-1, -1])) / spare**2
    # The largest of the penalties that only rounding tells apart.
    chosen = np.flatnonzero(scores <= scores.min() * (1 + 1e-6))[-1]
    return means, axes @ (along * inverse[chosen])
