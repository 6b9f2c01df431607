"""Out-of-fold predictions for every row."""

from collections.abc import Callable

import numpy as np

from kfc_dask.arrays.blocks import spans_of
from kfc_dask.arrays.rows import Rows, chain
from kfc_dask.arrays.sampling import Subset
from kfc_dask.pool.members import Pool
from kfc_dask.store.scratch import Scratch


def _in_input_order(by_fold: np.ndarray, folds: np.ndarray) -> np.ndarray:
    P = np.empty_like(by_fold)
    P[np.argsort(folds, kind="stable")] = by_fold
    return P


def out_of_fold(
    X: Rows,
    numbers: Rows,
    folds: Rows,
    count: int,
    fit_without: Callable[[int], Pool],
    scratch: Scratch,
) -> Rows:
    """P for X, each fold's rows predicted by the pool that was fitted without it.

    One fold's pool exists at a time: five forests would not fit a small worker.
    """
    folds = folds.with_sizes(X.sizes)
    pieces: list[list[Rows]] = [[] for _ in X.sizes]
    for fold in range(count):
        inside = Subset.where(folds.map(np.equal, fold))
        if not sum(inside.counts):
            continue
        P = fit_without(fold).predict(inside.of(X), numbers=inside.of(numbers))
        P = scratch.keep_like(P, X, "predicting out of fold")
        for block, (start, stop) in zip(pieces, spans_of(inside.counts), strict=True):
            block += [P.window(start, stop)] if stop > start else []
    by_fold = chain([piece for block in pieces for piece in block]).with_sizes(X.sizes)
    return by_fold.map(_in_input_order, folds)
