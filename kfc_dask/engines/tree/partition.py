"""Cutting space: the planes between cells, and the order of the rows within a cell."""

import numpy as np

from kfc_dask.compute.distances import EUCLIDEAN, Metric
from kfc_dask.compute.jit import compiled, inlined
from kfc_dask.compute.lanes import CHILDREN, load_children, multiply_add, store
from kfc_dask.compute.tiles import plain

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


# The columns of the planes, which are in preorder. Rows on a plane are parted by their numbers,
# so that a million equal rows make no giant cell.
_AXIS, _VALUE, _NUMBER, _LEFT_CELLS = range(4)
# Neighbouring queries whose common box is tested before they are.
GROUP = 64


def planes_of(points: np.ndarray, numbers: np.ndarray, cells: int) -> np.ndarray:
    """The cuts that give each cell an equal share of these sampled rows."""
    if cells == 1:
        return np.empty((0, 4))
    # Mean deviations, since one wild row would own a variance.
    deviations = np.sort(np.abs(points - np.median(points, axis=0)), axis=0)
    axis = int(deviations[: -(-99 * len(points) // 100)].sum(axis=0).argmax())
    order = np.lexsort((numbers, points[:, axis]))
    left = cells // 2
    below, above = np.split(order, [len(order) * left // cells])
    sides = (below, left), (above, cells - left)
    plane = [[axis, points[above[0], axis], numbers[above[0]], left]]
    return np.concatenate([plane, *(planes_of(points[s], numbers[s], n) for s, n in sides)])


@compiled
def _descend(planes: np.ndarray, points: np.ndarray, numbers: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(points)):
        plane, cell, cells = 0, 0, len(planes) + 1
        while cells > 1:
            x = points[i, int(planes[plane, _AXIS])]
            left = int(planes[plane, _LEFT_CELLS])
            value = planes[plane, _VALUE]
            right = (x > value) | ((x == value) & (numbers[i] >= planes[plane, _NUMBER]))
            plane, cell = plane + (left if right else 1), cell + (left if right else 0)
            cells = cells - left if right else left
        out[i] = cell


def cells_of(
    planes: np.ndarray, points: np.ndarray, numbers: np.ndarray | None = None
) -> np.ndarray:
    """The cell that each point lies in. A query has no number."""
    cells = np.empty(len(points), np.int32)
    numbers = np.zeros(len(points)) if numbers is None else numbers
    _descend(plain(planes), plain(points), plain(numbers), cells)
    return cells.astype(np.min_scalar_type(len(planes)))  # small numbers sort fastest


@inlined
def turn_run(
    points: np.ndarray, centre: np.ndarray, axes: np.ndarray, gaps: np.ndarray, run: np.ndarray
) -> None:
    """Put up to sixteen points into ``run``, a line for each axis. ``gaps`` is scratch like it."""
    for i in range(len(points)):
        for m in range(len(centre)):
            gaps[m, i] = points[i, m] - centre[m]
    for k in range(len(axes)):
        total = load_children(gaps, 0) * axes[k, 0]
        for m in range(1, len(centre)):
            total = multiply_add(load_children(gaps, m), axes[k, m], total)
        store(run, k, total)


@compiled
def _turn(points: np.ndarray, centre: np.ndarray, axes: np.ndarray, out: np.ndarray) -> None:
    gaps, run = np.zeros((len(centre), CHILDREN)), np.empty((len(axes), CHILDREN))
    for start in range(0, len(points), CHILDREN):
        some = points[start : start + CHILDREN]
        turn_run(some, centre, axes, gaps, run)
        for i in range(len(some)):
            for k in range(len(axes)):
                out[np.uintp(start + i), k] = run[k, i]


def turned(points: np.ndarray, centre: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """On other axes, a row each. Unlike BLAS, this rounds a point alike wherever it stands."""
    out = np.empty((len(points), len(axes)))
    _turn(plain(points), plain(centre), plain(axes), out)
    return out


@compiled
def _widen(points: np.ndarray, groups: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
    for i in range(len(points)):
        for m in range(points.shape[1]):
            low[groups[i], m] = min(low[groups[i], m], points[i, m])
            high[groups[i], m] = max(high[groups[i], m], points[i, m])


def boxes_of(points: np.ndarray, groups: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each group's lowest and highest coordinates."""
    low, high = (np.full((count, points.shape[1]), end) for end in (np.inf, -np.inf))
    _widen(plain(points), plain(groups, np.int32), low, high)
    return low, high


@inlined
def _apart(metric: Metric, low: np.ndarray, high: np.ndarray, i: int, box: np.ndarray) -> float:
    """The scaled distance from box i to the other."""
    first, second = 0.0, 0.0
    for m in range(low.shape[1]):
        gap = max(box[0, m] - high[i, m], low[i, m] - box[1, m], 0.0)
        if m < metric.split:
            first += gap * gap
        else:
            second += gap * gap
    if metric.code == EUCLIDEAN:
        first, second = np.sqrt(first), np.sqrt(second)
    return first * metric.first + second * metric.second


@compiled
def within_reach(
    metric: Metric,
    box: np.ndarray,
    queries: np.ndarray,
    reach: np.ndarray,
    groups: tuple[np.ndarray, np.ndarray, np.ndarray],
    start: int,
    stop: int,
) -> np.ndarray:
    """The queries that are within their ``reach`` of the box, but for those from start to stop.

    ``groups`` has the lowest and highest coordinates, and the largest reach, of each ``GROUP``.
    """
    (low, high, widest), chosen, count = groups, np.empty(len(queries), np.int64), 0
    for group in range(len(low)):
        if _apart(metric, low, high, group, box) <= widest[group]:
            for i in range(group * GROUP, min((group + 1) * GROUP, len(queries))):
                chosen[count] = i
                count += (not start <= i < stop) and _apart(
                    metric, queries, queries, i, box
                ) <= reach[i]
    return chosen[:count]
