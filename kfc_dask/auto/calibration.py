"""The calibration rows of an Auto model: each with its members' predictions and stack's scores."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from kfc_dask.arrays.blocks import Records
from kfc_dask.arrays.execute import Configured
from kfc_dask.arrays.inputs import from_memory
from kfc_dask.arrays.rows import Rows
from kfc_dask.arrays.sampling import Subset
from kfc_dask.auto.folds import MANY_ROWS, TrainingTable
from kfc_dask.auto.settings import Settings
from kfc_dask.auto.stack import Stack
from kfc_dask.components.objectives import Objective
from kfc_dask.fitting.calibrating import check_rows, kept_ids, kept_times, learned_imputer
from kfc_dask.fitting.data import Part
from kfc_dask.io.store.scratch import Scratch, kept_for_reading
from kfc_dask.model.imputers import Imputer
from kfc_dask.pool.bagging import out_of_fold_columns
from kfc_dask.pool.members import Pool
from kfc_dask.smoother.calibration import CalibrationSet, Segment
from kfc_dask.smoother.embedding import Embedding, Space

# The rows that the stack and the corrections are tuned on are held in this process.
_TUNING_ROWS, _TUNING_CELLS = 500_000, 14_000_000


@dataclass(frozen=True)
class ScoredTable:
    """A ``table`` whose rows have ``predictions`` and a ``base``, and its ``tuning`` rows."""

    table: TrainingTable
    stack: Stack
    tuning: Subset
    tuning_rows: Records
    imputer: Imputer | None = None


def tuning_subset(table: TrainingTable, outputs: int) -> Subset:
    # A dozen neighbourhoods each add a few columns for every output.
    return table.tuning_rows(min(_TUNING_ROWS, _TUNING_CELLS // (table.rows.width + 12 * outputs)))


def with_predictions(rows: Records, P: np.ndarray) -> Records:
    return replace(rows, predictions=P)


def with_scores(rows: Records, stack: Stack) -> Records:
    return replace(rows, base=stack.scores(rows.predictions))


def _as_points(rows: Records) -> Records:
    return Records(rows.predictions, rows.target, number=rows.number)


def scored_table(
    settings: Settings,
    pool: Pool,
    objective: Objective,
    table: TrainingTable,
    scratch: Scratch,
    *,
    was_trained_on: bool,
) -> ScoredTable:
    """Predict the table, out of fold if the pool ``was_trained_on`` it, and fit the stack."""
    X = pool.spread(table.column("points"))
    like = np.empty((0, len(pool.labels)))
    imputer = None
    if was_trained_on:
        P = X.map(Configured(out_of_fold_columns), table.column("fold"), pool.shared, like=like)
    else:
        P = pool.predict(X, numbers=table.column("number"))
    P = scratch.keep_like(P, table.rows, "predicting out of fold")
    if settings.smoother.imputes:
        imputer = learned_imputer(P, pool.labels, settings.smoother)
        P = P.map(imputer.__call__)
    rows = table.rows.converted(with_predictions, P)
    plain = Embedding(Space(pool.labels))
    regression = pool.classes is None
    check_rows(rows.converted(_as_points), plain, regression, stacked=False, rescaled=True)

    tuning = tuning_subset(table, objective.outputs)
    sample = tuning.of(rows).gather("sampling")
    held_out = sample[table.plan.is_held_out(sample)]
    stack = Stack.fitted(objective, held_out, held_out.predictions, ordered=settings.ordered)
    table = replace(table, rows=rows.converted(with_scores, stack))
    return ScoredTable(table, stack, tuning, with_scores(sample, stack), imputer)


def _for_keeping(rows: Records, groups: np.ndarray | None, precision: Any) -> Records:
    """Folds and ranks belong to one search, and a later one draws its own."""
    predictions = rows.predictions.astype(precision)
    # Copies, so that the model does not change with the user's arrays.
    points, target = np.array(rows.points), np.array(rows.target)
    return replace(
        rows,
        points=points,
        target=target,
        predictions=predictions,
        fold=None,
        key=None,
        group=groups,
    )


def segment_of(rows: Rows, part: Part, store: Any, precision: Any) -> Segment:
    """Scored rows, kept for good with the ids, times and groups of the part that they come from."""
    keep = partial(_for_keeping, precision=precision)
    no_groups = None if part.groups is None else part.groups.like
    rows = rows.map(keep, part.groups, like=keep(rows.like, no_groups))
    rows = (
        from_memory(rows.gather())
        if rows.eager and store is None
        else kept_for_reading(rows, store, "calibrating")
    )
    return Segment(rows, ids=kept_ids(part, store), times=kept_times(part, store))


def calibration_set_of(rows: Rows, part: Part, store: Any) -> CalibrationSet:
    # The members' predictions only place a row under a metric, and that needs few digits.
    precision = np.float32 if len(rows) > MANY_ROWS else np.float64
    return CalibrationSet((segment_of(rows, part, store, precision),))
