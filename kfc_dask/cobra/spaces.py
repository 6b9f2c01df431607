"""From blocks of predictions to points in the space where distances are taken."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from kfc_dask.blocked.labels import MOST_CLASSES, distinct_labels, encode
from kfc_dask.blocked.numbers import as_finite, as_numbers
from kfc_dask.blocked.rows import Block, Rows
from kfc_dask.components.registry import positive


def scale_for(largest: float, given: float | None, usual: float, estimators: int) -> float:
    numerator = usual if given is None else positive("norm_constant", given)
    return numerator / ((largest + 1e-12) * estimators)


@dataclass(frozen=True)
class Space:
    """Numeric columns times one scale. ``labels`` is what messages call them."""

    labels: list[str]
    scale: float = 1.0

    def __call__(self, block: Block) -> np.ndarray:
        return as_numbers(block, self.labels) * self.scale

    @property
    def like(self) -> np.ndarray:
        return np.empty((0, len(self.labels)))

    @property
    def point_dtype(self) -> np.dtype:
        return np.dtype(np.float64)

    def unscaled(self, block: Block, positions: np.ndarray) -> np.ndarray:
        """The block as ``prediction_space`` returns it."""
        return as_finite(block, positions, self.labels)


@dataclass(frozen=True, eq=False)
class LabelSpace(Space):
    """Hard labels of type ``dtype``: numbers as they are, others as their place in ``known``."""

    dtype: str = "O"
    known: np.ndarray | None = None

    def __call__(self, block: Block) -> np.ndarray:
        return as_numbers(block, self.labels) if self.known is None else encode(block, self.known)

    @property
    def like(self) -> np.ndarray:
        return np.empty((0, len(self.labels)), self.dtype)

    @property
    def point_dtype(self) -> np.dtype:
        return np.dtype(self.dtype if self.known is None else np.int64)

    def unscaled(self, block: Block, positions: np.ndarray) -> np.ndarray:
        as_finite(self(block), positions, self.labels)
        return np.asarray(block, self.dtype)


def label_space(labels: list[str], classes: np.ndarray, given: Rows | None) -> LabelSpace:
    """The space of a pool that predicts ``classes``, or of the predictions ``given``."""
    dtype = classes.dtype if given is None else np.asarray(given.like).dtype
    # A float64 cannot tell larger integers apart.
    exact = classes.dtype.kind not in "iu" or np.abs(classes).max() < 2**53
    if dtype.kind in "fiub" and exact:
        return LabelSpace(labels, dtype=dtype.str)
    known = classes.tolist()
    if given is not None:
        found = distinct_labels(given, "X").tolist()
        if len(found) > MOST_CLASSES:
            raise ValueError(f"X has more than {MOST_CLASSES:,} labels, which is the limit.")
        known += sorted(set(found) - set(known), key=str)
    return LabelSpace(labels, dtype="O" if exact else dtype.str, known=np.array(known, object))


@dataclass(frozen=True)
class Embedding:
    """A row's point: its scaled inputs, if they count, and then its scaled predictions."""

    predictions: Space
    inputs: Space | None = None

    @property
    def labels(self) -> list[str]:
        return [*(self.inputs.labels if self.inputs else []), *self.predictions.labels]

    @property
    def split(self) -> int:
        """The first column of the predictions."""
        return len(self.inputs.labels) if self.inputs else 0

    def __call__(self, X: Block, P: Block | None, pool: Any) -> np.ndarray:
        """Without ``P`` the pool predicts, and without a pool ``X`` is the predictions."""
        inputs = self.inputs(X) if self.inputs else None
        if P is None:
            P = X if pool is None else pool(X)
        points = self.predictions(P)
        return points if inputs is None else np.hstack([inputs, points])

    def checked(self, X: Block, P: Block | None, pool: Any, positions: np.ndarray) -> np.ndarray:
        if self.inputs:  # before a base estimator complains without naming the column
            as_finite(X, positions, self.inputs.labels)
        return as_finite(self(X, P, pool), positions, self.labels)
