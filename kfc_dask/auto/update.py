"""New rows for an Auto model. They reach the level and every neighbourhood, and no member."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from kfc_dask.arrays.blocks import Records, concatenate
from kfc_dask.arrays.inputs import from_memory
from kfc_dask.arrays.labels import distinct_labels, encode, find_classes
from kfc_dask.arrays.numbers import finite_rows
from kfc_dask.arrays.rows import Rows
from kfc_dask.arrays.sampling import Subset, shuffled_ranks
from kfc_dask.auto.calibration import ScoredTable, segment_of, tuning_subset, with_scores
from kfc_dask.auto.correcting import HELD_OUT_ROWS, fit_corrections, held_out_rows, thinned
from kfc_dask.auto.corrections import RowChange
from kfc_dask.auto.folds import TrainingTable, column_of
from kfc_dask.auto.model import CORRECTED, AutoModel, CorrectedStack
from kfc_dask.auto.neighborhoods import mixed_bits
from kfc_dask.auto.new_classes import NewClasses
from kfc_dask.auto.settings import Settings
from kfc_dask.auto.summary import summary_of
from kfc_dask.auto.table import coded_table, per_exposure
from kfc_dask.components.objectives import LogLoss, Objective
from kfc_dask.fitting.data import Part
from kfc_dask.fitting.targets import weighted_like
from kfc_dask.io.store.scratch import Scratch, kept_for_reading
from kfc_dask.pool.booster import TreeEncoding
from kfc_dask.smoother.calibration import CalibrationSet
from kfc_dask.smoother.queries import Queries
from kfc_dask.smoother.smoother import Deferred

# An update adds at most this many held-out rows, and a few more of each rare class.
_NEW_HELD_OUT, _NEW_HELD_OUT_A_CLASS = HELD_OUT_ROWS // 4, 500
_FEWEST_TO_RETUNE = 20


def _class_codes_with(model: AutoModel, y: Rows) -> np.ndarray | None:
    """The model's classes in the order of their codes, and after them any new ones of ``y``."""
    if (known := model.class_codes) is None:
        return None
    labels = distinct_labels(y, "y")
    if (encode(labels, known) >= 0).all():
        return known
    classes = find_classes([from_memory(labels), from_memory(known)])
    old_places = encode(known, classes).astype(np.intp)
    return np.concatenate([classes[old_places], np.delete(classes, old_places)])


def _is_known(rows: Records, classes: int) -> np.ndarray:
    return rows.target < classes


def _known_to_the_members(rows: Rows | None, objective: Objective) -> Rows | None:
    """Without the rows of classes that came after the fit. None if no row is left."""
    if rows is not None and isinstance(objective, LogLoss):
        rows = Subset.where(rows.map(_is_known, objective.classes, like=np.empty(0, bool))).of(rows)
    return rows if rows else None


def _as_rows(
    X: np.ndarray, y: np.ndarray, numbers: np.ndarray, weights: Any, P: np.ndarray
) -> Records:
    return Records(X, y, number=numbers, weight=weights, predictions=P)


def _queries_of(model: AutoModel, rows: Rows) -> Queries:
    P = column_of(rows, "predictions").map(np.float64, like=model.space.like)
    return Queries(column_of(rows, "points"), P, None, model.chunks)


def _updated_steps(
    model: AutoModel, added: Rows, dropped: Rows | None, calibration: CalibrationSet, store: Any
) -> CorrectedStack:
    steps = model.combiner
    known = _known_to_the_members(added, steps.objective)
    remain = calibration.rows
    if dropped is not None:
        remain = _known_to_the_members(remain, steps.objective) or remain.with_sizes([])
    estimates, corrections = steps.stacked(_queries_of(model, known)) if known else None, []
    for correction in steps.corrections:
        if updated := correction.updated(RowChange(known, estimates, dropped, remain, store)):
            corrections.append(updated)
            if estimates and correction is not steps.corrections[-1]:
                estimates = updated.corrected(estimates)
    is_negative = min(column_of(added, "target").per_block(np.min, stage="checking y")) < 0
    return replace(
        steps, corrections=corrections, non_negative=steps.non_negative and not is_negative
    )


def _class_counts(rows: Records, classes: int, weighted: bool) -> np.ndarray:
    return np.bincount(rows.target.astype(np.intp), rows.weights if weighted else None, classes)


def _is_drawn(rows: Records, ranks: np.ndarray, limits: np.ndarray) -> np.ndarray:
    return ranks < (limits if limits.ndim == 0 else limits[rows.target.astype(np.intp)])


def _newly_held_out(model: AutoModel, steps: CorrectedStack, added: Rows, classes: int) -> Records:
    """Some new rows with the answers that they got before the update, at the level after it."""
    limits = np.array(float(_NEW_HELD_OUT))
    if classes:
        counts = sum(added.per_block(_class_counts, classes, False, stage="sampling"))
        limits = np.maximum(limits, len(added) * _NEW_HELD_OUT_A_CLASS / np.maximum(counts, 1))
    ranks = shuffled_ranks(added, len(model.calibration), "held-out")
    rows = Subset.where(added.map(_is_drawn, ranks, limits, like=np.empty(0, bool))).of(added)
    rows = from_memory(sample := rows.gather("sampling"))
    estimates = model.combiner.estimates(queries := _queries_of(model, rows))
    scores = estimates.scores.map(np.add, steps.level.shift - model.combiner.level.shift)
    described = model.described(queries, replace(estimates, scores=scores)).gather("predicting")
    # A rare class's rows were drawn more often, and so each stands for fewer.
    drawn = np.minimum(limits[sample.target.astype(np.intp)] if classes else limits, len(added))
    weights = sample.weights * min(_NEW_HELD_OUT, len(added)) / drawn
    fold = np.full(len(sample), model.held_out.gather().fold.max(initial=0) + 1, np.int32)
    return replace(described, target=sample.target, number=sample.number, weight=weights, fold=fold)


def _among(dropped: Records, numbers: np.ndarray) -> np.ndarray:
    return np.isin(numbers, dropped.number)


def _updated_held_out(model: AutoModel, new: Records, dropped: Rows | None) -> Records:
    """In time order the oldest make room, and otherwise rows at random."""
    rows = concatenate(model.held_out.gather("reading the model"), new)
    if dropped is not None:
        rows = rows[~np.any(dropped.per_block(_among, rows.number, stage="dropping rows"), axis=0)]
    age = -rows.number if model.ordered else mixed_bits(rows.number.astype(np.uint64))
    return thinned(rows, np.argsort(age), by_class=model.classes is not None)


def _new_classes(
    model: AutoModel, held_out: Records, calibration: CalibrationSet, codes: np.ndarray, seed: int
) -> NewClasses:
    """Fitted on the held-out rows, weighted so that each class counts as among all rows."""
    assert model.pool is not None and model.pool.classes is not None
    by_block = calibration.rows.per_block(_class_counts, len(codes), True, stage="summarising")
    totals = np.sum(by_block, axis=0)
    own = _class_counts(held_out, len(codes), True)
    targets = held_out.target.astype(np.intp)
    rows = replace(held_out, weight=held_out.weights * totals[targets] / own[targets])
    counts = np.array([feature.categories for feature in model.features])
    encoding = TreeEncoding.of_columns(list(range(len(counts))), counts, len(calibration))
    places = np.argsort(np.argsort(codes))
    return NewClasses.fitted(rows, len(model.pool.classes), places, encoding, seed)


def _latest_time(rows: Records, feature: int) -> float:
    return float(np.fmax.reduce(rows.points[:, feature]))


def update_auto(
    model: AutoModel, part: Part, keep_last: int | None, store: Any, seed: int
) -> AutoModel:
    """The model with the rows of a checked part whose X is coded."""
    steps, bookkeeping = model.combiner, model.bookkeeping
    assert bookkeeping is not None
    if bookkeeping.grouped and part.groups is None and not model.ordered:
        raise ValueError("This model was fitted with groups: pass the new rows' groups too.")
    part, like = weighted_like(part, bookkeeping), model.calibration.segments[0].rows.like
    codes = _class_codes_with(model, part.y)
    y = finite_rows(part.y, "y") if codes is None else part.y.map(encode, codes, like=np.empty(0))
    part = per_exposure(replace(part, y=y), steps.objective, steps.exposure)
    numbers = part.numbers.map(np.add, bookkeeping.rows)
    groups = None if like.group is None else part.groups or numbers.map(np.uint64, like=like.group)
    part = replace(part, numbers=numbers, groups=groups)

    P = replace(model, log_offset=None).presented(model.queries(part.X))
    columns = part.y, numbers, part.weights, P
    likes: list[Any] = [rows and rows.like for rows in columns]
    empty = _as_rows(part.X.like, *likes)
    rows = part.X.with_sizes(P.sizes).map(_as_rows, *columns, like=empty)
    segment = segment_of(
        rows.converted(with_scores, steps.stack), part, store, like.predictions.dtype
    )
    calibration, dropped = model.calibration.appended(segment).latest(keep_last, store)
    steps = _updated_steps(model, segment.rows, dropped, calibration, store)

    new = _newly_held_out(model, steps, segment.rows, 0 if codes is None else len(codes))
    held_out, horizon = _updated_held_out(model, new, dropped), model.horizon
    fitted_classes = steps.objective.classes if isinstance(steps.objective, LogLoss) else 0
    if codes is not None and len(codes) > fitted_classes and len(held_out):
        steps = replace(steps, new_classes=_new_classes(model, held_out, calibration, codes, seed))
    if horizon:
        times = segment.rows.per_block(_latest_time, horizon.feature, stage="checking X")
        horizon = replace(horizon, latest=float(np.fmax.reduce([horizon.latest, *times])))
    return replace(
        model,
        combiner=steps,
        classes=None if codes is None else np.sort(codes),
        calibration_set=calibration,
        held_out=from_memory(held_out, "held-out"),
        horizon=horizon,
        uncertainty=Deferred(),
    )


def _shifted(rows: Records, level: np.ndarray) -> Records:
    return replace(rows, base=rows.base + level)


def _with_scores_of(rows: Records, scored: Records) -> Records:
    return replace(rows, base=scored.base, predictions=scored.predictions.astype(np.float64))


def retuned(model: AutoModel, settings: Settings) -> tuple[AutoModel, pd.DataFrame]:
    """Search for corrections again on all rows that count. Gives the new summary too."""
    steps, level = model.combiner, model.combiner.level.shift
    assert model.pool is not None
    # The level joins the stack, so that the search sees what is left beyond it.
    stack = replace(steps.stack, intercept=steps.stack.intercept + level)
    segments = (
        replace(
            s, rows=kept_for_reading(s.rows.map(_shifted, level), settings.store, "calibrating")
        )
        for s in model.calibration.segments
    )
    calibration = CalibrationSet(tuple(segments))
    rows = _known_to_the_members(calibration.rows, steps.objective)
    if rows is None or len(rows) < _FEWEST_TO_RETUNE:
        raise ValueError(f"Too few rows to tune on: {len(rows or ())} are left.")
    fields = {"X": "points", "y": "target", "numbers": "number", "weights": "weight"}
    fields |= {"groups": "group"}
    part = Part(**{name: column_of(rows, f) for name, f in fields.items() if f in rows.like.arrays})
    with Scratch(settings.store) as scratch:
        table = TrainingTable.of(part, settings, scratch)
        table = replace(table, rows=table.rows.converted(_with_scores_of, rows))
        tuning = tuning_subset(table, stack.objective.outputs)
        scored = ScoredTable(table, stack, tuning, tuning.of(table.rows).gather("sampling"))
        coded = coded_table(
            table.rows, model.features, steps.exposure, stack.objective.outputs, model.ordered
        )
        corrections, progress = fit_corrections(settings, model.pool, scored, coded)
        steps = replace(steps, stack=stack, corrections=corrections)
        held_out, horizon = held_out_rows(steps, scored, coded, progress)
    if steps.new_classes:  # their rows are still needed, with nothing known of their neighbours
        assert model.pool.classes is not None
        old = (old := model.held_out.gather())[~_is_known(old, len(model.pool.classes))]
        old = replace(old, evidence=np.zeros((len(old), held_out.like.evidence.shape[1])))
        held_out = from_memory(concatenate(held_out.gather(), old), "held-out")
    model = replace(
        model, combiner=steps, calibration_set=calibration, held_out=held_out, horizon=horizon
    )
    # What bagging gained was measured under the former corrections.
    ratios = model.bagging_ratios.drop(columns=CORRECTED, errors="ignore")
    model = replace(model, bagging_ratios=ratios)
    assert model.pool is not None
    return model, summary_of(steps, model.pool, progress, model.bagging_ratios, settings.name)
