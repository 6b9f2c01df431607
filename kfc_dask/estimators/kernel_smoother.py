"""The kernel smoother: the COBRA sum on the inputs themselves, with no base models."""

from typing import Any, Self

from sklearn.base import RegressorMixin

from kfc_dask.arrays.numbers import advising_on_raw_tables, means_and_spreads
from kfc_dask.estimators.base import keep_arguments
from kfc_dask.estimators.smoothing import SmoothingEstimator
from kfc_dask.fitting.data import FitData
from kfc_dask.fitting.recipe import EmbeddingData, Recipe, recipe_of
from kfc_dask.smoother.embedding import Embedding, InputSpace, Projection
from kfc_dask.state import stored


def _standardised(data: EmbeddingData) -> Embedding:
    with advising_on_raw_tables():
        means, spreads = means_and_spreads(data.P, "X", data.weights)
    return Embedding(InputSpace(data.labels), projection=Projection(means, 1 / spreads))


@stored()
class KernelSmoother(RegressorMixin, SmoothingEstimator):
    """Average the targets of the rows whose inputs are near the query's.

    A row's weight is ``K(h * D)``, with D the distance between the standardised columns of X.
    Every row calibrates.

    Parameters
    ----------
    **all
        Those of ``GradientCOBRA``, without the base estimators and ``norm_constant``. With
        ``aggregator="residual_mean"`` the kernel smooths the residuals of a ridge regression on X.

    Attributes
    ----------
    bandwidth_, optimization_outputs_, algorithm_, global_mean_, y_l_, ...
        As for ``GradientCOBRA``.

    Examples
    --------
    >>> X = [[x / 100] for x in range(100)]
    >>> model = KernelSmoother(random_state=0).fit(X, [x * x for (x,) in X])
    >>> model.predict([[0.5]]).round(2).tolist()
    [0.25]
    """

    def __init__(
        self,
        *,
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
        min_weight: float = 1e-300,
        algorithm: str = "exact",
        approx_tol: float = 0.01,
        dtype: Any = "float64",
        max_calibration_rows: int | None = None,
        max_validation_rows: int | None = 10_000,
        query_chunk: int | str = "auto",
        calibration_chunk: int | str = "auto",
        store: Any = None,
        random_state: Any = None,
        metric: str = "fixed",
        verbose: int = 0,
        split: str = "shuffle",
        missing: str = "error",
    ) -> None:
        keep_arguments(self, locals())

    def fit(  # type: ignore[override]
        self,
        X: Any,
        y: Any,
        *,
        sample_weight: Any = None,
        groups: Any = None,
        row_ids: Any = None,
        checkpoint: Any = None,
    ) -> Self:
        """Standardise the columns and tune the kernel.

        Parameters
        ----------
        X : array-like, Dask collection or Zarr array of shape (rows, features)
            Finite numbers.
        y : array-like, Dask collection or Zarr array of shape (rows,)
        sample_weight, groups, row_ids, checkpoint : optional
            As for ``GradientCOBRA.fit``.

        Returns
        -------
        self
        """
        return self.fit_data(
            FitData(
                X,
                y,
                as_predictions=True,
                sample_weight=sample_weight,
                groups=groups,
                row_ids=row_ids,
                checkpoint=checkpoint,
            )
        )

    def recipe(self) -> Recipe:
        return recipe_of(self, _standardised)
