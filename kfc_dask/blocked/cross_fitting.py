"""Out-of-fold predictions for every row."""

from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np

from kfc_dask.blocked.calibration import hold, rows_of
from kfc_dask.blocked.graph import call, share
from kfc_dask.blocked.plan import spread_for_pool
from kfc_dask.blocked.pool import Pool, apply_pool, pickled_size
from kfc_dask.blocked.rows import Rows
from kfc_dask.blocked.sampling import Subset


def _interleaved(folds: np.ndarray, *pieces: np.ndarray) -> np.ndarray:
    ordered = np.concatenate(pieces)
    P = np.empty_like(ordered)
    P[np.argsort(folds, kind="stable")] = ordered
    return P


def out_of_fold(
    X: Rows, folds: Rows, count: int, fit_without: Callable[[int], Pool], like: np.ndarray
) -> Rows:
    """P for X, each fold's rows predicted by the pool that was fitted without it.

    One fold's pool exists at a time: five forests would not fit a small worker.
    """
    folds, size = replace(folds, sizes=X.sizes), 8 * len(X) * like.shape[1]
    pieces: list[list[object]] = [[] for _ in X.sizes]
    local = folds.local
    for fold in range(count):
        inside = Subset.where(folds.map(np.equal, fold))
        if not sum(inside.counts):
            continue
        pool = fit_without(fold)
        rows = spread_for_pool(inside.of(X), len(pool.estimators), pickled_size(pool))
        P = rows.map(apply_pool, share(pool, "estimators"), like=like)
        held = rows_of(hold(P, size, "predicting out of fold"))
        local = local and held.local
        for block, (start, stop) in zip(
            pieces, pairwise([0, *accumulate(inside.counts)]), strict=True
        ):
            block += [held.read(start, stop)] if stop > start else []
    blocks = [
        call(_interleaved, own, *block) for own, block in zip(folds.blocks(), pieces, strict=True)
    ]
    return Rows.from_blocks(blocks, X.sizes, like, local)
