"""A small MLP: the pool's member for smooth structure, which trees cut into steps."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from kfc_dask.arrays.blocks import Records
from kfc_dask.arrays.execute import one_thread
from kfc_dask.components.objectives import Objective
from kfc_dask.pool.bagging import CodedTable, FoldTask
from kfc_dask.schema.dense import DenseEncoding
from kfc_dask.state import stored

_HIDDEN = (96, 96, 48)
_BATCH_ROWS, _CHECKS, _CHECKED_ROWS = 256, 12, 4000
_RATE, _DECAY, _MEMORY, _SQUARED_MEMORY = 0.008, 0.03, 0.9, 0.99
_MOST_CELLS = 16_000_000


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


@stored("weights", "sizes", "objective", "centre", "spread")
@dataclass(frozen=True, eq=False)
class Network:
    """A score is ``centre`` plus ``spread`` times the last layer's output."""

    weights: np.ndarray
    sizes: list[int]
    objective: Objective
    centre: float
    spread: float

    @cached_property
    def layers(self) -> list[tuple[np.ndarray, np.ndarray]]:
        # In double precision, so that an answer does not depend on the rows beside it.
        return _layers(self.weights.astype(np.float64), self.sizes)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "layers"}

    def __call__(self, X: np.ndarray) -> np.ndarray:
        """One column of predictions, or the class probabilities."""
        return self.objective.means(self.centre + self.spread * _forward(X, self.layers)[-1])


def _backward(
    error: np.ndarray,
    values: list[np.ndarray],
    layers: list[tuple[np.ndarray, np.ndarray]],
    gradients: list[tuple[np.ndarray, np.ndarray]],
) -> None:
    """Write each layer's gradient, from that of the output."""
    for depth in reversed(range(len(layers))):
        np.matmul(values[depth].T, error, out=gradients[depth][0])
        error.sum(axis=0, out=gradients[depth][1])
        if depth:
            error = error @ layers[depth][0].T
            error *= values[depth] > 0


def fit_network(
    train: Records, stop: Records, objective: Objective, steps: int, seed: int
) -> Network:
    """Take ``steps`` steps of Adam, and keep the weights that did best on the ``stop`` rows."""
    rng, y, counts = np.random.default_rng(seed), train.target, train.weights / train.weights.mean()
    X, X_stop = (rows.points.astype(np.float32) for rows in (train, stop))
    start = objective.scores(np.average(objective.observed(y), 0, counts)[None])
    centre, spread = 0.0, 1.0
    if objective.has_identity_link:
        centre, spread = float(start[0, 0]), float(y.std()) or 1.0
    # So that gradients are about as large as standardised errors, whatever the loss.
    unit = np.abs(objective.derivatives(y, start.repeat(len(y), 0))[0]).mean() or 1.0

    sizes = [X.shape[1], *_HIDDEN, objective.outputs]
    size = sum((inputs + 1) * outputs for inputs, outputs in pairwise(sizes))
    weights, gradient, mean, square = np.zeros((4, size), np.float32)
    layers, gradients = _layers(weights, sizes), _layers(gradient, sizes)
    for matrix, _ in layers[:-1]:
        matrix[:] = rng.normal(0, len(matrix) ** -0.5, matrix.shape)
    layers[-1][1][:] = start[0] - centre

    best, lowest, order = weights.copy(), np.inf, np.empty(0, np.intp)
    for step in range(1, steps + 1):
        order = order if len(order) >= _BATCH_ROWS else rng.permutation(len(X))
        rows, order = order[:_BATCH_ROWS], order[_BATCH_ROWS:]
        *values, output = _forward(X[rows], layers)
        downhill, _ = objective.derivatives(y[rows], centre + spread * output.astype(np.float64))
        error = np.clip(downhill / unit, -1e4, 1e4) * (counts[rows, None] / -len(rows))
        _backward(error.astype(np.float32), values, layers, gradients)
        # The tiny terms keep the moments of dead units from becoming denormal, which is slow.
        mean += (1 - _MEMORY) * (gradient - mean + 1e-20)
        square += (1 - _SQUARED_MEMORY) * (gradient * gradient - square + 1e-16)
        rate = _RATE * min(20 * step / steps, 1 - (step - 1) / steps)
        unbiased = rate * (1 - _SQUARED_MEMORY**step) ** 0.5 / (1 - _MEMORY**step)
        weights *= 1 - rate * _DECAY
        weights -= unbiased * mean / np.sqrt(square)
        if (steps - step) % max(steps // _CHECKS, 1) == 0:
            scores = centre + spread * _forward(X_stop, layers)[-1].astype(np.float64)
            loss = stop.weights @ objective.losses(stop.target, objective.means(scores))
            if loss < lowest:
                best, lowest = weights.copy(), loss
    return Network(best, sizes, objective, centre, spread)


@dataclass(frozen=True)
class NeuralNetwork:
    """The MLP as a member. It never reads the time, along which it would run away."""

    most_steps: int = 12_000

    def encoding(self, table: CodedTable) -> DenseEncoding:
        return table.dense(with_times=False)

    def budget(self, table: CodedTable) -> int:
        return _MOST_CELLS // len(self.encoding(table).names)

    def fit(self, task: FoldTask) -> Network:
        def encoded(rows: Records) -> Records:
            return replace(rows, points=task.encoding(rows.points))

        # In proportion to the booster's work: a table that needs many trees is a hard one.
        steps = int(np.clip(task.difficulty / 4000, 400, self.most_steps))
        train, stop = task.train.gathered(), (task.stop or task.train).first(_CHECKED_ROWS)
        with one_thread():
            return fit_network(encoded(train), encoded(stop), task.objective, steps, task.seed)
