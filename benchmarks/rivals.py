"""Other ways to the same kernel mean, each given every core, and checks against the peer."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from dask.system import CPU_COUNT
from scipy.spatial.distance import cdist
from sklearn.model_selection import PredefinedSplit
from threadpoolctl import threadpool_limits


def same_folds(theirs):
    """A splitter with the folds of a fitted model of kfc-procedure, which takes no splitter."""
    folds = np.empty(len(theirs.y_l_), int)
    for fold in theirs.cv_folds_:
        folds[fold.eval_idx] = fold.fold_id
    return PredefinedSplit(folds)


def compare_searches(ours, theirs, parameters, tolerance):
    """Fail unless both scored the same candidates alike. The cells say what each chose."""
    found = [model.optimization_outputs_ for model in (ours, theirs)]
    mine, other = (each["history"].sort_values(parameters) for each in found)
    np.testing.assert_allclose(mine[parameters], other[parameters].astype(float))
    gap = np.abs(mine["score"].to_numpy() / other["score"].to_numpy(float) - 1).max()
    assert gap <= tolerance, f"the scores differ by {gap:.1e}"
    chosen = [np.round(each.get("params", each.get("bandwidth")), 3) for each in found]
    return f"we chose {chosen[0]}, the peer {chosen[1]}", f"scores within {gap:.1e}"


def keops_predict(queries, rows, y, h):
    from pykeops.numpy import LazyTensor

    gaps = LazyTensor(queries[:, None, :]) - LazyTensor(rows[None, :, :])
    weights = (-h * (gaps**2).sum(-1).sqrt()).exp()
    values = LazyTensor(np.column_stack([np.ones(len(y)), y])[None, :, :])
    sums = (weights * values).sum(axis=1, backend="CPU")
    return sums[:, 1] / sums[:, 0]


def scipy_predict(queries, rows, y, h, tile=(64, 2048)):
    values, queries, rows = np.column_stack([np.ones(len(y)), y]), queries * h, rows * h

    def some_queries(start):
        sums = 0
        for j in range(0, len(rows), tile[1]):
            weights = cdist(queries[start : start + tile[0]], rows[j : j + tile[1]])
            sums += np.exp(np.negative(weights, weights), weights) @ values[j : j + tile[1]]
        return sums[:, 1] / sums[:, 0]

    with threadpool_limits(1), ThreadPoolExecutor(CPU_COUNT) as pool:
        return np.concatenate(list(pool.map(some_queries, range(0, len(queries), tile[0]))))


def blas_predict(queries, rows, y, h, tile=(256, 256)):
    """Squared distances as one matrix product, of centred points so that less cancels."""
    centre, values = rows.mean(axis=0), np.column_stack([np.ones(len(y)), y])
    queries, rows = (queries - centre) * h, (rows - centre) * h
    left = np.column_stack([-2 * queries, (queries**2).sum(axis=1), np.ones(len(queries))])
    right = np.column_stack([rows, np.ones(len(rows)), (rows**2).sum(axis=1)])

    def some_queries(start):
        sums = 0
        for j in range(0, len(rows), tile[1]):
            weights = left[start : start + tile[0]] @ right[j : j + tile[1]].T
            np.sqrt(np.abs(weights, weights), weights)
            sums += np.exp(np.negative(weights, weights), weights) @ values[j : j + tile[1]]
        return sums[:, 1] / sums[:, 0]

    with threadpool_limits(1), ThreadPoolExecutor(CPU_COUNT) as pool:
        return np.concatenate(list(pool.map(some_queries, range(0, len(queries), tile[0]))))
