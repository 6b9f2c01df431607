"""The big fitted attributes, made on demand from the calibration table."""

import operator
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np
from sklearn.utils.validation import check_is_fitted

from kfc_dask.blocked.calibration import FOLD, POINT, TARGET, Table, rows_of
from kfc_dask.blocked.folds import Fold, list_folds
from kfc_dask.blocked.matrices import matrix_job
from kfc_dask.blocked.rows import Rows
from kfc_dask.components.distances import Distance
from kfc_dask.components.kernels import Kernel
from kfc_dask.components.weighting import Weighting


@dataclass(frozen=True)
class Adapter:
    """The fitted scaling of distances: h D, or alpha D_X + beta D_P."""

    scales: tuple[float, ...]

    def transform(self, *distances: Any) -> Any:
        """The scaled distance that the kernel is applied to."""
        return sum(scale * matrix for scale, matrix in zip(self.scales, distances, strict=True))


class CalibrationAttributes:
    _table: Table
    _lazy_input: bool
    _scales: tuple[float, ...]
    distance_: Distance
    kernel_: Kernel

    def _columns(self, columns: slice | int) -> Rows:
        check_is_fitted(self)
        rows = rows_of(self._table)
        return rows.map(operator.getitem, (slice(None), columns), like=rows.like[:, columns])

    def _as_attribute(self, rows: Rows) -> np.ndarray | da.Array:
        return rows.to_dask("calibration") if self._lazy_input else np.array(rows.gather())

    def _distance_matrix(self, columns: slice = POINT) -> da.Array:
        points, weighting = self._columns(columns), Weighting(self.distance_, self.kernel_)
        return matrix_job(points, points, weighting, False).to_dask("distances")

    @property
    def y_l_(self) -> np.ndarray | da.Array:
        """The calibration targets."""
        return self._as_attribute(self._columns(TARGET))

    @property
    def cv_folds_(self) -> list[Fold]:
        """``(train_idx, eval_idx, fold_id)`` for each fold, indexing the calibration rows."""
        return list_folds(self._columns(FOLD).gather())

    @property
    def adapter_(self) -> Adapter:
        """``adapter_.transform(D)`` scales distances by the fitted parameters."""
        check_is_fitted(self)
        return Adapter(self._scales)
