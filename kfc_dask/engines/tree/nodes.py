"""The tree of one cell: its rows and the summaries of its nodes, sixteen to a line of lanes."""

from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from kfc_dask.compute.distances import EUCLIDEAN, Metric
from kfc_dask.compute.jit import compiled, inlined
from kfc_dask.compute.kernels import Profile, halvings
from kfc_dask.compute.lanes import (
    CHILDREN,
    Lanes,
    any_less,
    filled,
    lanes_minimum,
    lanes_sum,
    load_children,
    maximum,
    minimum,
    multiply_add,
    sqrt,
    where_less,
)
from kfc_dask.compute.tiles import aligned_zeros, plain
from kfc_dask.engines.tree.cells import Frame
from kfc_dask.engines.tree.partition import turn_run

# The first lines of a node. Half the box's diagonal has one for each of MixCOBRA's two spaces.
SCATTER, PEAK, RADIUS, TOTALS = 0, 1, 2, 4
# Farther than any row, and still a number in single precision.
FAR = 1e30
# Weights may grow to 2 to this power before the sums are rescaled.
_HEADROOM = 30.0


class Lines(NamedTuple):
    """How many lines a ``leaf`` and a ``node`` have, and where a node's later ones begin.

    A leaf has its rows' ``width`` coordinates and then their ``values``, of which the first is the
    weight. For each child, a node has the values' totals, its bounding box, its centroid, its
    variances, and the first moments of all values but the weight. The first ``steering`` of those
    make the prediction, and so decide which children are opened.

    Two more numbers say how unevenly those values lie in a child, by how far the totals of its own
    children deviate from its mean. ``SCATTER`` bounds the sum of these deviations, and ``PEAK`` is
    the largest one, on this level or any below it.
    """

    width: int
    values: int
    steering: int
    leaf: int
    low: int
    high: int
    centre: int
    variance: int
    moments: int
    node: int

    @classmethod
    def of(cls, width: int, values: int, steering: int) -> "Lines":
        starts = (TOTALS + values + width * part for part in (0, 1, 2, 3, 4, 3 + values))
        return cls(width, values, steering, width + values, *starts)


class Tree(NamedTuple):
    """Leaves are numbered first, and then the nodes level by level, with the root last.

    ``children`` has each node's first child. Coordinates are taken from ``origin``, and a query's
    are held within ``limit``, so that their squares are numbers. The tables end with one more leaf
    and node, which are empty and fill a tile's spare lanes.
    """

    lines: Lines
    leaves: np.ndarray
    nodes: np.ndarray
    children: np.ndarray
    leaf_count: int
    origin: np.ndarray
    limit: float


@compiled
def _fill_leaves(
    tree: Tree,
    rows: np.ndarray,
    centre: np.ndarray,
    axes: np.ndarray,
    values: np.ndarray,
    kept: np.ndarray,
) -> None:
    """Rows are turned on their way in, which spares a copy of the cell."""
    lines, leaves, origin = tree.lines, tree.leaves, tree.origin
    gaps, run = np.zeros((len(centre), CHILDREN)), np.empty((len(axes), CHILDREN))
    for start in range(0, len(rows), CHILDREN):
        some = rows[start : start + CHILDREN]
        line = start // CHILDREN * lines.leaf
        turn_run(some, centre, axes, gaps, run)
        for m in range(lines.width):
            for lane in range(len(some)):
                leaves[np.uintp(line + m), lane] = run[m, lane] - origin[m]
        for k in range(lines.values):
            for lane in range(len(some)):
                j = np.uintp(start + lane)
                leaves[np.uintp(line + lines.width + k), lane] = values[j, k] if kept[j] else 0.0


@inlined
def _summarise_child(tree: Tree, split: int, child: int, line: int, lane: int) -> None:
    """A leaf is read as a node whose children are single points."""
    lines, nodes, is_leaf = tree.lines, tree.nodes, child < tree.leaf_count
    table = tree.leaves if is_leaf else nodes
    at = child * lines.leaf if is_leaf else (child - tree.leaf_count) * lines.node
    totals = at + (lines.width if is_leaf else TOTALS)
    weights = load_children(table, totals)
    count = lanes_sum(weights)
    if count == 0.0:
        return
    squares = filled(weights, 0.0)
    for k in range(lines.values):
        values = load_children(table, totals + k)
        nodes[line + TOTALS + k, lane] = total = lanes_sum(values)
        if 0 < k <= lines.steering:
            deviations = values - weights * (total / count)
            squares = multiply_add(deviations, deviations, squares)
    scatter = lanes_sum(where_less(0.0, weights, squares / weights, 0.0))
    peaks = sqrt(squares) if is_leaf else maximum(sqrt(squares), load_children(table, at + PEAK))
    nodes[line + SCATTER, lane] = np.sqrt(count * scatter)
    nodes[line + PEAK, lane] = -lanes_minimum(0.0 - peaks)
    for space in range(1 + (split < lines.width)):
        diagonal = 0.0
        for m in range(split * space, lines.width if space else split):
            lows = load_children(table, at + m + (0 if is_leaf else lines.low))
            highs = load_children(table, at + m + (0 if is_leaf else lines.high))
            centres = load_children(table, at + m + (0 if is_leaf else lines.centre))
            low = lanes_minimum(where_less(0.0, weights, lows, np.inf))
            high = -lanes_minimum(where_less(0.0, weights, 0.0 - highs, np.inf))
            centre = min(max(lanes_sum(weights * centres) / count, low), high)
            nodes[line + lines.low + m, lane], nodes[line + lines.high + m, lane] = low, high
            nodes[line + lines.centre + m, lane] = centre
            gap = where_less(0.0, weights, centres - centre, 0.0)
            diagonal += (high - low) ** 2
            squares = gap * gap
            squares = (
                squares if is_leaf else squares + load_children(table, at + lines.variance + m)
            )
            nodes[line + lines.variance + m, lane] = lanes_sum(weights * squares) / count
            for k in range(1, lines.values):
                moment = lines.moments + (k - 1) * lines.width + m
                moments = load_children(table, totals + k) * gap
                moments = moments if is_leaf else moments + load_children(table, at + moment)
                nodes[line + moment, lane] = lanes_sum(moments)
        nodes[line + RADIUS + space, lane] = np.sqrt(diagonal) / 2


@compiled
def _summarise(tree: Tree, split: int, ends: np.ndarray) -> None:
    for node in range(len(ends)):
        first = tree.children[node]
        for child in range(first, ends[node]):
            _summarise_child(tree, split, child, node * tree.lines.node, child - first)


def _families(leaves: int) -> tuple[np.ndarray, np.ndarray]:
    """Each node's first child, and the end of its children."""
    firsts: list[np.ndarray] = []
    ends, start, stop = [], 0, leaves
    while not firsts or stop - start > 1:
        firsts.append(np.arange(start, stop, CHILDREN))
        ends.append(np.minimum(firsts[-1] + CHILDREN, stop))
        start, stop = stop, stop + len(firsts[-1])
    return np.concatenate(firsts), np.concatenate(ends)


def summarised(
    rows: np.ndarray,
    frame: Frame,
    values: np.ndarray,
    kept: np.ndarray,
    origin: np.ndarray,
    split: int,
    steering: int,
    dtype: DTypeLike,
) -> Tree:
    """Of rows in ``tree_order``, on the frame's axes, where the first space ends at ``split``.

    Only those ``kept`` count.
    """
    lines, leaves = Lines.of(rows.shape[1], values.shape[1], steering), -(-len(rows) // CHILDREN)
    children, ends = _families(leaves)
    sizes = (leaves + 1) * lines.leaf, (len(children) + 1) * lines.node
    of_leaves, of_nodes = (aligned_zeros((size, CHILDREN), dtype) for size in sizes)
    limit = float(np.finfo(of_nodes.dtype).max) ** 0.4
    tree = Tree(lines, of_leaves, of_nodes, children, leaves, plain(origin), limit)
    _fill_leaves(tree, *map(plain, (rows, frame.centre, frame.axes, values)), kept)
    _summarise(tree, split, ends)
    return tree


# What every walk needs. ``query`` is one point, in the tree's type and from its origin.


@inlined
def place_query(tree: Tree, queries: np.ndarray, i: int, query: np.ndarray) -> None:
    for m in range(len(query)):
        query[m] = min(max(queries[i, m] - tree.origin[m], -tree.limit), tree.limit)


@inlined
def lowered(profile: Profile, u: Lanes, shift: float) -> float:
    """The shift that suits these distances too. A whole number loses nothing in float32."""
    if profile.decays:
        depths = where_less(u, np.inf, halvings(profile, u), np.inf)
        if any_less(depths, shift - _HEADROOM):
            return np.floor(lanes_minimum(depths))
    return shift


@inlined
def scaled(metric: Metric, squares: Lanes, scale: float) -> Lanes:
    return (sqrt(squares) if metric.code == EUCLIDEAN else squares) * scale


@inlined
def _row_squares(query: np.ndarray, table: np.ndarray, at: int, start: int, stop: int) -> Lanes:
    total = filled(load_children(table, at), 0.0)
    for m in range(start, stop):
        gap = load_children(table, at + m) - query[np.uintp(m)]
        total = multiply_add(gap, gap, total)
    return total


@inlined
def row_distances(metric: Metric, query: np.ndarray, table: np.ndarray, at: int) -> Lanes:
    """The scaled distances to the rows of the leaf at that line."""
    u = scaled(metric, _row_squares(query, table, at, 0, metric.split), metric.first)
    if metric.second != 0.0:
        rest = _row_squares(query, table, at, metric.split, len(query))
        u = u + scaled(metric, rest, metric.second)
    return u


@inlined
def box_squares(query: np.ndarray, tree: Tree, at: int, start: int, stop: int) -> Lanes:
    """The squared distances to the boxes of the node at that line, over some columns."""
    nodes = tree.nodes
    low = at + tree.lines.low
    high = at + tree.lines.high
    total = filled(load_children(nodes, at), 0.0)
    for m in range(start, stop):
        x = query[np.uintp(m)]
        gap = minimum(maximum(load_children(nodes, low + m), x), load_children(nodes, high + m)) - x
        total = multiply_add(gap, gap, total)
    return total


@inlined
def box_distances(metric: Metric, query: np.ndarray, tree: Tree, at: int) -> Lanes:
    u = scaled(metric, box_squares(query, tree, at, 0, metric.split), metric.first)
    if metric.second != 0.0:
        rest = box_squares(query, tree, at, metric.split, len(query))
        u = u + scaled(metric, rest, metric.second)
    return u
