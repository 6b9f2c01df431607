"""Making the calibration set, and learning what the aggregator needs to know of it."""

import uuid
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from kfc_dask.arrays.blocks import Records
from kfc_dask.arrays.numbers import first_fault, raise_first
from kfc_dask.arrays.rows import Rows
from kfc_dask.components.aggregators import Aggregator
from kfc_dask.fitting.diagnosis import Tails, diagnose, trimmed_rows
from kfc_dask.model.embedding import Embedding
from kfc_dask.store.fingerprints import block_checksums
from kfc_dask.store.locations import Location
from kfc_dask.store.records import StoredRecords
from kfc_dask.store.scratch import hold


def _labelled(block: Records, target: np.ndarray, fold: np.ndarray, number: np.ndarray) -> Records:
    # Copies, so that the model does not change with the user's arrays.
    return replace(
        block,
        points=np.array(block.points, order="C"),
        target=np.array(target),
        fold=fold.astype(np.int32),
        number=np.array(number),
    )


def calibration_rows(points: Rows, targets: Rows, folds: Rows, numbers: Rows) -> Rows:
    like = _labelled(points.like, targets.like, folds.like, numbers.like)
    return points.map(_labelled, targets, folds, numbers, like=like, label="calibration")


def kept(rows: Rows, store: Any, stage: str) -> Rows:
    """The rows, computed once and for good: into a new child of ``store``, or else into memory."""
    if store is None:
        return hold(rows, stage, "calibration")
    where = Location.of(store) / f"calibration-{uuid.uuid4().hex}.zarr"
    return StoredRecords.write(rows, where, stage).rows()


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
        *rows.survey(_inspected, embedding, tail, stage="checking predictions"), strict=True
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


def _summary(block: Records, positions: np.ndarray, aggregator: Aggregator) -> tuple[Any, Any]:
    order = np.argsort(block.fold, kind="stable")
    folds = (
        block[rows] for rows in np.split(order, np.flatnonzero(np.diff(block.fold[order])) + 1)
    )
    statistics = {int(f.fold[0]): aggregator.statistics(f.features, f.target) for f in folds}
    table = np.column_stack([block.points, block.target, block.fold, block.number])
    return statistics, block_checksums(table, positions)


def _add_by_key(a: dict[int, Any], b: dict[int, Any]) -> dict[int, Any]:
    return a | {key: a.get(key, 0) + value for key, value in b.items()}


def summarise(rows: Rows, aggregator: Aggregator) -> tuple[np.ndarray, list[float]]:
    """The aggregator's statistics, a row for each fold, and the rows' checksums."""
    found = rows.survey(_summary, rows.positions(), aggregator, stage="summarising")
    statistics, checksums = zip(*found, strict=True)
    by_fold = reduce(_add_by_key, statistics)
    return np.array([by_fold[fold] for fold in sorted(by_fold)]), np.sum(checksums, axis=0).tolist()
