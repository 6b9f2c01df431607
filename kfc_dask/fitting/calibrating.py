"""Making the calibration set, and learning what the aggregator needs to know of it."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from kfc_dask.arrays.blocks import Records
from kfc_dask.arrays.numbers import first_fault, raise_first
from kfc_dask.arrays.rows import Rows
from kfc_dask.components.aggregators import Aggregator
from kfc_dask.fitting.data import Part
from kfc_dask.fitting.diagnosis import Tails, diagnose, trimmed_rows
from kfc_dask.io.store.checkpoints import staged
from kfc_dask.io.store.fingerprints import block_checksums
from kfc_dask.io.store.scratch import kept
from kfc_dask.smoother.embedding import Embedding


def _labelled(
    block: Records, target: np.ndarray, fold: np.ndarray, number: np.ndarray, weight: Any
) -> Records:
    # Copies, so that the model does not change with the user's arrays.
    return replace(
        block,
        points=np.array(block.points, order="C"),
        target=np.array(target),
        fold=fold.astype(np.int32),
        number=np.array(number),
        weight=None if weight is None else np.array(weight),
    )


def calibration_rows(points: Rows, targets: Rows, folds: Rows, part: Part) -> Rows:
    columns = targets, folds, part.numbers, part.weights
    weight = None if part.weights is None else part.weights.like
    like = _labelled(points.like, targets.like, folds.like, part.numbers.like, weight)
    return points.map(_labelled, *columns, like=like, label="calibration")


def _numbered(ids: np.ndarray, numbers: np.ndarray) -> Records:
    return Records(numbers[:, None], label=ids)


def kept_ids(part: Part, store: Any) -> Rows | None:
    """Apart from the calibration rows, so that no prediction has to read them."""
    if part.ids is None:
        return None
    like = _numbered(part.ids.like, part.numbers.like)
    return kept(part.ids.map(_numbered, part.numbers, like=like), store, "keeping the ids")


def _as_table(times: np.ndarray) -> Records:
    return Records(np.array(times)[:, None])


def kept_times(part: Part, store: Any) -> Rows | None:
    """The table that ``CalibrationSet.latest`` goes by."""
    if part.times is None:
        return None
    table = part.times.map(_as_table, like=_as_table(part.times.like))
    return kept(table, store, "keeping the times")


def kept_spread_features(spread_features: Rows | None, store: Any) -> Rows | None:
    return spread_features and kept(spread_features, store, "keeping the spread features")


def _inspected(block: Records, embedding: Embedding, tail: int) -> tuple[str | None, Tails | None]:
    fault = first_fault(block.points, block.number, embedding.labels)
    predictions = block.points[:, embedding.split :] / embedding.predictions.scale
    return fault, Tails.of(block, predictions, tail) if tail and not fault else None


def check_rows(
    rows: Rows, embedding: Embedding, regression: bool, stacked: bool, rescaled: bool
) -> None:
    """Refuse values that are not finite, and report a regressor's wild rows and wrong units."""
    tail = trimmed_rows(len(rows)) if regression else 0
    faults, tails = zip(
        *rows.per_block(_inspected, embedding, tail, stage="checking predictions"), strict=True
    )
    raise_first(faults)
    if regression:
        diagnose(
            Tails.merged(list(tails), tail),
            len(rows),
            embedding.predictions.labels,
            stacked,
            rescaled,
        )


class Summary(NamedTuple):
    """Each fold's statistics and number of rows, and the checksums of all rows."""

    statistics: np.ndarray
    counts: np.ndarray
    checksums: list[float]


def _summary(block: Records, positions: np.ndarray, aggregator: Aggregator) -> tuple[Any, ...]:
    order = np.argsort(block.fold, kind="stable")
    folds, statistics = [], []
    for rows in np.split(order, np.flatnonzero(np.diff(block.fold[order])) + 1):
        fold = block[rows]
        given = {} if fold.weight is None else {"weights": fold.weight}
        statistics.append(aggregator.statistics(fold.features, fold.target, **given))
        folds.append((fold.fold[0], len(fold)))
    weights = [] if block.weight is None else [block.weight]
    table = np.column_stack([block.points, block.target, block.fold, block.number, *weights])
    return np.array(folds), np.array(statistics), block_checksums(table, positions)


@staged("summarising")
def summarise(rows: Rows, aggregator: Aggregator, folds: int) -> Summary:
    found = rows.per_block(_summary, rows.positions(), aggregator, stage="summarising")
    statistics, counts = np.zeros((folds, *found[0][1].shape[1:])), np.zeros(folds, np.int64)
    for present, totals, _ in found:
        statistics[present[:, 0]] += totals
        counts[present[:, 0]] += present[:, 1]
    return Summary(statistics, counts, np.sum([each[2] for each in found], axis=0).tolist())
