"""The nodes of the binary trees that format 1 stored, from an order of rows and its splits."""

from typing import NamedTuple

import numpy as np

from kfc_dask.compute.jit import compiled, inlined
from kfc_dask.compute.tiles import plain

# Positions in a node's entry of ``Tree.vectors``, ``Tree.numbers`` and ``Tree.links``.
LOW, HIGH, CENTRE, MOMENT = range(4)
VARIANCE, RADIUS, SCATTER = range(3)
START, STOP, RIGHT = range(3)


class Tree(NamedTuple):
    """Nodes in preorder, so that a left child follows its parent.

    ``links`` has each node's rows and its right child, 0 for a leaf. ``vectors`` has its bounding
    box, its centroid, and the first moment of the second value. ``numbers`` has the rows' mean
    squared distance from the centroid, half the box's diagonal, and the second value's sum of
    squared deviations. ``totals`` has the sums of the values; the first is the row's weight.
    """

    rows: np.ndarray
    values: np.ndarray
    links: np.ndarray
    vectors: np.ndarray
    numbers: np.ndarray
    totals: np.ndarray


@inlined
def _select(rows: np.ndarray, order: np.ndarray, axis: int, low: int, high: int, k: int) -> None:
    """Arrange the rows from low to high so that those lowest on the axis come before k."""
    while low < high:
        pivot, i, j = rows[(low + high) // 2, axis], low, high
        while i <= j:
            while rows[i, axis] < pivot:
                i += 1
            while rows[j, axis] > pivot:
                j -= 1
            if i <= j:
                order[i], order[j] = order[j], order[i]
                for m in range(rows.shape[1]):
                    rows[i, m], rows[j, m] = rows[j, m], rows[i, m]
                i, j = i + 1, j - 1
        low, high = (i if j < k else low), (j if k < i else high)


@compiled
def _split(rows: np.ndarray, order: np.ndarray, leaf: int, step: int, splits: np.ndarray) -> None:
    waiting, node = [(0, len(rows))], 0
    sums, squares = np.empty(rows.shape[1]), np.empty(rows.shape[1])
    while waiting:
        start, stop = waiting.pop()
        node += 1
        if stop - start <= leaf:
            continue
        sums[:], squares[:] = 0.0, 0.0
        for j in range(start, stop):
            for m in range(len(sums)):
                gap = rows[j, m] - rows[start, m]
                sums[m] += gap
                squares[m] += gap * gap
        axis, widest = 0, 0.0
        for m in range(len(sums)):
            if squares[m] - sums[m] ** 2 / (stop - start) > widest:
                axis, widest = m, squares[m] - sums[m] ** 2 / (stop - start)
        if widest == 0.0:  # equal rows cannot be split, so they stay in one leaf
            continue
        # Split at the mean: it separates outliers from the bulk sooner than the median does.
        mean, below = rows[start, axis] + sums[axis] / (stop - start), 0
        for j in range(start, stop):
            below += rows[j, axis] < mean
        middle = start + step * min(max(round(below / step), 1), (stop - start - 1) // step)
        _select(rows, order, axis, start, stop - 1, middle)
        splits[node - 1] = middle
        waiting.append((middle, stop))
        waiting.append((start, middle))


def tree_order(rows: np.ndarray, leaf: int = 16, step: int = 4) -> tuple[np.ndarray, ...]:
    """The rows' order, and where each node splits them: at a multiple of ``step``, or 0."""
    order, splits = np.arange(len(rows)), np.zeros(len(rows))
    _split(np.array(rows, np.float64, order="C"), order, leaf, step, splits)
    return order, splits


@compiled
def _link(splits: np.ndarray, kept_before: np.ndarray, links: np.ndarray) -> None:
    waiting = [(0, len(splits), -1)]
    for node in range(len(links)):
        start, stop, parent = waiting.pop()
        links[node, START], links[node, STOP] = kept_before[start], kept_before[stop]
        if parent >= 0:
            links[parent, RIGHT] = node
        if splits[node]:
            waiting.append((int(splits[node]), stop, node))
            waiting.append((start, int(splits[node]), -1))


@compiled
def _summarise(tree: Tree) -> None:
    rows, values, links, vectors, numbers, totals = tree
    for node in range(len(links) - 1, -1, -1):
        start, stop, right = links[node, START], links[node, STOP], links[node, RIGHT]
        if start == stop:
            continue
        # A leaf is summarised from its rows, and any other node from its two children.
        first, last, step = (node + 1, right + 1, right - node - 1) if right else (start, stop, 1)
        sums = totals if right else values
        for part in range(first, last, step):
            for k in range(totals.shape[1]):
                totals[node, k] += sums[part, k]
        count = totals[node, 0]
        mean, variance, diagonal, scatter = totals[node, 1] / count, 0.0, 0.0, 0.0
        for m in range(rows.shape[1]):
            low, high, centre, moment = np.inf, -np.inf, 0.0, 0.0
            for part in range(first, last, step):
                if sums[part, 0]:
                    low = min(low, vectors[part, LOW, m] if right else rows[part, m])
                    high = max(high, vectors[part, HIGH, m] if right else rows[part, m])
                    centre += sums[part, 0] * (vectors[part, CENTRE, m] if right else rows[part, m])
            centre = min(max(centre / count, low), high)
            for part in range(first, last, step):
                gap = (vectors[part, CENTRE, m] if right else rows[part, m]) - centre
                variance += sums[part, 0] * gap * gap
                moment += sums[part, 1] * gap + (vectors[part, MOMENT, m] if right else 0.0)
            vectors[node, LOW, m], vectors[node, HIGH, m] = low, high
            vectors[node, CENTRE, m], vectors[node, MOMENT, m] = centre, moment
            diagonal += (high - low) ** 2
        for part in range(first, last, step):
            if sums[part, 0]:
                scatter += (sums[part, 1] - mean * sums[part, 0]) ** 2 / sums[part, 0]
                if right:
                    variance += sums[part, 0] * numbers[part, VARIANCE]
                    scatter += numbers[part, SCATTER]
        numbers[node, VARIANCE], numbers[node, SCATTER] = variance / count, scatter
        numbers[node, RADIUS] = np.sqrt(diagonal) / 2


def summarised(splits: np.ndarray, kept: np.ndarray, rows: np.ndarray, values: np.ndarray) -> Tree:
    """The tree of those ordered rows that are ``kept``; ``rows`` and ``values`` hold only them."""
    nodes = 2 * np.count_nonzero(splits) + 1
    links = np.zeros((nodes, 3), np.int64)
    _link(plain(splits), np.concatenate([[0], np.cumsum(kept)]), links)
    shapes = (4, rows.shape[1]), (3,), (values.shape[1],)
    tree = Tree(plain(rows), plain(values), links, *(np.zeros((nodes, *s)) for s in shapes))
    _summarise(tree)
    return tree
