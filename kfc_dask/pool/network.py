"""A small MLP: the pool's member for smooth structure, which trees cut into steps."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import ndtr, ndtri

from kfc_dask.arrays.blocks import Records
from kfc_dask.arrays.execute import one_thread
from kfc_dask.components.objectives import Objective
from kfc_dask.compute.jit import compiled
from kfc_dask.compute.lane_math import LOG2_E, exp2
from kfc_dask.compute.lanes import CHILDREN, load_children, minimum, multiply_add, store
from kfc_dask.pool.bagging import CodedTable, FoldTask
from kfc_dask.schema.dense import DenseEncoding
from kfc_dask.state import stored

# Each is a multiple of the lanes that the activation is computed in.
_HIDDEN = (96, 96, 48)
# A gate closes no further than this, since smaller products would be slow denormals.
_MOST_HALVINGS = 30.0
_BATCH_ROWS, _FEWEST_STEPS, _CHECKS, _CHECKED_ROWS = 256, 400, 12, 4000
_RATE, _MEMORY, _SQUARED_MEMORY = 0.02, 0.9, 0.99
# Weight decay acts as a prior, so it grows with the noise and falls with the rows. It is one for
# this many rows of pure noise, and keeps within these bounds.
_ROWS_OF_UNIT_DECAY, _DECAY_BOUNDS = 2500, (0.005, 0.4)
_MOST_CELLS, _EPOCHS = 16_000_000, 30
_NORMAL_SCORES = np.linspace(-2.8, 2.8, 29)


@stored("dense", "columns", "knots", "scores")
@dataclass(frozen=True, eq=False)
class NetworkEncoding:
    """The dense table, and then the normal scores of its ``columns`` that have many values.

    A skewed column crowds most rows into a sliver of its range, and its normal score spreads them
    out. Each is a line through its ``knots`` and their ``scores``.
    """

    dense: DenseEncoding
    columns: list[int]
    knots: list[np.ndarray]
    scores: list[np.ndarray]

    @classmethod
    def of(cls, table: CodedTable) -> Self:
        dense, columns, knots, scores = table.dense(with_times=False), [], [], []
        sample = dense(table.sample[:: len(table.sample) // 20_000 + 1])
        for column, values in enumerate(sample.T[: len(dense.numbers)]):
            values = np.sort(values)
            own = np.unique(np.quantile(values, ndtr(_NORMAL_SCORES), method="nearest"))
            if len(own) > len(_NORMAL_SCORES) / 2:
                ranks = sum(np.searchsorted(values, own, side) for side in ("left", "right")) / 2
                columns.append(column)
                knots.append(own)
                scores.append(ndtri(ranks / len(values)))
        return cls(dense, columns, knots, scores)

    @property
    def width(self) -> int:
        return len(self.dense.names) + len(self.columns)

    def __call__(self, coded: np.ndarray) -> np.ndarray:
        dense = self.dense(coded)
        lines = zip(self.columns, self.knots, self.scores, strict=True)
        scores = [np.interp(dense[:, column], knots, scores) for column, knots, scores in lines]
        return np.column_stack([dense, *scores])


@compiled
def _fill_silu(values: np.ndarray, bias: np.ndarray, slopes: np.ndarray) -> None:
    for first in range(0, len(values), len(bias)):
        for part in range(len(bias)):
            value = load_children(values, first + part) + load_children(bias, part)
            gate = 1.0 / (exp2(minimum(value * -LOG2_E, _MOST_HALVINGS)) + 1.0)
            gated = value * gate
            store(values, first + part, gated)
            store(slopes, first + part, multiply_add(gated, 1.0 - gate, gate))


def _silu(values: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """In place, add the bias and multiply each sum by its logistic function. Gives the slopes."""
    slopes = np.empty_like(values)
    _fill_silu(*(each.reshape(-1, CHILDREN) for each in (values, bias, slopes)))
    return slopes


def _relu(values: np.ndarray, bias: np.ndarray) -> np.ndarray:
    values += bias
    slopes = values > 0
    values *= slopes
    return slopes


# A fit uses SiLU, whose smooth functions halve the error on smooth tables. The networks of storage
# format 2 have ReLU.
_ACTIVATIONS = {"silu": _silu, "relu": _relu}


def _layers(flat: np.ndarray, sizes: list[int]) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each layer's matrix and bias, as views of one vector, which Adam then moves in one go."""
    layers, start = [], 0
    for inputs, outputs in pairwise(sizes):
        both = flat[start : start + (inputs + 1) * outputs].reshape(inputs + 1, outputs)
        layers.append((both[:-1], both[-1]))
        start += both.size
    return layers


class _Pass(NamedTuple):
    """Each layer's ``inputs``, the ``slopes`` of each activation, and the ``output``."""

    inputs: list[np.ndarray]
    slopes: list[np.ndarray]
    output: np.ndarray


def _forward(
    X: np.ndarray, layers: list[tuple[np.ndarray, np.ndarray]], activation: str = "silu"
) -> _Pass:
    inputs, slopes = [X], []
    for matrix, bias in layers[:-1]:
        inputs.append(inputs[-1] @ matrix)
        slopes.append(_ACTIVATIONS[activation](inputs[-1], bias))
    matrix, bias = layers[-1]
    return _Pass(inputs, slopes, inputs[-1] @ matrix + bias)


@stored("weights", "sizes", "objective", "centre", "spread", "activation")
@dataclass(frozen=True, eq=False)
class Network:
    """A score is ``centre`` plus ``spread`` times the last layer's output."""

    weights: np.ndarray
    sizes: list[int]
    objective: Objective
    centre: float
    spread: float
    activation: str = "silu"

    @cached_property
    def layers(self) -> list[tuple[np.ndarray, np.ndarray]]:
        # In double precision, so that an answer does not depend on the rows beside it.
        return _layers(self.weights.astype(np.float64), self.sizes)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "layers"}

    def __call__(self, X: np.ndarray) -> np.ndarray:
        """One column of predictions, or the class probabilities."""
        output = _forward(X, self.layers, self.activation).output
        return self.objective.means(self.centre + self.spread * output)


def _backward(
    error: np.ndarray,
    forward: _Pass,
    layers: list[tuple[np.ndarray, np.ndarray]],
    gradients: list[tuple[np.ndarray, np.ndarray]],
) -> None:
    """Write each layer's gradient, from that of the output."""
    ones = np.ones(len(error), error.dtype)  # BLAS sums the rows faster than NumPy does
    for depth in reversed(range(len(layers))):
        np.matmul(forward.inputs[depth].T, error, out=gradients[depth][0])
        np.matmul(ones, error, out=gradients[depth][1])
        if depth:
            # For a single output, `@` would take a slow loop of NumPy's own.
            error = np.dot(error, layers[depth][0].T)
            error *= forward.slopes[depth - 1]


@compiled
def _step_of_adam(
    weights: np.ndarray, gradient: np.ndarray, moments: np.ndarray, rate: float, kept: float
) -> None:
    """Weight decay leaves the share ``kept``. ``moments`` has the running mean and mean square."""
    means, squares = moments[0], moments[1]
    for at in range(len(weights)):
        # The tiny terms keep the moments of dead units from becoming denormal, which is slow.
        means[at] += (1 - _MEMORY) * (gradient[at] - means[at] + 1e-20)
        squares[at] += (1 - _SQUARED_MEMORY) * (gradient[at] * gradient[at] - squares[at] + 1e-16)
        weights[at] = kept * weights[at] - rate * (means[at] / np.sqrt(squares[at]))


def fit_network(
    train: Records, stop: Records, objective: Objective, steps: int, seed: int
) -> Network:
    """Take ``steps`` steps of Adam, and keep the weights that did best on the ``stop`` rows."""
    rng = np.random.default_rng(seed)
    y = train.target
    counts = train.weights / train.weights.mean()
    # Row by row in memory, or else taking a batch would copy the whole table.
    X, X_stop = (np.ascontiguousarray(rows.points, np.float32) for rows in (train, stop))
    start = objective.scores(np.average(objective.observed(y), 0, counts)[None])
    centre, spread = 0.0, 1.0
    if objective.has_identity_link:
        centre, spread = float(start[0, 0]), float(y.std()) or 1.0
    # So that gradients are about as large as standardised errors, whatever the loss.
    unit = np.abs(objective.derivatives(y, start.repeat(len(y), 0))[0]).mean() or 1.0

    sizes = [X.shape[1], *_HIDDEN, objective.outputs]
    size = sum((inputs + 1) * outputs for inputs, outputs in pairwise(sizes))
    weights, gradient = np.zeros((2, size), np.float32)
    moments = np.zeros((2, size), np.float32)
    layers, gradients = _layers(weights, sizes), _layers(gradient, sizes)
    for matrix, _ in layers[:-1]:
        matrix[:] = rng.normal(0, len(matrix) ** -0.5, matrix.shape)
    layers[-1][1][:] = start[0] - centre

    def loss_of(scores: np.ndarray) -> float:
        return float(stop.weights @ objective.losses(stop.target, objective.means(scores)))

    constant_loss = loss_of(start.repeat(len(stop), 0)) or 1.0
    best = weights.copy()
    lowest = np.inf
    order = np.empty(0, np.intp)
    for step in range(1, steps + 1):
        order = order if len(order) >= _BATCH_ROWS else rng.permutation(len(X))
        rows, order = order[:_BATCH_ROWS], order[_BATCH_ROWS:]
        forward = _forward(X.take(rows, axis=0), layers)
        scores = centre + spread * forward.output.astype(np.float64)
        downhill, _ = objective.derivatives(y[rows], scores)
        error = np.clip(downhill / unit, -1e4, 1e4) * (counts[rows, None] / -len(rows))
        _backward(error.astype(np.float32), forward, layers, gradients)
        rate = _RATE * min(20 * step / steps, 1 - (step - 1) / steps)
        unbiased = rate * (1 - _SQUARED_MEMORY**step) ** 0.5 / (1 - _MEMORY**step)
        noise = math.sqrt(min(max(lowest / constant_loss, 0.0), 1.0))
        least, most = _DECAY_BOUNDS
        decay = min(max(noise * _ROWS_OF_UNIT_DECAY / len(X), least), most)
        _step_of_adam(weights, gradient, moments, unbiased, 1 - rate * decay)
        if (steps - step) % max(steps // _CHECKS, 1) == 0:
            loss = loss_of(centre + spread * _forward(X_stop, layers).output.astype(np.float64))
            if loss < lowest:
                best, lowest = weights.copy(), loss
    return Network(best, sizes, objective, centre, spread)


@dataclass(frozen=True)
class NeuralNetwork:
    """The MLP as a member. It never reads the time, along which it would run away.

    It ``leads`` unless a race has shown that the booster is about as good.
    """

    most_steps: int
    leads: bool = True

    def encoding(self, table: CodedTable) -> NetworkEncoding:
        return table.encodings.get(NetworkEncoding, lambda: NetworkEncoding.of(table))

    def budget(self, table: CodedTable) -> int:
        return _MOST_CELLS // self.encoding(table).width

    def steps(self, task: FoldTask) -> int:
        """In proportion to the booster's work: a table that needs many trees is a hard one."""
        # A noisy table needs few trees, and its network still needs some passes over the rows.
        passes = min(_EPOCHS * task.train.count // _BATCH_ROWS, self.most_steps // 5)
        # Halving those adds up to a tenth to the error where the network leads, and else little.
        fewest = max(passes, _FEWEST_STEPS) // (1 if self.leads else 2)
        return int(np.clip(task.difficulty / 4000, fewest, self.most_steps))

    def fit(self, task: FoldTask) -> Network:
        def encoded(rows: Records) -> Records:
            return replace(rows, points=task.encoding(rows.points))

        train, steps = task.train.gathered(), self.steps(task)
        stop = (task.stop or task.train).first(_CHECKED_ROWS)
        with one_thread():
            return fit_network(encoded(train), encoded(stop), task.objective, steps, task.seed)
