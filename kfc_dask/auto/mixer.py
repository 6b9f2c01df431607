"""The mix of the keyed neighbourhoods: a weighted sum of their steps, and boosters on top."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from kfc_dask.arrays.blocks import Records
from kfc_dask.arrays.plan import usable_threads
from kfc_dask.auto.corrections import CorrectionTask
from kfc_dask.auto.stack import fit_weights
from kfc_dask.components.objectives import (
    LogLinkSquaredError,
    LogLoss,
    Objective,
    SquaredError,
    Tweedie,
)
from kfc_dask.pool.booster import Binned, Booster, Boosting, TreeEncoding
from kfc_dask.pool.training import fit_all
from kfc_dask.state import stored

_MANY_ROWS, _FEWEST_MIXED_ROWS, _STOPPING_ROWS = 100_000, 400, 50_000
# From so many rows times outputs on, half of them teach a booster enough.
_TWO_FOLDS_FROM = 300_000
_HEADROOMS = [None, 2.0, 1.4, 1.0]
# Boosters that add to a positive mean leave at least this share of it.
_LEAST_SHARE_LEFT = 0.05
# Boosters that multiply a mean can pile up the factors of rare leaves, so their product is capped.
_GREATEST_FACTOR = 5.0


class Findings(NamedTuple):
    """What queries find in their neighbourhoods.

    The Newton ``steps`` and the ``mean_targets`` have the shape (queries, outputs, neighbourhoods).
    ``evidence`` is the logarithm of one plus the rows' weight, with no axis for the outputs.
    """

    steps: np.ndarray
    mean_targets: np.ndarray
    evidence: np.ndarray


@stored("objective", "weights", "encoding", "boosters", "reads_steps", "headroom")
@dataclass(frozen=True, eq=False)
class Mixer:
    """From the neighbourhoods' findings to a change of the scores.

    The steps are added up with ``weights``. The mean of the ``boosters`` then adds what a sum
    cannot say, such as that a product's price in this shop counts only once it has been seen there.

    Under a log link the steps are factors, and overshoot where neighbourhoods overlap or where the
    members have since learned a part. With a ``headroom`` they raise a mean to at most that many
    times the greatest of its neighbourhoods' mean targets.

    Among shuffled rows, the members that scored a row's neighbours have learned from the row
    itself, and a booster could read its target from their residuals. So the mix ``reads_steps``
    one by one only in time order, or among so many rows that one hardly moves a member.
    """

    objective: Objective
    weights: np.ndarray
    encoding: TreeEncoding
    boosters: list[Booster]
    reads_steps: bool
    headroom: float | None = None

    @classmethod
    def of_steps(
        cls, task: CorrectionTask, rows: Records, scores: np.ndarray, found: Findings
    ) -> Self:
        """A mix that has no boosters yet, from held-out rows with their scores and findings."""
        encoding = TreeEncoding.of(task.table, with_times=False)
        reads_steps = task.plan.ordered or len(task.rows) > _MANY_ROWS
        weights = _step_weights(task, rows, scores, found.steps)

        def loss(mixer: Self) -> float:
            return task.losses(rows, scores + mixer.summed(scores, found)).sum()

        headrooms = _HEADROOMS if isinstance(task.objective, Tweedie) else [None]
        return min(
            (cls(task.objective, weights, encoding, [], reads_steps, each) for each in headrooms),
            key=loss,
        )

    def summed(self, scores: np.ndarray, found: Findings, count: int | None = None) -> np.ndarray:
        """The change of the scores by all steps, or by those of the first ``count``."""
        change = found.steps[..., :count] @ self.weights[:count]
        if self.headroom:
            highest = self.objective.scores(self.headroom * found.mean_targets.max(axis=2))
            change = np.minimum(change, np.maximum(highest - scores, 0.0))
        return change

    @property
    def adds_to_means(self) -> bool:
        """A factor that suits most rows ruins the squared error of the few large ones."""
        return isinstance(self.objective, LogLinkSquaredError)

    def inputs(self, X: np.ndarray, scores: np.ndarray, found: Findings) -> np.ndarray:
        """What the boosters read, for queries with these scores before the steps."""
        summed, means = scores + self.summed(scores, found), self.objective.means
        read = [found.mean_targets, found.evidence, *([found.steps] if self.reads_steps else [])]
        if not isinstance(self.objective, LogLoss):
            # A tree cannot subtract, so it is told how far each answer is from the one so far.
            so_far = means(summed)
            read.append((found.mean_targets[:, 0] - so_far) * np.minimum(found.evidence, 1.0))
            if self.reads_steps:
                read.append(means(scores + found.steps[:, 0]) - so_far)
        flat = (each.reshape(len(X), -1) for each in read)
        # In single precision, so that the rounding of a sum does not decide a split.
        return np.hstack([self.encoding(X), np.hstack([summed, *flat], dtype=np.float32)])

    def with_boosts(self, scores: np.ndarray, boosts: np.ndarray) -> np.ndarray:
        """The scores after the boosters have given these outputs."""
        if self.adds_to_means:
            factors = 1 + boosts / self.objective.means(scores)
            return scores + np.log(np.maximum(factors, _LEAST_SHARE_LEFT))
        if isinstance(self.objective, Tweedie):
            return scores + np.minimum(boosts, np.log(_GREATEST_FACTOR))
        return scores + boosts

    def change(self, X: np.ndarray, scores: np.ndarray, found: Findings) -> np.ndarray:
        change = self.summed(scores, found)
        if not self.boosters:
            return change
        inputs = self.inputs(X, scores, found)
        boosts = sum(each.scores(inputs) for each in self.boosters) / len(self.boosters)
        return self.with_boosts(scores + change, np.asarray(boosts)) - scores

    def shares_of_splits(self) -> np.ndarray:
        """How often the boosters split on each neighbourhood's findings."""
        first = len(self.encoding.columns) + self.objective.outputs
        splits = np.zeros(len(self.weights))
        for booster in self.boosters:
            features = booster.trees.features[booster.trees.features >= first]
            splits += np.bincount((features - first) % len(splits), minlength=len(splits))
        return splits / max(splits.sum(), 1)


def _step_weights(
    task: CorrectionTask, rows: Records, scores: np.ndarray, steps: np.ndarray
) -> np.ndarray:
    """Zero where held-out rows refuse the steps. In time order the latest period decides."""

    def fitted(at: Any) -> np.ndarray:
        start = np.full(steps.shape[2], 0.5 / steps.shape[2])
        return fit_weights(task.objective, rows[at], scores[at], steps[at], start)[0]

    weights = fitted(slice(None))
    latest = rows.fold == rows.fold.max()
    if not task.plan.ordered or latest.all():
        return weights * task.accepted_share(rows, scores, scores + steps @ weights)
    trial = scores[latest] + steps[latest] @ fitted(~latest)
    return weights * task.accepted_share(rows[latest], scores[latest], trial)


def _stopped(boosting: Boosting, folds: np.ndarray, fold: int, binned: Binned) -> Booster:
    """A booster of the other folds, which a sample of this one stops."""
    held = np.flatnonzero(folds == fold)
    sample = np.sort(held[np.argsort(binned.rows.key[held])[:_STOPPING_ROWS]])
    return boosting.fit_part(binned, np.flatnonzero(folds != fold), sample)


def _boosting(task: CorrectionTask, mixer: Mixer, rows: Records, side_by_side: int) -> Boosting:
    pace, many = task.settings.effort.learning_rate, len(rows) > _MANY_ROWS
    trees = {
        "num_leaves": 48 if many else 24,
        "learning_rate": (0.08 if many else 0.05) * pace,
        "num_iterations": int(700 / pace),
        "min_data_in_leaf": 100 if many else 40,
        "feature_fraction": 0.5 if rows.points.shape[1] < 50 else 0.3,
        "lambda_l2": 5.0,
        "max_bin": 127,
    }
    objective = SquaredError() if mixer.adds_to_means else task.objective
    threads = max(usable_threads() // side_by_side, 1) if many else 1
    return Boosting(objective, mixer.encoding.categorical, task.settings.seed, threads, trees)


def fit_boosters(task: CorrectionTask, mixer: Mixer, rows: Records) -> tuple[Mixer, np.ndarray]:
    """The mixer with boosters if held-out rows take them, and those rows' scores after it.

    ``rows`` have the boosters' inputs as points, and the scores after the steps as their base.
    """
    scores, ordered = rows.base, task.plan.ordered
    # In time order the latest period judges boosters of the earlier ones.
    folds = 1 * (rows.fold < rows.fold.max())
    folds = folds if ordered else rows.group % (2 if scores.size > _TWO_FOLDS_FROM else 4)
    if len(rows) < _FEWEST_MIXED_ROWS or not np.ptp(folds):
        return mixer, scores
    stops = [np.flatnonzero(folds == fold) for fold in ([0] if ordered else np.unique(folds))]
    boosting = _boosting(task, mixer, rows, side_by_side=len(stops))
    rows = replace(rows, base=task.objective.means(scores)) if mixer.adds_to_means else rows
    binned = boosting.binned(rows)
    fits = [(partial(_stopped, boosting, folds, folds[at[0]]), binned) for at in stops]
    boosters = fit_all(fits, usable_threads(), in_this_process=True)
    boosts = np.zeros(scores.shape)
    for booster, stop in zip(boosters, stops, strict=True):
        boosts[stop] = booster.scores(rows.points[stop])
    judged = np.sort(np.concatenate(stops))
    after = mixer.with_boosts(scores, boosts)
    # The same rows stopped the boosters where they did best, so a small gain may be luck.
    share = task.accepted_share(
        rows.taken(judged), scores[judged], after[judged], standard_errors=2.0
    )
    if not share:
        return mixer, scores
    if ordered:
        refit = partial(boosting.fit_part, train=np.arange(len(rows)), stop=boosters[0].rounds)
        boosters = fit_all([(refit, binned)], 1, in_this_process=True)
    shortened = [replace(each, spread=share * each.spread) for each in boosters]
    return replace(mixer, boosters=shortened), mixer.with_boosts(scores, share * boosts)
