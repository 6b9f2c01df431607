"""The combined classifier: a kernel-weighted vote in the space of the base models' answers."""

from collections.abc import Callable
from typing import Any, ClassVar

import dask.array as da
import numpy as np
from sklearn.base import ClassifierMixin

from kfc_dask.blocked.calibration import POINT, TARGET, Calibration, rows_of
from kfc_dask.blocked.inputs import from_memory
from kfc_dask.blocked.job import Job
from kfc_dask.blocked.labels import decode, encode, find_classes, most_likely
from kfc_dask.blocked.patterns import count_patterns
from kfc_dask.blocked.pool import Pool, SharePool
from kfc_dask.blocked.rows import Rows
from kfc_dask.cobra.base import BaseCOBRA
from kfc_dask.cobra.context import Division
from kfc_dask.cobra.spaces import Embedding, Space, label_space
from kfc_dask.components.aggregators import CLASSIFICATION_AGGREGATORS, WeightedVote
from kfc_dask.components.losses import CLASSIFICATION_LOSSES
from kfc_dask.components.registry import look_up

_FEW_PATTERNS = 2000


class CombinedClassifier(ClassifierMixin, BaseCOBRA):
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
    **others
        The other arguments are those of ``GradientCOBRA``, without the tree, float32 and descent.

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

    _default_pool: ClassVar = [
        "logistic_regression",
        "decision_tree_classifier",
        "svc",
        "k_neighbors_classifier",
    ]
    _aggregators: ClassVar = CLASSIFICATION_AGGREGATORS
    _losses: ClassVar = CLASSIFICATION_LOSSES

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
    ) -> None:
        self._keep_arguments(locals())

    def _distance_name(self) -> Any:
        self._soft = look_up("response", {"predict": False, "predict_proba": True}, self.response)
        if isinstance(self.distance, str) and self.distance.lower() == "auto":
            return "euclidean" if self._soft else "hamming"
        return self.distance

    def _learn_targets(self, division: Division) -> Rows:
        classes = self.classes_ = find_classes([part.y for part in division.given])
        if self.loss_.name == "hinge" and len(classes) > 2:
            raise ValueError(f"The hinge loss is for two classes, and y has {len(classes)}.")
        self.aggregator_ = WeightedVote(self.aggregator_.min_weight, classes=len(classes))
        return division.calibration.y.map(encode, classes, like=np.empty(0))

    def _pool_of(self, estimators: dict[str, Any]) -> Pool:
        return SharePool(estimators, self.classes_) if self._soft else Pool(estimators)

    def _learn_embedding(self, division: Division, labels: list[str]) -> Embedding:
        given = division.calibration.P
        return Embedding(Space(labels) if self._soft else label_space(labels, self.classes_, given))

    def _summarise(self) -> None:
        rows = rows_of(self._table)
        patterns = count_patterns(rows)
        repeating = patterns is not None and len(patterns) <= max(0.8 * len(rows), _FEW_PATTERNS)
        self._patterns = patterns if repeating else None

    def _calibration(self) -> Calibration:
        if self._patterns is None:
            return super()._calibration()
        return Calibration(from_memory(self._patterns), counted=True)

    def _finish_fit(self) -> None:
        self.global_majority_class_ = self.classes_[self.aggregator_.learned.argmax()]

    @property
    def pred_l_(self) -> np.ndarray | da.Array:
        """The calibration rows' space."""
        like = np.empty((0, len(self._embedding.labels)), self._embedding.predictions.point_dtype)
        return self._as_attribute(self._columns(POINT).map(np.asarray, like.dtype, like=like))

    @property
    def y_l_(self) -> np.ndarray | da.Array:
        """The calibration labels."""
        labels = self._columns(TARGET).map(decode, self.classes_, like=self.classes_[:0])
        return self._as_attribute(labels)

    @property
    def distance_matrix_(self) -> da.Array:
        """The lazy distances among the calibration rows."""
        return self._distance_matrix()

    def _shares_job(self, X: Any, **overrides: Any) -> Job:
        like = np.empty((0, len(self.classes_)))
        return self._sum_job(*self._prepare(X, **overrides), self.aggregator_.finalize, like)

    def _predict_job(self, X: Any, **overrides: Any) -> Job:
        shares = self._shares_job(X, **overrides)
        return shares.then(most_likely, self.classes_, like=self.classes_[:0])

    def _jobs(self) -> dict[str, Callable[..., Job]]:
        return super()._jobs() | {"predict_proba": self._shares_job}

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
        return self._job("predict_proba", X, bandwidth=bandwidth).result("predicting")
