"""Prediction intervals for the regressors."""

from collections.abc import Callable
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from kfc_dask.blocked.calibration import rows_of
from kfc_dask.blocked.intervals import Conformal, Spread, best_factor, conformalise
from kfc_dask.blocked.job import Job
from kfc_dask.blocked.validation import validation_rows
from kfc_dask.cobra.base import BaseCOBRA
from kfc_dask.components.aggregators import ResidualMean

_HELD_OUT_ROWS, _CHOOSING_ROWS = 10_000, 1000
_FACTORS = tuple(4.0 ** np.array([0, -1, 1, -2, 2, -3, 3, -4, 4]))


class IntervalMethod:
    """For an estimator with the job of this name."""

    _job: Callable[..., Job]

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
        given = {} if pred_X is None else {"pred_X": pred_X}
        return self._job("predict_interval", X, coverage=coverage, **given).result("predicting")


class IntervalCOBRA(IntervalMethod, BaseCOBRA):
    def _finish_fit(self) -> None:
        # A fixed bandwidth promises a fit without a pass over the pairs: then this waits for a use.
        scored = not np.isnan(self.optimization_outputs_["score"])
        self._conformal = self._conformalise() if scored else None

    def _conformalise(self) -> Conformal:
        rows, weighting = rows_of(self._table), self._weighting()
        if len(self._statistics) < 2:
            raise ValueError(f"Intervals need held-out rows, and there are {len(rows)} in all.")
        calibration, engine = self._engine(weighting, len(rows))
        spread = Spread((1.0,), self._embedding.split, 1 / self._embedding.predictions.scale)

        def held_out(most: int) -> Any:
            return self._validation(validation_rows(rows, self._seed, most), calibration)

        if isinstance(self.aggregator_, ResidualMean):
            # Where the stack leaves nothing local, the bandwidth says nothing of the errors' size.
            spread = Spread(_FACTORS, spread.split, spread.unit)
            spread = best_factor(held_out(_CHOOSING_ROWS), spread, engine, weighting)
        return conformalise(
            held_out(self.max_validation_rows or _HELD_OUT_ROWS), spread, engine, weighting
        )

    def _interval_job(
        self, X: Any, coverage: float = 0.9, with_prediction: bool = False, **given: Any
    ) -> Job:
        if given.keys() - {"pred_X"}:
            raise ValueError("Intervals are calibrated for the fitted parameters, and no others.")
        queries, weighting = self._prepare(X, **given)
        conformal = self._conformal = self._conformal or self._conformalise()
        sides = conformal.multiple(coverage) * np.array([0] * with_prediction + [-1, 1])
        calibration, engine = self._engine(weighting, len(queries.points))
        finish = partial(conformal.bounds, aggregator=self.aggregator_, sides=sides)
        spreading = calibration, partial(conformal.spread.sums, engine)
        return self._sum_job(queries, weighting, finish, np.empty((0, len(sides))), spreading, 3)

    def _jobs(self) -> dict[str, Callable[..., Job]]:
        return super()._jobs() | {"predict_interval": self._interval_job}
