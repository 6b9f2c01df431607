"""Fitted base estimators, and their predictions P."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np

from kfc_dask.arrays.blocks import Block, for_estimators, take
from kfc_dask.arrays.execute import Configured, one_thread
from kfc_dask.arrays.labels import encode
from kfc_dask.arrays.layers import Shared
from kfc_dask.arrays.plan import ChunkSetting, Workload, choose_chunks
from kfc_dask.arrays.rows import Rows
from kfc_dask.components.weighting import spans
from kfc_dask.state import stored

# Estimators allocate unknown amounts a row, so they get few rows at a time.
_ROWS_A_CALL = 16_384


def apply_estimator(name: str, estimator: Any, X: Block, method: str = "predict") -> np.ndarray:
    """One estimator's answers: a column, or a table from ``predict_proba``."""
    try:
        with one_thread():
            answer = getattr(estimator, method)
            parts = [
                np.asarray(answer(for_estimators(take(X, some))))
                for some in spans(len(X), _ROWS_A_CALL)
            ]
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


def class_shares(name: str, estimator: Any, X: Block, classes: np.ndarray) -> np.ndarray:
    """A column for every class: its probability, or without those 1 for the predicted label."""
    codes = np.arange(len(classes))
    if not hasattr(estimator, "predict_proba"):
        return 1.0 * (encode(apply_estimator(name, estimator, X), classes)[:, None] == codes)
    places = encode(estimator.classes_, classes)[:, None] == codes
    return apply_estimator(name, estimator, X, "predict_proba") @ places.astype(np.float64)


def member_columns(name: str, estimator: Any, X: Block, classes: np.ndarray | None) -> np.ndarray:
    if classes is None:
        return apply_estimator(name, estimator, X)[:, None]
    return class_shares(name, estimator, X, classes)


def _failing_rows(attempt: Callable[[Block], Any], X: Block, numbers: np.ndarray) -> str:
    """Narrow a failure down by halving the rows."""
    low, high = 0, len(X)
    while high - low > 1:
        middle = (low + high) // 2
        for half in ((low, middle), (middle, high)):
            try:
                attempt(take(X, slice(*half)))
            except Exception:
                low, high = half
                break
        else:
            return f"It fails on the rows from {numbers[low]} to {numbers[high - 1]}."
    return f"The first row that it fails on is row {numbers[low]}."


def _predictions(
    X: Block, numbers: np.ndarray, members: dict[str, Any], classes: np.ndarray | None
) -> np.ndarray:
    columns = []
    with one_thread():
        for member in members.items():
            attempt = partial(member_columns, *member, classes=classes)
            try:
                columns.append(attempt(X))
            except Exception as error:
                error.add_note(_failing_rows(attempt, X, numbers))
                raise
    return np.hstack(columns)


@stored("members", "train_rows", "classes")
@dataclass(frozen=True, eq=False)
class Pool:
    """Base estimators by name. With ``classes``, each gives a column of P for every class."""

    members: dict[str, Any]
    train_rows: dict[str, int] = field(default_factory=dict)
    classes: np.ndarray | None = None

    @cached_property
    def shared(self) -> Shared:
        return Shared(self.members, "estimators")

    @property
    def labels(self) -> list[str]:
        """What messages call each column of P."""
        each = 1 if self.classes is None else len(self.classes)
        return [f"the predictions of {name!r}" for name in self.members for _ in range(each)]

    @property
    def column_names(self) -> list[str]:
        ends = [""] if self.classes is None else [f": {label}" for label in self.classes]
        return [name + end for name in self.members for end in ends]

    def spread(self, X: Rows, chunk: ChunkSetting = "auto") -> Rows:
        """The rows in blocks that spread the members' work over the cores."""
        work = Workload(len(X), 1, 1, 0, X.cells, len(self.members), self.shared.nbytes)
        rows = choose_chunks(work, chunk, "auto").query
        X = X.limit(rows) if chunk == "auto" else X.recut(rows)
        return X if work.is_small else X.scheduled()

    def predict(
        self,
        X: Rows,
        chunk: ChunkSetting = "auto",
        dtype: Any = np.float64,
        numbers: Rows | None = None,
    ) -> Rows:
        """P. Errors name rows by ``numbers``."""
        X = self.spread(X, chunk)
        like = np.empty((0, len(self.labels)), dtype)
        numbers = numbers or X.positions()
        return X.map(Configured(_predictions), numbers, self.shared, self.classes, like=like)
