"""Reasons by row for an Auto model: its members, and then the rows of each neighbourhood in turn.

Each step's parts add up to what that step changes in the answer, in the answer's own units.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from kfc_dask.arrays.blocks import Records
from kfc_dask.arrays.labels import decode
from kfc_dask.arrays.layers import OPAQUE
from kfc_dask.arrays.rows import Rows
from kfc_dask.auto.corrections import Estimates, Level
from kfc_dask.auto.keyed import KeyedCorrection, NeighborhoodSums
from kfc_dask.auto.metric import MetricCorrection, Residuals
from kfc_dask.auto.model import AutoModel, CorrectedStack
from kfc_dask.auto.neighborhoods import Neighborhood
from kfc_dask.auto.neighbors import NO_ROW, KeyedNearest, KeyedNeighbors
from kfc_dask.explain.rows import (
    CONTRIBUTIONS,
    NUMBER,
    SHARE,
    as_columns,
    by_turns,
    column_types,
    explained_columns,
    ids_of,
    in_own_units,
    looked_up,
    nearest_of,
)
from kfc_dask.model.model import unlogged

_NO_CORRECTION = "No single row moves it: no local correction gained on held-out rows."
_LEVEL = "Updates have moved the level of all answers."
_MIX = "What the neighbourhoods say together, beyond the sum of their own steps."


@dataclass(frozen=True)
class _Explained:
    """A block of queries, and for each the column of the answers that is explained."""

    X: np.ndarray
    positions: np.ndarray
    columns: np.ndarray
    steps: CorrectedStack

    def answers(self, scores: np.ndarray) -> np.ndarray:
        answers = self.steps.answers(self.steps.means(scores), self.X, self.positions)
        return as_columns(answers)[np.arange(len(scores)), self.columns]


@dataclass(frozen=True)
class _Section:
    """Consecutive parts of each query. ``values`` has their numbers, shares and contributions.

    The last part has the ``note``, unless rows of the neighbourhood reached the query.
    """

    values: Rows
    parts: list[str]
    names: list[str]
    neighborhood: str = ""
    note: str = ""

    @classmethod
    def of_rows(cls, values: Rows, neighborhood: str, note: str) -> "_Section":
        k = values.width // 3 - 1
        return cls(values, [*["neighbor"] * k, "others"], [*[""] * k, "others"], neighborhood, note)


def _without_rows(contributions: np.ndarray) -> np.ndarray:
    return np.hstack([*np.full((2, *contributions.shape), np.nan), contributions])


def _member_parts(queries: _Explained, P: np.ndarray, usual: np.ndarray) -> np.ndarray:
    stack = queries.steps.stack
    parts = by_turns(lambda P: queries.answers(stack.scores(P)), P, usual, len(stack.weights))
    return _without_rows(parts[..., 0])


def _change(queries: _Explained, before: np.ndarray, after: np.ndarray) -> np.ndarray:
    return _without_rows((queries.answers(after) - queries.answers(before))[:, None])


def _apportioned(
    answer: Callable[[np.ndarray], np.ndarray], total: np.ndarray, terms: np.ndarray
) -> np.ndarray:
    """What each of some ``terms`` of a sum adds to ``answer(total) - answer(0)``.

    ``terms`` has the shape (query, term, output). They are multiplied by the gradient at half the
    total, which is adjusted along the total so that all terms together would give the whole change.
    """
    size = np.abs(terms).max(axis=(1, 2)) + np.abs(total).max(axis=1)
    step = np.where(size > 0, 1e-3 * size, 1.0)
    moves = (step[:, None] * unit for unit in np.eye(total.shape[1]))
    slopes = np.transpose([answer(total / 2 + move) - answer(total / 2 - move) for move in moves])
    slopes = slopes / (2 * step[:, None])
    left = answer(total) - answer(0 * total) - (slopes * total).sum(axis=1)
    length = (total**2).sum(axis=1)
    slopes += (left / np.where(length > (1e-9 * size) ** 2, length, np.inf))[:, None] * total
    return np.einsum("qto,qo->qt", terms, slopes)


def _with_the_others(
    numbers: np.ndarray, shares: np.ndarray, contributions: np.ndarray, change: np.ndarray
) -> np.ndarray:
    other_share = np.maximum(shares.any(axis=1) - shares.sum(axis=1), 0.0)
    other_rows = np.full(len(numbers), np.nan), other_share, change - contributions.sum(axis=1)
    columns = zip((numbers, shares, contributions), other_rows, strict=True)
    return np.hstack([np.column_stack(each) for each in columns])


def _flat(nearest: KeyedNearest, outputs: int) -> np.ndarray:
    gradients = nearest.values[..., :outputs].reshape(len(nearest.rows), -1)
    return np.hstack([nearest.numbers_and_shares(), gradients])


def _sums_of(sums: np.ndarray, place: int) -> np.ndarray:
    return sums[place].astype(np.float64)


@dataclass(frozen=True)
class _KeyedStep:
    """The change of scores by the one neighbourhood of ``summing``."""

    summing: NeighborhoodSums
    weight: float
    level: np.ndarray

    def after(self, scores: np.ndarray, sums: np.ndarray) -> np.ndarray:
        return scores + self.weight * self.summing.features(sums[None], self.level)[0][..., 0]

    def parts(
        self, queries: _Explained, scores: np.ndarray, sums: np.ndarray, nearest: np.ndarray
    ) -> np.ndarray:
        outputs = len(self.level)
        k = nearest.shape[1] // (2 + outputs)
        numbers, shares, gradients = np.hsplit(nearest, [k, 2 * k])

        def answer(gradient: np.ndarray) -> np.ndarray:
            return queries.answers(self.after(scores, np.hstack([gradient, sums[:, outputs:]])))

        total = sums[:, :outputs]
        moved = _apportioned(answer, total, gradients.reshape(len(sums), k, outputs))
        return _with_the_others(numbers, shares, moved, answer(total) - queries.answers(scores))


def _why_empty(neighborhood: Neighborhood, names: list[str]) -> str:
    key = " and ".join(names[at] for at in neighborhood.key)
    if neighborhood.axis is None:
        return f"No row has this {key}."
    return f"No row{f' with this {key}' * bool(key)} is near in {names[neighborhood.axis]}."


def _keyed_sections(
    explained: Rows,
    correction: KeyedCorrection,
    before: Estimates,
    after: Estimates,
    rows: Rows,
    k: int,
) -> list[_Section]:
    summing, X, scores = correction.summing, before.queries.inputs, before.scores
    all_sums = summing.looked_up(summing.in_blocks(X), correction.tables)
    outputs = len(before.level)
    classes = getattr(summing.objective, "classes", 0)
    sections, names = [], correction.feature_names
    for place, neighborhood in enumerate(summing.neighborhoods):
        alone = replace(summing, neighborhoods=[neighborhood])
        step = _KeyedStep(alone, correction.mixer.weights[place], before.level)
        sums = all_sums.map(_sums_of, place, like=np.empty((0, correction.tables[0].entries.width)))
        nearest = KeyedNeighbors(neighborhood, rows, classes).nearest(X, k, alone.values)
        nearest = nearest.map(_flat, outputs, like=np.empty((0, k * (2 + outputs))))
        values = explained.map(step.parts, scores, sums, nearest, like=np.empty((0, 3 * k + 3)))
        why_empty = _why_empty(neighborhood, names)
        sections.append(_Section.of_rows(values, neighborhood.described(names), why_empty))
        scores = scores.map(step.after, sums)
    if correction.mixer.boosters or correction.mixer.headroom:
        values = explained.map(_change, scores, after.scores, like=np.empty((0, 3)))
        sections.append(_Section.of_rows(values, "their mix", _MIX))
    return sections


def _metric_parts(
    queries: _Explained,
    before: np.ndarray,
    after: np.ndarray,
    nearest: np.ndarray,
    local: np.ndarray,
    residuals: Residuals,
    level: np.ndarray,
) -> np.ndarray:
    """``local`` has the smoother's answers, and then two columns that no row's residual moves."""
    nearest = nearest.reshape(len(local), -1, CONTRIBUTIONS + local.shape[1] - 2)
    base = residuals.objective.means(before - level) if residuals.classes else 0.0

    def answer(moved: np.ndarray) -> np.ndarray:
        scores = residuals.corrected(before, np.hstack([base + moved, local[:, -2:]]), level)
        return queries.answers(scores[:, :-1])

    moved = _apportioned(answer, local[:, :-2] - base, nearest[..., CONTRIBUTIONS:])
    numbers = np.where(nearest[..., SHARE] > 0, nearest[..., NUMBER], NO_ROW)
    change = queries.answers(after) - queries.answers(before)
    return _with_the_others(numbers, nearest[..., SHARE], moved, change)


def _metric_section(
    explained: Rows,
    correction: MetricCorrection,
    before: Estimates,
    after: Estimates,
    name: str,
    k: int,
) -> _Section:
    k = min(k, len(correction.smoother.calibration))
    local = correction.local_answers(before)
    nearest = nearest_of(correction.smoother, correction.queries(before), k)
    nearest = nearest.map(as_columns, like=np.empty((0, k * (CONTRIBUTIONS + local.width - 2))))
    parts = partial(_metric_parts, residuals=correction.residuals, level=before.level)
    like = np.empty((0, 3 * k + 3))
    values = explained.map(parts, before.scores, after.scores, nearest, local, like=like)
    return _Section.of_rows(values, name, "No row is near under the learned metric.")


def _joined(*sections: np.ndarray) -> np.ndarray:
    """Shape (query, part, 3)."""
    return np.hstack([each.reshape(len(each), 3, -1).transpose(0, 2, 1) for each in sections])


def _targets(rows: Records) -> Records:
    return Records(rows.number[:, None], label=rows.target)


def _table(
    queries: _Explained,
    parts: np.ndarray,
    targets: np.ndarray,
    ids: np.ndarray | None,
    layout: pd.DataFrame,
    classes: np.ndarray | None,
    class_codes: np.ndarray | None,
    log_offset: float | None,
) -> pd.DataFrame:
    numbers, shares, contributions = parts.transpose(2, 0, 1)
    is_row = numbers >= 0
    names = np.tile(layout["name"].to_numpy(object), (len(parts), 1))
    names[is_row] = numbers[is_row].astype(np.int64) if ids is None else ids[is_row]
    targets = np.where(is_row, targets, np.nan).astype(float)
    if log_offset is not None:
        contributions = in_own_units(contributions, log_offset)
        targets = unlogged(targets, log_offset)
    if class_codes is not None:
        codes, targets = targets, targets.astype(object)
        targets[is_row] = decode(codes[is_row], class_codes)
    # A neighbourhood that reached the query has a share for its nearest row.
    is_reached = shares[:, layout["first"].to_numpy()] > 0
    query, slot = np.nonzero(numbers != NO_ROW)
    columns = {
        "query": queries.positions[query],
        "part": layout["part"].to_numpy()[slot],
        "name": names[query, slot],
        "contribution": contributions[query, slot],
        "share": shares[query, slot],
        "target": targets[query, slot],
        "neighborhood": layout["neighborhood"].to_numpy()[slot],
        "note": np.where(is_reached[query, slot], "", layout["note"].to_numpy()[slot]),
        "label": None if classes is None else classes[queries.columns[query]],
    }
    index = queries.positions[query] * len(layout) + slot
    types = neighborhood_column_types(classes)
    return pd.DataFrame({name: pd.Series(columns[name], index, types[name]) for name in types})


def neighborhood_column_types(classes: np.ndarray | None) -> dict[str, Any]:
    return column_types(classes) | {"neighborhood": "str", "note": "str"}


def _layout(sections: list[_Section]) -> pd.DataFrame:
    """What a part has in every query. ``first`` is the place of its section's first part."""
    rows: list[tuple[Any, ...]] = []
    for each in sections:
        notes = [*[""] * (len(each.parts) - 1), each.note]
        first = len(rows)
        rows += [
            (part, name, each.neighborhood, note, first)
            for part, name, note in zip(each.parts, each.names, notes, strict=True)
        ]
    return pd.DataFrame(rows, columns=["part", "name", "neighborhood", "note", "first"])


def _explained(
    X: np.ndarray, positions: np.ndarray, answers: np.ndarray, steps: CorrectedStack, column: Any
) -> _Explained:
    return _Explained(X, positions, explained_columns(answers, column), steps)


def explain_by_neighborhood(model: AutoModel, X: Rows, k: int, column: int | None) -> Rows:
    """Blocks that are DataFrames. ``column`` is a class's place, or None for the likeliest."""
    queries, steps, rows = model.queries(X), model.combiner, model.calibration.rows
    stages = [steps.stacked(queries)]
    for correction in steps.corrections:
        stages.append(correction.corrected(stages[-1]))
    last_steps = replace(steps, corrections=[])
    k = min(k, len(rows))
    X = queries.inputs.with_sizes(stages[-1].scores.sizes)
    X = X.limit(max(200_000 // (k * (len(model.neighborhoods()) + 1)), 1))
    answers = steps.predict(
        queries, np.empty(0 if model.classes is None else (0, len(model.classes)))
    )
    explained = X.map(_explained, X.positions(), answers.values, last_steps, column, like=OPAQUE)

    held_out = model.held_out.gather("reading the model")
    members = model.member_names()
    usual = np.average(held_out.predictions, axis=0, weights=held_out.weight)
    like = np.empty((0, 3 * len(members) + 3))
    values = explained.map(_member_parts, queries.predictions, usual, like=like)
    sections = [
        _Section(values, ["intercept", *["member"] * len(members)], ["intercept", *members])
    ]
    for correction, before, after in zip(steps.corrections, stages, stages[1:], strict=False):
        if isinstance(correction, KeyedCorrection):
            sections += _keyed_sections(explained, correction, before, after, rows, k)
        elif isinstance(correction, MetricCorrection):
            name = f"learned metric {steps.metrics.index(correction) + 1}".removesuffix(" 1")
            sections.append(_metric_section(explained, correction, before, after, name, k))
        elif not isinstance(correction, Level):  # another kind is shown by its sum alone
            values = explained.map(_change, before.scores, after.scores, like=np.empty((0, 3)))
            sections.append(_Section.of_rows(values, type(correction).__name__, ""))
        else:
            is_alone = len(steps.corrections) == 1
            has_moved = correction.shift.any()
            note = " ".join([_NO_CORRECTION] * is_alone + [_LEVEL] * bool(has_moved))
            values = explained.map(_change, before.scores, after.scores, like=np.empty((0, 3)))
            sections += [_Section.of_rows(values, "all rows", note)] if note else []

    first, *others = (each.values for each in sections)
    parts = first.map(_joined, *others, like=OPAQUE)
    targets = looked_up(parts, model.users_rows(rows).converted(_targets))
    table = partial(
        _table,
        layout=_layout(sections),
        classes=model.classes,
        class_codes=model.class_codes,
        log_offset=model.log_offset,
    )
    ids = ids_of(parts, model.calibration)
    return explained.map(table, parts, targets, ids, like=OPAQUE, label="explain")
