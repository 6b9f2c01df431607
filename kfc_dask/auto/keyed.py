"""The correction by keyed neighbourhoods: a Newton step in each, and their mix."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kfc_dask.arrays.blocks import Records
from kfc_dask.arrays.execute import one_blas_thread
from kfc_dask.arrays.inputs import from_memory
from kfc_dask.arrays.layers import Shared
from kfc_dask.arrays.rows import Rows
from kfc_dask.arrays.sampling import Subset
from kfc_dask.auto.corrections import Correction, CorrectionTask, Estimates, Progress, RowChange
from kfc_dask.auto.mixer import Findings, Mixer, fit_boosters
from kfc_dask.auto.neighborhoods import HeldOutRows, Neighborhood, addresses
from kfc_dask.auto.search import NeighborhoodSearch
from kfc_dask.components.objectives import Objective
from kfc_dask.engines.keyed.table import KeyedTable
from kfc_dask.io.store.checkpoints import Stage
from kfc_dask.state import stored

# The mean of a neighbourhood's targets counts this much of a usual row beside them.
_MEAN_PRIOR = 0.1
# A block of rows is cut so that its entries, one for each neighbourhood, have this many values.
_VALUES_A_BLOCK = 4_000_000
_LEAST_GAIN_OF_DOUBTFUL = 0.015
# What the summary calls the boosters of the mix.
MIX = "their mix"
_STAGE = "summing the neighbourhoods"
_NO_QUERIES = Records(np.empty((0, 1)), key=np.empty(0, np.uint64))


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

    def _for_each_neighborhood(self, rows: Rows, function: Any, like: Records) -> Rows:
        sizes = [size * len(self.neighborhoods) for size in rows.sizes]
        return rows.map(function, like=like, sizes=sizes)

    def table(self, rows: Rows, store: Any) -> KeyedTable:
        like = self.entries(rows.like)
        entries = self._for_each_neighborhood(self.in_blocks(rows), self.entries, like)
        return KeyedTable.of(entries, store)

    def _by_neighborhood(self, *sums: np.ndarray) -> np.ndarray:
        return sum(sums[1:], sums[0]).reshape(len(self.neighborhoods), -1, sums[0].shape[1])

    def looked_up(self, X: Rows, tables: list[KeyedTable]) -> Rows:
        """Blocks of shape (neighbourhoods, queries, values)."""
        queries = self._for_each_neighborhood(X, self.queries, _NO_QUERIES)
        first, *others = (table.sums(queries) for table in tables)
        return first.map(self._by_neighborhood, *others, like=np.empty(0, object), sizes=X.sizes)

    def features(self, sums: np.ndarray, level: np.ndarray) -> Findings:
        """Steps start from the ``level``, which the rows' residuals do not know of."""
        outputs, sums = self.objective.outputs, sums.transpose(1, 2, 0).astype(np.float64)
        gradients, hessians, targets = (sums[:, i * outputs :][:, :outputs] for i in range(3))
        divisors = hessians + self.usual_hessian * np.array([n.prior for n in self.neighborhoods])
        steps = self.objective.step(gradients, divisors) - level[:, None] * hessians / divisors
        mean_targets = self.usual_target[:, None] + targets / (sums[:, -1:] + _MEAN_PRIOR)
        return Findings(steps, mean_targets, np.log1p(sums[:, -1]))


def _corrected(
    X: np.ndarray,
    scores: np.ndarray,
    sums: np.ndarray,
    level: np.ndarray,
    summing: NeighborhoodSums,
    mixer: Mixer,
) -> np.ndarray:
    found = summing.features(sums, level)
    return np.hstack([scores + mixer.change(X, scores - level, found), found.evidence])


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
    held = HeldOutRows(rows, task.plan)
    values = summing.values(rows).astype(float)
    tables = []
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


def _fit_mix(
    task: CorrectionTask,
    progress: Progress,
    found: list[Neighborhood],
    doubtful: list[Neighborhood],
) -> tuple[list[Correction], Progress]:
    """Learn to mix the held-out sums. The ``doubtful`` ones stay if the mix gains much."""
    objective, rows, neighborhoods = task.objective, progress.rows, found + doubtful
    if not neighborhoods:
        return [], progress
    targets = objective.observed(rows.target)[:, -objective.outputs :]
    hessians = objective.derivatives(rows.target, rows.base)[1] * rows.weights[:, None]
    usual_target = np.average(targets, axis=0, weights=rows.weight)
    summing = NeighborhoodSums(objective, neighborhoods, usual_target, float(hessians.mean()))
    sums, tables = _held_out_sums(task, summing, rows)

    judged = progress.taken(at := np.flatnonzero(task.plan.is_held_out(rows)))
    findings = summing.features(sums[:, at], np.zeros(objective.outputs))
    del sums
    mixer = Mixer.of_steps(task, judged.rows, judged.scores, findings)
    counts = range(len(neighborhoods) + 1)
    scores = [judged.scores + mixer.summed(judged.scores, findings, count) for count in counts]
    inputs, evidence = mixer.inputs(judged.rows.points, judged.scores, findings), findings.evidence
    del findings
    mixer, mixed = fit_boosters(task, mixer, replace(judged.rows, points=inputs, base=scores[-1]))
    scores.append(mixed)
    losses = [float(task.losses(judged.rows, each).sum()) for each in scores]
    if doubtful and losses[-1] > (1 - _LEAST_GAIN_OF_DOUBTFUL) * losses[len(found)]:
        return _fit_mix(task, progress, found, [])
    if not (mixer.weights.any() or mixer.boosters):
        return [], progress

    gains = np.maximum(-np.diff(losses), 0.0) / (losses[0] or 1.0)
    gains = (gains[:-1] + gains[-1] * mixer.shares_of_splits()).tolist()
    neighborhoods = [replace(n, gain=gain) for n, gain in zip(neighborhoods, gains, strict=True)]
    summing = replace(summing, neighborhoods=neighborhoods)
    tables.append(summing.table(from_memory(rows), task.settings.store))
    names = [feature.name for feature in task.table.features]
    lines = [each.described(names) for each in neighborhoods] + [MIX] * bool(mixer.boosters)
    stages = {f"+ {line}": after for line, after in zip(lines, scores[1:], strict=False)}
    return [KeyedCorrection(summing, mixer, tables, names)], judged.after(stages, evidence)


def fit_keyed(task: CorrectionTask, progress: Progress) -> tuple[list[Correction], Progress]:
    """Search for neighbourhoods, and mix them."""

    def searched() -> tuple[list[Neighborhood], list[Neighborhood]]:
        with one_blas_thread:
            effort = task.settings.effort
            search = NeighborhoodSearch(task.rows, task.table, task.plan, task.objective, effort)
            return (found := search.run()), search.doubtful(found)

    return _fit_mix(task, progress, *Stage.next("neighbourhoods").result(searched))
