"""MixCOBRA: a kernel mean over the input space and the prediction space together."""

from typing import Any, ClassVar, Self

import dask.array as da
import numpy as np

from kfc_dask.blocked.calibration import POINT
from kfc_dask.blocked.inputs import aligned, as_table
from kfc_dask.blocked.job import Job
from kfc_dask.blocked.numbers import column_labels, largest_magnitude
from kfc_dask.blocked.plane_search import search_plane
from kfc_dask.blocked.rows import Rows
from kfc_dask.blocked.scoring import Scorer
from kfc_dask.blocked.search import Search
from kfc_dask.cobra.base import Candidates
from kfc_dask.cobra.context import Division
from kfc_dask.cobra.querying import Queries
from kfc_dask.cobra.regressor import BaseCOBRARegressor
from kfc_dask.cobra.settings import check_candidates
from kfc_dask.cobra.spaces import Embedding, Space, scale_for
from kfc_dask.components.registry import look_up, positive
from kfc_dask.components.weighting import Weighting


def _names(rows: Rows | None) -> list[str] | None:
    columns = None if rows is None else getattr(rows.like, "columns", None)
    return None if columns is None else list(map(str, columns))


class MixCOBRARegressor(BaseCOBRARegressor):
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
        The other arguments are those of ``GradientCOBRA``, without the tree.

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

    _default_pool: ClassVar = [
        "linear_regression",
        "ridge",
        "lasso",
        "k_neighbors_regressor",
        "random_forest_regressor",
        "svr",
    ]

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
    ) -> None:
        self._keep_arguments(locals())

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
    ) -> Self:
        """Fit the base estimators, build both spaces and tune the kernel.

        Parameters
        ----------
        X, y, X_l, y_l, split_ratio, overlap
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
        given = (X, y, X_l, y_l, split_ratio, overlap, pred_features, as_predictions)
        return self._fit_whole(lambda fresh: fresh._fit(*given))

    def _candidates(self) -> Candidates:
        if not self.one_parameter:
            lists = {"alpha": self.alpha_list, "beta": self.beta_list}
            return {k: check_candidates(f"{k}_list", v, or_zero=True) for k, v in lists.items()}
        if self.beta_list is not None:
            raise ValueError("With one_parameter=True there is no beta: give alpha_list alone.")
        return {"bandwidth": check_candidates("alpha_list", self.alpha_list)}

    def _search_grid(self, scorer: Scorer, candidates: Candidates, max_steps: int) -> Search:
        if self.one_parameter:
            return super()._search_grid(scorer, candidates, max_steps)
        return search_plane(scorer, candidates["alpha"], candidates["beta"], max_steps)

    def _learn_embedding(self, division: Division, labels: list[str]) -> Embedding:
        tables = zip(division.given, ("X", "X_l"), strict=False)
        largest = [largest_magnitude(part.X, name) for part, name in tables]
        cx = scale_for(largest[0], self.norm_constant_x, 5.0, len(labels))
        cy = scale_for(self._largest_target, self.norm_constant_y, 50.0, len(labels))
        self.normalize_constant_x_, self.normalize_constant_y_ = cx, cy
        self._prediction_names = _names(division.calibration.P)
        return Embedding(Space(labels, cy), Space(column_labels(division.given[0].X, "X"), cx))

    def _finish_fit(self) -> None:
        super()._finish_fit()
        self.alpha_, self.beta_ = self._scales[0], self._scales[-1]
        self.optimization_outputs_["params"] = np.array(self._scales)

    @property
    def X_l_norm_(self) -> np.ndarray | da.Array:
        """The calibration rows' scaled inputs."""
        return self._as_attribute(self._columns(slice(self._embedding.split)))

    @property
    def mix_features_(self) -> np.ndarray | da.Array:
        """``X_l_norm_`` and ``Y_l_norm_`` side by side."""
        return self._as_attribute(self._columns(POINT))

    @property
    def distance_matrix_x_(self) -> da.Array:
        """The lazy distances among the calibration rows' inputs."""
        return self._distance_matrix(slice(self._embedding.split))

    @property
    def distance_matrix_y_(self) -> da.Array:
        """The lazy distances among the calibration rows' predictions."""
        return self._distance_matrix(slice(self._embedding.split, POINT.stop))

    @property
    def distance_matrix_mix_(self) -> da.Array:
        """The lazy distances among ``mix_features_``."""
        return self._distance_matrix()

    def _given_predictions(self, X: Rows, pred_X: Any) -> Rows | None:
        if pred_X is None:
            if self.as_predictions_ or self._estimator_names:
                return None
            raise ValueError(
                "This model was fitted with pred_features and has no base estimators: "
                "pass the queries' predictions as pred_X."
            )
        P, width = as_table(pred_X, "pred_X"), len(self._embedding.predictions.labels)
        if P.width != width:
            raise ValueError(f"pred_X has {P.width} columns, but the model was fitted on {width}.")
        if self._prediction_names and _names(P) not in (None, self._prediction_names):
            raise ValueError(
                f"pred_X has the columns {_names(P)}, but fit saw {self._prediction_names}."
            )
        return aligned(P, "pred_X", X, "X")

    def _prepare(  # type: ignore[override]
        self,
        X: Any,
        pred_X: Any = None,
        alpha: float | None = None,
        beta: float | None = None,
        bandwidth: float | None = None,
    ) -> tuple[Queries, Weighting]:
        if len(self._scales) == 1:
            if beta is not None or None not in (alpha, bandwidth):
                raise ValueError("With one_parameter=True pass bandwidth (or alpha) alone.")
            weighting = self._weighting(alpha if bandwidth is None else bandwidth)
        elif bandwidth is not None:
            raise ValueError("bandwidth is for one_parameter=True: pass alpha and beta.")
        else:
            weighting = self._weighting().scaled(
                self.alpha_ if alpha is None else positive("alpha", alpha, or_zero=True),
                self.beta_ if beta is None else positive("beta", beta, or_zero=True),
            )
        rows = self._queries(X)
        return self._embed(rows, self._given_predictions(rows, pred_X)), weighting

    def _space_job(self, X: Any) -> Job:
        if not (self.as_predictions_ or self._estimator_names):
            raise ValueError("This model was fitted with pred_features: it predicts no P itself.")
        return super()._space_job(X)

    def _distances_job(
        self, X: Any, chunks: Any = "auto", pred_X: Any = None, space: str | None = None
    ) -> Job:
        scales: tuple[float, ...] = (1.0,)
        if len(self._scales) == 2:
            scales = look_up("space", {"x": (1.0, 0.0), "p": (0.0, 1.0)}, space)
        return self._unscaled_job(self._prepare(X, pred_X)[0], scales, chunks)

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
        overrides = {"pred_X": pred_X, "alpha": alpha, "beta": beta, "bandwidth": bandwidth}
        return self._job("predict", X, **overrides).result("predicting")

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
        jobs = [self._job("distances", X, chunks=chunks, pred_X=pred_X, space=s) for s in "xp"]
        pair = tuple(job.to_dask("distances") for job in jobs)
        return pair if len(self._scales) == 2 else pair[0]
