"""Rows in the order of a k-d tree, so that each run of them lies close together."""

import numpy as np

from kfc_dask.compute.jit import compiled, inlined
from kfc_dask.compute.lanes import CHILDREN

# The widest column of a long run is judged from this many of its rows.
_JUDGED_ROWS = 256


@inlined
def _select(keys: np.ndarray, order: np.ndarray, low: int, high: int, k: int) -> None:
    """Arrange the keys from low to high, and the order with them, with the lowest before k."""
    while low < high:
        pivot, below = keys[(low + high) // 2], low
        # Every key is swapped, so that the loop has no branch for the CPU to guess.
        for j in range(low, high + 1):
            key, row = keys[j], order[j]
            keys[j], order[j] = keys[below], order[below]
            keys[below], order[below] = key, row
            below += key < pivot
        if below == low:  # the pivot is the lowest key: take all that equal it
            for j in range(low, high + 1):
                key, row = keys[j], order[j]
                keys[j], order[j] = keys[below], order[below]
                keys[below], order[below] = key, row
                below += not key > pivot
            if k <= below:
                return
        if k == below:
            return
        low, high = (low, below - 1) if k < below else (below, high)


@compiled
def _arrange(rows: np.ndarray, order: np.ndarray, leaf: int) -> None:
    waiting, keys = [(0, len(rows))], np.empty(len(rows))
    sums, squares = np.empty(rows.shape[1]), np.empty(rows.shape[1])
    while waiting:
        start, stop = waiting.pop()
        if stop - start <= leaf:
            continue
        sums[:], squares[:], count, first = 0.0, 0.0, 0, order[start]
        for j in range(start, stop, (stop - start) // _JUDGED_ROWS + 1):
            count += 1
            for m in range(len(sums)):
                gap = rows[order[j], m] - rows[first, m]
                sums[m] += gap
                squares[m] += gap * gap
        axis, widest, unit = 0, 0.0, leaf
        for m in range(len(sums)):
            if squares[m] - sums[m] ** 2 / count > widest:
                axis, widest = m, squares[m] - sums[m] ** 2 / count
        # Split at the mean: it separates outliers from the bulk sooner than the median does.
        mean, below = rows[first, axis] + sums[axis] / count, 0
        for j in range(start, stop):
            keys[j] = rows[order[j], axis]
            below += keys[j] < mean
        while unit * CHILDREN < stop - start:
            unit *= CHILDREN
        middle = start + unit * min(max(round(below / unit), 1), (stop - start - 1) // unit)
        _select(keys, order, start, stop - 1, middle)
        waiting.append((middle, stop))
        waiting.append((start, middle))


def tree_order(rows: np.ndarray, leaf: int = CHILDREN) -> np.ndarray:
    """Each ``leaf`` rows then make a leaf, each 16 leaves a node, and so on: no link is stored."""
    order = np.arange(len(rows))
    _arrange(np.require(rows, np.float64, ["C", "W"]), order, leaf)
    return order
