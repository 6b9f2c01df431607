"""Kernel sums through a cell's tree: near rows one by one, far groups by their summaries.

Each query walks alone, and meets the sixteen children of a node at once. A first descent to the
nearest leaf bounds its total weight from below. The walk then opens a child if the error that its
summary could cause, as judged at its bounding box, is more than a set share of that weight.
"""

from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from kfc_dask.compute.distances import EUCLIDEAN, Metric
from kfc_dask.compute.families import Profile
from kfc_dask.compute.jit import compiled, inlined
from kfc_dask.compute.kernels import elasticity, halvings, weight_at
from kfc_dask.compute.lanes import (
    CHILDREN,
    Lanes,
    absolute,
    any_less,
    filled,
    lanes_minimum,
    lanes_sum,
    less_bits,
    load_children,
    minimum,
    multiply_add,
    sqrt,
    store,
    where_less,
)
from kfc_dask.compute.sums import Sums
from kfc_dask.compute.tiles import aligned_zeros
from kfc_dask.engines.tree.nodes import (
    FAR,
    NOISE,
    RADIUS,
    TOTALS,
    Tree,
    box_squares,
    place_query,
    row_distances,
)

# What a leaf and a node cost, in pairs of the exact sum.
LEAF_COST, NODE_COST = 12, 48
# Nodes that may wait: fifteen siblings on each level of the deepest tree.
STACK = 256
# Weights may grow to 2 to this power before the sums are rescaled.
_HEADROOM = 8.0


class Accuracy(NamedTuple):
    """A summary may move a prediction by ``share`` x ``unit``, a typical error of the model.

    The aggregator adds ``prior`` to each query's weight, which steadies a query far from all rows.
    """

    share: float
    unit: float
    prior: float = 0.0


def no_sums(profile: Profile, queries: int, values: int) -> Sums:
    return Sums(np.zeros((queries, values)), np.full(queries, FAR if profile.decays else 0.0))


@inlined
def lowered(profile: Profile, u: Lanes, counts: Lanes, shift: float) -> float:
    """The shift that suits these distances too. A whole number loses nothing in float32."""
    if profile.decays:
        depths = where_less(0.0, counts, halvings(profile, u), np.inf)
        if any_less(depths, shift - _HEADROOM):
            return np.floor(lanes_minimum(depths))
    return shift


@inlined
def roughness(profile: Profile, u: Lanes, change: Lanes, farthest: Lanes) -> Lanes:
    """By what share of its largest weight a node's summary can be off: second order, at most 1.

    The node begins at ``u``, has its middle ``change`` further on, and ends before ``farthest``.
    """
    change = change * 2.0 if profile.squared else change
    if profile.decays:
        return minimum(change * change, 1.0)
    if not profile.is_compact:  # a heavy tail flattens as u grows
        change = change / (1.0 + u)
        return minimum(change * change, 1.0)
    if profile.has_gradient:  # near the cut-off, a small change is large beside the weight
        u, change = u * (1.0 / profile.reach), change * (1.0 / profile.reach)
        return minimum(change / (1.0 - minimum(u, 1.0)), 1.0) * minimum(change * 4.0, 1.0)
    # A step's summary is exact if the node is a single point, or lies wholly within reach.
    return where_less(farthest, profile.reach, 0.0, where_less(0.0, change, 1.0, 0.0))


@inlined
def _rescale(sums: np.ndarray, totals: np.ndarray, factor: float) -> None:
    for k in range(len(totals)):
        store(sums, k, load_children(sums, k) * factor)
        totals[k] *= factor


@inlined
def _space(
    metric: Metric, query: np.ndarray, tree: Tree, at: int, space: int
) -> tuple[Lanes, Lanes, Lanes, Lanes, Lanes, Lanes]:
    """One space's part of the scaled distance u to each child.

    That is u at its box, its growth from there to the middle, and u at the rows' RMS distance. Then
    come its slope for each unit of the gap, its variance over the rows, and how far its mean falls
    short of that u.
    """
    start, stop = (metric.split, len(query)) if space else (0, metric.split)
    scale, nodes, lines = metric.second if space else metric.first, tree.nodes, tree.lines
    box, radius = (
        box_squares(query, tree, at, start, stop),
        load_children(nodes, at + RADIUS + space),
    )
    square, spread = filled(box, 0.0), filled(box, 0.0)
    for m in range(start, stop):
        gap = load_children(nodes, at + lines.centre + m) - query[np.uintp(m)]
        variance = load_children(nodes, at + lines.variance + m)
        square = square + multiply_add(gap, gap, variance)
        spread = multiply_add(multiply_add(gap, gap, variance * 0.3), variance, spread)
    near = sqrt(box)
    if metric.code != EUCLIDEAN:
        change, slope = multiply_add(near, 2.0, radius) * radius, filled(box, 2 * scale)
        spread = spread * slope * slope
        return box * scale, change * scale, square * scale, slope, spread, filled(box, 0.0)
    mean = sqrt(square)
    inverse = where_less(0.0, mean, 1.0 / mean, 0.0)
    slope, along = inverse * scale, spread * inverse * inverse
    return (
        near * scale,
        radius * scale,
        mean * scale,
        slope,
        along * scale * scale,
        along * slope * 0.5,
    )


@inlined
def _along(query: np.ndarray, tree: Tree, at: int, k: int, start: int, stop: int) -> Lanes:
    """Value k's first moment along the line from the query to each child."""
    nodes, lines = tree.nodes, tree.lines
    total, moments = filled(load_children(nodes, at), 0.0), lines.moments + (k - 1) * lines.width
    for m in range(start, stop):
        gap = load_children(nodes, at + lines.centre + m) - query[np.uintp(m)]
        total = multiply_add(gap, load_children(nodes, at + moments + m), total)
    return total


@compiled
def _walk(
    metric: Metric,
    profile: Profile,
    accuracy: Accuracy,
    tree: Tree,
    queries: np.ndarray,
    chosen: np.ndarray,
    all_totals: np.ndarray,
    shifts: np.ndarray,
    sums: np.ndarray,
) -> int:
    lines, nodes, leaves, cost = tree.lines, tree.nodes, tree.leaves, 0
    stack, query = np.empty(STACK, np.int64), np.empty(lines.width, nodes.dtype)
    totals, means = np.empty(lines.values), np.zeros(lines.values, nodes.dtype)
    for i in chosen:
        place_query(tree, queries, i, query)
        shift, mass, floor, judged = shifts[i], 0.0, 0.0, 0.0
        for k in range(lines.values):
            totals[k] = all_totals[i, k]
        for turn in range(0 if totals[0] == 0.0 else 1, 2):
            scouting, stack[0], depth, last_shift = turn == 0, len(tree.children) - 1, 1, np.nan
            sums[:] = 0.0
            while depth:
                depth -= 1
                node, cost = stack[depth], cost + NODE_COST
                at = node * lines.node
                counts = load_children(nodes, at + TOTALS)
                near, change, u, slope, spread, short = _space(metric, query, tree, at, 0)
                other_slope = slope
                if metric.second != 0.0:
                    other = _space(metric, query, tree, at, 1)
                    near, change, u = near + other[0], change + other[1], u + other[2]
                    other_slope, spread, short = other[3], spread + other[4], short + other[5]
                lower = lowered(profile, u, counts, shift)
                if lower < shift:
                    factor, shift = 2.0 ** (lower - shift), lower
                    _rescale(sums, totals, factor)
                    mass, judged = mass * factor, judged * factor
                if shift != last_shift:
                    floor, last_shift = accuracy.prior * 2.0 ** min(shift, 900.0), shift

                if scouting:
                    urge = where_less(0.0, counts, multiply_add(near, 4.0, u), np.inf)
                    urge, allowed = lanes_minimum(urge) - urge, -1e-37
                else:
                    reached = totals[0] + lanes_sum(load_children(sums, 0))
                    mass = max(mass, reached)
                    if reached > 1.5 * judged:
                        judged = reached
                        for k in range(1, 1 + lines.steering):
                            total = totals[k] + lanes_sum(load_children(sums, k))
                            means[k] = total / (reached + floor)
                    pull = multiply_add(
                        counts, 0.1 * accuracy.unit, load_children(nodes, at + NOISE)
                    )
                    for k in range(1, 1 + lines.steering):
                        pull = pull + absolute(
                            load_children(nodes, at + TOTALS + k) - counts * means[k]
                        )
                    rough = roughness(profile, near, change, multiply_add(change, 4.0, near))
                    # The bound is loose for most nodes, but one around the query may reach it.
                    rough = where_less(0.0, near, rough, rough * 4.0)
                    urge = weight_at(profile, near, shift) * rough * pull
                    # A query with no weight yet opens every node in reach.
                    allowed = (mass + floor) * (accuracy.share * accuracy.unit)

                weights = where_less(allowed, urge, 0.0, weight_at(profile, u, shift))
                steepness = where_less(0.0, weights * u, elasticity(profile, u) / u, 0.0)
                # A convex kernel weighs rows too little at their RMS distance: a safe bound for
                # the scout, and else mended to the second order.
                mend = filled(u, 1.0)
                if not scouting:
                    bend = spread * steepness * (0.5 if profile.decays else 0.0)
                    mend = minimum(multiply_add(bend - short, steepness, 1.0), 4.0)
                store(sums, 0, multiply_add(weights * mend, counts, load_children(sums, 0)))
                for k in range(1, lines.values):
                    tilt = _along(query, tree, at, k, 0, metric.split) * slope
                    if metric.second != 0.0:
                        along = _along(query, tree, at, k, metric.split, lines.width)
                        tilt = multiply_add(along, other_slope, tilt)
                    # Only a gentle slope is a line across the whole node.
                    tilt = where_less(change, 0.0 if scouting else 30.0, tilt * steepness, 0.0)
                    total = multiply_add(load_children(nodes, at + TOTALS + k), mend, tilt)
                    store(sums, k, multiply_add(weights, total, load_children(sums, k)))

                opened, first = less_bits(allowed, urge), tree.children[node]
                opened &= -opened if scouting else -1  # the first of equally near children
                while opened:
                    child = first + trailing_zeros(opened)
                    opened &= opened - 1
                    if first >= tree.leaf_count:
                        stack[depth], depth = child - tree.leaf_count, depth + 1
                        continue
                    at, cost = child * lines.leaf, cost + LEAF_COST
                    u, counts = (
                        row_distances(metric, query, leaves, at),
                        load_children(leaves, at + lines.width),
                    )
                    lower = lowered(profile, u, counts, shift)
                    if lower < shift:
                        factor, shift = 2.0 ** (lower - shift), lower
                        _rescale(sums, totals, factor)
                        mass, judged = mass * factor, judged * factor
                    weights = weight_at(profile, u, shift)
                    for k in range(lines.values):
                        values = load_children(leaves, at + lines.width + k)
                        store(sums, k, multiply_add(weights, values, load_children(sums, k)))
            if scouting:
                mass = judged = lanes_sum(load_children(sums, 0))
                floor = accuracy.prior * 2.0 ** min(shift, 900.0)
                for k in range(1, 1 + lines.steering):
                    means[k] = lanes_sum(load_children(sums, k)) / max(mass + floor, 1e-300)
        for k in range(lines.values):
            all_totals[i, k] = totals[k] + lanes_sum(load_children(sums, k))
        shifts[i] = shift
    return cost


def add_tree_sums(
    metric: Metric,
    profile: Profile,
    accuracy: Accuracy,
    tree: Tree,
    queries: np.ndarray,
    chosen: np.ndarray,
    sums: Sums,
) -> int:
    """Add this tree's rows to the ``sums`` of the ``chosen`` queries, and give the cost."""
    scratch = aligned_zeros((tree.lines.values, CHILDREN), tree.nodes.dtype)
    return _walk(metric, profile, accuracy, tree, queries, chosen, sums.totals, sums.shift, scratch)
