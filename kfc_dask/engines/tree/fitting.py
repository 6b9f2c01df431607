"""Fitting a tree: growing it, tuning through it, and measuring it against the exact sum.

A sample cuts space into cells. Each row then moves to its cell, and each cell is sorted.
"""

import math
import operator
import tempfile
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from kfc_dask.arrays.blocks import Records, concatenate
from kfc_dask.arrays.execute import is_remote
from kfc_dask.arrays.inputs import from_memory
from kfc_dask.arrays.layers import OPAQUE
from kfc_dask.arrays.rows import Rows
from kfc_dask.arrays.sampling import sample_of
from kfc_dask.arrays.shuffling import shuffled
from kfc_dask.components.aggregators import Aggregator
from kfc_dask.components.losses import Loss
from kfc_dask.components.weighting import Weighting
from kfc_dask.compute.distances import EUCLIDEAN
from kfc_dask.compute.sums import Sums
from kfc_dask.engines.base import Summands
from kfc_dask.engines.exact import exact_sums
from kfc_dask.engines.tree.cells import Frame, Outline, Top, cell_rows, homes_of
from kfc_dask.engines.tree.engine import TreeEngine, TreeWalks
from kfc_dask.engines.tree.partition import planes_of
from kfc_dask.engines.tree.searches import weight_leads
from kfc_dask.io.store.checkpoints import are_kept, staged
from kfc_dask.io.store.scratch import checkpointed, is_small, kept, written
from kfc_dask.tuning.scoring import Scorer, total_losses
from kfc_dask.tuning.validation import Validation

_SAMPLE_ROWS, _SAMPLED_A_CELL = 10_000, 200
# The share of a first tree, which serves to tune, in tolerances.
_TUNING_SHARE = 5.0
# Errors below this share of the values' range are rounding.
_LEAST_UNIT = 1e-9
_STAGE = "growing the tree"

# The fit measures the tree on this many ordinary held-out rows, and on this many outlying ones.
_ORDINARY_CHECKS, _OUTLYING_CHECKS, _CHECKS_A_STAGE = 800, 128, 300
# Those are few beside the queries to come, so they must stay well inside the promise.
_RMS_MARGIN, _WORST_MARGIN = 0.7, 0.4
# No row may be off by more than this many tolerances. Each share that is tried is ``_STEP`` times
# smaller than the last.
WORST, _STEP = 10.0, 2 ** (1 / 3)
# A query's bound is statistical and can fall short, so the loosest share leaves it a margin.
_LOOSEST = WORST / 2
_SHARES_A_PASS, _MOST_PASSES = 8, 4
# Past this share of the exact sum's cost the tree is not worth its error.
_WORTHWHILE = 0.4
_MEASURING = "measuring the tree"


def _cell_count(rows: Rows) -> int:
    return -(-len(rows) // cell_rows(rows.width))


@staged("sampling for the tree")
def tree_sample(rows: Rows, seed: int) -> Records:
    count = max(_SAMPLE_ROWS, _SAMPLED_A_CELL * _cell_count(rows))
    return sample_of(rows, count, seed, "folds").gather("sampling")


def _linear_error(sample: Records, classifier: bool) -> float:
    """The RMSE of a linear fit, or of the stack. It stands for the model's until that is known."""
    if classifier:
        return 0.5
    points = sample.points - sample.points.mean(axis=0)
    y = sample.target - sample.target.mean()
    stacked = sample.base is not None
    errors = y - (sample.base[:, 0] if stacked else points @ np.linalg.lstsq(points, y)[0])
    return max(float(errors.std()), _LEAST_UNIT * float(np.ptp(y)), 1e-300)


def planned(sample: Records, weighting: Weighting, tolerance: float, classifier: bool) -> TreeWalks:
    """The axes of a tree and a first accuracy. ``grown`` finds the span of its values."""
    metric = weighting.metric(sample.shape[1])
    scales = np.array([metric.first, metric.second][: len(weighting.scales)])
    frame = Frame.of(
        sample.points, metric.split, (scales ** (1 if metric.code == EUCLIDEAN else 0.5)).tolist()
    )
    unit = _linear_error(sample, classifier)
    return TreeWalks(frame, unit, span=0.0, tolerance=tolerance, share=_TUNING_SHARE * tolerance)


@staged("cutting the cells")
def _top(rows: Rows, sample: Records, frame: Frame) -> Top:
    places = frame.stretched(frame.turned(sample.points))
    planes = planes_of(places, sample.number, _cell_count(rows))
    return rows.map(Top.of, frame, planes, like=OPAQUE).total(operator.add, _STAGE)


def _ordered(rows: Rows, frame: Frame, top: Top) -> Rows:
    if rows.eager:
        whole = rows.gather()
        order = np.argsort(homes_of(frame, top.planes, whole), kind="stable")
        cells = (whole.taken(some) for some in np.split(order, top.counts.cumsum()[:-1]))
        return from_memory(concatenate(*map(frame.in_tree_order, cells)), "tree")
    if len(top.counts) == 1:
        return rows.recut(len(rows)).map(frame.in_tree_order)
    homes = rows.map(partial(homes_of, frame, top.planes), like=np.empty(0, np.int32))
    return shuffled(rows, homes, top.counts.tolist()).map(frame.in_tree_order)


def _outline_and_extremes(
    block: Records, frame: Frame, aggregator: Aggregator
) -> tuple[Outline, np.ndarray]:
    values = aggregator.values(block.features, block.target)
    outline = Outline.of_cell(block, frame, values[:, weight_leads(aggregator) :])
    return outline, np.array([[each.min(), each.max()] for each in values.T])


@staged("outlining the cells")
def _outlines_and_span(cells: Rows, frame: Frame, aggregator: Aggregator) -> tuple[Any, float]:
    """The span is that of all rows' values, since a sample would miss a few huge ones."""
    found = cells.per_block(_outline_and_extremes, frame, aggregator, stage=_STAGE)
    outlines, extremes = zip(*found, strict=True)
    return outlines, math.hypot(*np.ptp(extremes, axis=(0, 2)))


def grown(
    rows: Rows, sample: Records, walks: TreeWalks, aggregator: Aggregator, store: Any
) -> TreeEngine:
    """Tasks read single cells, so a large tree lies in ``store``, or else in a temporary folder."""
    temporary = store is None and not (rows.eager or is_small(rows))
    if temporary and is_remote():  # other machines cannot see this one's temporary folder
        _, span = _outlines_and_span(rows, walks.frame, aggregator)
        return TreeEngine(replace(walks, span=span))
    frame = walks.frame
    top = _top(rows, sample, frame)
    ordered = _ordered(rows, frame, top)
    if temporary:
        table = written(checkpointed(ordered, _STAGE), tempfile.gettempdir(), _STAGE)
        weakref.finalize(table, table.where.remove)
        ordered = table.rows()
    elif store is not None or not ordered.eager:
        ordered = kept(ordered, store, _STAGE)
    outlines, span = _outlines_and_span(ordered.with_sizes(top.counts.tolist()), frame, aggregator)
    return TreeEngine(replace(walks, span=span), top, Outline.joined(outlines, top.counts), ordered)


def _add_pairs(a: tuple[Any, Any], b: tuple[Any, Any]) -> tuple[Any, Any]:
    return a[0] + b[0], a[1] + b[1]


def _losses(trials: tuple[Sums, Any], *arguments: Any) -> np.ndarray:
    return total_losses(trials[0], *arguments)


def _costs(trials: tuple[Sums, Any], *_: Any) -> np.ndarray:
    return trials[1]


def _walks_of(validation: Validation) -> TreeWalks:
    assert isinstance(validation.summation.walks, TreeWalks)
    return validation.summation.walks


class TreeScorer(Scorer):
    """Scores through the tree: each candidate costs a walk, and no pass over all pairs is made."""

    def __init__(self, validation: Validation, weighting: Weighting, loss: Loss) -> None:
        super().__init__(validation, weighting, loss)
        self.walks = _walks_of(validation)

    @property
    def candidates_are_free(self) -> bool:
        return False

    def _trials(self, candidates: np.ndarray) -> Rows:
        settings = [(self.weighting.scaled(*scales), self.walks.share) for scales in candidates]
        return self.validation.reduce(self.walks.trials, settings, merge=_add_pairs)

    def along(self, bandwidths: np.ndarray, direction: tuple[float, ...] = (1.0,)) -> np.ndarray:
        return self.at(np.outer(bandwidths, direction))

    @staged("scoring")
    def at(self, candidates: np.ndarray) -> np.ndarray:
        return self.validation.mean(self._trials(candidates), _losses, self.loss)

    @staged("costing")
    def passes(self, candidates: np.ndarray) -> float:
        """What these candidates cost in all, in exact passes over the pairs."""
        costs = self.validation.results(self._trials(candidates), _costs, stage=_MEASURING)
        return float(np.sum(costs)) / self.pairs


def _farthest(block: Records, frame: Frame, spreads: np.ndarray, folds: np.ndarray) -> Records:
    block = block if folds.all() else block[folds[block.fold]]
    places = frame.turned(block.points) / spreads
    reach = np.einsum("ij,ij->i", places, places)
    least = np.partition(reach, at)[at] if (at := len(reach) - _OUTLYING_CHECKS) > 0 else 0.0
    far = np.flatnonzero(reach >= least)
    return block[far[np.lexsort((block.number[far], reach[far]))[-_OUTLYING_CHECKS:]]]


@staged("choosing check rows")
def check_rows_of(rows: Rows, sample: Records, frame: Frame, folds: np.ndarray) -> Records:
    """The rows of these ``folds``, a mask, on which the tree is compared with the exact sum.

    Ordinary ones have the number 0. Outlying ones have 1, as they are and moved further out.
    """
    spreads = np.maximum(frame.turned(sample.points).std(axis=0), 1e-300)
    spreads = np.maximum(spreads, 1e-9 * spreads.max())
    found = rows.per_block(_farthest, frame, spreads, folds, stage="sampling")
    tails = _farthest(concatenate(*found), frame, spreads, folds)
    sample = sample[folds[sample.fold]]
    ordinary = sample[:: -(-len(sample) // _ORDINARY_CHECKS)]
    inside = concatenate(tails[::2], ordinary[:: -(-len(ordinary) * 2 // _OUTLYING_CHECKS)])
    outside = replace(inside, points=inside.points + 2 * (inside.points - frame.centre))
    checks = concatenate(ordinary, tails, outside)
    return replace(checks, number=1 * (np.arange(len(checks)) >= len(ordinary)))


def _exact(held: Records, block: Records, summands: Summands, weighting: Weighting) -> Sums:
    return exact_sums(held, block, weighting, summands)


def _answers(sums: Sums, held: Records, aggregator: Aggregator) -> tuple[np.ndarray, np.ndarray]:
    """Shape (row, setting, class), and whether each row is an ordinary one."""
    answers = aggregator.finalize(sums, held.features)
    return answers.reshape(len(held), sums.shift[0].size, -1), held.number == 0


def _answers_and_costs(trials: tuple[Sums, np.ndarray], *arguments: Any) -> Any:
    return _answers(trials[0], *arguments)[0], trials[1]


@staged("exact check rows")
def _exact_part(checks: Validation, weighting: Weighting) -> list[Any]:
    return checks.results(checks.reduce(_exact, weighting), _answers, stage=_MEASURING)


def _exact_answers(checks: Validation, weighting: Weighting) -> list[np.ndarray]:
    """A fit's longest pass. A checkpoint keeps it in parts, though each reads all rows."""
    parts = checks.parts(_CHECKS_A_STAGE) if are_kept() else [checks]
    found = [each for part in parts for each in _exact_part(part, weighting)]
    return list(map(np.concatenate, zip(*found, strict=True)))


@staged("walked check rows")
def _walked_answers(checks: Validation, unit: float, settings: list[Any]) -> list[Any]:
    walks = replace(_walks_of(checks), unit=unit)
    trials = checks.reduce(walks.trials, settings, merge=_add_pairs)
    return checks.results(trials, _answers_and_costs, stage=_MEASURING)


def tighten(
    checks: Callable[[bool], Validation], tree: TreeEngine, weighting: Weighting, rmse: float
) -> TreeEngine | str:
    """The loosest tree that keeps both kinds of check rows within the tolerance, or why none does.

    ``checks(exactly)`` pairs them with the plain rows, or with the tree's.
    """
    plain = checks(True)
    walked = checks(False)
    tolerance = tree.walks.tolerance
    expected, ordinary = _exact_answers(plain, weighting)
    size = len(walked.calibration)
    rmse = max(rmse, _LEAST_UNIT * tree.walks.span, 1e-300)
    walks = replace(tree.walks, unit=rmse)
    for step in range(_MOST_PASSES):
        shares = _LOOSEST * tolerance / _STEP ** (step * _SHARES_A_PASS + np.arange(_SHARES_A_PASS))
        settings = [(weighting, share) for share in shares]
        answers, costs = zip(*_walked_answers(walked, rmse, settings), strict=True)
        errors = np.linalg.norm((np.concatenate(answers) - expected) / rmse, axis=2)
        rms = np.sqrt(
            [(errors[kind] ** 2).mean(axis=0) for kind in (ordinary, ~ordinary) if kind.any()]
        )
        worst = errors.max(axis=0)
        kept = (rms.max(axis=0) <= _RMS_MARGIN * tolerance) & (
            worst <= _WORST_MARGIN * WORST * tolerance
        )
        for i, cost in enumerate(np.sum(costs, axis=0) / len(errors)):
            if cost > _WORTHWHILE * size:
                return f"within approx_tol the tree costs {cost / size:.0%} of it"
            if kept[i]:
                return replace(
                    tree,
                    walks=replace(walks, share=float(shares[i])),
                    cost=float(cost),
                    rms_error=float(rms[0, i]),
                    worst_error=float(worst[i]),
                )
    return "the tree cannot reach approx_tol"
