"""The sum of many small decision trees.

A group of walks goes down a level at a time: many rows through one tree, or one row through many
trees. The walks do not wait for each other and no branch depends on the data, so the processor
overlaps them.
"""

from typing import NamedTuple

import numpy as np

from kfc_dask.compute.jit import compiled, inlined

# The bits of a node's `flags`.
BY_EQUALITY, GAPS_GO_LEFT = 1, 2
_WALKS_AT_ONCE = 256
# Fewer rows than this are too few to overlap, and each walks many trees at once.
_FEWEST_ROWS_TOGETHER = 16


class Trees(NamedTuple):
    """Arrays of shape (tree, node). A row goes left if its value is at most the threshold.

    ``children`` has the left and the right child of each node, and ``~leaf`` for a leaf.
    """

    features: np.ndarray
    thresholds: np.ndarray
    flags: np.ndarray
    children: np.ndarray
    leaves: np.ndarray


class _Group(NamedTuple):
    """Walk i of the ``walks`` has the row ``row + i * row_step``, and likewise its tree."""

    walks: int
    row: int
    row_step: int
    tree: int
    tree_step: int


@inlined
def _descend(
    trees: Trees, X: np.ndarray, group: _Group, active: np.ndarray, nodes: np.ndarray
) -> None:
    """Leave ``~leaf`` of each walk in ``nodes``."""
    count = group.walks
    for i in range(count):
        active[i], nodes[i] = i, 0
    while count:
        left_over = np.uintp(0)
        for k in range(count):
            i = active[np.uintp(k)]
            row = np.uintp(group.row + i * group.row_step)
            tree = np.uintp(group.tree + i * group.tree_step)
            node = np.uintp(nodes[i])
            x = X[row, np.uintp(trees.features[tree, node])]
            limit, flag = trees.thresholds[tree, node], trees.flags[tree, node]
            below = (x < limit) & (flag & BY_EQUALITY == 0)
            left = below | (x == limit) | (x != x) & (flag & GAPS_GO_LEFT != 0)
            child = trees.children[tree, node, np.uintp(not left)]
            nodes[i], active[left_over] = child, i
            left_over += np.uintp(child >= 0)
        count = int(np.intp(left_over))


@compiled
def _add_tree_by_tree(
    trees: Trees, X: np.ndarray, active: np.ndarray, nodes: np.ndarray, totals: np.ndarray
) -> None:
    for first in range(0, len(X), _WALKS_AT_ONCE):
        count = min(len(X) - first, _WALKS_AT_ONCE)
        for t in range(len(trees.features)):
            _descend(trees, X, _Group(count, first, 1, t, 0), active, nodes)
            leaves, total = trees.leaves[t], totals[t % len(totals), first:]
            for i in range(count):
                total[i] += leaves[np.uintp(~nodes[i])]


@compiled
def _add_row_by_row(
    trees: Trees, X: np.ndarray, active: np.ndarray, nodes: np.ndarray, totals: np.ndarray
) -> None:
    for row in range(len(X)):
        for first in range(0, len(trees.features), _WALKS_AT_ONCE):
            count = min(len(trees.features) - first, _WALKS_AT_ONCE)
            _descend(trees, X, _Group(count, row, 0, first, 1), active, nodes)
            for t in range(first, first + count):
                totals[t % len(totals), row] += trees.leaves[t, np.uintp(~nodes[t - first])]


def tree_totals(trees: Trees, X: np.ndarray, outputs: int) -> np.ndarray:
    """Shape (outputs, rows). Tree t adds to the output t modulo ``outputs``."""
    totals = np.zeros((outputs, len(X)))
    active, nodes = np.empty(_WALKS_AT_ONCE, np.uint32), np.empty(_WALKS_AT_ONCE, np.int16)
    add = _add_row_by_row if len(X) < _FEWEST_ROWS_TOGETHER else _add_tree_by_tree
    add(trees, X, active, nodes, totals)
    return totals
