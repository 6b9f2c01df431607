"""Kernel sums through a tree of format 1: near rows one by one, far groups by their summaries.

A tile of neighbouring queries walks the tree twice. A short first walk bounds each query's total
weight from below. The second opens a node if, for any query, the error that its summary could
cause is more than a set share of that weight; the error is judged at the node's bounding box.
"""

import numpy as np

from kfc_dask.compute.block_trees import (
    CENTRE,
    HIGH,
    LOW,
    MOMENT,
    RADIUS,
    RIGHT,
    SCATTER,
    START,
    STOP,
    VARIANCE,
    Tree,
    tree_order,
)
from kfc_dask.compute.distances import EUCLIDEAN, SQEUCLIDEAN, Metric, distance_run
from kfc_dask.compute.families import Profile
from kfc_dask.compute.jit import compiled, inlined
from kfc_dask.compute.kernels import add_run, elasticity, roughness, weigh_run, weight_at
from kfc_dask.compute.lanes import (
    TILE_BYTES,
    Lanes,
    absolute,
    any_less,
    filled,
    load,
    maximum,
    minimum,
    multiply_add,
    sqrt,
    store,
    where_less,
)
from kfc_dask.compute.sums import Sums, fresh_shifts
from kfc_dask.compute.tiles import RUN, from_tiles, run_buffers, to_tiles, zero_tiles
from kfc_dask.engines.tree.sums import Accuracy

_LANES = TILE_BYTES // 8
_SUMMARIES_AT_ONCE = 16


@inlined
def _box_gap(tile: np.ndarray, tree: Tree, node: int) -> Lanes:
    """The squared distance to the node's bounding box."""
    total = filled(load(tile, 0), 0.0)
    for m in range(len(tile)):
        query = load(tile, m)
        gap = query - minimum(
            maximum(query, tree.vectors[node, LOW, m]), tree.vectors[node, HIGH, m]
        )
        total = multiply_add(gap, gap, total)
    return total


@inlined
def _scaled(metric: Metric, distance: Lanes) -> Lanes:
    return (distance * distance if metric.code == SQEUCLIDEAN else distance) * metric.first


@inlined
def _roughness(profile: Profile, metric: Metric, near: Lanes, radius: float) -> Lanes:
    u, middle = _scaled(metric, near), _scaled(metric, near + radius)
    return roughness(profile, u, middle - u, _scaled(metric, near + 2 * radius))


@inlined
def _add_summaries(
    metric: Metric,
    profile: Profile,
    tile: np.ndarray,
    tree: Tree,
    nodes: np.ndarray,
    tilted: bool,
    runs: np.ndarray,
    sums: np.ndarray,
    shift: Lanes,
) -> Lanes:
    weights, tilts, nearest = runs[0], runs[1], filled(shift, np.inf)
    for i in range(len(nodes)):
        # Weigh a node at its rows' RMS distance: a convex kernel then never overstates its weight.
        node, along = nodes[i], filled(shift, 0.0)
        square = filled(shift, tree.numbers[node, VARIANCE])
        for m in range(len(tile)):
            gap = load(tile, m) - tree.vectors[node, CENTRE, m]
            square = multiply_add(gap, gap, square)
            along = multiply_add(gap, tree.vectors[node, MOMENT, m], along)
        u = (sqrt(square) if metric.code == EUCLIDEAN else square) * metric.first
        power = -1.0 if metric.code == EUCLIDEAN else -2.0
        store(weights, i, u)
        store(tilts, i, elasticity(profile, u) * along * power / maximum(square, 1e-300))
        nearest = minimum(u, nearest)
    shift = weigh_run(profile, weights, len(nodes), nearest, shift, sums)
    for k in range(tree.totals.shape[1]):
        total = load(sums, k)
        for i in range(len(nodes)):
            value = tree.totals[nodes[i], k]
            if k == 1 and tilted:
                total = multiply_add(load(weights, i), load(tilts, i) + value, total)
            else:
                total = multiply_add(load(weights, i), value, total)
        store(sums, k, total)
    return shift


@inlined
def _nearer_child(tile: np.ndarray, tree: Tree, left: int, right: int) -> int:
    lead = 0.0
    for m in range(len(tile)):
        query = tile[m, _LANES // 2]
        lead += (query - tree.vectors[left, CENTRE, m]) ** 2
        lead -= (query - tree.vectors[right, CENTRE, m]) ** 2
    return left if lead < 0 else right


@compiled
def _walk(
    metric: Metric,
    profile: Profile,
    accuracy: Accuracy,
    tiles: np.ndarray,
    tree: Tree,
    runs: np.ndarray,
    totals: np.ndarray,
    shifts: np.ndarray,
) -> None:
    stack, accepted = np.empty(len(tree.links) + 1, np.int64), np.empty(RUN, np.int64)
    width, run = tree.values.shape[1], runs[0]
    for t in range(len(tiles)):
        tile, sums, shift = tiles[t], totals[t], load(shifts, t)
        for scouting in (True, False):
            stack[0], depth, waiting = 0, 1, 0
            while depth or waiting:
                if waiting == _SUMMARIES_AT_ONCE or not depth:
                    some, waiting = accepted[:waiting], 0
                    shift = _add_summaries(
                        metric, profile, tile, tree, some, not scouting, runs, sums, shift
                    )
                    continue
                depth -= 1
                node = stack[depth]
                start, stop, right = (
                    tree.links[node, START],
                    tree.links[node, STOP],
                    tree.links[node, RIGHT],
                )
                if start == stop:
                    continue
                near, radius = sqrt(_box_gap(tile, tree, node)), tree.numbers[node, RADIUS]
                rough = _roughness(profile, metric, near, radius)
                if scouting:
                    opens = any_less(near, where_less(0.99, rough, 0.1 * radius, -1.0))
                else:
                    largest = weight_at(profile, _scaled(metric, near), shift)
                    if profile.is_compact and not any_less(0.0, largest):
                        continue
                    # Use the first walk's sums (the last two lines) until this walk's are larger.
                    mass = maximum(load(sums, 0), load(sums, width))
                    moment = where_less(load(sums, 0), mass, load(sums, width + 1), load(sums, 1))
                    count, noise = tree.totals[node, 0], np.sqrt(tree.numbers[node, SCATTER])
                    pull = absolute(mass * tree.totals[node, 1] - moment * count)
                    risk = (
                        largest
                        * rough
                        * multiply_add(mass, noise + 0.1 * accuracy.unit * count, pull)
                    )
                    # Both sides are multiplied by the mass, to avoid a division. A query with no
                    # mass yet opens every node in reach.
                    allowed = where_less(
                        1e-100, mass, mass * mass * (accuracy.share * accuracy.unit), -1.0
                    )
                    opens = radius > 0 and any_less(allowed, where_less(0.0, largest, risk, -1.0))
                if not opens:
                    accepted[waiting] = node
                    waiting += 1
                elif right:
                    nearer = _nearer_child(tile, tree, node + 1, right)
                    stack[depth], stack[depth + 1] = node + 1 + right - nearer, nearer
                    depth += 2
                else:
                    for first in range(start, stop, RUN):
                        last = min(first + RUN, stop)
                        nearest = distance_run(metric, tile, tree.rows[first:last], run)
                        shift = weigh_run(profile, run, last - first, nearest, shift, sums)
                        add_run(sums, 0, run, tree.values[first:last])
            if scouting:
                store(sums, width, load(sums, 0))
                store(sums, width + 1, load(sums, 1))
                sums[:width] = 0.0
        store(shifts, t, shift)


def tree_sums(
    metric: Metric, profile: Profile, accuracy: Accuracy, queries: np.ndarray, tree: Tree
) -> Sums:
    order = tree_order(queries, _LANES, _LANES)[0]  # fills each tile with neighbours
    tiles, width = to_tiles(queries[order]), tree.values.shape[1]
    totals, shifts = zero_tiles(tiles, width + 2), fresh_shifts(profile, tiles)
    _walk(metric, profile, accuracy, tiles, tree, run_buffers(tiles, 2), totals, shifts)
    sums = Sums(from_tiles(totals[:, :width], len(order)), from_tiles(shifts, len(order)))
    return sums[np.argsort(order)]
