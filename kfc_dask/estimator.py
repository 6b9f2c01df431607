"""What every estimator of the package shares: the check of queries, pickling and storage."""

import os
from collections.abc import Callable
from typing import Any, Self

import dask.array as da
import numpy as np
import pandas as pd
import zarr
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, validate_data

from kfc_dask.blocked.inputs import as_table
from kfc_dask.blocked.job import Job
from kfc_dask.blocked.rows import Rows
from kfc_dask.components.registry import look_up
from kfc_dask.store.arrays import open_array
from kfc_dask.store.fingerprints import rows_fingerprint, settings_fingerprint
from kfc_dask.store.locations import Location
from kfc_dask.store.models import save_model
from kfc_dask.store.outputs import write_output

_WITHOUT_EFFECT_ON_RESULTS = {"query_chunk", "calibration_chunk", "store", "n_jobs", "verbose"}


def _as_frame(block: np.ndarray, columns: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame(block, columns=columns).infer_objects()


class StreamingEstimator(BaseEstimator):
    """An estimator whose methods are jobs over blocks of queries."""

    def _keep_arguments(self, arguments: dict[str, Any]) -> None:
        """Store a constructor's ``locals()`` untouched, as scikit-learn requires."""
        for name, value in arguments.items():
            if name != "self":
                setattr(self, name, value)

    def _jobs(self) -> dict[str, Callable[..., Job]]:
        """The job behind each method that ``predict_to_zarr`` can stream."""
        raise NotImplementedError

    def _job(self, method: str, X: Any, **arguments: Any) -> Job:
        check_is_fitted(self)
        return look_up("method", self._jobs(), method)(X, **arguments)

    def _fit_whole(self, fit: Callable[[Self], None]) -> Self:
        """Fit a fresh copy and take over its state, so that a failed fit changes nothing."""
        params = self.get_params(deep=False)
        fresh = type(self)(**params)
        fit(fresh)
        for name in getattr(self, "_fitted_names", ()):
            self.__dict__.pop(name, None)
        state = {name: value for name, value in vars(fresh).items() if name not in params}
        self.__dict__.update(state, _fitted_names=list(state))
        return self

    def _add_fitted(self, **attributes: Any) -> None:
        """Set attributes that the next fit discards."""
        self.__dict__.update(attributes)
        self._fitted_names: list[str] = [*self._fitted_names, *attributes]

    def _identify(self, numbers: list[float]) -> None:
        """Note what tells this fit from others: the settings, and numbers that it learned."""
        params = self.get_params(deep=False)
        settings = {name: params[name] for name in params.keys() - _WITHOUT_EFFECT_ON_RESULTS}
        settings |= {"class": type(self).__name__, "classes": getattr(self, "classes_", None)}
        self._identity = {"settings": settings_fingerprint(settings), "numbers": numbers}

    def __sklearn_is_fitted__(self) -> bool:
        return "_fitted_names" in vars(self)

    def _check_columns(self, X: Rows, *, reset: bool = False) -> Rows:
        """Record or check the columns; the blocks come back in the form that ``fit`` saw."""
        framed, names = isinstance(X.like, pd.DataFrame), getattr(self, "feature_names_in_", None)
        if not reset and not framed and names is None and X.width == self.n_features_in_:
            return X
        validate_data(self, X.like, reset=reset, skip_check_array=True)
        if reset or framed == (names is not None):
            return X
        if names is None:
            return X.map(np.asarray, like=np.asarray(X.like))
        return X.map(_as_frame, names, like=_as_frame(X.like, names))

    def _queries(self, X: Any) -> Rows:
        rows = as_table(X)
        if hasattr(self, "preprocessing_"):
            rows = self.preprocessing_.apply(rows)
        return self._check_columns(rows)

    def __getstate__(self) -> dict[str, Any]:
        # Dask arrays among the attributes are views of the user's data.
        state = super().__getstate__()
        return {name: value for name, value in state.items() if not isinstance(value, da.Array)}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted model as one directory, which ``kfc_dask.load`` opens.

        A model that is already there stays whole until the new one is. The training table is not
        saved.

        Parameters
        ----------
        path : str or path-like
            A directory or an fsspec URL that every worker can reach.
        """
        check_is_fitted(self)
        save_model(self, Location.of(path))

    def predict_to_zarr(
        self,
        X: Any,
        path: str | os.PathLike[str],
        method: str = "predict",
        resume: bool = False,
        overwrite: bool = False,
        **kwargs: Any,
    ) -> zarr.Array:
        """Stream a method's result into a Zarr array, one whole chunk a task.

        Parameters
        ----------
        X : array-like, Dask collection or Zarr array
            The queries.
        path : str or path-like
            A directory or an fsspec URL that every worker can reach.
        method : str, default="predict"
            The method whose result is written.
        resume : bool, default=False
            Compute only the chunks that an earlier call with the same model, method and input
            left missing. With nothing at ``path``, start afresh.
        overwrite : bool, default=False
            Replace an earlier output. Anything else at ``path`` is never replaced.
        **kwargs
            Passed to the method.

        Returns
        -------
        zarr.Array
            The finished output, open for reading.
        """
        X, where = as_table(X), Location.of(path)
        arguments = {k: v for k, v in kwargs.items() if k != "chunks" and v is not None}
        if "pred_X" in arguments:
            kwargs["pred_X"] = as_table(kwargs["pred_X"], "pred_X")
            arguments["pred_X"] = rows_fingerprint(kwargs["pred_X"])
        job = self._job(method, X, **kwargs)
        origin = {
            "method": method.lower(),
            "model": self._identity,
            "input": rows_fingerprint(X),
            "arguments": settings_fingerprint(arguments),
        }
        write_output(job, where, origin, resume, overwrite)
        return open_array(where)
