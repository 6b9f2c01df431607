"""The Auto estimators: a raw table in, and every step chosen on held-out rows."""

from functools import partial
from typing import Any, ClassVar, Self

import dask.array as da
import numpy as np
import pandas as pd
from sklearn.base import ClassifierMixin, RegressorMixin, is_classifier
from sklearn.metrics import accuracy_score
from sklearn.utils.validation import check_is_fitted

from kfc_dask.arrays.labels import encode
from kfc_dask.arrays.sampling import draw_seed
from kfc_dask.auto.attributes import shown_attributes
from kfc_dask.auto.fit import fit_auto
from kfc_dask.auto.model import AutoModel
from kfc_dask.auto.settings import EFFORTS, Settings
from kfc_dask.auto.update import retuned, update_auto
from kfc_dask.components.aggregators import LocalCorrection
from kfc_dask.components.objectives import OBJECTIVES
from kfc_dask.components.registry import look_up
from kfc_dask.estimators.base import Fitter, keep_arguments
from kfc_dask.estimators.smoothing import Adapter, SmoothingEstimator, smoother_attributes
from kfc_dask.explain.columns import NO_USUAL_ROWS, importances_of, usual_rows
from kfc_dask.fitting.data import FitData, Tables
from kfc_dask.fitting.recipe import Recipe, recipe_of
from kfc_dask.io.store.models import own_store
from kfc_dask.model.model import Model
from kfc_dask.pool.bagging import NO_FOLD
from kfc_dask.state import stored
from kfc_dask.tuning.folds import Fold

# The kernel smoother of a correction under a learned metric.
_METRIC_SMOOTHER: dict[str, Any] = {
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
_METRIC_SMOOTHER |= {
    f"{name}_params": None for name in ("distance", "kernel", "aggregator", "loss")
}


class AutoCOBRA(SmoothingEstimator):
    """What the regressor and the classifier share."""

    stored_parts: ClassVar = ("model_", "stack_", "summary_")
    fits_schema: ClassVar = True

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
        """Decide the schema, cross-fit the pool, stack it, and add local corrections.

        Parameters
        ----------
        X : pandas, Polars or Dask DataFrame, Arrow table, or array of shape (rows, features)
            Numbers, text, categories, dates and missing values, as they are.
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
        classifies = is_classifier(self)
        return recipe_of(
            self,
            None,
            [("logistic_regression", {"max_iter": 300})] if classifies else ["ridge_cv"],
            soft=classifies,
            aggregator=LocalCorrection(classes=2 if classifies else 0),
            split="shuffle" if self.split is None else self.split,
            **_METRIC_SMOOTHER,
        )

    def settings(self) -> Settings:
        """The arguments, checked."""
        objectives = {"auto": lambda: None, **OBJECTIVES}
        return Settings(
            name=type(self).__name__,
            objective=look_up("objective", objectives, getattr(self, "objective", "auto"))(),
            exposure=getattr(self, "exposure", None),
            effort=look_up("effort", EFFORTS, self.effort),
            columns=self.columns,
            split=self.split,
            estimators=self.estimators,
            smoother=self.recipe(),
        )

    def fitter(self) -> Fitter:
        return partial(fit_auto, self.settings())

    def updated_parts(
        self, model: Model, tables: Tables, keep_last: int | None, retune: bool
    ) -> dict[str, Any]:
        if not isinstance(model, AutoModel):
            return super().updated_parts(model, tables, keep_last, retune)
        model = update_auto(model, tables.whole, keep_last, own_store(self), draw_seed(0))
        if not retune:
            return {"model_": model}
        model, summary = retuned(model, self.settings())
        return {"model_": model, "summary_": summary}

    def shown_attributes(self) -> dict[str, Any]:
        model = self.model_
        if not isinstance(model, AutoModel):  # a stored model that is one kernel smoother
            return super().shown_attributes()
        shown = shown_attributes(model)
        for first in model.combiner.metrics[:1]:
            shown |= smoother_attributes(first.smoother, first.tuning)
        return shown

    @property
    def cv_folds_(self) -> list[Fold]:
        """``(train_idx, eval_idx, fold_id)`` for each fold, indexing the calibration rows.

        They hold the held-out rows that the model keeps, which on a large table are a sample.
        """
        model = self.fitted_model()
        if not isinstance(model, AutoModel):
            return super().cv_folds_
        held_out = model.held_out.gather()
        places = pd.Index(np.asarray(self.row_numbers_)).get_indexer(held_out.number)
        in_a_fold = (places >= 0) & (held_out.fold != NO_FOLD)
        places, folds = places[in_a_fold], held_out.fold[in_a_fold]
        found = []
        for fold in np.unique(folds).tolist():
            judged = np.sort(places[folds == fold])
            learned = np.arange(judged[0]) if model.ordered else np.sort(places[folds != fold])
            found.append(Fold(learned, judged, fold))
        return found

    @property
    def adapter_(self) -> Adapter:
        """``adapter_.transform(D)`` scales distances by ``bandwidth_``."""
        return Adapter((self.bandwidth_,))

    def summary(self) -> pd.DataFrame:
        """What each step earned: the loss of each member, the stack and each correction.

        The rows are held out: no member, neighbourhood or mix saw a row's own target, and in time
        order none saw a later one. A correction's line includes all those above it. The figures
        allow for the gain of averaging the folds' models, and for the weights and widths that were
        tuned on these rows. So the last line estimates the loss on new rows like these.

        Returns
        -------
        DataFrame
            ``rmse`` and ``mae``, with the ``deviance`` of an objective that has one; or ``brier``,
            ``log_loss`` and ``error_rate``. ``vs_best_member`` is the objective's loss over that of
            the best single member.
        """
        check_is_fitted(self)
        return self.summary_.set_index("model")

    def _model_with_usual_rows(self) -> AutoModel:
        if not isinstance(model := self.fitted_model(), AutoModel):
            raise AttributeError(NO_USUAL_ROWS)
        return model

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each input column's share of the absolute Shapley values of usual rows; they sum to one.

        They are in the order of ``feature_names_in_``, and computed at the first use.
        """
        found = importances_of(self._model_with_usual_rows())
        return found.reindex(self.input_schema_.names, fill_value=0.0).to_numpy(copy=True)

    @property
    def usual_rows_(self) -> np.ndarray:
        """The numbers of the rows that ``explain(by="column")`` compares a query with."""
        return usual_rows(self._model_with_usual_rows()).number

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags


@stored()
class AutoCOBRARegressor(RegressorMixin, AutoCOBRA):
    """A stack of boosters, an MLP and a linear model, corrected by the rows near each query.

    It takes a raw table and needs no arguments. Rows are near each other if they share a key, such
    as a shop, and lie close along a column, such as the date; or under a learned metric.

    Parameters
    ----------
    estimators : list, optional
        Replaces the pool. Boosters get categories and missing values as they are, and other
        estimators finite, scaled numbers.
    estimators_params : dict, optional
        Parameters by name, for ``estimators`` or the linear model.
    objective : str, default="auto"
        Or ``"squared_error"``, ``"poisson"``, ``"gamma"``, ``"tweedie"`` or ``"absolute_error"``.
        ``"auto"`` predicts the mean, with a log link where that does better on held-out rows. No
        prediction is negative where no target is.
    exposure : str, optional
        A column of X that multiplies the mean, such as the time insured. It is no feature.
    effort : {"normal", "fast", "best"}, default="normal"
        How large a pool and how long a search. It counts work, so a seeded fit repeats.
    columns : dict, optional
        Kinds by column name, which overrule the schema's: ``"number"``, ``"category"``, ``"date"``,
        ``"time"``, ``"duration"``, ``"boolean"`` or ``"ignore"``.
    split : {"shuffle", "ordered"}, optional
        With ``"ordered"`` the rows are in time order and the queries are later ones: every step is
        judged on periods that follow those that it learned from. The default shuffles, and warns
        if the rows are sorted by a date.
    metric : {"auto", "diagonal", "full"}, default="auto"
        ``"auto"`` takes whichever does best on held-out rows, or no learned metric.
    algorithm : {"auto", "exact", "tree"}, default="auto"
        For the sum under a learned metric. Keyed sums are always exact.
    approx_tol, max_train_rows, query_chunk, calibration_chunk, store, n_jobs, verbose, random_state
        As for ``GradientCOBRA``.
    missing : {"error", "impute"}, default="error"
        For missing predictions of your own ``estimators``. Missing values in X are always taken.

    Attributes
    ----------
    schema_ : DataFrame
        How each column is read.
    neighborhoods_ : DataFrame
        The local corrections: the ``key`` columns, the ``axis`` or learned metric, its ``width``
        (in days for a date), and the share of the held-out loss that it saved as ``gain``.
    objective_ : Objective
        With its ``name``, and whether it ``has_identity_link``.
    stack_ : callable
        The stack without the corrections: ``stack_(prediction_space(X))``. With an exposure, both
        are per unit of it.
    metric_ : DataFrame
        The matrix A of the learned metric, with a column for each dense feature and member. With
        no such metric it shows the neighbourhood of largest gain: infinity for its key, and one
        over the width for its axis.
    metric_kind_ : {"diagonal", "full", "keyed", "none"}
    estimators_, algorithm_, algorithm_reason_, train_rows_, global_mean_, ...
        As for ``GradientCOBRA``.

    Examples
    --------
    >>> homes = pd.DataFrame({"size": range(40, 130), "town": ["Oslo", "Bergen", None] * 30})
    >>> price = 3 * homes["size"] + 50 * (homes["town"] == "Oslo")
    >>> model = AutoCOBRARegressor(random_state=0).fit(homes, price)
    >>> bool(model.score(homes, price) > 0.99)
    True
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
        split: str | None = None,
        missing: str = "error",
        columns: dict[Any, str] | None = None,
        effort: str = "normal",
        objective: str = "auto",
        exposure: Any = None,
    ) -> None:
        keep_arguments(self, locals())


@stored()
class AutoCOBRAClassifier(ClassifierMixin, AutoCOBRA):
    """``AutoCOBRARegressor`` for class labels. Every step minimises the log loss.

    Parameters
    ----------
    class_weight : dict or "balanced", optional
        Multiplies each row's weight by its class's.
    **others
        Those of ``AutoCOBRARegressor``, without ``objective`` and ``exposure``.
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
        split: str | None = None,
        missing: str = "error",
        class_weight: Any = None,
        columns: dict[Any, str] | None = None,
        effort: str = "normal",
    ) -> None:
        keep_arguments(self, locals())

    def predict_proba(self, X: Any) -> np.ndarray | da.Array:
        """Class probabilities in ``classes_`` order, of shape (queries, classes)."""
        return self.answer(Model.predict_proba, X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy. As in ``fit``, a label is the same class under any type that spells it."""
        guesses = np.asarray(self.predict(X))
        truth = self.model_targets(y).gather("scoring")
        codes = (encode(labels, self.classes_) for labels in (truth, guesses))
        return float(accuracy_score(*codes, sample_weight=sample_weight))
