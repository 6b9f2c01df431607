"""From blocks of inputs and predictions to points in the space where distances are taken."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from kfc_dask.arrays.blocks import Block, Records
from kfc_dask.arrays.labels import MOST_CLASSES, distinct_labels, encode
from kfc_dask.arrays.numbers import as_finite, as_numbers
from kfc_dask.arrays.rows import Rows
from kfc_dask.components.registry import positive
from kfc_dask.components.stack import LinearStack, LogisticStack
from kfc_dask.smoother.calibration import Recoding
from kfc_dask.smoother.spread_features import SpreadFeatures, SpreadProjection
from kfc_dask.state import stored


def scale_for(largest: float, given: float | None, usual: float, estimators: int) -> float:
    numerator = usual if given is None else positive("norm_constant", given)
    return numerator / ((largest + 1e-12) * estimators)


@stored("labels", "scale")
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


@stored("labels", "scale")
class InputSpace(Space):
    """The columns of X, where they stand in for predictions."""


@stored("labels", "coder", "time_columns")
@dataclass(frozen=True, eq=False)
class CodedSpace(Space):
    """A coded table as dense columns. ``time_columns`` go on evenly beyond the rows of the fit."""

    coder: Any = None
    time_columns: list[int] = field(default_factory=list)

    def __call__(self, block: Block) -> np.ndarray:
        dense = self.coder(block)
        for column in self.time_columns:
            at, median, centre, spread, *_ = self.coder.numbers[column]
            dense[:, column] = (np.nan_to_num(block[:, int(at)], nan=median) - centre) / spread
        return dense


@stored("labels", "dtype", "known")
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


@stored("centre", "scales")
@dataclass(frozen=True, eq=False)
class Projection:
    """The map (z - centre) x scales, learned from the calibration rows."""

    centre: np.ndarray
    scales: np.ndarray

    def __call__(self, z: np.ndarray) -> np.ndarray:
        return (z - self.centre) * self.scales


@stored("centre", "spreads", "matrix", "kind", "names")
@dataclass(frozen=True, eq=False)
class LearnedMetric:
    """The map A (z - centre) / spreads. ``names`` has the columns of z as users know them."""

    centre: np.ndarray
    spreads: np.ndarray
    matrix: np.ndarray
    kind: str
    names: list[str]

    def __call__(self, z: np.ndarray) -> np.ndarray:
        return (z - self.centre) @ (self.matrix / self.spreads).T


@stored("predictions", "inputs", "projection", "stack", "recoding", "spread_features")
@dataclass(frozen=True)
class Embedding:
    """A row's point: its scaled inputs, if they count, and predictions, maybe projected.

    With a ``stack``, the row also gets that stack's answer as its ``base``. A ``recoding`` makes
    room there for the classes that came after the fit. A regressor that learned a metric keeps
    each calibration row's ``spread_features``.
    """

    predictions: Space
    inputs: Space | None = None
    projection: Projection | LearnedMetric | SpreadProjection | None = None
    stack: LinearStack | LogisticStack | None = None
    recoding: Recoding | None = None
    spread_features: SpreadFeatures | None = None

    @property
    def labels(self) -> list[str]:
        return [*(self.inputs.labels if self.inputs else []), *self.predictions.labels]

    @property
    def split(self) -> int:
        """The first column of the predictions."""
        return len(self.inputs.labels) if self.inputs else 0

    def transform(self, X: Rows, P: Rows, positions: Rows | None = None) -> Rows:
        """The rows as ``Records``. With their ``positions``, a value that is not finite raises."""
        like = self.of_columns(np.empty((0, len(self.labels))))
        return P.map(
            self._records, X if self.inputs else None, positions, like=like, label="points"
        )

    def spread_features_of(self, X: Rows, P: Rows) -> Rows | None:
        """The rows' traits, as the points of ``Records``."""
        if self.spread_features is None:
            return None
        return replace(self, projection=self.spread_features, stack=None).transform(X, P)  # type: ignore[arg-type]

    def _records(self, P: Block, X: Block | None, positions: np.ndarray | None) -> Records:
        z = self.predictions(P)
        z = np.hstack([self.inputs(X), z]) if self.inputs else z
        if positions is not None:
            as_finite(z, positions, self.labels)
        return self.of_columns(z)

    def of_columns(self, z: np.ndarray) -> Records:
        base = self.stack(z[:, self.split :]) if self.stack else None
        base = self.recoding.shares(base) if self.recoding and base is not None else base
        return Records(self.projection(z) if self.projection else z, base=base)
