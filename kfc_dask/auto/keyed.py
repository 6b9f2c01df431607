"""The correction by keyed neighbourhoods: a Newton step in each, and a booster that mixes them."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from kfc_dask.arrays.blocks import Records
from kfc_dask.arrays.execute import one_blas_thread
from kfc_dask.arrays.inputs import from_memory
from kfc_dask.arrays.layers import Shared
from kfc_dask.arrays.plan import usable_threads
from kfc_dask.arrays.rows import Rows
from kfc_dask.arrays.sampling import Subset
from kfc_dask.auto.corrections import Correction, CorrectionTask, Estimates, Progress, RowChange
from kfc_dask.auto.neighborhoods import HeldOutRows, Neighborhood, addresses
from kfc_dask.auto.search import NeighborhoodSearch
from kfc_dask.auto.stack import fit_weights
from kfc_dask.components.objectives import Objective
from kfc_dask.engines.keyed.table import KeyedTable
from kfc_dask.io.store.checkpoints import Stage
from kfc_dask.pool.booster import Booster, Boosting, TreeEncoding
from kfc_dask.pool.training import fit_all
from kfc_dask.state import stored

# The mean of a neighbourhood's targets counts this much of a usual row beside them.
_MEAN_PRIOR = 0.1
# A block of rows is cut so that its entries, one for each neighbourhood, have this many values.
_VALUES_A_BLOCK = 4_000_000
_MANY_ROWS, _FEWEST_MIXED_ROWS, _STOPPING_ROWS = 100_000, 400, 50_000
_LEAST_GAIN_OF_DOUBTFUL = 0.015
_STAGE = "summing the neighbourhoods"


@stored("objective", "neighborhoods", "usual_target", "usual_hessian")
@dataclass(frozen=True, eq=False)
class NeighborhoodSums:
    """What rows add to their neighbourhoods' sums, and what a query reads from those.

    A row's values are its gradients, Hessians and centred targets, one for each output, and its
    weight. All neighbourhoods share one table, in which each has keys of its own.
    """

    objective: Objective
    neighborhoods: list[Neighborhood]
    usual_target: np.ndarray
    usual_hessian: float

    def values(self, rows: Records) -> np.ndarray:
        targets = self.objective.observed(rows.target)[:, -self.objective.outputs :]
        derivatives = self.objective.derivatives(rows.target, rows.base)
        values = np.column_stack([*derivatives, targets - self.usual_target, np.ones(len(rows))])
        return (values * rows.weights[:, None]).astype(np.float32)

    def entries(self, rows: Records) -> Records:
        keys, places = addresses(self.neighborhoods, rows.points)
        values = np.tile(self.values(rows), (len(self.neighborhoods), 1))
        return Records(values, key=keys.ravel(), place=places.ravel())

    def queries(self, X: np.ndarray) -> Records:
        keys, places = addresses(self.neighborhoods, X)
        return Records(places.reshape(-1, 1), key=keys.ravel())

    def in_blocks(self, rows: Rows) -> Rows:
        values = len(self.neighborhoods) * (3 * self.objective.outputs + 1)
        return rows.limit(max(_VALUES_A_BLOCK // values, 1))

    def _for_each_neighborhood(self, rows: Rows, function: Any) -> Rows:
        sizes = [size * len(self.neighborhoods) for size in rows.sizes]
        return rows.map(function, like=function(rows.like), sizes=sizes)

    def table(self, rows: Rows, store: Any) -> KeyedTable:
        return KeyedTable.of(self._for_each_neighborhood(self.in_blocks(rows), self.entries), store)

    def _by_neighborhood(self, *sums: np.ndarray) -> np.ndarray:
        return sum(sums[1:], sums[0]).reshape(len(self.neighborhoods), -1, sums[0].shape[1])

    def looked_up(self, X: Rows, tables: list[KeyedTable]) -> Rows:
        """Blocks of shape (neighbourhoods, queries, values)."""
        queries = self._for_each_neighborhood(X, self.queries)
        first, *others = (table.sums(queries) for table in tables)
        return first.map(self._by_neighborhood, *others, like=np.empty(0, object), sizes=X.sizes)

    def features(self, sums: np.ndarray, level: np.ndarray) -> tuple[np.ndarray, ...]:
        """The steps and the mean targets, of shape (queries, outputs, neighbourhoods), and the
        evidence. Steps start from the ``level``, which the rows' residuals do not know of.
        """
        outputs, sums = self.objective.outputs, sums.transpose(1, 2, 0).astype(np.float64)
        gradients, hessians, targets = (sums[:, i * outputs :][:, :outputs] for i in range(3))
        divisors = hessians + self.usual_hessian * np.array([n.prior for n in self.neighborhoods])
        steps = self.objective.step(gradients, divisors) - level[:, None] * hessians / divisors
        return steps, targets / (sums[:, -1:] + _MEAN_PRIOR), np.log1p(sums[:, -1])


@stored("weights", "encoding", "boosters", "ordered")
@dataclass(frozen=True, eq=False)
class Mixer:
    """From the neighbourhoods' features to a change of the scores.

    The steps are added up with ``weights``. The mean of the ``boosters`` then adds what a sum
    cannot say, such as that a product's price in this shop counts only once it has been seen there.

    Among shuffled rows, the members that scored a row's neighbours have learned from the row
    itself, and a booster could read its target from their residuals. So the boosters get each
    step by itself only if the rows are ``ordered``.
    """

    weights: np.ndarray
    encoding: TreeEncoding
    boosters: list[Booster]
    ordered: bool

    def inputs(self, X: np.ndarray, scores: np.ndarray, *features: np.ndarray) -> np.ndarray:
        read = features if self.ordered else features[1:]
        flat = (each.reshape(len(X), -1) for each in read)
        # In single precision, so that the rounding of a sum does not decide a split.
        return np.hstack([self.encoding(X), np.hstack([scores, *flat], dtype=np.float32)])

    def change(self, X: np.ndarray, scores: np.ndarray, *features: np.ndarray) -> np.ndarray:
        change = features[0] @ self.weights
        if not self.boosters:
            return change
        inputs = self.inputs(X, scores + change, *features)
        return change + sum(each.scores(inputs) for each in self.boosters) / len(self.boosters)


def _corrected(
    X: np.ndarray,
    scores: np.ndarray,
    sums: np.ndarray,
    level: np.ndarray,
    summing: NeighborhoodSums,
    mixer: Mixer,
) -> np.ndarray:
    features = summing.features(sums, level)
    return np.hstack([scores + mixer.change(X, scores - level, *features), features[-1]])


@stored("summing", "mixer", "tables", "feature_names")
@dataclass(frozen=True, eq=False)
class KeyedCorrection:
    """Sums add up, so the rows may lie in several ``tables``: an update brings one of its own."""

    summing: NeighborhoodSums
    mixer: Mixer
    tables: list[KeyedTable]
    feature_names: list[str]

    def corrected(self, estimates: Estimates) -> Estimates:
        X = self.summing.in_blocks(estimates.queries.inputs)
        sums, level = self.summing.looked_up(X, self.tables), estimates.level
        like = np.empty((0, len(level) + len(self.summing.neighborhoods)))
        mixer = Shared(self.mixer, "mixer")
        results = X.map(_corrected, estimates.scores, sums, level, self.summing, mixer, like=like)
        return estimates.after(results)

    def updated(self, change: RowChange) -> "KeyedCorrection | None":
        if not change.remain:
            return None
        if change.dropped is not None:
            return replace(self, tables=[self.summing.table(change.remain, change.store)])
        if change.added is None:
            return self
        tables = [*self.tables, self.summing.table(change.added, change.store)]
        # Tables of like size are merged, so that their number grows with the logarithm of the
        # updates', and a row is sorted again only that often.
        while len(tables) > 1 and tables[-1].can_absorb(tables[-2]):
            tables[-2:] = [tables[-1].absorbed(tables[-2])]
        return replace(self, tables=tables)

    def described(self) -> list[dict[str, Any]]:
        return [
            {
                "key": tuple(self.feature_names[at] for at in each.key),
                "axis": None if each.axis is None else self.feature_names[each.axis],
                "width": np.nan if each.axis is None else each.width,
                "gain": each.gain,
            }
            for each in self.summing.neighborhoods
        ]


def _is_in_period(rows: Records, is_tuned: np.ndarray, period: int | None) -> np.ndarray:
    return ~is_tuned if period is None else ~is_tuned & (rows.fold == period)


def _held_out_sums(
    task: CorrectionTask, summing: NeighborhoodSums, rows: Records
) -> tuple[np.ndarray, list[KeyedTable]]:
    """The tuning rows' sums over all that they may see, and the tables of all other rows."""
    held, values, tables = HeldOutRows(rows, task.plan), summing.values(rows).astype(float), []
    sums = np.array([held.sums(each, values).astype(np.float32) for each in summing.neighborhoods])
    periods: list[Any] = [0, *task.plan.held_out] if task.plan.ordered else [None]
    for period in periods if len(rows) < len(task.rows) else []:
        like = np.empty(0, bool)
        others = Subset.where(task.rows.map(_is_in_period, task.tuning.mask, period, like=like))
        if not sum(others.counts):
            continue
        tables.append(summing.table(others.of(task.rows), task.settings.store))
        later = np.flatnonzero(rows.fold > period) if task.plan.ordered else np.arange(len(rows))
        if len(later):
            X = summing.in_blocks(from_memory(rows.points[later]).recut(len(later)))
            X = X if tables[-1].entries.eager else X.scheduled()
            sums[:, later] += np.hstack(summing.looked_up(X, tables[-1:]).blocks(_STAGE))
    return sums, tables


def _boosted(
    boosting: Boosting, train: np.ndarray, stop: np.ndarray | int, rows: Records
) -> Booster:
    if not isinstance(stop, int):
        stop = rows.taken(stop[np.argsort(rows.key[stop])[:_STOPPING_ROWS]])
    return boosting.fit(rows.taken(train), stop)


def _fitted_boosters(task: CorrectionTask, mixer: Mixer, rows: Records) -> tuple[Mixer, np.ndarray]:
    """The mixer with boosters if held-out rows take them, and those rows' changes of score.

    ``rows`` have the boosters' inputs as points, and the scores so far as their base.
    """
    effort, many, ordered = task.settings.effort, len(rows) > _MANY_ROWS, task.plan.ordered
    # In time order the latest period judges boosters of the earlier ones.
    folds = 1 * (rows.fold < rows.fold.max()) if ordered else rows.group % (2 if many else 4)
    stops = [np.flatnonzero(folds == fold) for fold in ([0] if ordered else np.unique(folds))]
    changes = np.zeros(rows.base.shape)
    if len(rows) < _FEWEST_MIXED_ROWS or not np.ptp(folds):
        return mixer, changes
    trees = {
        "num_leaves": 95 if many else 24,
        "learning_rate": (0.08 if many else 0.05) * effort.learning_rate,
        "num_iterations": int(700 / effort.learning_rate),
        "min_data_in_leaf": 40,
        "feature_fraction": 0.5 if rows.points.shape[1] < 50 else 0.3,
        "lambda_l2": 5.0,
        "max_bin": 127,
    }
    threads = max(usable_threads() // len(stops), 1) if many else 1
    boosting = Boosting(
        task.objective, mixer.encoding.categorical, task.settings.seed, threads, trees
    )
    fits = [partial(_boosted, boosting, np.flatnonzero(folds != folds[at[0]]), at) for at in stops]
    boosters = fit_all([(fit, rows) for fit in fits], usable_threads(), in_this_process=True)
    for booster, stop in zip(boosters, stops, strict=True):
        changes[stop] = booster.scores(rows.points[stop])
    judged = rows.taken(at := np.sort(np.concatenate(stops)))
    if not (share := task.accepted_share(judged, judged.base, judged.base + changes[at])):
        return mixer, 0 * changes
    if ordered:
        refit = partial(_boosted, boosting, np.arange(len(rows)), boosters[0].rounds)
        boosters = fit_all([(refit, rows)], 1, in_this_process=True)
    shortened = [replace(each, spread=share * each.spread) for each in boosters]
    return replace(mixer, boosters=shortened), share * changes


def _fitted_weights(
    task: CorrectionTask, rows: Records, scores: np.ndarray, steps: np.ndarray
) -> np.ndarray:
    """Zero where held-out rows refuse the steps. In time order the latest period decides."""

    def fitted(at: Any) -> np.ndarray:
        start = np.full(steps.shape[2], 0.5 / steps.shape[2])
        return fit_weights(task.objective, rows[at], scores[at], steps[at], start)[0]

    weights, latest = fitted(slice(None)), rows.fold == rows.fold.max()
    if not task.plan.ordered or latest.all():
        return weights * task.accepted_share(rows, scores, scores + steps @ weights)
    trial = scores[latest] + steps[latest] @ fitted(~latest)
    return weights * task.accepted_share(rows[latest], scores[latest], trial)


def _with_gains(
    neighborhoods: list[Neighborhood], mixer: Mixer, losses: list[float], outputs: int
) -> list[Neighborhood]:
    """``losses`` are held-out ones: at the start, after each step, and after the boosters.

    The boosters' gain is shared out by how often they split on each neighbourhood's features.
    """
    *gains, of_boosters = np.maximum(-np.diff(losses), 0.0) / (losses[0] or 1.0)
    first, splits = len(mixer.encoding.columns) + outputs, np.zeros(len(neighborhoods))
    for booster in mixer.boosters:
        features = booster.trees.features[booster.trees.features >= first]
        splits += np.bincount((features - first) % len(splits), minlength=len(splits))
    shared = np.array(gains) + of_boosters * splits / max(splits.sum(), 1)
    return [replace(n, gain=float(gain)) for n, gain in zip(neighborhoods, shared, strict=True)]


def _fit_mix(
    task: CorrectionTask,
    progress: Progress,
    found: list[Neighborhood],
    doubtful: list[Neighborhood],
) -> tuple[list[Correction], Progress]:
    """Learn to mix the held-out sums. The ``doubtful`` ones stay if the boosters gain much."""
    objective, rows, neighborhoods = task.objective, progress.rows, found + doubtful
    if not neighborhoods:
        return [], progress
    targets = objective.observed(rows.target)[:, -objective.outputs :]
    hessians = objective.derivatives(rows.target, rows.base)[1] * rows.weights[:, None]
    usual_target = np.average(targets, axis=0, weights=rows.weight)
    summing = NeighborhoodSums(objective, neighborhoods, usual_target, float(hessians.mean()))
    sums, tables = _held_out_sums(task, summing, rows)

    judged = progress.taken(at := np.flatnonzero(task.plan.is_held_out(rows)))
    features = summing.features(sums[:, at], np.zeros(objective.outputs))
    del sums
    weights = _fitted_weights(task, judged.rows, judged.scores, features[0])
    mixer = Mixer(weights, TreeEncoding.of(task.table, with_times=False), [], task.plan.ordered)
    scores = [judged.scores]
    for place, weight in enumerate(weights):
        scores.append(scores[-1] + weight * features[0][..., place])
    evidence = features[-1]
    inputs = replace(judged.rows, points=mixer.inputs(judged.rows.points, scores[-1], *features))
    del features
    mixer, changes = _fitted_boosters(task, mixer, replace(inputs, base=scores[-1]))
    scores.append(scores[-1] + changes)
    losses = [float(task.losses(judged.rows, each).sum()) for each in scores]
    if doubtful and losses[-1] > (1 - _LEAST_GAIN_OF_DOUBTFUL) * losses[-2]:
        return _fit_mix(task, progress, found, [])
    if not (weights.any() or mixer.boosters):
        return [], progress

    neighborhoods = _with_gains(neighborhoods, mixer, losses, objective.outputs)
    summing = replace(summing, neighborhoods=neighborhoods)
    tables.append(summing.table(from_memory(rows), task.settings.store))
    names = [feature.name for feature in task.table.features]
    lines = [each.described(names) for each in neighborhoods] + ["their mix"] * bool(mixer.boosters)
    stages = {f"+ {line}": after for line, after in zip(lines, scores[1:], strict=False)}
    return [KeyedCorrection(summing, mixer, tables, names)], judged.after(stages, evidence)


def fit_keyed(task: CorrectionTask, progress: Progress) -> tuple[list[Correction], Progress]:
    """Search for neighbourhoods, and mix them."""

    def searched() -> tuple[list[Neighborhood], list[Neighborhood]]:
        with one_blas_thread:
            effort = task.settings.effort
            search = NeighborhoodSearch(task.rows, task.table, task.plan, task.objective, effort)
            return (found := search.run()), search.of_identifiers(found)

    return _fit_mix(task, progress, *Stage.next("neighbourhoods").result(searched))
