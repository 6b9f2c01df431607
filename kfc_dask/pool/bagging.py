"""Members with a model for each fold: a calibration row gets its fold's, a query their mean."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from kfc_dask.arrays.execute import one_thread
from kfc_dask.arrays.labels import most_likely
from kfc_dask.components.weighting import spans
from kfc_dask.pool.members import member_columns
from kfc_dask.schema.dense import DenseEncoding
from kfc_dask.state import stored

# The fold of rows that no model trains on. They get the mean, as queries do.
UNSEEN = -1
_ROWS_A_CALL = 16_384


def in_form(coder: DenseEncoding, form: str, X: np.ndarray) -> Any:
    """The coded table with bounded codes, dense, or as a frame with categories."""
    return coder.bounded(X) if form == "coded" else coder(X) if form == "dense" else coder.frame(X)


@stored("name", "estimator", "classes")
@dataclass(frozen=True, eq=False)
class EstimatorModel:
    """A scikit-learn estimator as a function to its columns of P."""

    name: str
    estimator: Any
    classes: np.ndarray | None

    def __call__(self, X: Any) -> np.ndarray:
        return member_columns(self.name, self.estimator, X, self.classes)


@stored("models", "coder", "form", "classes_", "ordered")
@dataclass(frozen=True, eq=False)
class Bagged:
    """One model for each fold, fitted without it, on the coded table in one of its forms.

    For ``ordered`` rows, a fold's model knows the earlier folds alone. Nothing precedes the first
    fold, so its place has the model of all rows, which alone answers queries.
    """

    models: list[Any]
    coder: DenseEncoding
    form: str
    classes_: np.ndarray | None
    ordered: bool = False

    def _mean(self, X: np.ndarray, models: list[Any]) -> np.ndarray:
        tables = (in_form(self.coder, self.form, X[some]) for some in spans(len(X), _ROWS_A_CALL))
        with one_thread():
            return np.concatenate(
                [np.mean([model(table) for model in models], axis=0) for table in tables]
            )

    def predict_proba(self, X: np.ndarray) -> np.ndarray:
        return self._mean(X, self.models[:1] if self.ordered else self.models)

    def predict(self, X: np.ndarray) -> np.ndarray:
        answers = self.predict_proba(X)
        return answers[:, 0] if self.classes_ is None else most_likely(answers, self.classes_)

    def out_of_fold(self, X: np.ndarray, folds: np.ndarray) -> np.ndarray:
        P = np.empty((len(X), 1 if self.classes_ is None else len(self.classes_)))
        for fold in np.unique(folds):
            models = self.models if fold == UNSEEN else [self.models[fold]]
            P[folds == fold] = self._mean(X[folds == fold], models)
        return P


def out_of_fold_columns(X: np.ndarray, folds: np.ndarray, members: dict[str, Bagged]) -> np.ndarray:
    return np.hstack([member.out_of_fold(X, folds) for member in members.values()])
