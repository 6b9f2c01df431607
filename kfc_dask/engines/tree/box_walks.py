"""What needs only boxes: the nearest rows, a histogram of those in reach, and a cell's outline."""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from kfc_dask.compute.distances import Metric
from kfc_dask.compute.jit import compiled, inlined
from kfc_dask.compute.kernels import Profile, weight_at
from kfc_dask.compute.lanes import (
    CHILDREN,
    Lanes,
    filled,
    lanes_sum,
    less_bits,
    load_children,
    maximum,
    minimum,
    multiply_add,
    store,
    where_less,
)
from kfc_dask.compute.sums import Sums
from kfc_dask.compute.tiles import aligned_zeros, plain
from kfc_dask.engines.tree.nodes import (
    TOTALS,
    Tree,
    box_distances,
    lowered,
    place_query,
    row_distances,
    scaled,
)

# Boxes lie on turned axes and rows on their own, so their distances differ by rounding.
SLACK = 1 + 1e-9
# Nodes that may wait: fifteen siblings on each level of the deepest tree.
_STACK = 256


@inlined
def _push_nearest_last(
    keys: Lanes, bits: int, first: int, lane_keys: np.ndarray, waiting: np.ndarray, depth: int
) -> int:
    """Stack (key, number) of the children with a bit, so that the lowest key is taken next."""
    store(lane_keys, 0, keys)
    bottom = depth
    while bits:
        lane, at = trailing_zeros(bits), depth
        bits &= bits - 1
        depth += 1
        key = lane_keys[0, lane]
        while at > bottom and waiting[at - 1, 0] < key:
            waiting[at, 0], waiting[at, 1] = waiting[at - 1, 0], waiting[at - 1, 1]
            at -= 1
        waiting[at, 0], waiting[at, 1] = key, first + lane
    return depth


@inlined
def _insert(best: np.ndarray, distance: float, number: float, weight: float) -> None:
    at = len(best)
    while at and (
        best[at - 1, 0] > distance or (best[at - 1, 0] == distance and best[at - 1, 1] > number)
    ):
        at -= 1
        if at + 1 < len(best):
            best[at + 1, 0], best[at + 1, 1], best[at + 1, 2] = (
                best[at, 0],
                best[at, 1],
                best[at, 2],
            )
    if at < len(best):
        best[at, 0], best[at, 1], best[at, 2] = distance, number, weight


@compiled
def _nearest(
    metric: Metric,
    tree: Tree,
    rows: np.ndarray,
    numbers: np.ndarray,
    turned: np.ndarray,
    queries: np.ndarray,
    chosen: np.ndarray,
    found: np.ndarray,
    lanes: np.ndarray,
) -> None:
    lines = tree.lines
    waiting = np.empty((_STACK, 2))
    query = np.empty(tree.lines.width)
    for i in chosen:
        place_query(tree, turned, i, query)
        best = found[i]
        point = queries[i]
        depth = 1
        waiting[0, 0], waiting[0, 1] = 0.0, tree.leaf_count + len(tree.children) - 1
        while depth:
            depth -= 1
            child = int(waiting[depth, 1])
            limit = best[-1, 0] * SLACK + 1e-300
            if waiting[depth, 0] > limit:
                continue
            if child >= tree.leaf_count:
                node = child - tree.leaf_count
                near = box_distances(metric, query, tree, node * lines.node)
                counts = load_children(tree.nodes, node * lines.node + TOTALS)
                bits = less_bits(near, limit) & less_bits(0.0, counts)
                depth = _push_nearest_last(near, bits, tree.children[node], lanes, waiting, depth)
                continue
            u = row_distances(metric, point, rows, child * lines.width)
            at = child * lines.leaf
            bits = less_bits(u, limit) & less_bits(
                0.0, load_children(tree.leaves, at + lines.width)
            )
            store(lanes, 0, u)
            while bits:
                lane = trailing_zeros(bits)
                bits &= bits - 1
                weight = tree.leaves[at + lines.width, lane]
                _insert(best, lanes[0, lane], numbers[child * CHILDREN + lane], weight)


def in_leaves(rows: np.ndarray) -> np.ndarray:
    """A line for each leaf and column."""
    padded = np.concatenate([rows, np.zeros((-len(rows) % CHILDREN, rows.shape[1]))])
    return plain(padded.reshape(-1, CHILDREN, rows.shape[1]).swapaxes(1, 2)).reshape(-1, CHILDREN)


def add_nearest(
    metric: Metric,
    tree: Tree,
    rows: np.ndarray,
    numbers: np.ndarray,
    turned: np.ndarray,
    queries: np.ndarray,
    chosen: np.ndarray,
    found: np.ndarray,
) -> None:
    """Bring this tree's rows into ``found``: (distance, number, weight), nearest and then earliest.

    Distances are between ``queries`` and the ``rows`` from ``in_leaves``, both unturned, so that
    they tie wherever the exact search's do.
    """
    scratch = aligned_zeros((1, CHILDREN))
    _nearest(metric, tree, rows, numbers, turned, queries, chosen, found, scratch)


@compiled
def _histogram(
    metric: Metric,
    profile: Profile,
    lost_share: float,
    tree: Tree,
    bins: np.ndarray,
    queries: np.ndarray,
    chosen: np.ndarray,
    all_totals: np.ndarray,
    shifts: np.ndarray,
    lanes: np.ndarray,
) -> None:
    lines = tree.lines
    waiting = np.empty((_STACK, 2))
    query = np.empty(tree.lines.width)
    for i in chosen:
        place_query(tree, queries, i, query)
        totals = all_totals[i]
        shift = shifts[i]
        depth = 1
        waiting[0, 1] = tree.leaf_count + len(tree.children) - 1
        while depth:
            depth -= 1
            child = int(waiting[depth, 1])
            if child >= tree.leaf_count:
                node = child - tree.leaf_count
                near = box_distances(metric, query, tree, node * lines.node)
                counts = load_children(tree.nodes, node * lines.node + TOTALS)
                most = weight_at(profile, near, shift) * counts
                # A node uses at most a quarter of what is left, so the limit is never passed.
                allowed = max(lost_share * totals[0] - totals[-1], 0.0) / (4 * CHILDREN)
                totals[-1] += lanes_sum(where_less(allowed, most, 0.0, most))
                bits = less_bits(allowed, most)
                depth = _push_nearest_last(near, bits, tree.children[node], lanes, waiting, depth)
                continue
            at = child * lines.leaf
            u = row_distances(metric, query, tree.leaves, at)
            counts = load_children(tree.leaves, at + lines.width)
            lower = lowered(profile, where_less(0.0, counts, u, np.inf), shift)
            if lower < shift:
                factor, shift = 2.0 ** (lower - shift), lower
                for k in range(len(totals)):
                    totals[k] *= factor
            weights = weight_at(profile, u, shift) * counts
            totals[0] += lanes_sum(weights)
            store(lanes, 0, weights)
            for lane in range(CHILDREN):
                totals[bins[np.uintp(child * CHILDREN + lane)]] += lanes[0, lane]
        shifts[i] = shift


def add_histograms(
    metric: Metric,
    profile: Profile,
    lost_share: float,
    tree: Tree,
    bins: np.ndarray,
    queries: np.ndarray,
    chosen: np.ndarray,
    sums: Sums,
) -> None:
    """Add the rows' weights to their ``bins``, but for far ones with ``lost_share`` of it at most.

    The totals are the whole weight, each bin's, and a bound on the weight that was left out.
    """
    columns = np.ones(tree.leaf_count * CHILDREN, np.uintp)
    columns[: len(bins)] = 1 + bins
    arrays = columns, queries, chosen, sums.totals, sums.shift, aligned_zeros((1, CHILDREN))
    _histogram(metric, profile, lost_share, tree, *arrays)


@compiled
def _bound_weights(
    metric: Metric,
    profile: Profile,
    outline: np.ndarray,
    queries: np.ndarray,
    chosen: np.ndarray,
    shifts: np.ndarray,
    bounds: np.ndarray,
) -> None:
    width = queries.shape[1]
    for j in range(len(chosen)):
        i = chosen[j]
        total = zeros = filled(load_children(outline, 0), 0.0)
        for at in range(0, len(outline), 2 * width + 1):
            first = second = zeros
            for m in range(width):
                x, low = queries[i, m], load_children(outline, at + m)
                gap = minimum(maximum(low, x), load_children(outline, at + width + m)) - x
                if m < metric.split:
                    first = multiply_add(gap, gap, first)
                else:
                    second = multiply_add(gap, gap, second)
            u = scaled(metric, first, metric.first)
            if metric.second != 0.0:
                u = u + scaled(metric, second, metric.second)
            weights = load_children(outline, at + 2 * width)
            total = multiply_add(weight_at(profile, u, shifts[i]), weights, total)
        bounds[j] = lanes_sum(total)


def weight_bounds(
    metric: Metric,
    profile: Profile,
    boxes: np.ndarray,
    weights: np.ndarray,
    queries: np.ndarray,
    chosen: np.ndarray,
    shifts: np.ndarray,
) -> np.ndarray:
    """The most that rows of these ``weights`` in these ``boxes`` weigh for each chosen query."""
    # All cells list as many boxes as the largest one has, and the spare ones weigh nothing.
    outline = in_leaves(np.column_stack([boxes[:, 0], boxes[:, 1], weights])[weights > 0])
    bounds = np.empty(len(chosen))
    _bound_weights(metric, profile, outline, queries, chosen, shifts, bounds)
    return bounds
