"""Public methods that several estimators have. Each hands its call to the fitted ``Model``."""

from collections.abc import Callable
from typing import Any

import dask.array as da
import numpy as np
from sklearn.base import is_regressor
from sklearn.utils.metaestimators import available_if

from kfc_dask.model.model import Model


def has_calibration_rows(estimator: Any) -> bool:
    return estimator.smooths()


def _has_intervals(estimator: Any) -> bool:
    return is_regressor(estimator) and estimator.smooths()


class KernelMethods:
    """What the kernel weights tell beside the prediction, where the estimator ``smooths``."""

    answer: Callable[..., Any]

    @available_if(has_calibration_rows)
    def neighbors(self, X: Any, k: int = 10, **overrides: Any) -> tuple[Any, Any]:
        """The calibration rows that weigh most in each prediction. They are always found exactly.

        Parameters
        ----------
        X : array-like, Dask collection or Zarr array of shape (queries, features)
        k : int, default=10
            At most 1,000.
        **overrides
            The other arguments of ``predict``.

        Returns
        -------
        indices : ndarray or dask.array.Array of shape (queries, k)
            Rows of the data given to ``fit`` (of ``X_l`` if that was given), nearest first and
            among equals earliest first.
        shares : ndarray or dask.array.Array of shape (queries, k)
            Their shares of the total weight; zero where the fallback answered.
        """
        both = self.answer(Model.neighbors, X, k=k, **overrides)
        return both[:, :k].astype(np.int64), both[:, k:]

    @available_if(has_calibration_rows)
    def support(self, X: Any, **overrides: Any) -> np.ndarray | da.Array:
        """The effective number of neighbours, (sum w)^2 / sum w^2, by the exact sum.

        Parameters
        ----------
        X : array-like, Dask collection or Zarr array of shape (queries, features)
        **overrides
            The other arguments of ``predict``.

        Returns
        -------
        ndarray or dask.array.Array of shape (queries,)
            Zero where the fallback answered.
        """
        return self.answer(Model.support, X, **overrides)

    @available_if(_has_intervals)
    def predict_interval(
        self, X: Any, coverage: float = 0.9, *, pred_X: Any = None
    ) -> np.ndarray | da.Array:
        """Bounds around the prediction that hold the target with about this probability.

        The width follows the neighbours' spread, and grows where few are near and the base models
        disagree. Its scale comes from held-out calibration rows, so the coverage holds on average
        over queries like those, and not for each query.

        Parameters
        ----------
        X : array-like, Dask collection or Zarr array of shape (queries, features)
        coverage : float, default=0.9
        pred_X : optional
            For MixCOBRA, as in its ``predict``.

        Returns
        -------
        ndarray or dask.array.Array of shape (queries, 2)
            The lower and the upper bound.
        """
        return self.answer(Model.predict_interval, X, coverage=coverage, pred_X=pred_X)
