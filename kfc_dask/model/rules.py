"""Ways to combine predictions that need no calibration rows: each is a function of one row of P."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.optimize import nnls

from kfc_dask.arrays.blocks import Block
from kfc_dask.arrays.labels import encode
from kfc_dask.arrays.numbers import finite_rows
from kfc_dask.arrays.rows import Rows
from kfc_dask.pool.members import Pool
from kfc_dask.smoother.queries import Answers, Queries
from kfc_dask.state import stored


def _one_hot(P: Block, classes: np.ndarray) -> np.ndarray:
    return 1.0 * (encode(P, classes)[..., None] == np.arange(len(classes))).reshape(len(P), -1)


def features_of(P: Rows, classes: np.ndarray | None) -> Rows:
    """P as finite numbers, or its labels as a column for each model and class."""
    if classes is None:
        return finite_rows(P, "P")
    return P.map(_one_hot, classes, like=np.empty((0, P.width * len(classes))))


def _block_triangle(P: np.ndarray, y: np.ndarray, weights: np.ndarray | None) -> Any:
    table = np.column_stack([P, y.astype(np.float64)])
    return np.linalg.qr(table if weights is None else table * np.sqrt(weights)[:, None], mode="r")


def triangle(features: Rows, y: Rows, weights: Rows | None) -> np.ndarray:
    """A few rows of [P, y] with the same least squares. By QR, as the columns are nearly equal."""
    found = features.per_block(_block_triangle, y, weights, stage="fitting the combiner")
    return np.concatenate(found)


def convex_weights(P: Rows, y: Rows, row_weights: Rows | None) -> np.ndarray:
    """The weights of least squared error that are zero or more and sum to one."""
    errors = triangle(P.map(_errors, y), y, row_weights)[:, :-1]
    errors /= np.linalg.norm(errors, axis=0).min() or 1.0
    # Least squares with one more row, which asks for a sum of one, gives them up to a factor.
    wanted = np.append(np.zeros(len(errors)), 1.0)
    weights = nnls(np.vstack([errors, np.ones(P.width)]), wanted)[0]
    return weights / weights.sum()


def _errors(P: np.ndarray, y: np.ndarray) -> np.ndarray:
    return P - y[:, None]


def _weighted(features: np.ndarray, weights: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return np.moveaxis(features.reshape(len(features), len(weights), *shape), 1, -1) @ weights


@stored("weights", "classes")
@dataclass(frozen=True, eq=False)
class WeightedSum:
    """The models' answers times one weight each; for labels, each class's share of the weight."""

    weights: np.ndarray
    classes: np.ndarray | None = None

    def predict(self, queries: Queries, like: np.ndarray) -> Answers:
        features = features_of(queries.predictions, self.classes)
        return Answers.of(features.map(_weighted, self.weights, like.shape[1:], like=like))


def _shaped(answers: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return answers.astype(np.float64).reshape(len(answers), *shape)


@stored("learner")
@dataclass(frozen=True, eq=False)
class MetaLearner:
    """An estimator that was fitted on P: the only member of ``learner``."""

    learner: Pool

    @property
    def estimator(self) -> Any:
        return next(iter(self.learner.members.values()))

    def predict(self, queries: Queries, like: np.ndarray) -> Answers:
        answers = self.learner.predict(features_of(queries.predictions, self.learner.classes))
        return Answers.of(answers.map(_shaped, like.shape[1:], like=like))
