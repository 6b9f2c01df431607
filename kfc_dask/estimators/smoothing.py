"""What the estimators that average calibration rows share: their methods and attributes."""

import math
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any, Self

import dask.array as da
import numpy as np
import pandas as pd
from sklearn.utils import check_scalar

from kfc_dask.arrays.pairwise import pairwise_matrix
from kfc_dask.arrays.rows import Rows
from kfc_dask.cobra.fit import fit_smoothing
from kfc_dask.components.weighting import Weighting
from kfc_dask.engines.tree.engine import TreeEngine
from kfc_dask.estimators.base import Estimator, Fitter, copy_of, set_attributes
from kfc_dask.estimators.methods import KernelMethods
from kfc_dask.fitting.data import FitData, Tables, flattened
from kfc_dask.fitting.recipe import Recipe
from kfc_dask.fitting.targets import logged
from kfc_dask.fitting.updating import checked_update, update_model
from kfc_dask.io.store.models import own_store
from kfc_dask.io.store.writers import turn_of
from kfc_dask.model.model import Model, Tuning
from kfc_dask.smoother.embedding import LearnedMetric
from kfc_dask.smoother.smoother import Smoother
from kfc_dask.tuning.folds import Fold, list_folds
from kfc_dask.tuning.search import tied


@dataclass(frozen=True)
class Adapter:
    """The fitted scaling of distances: h D, or alpha D_X + beta D_P."""

    scales: tuple[float, ...]

    def transform(self, *distances: Any) -> Any:
        """The scaled distance that the kernel is applied to."""
        return sum(scale * matrix for scale, matrix in zip(self.scales, distances, strict=True))


def _tuning_attributes(tuning: Tuning) -> dict[str, Any]:
    search = tuning.search
    history = dict(zip(tuning.names, search.candidates.T, strict=True))
    scores, chosen = tied(search.scores), {}
    if len(tuning.names) == 1:
        chosen = {"bandwidth": float(search.candidates[search.best, 0])}
    outputs = {
        "method": search.method,
        "score": float(scores[search.best]),
        "evaluations": 0 if search.method == "fixed" else len(scores),
        "history": pd.DataFrame(history | {"score": scores}),
    }
    shown = {"n_iter_": search.steps, "loss_": tuning.loss, "algorithm_reason_": tuning.why_exact}
    shown |= {f"{name}_": value for name, value in chosen.items()}
    return shown | {"optimization_outputs_": outputs | chosen}


def smoother_attributes(smoother: Smoother, tuning: Tuning) -> dict[str, Any]:
    """The fitted attributes that describe a kernel smoother."""
    tree = smoother.engine if isinstance(smoother.engine, TreeEngine) else None
    shown = _tuning_attributes(tuning) | {
        "distance_": smoother.weighting.distance,
        "kernel_": smoother.weighting.kernel,
        "dtype_": smoother.weighting.dtype,
        "aggregator_": smoother.aggregator,
        "algorithm_": "tree" if tree else "exact",
        "approximation_error_": tree.rms_error if tree else 0.0,
        "approximation_max_error_": tree.worst_error if tree else 0.0,
        "metric_kind_": "fixed",
    }
    if isinstance(metric := smoother.embedding.projection, LearnedMetric):
        shown["metric_"] = pd.DataFrame(metric.matrix, columns=metric.names)
        shown["metric_kind_"] = metric.kind
    return shown


class SmoothingEstimator(KernelMethods, Estimator):
    """Predictions, then distance, kernel and aggregation."""

    def smooths(self) -> bool:
        return True

    def recipe(self) -> Recipe:
        """The arguments, checked."""
        raise NotImplementedError

    def fitter(self) -> Fitter:
        return partial(fit_smoothing, self.recipe())

    def fit(
        self,
        X: Any,
        y: Any,
        X_l: Any = None,
        y_l: Any = None,
        split_ratio: float = 0.5,
        overlap: float = 0.0,
        *,
        as_predictions: bool = False,
        sample_weight: Any = None,
        groups: Any = None,
        row_ids: Any = None,
        checkpoint: Any = None,
    ) -> Self:
        """Fit the base estimators, build the calibration space and tune the kernel.

        Parameters
        ----------
        X : array-like, Dask collection or Zarr array of shape (rows, features)
            The inputs, or with ``as_predictions`` the base models' predictions.
        y : array-like, Dask collection or Zarr array of shape (rows,)
            The targets.
        X_l, y_l : optional
            The calibration rows. All of ``X`` and ``y`` then train the base estimators.
        split_ratio : float, default=0.5
            The share of a seeded shuffle that trains the base estimators; the rest calibrates.
            It may be 0 if they are all frozen.
        overlap : float, default=0.0
            The share of rows that does both.
        as_predictions : bool, default=False
            ``X`` is the prediction matrix, here and in ``predict``; nothing is trained.
        sample_weight : array-like, Dask collection or Zarr array of shape (rows,), optional
            How much each row counts, at every stage. Only ratios matter, and a row of weight zero
            is absent.
        groups : array-like, Dask collection or Zarr array of shape (rows,), optional
            Rows with one label stay together in every split and fold. With ``X_l``, this and
            ``sample_weight`` have the values for ``X`` and then those for ``X_l``.
        row_ids : array-like, Dask collection or Zarr array of shape (rows,), optional
            Your own labels for the rows, or for those of ``X_l``. They are saved as ``row_ids_``.
        checkpoint : str or path-like, optional
            A folder that every worker can reach. Finished stages are kept there, and the same call
            goes on from them. Other data or settings are an error. It holds pickles, so use only
            a folder that you wrote.

        Returns
        -------
        self
        """
        data = FitData(
            X,
            y,
            X_l,
            y_l,
            split_ratio,
            overlap,
            as_predictions=as_predictions,
            sample_weight=sample_weight,
            groups=groups,
            row_ids=row_ids,
            checkpoint=checkpoint,
        )
        return self.fit_data(data)

    def fit_data(self, data: FitData, *arguments: Any, **keywords: Any) -> Self:
        """In time order, periods that are dates or numbers are the rows' times."""
        if getattr(self, "split", None) == "ordered":
            data = flattened(data).with_groups_as_times(if_ascending=True)
        return super().fit_data(data, *arguments, **keywords)

    def update(
        self,
        X: Any,
        y: Any,
        *,
        sample_weight: Any = None,
        groups: Any = None,
        row_ids: Any = None,
        keep_last: int | None = None,
        retune: bool = False,
        pred_features: Any = None,
    ) -> Self:
        """Add calibration rows without a new fit. Members, scaling and metric stay.

        Intervals are calibrated again at their next use. A failure leaves the model as it was, and
        threads that update one model take turns. These are refused: the very rows of the last
        update, an id that the model has, a wild target, and weights on another scale.

        Parameters
        ----------
        X, y : array-like, Dask collection or Zarr array
            New rows with the columns of ``fit``. Their numbers go on from the last, and a new
            class joins ``classes_``.
        sample_weight, groups, row_ids : optional
            As for ``fit``. Weights are in the unit of the fit's, and 1 by default.
        keep_last : int, optional
            Drop all but this many of the latest calibration rows: by their times if the model
            has them, and else by their arrival. The next ``save`` removes them from its folder.
        retune : bool, default=False
            Choose the bandwidth again, and grow a tree anew. This reads all rows.
        pred_features : optional
            For MixCOBRA, as in its ``fit``.

        Returns
        -------
        self
        """
        data = FitData(
            X,
            y,
            pred_features=pred_features,
            sample_weight=sample_weight,
            groups=groups,
            row_ids=row_ids,
        )
        return self.update_data(data, keep_last, retune)

    def update_data(self, data: FitData, keep_last: int | None, retune: bool) -> Self:
        """``update``, for rows that may know their numbers and times."""
        if keep_last is not None:
            check_scalar(keep_last, "keep_last", Integral, min_val=1)
            keep_last = int(keep_last)  # a NumPy integer would reach the saved sizes
        with turn_of(self), self.showing_progress():
            model, data = self.fitted_model(), flattened(data)
            bookkeeping, before = model.bookkeeping, model.calibration
            assert bookkeeping is not None
            data = data.with_groups_as_times() if bookkeeping.groups_are_times else data
            X = self.model_input(data.X, data.numbers)
            y = None if data.y is None else self.model_targets(data.y)
            tables = replace(data, X=X, y=y).opened()
            tables = tables.with_parts(partial(logged, offset=model.log_offset))
            tables = checked_update(tables, model)
            parts = self.updated_parts(model, tables, keep_last, retune)
            dropped_rows = len(before) + len(tables.whole.y) > (keep_last or math.inf)
            bookkeeping = bookkeeping.after(tables.bookkeeping, dropped_rows)
            fresh = copy_of(self)
            set_attributes(fresh, parts)
            fresh.model_ = replace(fresh.model_, bookkeeping=bookkeeping, log_offset=None)
            for outdated in ("X_l_", "former_identity_"):
                vars(fresh).pop(outdated, None)
            set_attributes(fresh, fresh.shown_attributes())
            return self.take_over(fresh)

    def updated_parts(
        self, model: Model, tables: Tables, keep_last: int | None, retune: bool
    ) -> dict[str, Any]:
        """The stored parts that these checked rows change. The caller counts the rows."""
        recipe = self.recipe() if retune else None
        return {"model_": update_model(model, tables, keep_last, own_store(self), recipe)}

    def predict(self, X: Any, bandwidth: float | None = None) -> np.ndarray | da.Array:
        """Aggregate the targets of the calibration rows that the models predicted alike.

        Parameters
        ----------
        X : array-like, Dask collection or Zarr array of shape (queries, features)
            The queries; their predictions if the model was fitted with ``as_predictions``.
        bandwidth : float, optional
            Used instead of ``bandwidth_`` for this call.

        Returns
        -------
        ndarray or dask.array.Array of shape (queries,)
            Lazy for Dask and Zarr input.
        """
        return self.answer(Model.predict, X, bandwidth=bandwidth)

    def prediction_space(self, X: Any) -> np.ndarray | da.Array:
        """The base estimators' predictions, unscaled, with columns in ``estimators_`` order.

        Parameters
        ----------
        X : array-like, Dask collection or Zarr array of shape (queries, features)

        Returns
        -------
        ndarray or dask.array.Array of shape (queries, estimators)
        """
        return self.answer(Model.prediction_space, X)

    _load_predictions = prediction_space

    def distances(self, X: Any, *, chunks: Any = "auto") -> da.Array:
        """The distance from each query to each calibration row, before the bandwidth.

        Parameters
        ----------
        X : array-like, Dask collection or Zarr array of shape (queries, features)
        chunks : "auto", int or pair, default="auto"
            The shape of a block; ``"auto"`` keeps each under 64 MB.

        Returns
        -------
        dask.array.Array of shape (queries, calibration rows)
        """
        return self.answer(Model.distances, X, chunks=chunks)

    def kernel_weights(self, X: Any, *, chunks: Any = "auto", **overrides: Any) -> da.Array:
        """The weight of each calibration row for each query, not normalised.

        Parameters
        ----------
        X : array-like, Dask collection or Zarr array of shape (queries, features)
        chunks : "auto", int or pair, default="auto"
            The shape of a block; ``"auto"`` keeps each under 64 MB.
        **overrides
            The other arguments of ``predict``.

        Returns
        -------
        dask.array.Array of shape (queries, calibration rows)
        """
        return self.answer(Model.kernel_weights, X, chunks=chunks, **overrides)

    # The fitted attributes are views of `model_`. The big ones are made on demand.

    def shown_attributes(self) -> dict[str, Any]:
        model, smoother = self.model_, self.model_.smoother
        learned = smoother.aggregator.learned
        assert model.tuning is not None
        shown = smoother_attributes(smoother, model.tuning) | {
            "as_predictions_": not (model.pool or model.needs_P),
            "store_path_": model.store_path,
        }
        if model.pool:
            shown["estimators_"] = list(model.pool.members.values())
            shown["train_rows_"] = model.pool.train_rows
        if model.classes is None:
            return shown | {"global_mean_": float(learned[0])}
        majority = model.classes[learned.argmax()]
        return shown | {"classes_": model.classes, "global_majority_class_": majority}

    def calibration_view(self, rows: Rows) -> np.ndarray | da.Array:
        """Part of the calibration set as an attribute: lazy unless ``fit`` got data in memory."""
        return rows.to_dask() if self.model_.lazy_views else np.array(rows.gather())

    def calibration_points(self, columns: slice = slice(None)) -> Rows:
        """Columns of the calibration rows' points."""
        return self.fitted_model().smoother.calibration.points(columns)

    def calibration_distances(self, columns: slice = slice(None)) -> da.Array:
        """The lazy distances among the calibration rows, over some of their columns."""
        points = self.calibration_points(columns)
        plain = Weighting(self.distance_, self.kernel_)
        return pairwise_matrix(plain.matrix, points, points, "auto", "distance")

    @property
    def y_l_(self) -> np.ndarray | da.Array:
        """The calibration targets."""
        return self.calibration_view(self.fitted_model().targets())

    @property
    def cv_folds_(self) -> list[Fold]:
        """``(train_idx, eval_idx, fold_id)`` for each fold, indexing the calibration rows."""
        smoother = self.fitted_model().smoother
        return list_folds(smoother.calibration.column("fold").gather(), smoother.holdout.splits)

    @property
    def row_numbers_(self) -> np.ndarray | da.Array:
        """Each calibration row's number among the rows given to ``fit`` and ``update``."""
        return self.calibration_view(self.fitted_model().calibration.column("number"))

    @property
    def row_ids_(self) -> np.ndarray | da.Array:
        """Each calibration row's label from ``row_ids``, or else its number."""
        return self.calibration_view(self.fitted_model().calibration.ids())

    @property
    def adapter_(self) -> Adapter:
        """``adapter_.transform(D)`` scales distances by the fitted parameters."""
        return Adapter(self.fitted_model().smoother.weighting.scales)
