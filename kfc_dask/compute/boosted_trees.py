"""The sum of many small decision trees.

A group of rows goes down each tree a level at a time. The rows do not wait for each other and no
branch depends on the data, so the processor overlaps them.
"""

from typing import NamedTuple

import numpy as np

from kfc_dask.compute.jit import compiled

# The bits of a node's `flags`.
BY_EQUALITY, GAPS_GO_LEFT = 1, 2
_ROWS_AT_ONCE = 256


class Trees(NamedTuple):
    """Arrays of shape (tree, node). A row goes left if its value is at most the threshold.

    ``children`` has the left and the right child of each node, and ``~leaf`` for a leaf.
    """

    features: np.ndarray
    thresholds: np.ndarray
    flags: np.ndarray
    children: np.ndarray
    leaves: np.ndarray


@compiled
def tree_totals(trees: Trees, X: np.ndarray, outputs: int) -> np.ndarray:
    """Shape (outputs, rows). Tree t adds to the output t modulo ``outputs``."""
    totals = np.zeros((outputs, len(X)))
    active, nodes = np.empty(_ROWS_AT_ONCE, np.uint32), np.empty(_ROWS_AT_ONCE, np.int16)
    for start in range(0, len(X), _ROWS_AT_ONCE):
        rows = X[start : start + _ROWS_AT_ONCE]
        for t in range(len(trees.features)):
            features, thresholds = trees.features[t], trees.thresholds[t]
            flags = trees.flags[t]
            children = trees.children[t]
            count = len(rows)
            for i in range(count):
                active[i], nodes[i] = i, 0
            while count:
                left_over = np.uintp(0)
                for k in range(count):
                    i = active[np.uintp(k)]
                    node = np.uintp(nodes[i])
                    x = rows[i, np.uintp(features[node])]
                    limit = thresholds[node]
                    flag = flags[node]
                    below = (x < limit) & (flag & BY_EQUALITY == 0)
                    left = below | (x == limit) | (x != x) & (flag & GAPS_GO_LEFT != 0)
                    child = children[node, np.uintp(not left)]
                    nodes[i], active[left_over] = child, i
                    left_over += np.uintp(child >= 0)
                count = int(np.intp(left_over))
            leaves, total = trees.leaves[t], totals[t % outputs, start:]
            for i in range(len(rows)):
                total[i] += leaves[np.uintp(~nodes[i])]
    return totals
