"""What every estimator shares: fitting as a whole, the check of queries, pickling and storage."""

import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self, TypeAlias

import dask.array as da
import numpy as np
import pandas as pd
import zarr
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, validate_data

from kfc_dask.arrays.inputs import as_column, as_table, from_memory
from kfc_dask.arrays.plan import ChunkSettings
from kfc_dask.arrays.progress import Lines, listener, reporting_to
from kfc_dask.arrays.rows import Rows
from kfc_dask.estimators.columns import check_form, matched_columns, record_columns, with_text_names
from kfc_dask.estimators.labelled import LabelledResults
from kfc_dask.estimators.streaming import predict_to_zarr
from kfc_dask.fitting.data import FitData, Tables, data_fingerprints, flattened
from kfc_dask.fitting.targets import logged, weighted
from kfc_dask.io.store.checkpoints import check_checkpoint, checkpoint_of, settings_fingerprints
from kfc_dask.io.store.fingerprints import settings_fingerprint
from kfc_dask.io.store.locations import Location
from kfc_dask.io.store.models import save_model
from kfc_dask.model.model import Model
from kfc_dask.schema.dense import Preprocessing
from kfc_dask.schema.names import match_labels
from kfc_dask.schema.schema import Schema
from kfc_dask.smoother.queries import Answers

# From the data to the fitted attributes that are stored, and any views of the data.
Fitter: TypeAlias = Callable[[Tables], dict[str, Any]]

_WITHOUT_EFFECT_ON_RESULTS = {"query_chunk", "calibration_chunk", "store", "n_jobs", "verbose"}
_COMMON_PARTS = (
    "n_features_in_",
    "feature_names_in_",
    "input_schema_",
    "preprocessing_",
    "fingerprint_",
    "former_identity_",
)
_VIEWS_OF_THE_DATA = ("X_k_", "y_k_", "X_l_")


def set_attributes(estimator: Any, attributes: dict[str, Any]) -> None:
    vars(estimator).update(attributes)


def copy_of(estimator: Any) -> Any:
    """With the same attributes. ``copy.copy`` would take them through the checks of pickling."""
    other = object.__new__(type(estimator))
    set_attributes(other, vars(estimator))
    return other


def keep_arguments(estimator: Any, arguments: dict[str, Any]) -> None:
    """Store a constructor's ``locals()`` untouched, as scikit-learn requires."""
    vars(estimator).update({name: value for name, value in arguments.items() if name != "self"})


def _is_one_row(X: Any) -> bool:
    """Such a request is coded value by value, as building a table would cost more than that."""
    return bool(X) if isinstance(X, dict) else isinstance(X, pd.DataFrame) and len(X) == 1


def _spelled_classes(labels: np.ndarray, classes: np.ndarray) -> np.ndarray:
    return match_labels(labels, classes).astype(object)


class Estimator(LabelledResults, BaseEstimator):
    """A subclass says how to fit a ``Model``, and which attributes to show of it."""

    stored_parts: ClassVar[tuple[str, ...]] = ("model_",)
    # Whether X is for the base estimators alone, so that it may be anything that they take.
    passes_X_on: ClassVar[bool] = False
    # Whether the fitter takes a raw table, and gives its schema as ``input_schema_``.
    fits_schema: ClassVar[bool] = False
    model_: Model
    input_schema_: Schema
    preprocessing_: Preprocessing
    fingerprint_: str

    def fitter(self) -> Fitter:
        """Check the arguments, and give the function that fits ``stored_parts``."""
        raise NotImplementedError

    def smooths(self) -> bool:
        """Whether the answers are sums over calibration rows."""
        return False

    def shown_attributes(self) -> dict[str, Any]:
        """The fitted attributes that follow from ``stored_parts``."""
        return {}

    def fit_data(
        self,
        data: FitData,
        preprocessing: Preprocessing | None = None,
        schema: Schema | None = None,
    ) -> Self:
        """Fit as a whole: a failure changes nothing.

        A command passes a raw table, with the ``schema`` and ``preprocessing`` that it fitted.
        """
        if preprocessing and schema and not self.fits_schema:
            data = replace(data, X=preprocessing.apply(schema, as_table(data.X), data.numbers))
        params = self.get_params(deep=False)
        settings = {name: params[name] for name in params.keys() - _WITHOUT_EFFECT_ON_RESULTS}
        # Taken first, since the fitter draws from a RandomState.
        known_by = data.checkpoint and settings_fingerprints(type(self).__name__, settings)
        fitter, tables = self.fitter(), flattened(data).opened()
        check_form(self, tables.whole.X, has_members=tables.whole.P is None)
        fresh = type(self)(**params)
        record_columns(
            fresh, with_text_names(tables.whole.X) if self.fits_schema else tables.whole.X
        )
        if self.fits_schema:
            tables = replace(tables, schema=schema)
        elif part := tables.calibration:
            tables = replace(tables, calibration=replace(part, X=matched_columns(fresh, part.X)))
        with self.showing_progress(), ExitStack() as stack:
            tables = weighted(tables, params.get("class_weight"))
            tables = tables.with_parts(
                partial(logged, offset=preprocessing.log_offset if preprocessing else None)
            )
            if known_by:
                state = params.get("random_state")
                check_checkpoint(where := Location.of(data.checkpoint))
                known_by |= data_fingerprints(tables)
                seed = stack.enter_context(checkpoint_of(where, known_by, state))
                if state is None:
                    fitter = type(self)(**params | {"random_state": seed}).fitter()
            set_attributes(fresh, fitter(tables))
        if preprocessing and schema:
            fresh.preprocessing_, fresh.input_schema_ = preprocessing, schema
        set_attributes(fresh, fresh.shown_attributes())
        settings |= {"class": type(self).__name__, "classes": fresh.model_.classes}
        fresh.fingerprint_ = settings_fingerprint(settings)
        return self.take_over(fresh)

    def showing_progress(self) -> AbstractContextManager[Any]:
        """A context in which work reports its progress, if ``verbose`` asks for that."""
        wanted = getattr(self, "verbose", 0) and listener.get() is None
        return reporting_to(Lines(partial(print, file=sys.stderr))) if wanted else nullcontext()

    def take_over(self, other: "Estimator") -> Self:
        """Replace the fitted attributes by another estimator's."""
        fitted = {name: value for name, value in vars(other).items() if name.endswith("_")}
        kept = {name: value for name, value in vars(self).items() if not name.endswith("_")}
        self.__dict__ = kept | fitted
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return "model_" in vars(self)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = self.passes_X_on
        return tags

    # Queries.

    def fitted_model(self) -> Model:
        """``model_``, with the chunk sizes that the estimator has now."""
        check_is_fitted(self)
        model, chunks = self.model_, self.chunk_settings()
        offset = self.preprocessing_.log_offset if hasattr(self, "preprocessing_") else None
        same = chunks == model.chunks and offset is None
        return model if same else replace(model, chunks=chunks, log_offset=offset)

    def chunk_settings(self) -> ChunkSettings:
        return ChunkSettings.of(self)

    def model_input(self, X: Any, numbers: Rows | None = None) -> Rows:
        """Queries in the form that the model was fitted on. Errors call the rows ``numbers``."""
        rows = as_table(X)
        check_form(self, rows, has_members=not self.fits_schema and self.model_.pool is not None)
        if not hasattr(self, "input_schema_"):
            return matched_columns(self, rows)
        if hasattr(self, "preprocessing_"):
            return self.preprocessing_.apply(self.input_schema_, rows, numbers)
        if not isinstance(rows.like, pd.DataFrame):  # for scikit-learn's own error and warning
            validate_data(self, rows.like, reset=False, skip_check_array=True)
        return self.input_schema_.apply(rows, numbers)

    def model_targets(self, y: Any) -> Rows:
        """Targets for a fitted model. With a schema, a label is the class that it spells."""
        rows, classes = as_column(y), self.model_.classes
        if classes is None or not hasattr(self, "input_schema_"):
            return rows
        if rows.like.dtype.kind in "biuf" and classes.dtype.kind in "biuf":
            return rows
        return rows.map(_spelled_classes, classes, like=np.empty(0, object))

    @property
    def schema_(self) -> pd.DataFrame:
        """How each input column is read. Auto estimators have it, and models that a command made.

        Indexed by the columns' names: the ``kind``, whether it is ``used`` or the ``reason`` why
        not, the share ``missing``, ``min`` and ``max`` or the number of ``categories``, and remarks
        on its ``reading``.
        """
        return self.input_schema_.frame()

    def check(self, X: Any) -> pd.DataFrame:
        """Compare a table's columns with those of the fit, in one streaming pass.

        Parameters
        ----------
        X : table
            Anything that ``predict`` takes.

        Returns
        -------
        DataFrame
            Indexed by the used columns' names: the shares of rows that are ``missing``,
            ``unseen`` (a new category, or a value that cannot be read) or ``out_of_range``; the
            ``drift``, which is the most that the share of any interval or set of categories has
            changed; and ``flagged``, where a change is both large and beyond chance.
        """
        check_is_fitted(self)
        if not hasattr(self, "input_schema_"):
            raise ValueError(
                "check needs a model with a schema: an Auto estimator, or one made by a command."
            )
        rows = as_table(X)
        check_form(self, rows, has_members=False)
        with self.showing_progress():
            return self.input_schema_.check(rows)

    def answer(self, method: Callable[..., Any], X: Any, **arguments: Any) -> Any:
        """A method of ``Model`` on the user's X: NumPy for data in memory, else a Dask array."""
        model = self.fitted_model()
        given = {name: value for name, value in arguments.items() if value is not None}
        if self.fits_schema and _is_one_row(X) and hasattr(self, "input_schema_"):
            table = rows = from_memory(self.input_schema_.code_rows(X))
        else:
            rows = self.model_input(table := as_table(X))
        result = method(model, rows, **given)
        if not isinstance(result, Answers):
            return result
        lazy = not table.eager or not as_table(given.get("pred_X", table), "pred_X").eager
        # A result can be assigned to a Dask DataFrame only if it has the same partitions.
        if isinstance(table.source, da.Array) and hasattr(X, "divisions"):
            return result.delivered(lazy, table.source.chunks[0])
        with self.showing_progress():
            return result.delivered(lazy)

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
            Go on from an earlier call with the same model, method and number of rows: compute only
            the chunks that are missing or whose input has changed. With nothing at ``path``, start
            afresh.
        overwrite : bool, default=False
            Replace an earlier output. Anything else at ``path`` is never replaced.
        **kwargs
            Passed to the method.

        Returns
        -------
        zarr.Array
            The finished output, open for reading.
        """
        with self.showing_progress():
            return predict_to_zarr(self, X, Location.of(path), method, resume, overwrite, kwargs)

    # Storage.

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted model as one directory, which ``kfc_dask.load`` opens.

        A model that is already there stays whole until the new one is, and a second save into the
        same directory waits for this one. The calibration rows are saved too.

        Parameters
        ----------
        path : str or path-like
            A directory or an fsspec URL that every worker can reach.
        """
        check_is_fitted(self)
        self.fitted_model().calibrate()
        save_model(self, Location.of(path))

    def to_state(self) -> dict[str, Any]:
        """What ``save`` stores: the arguments, and the fitted parts."""
        names = (*_COMMON_PARTS, *self.stored_parts)
        parts = {name: getattr(self, name) for name in names if hasattr(self, name)}
        return {"params": self.get_params(deep=False), "parts": parts}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """The estimator that ``to_state`` described."""
        estimator = cls(**state["params"])
        for name in state["parts"]:  # so that a file cannot replace a method
            if name.startswith("_") or not name.endswith("_"):
                raise ValueError(f"{name!r} is not a fitted attribute.")
        set_attributes(estimator, state["parts"])
        if state["parts"]:
            set_attributes(estimator, estimator.shown_attributes())
        return estimator

    def __getstate__(self) -> dict[str, Any]:
        fitted = self.__sklearn_is_fitted__()
        if fitted and self.smooths() and self.model_.calibration.is_on_workers:
            raise TypeError(
                "This model's calibration space is over 256 MB and lives in the workers' memory, "
                "so it cannot be pickled. Fit with store=, or call save(path)."
            )
        return {k: v for k, v in super().__getstate__().items() if k not in _VIEWS_OF_THE_DATA}
