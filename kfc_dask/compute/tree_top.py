"""The top of the tree: the planes that cut space into cells, and which queries a cell can reach."""

import numpy as np

from kfc_dask.compute.distances import EUCLIDEAN, Metric
from kfc_dask.compute.jit import compiled, inlined
from kfc_dask.compute.lanes import CHILDREN, load_children, multiply_add, store
from kfc_dask.compute.tiles import plain

# The columns of the planes, which are in preorder. Rows on a plane are parted by their numbers,
# so that a million equal rows make no giant cell.
_AXIS, _VALUE, _NUMBER, _LEFT_CELLS = range(4)
# Neighbouring queries whose common box is tested before they are.
GROUP = 256


def planes_of(points: np.ndarray, numbers: np.ndarray, cells: int) -> np.ndarray:
    """The cuts that give each cell an equal share of these sampled rows."""
    if cells == 1:
        return np.empty((0, 4))
    # Mean deviations, since one wild row would own a variance.
    deviations = np.sort(np.abs(points - np.median(points, axis=0)), axis=0)
    axis = int(deviations[: -(-99 * len(points) // 100)].sum(axis=0).argmax())
    order, left = np.lexsort((numbers, points[:, axis])), cells // 2
    below, above = np.split(order, [len(order) * left // cells])
    sides = (below, left), (above, cells - left)
    plane = [[axis, points[above[0], axis], numbers[above[0]], left]]
    return np.concatenate([plane, *(planes_of(points[s], numbers[s], n) for s, n in sides)])


@compiled
def _descend(planes: np.ndarray, points: np.ndarray, numbers: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(points)):
        plane, cell, cells = 0, 0, len(planes) + 1
        while cells > 1:
            x, left = points[i, int(planes[plane, _AXIS])], int(planes[plane, _LEFT_CELLS])
            value = planes[plane, _VALUE]
            right = (x > value) | ((x == value) & (numbers[i] >= planes[plane, _NUMBER]))
            plane, cell = plane + (left if right else 1), cell + (left if right else 0)
            cells = cells - left if right else left
        out[i] = cell


def cells_of(
    planes: np.ndarray, points: np.ndarray, numbers: np.ndarray | None = None
) -> np.ndarray:
    """The cell that each point lies in. A query has no number."""
    cells, numbers = (
        np.empty(len(points), np.int32),
        np.zeros(len(points)) if numbers is None else numbers,
    )
    _descend(plain(planes), plain(points), plain(numbers), cells)
    return cells.astype(np.min_scalar_type(len(planes)))  # small numbers sort fastest


@compiled
def _turn(points: np.ndarray, centre: np.ndarray, axes: np.ndarray, out: np.ndarray) -> None:
    gaps, line = np.zeros((len(centre), CHILDREN)), np.empty((1, CHILDREN))
    for start in range(0, len(points), CHILDREN):
        count = min(CHILDREN, len(points) - start)
        for i in range(count):
            for m in range(len(centre)):
                gaps[m, i] = points[np.uintp(start + i), m] - centre[m]
        for k in range(len(axes)):
            total = load_children(gaps, 0) * axes[k, 0]
            for m in range(1, len(centre)):
                total = multiply_add(load_children(gaps, m), axes[k, m], total)
            store(line, 0, total)
            for i in range(count):
                out[np.uintp(start + i), k] = line[0, i]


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
