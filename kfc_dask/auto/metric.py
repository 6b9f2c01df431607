"""The correction under a learned metric: the kernel mean of what the earlier steps have left.

Its space has the dense features, the members' predictions and the answer so far. A classifier's
residuals are those of its probabilities. A regressor's are Newton steps on the scale of the link,
each weighted by its Hessian.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from kfc_dask.arrays.blocks import Records
from kfc_dask.arrays.inputs import from_memory
from kfc_dask.arrays.ranking import Ranking
from kfc_dask.arrays.rows import Rows
from kfc_dask.auto.corrections import Correction, CorrectionTask, Estimates, Progress, RowChange
from kfc_dask.auto.folds import FoldPlan, column_of
from kfc_dask.auto.neighborhoods import first_hidden_units
from kfc_dask.components.aggregators import LocalCorrection, as_probabilities
from kfc_dask.components.objectives import LogLoss, Objective
from kfc_dask.components.stack import LinearStack, LogisticStack
from kfc_dask.components.weighting import Weighting
from kfc_dask.compute.sums import Sums
from kfc_dask.engines.base import BlockSums, Summands
from kfc_dask.fitting.calibrating import Calibrating, calibrated_smoother, calibration_rows
from kfc_dask.fitting.data import Part
from kfc_dask.fitting.learned import Learned, learn_embedding
from kfc_dask.fitting.recipe import Recipe
from kfc_dask.fitting.updating import with_rows_changed
from kfc_dask.io.store.scratch import Scratch, kept
from kfc_dask.model.model import Tuning
from kfc_dask.smoother.calibration import Segment
from kfc_dask.smoother.embedding import CodedSpace, Embedding, LearnedMetric, Space
from kfc_dask.smoother.queries import Queries
from kfc_dask.smoother.smoother import Smoother
from kfc_dask.state import stored
from kfc_dask.tuning.folds import Folds, Splits, dealt_folds
from kfc_dask.tuning.validation import Validation

# In time order a query has no close neighbours, so a thinner sample shows as much.
_LEARNING_ROWS, _ORDERED_LEARNING_ROWS, _FEWEST_ROWS = 50_000, 20_000, 20
# This many rows get held-out scores after the correction.
_JUDGED_ROWS, _JUDGED_PAIRS = 40_000, 2e9
# On a large table the sum is costly, and must save this share of the loss. In time order, small
# gains seldom last.
_LEAST_GAIN, _LEAST_ORDERED_GAIN = 0.015, 0.04
# Another metric is sought after one that saved this share.
_WORTH_ANOTHER = 0.03
# But not among many twins. Each has corrected the other's residual, so held-out rows would ask for
# a second step, which overshoots for a query whose twin is single.
_MOST_TWINS = 0.1


@stored("objective", "hessian_unit")
@dataclass(frozen=True, eq=False)
class Residuals:
    """Between an objective's scores, and the targets and answers of a kernel smoother."""

    objective: Objective
    hessian_unit: float

    @property
    def classes(self) -> int:
        return self.objective.classes if isinstance(self.objective, LogLoss) else 0

    def columns(self, P: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """The members' predictions, and then the answer so far."""
        return np.hstack([P, self.objective.means(scores)])

    def targets(self, rows: Records, scores: np.ndarray) -> np.ndarray:
        if self.classes:
            return rows.target
        return np.divide(*self.objective.derivatives(rows.target, scores))[:, 0]

    def weights(self, rows: Records, scores: np.ndarray) -> np.ndarray:
        if self.classes:
            return rows.weights
        hessians = self.objective.derivatives(rows.target, scores)[1][:, 0]
        return rows.weights * hessians / self.hessian_unit

    def part(self, rows: Rows, scores: Rows) -> Part:
        """What the smoother is fitted on or updated with."""
        like = self.columns(rows.like.predictions, scores.like)
        P = column_of(rows, "predictions").map(self.columns, scores, like=like)
        y, weights = (rows.map(f, scores, like=np.empty(0)) for f in (self.targets, self.weights))
        return Part(column_of(rows, "points"), y, column_of(rows, "number"), P, weights=weights)

    def corrected(self, scores: np.ndarray, local: np.ndarray, level: np.ndarray) -> np.ndarray:
        """The new scores and the evidence, from the columns of ``_local_answers``."""
        answers = local[:, :-2]
        share = local[:, -2:-1]
        evidence = local[:, -1:]
        if not self.classes:
            steps = self.objective.step(answers, np.ones(1))
            return np.hstack([scores + steps - share * level, evidence])
        now, without_level = (self.objective.means(each) for each in (scores, scores - level))
        shares = as_probabilities(now, answers + (1 - share) * (now - without_level))
        return np.hstack([self.objective.scores(shares), evidence])


def _local_answers(sums: Sums, points: Records, aggregator: Any) -> np.ndarray:
    """The smoother's answers, the share of a residual that reaches them, and the evidence."""
    answers = aggregator.unbounded(sums, points.features).reshape(len(points), -1)
    weight = aggregator.mass(sums) * np.exp2(-np.maximum(sums.shift, -500.0))
    share = aggregator.gain * weight / (weight + aggregator.prior)
    return np.column_stack([answers, share, np.log1p(weight)])


@stored("residuals", "smoother", "tuning", "gain")
@dataclass(frozen=True, eq=False)
class MetricCorrection:
    """``gain`` is the share of the held-out loss that it saved."""

    residuals: Residuals
    smoother: Smoother
    tuning: Tuning
    gain: float

    @property
    def metric(self) -> LearnedMetric:
        assert isinstance(self.smoother.embedding.projection, LearnedMetric)
        return self.smoother.embedding.projection

    def queries(self, estimates: Estimates) -> Queries:
        """As the smoother takes them."""
        P, scores = estimates.queries.predictions, estimates.scores
        scores = scores.map(np.subtract, estimates.level) if estimates.level.any() else scores
        P = P.map(self.residuals.columns, scores, like=self.residuals.columns(P.like, scores.like))
        return replace(estimates.queries, predictions=P, blank=None)

    def local_answers(self, estimates: Estimates) -> Rows:
        """What ``Residuals.corrected`` takes."""
        queries, smoother = self.queries(estimates), self.smoother
        summation = smoother.engine.summation(smoother.calibration.rows, len(queries.inputs))
        like = np.empty((0, max(self.residuals.classes, 1) + 2))
        return smoother.reduce(queries, summation, _local_answers, like).values

    def corrected(self, estimates: Estimates) -> Estimates:
        local = self.local_answers(estimates)
        like = np.empty((0, len(estimates.level) + 1))
        scores = estimates.scores.with_sizes(local.sizes)
        return estimates.after(
            scores.map(self.residuals.corrected, local, estimates.level, like=like)
        )

    def updated(self, change: RowChange) -> "MetricCorrection | None":
        segment = None
        if change.added is not None and change.estimates is not None:
            scores = change.estimates.scores.map(np.subtract, change.estimates.level)
            part = self.residuals.part(change.added, scores)
            assert part.P is not None
            points = self.smoother.embedding.transform(part.X, part.P)
            rows = calibration_rows(points, part.y, part.numbers.map(np.zeros_like), part)
            segment = Segment(kept(rows, change.store, "calibrating"))
        numbers = change.dropped and column_of(change.dropped, "number")
        smoother = with_rows_changed(self.smoother, segment, numbers, change.store)
        return replace(self, smoother=smoother) if smoother else None

    def described(self) -> list[dict[str, Any]]:
        axis = f"learned metric ({self.metric.kind})"
        width = 1 / self.smoother.weighting.scales[0]
        return [{"key": (), "axis": axis, "width": width, "gain": self.gain}]


def _calibrating(
    task: CorrectionTask, residuals: Residuals, rows: Rows, scores: Rows
) -> Calibrating:
    """A row must not see its own unit. In time order it sees the earlier periods."""
    part, plan = residuals.part(rows, scores), task.plan
    units, periods = column_of(rows, "group"), column_of(rows, "fold")
    if plan.ordered:
        periods = periods.map(np.subtract, 1)
        folds = Folds(periods, Splits(np.zeros(plan.count, np.int64), ordered=True), periods)
    else:
        ranking = Ranking(units, plan.units, grouped=plan.units != len(task.rows))
        folds = dealt_folds(ranking, task.settings.smoother.n_cv)
    assert part.P is not None
    classes = np.arange(residuals.classes) if residuals.classes else None
    return Calibrating(part, part.P, part.y, folds, classes, None)


def _learned(
    task: CorrectionTask, residuals: Residuals, sample: Progress, recipe: Recipe
) -> Learned:
    data = _calibrating(task, residuals, from_memory(sample.rows), from_memory(sample.scores))
    encoding, width = task.table.dense(with_times=False), data.P.width
    own = task.member_columns[: max(residuals.classes, 1)]
    names = [*task.member_columns, *("so far" + "".join(n.partition(":")[1:]) for n in own)]
    plain = Embedding(Space(names), CodedSpace(encoding.names, coder=encoding))
    # The residuals are measured from the answer so far, and from no stack of the smoother's own.
    base: Any = LinearStack(data.P.gather().mean(axis=0), np.zeros(width), 0.0)
    if residuals.classes:
        base = LogisticStack(np.eye(width // residuals.classes)[-1], np.zeros(residuals.classes))
    # A table that needs many trees is a hard one, and gets more rounds.
    rounds = int(np.clip(round(task.difficulty / 500), 1, task.settings.effort.metric_rounds))
    with Scratch() as scratch:
        return learn_embedding(
            plain,
            data.rows(plain),
            data.folds,
            names=[*encoding.names, *names],
            classes=residuals.classes,
            effort=rounds,
            recipe=recipe,
            scratch=scratch,
            stack=base,
        )


def _sums(
    held: Records, block: Records, summands: Summands, engine: BlockSums, weighting: Weighting
) -> Sums:
    return engine(held, block, weighting, summands)


def _numbered_answers(sums: Sums, held: Records, aggregator: LocalCorrection) -> np.ndarray:
    return np.column_stack([held.number, _local_answers(sums, held, aggregator)])


def _held_out_answers(smoother: Smoother, sample: Calibrating) -> np.ndarray:
    """Each sampled row's number and local answers, by the rows of the folds that it may see."""
    rows, summands = smoother.calibration.rows, smoother.holdout.summands(smoother.aggregator)
    summation = smoother.engine.summation(rows, len(rows))
    held = from_memory(sample.rows(smoother.embedding).gather())
    validation = Validation(held, summation, summands, "auto", whole_folds=True)
    sums = validation.reduce(_sums, summation.block_sums, smoother.weighting)
    return np.concatenate(validation.results(sums, _numbered_answers, stage="judging the metric"))


def _first_ranks(progress: Progress, count: float) -> Progress:
    return progress.taken(np.sort(np.argsort(progress.rows.key)[: int(count)]))


def _least_far_ahead(plan: FoldPlan, rows: Records) -> np.ndarray:
    """The positions of the quarter of the rows that follow most closely on what they have seen.

    A gain that they lack comes from the chance levels of a few periods. Such a metric would undo
    what the neighbourhoods along time have learned from an update.
    """
    leads = rows.group - first_hidden_units(plan, rows.group)
    return np.flatnonzero(leads <= np.quantile(leads, 0.25))


def _fit_one(
    task: CorrectionTask, progress: Progress, recipe: Recipe, name: str
) -> tuple[MetricCorrection, Progress] | None:
    """Learn a metric on a sample of fixed size, and sum over all rows that have held-out scores."""
    plan = task.plan
    is_first = not progress.evidence.shape[1]
    progress = progress.taken(np.flatnonzero(plan.is_held_out(progress.rows)))
    if len(progress.rows) < _FEWEST_ROWS or len(np.unique(progress.rows.fold)) < 2:
        return None
    hessians = task.objective.derivatives(progress.rows.target, progress.scores)[1]
    residuals = Residuals(task.objective, float(hessians.mean()))
    sample = _first_ranks(progress, _ORDERED_LEARNING_ROWS if plan.ordered else _LEARNING_ROWS)
    is_forced = recipe.metric != "auto"
    is_large = len(sample.rows) < len(progress.rows)
    # A metric can fit the chance of a few short periods, so the latest is kept back to judge it.
    periods = np.unique(sample.rows.fold)
    keeps_back = plan.ordered and len(periods) > 2 and not (is_large or is_forced)
    if keeps_back:
        sample = sample.taken(np.flatnonzero(sample.rows.fold < periods[-1]))
    learned = _learned(task, residuals, sample, recipe)
    least_gain = _LEAST_ORDERED_GAIN if plan.ordered else _LEAST_GAIN
    if learned.kind == "none" or (is_large and learned.gain < least_gain and not is_forced):
        return None

    rows, scores = from_memory(progress.rows), from_memory(progress.scores)
    if is_first and not plan.ordered and len(rows) < len(task.rows):
        rows, scores = task.rows, column_of(task.rows, "base")
    if is_large:  # more rows than the metric was learned on want a narrower kernel
        recipe = replace(recipe, candidates={"bandwidth": None})
    with Scratch(recipe.store) as scratch:
        data = _calibrating(task, residuals, rows, scores)
        smoother, tuning = calibrated_smoother(recipe, data, learned.embedding, scratch, learned)

    count = max(min(_JUDGED_ROWS, _JUDGED_PAIRS / len(rows)), _JUDGED_ROWS / 4)
    judged = _first_ranks(progress, len(rows) if len(rows) ** 2 < _JUDGED_PAIRS else count)
    data = _calibrating(task, residuals, from_memory(judged.rows), from_memory(judged.scores))
    found = _held_out_answers(smoother, data)
    found = found[np.argsort(found[:, 0])]
    judged = judged.taken(pd.Index(judged.rows.number).get_indexer(found[:, 0].astype(np.int64)))
    results = residuals.corrected(judged.scores, found[:, 1:], np.zeros(task.objective.outputs))
    before, after = (task.losses(judged.rows, s).sum() for s in (judged.scores, results[:, :-1]))
    juries = [np.flatnonzero((judged.rows.fold == periods[-1]) | (not keeps_back))]
    if plan.ordered:
        juries.append(_least_far_ahead(plan, judged.rows))
    share = min(
        task.accepted_share(judged.rows[at], judged.scores[at], results[at, :-1]) for at in juries
    )
    if not is_forced and (share < 0.6 or after >= before):
        return None
    gain = float(1 - after / before) if before else 0.0
    progress = judged.after({name: results[:, :-1]}, results[:, -1:])
    return MetricCorrection(residuals, smoother, tuning, gain), progress


def fit_metric(task: CorrectionTask, progress: Progress) -> tuple[list[Correction], Progress]:
    """One metric after another, while the last one gained much and left all rows held out."""
    recipe, found = task.settings.smoother, []
    for count in range(max(task.settings.effort.metrics, recipe.metric != "auto")):
        name = f"+ learned metric {count + 1}".removesuffix(" 1")
        rows = len(progress.rows)
        if not (step := _fit_one(task, progress, recipe, name)):
            break
        correction, progress = step
        found.append(correction)
        if correction.gain < _WORTH_ANOTHER or len(progress.rows) < rows:
            break
        if pd.DataFrame(progress.rows.points).duplicated().mean() > _MOST_TWINS:
            break
        recipe = replace(recipe, metric="auto", seed=recipe.seed + 1)
    return list(found), progress
