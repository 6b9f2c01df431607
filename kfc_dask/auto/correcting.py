"""Adding corrections to a stack while held-out rows gain, and keeping those rows' answers."""

from dataclasses import replace

import numpy as np

from kfc_dask.arrays.blocks import Records
from kfc_dask.arrays.inputs import from_memory
from kfc_dask.arrays.rows import Rows
from kfc_dask.auto.calibration import ScoredTable
from kfc_dask.auto.corrections import Correction, CorrectionFit, CorrectionTask, Level, Progress
from kfc_dask.auto.keyed import fit_keyed
from kfc_dask.auto.metric import fit_metric
from kfc_dask.auto.model import CorrectedStack, Horizon
from kfc_dask.auto.neighborhoods import HeldOutRows
from kfc_dask.auto.settings import Settings
from kfc_dask.components.objectives import LogLoss
from kfc_dask.pool.bagging import CodedTable
from kfc_dask.pool.booster import Booster
from kfc_dask.pool.members import Pool

# In the order in which they are tried. Each gives the corrections of its kind that gain.
CORRECTIONS: list[CorrectionFit] = [
    fit_keyed,
    fit_metric,
]
HELD_OUT_ROWS, _HELD_OUT_CELLS, _HELD_OUT_A_CLASS = 40_000, 2_000_000, 500


def _trees_a_booster(pool: Pool) -> float:
    models = [model for member in pool.members.values() for model in member.models]
    return float(np.mean([len(m.arrays[0]) for m in models if isinstance(m, Booster)] or 1000))


def fit_corrections(
    settings: Settings, pool: Pool, scored: ScoredTable, coded: CodedTable
) -> tuple[list[Correction], Progress]:
    """The corrections, and the held-out rows with their scores after all of them."""
    table, rows, objective = scored.table, scored.tuning_rows, scored.stack.objective
    task = CorrectionTask(
        settings,
        objective,
        coded,
        table.plan,
        table.rows,
        scored.tuning,
        member_columns=pool.column_names,
        difficulty=_trees_a_booster(pool),
    )
    corrections: list[Correction] = [Level.of(objective, table.rows)]
    progress = Progress(rows, rows.base, np.empty((len(rows), 0)))
    for fit in CORRECTIONS:
        found, progress = fit(task, progress)
        corrections += found
    return corrections, progress.taken(np.flatnonzero(table.plan.is_held_out(progress.rows)))


def thinned(rows: Records, order: np.ndarray, *, by_class: bool) -> Records:
    """The first rows of this order, and more of a rare class. Each class keeps its total weight."""
    count = max(min(HELD_OUT_ROWS, _HELD_OUT_CELLS // rows.points.shape[1]), HELD_OUT_ROWS // 8)
    wanted = np.zeros(len(rows), bool)
    rows = replace(rows, weight=rows.weights)
    wanted[order[:count]] = True
    if not by_class:
        return rows[wanted]
    codes = rows.target.astype(np.intp)
    for code in np.unique(codes):
        wanted[order[codes[order] == code][:_HELD_OUT_A_CLASS]] = True
    totals, left = (np.bincount(codes, rows.weight * each) for each in (1.0, wanted))
    return replace(rows, weight=rows.weight * totals[codes] / left[codes])[wanted]


def held_out_rows(
    steps: CorrectedStack, scored: ScoredTable, coded: CodedTable, progress: Progress
) -> tuple[Rows, Horizon | None]:
    """``AutoModel.held_out``, and in time order how to tell a query's horizon."""
    rows, horizon, ahead = progress.rows, None, np.zeros(len(progress.rows))
    if coded.times:
        every, feature = scored.tuning_rows, coded.times[0]
        times = np.fmax.accumulate(every.points[:, feature])
        last_seen = np.maximum(HeldOutRows(every, scored.table.plan).first_hidden - 1, 0)
        at = np.searchsorted(np.sort(every.key), rows.key)
        ahead = np.nan_to_num(times - times[last_seen])[np.argsort(every.key)[at]]
        horizon = Horizon(feature, scored.table.greatest(feature))
    described = replace(
        rows, base=steps.means(progress.scores), evidence=progress.evidence, place=ahead
    )
    by_class = isinstance(steps.objective, LogLoss)
    described = thinned(described, np.argsort(rows.key), by_class=by_class)
    return from_memory(replace(described, key=None, group=None), "held-out"), horizon
