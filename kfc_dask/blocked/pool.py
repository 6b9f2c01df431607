"""Fitted base estimators, applied to one block of rows."""

import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np

from kfc_dask.blocked.labels import encode
from kfc_dask.blocked.rows import Block, take
from kfc_dask.blocked.threads import one_thread
from kfc_dask.components.weighting import spans

# Estimators allocate unknown amounts a row, so they get few rows at a time.
_ROWS_A_CALL = 16_384


def apply_estimator(name: str, estimator: Any, X: Block, method: str = "predict") -> np.ndarray:
    """One estimator's answers: a column, or a table from ``predict_proba``."""
    try:
        with one_thread():
            answer = getattr(estimator, method)
            parts = [np.asarray(answer(take(X, some))) for some in spans(len(X), _ROWS_A_CALL)]
    except Exception as error:
        error.add_note(f"Raised while predicting with the base estimator {name!r}.")
        raise
    answers = np.concatenate(parts)
    if method != "predict":
        return answers
    if answers.size != len(X):
        raise ValueError(
            f"The base estimator {name!r} must predict one value a row, but returned shape "
            f"{answers.shape} for {len(X)} rows."
        )
    return answers.reshape(-1)


@dataclass(frozen=True)
class Pool:
    """Base estimators by name. Calling it on a block of X gives that block of P."""

    estimators: Mapping[str, Any]

    def __call__(self, X: Block) -> np.ndarray:
        return np.column_stack([apply_estimator(*item, X) for item in self.estimators.items()])

    @property
    def labels(self) -> list[str]:
        """What messages call each column of P."""
        return [f"the predictions of {name!r}" for name in self.estimators]


@dataclass(frozen=True)
class SharePool(Pool):
    """Classifiers, each giving a column for every class: its probability, or 1 for its label."""

    classes: np.ndarray

    def __call__(self, X: Block) -> np.ndarray:
        return np.hstack([class_shares(*item, X, self.classes) for item in self.estimators.items()])

    @property
    def labels(self) -> list[str]:
        return [label for label in super().labels for _ in self.classes]


def class_shares(name: str, estimator: Any, X: Block, classes: np.ndarray) -> np.ndarray:
    codes = np.arange(len(classes))
    if not hasattr(estimator, "predict_proba"):
        return 1.0 * (encode(apply_estimator(name, estimator, X), classes)[:, None] == codes)
    places = encode(estimator.classes_, classes)[:, None] == codes
    return apply_estimator(name, estimator, X, "predict_proba") @ places.astype(np.float64)


def apply_pool(X: Block, pool: Any) -> np.ndarray:
    return pool(X)


class _ByteCounter:
    size = 0

    def write(self, data: Any) -> None:
        self.size += memoryview(data).nbytes


def pickled_size(thing: Any) -> int:
    """The memory that fitted estimators take; Dask's ``sizeof`` sees only the outer object."""
    counter = _ByteCounter()
    cloudpickle.dump(thing, counter, protocol=pickle.HIGHEST_PROTOCOL)
    return counter.size
