"""MixCOBRA: a kernel mean over the input space and the prediction space together."""

from functools import partial
from typing import Any, Self

import dask.array as da
import numpy as np
from sklearn.base import RegressorMixin

from kfc_dask.arrays.numbers import column_labels
from kfc_dask.estimators.base import keep_arguments
from kfc_dask.estimators.smoothing import SmoothingEstimator
from kfc_dask.fitting.data import FitData
from kfc_dask.fitting.recipe import Candidates, EmbeddingData, Recipe, check_candidates, recipe_of
from kfc_dask.model.model import Model
from kfc_dask.smoother.embedding import Embedding, Space, scale_for
from kfc_dask.state import stored

DEFAULT_POOL = [
    "linear_regression",
    "ridge",
    "lasso",
    "k_neighbors_regressor",
    "random_forest_regressor",
    "svr",
]


@stored()
class MixCOBRARegressor(RegressorMixin, SmoothingEstimator):
    """Average the targets of the calibration rows that are alike in inputs and in predictions.

    A row's weight is ``K(alpha * D_X + beta * D_P)``, or with ``one_parameter`` ``K(h * D)`` on
    the two scaled spaces side by side. The inputs must be numeric and finite.

    Parameters
    ----------
    estimators : list, optional
        As for ``GradientCOBRA``. The default pool has ``ridge`` and ``lasso`` without their
        cross-validation.
    alpha_list, beta_list : array-like, optional
        The candidates, zero or more; every pair is scored. With ``one_parameter``, ``alpha_list``
        holds those for h. By default the data places them, and alpha = 0 is among them.
    norm_constant_x, norm_constant_y : float, optional
        Replace 5 and 50 in the scales ``5 / (max|X| * M)`` and ``50 / (max|y| * M)``.
    one_parameter : bool, default=False
        Use one distance and one bandwidth.
    **others
        The other arguments are those of ``GradientCOBRA``.

    Attributes
    ----------
    alpha_, beta_ : float
        With ``one_parameter`` both are ``bandwidth_``.
    optimization_outputs_ : dict
        ``method``, ``score``, ``evaluations``, ``history`` and ``params``.
    normalize_constant_x_, normalize_constant_y_ : float
    X_l_norm_, Y_l_norm_, mix_features_ : array
        The calibration rows' scaled inputs, scaled predictions, and the two side by side.
    distance_matrix_x_, distance_matrix_y_, distance_matrix_mix_ : dask.array.Array

    Examples
    --------
    >>> from sklearn.datasets import make_friedman1
    >>> X, y = make_friedman1(400, random_state=0)
    >>> model = MixCOBRARegressor(["ridge", "svr"], random_state=0).fit(X, y)
    >>> model.predict(X[:3], alpha=0.0).shape
    (3,)
    """

    def __init__(
        self,
        estimators: Any = None,
        *,
        estimators_params: dict[str, Any] | None = None,
        distance: Any = "euclidean",
        distance_params: dict[str, Any] | None = None,
        kernel: Any = "rbf",
        kernel_params: dict[str, Any] | None = None,
        aggregator: Any = "weighted_mean",
        aggregator_params: dict[str, Any] | None = None,
        loss: Any = "mse",
        loss_params: dict[str, Any] | None = None,
        opt_method: str = "grid",
        optimizer: str = "auto",
        optimizer_params: dict[str, Any] | None = None,
        alpha_list: Any = None,
        beta_list: Any = None,
        one_parameter: bool = False,
        learning_rate: float = 0.1,
        max_iter: int = 300,
        n_cv: int = 5,
        cv: Any = None,
        norm_constant_x: float | None = None,
        norm_constant_y: float | None = None,
        cross_fit: int | None = None,
        min_weight: float = 1e-300,
        dtype: Any = "float64",
        max_train_rows: Any = "auto",
        max_calibration_rows: int | None = None,
        max_validation_rows: int | None = 10_000,
        query_chunk: int | str = "auto",
        calibration_chunk: int | str = "auto",
        store: Any = None,
        n_jobs: int | None = None,
        random_state: Any = None,
        metric: str = "fixed",
        verbose: int = 0,
        split: str = "shuffle",
        missing: str = "error",
        algorithm: str = "exact",
        approx_tol: float = 0.01,
    ) -> None:
        keep_arguments(self, locals())

    def fit(
        self,
        X: Any,
        y: Any,
        X_l: Any = None,
        y_l: Any = None,
        split_ratio: float = 0.5,
        overlap: float = 0.0,
        pred_features: Any = None,
        *,
        as_predictions: bool = False,
        sample_weight: Any = None,
        groups: Any = None,
        row_ids: Any = None,
        checkpoint: Any = None,
    ) -> Self:
        """Fit the base estimators, build both spaces and tune the kernel.

        Parameters
        ----------
        X, y, X_l, y_l, split_ratio, overlap, sample_weight, groups, row_ids, checkpoint
            As for ``GradientCOBRA.fit``.
        pred_features : array-like, Dask collection or Zarr array, optional
            The predictions for the rows of ``X``. Nothing is trained, every row calibrates, and
            ``predict`` needs ``pred_X``.
        as_predictions : bool, default=False
            ``X`` is the prediction matrix and the input space, here and in ``predict``.

        Returns
        -------
        self
        """
        data = FitData(
            X,
            y,
            X_l,
            y_l,
            split_ratio=split_ratio,
            overlap=overlap,
            pred_features=pred_features,
            as_predictions=as_predictions,
            sample_weight=sample_weight,
            groups=groups,
            row_ids=row_ids,
            checkpoint=checkpoint,
        )
        return self.fit_data(data)

    def recipe(self) -> Recipe:
        return recipe_of(self, self._embedding, DEFAULT_POOL, self._candidates(), numeric=True)

    def _candidates(self) -> Candidates:
        if not self.one_parameter:
            lists = {"alpha": self.alpha_list, "beta": self.beta_list}
            return {k: check_candidates(f"{k}_list", v, or_zero=True) for k, v in lists.items()}
        if self.beta_list is not None:
            raise ValueError("With one_parameter=True there is no beta: give alpha_list alone.")
        return {"bandwidth": check_candidates("alpha_list", self.alpha_list)}

    def _embedding(self, data: EmbeddingData) -> Embedding:
        targets, members = data.targets, len(data.labels)
        cx = scale_for(targets.largest_input, self.norm_constant_x, 5.0, members)
        cy = scale_for(targets.largest, self.norm_constant_y, 50.0, members)
        inputs = column_labels(data.tables.whole.X, "X")
        return Embedding(Space(data.labels, cy), Space(inputs, cx))

    def shown_attributes(self) -> dict[str, Any]:
        shown, smoother = super().shown_attributes(), self.model_.smoother
        scales, inputs = smoother.weighting.scales, smoother.embedding.inputs
        shown["optimization_outputs_"]["params"] = np.array(scales)
        return shown | {
            "alpha_": scales[0],
            "beta_": scales[-1],
            "normalize_constant_x_": inputs and inputs.scale,
            "normalize_constant_y_": self.model_.space.scale,
        }

    def _spaces(self) -> tuple[slice, slice]:
        split = self.fitted_model().smoother.embedding.split
        if self.metric_kind_ != "fixed":
            raise AttributeError("A learned metric mixes the two spaces: see mix_features_.")
        return slice(split), slice(split, None)

    @property
    def X_l_norm_(self) -> np.ndarray | da.Array:
        """The calibration rows' scaled inputs."""
        return self.calibration_view(self.calibration_points(self._spaces()[0]))

    @property
    def Y_l_norm_(self) -> np.ndarray | da.Array:
        """The calibration rows' scaled predictions."""
        return self.calibration_view(self.calibration_points(self._spaces()[1]))

    @property
    def mix_features_(self) -> np.ndarray | da.Array:
        """``X_l_norm_`` and ``Y_l_norm_`` side by side."""
        return self.calibration_view(self.calibration_points())

    @property
    def distance_matrix_x_(self) -> da.Array:
        """The lazy distances among the calibration rows' inputs."""
        return self.calibration_distances(self._spaces()[0])

    @property
    def distance_matrix_y_(self) -> da.Array:
        """The lazy distances among the calibration rows' predictions."""
        return self.calibration_distances(self._spaces()[1])

    @property
    def distance_matrix_mix_(self) -> da.Array:
        """The lazy distances among ``mix_features_``."""
        return self.calibration_distances()

    def predict(  # type: ignore[override]
        self,
        X: Any,
        pred_X: Any = None,
        alpha: float | None = None,
        beta: float | None = None,
        bandwidth: float | None = None,
    ) -> np.ndarray | da.Array:
        """Average the targets of the calibration rows that are alike in both spaces.

        Parameters
        ----------
        X : array-like, Dask collection or Zarr array of shape (queries, features)
        pred_X : array-like, Dask collection or Zarr array, optional
            The queries' predictions, used instead of the base estimators'.
        alpha, beta, bandwidth : float, optional
            Used instead of the fitted values for this call; ``bandwidth`` with ``one_parameter``.

        Returns
        -------
        ndarray or dask.array.Array of shape (queries,)
            Lazy for Dask and Zarr input.
        """
        return self.answer(
            Model.predict, X, pred_X=pred_X, alpha=alpha, beta=beta, bandwidth=bandwidth
        )

    def distances(self, X: Any, pred_X: Any = None, *, chunks: Any = "auto") -> Any:
        """The distances from each query to each calibration row, before alpha and beta.

        Parameters
        ----------
        X, pred_X
            As for ``predict``.
        chunks : "auto", int or pair, default="auto"
            The shape of a block; ``"auto"`` keeps each under 64 MB.

        Returns
        -------
        (dask.array.Array, dask.array.Array)
            D_X and D_P; a single array with ``one_parameter``. To store one of the pair, give
            ``predict_to_zarr`` ``space="x"`` or ``space="p"``.
        """
        one = partial(self.answer, Model.distances, X, chunks=chunks, pred_X=pred_X)
        two_scales = len(self.fitted_model().smoother.weighting.scales) == 2
        return (one(space="x"), one(space="p")) if two_scales else one()
