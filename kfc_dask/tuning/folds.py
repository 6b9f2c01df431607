"""Cross-validation folds of the calibration rows."""

from typing import Any, NamedTuple

import numpy as np
from sklearn.model_selection import check_cv

from kfc_dask.arrays.inputs import from_memory
from kfc_dask.arrays.rows import Rows
from kfc_dask.arrays.sampling import shuffled_ranks


class Fold(NamedTuple):
    """Indices of calibration rows."""

    train_idx: np.ndarray
    eval_idx: np.ndarray
    fold_id: int


def fold_ranks(rows: Rows, seed: int) -> Rows:
    """The shuffle that deals the rows into folds; its first rows are the validation rows."""
    return shuffled_ranks(rows, seed, "folds")


def assign_folds(targets: Rows, cv: Any, n_cv: int, seed: int, classifier: bool) -> Rows:
    """Each calibration row's fold, numbered from zero."""
    if cv is None:
        return fold_ranks(targets, seed).map(np.remainder, n_cv)
    size, y = len(targets), targets.gather()
    folds, count = np.full(size, -1, np.int32), 0
    rule = "cv's test folds must partition the calibration rows"
    for train, test in check_cv(cv, y, classifier=classifier).split(np.empty((size, 0)), y):
        if len(train) + len(test) != size:
            raise ValueError(
                f"{rule}, each trained on all the others, but a split covers "
                f"{len(train) + len(test):,} rows and there are {size:,} calibration rows."
            )
        if (folds[test] >= 0).any():
            raise ValueError(f"{rule}, but some rows are in two of them.")
        folds[test], count = count, count + bool(len(test))
    if (folds < 0).any():
        raise ValueError(f"{rule}, but row {folds.argmin()} is in none of them.")
    if count < 2:
        raise ValueError("cv must have at least two folds.")
    return from_memory(folds)


def list_folds(folds: np.ndarray) -> list[Fold]:
    return [
        Fold(np.flatnonzero(folds != fold), np.flatnonzero(folds == fold), fold)
        for fold in range(int(folds.max()) + 1)
    ]
