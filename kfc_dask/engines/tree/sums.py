"""Kernel sums through a cell's tree, with a bound on each query's error.

A query walks down level by level, and meets the sixteen children of a node at once. Each child's
summary gives its sums and says how far they can be off. Children that can be far off are opened.
The errors of the others add up to the query's bound, and where that is too wide the query walks
again and opens more. Errors of different children are added in squares, as independent ones, with
a term for their common sign. So the bound is statistical, and not the worst case.
"""

from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from kfc_dask.compute.distances import Metric
from kfc_dask.compute.jit import compiled, inlined
from kfc_dask.compute.kernels import Profile, weight_at
from kfc_dask.compute.lanes import (
    CHILDREN,
    absolute,
    filled,
    lanes_minimum,
    lanes_sum,
    less_bits,
    load_children,
    minimum,
    multiply_add,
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
    WHOLE_ERROR,
    Accuracy,
    distances,
    estimate,
)

# What a leaf and a node cost, in pairs of the exact sum.
LEAF_COST, NODE_COST = 12, 48
# The first cell that a query visits may use this share of its allowance.
_FIRST_CELL = 0.85
# Each new attempt opens children with errors this much smaller, and the last one opens all.
_TIGHTER, _ATTEMPTS = 0.5, 20
# A child may err by 1 / sqrt(this + the nodes met so far) of the allowance: at first by a third.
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

    It lists the ``nodes`` and ``leaves`` that it opens. Each listed node has ``stride`` lines of
    ``estimates``, and a bit in ``opened`` for each child. ``sums`` has a line for each value that
    is summed for good, and then one for the estimate of the current level.
    """

    query: np.ndarray
    nodes: np.ndarray
    leaves: np.ndarray
    opened: np.ndarray
    stride: int
    estimates: np.ndarray
    sums: np.ndarray
    means: np.ndarray
    errors: np.ndarray

    @classmethod
    def of(cls, tree: Tree) -> "Scratch":
        lines, count, dtype = tree.lines, len(tree.children), tree.nodes.dtype
        stride = SUMS + lines.values
        return cls(
            query=np.empty(lines.width, dtype),
            nodes=np.empty(count, np.int64),
            leaves=np.empty(tree.leaf_count, np.int64),
            opened=np.empty(count, np.int64),
            stride=stride,
            estimates=aligned_zeros((count * stride, CHILDREN), dtype),
            sums=aligned_zeros((2 * lines.values, CHILDREN), dtype),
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
def _weight_and_means(tree: Tree, scratch: Scratch, totals: np.ndarray, prior: float) -> float:
    """The query's weight with the prior, as now estimated. The means go into the scratch."""
    sums, values, weight = scratch.sums, tree.lines.values, 0.0
    for k in range(1 + tree.lines.steering):
        total = totals[k] + lanes_sum(load_children(sums, k) + load_children(sums, values + k))
        if k:
            scratch.means[k] = total / weight
        else:
            weight = max(total + prior, 1e-300)
    return weight


@inlined
def _judge(tree: Tree, scratch: Scratch, slot: int, per_weight: float, per_unit: float) -> None:
    """Note how many units each child of a listed node can move the prediction."""
    estimates, line = scratch.estimates, slot * scratch.stride
    at = scratch.nodes[slot] * tree.lines.node + TOTALS
    counts, error = load_children(tree.nodes, at), load_children(estimates, line + OWN_ERROR)
    for k in range(1, 1 + tree.lines.steering):
        pull = load_children(tree.nodes, at + k) - counts * scratch.means[k]
        error = multiply_add(absolute(pull), load_children(estimates, line + WEIGHT_ERROR), error)
    error = error * per_unit * per_weight
    store(estimates, line + WHOLE_ERROR, where_less(error, _NEGLIGIBLE, 0.0, error))


@inlined
def _accept_or_open(tree: Tree, scratch: Scratch, slot: int, allowed: float) -> None:
    """Sum the children of a listed node whose error is allowed, and mark the others as opened."""
    estimates, sums, line = scratch.estimates, scratch.sums, slot * scratch.stride
    error = load_children(estimates, line + WHOLE_ERROR)
    scratch.opened[slot] = less_bits(allowed, error)
    for part in range(line, line + WHOLE_ERROR):
        store(estimates, part, where_less(allowed, error, 0.0, load_children(estimates, part)))
    for k in range(tree.lines.values):
        accepted = where_less(allowed, error, 0.0, load_children(estimates, line + SUMS + k))
        store(sums, k, load_children(sums, k) + accepted)


@inlined
def _attempt(
    metric: Metric,
    profile: Profile,
    accuracy: Accuracy,
    tree: Tree,
    scratch: Scratch,
    totals: np.ndarray,
    shift: float,
    prior: float,
    least_weight: float,
    share: float,
) -> tuple[int, int, float]:
    """One walk from the root, into the scratch: how many nodes and leaves it met, and the shift.

    It stops early if it finds rows so near that it needs a lower shift.
    """
    lines, sums, nodes, query = tree.lines, scratch.sums, scratch.nodes, scratch.query
    zeros = filled(load_children(sums, 0), 0.0)
    for k in range(2 * lines.values):
        store(sums, k, zeros)
    nodes[0], start, stop, leaves, nearest = len(tree.children) - 1, 0, 1, 0, zeros + np.inf
    # Each step has its own loop over a level. No turn of it waits for the last, so they overlap.
    while start < stop:
        for slot in range(start, stop):
            at, line = nodes[slot] * lines.node, slot * scratch.stride
            u = estimate(metric, profile, accuracy, tree, at, query, shift, scratch.estimates, line)
            nearest = minimum(u, nearest)
            for k in range(1 + lines.steering):
                part = load_children(scratch.estimates, line + SUMS + k)
                store(sums, lines.values + k, load_children(sums, lines.values + k) + part)
        lower = lowered(profile, nearest, shift)
        if lower < shift:
            return stop, 0, lower
        weight = max(_weight_and_means(tree, scratch, totals, prior), least_weight + prior)
        for k in range(1 + lines.steering):
            store(sums, lines.values + k, zeros)
        for slot in range(start, stop):
            _judge(tree, scratch, slot, 1 / weight, 1 / accuracy.unit)
        are_leaves = tree.children[nodes[start]] < tree.leaf_count
        allowed = share / np.sqrt(stop + _NODES_TO_COME)
        for slot in range(start, stop):
            _accept_or_open(tree, scratch, slot, allowed)
        listed, count = (scratch.leaves, 0) if are_leaves else (nodes, stop)
        for slot in range(start, stop):
            bits = scratch.opened[slot]
            first = tree.children[nodes[slot]] - (0 if are_leaves else tree.leaf_count)
            while bits:
                listed[count] = first + trailing_zeros(bits)
                count, bits = count + 1, bits & (bits - 1)
        start, stop, leaves = (stop, stop, count) if are_leaves else (stop, count, 0)
    for slot in range(leaves):
        at = scratch.leaves[slot] * lines.leaf
        u = row_distances(metric, query, tree.leaves, at)
        counts = load_children(tree.leaves, at + lines.width)
        weights = weight_at(profile, u, shift)
        nearest = where_less(0.0, counts, minimum(u, nearest), nearest)
        for k in range(lines.values):
            values = load_children(tree.leaves, at + lines.width + k)
            store(sums, k, multiply_add(weights, values, load_children(sums, k)))
    return stop, leaves, lowered(profile, nearest, shift)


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
    h, squares = earlier[WEIGHT_BOUND] * ratio, earlier[_WEIGHT_SQUARES] * ratio**2
    errors[_SQUARES] = earlier[_SQUARES] * ratio**2
    errors[WEIGHT_BOUND], errors[_WEIGHT_SQUARES] = h, squares
    for column in range(_BY_VALUE, len(errors), 2):
        k = (column - _BY_VALUE) // 2 + 1
        moved, product = (to.means[k] - totals[k] / earlier_weight) / unit, earlier[column + 1]
        errors[_SQUARES] += moved * (moved * squares - 2 * product * ratio**2)
        errors[column] = earlier[column] * ratio - moved * h
        errors[column + 1] = product * ratio**2 - moved * squares


@inlined
def _add_errors(tree: Tree, scratch: Scratch, count: int, weight: float, unit: float) -> None:
    """Add the errors of the summaries that were accepted at the first ``count`` listed nodes."""
    estimates, errors = scratch.estimates, scratch.errors
    per_weight, per_unit = 1 / weight, 1 / unit
    squares = weights = weight_squares = filled(load_children(estimates, 0), 0.0)
    for slot in range(count):
        at, line = scratch.nodes[slot] * tree.lines.node + TOTALS, slot * scratch.stride
        own = load_children(estimates, line + OWN_ERROR) * per_unit * per_weight
        share = load_children(estimates, line + WEIGHT_ERROR) * per_weight
        own = where_less(_NEGLIGIBLE, own, own, 0.0)
        share = where_less(_NEGLIGIBLE, share, share, 0.0)
        store(estimates, line + WEIGHT_ERROR, share)
        h = share * load_children(tree.nodes, at)
        likely = load_children(estimates, line + LIKELY_ERROR) * per_weight
        store(estimates, line + LIKELY_ERROR, likely)
        squares = multiply_add(own, own, squares)
        weights = multiply_add(likely, load_children(tree.nodes, at), weights)
        weight_squares = multiply_add(h, h, weight_squares)
    for k in range(1, 1 + tree.lines.steering):
        moves = products = filled(squares, 0.0)
        for slot in range(count):
            at = scratch.nodes[slot] * tree.lines.node + TOTALS
            share = load_children(estimates, slot * scratch.stride + WEIGHT_ERROR)
            counts = load_children(tree.nodes, at)
            pull = (load_children(tree.nodes, at + k) - counts * scratch.means[k]) * per_unit
            g, likely = pull * share, load_children(estimates, slot * scratch.stride + LIKELY_ERROR)
            squares, moves = multiply_add(g, g, squares), multiply_add(pull, likely, moves)
            products = multiply_add(g, share * counts, products)
        errors[_BY_VALUE + 2 * k - 2] += lanes_sum(moves)
        errors[_BY_VALUE + 2 * k - 1] += lanes_sum(products)
    errors[_SQUARES] += lanes_sum(squares)
    errors[WEIGHT_BOUND] += lanes_sum(weights)
    errors[_WEIGHT_SQUARES] += lanes_sum(weight_squares)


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
    cost, errors, unit = 0, scratch.errors, accuracy.unit
    for i in chosen:
        place_query(tree, queries, i, scratch.query)
        totals, shift, guess, share, attempts = all_totals[i], shifts[i], 0.0, accuracy.share, 0
        if totals[0] == 0.0:
            guess, shift = _descend(metric, profile, tree, scratch.query, shift)
            cost += 2 * NODE_COST
        while True:
            prior = np.exp2(min(accuracy.log_prior + shift, MOST_LOG_PRIOR))
            nodes, leaves, lower = _attempt(
                metric, profile, accuracy, tree, scratch, totals, shift, prior, guess, share
            )
            cost += nodes * NODE_COST + leaves * LEAF_COST
            if lower < shift:
                factor, shift = np.exp2(lower - shift), lower
                guess *= factor
                for k in range(len(totals)):
                    totals[k] *= factor
                continue
            weight = _weight_and_means(tree, scratch, totals, prior)
            _carry_errors(all_errors[i], totals, prior, weight, unit, scratch)
            earlier = _bound(errors, accuracy.outside)
            _add_errors(tree, scratch, nodes, weight, unit)
            errors[BOUND] = _bound(errors, accuracy.outside)
            # Later cells need some of the allowance too. If earlier ones have used it up, no more
            # attempts here can help, and the caller starts this query again.
            limit = max(_FIRST_CELL * accuracy.share, (earlier + accuracy.share) / 2)
            if errors[BOUND] <= limit or earlier >= accuracy.share or share == 0.0:
                break
            guess, attempts = weight - prior, attempts + 1
            share = share * _TIGHTER if attempts < _ATTEMPTS else 0.0
        for k in range(len(totals)):
            totals[k] += lanes_sum(load_children(scratch.sums, k))
        for column in range(len(errors)):
            all_errors[i, column] = errors[column]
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
