"""The Auto estimators: MixCOBRA on a raw table, with the settings that win."""

from functools import partial
from typing import Any, ClassVar, Self

import dask.array as da
import numpy as np
import pandas as pd
from sklearn.base import ClassifierMixin, RegressorMixin, is_classifier
from sklearn.utils.validation import check_is_fitted

from kfc_dask.auto.fit import fit_auto
from kfc_dask.components.aggregators import LocalCorrection
from kfc_dask.components.registry import look_up
from kfc_dask.estimators.base import Fitter, keep_arguments
from kfc_dask.estimators.smoothing import SmoothingEstimator
from kfc_dask.fitting.data import FitData
from kfc_dask.fitting.recipe import Recipe, recipe_of
from kfc_dask.model.model import Model
from kfc_dask.state import stored

_SETTINGS: dict[str, Any] = {
    "distance": "euclidean",
    "kernel": "rbf",
    "loss": "mse",
    "optimizer": "auto",
    "min_weight": 1e-300,
    "max_iter": 1,
    # Many folds, so that a held-out row has nearly all the neighbours that a query has.
    "n_cv": 20,
    "max_validation_rows": 10_000,
} | dict.fromkeys(["cv", "max_calibration_rows", "bandwidth_list", "optimizer_params"])
_SETTINGS |= {f"{name}_params": None for name in ("distance", "kernel", "aggregator", "loss")}


class AutoCOBRA(SmoothingEstimator):
    stored_parts: ClassVar = ("model_", "stack_", "summary_")
    fits_schema: ClassVar = True

    def __init__(
        self,
        estimators: Any = None,
        *,
        estimators_params: dict[str, Any] | None = None,
        metric: str = "auto",
        algorithm: str = "auto",
        approx_tol: float = 0.01,
        max_train_rows: Any = "auto",
        query_chunk: int | str = "auto",
        calibration_chunk: int | str = "auto",
        store: Any = None,
        n_jobs: int | None = None,
        verbose: int = 0,
        random_state: Any = None,
        split: str = "shuffle",
        missing: str = "error",
        columns: dict[Any, str] | None = None,
    ) -> None:
        keep_arguments(self, locals())

    def fit(  # type: ignore[override]
        self,
        X: Any,
        y: Any,
        X_l: Any = None,
        y_l: Any = None,
        *,
        sample_weight: Any = None,
        groups: Any = None,
        row_ids: Any = None,
        checkpoint: Any = None,
    ) -> Self:
        """Prepare the columns, cross-fit the pool, stack it, and learn the local correction.

        Parameters
        ----------
        X : pandas, Polars or Dask DataFrame, or array of shape (rows, features)
            Numbers, text, categories, dates and gaps, as they are.
        y : array-like, Dask collection or Zarr array of shape (rows,)
        X_l, y_l : optional
            The calibration rows. By default all rows calibrate, predicted out of fold.
        sample_weight, groups, row_ids, checkpoint : optional
            As for ``GradientCOBRA.fit``.

        Returns
        -------
        self
        """
        rows = {"sample_weight": sample_weight, "groups": groups, "row_ids": row_ids}
        return self.fit_data(FitData(X, y, X_l, y_l, **rows, checkpoint=checkpoint))

    def recipe(self) -> Recipe:
        look_up("metric", dict.fromkeys(["diagonal", "full", "auto"]), self.metric)
        linear = (
            [("logistic_regression", {"max_iter": 300})] if is_classifier(self) else ["ridge_cv"]
        )
        correction = LocalCorrection(classes=2 if is_classifier(self) else 0)
        soft = is_classifier(self)
        return recipe_of(self, None, linear, soft=soft, aggregator=correction, **_SETTINGS)

    def fitter(self) -> Fitter:
        with_own, name = self.estimators is None, type(self).__name__
        return partial(fit_auto, self.recipe(), with_own, name, self.columns)

    def summary(self) -> pd.DataFrame:
        """What each step earned: the loss of each member, the stack and the whole model.

        The rows are up to 3,000 that the members predicted out of fold and that the metric's
        descent left out. They chose its checkpoint, and queries get the folds' mean, so
        the figures compare the steps and are no test score.

        Returns
        -------
        DataFrame
            ``rmse`` and ``mae``, or ``brier``, ``log_loss`` and ``error_rate``.
        """
        check_is_fitted(self)
        return self.summary_.set_index("model")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags


@stored()
class AutoCOBRARegressor(RegressorMixin, AutoCOBRA):
    """A boosted pool, plus the kernel mean of its residuals under a learned metric.

    It takes a raw table and needs no arguments.

    Parameters
    ----------
    estimators : list, optional
        Replaces the pool, which is LightGBM, a small neural network and a linear model. Boosters
        get categories and gaps as they are, and other estimators finite, scaled numbers.
    estimators_params : dict, optional
        Parameters by name, for ``estimators`` or the linear model.
    metric : {"auto", "diagonal", "full"}, default="auto"
        ``"auto"`` takes whichever does best on held-out rows, or no local correction.
    algorithm : {"auto", "exact", "tree"}, default="auto"
    approx_tol, max_train_rows, query_chunk, calibration_chunk, store, n_jobs, verbose, random_state
        As for ``GradientCOBRA``.
    split : {"shuffle", "ordered"}, default="shuffle"
        With ``"ordered"`` the rows are in time order. Each fifth of them is predicted by members
        that learned from the earlier ones, and queries by members that learned from all.
    missing : {"error", "impute"}, default="error"
        For gaps in the predictions of your own ``estimators``. Gaps in X are always taken.
    columns : dict, optional
        Kinds by column name, which overrule what the values show: ``"number"``, ``"category"``,
        ``"date"``, ``"time"``, ``"duration"``, ``"boolean"`` or ``"ignore"``.

    Attributes
    ----------
    schema_ : DataFrame
        How each column is read, and why any is left out.
    metric_ : DataFrame
        The matrix A, with a column for each prepared feature and member.
    metric_kind_ : {"diagonal", "full", "none"}
    stack_ : callable
        The stack without the local correction: ``stack_(prediction_space(X))``.
    algorithm_, algorithm_reason_, train_rows_, global_mean_, ...
        As for ``GradientCOBRA``.

    Examples
    --------
    >>> homes = pd.DataFrame({"size": [*range(40, 130, 2)] * 2})
    >>> homes["town"] = ["Oslo", "Bergen", None] * 30
    >>> price = 3 * homes["size"] + 50 * (homes["town"] == "Oslo")
    >>> model = AutoCOBRARegressor(random_state=0).fit(homes, price)
    >>> bool(model.score(homes, price) > 0.99)
    True
    """


@stored()
class AutoCOBRAClassifier(ClassifierMixin, AutoCOBRA):
    """``AutoCOBRARegressor`` for class labels, with the same arguments and ``class_weight``.

    The stack is a logistic regression on the members' log probabilities, and a residual is a
    class's indicator less its probability.
    """

    def __init__(
        self,
        estimators: Any = None,
        *,
        estimators_params: dict[str, Any] | None = None,
        metric: str = "auto",
        algorithm: str = "auto",
        approx_tol: float = 0.01,
        max_train_rows: Any = "auto",
        query_chunk: int | str = "auto",
        calibration_chunk: int | str = "auto",
        store: Any = None,
        n_jobs: int | None = None,
        verbose: int = 0,
        random_state: Any = None,
        split: str = "shuffle",
        missing: str = "error",
        class_weight: Any = None,
        columns: dict[Any, str] | None = None,
    ) -> None:
        keep_arguments(self, locals())

    def predict_proba(self, X: Any) -> np.ndarray | da.Array:
        """Class probabilities in ``classes_`` order, of shape (queries, classes)."""
        return self.answer(Model.predict_proba, X)
