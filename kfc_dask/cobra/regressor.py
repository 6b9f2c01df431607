"""What the two COBRA regressors share."""

from typing import ClassVar

import dask.array as da
import numpy as np
from sklearn.base import RegressorMixin

from kfc_dask.blocked.calibration import POINT
from kfc_dask.blocked.numbers import as_numbers, largest_magnitude
from kfc_dask.blocked.rows import Rows
from kfc_dask.cobra.context import Division
from kfc_dask.cobra.intervals import IntervalCOBRA
from kfc_dask.components.aggregators import REGRESSION_AGGREGATORS
from kfc_dask.components.losses import REGRESSION_LOSSES


class BaseCOBRARegressor(RegressorMixin, IntervalCOBRA):
    _aggregators: ClassVar = REGRESSION_AGGREGATORS
    _losses: ClassVar = REGRESSION_LOSSES

    def _learn_targets(self, division: Division) -> Rows:
        names = ("y", "y_l")
        largest = [largest_magnitude(p.y, n) for p, n in zip(division.given, names, strict=False)]
        self._largest_target = largest[0]
        return division.calibration.y.map(as_numbers, ["y"], like=np.empty(0))

    def _finish_fit(self) -> None:
        super()._finish_fit()
        self.global_mean_ = float(self.aggregator_.learned[0])

    @property
    def Y_l_norm_(self) -> np.ndarray | da.Array:
        """The calibration rows' scaled predictions."""
        return self._as_attribute(self._columns(slice(self._embedding.split, POINT.stop)))
