"""Public methods that several estimators have. Each hands its call to the fitted ``Model``."""

from collections.abc import Callable
from typing import Any

import dask
import dask.array as da
import numpy as np
import pandas as pd
from sklearn.base import is_classifier, is_regressor
from sklearn.utils.metaestimators import available_if

from kfc_dask.arrays.inputs import as_table
from kfc_dask.arrays.rows import Rows
from kfc_dask.auto.model import AutoModel
from kfc_dask.components.registry import look_up
from kfc_dask.explain.columns import NO_USUAL_ROWS, explain_by_column, shapley_column_types
from kfc_dask.explain.neighborhoods import explain_by_neighborhood, neighborhood_column_types
from kfc_dask.explain.rows import column_types, explain_by_row
from kfc_dask.model.model import Model
from kfc_dask.schema.names import match_labels
from kfc_dask.schema.schema import Schema
from kfc_dask.smoother.smoother import check_neighbor_count


def has_calibration_rows(estimator: Any) -> bool:
    return estimator.smooths()


def _has_intervals(estimator: Any) -> bool:
    return is_regressor(estimator) and estimator.smooths()


def _has_sets(estimator: Any) -> bool:
    return is_classifier(estimator) and estimator.smooths()


def _place_of(label: Any, classes: np.ndarray | None) -> int | None:
    """The place in ``classes`` of the class that a label spells."""
    if label is None:
        return None
    if classes is None:
        raise ValueError("label names a class, and this model is a regressor.")
    (found,) = match_labels(np.array([label], object), classes).tolist()
    if found not in (known := classes.tolist()):
        raise ValueError(f"label must be one of the classes {known}, got {label!r}.")
    return known.index(found)


class KernelMethods:
    """What the kernel weights tell beside the prediction, where the estimator ``smooths``."""

    answer: Callable[..., Any]
    fitted_model: Callable[[], Model]
    model_input: Callable[..., Rows]
    input_schema_: Schema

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
            among equals earliest first. Where too few rows share a query's key, the rest are -1.
        shares : ndarray or dask.array.Array of shape (queries, k)
            Their shares of the total weight; zero where the fallback answered.
        """
        both = self.answer(Model.neighbors, X, k=k, **overrides)
        return both[:, :k].astype(np.int64), both[:, k:]

    @available_if(has_calibration_rows)
    def explain(
        self, X: Any, k: int = 10, *, by: str = "row", label: Any = None, pred_X: Any = None
    ) -> Any:
        """The parts that add up to each prediction, or to the probability of a class.

        Parameters
        ----------
        X : array-like, Dask collection or Zarr array of shape (queries, features)
        k : int, default=10
            The nearest rows of each neighbourhood that are listed one by one; at most 1,000.
        by : {"row", "column"}, default="row"
            ``"row"`` gives the members and the calibration rows. ``"column"``, for the Auto
            estimators, gives each input column's Shapley value in the whole model, against the
            ``usual_rows_``. Its first call predicts some variants of those, even for lazy input.
        label : optional
            The class whose probability is explained. By default it is the predicted one, but by
            column the second of two.
        pred_X : optional
            For MixCOBRA, as in its ``predict``.

        Returns
        -------
        DataFrame
            A Dask DataFrame for lazy input. ``query`` is the position in X, and ``contribution`` is
            how far a ``part`` moves the answer. A classifier adds the ``label``.

            By column, a part is the ``intercept`` or a ``column`` with its ``name`` and ``value``.

            By row, it is the ``intercept``, a ``member`` of the stack, a ``neighbor``, or
            ``others`` for all other rows together. ``name`` is a member's name, or a row's id or
            number. Rows also have their ``share`` of the weight, and their ``target``. An Auto
            estimator names their ``neighborhood``, and says in a ``note`` why one lists no row.
        """
        model, table = self.fitted_model(), as_table(X)
        rows = self.model_input(table)
        column = _place_of(label, model.classes)
        check_neighbor_count(k)
        if pred_X is not None:
            model.queries(rows, pred_X)  # refuses it where the model takes none
        if look_up("kind of explanation", {"row": False, "column": True}, by):
            if not isinstance(model, AutoModel):
                raise ValueError(NO_USUAL_ROWS)
            parts = explain_by_column(model, self.input_schema_, table, rows, column)
            types = shapley_column_types(model.classes)
        elif isinstance(model, AutoModel):
            parts = explain_by_neighborhood(model, rows, k, column)
            types = neighborhood_column_types(model.classes)
        else:
            members = model.member_names(getattr(self, "feature_names_in_", ()))
            parts = explain_by_row(model, rows, k, column, members, pred_X)
            types = column_types(model.classes)
        if table.eager and (pred_X is None or as_table(pred_X, "pred_X").eager):
            return pd.concat(parts.blocks("explaining"))
        import dask.dataframe as dd  # slow to import, and workers need it only with such input

        with dask.config.set({"dataframe.convert-string": False}):  # row numbers stay numbers
            blocks = parts.array().to_delayed(optimize_graph=False).tolist()
            return dd.from_delayed(blocks, pd.DataFrame(columns=list(types)).astype(types))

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
        self, X: Any, coverage: float = 0.9, method: str | None = None, *, pred_X: Any = None
    ) -> np.ndarray | da.Array:
        """Bounds that hold the target with about this probability.

        They are calibrated on held-out rows, so the coverage holds on average over queries like
        those, and not for each query. They stop at a floor or cap that many targets lie on, and at
        zero where no target is negative.

        Parameters
        ----------
        X : array-like, Dask collection or Zarr array of shape (queries, features)
        coverage : float, default=0.9
        method : {"spread", "quantile"}, optional
            ``"spread"`` is the prediction plus and minus a multiple of the query's expected error.
            ``"quantile"`` calibrates each tail of the distribution of ``predict_quantiles`` on its
            own, so it follows a skewed target. That is the Auto regressor's default, and
            ``"spread"`` the others'.
        pred_X : optional
            For MixCOBRA, as in its ``predict``.

        Returns
        -------
        ndarray or dask.array.Array of shape (queries, 2)
            The lower and the upper bound.
        """
        how = {"coverage": coverage, "interval_method": method, "pred_X": pred_X}
        return self.answer(Model.predict_interval, X, **how)

    @available_if(_has_intervals)
    def predict_quantiles(
        self, X: Any, quantiles: Any, *, pred_X: Any = None
    ) -> np.ndarray | da.Array:
        """Quantiles of each query's distribution. They never cross.

        The Auto regressor learns the size and the shape of its errors from held-out rows. The
        others take the kernel-weighted histogram of the neighbours' targets, or of their residuals
        around a stack. The first call does that work, even for lazy input, and ``save`` keeps it.

        Parameters
        ----------
        X : array-like, Dask collection or Zarr array of shape (queries, features)
        quantiles : list of float
            Up to 1,000 levels between 0 and 1, in any order.
        pred_X : optional
            For MixCOBRA, as in its ``predict``.

        Returns
        -------
        ndarray or dask.array.Array of shape (queries, len(quantiles))
        """
        return self.answer(Model.predict_quantiles, X, quantiles=quantiles, pred_X=pred_X)

    @available_if(_has_sets)
    def predict_set(
        self, X: Any, coverage: float = 0.9, per_class: bool = True
    ) -> np.ndarray | da.Array:
        """A set of classes that holds the true one with about this probability.

        A class is in the set if it is as likely as held-out rows' true classes mostly were. No set
        is empty: where no class is that likely, it has the likeliest.

        Parameters
        ----------
        X : array-like, Dask collection or Zarr array of shape (queries, features)
        coverage : float, default=0.9
        per_class : bool, default=True
            The coverage holds within each class, and a class with too few rows to calibrate is in
            every set. Otherwise it holds over all rows, and a rare class may never be in a set.

        Returns
        -------
        ndarray or dask.array.Array of bool, of shape (queries, classes)
            In ``classes_`` order.
        """
        return self.answer(Model.predict_set, X, coverage=coverage, per_class=per_class)
