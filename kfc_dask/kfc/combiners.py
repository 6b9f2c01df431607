"""The C-step's combiners that are not COBRA estimators. Each is a row-wise function of P."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import dask.array as da
import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin

from kfc_dask.blocked.budgets import row_budgets
from kfc_dask.blocked.graph import share
from kfc_dask.blocked.inputs import as_labelled
from kfc_dask.blocked.job import Job
from kfc_dask.blocked.labels import encode, find_classes, most_likely
from kfc_dask.blocked.numbers import as_finite, column_labels
from kfc_dask.blocked.pool import apply_estimator, class_shares
from kfc_dask.blocked.rows import Block, Rows
from kfc_dask.blocked.sampling import draw_seed
from kfc_dask.blocked.specs import resolve_estimators
from kfc_dask.blocked.training import fit_pool
from kfc_dask.estimator import StreamingEstimator
from kfc_dask.store.fingerprints import table_moments


def _answers(features: np.ndarray, combiner: "Combiner") -> np.ndarray:
    return combiner._combine(features)


def _one_hot(P: Block, classes: np.ndarray) -> np.ndarray:
    return 1.0 * (encode(P, classes)[..., None] == np.arange(len(classes))).reshape(len(P), -1)


class Combiner(StreamingEstimator):
    def _features(self, P: Rows) -> Rows:
        return P.map(as_finite, P.positions(), column_labels(P, "P"), like=np.empty((0, P.width)))

    def _learn(self, features: Rows, y: Rows) -> None:
        """Fit whatever ``_combine`` needs."""

    def _combine(self, features: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def fit(self, P: Any, y: Any) -> Self:
        """Fit on the calibration part's predictions and targets."""
        return self._fit_whole(lambda fresh: fresh._fit(*as_labelled(P, y)))

    def _fit(self, P: Rows, y: Rows) -> None:
        features = self._features(self._check_columns(P, reset=True))
        self._learn(features, y)
        self._identify(table_moments(features))

    def _combined_job(self, P: Any) -> Job:
        like = np.empty((0, len(self.classes_)) if hasattr(self, "classes_") else 0)
        shipped = share(self, "estimators")
        answers = self._features(self._queries(P)).map(_answers, shipped, like=like)
        return Job.of(answers, [shipped], small=True)

    def _jobs(self) -> dict[str, Callable[..., Job]]:
        return {"predict": self._combined_job}

    def predict(self, P: Any) -> np.ndarray | da.Array:
        """Combine each row of P; lazy for Dask and Zarr input."""
        return self._job("predict", P).result("predicting")


class LabelCombiner(ClassifierMixin, Combiner):
    def _fit(self, P: Rows, y: Rows) -> None:
        self.classes_ = find_classes([y])
        super()._fit(P, y)

    def _features(self, P: Rows) -> Rows:
        return P.map(_one_hot, self.classes_, like=np.empty((0, P.width * len(self.classes_))))

    def _labels_job(self, P: Any) -> Job:
        return self._combined_job(P).then(most_likely, self.classes_, like=self.classes_[:0])

    def _jobs(self) -> dict[str, Callable[..., Job]]:
        return {"predict": self._labels_job, "predict_proba": self._combined_job}

    def predict_proba(self, P: Any) -> np.ndarray | da.Array:
        """Class shares in ``classes_`` order; lazy for Dask and Zarr input."""
        return self._job("predict_proba", P).result("predicting")


class Mean(RegressorMixin, Combiner):
    """The mean of the columns."""

    def _combine(self, features: np.ndarray) -> np.ndarray:
        return features.mean(axis=1)


def _triangle(P: np.ndarray, y: np.ndarray) -> Any:
    return np.linalg.qr(np.column_stack([P, y.astype(np.float64)]), mode="r")


class LeastSquares(RegressorMixin, Combiner):
    """The columns weighted by ``coef_``: least squares without an intercept."""

    def _learn(self, features: Rows, y: Rows) -> None:
        # By QR, since the columns are nearly equal; those equal but for rounding share a weight.
        R = np.concatenate(features.survey(_triangle, y, stage="fitting the combiner"))
        self.coef_ = np.linalg.lstsq(R[:, :-1], R[:, -1], rcond=1e-10)[0]

    def _combine(self, features: np.ndarray) -> np.ndarray:
        return features @ self.coef_


class MajorityVote(LabelCombiner):
    """The most frequent label; among ties, the first in ``classes_``."""

    def _combine(self, features: np.ndarray) -> np.ndarray:
        return features.reshape(len(features), -1, len(self.classes_)).mean(axis=1)


class Stacking(Combiner):
    _usual: ClassVar[str]
    _kind: ClassVar[str]

    def __init__(
        self, meta_model: Any = None, max_train_rows: Any = "auto", random_state: Any = None
    ) -> None:
        self.meta_model, self.max_train_rows = meta_model, max_train_rows
        self.random_state = random_state

    def _learn(self, features: Rows, y: Rows) -> None:
        seed, spec = draw_seed(self.random_state), self.meta_model
        pool = resolve_estimators([self._usual if spec is None else spec], None, self._kind, seed)
        budgets = row_budgets(pool, self.max_train_rows, len(y), features.width)
        (self.meta_model_,) = fit_pool(pool, budgets, features, y, seed, None)[0].values()


class StackedRegression(RegressorMixin, Stacking):
    """``meta_model``, by default linear regression, on the columns."""

    _usual, _kind = "linear_regression", "regressor"

    def _combine(self, features: np.ndarray) -> np.ndarray:
        return apply_estimator("meta_model", self.meta_model_, features).astype(np.float64)


class StackedClassification(LabelCombiner, Stacking):
    """``meta_model``, by default logistic regression, on the one-hot labels."""

    _usual, _kind = "logistic_regression", "classifier"

    def _combine(self, features: np.ndarray) -> np.ndarray:
        return class_shares("meta_model", self.meta_model_, features, self.classes_)
