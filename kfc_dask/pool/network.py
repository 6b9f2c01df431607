"""A small neural network: the pool's member for smooth structure, which trees cut into steps."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy.special import log_softmax

from kfc_dask.state import stored

_HIDDEN = (96, 96, 48)
_BATCH_ROWS, _CHECKS, _CHECKED_ROWS = 256, 12, 4000
_RATE, _DECAY, _MEMORY, _SQUARED_MEMORY = 0.008, 0.03, 0.9, 0.99


def _layers(flat: np.ndarray, sizes: list[int]) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each layer's matrix and bias, as views of one vector, which Adam then moves in one go."""
    layers, start = [], 0
    for inputs, outputs in pairwise(sizes):
        both = flat[start : start + (inputs + 1) * outputs].reshape(inputs + 1, outputs)
        layers.append((both[:-1], both[-1]))
        start += both.size
    return layers


def _forward(X: np.ndarray, layers: list[tuple[np.ndarray, np.ndarray]]) -> list[np.ndarray]:
    values = [X]
    for matrix, bias in layers:
        if len(values) > 1:
            np.maximum(values[-1], 0, out=values[-1])
        values.append(values[-1] @ matrix)
        values[-1] += bias
    return values


@stored("weights", "sizes", "classes", "centre", "spread")
@dataclass(frozen=True, eq=False)
class Network:
    """``classes`` is 0 for regression, where the output is (y - centre) / spread."""

    weights: np.ndarray
    sizes: list[int]
    classes: int
    centre: float
    spread: float

    def __call__(self, X: np.ndarray) -> np.ndarray:
        """One column of predictions, or the class probabilities."""
        # In double precision, so that an answer does not depend on the rows beside it.
        output = _forward(X, _layers(self.weights.astype(np.float64), self.sizes))[-1]
        return (
            np.exp(log_softmax(output, axis=1))
            if self.classes
            else self.centre + self.spread * output
        )


def fit_network(
    train: tuple[np.ndarray, ...],
    stop: tuple[np.ndarray, ...],
    classes: int,
    steps: int,
    seed: int,
) -> Network:
    """Take ``steps`` steps of Adam, and keep the weights that did best on the ``stop`` rows.

    Rows are X and y, and then how much each counts if they differ in that.
    """
    rng, y = np.random.default_rng(seed), train[1]
    centre, spread = (0.0, 1.0) if classes else (float(y.mean()), float(y.std()) or 1.0)

    def prepared(X: np.ndarray, y: np.ndarray, *given: np.ndarray) -> list[np.ndarray]:
        truth = y[:, None] == np.arange(classes) if classes else (y[:, None] - centre) / spread
        counts = given[0] / given[0].mean() if given else np.ones(len(y))
        return [array.astype(np.float32) for array in (X, truth, counts[:, None])]

    (X, truth, counts), (X_stop, truth_stop, counts_stop) = (
        prepared(*train),
        prepared(*(a[:_CHECKED_ROWS] for a in stop)),
    )
    sizes = [X.shape[1], *_HIDDEN, truth.shape[1]]
    weights, gradient, mean, square = np.zeros(
        (4, sum((a + 1) * b for a, b in pairwise(sizes))), np.float32
    )
    layers, gradients = _layers(weights, sizes), _layers(gradient, sizes)
    for matrix, _ in layers[:-1]:
        matrix[:] = rng.normal(0, len(matrix) ** -0.5, matrix.shape)
    if classes:
        layers[-1][1][:] = np.log((truth.sum(axis=0) + 1) / len(truth))

    best, lowest, order = weights.copy(), np.inf, np.empty(0, np.intp)
    for step in range(1, steps + 1):
        order = order if len(order) >= _BATCH_ROWS else rng.permutation(len(X))
        rows, order = order[:_BATCH_ROWS], order[_BATCH_ROWS:]
        *values, output = _forward(X[rows], layers)
        guess = np.exp(log_softmax(output, axis=1)) if classes else output
        error = (guess - truth[rows]) * counts[rows] / len(rows)
        for depth in reversed(range(len(layers))):
            np.matmul(values[depth].T, error, out=gradients[depth][0])
            error.sum(axis=0, out=gradients[depth][1])
            if depth:
                error = error @ layers[depth][0].T
                error *= values[depth] > 0
        # The tiny terms keep the moments of dead units from becoming denormal, which is slow.
        mean += (1 - _MEMORY) * (gradient - mean + 1e-20)
        square += (1 - _SQUARED_MEMORY) * (gradient * gradient - square + 1e-16)
        rate = _RATE * min(20 * step / steps, 1 - (step - 1) / steps)
        unbiased = rate * (1 - _SQUARED_MEMORY**step) ** 0.5 / (1 - _MEMORY**step)
        weights *= 1 - rate * _DECAY
        weights -= unbiased * mean / np.sqrt(square)
        if (steps - step) % max(steps // _CHECKS, 1) == 0:
            output = _forward(X_stop, layers)[-1]
            losses = counts_stop * (
                -log_softmax(output, axis=1) * truth_stop if classes else (output - truth_stop) ** 2
            )
            if losses.sum() < lowest:
                best, lowest = weights.copy(), losses.sum()
    return Network(best, sizes, classes, centre, spread)
