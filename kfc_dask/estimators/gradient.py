"""Gradient COBRA: a kernel mean of the targets in the space of the base models' predictions."""

from typing import Any

import dask.array as da
import numpy as np
from sklearn.base import RegressorMixin

from kfc_dask.estimators.base import keep_arguments
from kfc_dask.estimators.smoothing import SmoothingEstimator
from kfc_dask.fitting.recipe import EmbeddingData, Recipe, recipe_of
from kfc_dask.smoother.embedding import Embedding, Space, scale_for
from kfc_dask.state import stored

DEFAULT_POOL = [
    "linear_regression",
    "ridge_cv",
    "lasso_cv",
    "k_neighbors_regressor",
    "random_forest_regressor",
    "svr",
]


@stored()
class GradientCOBRA(RegressorMixin, SmoothingEstimator):
    """Average the targets of the calibration rows that the base models predicted alike.

    A row's weight is ``K(h * D)``, with D the distance between scaled prediction vectors.

    Parameters
    ----------
    estimators : list, optional
        Snake-case names of scikit-learn regressors, dotted names of other classes,
        ``(name, params)`` pairs or objects. By default linear, ridge and lasso regression, nearest
        neighbours, a forest and an SVR.
    estimators_params : dict, optional
        Parameters by estimator name.
    distance, kernel, aggregator, loss : str or callable
        Components by name, or your own NumPy ``distance(A, B)``, ``kernel(u)`` or
        ``loss(y_true, y_pred)``. The aggregator ``residual_mean`` smooths the residuals of a ridge
        stack instead of the targets. ``loss="quantile"`` only picks the bandwidth of a mean: for
        quantiles, call ``predict_quantiles``.
    distance_params, kernel_params, aggregator_params, loss_params : dict, optional
        Their parameters.
    opt_method : {"grid", "grad"}, default="grid"
        Search a grid, or descend on the logarithm of the bandwidth.
    optimizer : {"auto", "grid", "gd", "momentum", "adam"}, default="auto"
        ``"auto"`` follows ``opt_method``.
    optimizer_params : dict, optional
        ``learning_rate`` and ``tol`` of a descent; also ``momentum``, or ``beta1`` and ``beta2``.
    bandwidth_list : array-like, optional
        The candidates for h; a single one skips tuning. By default the data places them.
    learning_rate : float, default=0.1
        The length of a descent's first step in log h.
    max_iter : int, default=300
        The most steps that the search takes.
    n_cv : int, default=5
        The number of shuffled folds.
    cv : cross-validation splitter, optional
        Replaces those folds. It indexes the calibration rows, and gets their ``groups``.
    cross_fit : int, optional
        Instead of splitting the rows, predict each of this many folds from the others. Every row
        then calibrates, and the base estimators are fitted once more on all rows.
    norm_constant : float, optional
        Replaces 30 in the scale ``30 / (max|y| * M)`` of the predictions.
    min_weight : float, default=1e-300
        At or below this sum of weights a query gets ``global_mean_``.
    algorithm : {"exact", "tree", "auto"}, default="exact"
        The tree sums far groups of rows by their summaries, which is much faster on many rows.
        ``"auto"`` tries it from 300,000 calibration rows on.
    approx_tol : float, default=0.01
        The tree's RMS deviation from the exact prediction, in cross-validated RMSEs; a single row
        may deviate by ten times that. It is measured at fit, not proved.
    dtype : {"float64", "float32"}, default="float64"
        The precision of the pairs in exact predictions; their totals are always float64.
    max_train_rows : "auto", int, dict or None, default="auto"
        The rows sampled to fit each base estimator. With None and lazy input, one that has
        ``partial_fit`` streams over all rows. Dask boosters train on the cluster, and their
        results depend on its workers.
    max_calibration_rows : int, optional
        A cap on the calibration rows, by uniform sampling.
    max_validation_rows : int or None, default=10_000
        The calibration rows scored during tuning.
    query_chunk, calibration_chunk : int or "auto", default="auto"
        Rows a Dask block. They change speed and memory, and exact results by rounding alone.
    store : str or path-like, optional
        A directory or URL under which each fit writes its calibration space as Zarr.
    n_jobs : int, optional
        Base estimators fitted at a time when there is no client; by default one a core.
    random_state : int, RandomState or None
        Seeds the split, the folds, the samples and base estimators without a seed.
    metric : {"fixed", "diagonal", "full", "auto"}, default="fixed"
        Learn a matrix A and take ``|A (z - z')|`` between standardised rows as the scaled distance:
        a scale for each column, a full matrix, or whichever of those and none does best on held-out
        rows.
    verbose : int, default=0
        Show the progress of fits and predictions on standard error.
    split : {"shuffle", "ordered"}, default="shuffle"
        With ``"ordered"`` the rows are in time order: base estimators learn from earlier rows than
        they predict, and a validation row sees only earlier ones.
    missing : {"error", "impute"}, default="error"
        With ``"impute"`` a gap in the predictions is estimated from the row's other members. A row
        with none does not calibrate, and as a query it gets the fallback.

    Attributes
    ----------
    bandwidth_ : float
    optimization_outputs_ : dict
        ``method``, ``score``, ``evaluations``, ``history`` and ``bandwidth``.
    metric_ : DataFrame
        A learned A, with a column for each of z.
    metric_kind_ : {"fixed", "diagonal", "full", "none"}
    n_iter_ : int
    algorithm_, algorithm_reason_ : str
        What runs, and why if that is the exact sum although the tree was asked for.
    approximation_error_, approximation_max_error_ : float
        The tree's measured RMS and largest deviation, in cross-validated RMSEs.
    dtype_ : str
        float64 where float32 does not suit: cosine, Hamming, compact kernels, own functions.
    estimators_ : list
        Absent after a fit with ``as_predictions``.
    train_rows_ : dict
        The rows that each base estimator saw.
    normalize_constant_, global_mean_ : float
    X_k_, y_k_, X_l_, y_l_, Y_l_norm_ : array
        The training part, the calibration part and its scaled predictions. Dask arrays after a
        fit on Dask or Zarr input.
    distance_matrix_ : dask.array.Array
    row_numbers_, row_ids_ : array
        Each calibration row's number, as ``neighbors`` gives it, and its label from ``row_ids``.
    cv_folds_ : list
    store_path_ : str or None

    Examples
    --------
    >>> from sklearn.datasets import make_friedman1
    >>> X, y = make_friedman1(400, random_state=0)
    >>> model = GradientCOBRA(["ridge", "k_neighbors_regressor"], random_state=0).fit(X, y)
    >>> model.predict(X[:3]).shape
    (3,)
    """

    passes_X_on = True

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
        bandwidth_list: Any = None,
        learning_rate: float = 0.1,
        max_iter: int = 300,
        n_cv: int = 5,
        cv: Any = None,
        norm_constant: float | None = None,
        cross_fit: int | None = None,
        min_weight: float = 1e-300,
        algorithm: str = "exact",
        approx_tol: float = 0.01,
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
    ) -> None:
        keep_arguments(self, locals())

    def recipe(self) -> Recipe:
        return recipe_of(self, self._embedding, DEFAULT_POOL)

    def _embedding(self, data: EmbeddingData) -> Embedding:
        scale = scale_for(data.targets.largest, self.norm_constant, 30.0, len(data.labels))
        return Embedding(Space(data.labels, scale))

    def shown_attributes(self) -> dict[str, Any]:
        return super().shown_attributes() | {"normalize_constant_": self.model_.space.scale}

    @property
    def Y_l_norm_(self) -> np.ndarray | da.Array:
        """The calibration rows' scaled predictions."""
        return self.calibration_view(self.calibration_points())

    @property
    def distance_matrix_(self) -> da.Array:
        """The lazy distances among the calibration rows."""
        return self.calibration_distances()
