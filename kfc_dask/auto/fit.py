"""The fit of the Auto estimators: schema, pool, stack, corrections."""

from dataclasses import replace
from typing import Any

import pandas as pd

from kfc_dask.auto.calibration import calibration_set_of, scored_table
from kfc_dask.auto.correcting import fit_corrections, held_out_rows
from kfc_dask.auto.folds import TrainingTable
from kfc_dask.auto.model import AutoModel, CorrectedStack
from kfc_dask.auto.pool import fit_auto_pool
from kfc_dask.auto.settings import Settings
from kfc_dask.auto.summary import bagging_ratios, summary_of
from kfc_dask.auto.table import (
    coded_table,
    fitted_schema,
    per_exposure,
    warn_if_sorted_by_date,
    with_mean_of,
)
from kfc_dask.components.objectives import LogLoss, SquaredError
from kfc_dask.fitting.data import Tables
from kfc_dask.fitting.diagnosis import warn_of_duplicates
from kfc_dask.fitting.pools import computed_once
from kfc_dask.fitting.targets import Targets
from kfc_dask.io.store.scratch import Scratch
from kfc_dask.smoother.embedding import Space

# A block of rows later holds this many scores of each member.
_SCORES_A_BLOCK = 500_000


def fit_auto(settings: Settings, tables: Tables) -> dict[str, Any]:
    """The fitted attributes that are stored."""
    with Scratch(settings.store) as scratch:
        # The schema, and the table in its codes.
        used = computed_once(tables, scratch)
        targets = Targets.of(used, settings.smoother.classifier)
        classes = targets.classes
        objective = (
            settings.objective or SquaredError() if classes is None else LogLoss(len(classes))
        )
        schema, exposure = fitted_schema(settings, used)
        warn_if_sorted_by_date(schema.features, settings.split)
        block = max(_SCORES_A_BLOCK // objective.outputs, 1)
        parts = [
            replace(
                part, X=schema.apply(part.X, part.numbers).limit(block), y=targets.coded(part.y)
            )
            for part in used.parts.values()
        ]
        exposure = exposure and with_mean_of(exposure, parts[0])
        parts = [per_exposure(part, objective, exposure) for part in parts]
        training, *given = (TrainingTable.of(part, settings, scratch) for part in parts)
        coded = coded_table(
            training.rows, schema.features, exposure, objective.outputs, settings.ordered
        )
        non_negative = classes is None and all(
            table.least_target >= 0 for table in (training, *given)
        )

        # The pool, and the stack on its held-out predictions.
        pool, objective = fit_auto_pool(
            settings,
            training,
            coded,
            objective,
            classes,
            scratch,
            may_use_log_link=settings.objective is None
            and non_negative
            and training.mean_target > 0,
        )
        table = given[0] if given else training
        scored = scored_table(settings, pool, objective, table, scratch, was_trained_on=not given)
        steps = CorrectedStack(scored.stack, [], non_negative, exposure)

        # The corrections, for as long as held-out rows gain.
        corrections, progress = fit_corrections(settings, pool, scored, coded)
        steps = replace(steps, corrections=corrections)
        ratios = (
            pd.DataFrame() if given else bagging_ratios(steps, pool, scored.tuning_rows, progress)
        )
        held_out, horizon = held_out_rows(steps, scored, coded, progress)
        calibration = calibration_set_of(scored.table.rows, parts[-1], settings.store)
        scratch.last_as_long_as(calibration.segments[0].rows)
        if parts[-1].groups is None and not settings.ordered:
            warn_of_duplicates(scored.table.column("points"), scored.table.column("target"))

    model = AutoModel(
        pool=pool,
        space=Space(pool.labels),
        combiner=steps,
        classes=classes,
        imputer=scored.imputer,
        bookkeeping=replace(
            tables.bookkeeping, classes=classes, group_ranks=scored.table.group_ranks
        ),
        lazy_views=tables.is_lazy,
        features=schema.features,
        calibration_set=calibration,
        held_out=held_out,
        horizon=horizon,
        ordered=settings.ordered,
        bagging_ratios=ratios,
    )
    summary = summary_of(steps, pool, progress, ratios, settings.name)
    return {"input_schema_": schema, "model_": model, "summary_": summary}
