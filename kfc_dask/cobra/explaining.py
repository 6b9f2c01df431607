"""The methods that show what stands behind a prediction."""

from collections.abc import Callable
from functools import partial
from numbers import Integral
from typing import Any

import dask.array as da
import numpy as np
from sklearn.utils import check_scalar

from kfc_dask.blocked.calibration import Calibration, rows_of
from kfc_dask.blocked.explaining import (
    block_nearest,
    effective_rows,
    numbers_and_shares,
    plain_and_squared,
)
from kfc_dask.blocked.job import Job
from kfc_dask.cobra.querying import QueryingCOBRA

MOST_NEIGHBORS = 1000


class NeighborMethods:
    """For an estimator with the jobs of these names."""

    _job: Callable[..., Job]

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
        both = self._job("neighbors", X, k=k, **overrides).result("neighbors")
        return both[:, :k].astype(np.int64), both[:, k:]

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
        return self._job("support", X, **overrides).result("support")


class ExplainingCOBRA(NeighborMethods, QueryingCOBRA):
    def _support_job(self, X: Any, **overrides: Any) -> Job:
        finish = partial(effective_rows, aggregator=self.aggregator_)
        engine = self._calibration(), plain_and_squared
        return self._sum_job(*self._prepare(X, **overrides), finish, np.empty(0), engine, 2)

    def _neighbors_job(self, X: Any, k: int = 10, **overrides: Any) -> Job:
        rows = rows_of(self._table)
        check_scalar(k, "k", Integral, min_val=1, max_val=min(len(rows), MOST_NEIGHBORS))
        queries, weighting = self._prepare(X, **overrides)
        finish = partial(numbers_and_shares, aggregator=self.aggregator_, weighting=weighting)
        engine = Calibration(rows), partial(block_nearest, k=k)
        return self._sum_job(queries, weighting, finish, np.empty((0, 2 * k)), engine, 1 + k)

    def _jobs(self) -> dict[str, Callable[..., Job]]:
        return super()._jobs() | {"support": self._support_job, "neighbors": self._neighbors_job}
