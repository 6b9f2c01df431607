"""Kernel sums through a cell's tree, with a bound on each query's error.

A query walks down level by level, and meets the children of several nodes at once. Each child's
summary gives its sums and says how far they can be off. Children that can be far off are opened.
The errors of the others add up to the query's bound, and where that is too wide more are opened.
Errors of different children are added in squares, as independent ones, with a term for their
common sign. So the bound is statistical, and not the worst case.
"""

from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from kfc_dask.compute.distances import Metric
from kfc_dask.compute.jit import compiled, inlined
from kfc_dask.compute.kernels import Profile, weight_at
from kfc_dask.compute.lanes import (
    CHILDREN,
    Lanes,
    absolute,
    families_a_tile,
    filled,
    lanes_minimum,
    lanes_sum,
    less_bits,
    load,
    load_children,
    minimum,
    multiply_add,
    places,
    store,
    where_less,
)
from kfc_dask.compute.sums import Sums
from kfc_dask.compute.tiles import aligned_zeros
from kfc_dask.engines.tree.nodes import (
    FAR,
    TOTALS,
    Tree,
    lowered,
    place_query,
    row_distances,
)
from kfc_dask.engines.tree.summaries import (
    LIKELY_ERROR,
    OWN_ERROR,
    SUMS,
    WEIGHT_ERROR,
    Accuracy,
    distances,
    estimate,
)

# What a leaf and a node cost, in pairs of the exact sum.
LEAF_COST, NODE_COST = 12, 48
# The first cell that a query visits may use this share of its allowance.
_FIRST_CELL = 0.85
# Each new attempt also opens children with errors this much smaller, and the last one opens all.
_TIGHTER, _ATTEMPTS = 0.5, 20
# An attempt takes a step for each level, and no cell's tree has more than eight.
_MOST_STEPS = 8 * (_ATTEMPTS + 1)
# A walk skips a root with at most this many children.
_FEW_CHILDREN = 4
# A child's own error is the one where all of its rows' deviations line up with the kernel's bend.
# One child may come near that, but many do not, so only this share of it counts in their sum. The
# kink of a kernel with a cut-off needs all of that margin.
_ALIGNED = 1 / 3
# A child may err by 1 / sqrt(this + the nodes met so far, at that share) of the allowance. So no
# one child errs by more than about a third of it.
_NODES_TO_COME = 8.0
# Summaries already correct for most of the error that has one sign, and this share of it counts.
_COMMON_SIGN = 0.5
# Weights on the scale of a query's sums stop at 2^100. Beside a prior that could exceed them, rows
# far nearer than those found so far would seem to weigh nothing.
MOST_LOG_PRIOR = 60.0
# Smaller shares of a query's weight count as zero, since their squares would be slow denormals.
_NEGLIGIBLE = 1e-15

# The columns of a query's error record. With h a summary's error in weight, and g what that does
# to the prediction, they are: the bound; the sum of all squared errors; the sums of h and of h²;
# and then the sums of g and of g x h for each steering value. Those let the bound follow the
# prediction as later cells move it. Weights are shares of the query's, and values are in units.
BOUND, _SQUARES, WEIGHT_BOUND, _WEIGHT_SQUARES, _BY_VALUE = range(5)


class Scratch(NamedTuple):
    """A walk's working memory.

    It lists the ``nodes`` and ``leaves`` that it opens, ``families`` of them to a tile. A tile of
    nodes has ``stride`` lines of ``estimates``, which are zero for a child once that is opened.
    ``leaf_sums`` has a line for each value, and ``totals`` adds the estimates to those.
    """

    query: np.ndarray
    families: int
    nodes: np.ndarray
    leaves: np.ndarray
    stride: int
    estimates: np.ndarray
    leaf_sums: np.ndarray
    totals: np.ndarray
    means: np.ndarray
    errors: np.ndarray

    @classmethod
    def of(cls, tree: Tree) -> "Scratch":
        lines, count, dtype = tree.lines, len(tree.children), tree.nodes.dtype
        stride = SUMS + lines.values
        families = families_a_tile(dtype.itemsize)
        # Each step of a walk may leave one tile partly empty.
        tiles = min(count, count // families + _MOST_STEPS)
        return cls(
            query=np.empty(lines.width, dtype),
            families=families,
            nodes=np.empty((tiles + 1) * families, np.int64),
            leaves=np.empty(tree.leaf_count + families, np.int64),
            stride=stride,
            estimates=aligned_zeros((tiles * stride, families * CHILDREN), dtype),
            leaf_sums=aligned_zeros((lines.values, families * CHILDREN), dtype),
            totals=np.zeros(lines.values),
            means=np.zeros(lines.values, dtype),
            errors=no_errors(1, lines.steering)[0],
        )


def no_sums(profile: Profile, queries: int, values: int) -> Sums:
    return Sums(np.zeros((queries, values)), np.full(queries, FAR if profile.decays else 0.0))


def no_errors(queries: int, steering: int) -> np.ndarray:
    return np.zeros((queries, _BY_VALUE + 2 * steering))


@inlined
def _descend(
    metric: Metric, profile: Profile, tree: Tree, query: np.ndarray, shift: float
) -> tuple[float, float]:
    """A first guess at the query's weight, and its shift, from the path to the nearest leaf."""
    child, weight = tree.leaf_count + len(tree.children) - 1, 0.0
    while child >= 0:
        node = child - tree.leaf_count
        if node >= 0:
            at = node * tree.lines.node
            counts = load_children(tree.nodes, at + TOTALS)
            found = distances(metric, query, tree, at)
            u = found.rms
            keys = where_less(0.0, counts, multiply_add(found.near, 4.0, u), np.inf)
            nearest = less_bits(lanes_minimum(keys) - keys, 0.0) ^ 0xFFFF
            child = tree.children[node] + trailing_zeros(nearest)
        else:
            at, child = child * tree.lines.leaf, -1
            counts = load_children(tree.leaves, at + tree.lines.width)
            u = row_distances(metric, query, tree.leaves, at)
        lower = lowered(profile, where_less(0.0, counts, u, np.inf), shift)
        if lower < shift:
            weight, shift = weight * 2.0 ** (lower - shift), lower
        weight = max(weight, lanes_sum(weight_at(profile, u, shift) * counts))
    return weight, shift


@inlined
def _filled_up(listed: np.ndarray, count: int, families: int, empty: int) -> int:
    """The number of tiles that the list takes, after its last one was filled with ``empty``."""
    for spare in range(families - 1):
        listed[np.uintp(count + spare)] = empty
    return (count + families - 1) // families


@inlined
def _list_top(tree: Tree, scratch: Scratch) -> int:
    """List the nodes at which a walk begins, and count them."""
    root = len(tree.children) - 1
    first, stop = tree.children[root] - tree.leaf_count, root
    if first < 0 or stop - first > _FEW_CHILDREN:
        first, stop = root, root + 1
    for node in range(first, stop):
        scratch.nodes[np.uintp(node - first)] = node
    return stop - first


@inlined
def _sum_leaves(
    metric: Metric, profile: Profile, tree: Tree, scratch: Scratch, count: int, shift: float
) -> Lanes:
    """Add the rows of the listed leaves to the ``leaf_sums``. Returns their least distances."""
    lines, sums = tree.lines, scratch.leaf_sums
    nearest = filled(load(sums, 0), np.inf)
    for tile in range(_filled_up(scratch.leaves, count, scratch.families, tree.leaf_count)):
        at = places(tree.leaves, scratch.leaves, tile, lines.leaf)
        u = row_distances(metric, scratch.query, tree.leaves, at)
        counts = load_children(tree.leaves, at + lines.width)
        weights = weight_at(profile, u, shift)
        nearest = where_less(0.0, counts, minimum(u, nearest), nearest)
        for k in range(lines.values):
            values = load_children(tree.leaves, at + lines.width + k)
            store(sums, k, multiply_add(weights, values, load(sums, k)))
    return nearest


@inlined
def _estimate_nodes(
    metric: Metric,
    profile: Profile,
    accuracy: Accuracy,
    tree: Tree,
    scratch: Scratch,
    start: int,
    stop: int,
    shift: float,
) -> Lanes:
    """Write the ``estimates`` of the nodes in these tiles. Returns their least distances."""
    query, estimates = scratch.query, scratch.estimates
    nearest = filled(load(estimates, 0), np.inf)
    for tile in range(start, stop):
        at = places(tree.nodes, scratch.nodes, tile, tree.lines.node)
        line = tile * scratch.stride
        u = estimate(metric, profile, accuracy, tree, at, query, shift, estimates, line)
        nearest = minimum(u, nearest)
    return nearest


@inlined
def _add_up(scratch: Scratch, tiles: int, values: int) -> None:
    """Put this cell's sums of the first so many values, as now estimated, into the scratch."""
    for k in range(values):
        total = load(scratch.leaf_sums, k)
        for tile in range(tiles):
            total = total + load(scratch.estimates, tile * scratch.stride + SUMS + k)
        scratch.totals[np.uintp(k)] = lanes_sum(total)


@inlined
def _weight_and_means(tree: Tree, scratch: Scratch, earlier: np.ndarray, prior: float) -> float:
    """The query's weight with earlier cells and the prior. The means go into the scratch."""
    weight = max(earlier[0] + scratch.totals[0] + prior, 1e-300)
    for k in range(np.uintp(1), np.uintp(1 + tree.lines.steering)):
        scratch.means[k] = (earlier[k] + scratch.totals[k]) / weight
    return weight


@inlined
def _open_children(
    tree: Tree,
    scratch: Scratch,
    start: int,
    stop: int,
    weight: float,
    unit: float,
    allowed: float,
) -> tuple[int, int]:
    """Open the children in these tiles that can move the prediction by more units than allowed.

    Returns how many nodes and how many leaves that lists. The nodes follow the tiles.
    """
    estimates, families, leaf_count = scratch.estimates, scratch.families, tree.leaf_count
    per_weight = 1 / weight
    per_unit = 1 / unit
    allowed = max(allowed, _NEGLIGIBLE)
    nodes, leaves = stop * families, 0
    for tile in range(start, stop):
        at = places(tree.nodes, scratch.nodes, tile, tree.lines.node)
        line = tile * scratch.stride
        counts = load_children(tree.nodes, at + TOTALS)
        error = load(estimates, line + OWN_ERROR)
        for k in range(1, 1 + tree.lines.steering):
            pull = load_children(tree.nodes, at + TOTALS + k) - counts * scratch.means[np.uintp(k)]
            error = multiply_add(absolute(pull), load(estimates, line + WEIGHT_ERROR), error)
        error = error * per_unit * per_weight
        for part in range(line, line + scratch.stride):
            store(estimates, part, where_less(allowed, error, 0.0, load(estimates, part)))
        bits = np.uint64(less_bits(allowed, error))
        while bits:
            family, lane = divmod(trailing_zeros(bits), np.uint64(CHILDREN))
            parent = scratch.nodes[np.uintp(tile * families) + family]
            child = tree.children[np.uintp(parent)] + np.intp(lane)
            # Both lists are written and one grows, so that there is no branch for the CPU to guess.
            scratch.leaves[np.uintp(leaves)] = child
            scratch.nodes[np.uintp(nodes)] = child - leaf_count
            nodes += child >= leaf_count
            leaves += child < leaf_count
            bits &= bits - np.uint64(1)
    return nodes - stop * families, leaves


@inlined
def _bound(errors: np.ndarray, outside: float) -> float:
    """The root of the sum of squared errors, plus what they come to if all weights err one way."""
    together = (outside * errors[WEIGHT_BOUND]) ** 2
    for column in range(_BY_VALUE, len(errors), 2):
        together += errors[column] ** 2
    return np.sqrt(abs(errors[_SQUARES])) + _COMMON_SIGN * np.sqrt(together)


@inlined
def _carry_errors(
    earlier: np.ndarray, totals: np.ndarray, prior: float, weight: float, unit: float, to: Scratch
) -> None:
    """The errors of earlier cells, as they bear on the weight and means that the query has now."""
    errors, earlier_weight = to.errors, max(totals[0] + prior, 1e-300)
    ratio = earlier_weight / weight
    h = earlier[WEIGHT_BOUND] * ratio
    squares = earlier[_WEIGHT_SQUARES] * ratio**2
    errors[_SQUARES] = earlier[_SQUARES] * ratio**2
    errors[WEIGHT_BOUND], errors[_WEIGHT_SQUARES] = h, squares
    for column in range(_BY_VALUE, len(errors), 2):
        k = (column - _BY_VALUE) // 2 + 1
        moved = (to.means[k] - totals[k] / earlier_weight) / unit
        product = earlier[column + 1]
        errors[_SQUARES] += moved * (moved * squares - 2 * product * ratio**2)
        errors[column] = earlier[column] * ratio - moved * h
        errors[column + 1] = product * ratio**2 - moved * squares


@inlined
def _add_errors(
    tree: Tree, scratch: Scratch, tiles: int, weight: float, unit: float, aligned: float
) -> None:
    """Add the errors of the summaries in these tiles that were not opened."""
    estimates, errors = scratch.estimates, scratch.errors
    per_weight, per_unit = 1 / weight, 1 / unit
    squares = weights = weight_squares = filled(load(estimates, 0), 0.0)
    for tile in range(tiles):
        at = places(tree.nodes, scratch.nodes, tile, tree.lines.node)
        line = tile * scratch.stride
        counts = load_children(tree.nodes, at + TOTALS)
        own = (
            _unless_negligible(load(estimates, line + OWN_ERROR) * per_unit * per_weight) * aligned
        )
        h = _unless_negligible(load(estimates, line + WEIGHT_ERROR) * per_weight) * counts
        squares = multiply_add(own, own, squares)
        weight_squares = multiply_add(h, h, weight_squares)
        weights = multiply_add(load(estimates, line + LIKELY_ERROR) * per_weight, counts, weights)
    errors[WEIGHT_BOUND] += lanes_sum(weights)
    errors[_WEIGHT_SQUARES] += lanes_sum(weight_squares)
    for k in range(1, 1 + tree.lines.steering):
        moves = products = filled(squares, 0.0)
        for tile in range(tiles):
            at = places(tree.nodes, scratch.nodes, tile, tree.lines.node) + TOTALS
            line = tile * scratch.stride
            counts = load_children(tree.nodes, at)
            share = _unless_negligible(load(estimates, line + WEIGHT_ERROR) * per_weight)
            pull = (load_children(tree.nodes, at + k) - counts * scratch.means[k]) * per_unit
            g = pull * share
            likely = load(estimates, line + LIKELY_ERROR) * per_weight
            squares, moves = multiply_add(g, g, squares), multiply_add(pull, likely, moves)
            products = multiply_add(g, share * counts, products)
        errors[_BY_VALUE + 2 * k - 2] += lanes_sum(moves)
        errors[_BY_VALUE + 2 * k - 1] += lanes_sum(products)
    errors[_SQUARES] += lanes_sum(squares)


@inlined
def _unless_negligible(shares: Lanes) -> Lanes:
    return where_less(_NEGLIGIBLE, shares, shares, 0.0)


@inlined
def _walk_one(
    metric: Metric,
    profile: Profile,
    accuracy: Accuracy,
    tree: Tree,
    scratch: Scratch,
    totals: np.ndarray,
    earlier_errors: np.ndarray,
    shift: float,
    least_weight: float,
) -> tuple[int, float]:
    """One query's sums and errors over this cell, into the scratch. Returns the cost and the shift.

    It stops early if it finds rows so near that it needs a lower shift.
    """
    lines, errors, unit = tree.lines, scratch.errors, accuracy.unit
    aligned = 1.0 if profile.is_compact else _ALIGNED
    prior = np.exp2(min(accuracy.log_prior + shift, MOST_LOG_PRIOR))
    for k in range(lines.values):
        store(scratch.leaf_sums, k, filled(load(scratch.leaf_sums, 0), 0.0))
    nodes, leaves, share = _list_top(tree, scratch), 0, accuracy.share
    nodes_met, cost, tiles, attempts, weight = 0, 0, 0, 0, 0.0
    while True:
        if nodes + leaves > 0:
            nodes_met += nodes
            cost += nodes * NODE_COST + leaves * LEAF_COST
            start, listed = tiles, tiles * scratch.families + nodes
            tiles = _filled_up(scratch.nodes, listed, scratch.families, len(tree.children))
            nearest = minimum(
                _sum_leaves(metric, profile, tree, scratch, leaves, shift),
                _estimate_nodes(metric, profile, accuracy, tree, scratch, start, tiles, shift),
            )
            lower = lowered(profile, nearest, shift)
            if lower < shift:
                return cost, lower
            _add_up(scratch, tiles, 1 + lines.steering)
            weight = _weight_and_means(tree, scratch, totals, prior)
        else:  # nothing more was opened
            _carry_errors(earlier_errors, totals, prior, weight, unit, scratch)
            earlier = _bound(errors, accuracy.outside)
            _add_errors(tree, scratch, tiles, weight, unit, aligned)
            errors[BOUND] = _bound(errors, accuracy.outside)
            # Later cells need some of the allowance too. If earlier ones have used it up, no more
            # attempts here can help, and the caller starts this query again.
            limit = max(_FIRST_CELL * accuracy.share, (earlier + accuracy.share) / 2)
            if errors[BOUND] <= limit or earlier >= accuracy.share or share == 0.0:
                break
            least_weight, attempts, start = 0.0, attempts + 1, 0
            share = share * _TIGHTER if attempts < _ATTEMPTS else 0.0
        allowed = share / np.sqrt(nodes_met * aligned**2 + _NODES_TO_COME)
        likely_weight = max(weight, least_weight + prior)
        nodes, leaves = _open_children(tree, scratch, start, tiles, likely_weight, unit, allowed)
    if lines.values > 1 + lines.steering:
        _add_up(scratch, tiles, lines.values)
    return cost, shift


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
    all_errors: np.ndarray,
    scratch: Scratch,
) -> int:
    cost = 0
    for i in chosen:
        place_query(tree, queries, i, scratch.query)
        totals = all_totals[i]
        errors = all_errors[i]
        shift = shifts[i]
        guess = 0.0
        if totals[0] == 0.0:
            guess, shift = _descend(metric, profile, tree, scratch.query, shift)
            cost += 2 * NODE_COST
        while True:
            work, lower = _walk_one(
                metric, profile, accuracy, tree, scratch, totals, errors, shift, guess
            )
            cost += work
            if not lower < shift:
                break
            factor, shift = np.exp2(lower - shift), lower
            guess *= factor
            for k in range(len(totals)):
                totals[k] *= factor
        for k in range(len(totals)):
            totals[k] += scratch.totals[k]
        for column in range(len(errors)):
            errors[column] = scratch.errors[column]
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
    errors: np.ndarray,
) -> int:
    """Add this tree's rows to the ``sums`` and ``errors`` of the ``chosen`` queries.

    Returns the work that it took, in pairs of the exact sum.
    """
    totals, shifts, scratch = sums.totals, sums.shift, Scratch.of(tree)
    return _walk(metric, profile, accuracy, tree, queries, chosen, totals, shifts, errors, scratch)
