"""Other ways to the same kernel mean, each given every core."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from dask.system import CPU_COUNT
from scipy.spatial.distance import cdist
from threadpoolctl import threadpool_limits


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
