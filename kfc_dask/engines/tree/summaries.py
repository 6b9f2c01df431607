"""What the summary of a group of rows says of its kernel sums, and how far that can be off."""

from typing import NamedTuple

import numpy as np

from kfc_dask.compute.distances import EUCLIDEAN, Metric, SquaresMetric
from kfc_dask.compute.jit import inlined, inlined_unless
from kfc_dask.compute.kernels import Profile, RbfProfile, elasticity, weight_at
from kfc_dask.compute.lanes import (
    Lanes,
    absolute,
    filled,
    load_children,
    maximum,
    minimum,
    multiply_add,
    sqrt,
    store,
    where_less,
)
from kfc_dask.engines.tree.nodes import PEAK, RADIUS, SCATTER, TOTALS, Tree

# The lines that `estimate` writes for a node, each with a number for every child: how far its mean
# kernel weight can be off; the part of that which has the same sign in all children; and how far
# its sums of values can be off, whatever the prediction is. The child's sums follow.
WEIGHT_ERROR, LIKELY_ERROR, OWN_ERROR, SUMS = range(4)
# A tenth of a unit for each error in weight keeps sums of squares right where all values are equal.
_LEAST_PULL = 0.1
# A child lies around a query if its rows are this many times as far away as its box.
_AROUND = 8.0
# A series that raises a child's weight by more than this factor no longer converges.
_MOST_RAISED = 3.0
# Across a child over which the kernel falls by this many e-folds, it is nothing like a line.
_DEEPEST_LINE = 30.0


class Accuracy(NamedTuple):
    """Summaries may move a prediction by ``share`` x ``unit``, a typical error of the model.

    The aggregator adds 2 ** ``log_prior`` to each query's weight. Rows that are summed elsewhere
    may move the prediction by ``outside`` units, so that an error in the weight matters that much.
    """

    share: float
    unit: float
    log_prior: float = -np.inf
    outside: float = 0.0


class Distances(NamedTuple):
    """The scaled distance u from a query to the rows of each child of a node.

    It is ``near`` at the bounding box, and has grown by ``depth`` at the box's middle. ``rms`` is u
    at the rows' RMS distance. Over the rows u has this ``variance``, and its mean falls ``short``
    of ``rms``. Across the line of sight u bends: by ``mean_bend`` for the mean row, and by
    ``far_bend`` in a corner. The slopes are its gradient for each unit of a gap, in each space.
    """

    near: Lanes
    depth: Lanes
    rms: Lanes
    variance: Lanes
    short: Lanes
    mean_bend: Lanes
    far_bend: Lanes
    slope: Lanes
    second_slope: Lanes


@inlined
def _in_space(metric: Metric, query: np.ndarray, tree: Tree, at: int, space: int) -> Distances:
    start, stop = (metric.split, len(query)) if space else (0, metric.split)
    scale, nodes, lines = metric.second if space else metric.first, tree.nodes, tree.lines
    radius = load_children(nodes, at + RADIUS + space)
    box = square = total = along = zeros = filled(radius, 0.0)
    for m in range(start, stop):
        x, line = query[np.uintp(m)], at + m
        low, high = load_children(nodes, line + lines.low), load_children(nodes, line + lines.high)
        outside = minimum(maximum(low, x), high) - x
        gap = load_children(nodes, line + lines.centre) - x
        variance = load_children(nodes, line + lines.variance)
        box = multiply_add(outside, outside, box)
        total = total + variance
        gap = gap * gap
        # Even a query at the centroid sees distances vary, by a share of the rows' own variance.
        square = square + gap
        along = multiply_add(multiply_add(variance, 0.3, gap), variance, along)
    near, square = sqrt(box), square + total
    if metric.code == EUCLIDEAN:
        rms = sqrt(square)
        inverse = where_less(0.0, rms, 1.0 / rms, 0.0)
        slope, depth = inverse * scale, radius
        short = along * inverse * inverse * slope * 0.5
    else:
        slope = zeros + 2 * scale
        depth = multiply_add(near, 2.0, radius) * radius
        near, rms, short = box, square, zeros
    variance = along * slope * slope
    mean_bend = total * slope * 0.5
    far_bend = radius * radius * slope
    return Distances(
        near * scale, depth * scale, rms * scale, variance, short, mean_bend, far_bend, slope, zeros
    )


def _in_one_space(metric: Metric, query: np.ndarray, tree: Tree, at: int) -> Distances:
    return _in_space(metric, query, tree, at, 0)


@inlined_unless(SquaresMetric, _in_one_space)
def distances(metric: Metric, query: np.ndarray, tree: Tree, at: int) -> Distances:
    """To the children of the node at that line. MixCOBRA's two spaces add up."""
    a, b = _in_space(metric, query, tree, at, 0), _in_space(metric, query, tree, at, 1)
    return Distances(
        a.near + b.near,
        a.depth + b.depth,
        a.rms + b.rms,
        a.variance + b.variance,
        a.short + b.short,
        a.mean_bend + b.mean_bend,
        a.far_bend + b.far_bend,
        a.slope,
        b.slope,
    )


def _rbf_rates(profile: Profile, found: Distances) -> tuple[Lanes, Lanes]:
    rate = filled(found.rms, 2.0 if profile.squared else 1.0)
    return rate, rate


@inlined_unless(RbfProfile, _rbf_rates)
def _rates(profile: Profile, found: Distances) -> tuple[Lanes, Lanes]:
    """-K'/K at the RMS distance, and the rate of an exponential that bends as much as K does."""
    u, power = found.rms, 2.0 if profile.squared else 1.0
    decay = where_less(0.0, u, elasticity(profile, u) / u * -power, 0.0)
    if profile.decays:
        return decay, maximum(decay, power * np.sqrt(profile.p))
    if profile.is_compact:
        return decay, power * max(profile.p, 1.0) / maximum(profile.reach - found.near, 1e-15)
    return decay, power * 1.4 / (found.near + 1.0)


@inlined
def _moment(query: np.ndarray, tree: Tree, at: int, k: int, start: int, stop: int) -> Lanes:
    """Value k's first moment along the line from the query to each child."""
    nodes, lines = tree.nodes, tree.lines
    total = filled(load_children(nodes, at), 0.0)
    moments = lines.moments + (k - 1) * lines.width
    for m in range(start, stop):
        gap = load_children(nodes, at + lines.centre + m) - query[np.uintp(m)]
        total = multiply_add(gap, load_children(nodes, at + moments + m), total)
    return total


@inlined
def estimate(
    metric: Metric,
    profile: Profile,
    accuracy: Accuracy,
    tree: Tree,
    at: int,
    query: np.ndarray,
    shift: float,
    out: np.ndarray,
    line: int,
) -> Lanes:
    """Write the sums and errors of the children of the node ``at`` into ``out``, from ``line`` on.

    Returns their distances, which are infinite where a child has no rows.
    """
    nodes, lines, found = tree.nodes, tree.lines, distances(metric, query, tree, at)
    counts = load_children(nodes, at + TOTALS)
    decay, rate = _rates(profile, found)
    weight, largest = weight_at(profile, found.rms, shift), weight_at(profile, found.near, shift)
    decay = where_less(0.0, weight, decay, 0.0)

    # The summary takes the kernel for a plane through the child. It departs from that most at the
    # near side of the box, or else at the far side, and for the mean row by the rows' variance.
    # Around the query that variance says little, as most rows may be copies of the query itself.
    depth = found.depth * rate
    around = maximum(multiply_add(found.near, -_AROUND, found.rms), 0.0)
    variance = maximum(around * around, found.variance)
    if profile.has_gradient:
        a = (found.rms - found.near) * rate
        departure = 1.0 / multiply_add(a + 1.2, a, 2.0)
        far_side = minimum(multiply_add(depth, depth, decay * found.far_bend), 1.0)
        worst_row = maximum(largest * minimum(a * a * departure, 1.0), weight * far_side)
        mean_row = largest * minimum(variance * rate * rate * departure, 1.0)
        mean_row = multiply_add(weight, minimum(decay * found.mean_bend * 0.5, 1.0), mean_row)
    else:  # a step errs only where it cuts the box, and Cantelli's inequality says by how much
        cuts = where_less(multiply_add(found.depth, 4.0, found.near), profile.reach, 0.0, largest)
        worst_row = where_less(0.0, found.depth, cuts, 0.0)
        gap = found.rms - profile.reach
        mean_row = worst_row * minimum(variance / multiply_add(gap, gap, variance), 1.0)
    # The values' deviations from their mean are either spread over the child, or lie in one place.
    pull = (_LEAST_PULL + accuracy.outside) * accuracy.unit
    spread_out = mean_row * multiply_add(counts, pull, load_children(nodes, at + SCATTER))
    error = maximum(worst_row * load_children(nodes, at + PEAK), spread_out)

    # A convex kernel weighs the rows too little at their RMS distance. The mean weight is higher
    # by a factor of about exp(bend), as it would be if their distances were normal.
    bend = (found.variance * decay * (0.5 if profile.decays else 0.0) + found.short) * decay
    mended = weight * minimum(multiply_add(multiply_add(bend, 0.5, 1.0), bend, 1.0), _MOST_RAISED)
    store(out, line + SUMS, mended * counts)
    gradient = where_less(depth, _DEEPEST_LINE, mended * decay, 0.0)
    doubt = minimum(depth * 0.5, 0.5)
    for k in range(1, lines.values):
        moment = _moment(query, tree, at, k, 0, metric.split) * found.slope
        if metric.second != 0.0:
            second = _moment(query, tree, at, k, metric.split, lines.width)
            moment = multiply_add(second, found.second_slope, moment)
        tilt = where_less(0.0, gradient, moment * gradient, 0.0)
        store(out, line + SUMS + k, mended * load_children(nodes, at + TOTALS + k) - tilt)
        if k <= lines.steering:
            error = multiply_add(absolute(tilt), doubt, error)
    store(out, line + WEIGHT_ERROR, mean_row)
    likely = weight * found.variance * rate * rate * 0.5
    store(out, line + LIKELY_ERROR, minimum(likely, mean_row))
    store(out, line + OWN_ERROR, error)
    return where_less(0.0, counts, found.rms, np.inf)
