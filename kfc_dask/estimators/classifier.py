"""The combined classifier: a kernel-weighted vote in the space of the base models' answers."""

from typing import Any

import dask.array as da
import numpy as np
from sklearn.base import ClassifierMixin

from kfc_dask.components.registry import look_up
from kfc_dask.estimators.base import keep_arguments
from kfc_dask.estimators.smoothing import SmoothingEstimator
from kfc_dask.fitting.recipe import EmbeddingData, Recipe, recipe_of
from kfc_dask.model.model import Model
from kfc_dask.smoother.embedding import Embedding, Space, label_space
from kfc_dask.state import stored

DEFAULT_POOL = [
    "logistic_regression",
    "decision_tree_classifier",
    "svc",
    "k_neighbors_classifier",
]


def _probabilities(data: EmbeddingData) -> Embedding:
    return Embedding(Space(data.labels))


def _labels(data: EmbeddingData) -> Embedding:
    given = data.P if data.tables.as_predictions else None
    assert data.targets.classes is not None
    return Embedding(label_space(data.labels, data.targets.classes, given))


@stored()
class CombinedClassifier(ClassifierMixin, SmoothingEstimator):
    """Let the calibration rows that the base models labelled alike vote.

    A row's weight is ``K(h * D)``. Repeated label patterns are counted once, which makes fit and
    predict exact and linear in the rows.

    Parameters
    ----------
    estimators : list, optional
        Snake-case names of scikit-learn classifiers, ``(name, params)`` pairs or objects. By
        default logistic regression, a decision tree, an SVC and nearest neighbours.
    response : {"predict", "predict_proba"}, default="predict"
        The space: one hard label a model, or each model's class probabilities (its label,
        one-hot, if it has none).
    distance : str or callable, default="auto"
        ``"auto"`` is Hamming on labels and Euclidean on probabilities.
    loss : str or callable, default="brier"
        Also ``log_loss``, ``zero_one``, ``hinge`` for two classes, or your own
        ``loss(class codes, shares)``.
    class_weight : dict or "balanced", optional
        Multiplies each row's weight by its class's, as in scikit-learn.
    **others
        The other arguments are those of ``GradientCOBRA``, without float32, descent and
        ``metric``. The tree serves Euclidean spaces, and its errors are shares of the root of the
        Brier score.

    Attributes
    ----------
    classes_ : ndarray
        The sorted labels of the training and the calibration part; at most 1,000.
    global_majority_class_ : label
        The answer where no weight arrives.
    pred_l_ : array
        The calibration rows' space: numeric labels as they are, others as codes into ``classes_``.
    bandwidth_, optimization_outputs_, estimators_, distance_matrix_, ...
        As for ``GradientCOBRA``.

    Examples
    --------
    >>> P = [["cat", "cat"], ["cat", "dog"], ["dog", "dog"]] * 4
    >>> y = ["cat", "dog", "dog"] * 4
    >>> CombinedClassifier().fit(P, y, as_predictions=True).predict([["cat", "dog"]]).tolist()
    ['dog']
    """

    passes_X_on = True

    def __init__(
        self,
        estimators: Any = None,
        *,
        estimators_params: dict[str, Any] | None = None,
        response: str = "predict",
        distance: Any = "auto",
        distance_params: dict[str, Any] | None = None,
        kernel: Any = "rbf",
        kernel_params: dict[str, Any] | None = None,
        aggregator: Any = "weighted_vote",
        aggregator_params: dict[str, Any] | None = None,
        loss: Any = "brier",
        loss_params: dict[str, Any] | None = None,
        optimizer: str = "auto",
        optimizer_params: dict[str, Any] | None = None,
        bandwidth_list: Any = None,
        max_iter: int = 300,
        n_cv: int = 5,
        cv: Any = None,
        cross_fit: int | None = None,
        min_weight: float = 1e-300,
        max_train_rows: Any = "auto",
        max_calibration_rows: int | None = None,
        max_validation_rows: int | None = 10_000,
        query_chunk: int | str = "auto",
        calibration_chunk: int | str = "auto",
        store: Any = None,
        n_jobs: int | None = None,
        random_state: Any = None,
        verbose: int = 0,
        split: str = "shuffle",
        missing: str = "error",
        class_weight: Any = None,
        algorithm: str = "exact",
        approx_tol: float = 0.01,
    ) -> None:
        keep_arguments(self, locals())

    def recipe(self) -> Recipe:
        soft = look_up("response", {"predict": False, "predict_proba": True}, self.response)
        embedding, distance = (_probabilities, "euclidean") if soft else (_labels, "hamming")
        if not (isinstance(self.distance, str) and self.distance.lower() == "auto"):
            distance = self.distance
        return recipe_of(self, embedding, DEFAULT_POOL, soft=soft, distance=distance)

    @property
    def pred_l_(self) -> np.ndarray | da.Array:
        """The calibration rows' space."""
        points, dtype = self.calibration_points(), self.model_.space.point_dtype
        return self.calibration_view(points.map(np.asarray, dtype, like=points.like.astype(dtype)))

    @property
    def distance_matrix_(self) -> da.Array:
        """The lazy distances among the calibration rows."""
        return self.calibration_distances()

    def predict_proba(self, X: Any, bandwidth: float | None = None) -> np.ndarray | da.Array:
        """Each class's share of the kernel weight; the class frequencies where none arrives.

        Parameters
        ----------
        X : array-like, Dask collection or Zarr array of shape (queries, features)
        bandwidth : float, optional
            Used instead of ``bandwidth_`` for this call.

        Returns
        -------
        ndarray or dask.array.Array of shape (queries, classes)
            In ``classes_`` order. Lazy for Dask and Zarr input.
        """
        return self.answer(Model.predict_proba, X, bandwidth=bandwidth)
