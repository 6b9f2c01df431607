"""The columns that are kept of each row, so that its distribution can get a metric of its own."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import ndtr

from kfc_dask.arrays.blocks import Records
from kfc_dask.components.stack import LinearStack
from kfc_dask.state import stored

DERIVED = 2
_MOST_COLUMNS, _CHOOSING_ROWS = 30, 20_000
_NORMAL_SCORES = np.linspace(-3.5, 3.5, 57)


def _derived(P: np.ndarray, stack: LinearStack) -> np.ndarray:
    return np.stack([stack(P)[:, 0], P.std(axis=1)])


def _most_telling(z: np.ndarray, errors: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """By turns, the columns that the mean's metric uses and those that go with large errors."""
    sizes = np.argsort(np.argsort(np.abs(errors)))
    merits = lengths, np.abs((sizes - sizes.mean()) @ z)
    places = [np.argsort(np.argsort(-merit, kind="stable")) for merit in merits]
    best = np.minimum(np.where(lengths > 0, places[0], len(lengths)), places[1])
    return np.sort(np.argsort(best, kind="stable")[:_MOST_COLUMNS])


@stored("columns", "centre", "spreads", "lengths", "split", "stack", "knots")
@dataclass(frozen=True, eq=False)
class SpreadFeatures:
    """Some ``columns`` of z, standardised, then the stack and the members' disagreement.

    Those two become normal scores, so that the largest predictions have neighbours too.
    ``lengths`` has the columns' scales in the mean's metric.
    """

    columns: np.ndarray
    centre: np.ndarray
    spreads: np.ndarray
    lengths: np.ndarray
    split: int
    stack: LinearStack
    knots: np.ndarray

    @classmethod
    def fitted(
        cls,
        sample: Records,
        split: int,
        centre: np.ndarray,
        spreads: np.ndarray,
        matrix: np.ndarray,
    ) -> Self:
        """From a sample of the rows' z, and the mean's ``matrix`` on its standardised columns."""
        sample = sample[:: -(-len(sample) // _CHOOSING_ROWS)]
        P = sample.points[:, split:]
        lengths = np.linalg.norm(matrix, axis=0)
        stack = LinearStack.fitted(P, sample.target, sample.weight)
        derived = _derived(P, stack)
        kept = _most_telling(
            (sample.points - centre) / spreads, sample.target - derived[0], lengths
        )
        knots = np.quantile(derived, ndtr(_NORMAL_SCORES), axis=1).T
        return cls(kept, centre[kept], spreads[kept], lengths[kept], split, stack, knots)

    def __call__(self, z: np.ndarray) -> np.ndarray:
        scores = []
        for values, knots in zip(_derived(z[:, self.split :], self.stack), self.knots, strict=True):
            # Of equal knots one counts, or rounding would decide a tied value's score.
            apart = np.diff(knots, prepend=-np.inf) > 1e-9 * np.abs(self.knots).max()
            scores.append(np.interp(values, knots[apart], _NORMAL_SCORES[apart]))
        kept = (z[:, self.columns] - self.centre) / self.spreads
        return np.column_stack([kept, *scores]).astype(np.float32)


@stored("matrix", "prior")
@dataclass(frozen=True, eq=False)
class SpreadMetric:
    """The matrix on a row's traits that suits its distribution, and the prior learned with it."""

    matrix: np.ndarray
    prior: float

    def __call__(self, spread_features: np.ndarray) -> np.ndarray:
        return spread_features.astype(np.float64) @ self.matrix.T


@dataclass(frozen=True, eq=False)
class SpreadProjection:
    """From z to points, in place of the mean's metric."""

    spread_features: SpreadFeatures
    metric: SpreadMetric

    def __call__(self, z: np.ndarray) -> np.ndarray:
        return self.metric(self.spread_features(z))
