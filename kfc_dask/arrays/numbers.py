"""Blocks as finite numbers, with errors that name the column and the row."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd

from kfc_dask.arrays.blocks import Block, SparseRows
from kfc_dask.arrays.rows import Rows

RAW_TABLE_ADVICE = (
    "X has text, dates or missing values. AutoCOBRARegressor and AutoCOBRAClassifier take such a "
    "table as it is."
)


def has_text_or_missing_values(block: Block) -> bool:
    if isinstance(block, SparseRows):
        return False
    frame = pd.DataFrame(block)
    return any(dtype.kind not in "fiub" for dtype in frame.dtypes) or bool(
        frame.isna().any(axis=None)
    )


def column_labels(rows: Rows, name: str) -> list[str]:
    """What messages call each column."""
    if rows.like.ndim == 1:
        return [name]
    columns = rows.like.columns if isinstance(rows.like, pd.DataFrame) else range(rows.width)
    return [f"column {column!r} of {name}" for column in columns]


def as_numbers(block: Block, labels: Sequence[str]) -> np.ndarray:
    """The block in float64, with NaN for what is missing."""
    if isinstance(block, np.ndarray) and block.dtype.kind in "fiub":
        return block.astype(np.float64, copy=False)
    if isinstance(block, SparseRows):
        raise TypeError(f"Expected dense numbers in {labels[0]}, and it is sparse: call toarray().")
    frame = pd.DataFrame(block)
    numbers = np.empty(frame.shape)
    for index, label in enumerate(labels):
        column = frame.iloc[:, index]
        try:
            if column.dtype.kind in "cmM":
                raise ValueError(f"its type is {column.dtype}")
            numbers[:, index] = column.to_numpy(np.float64, na_value=np.nan)
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"Expected numbers in {label}: {error}.") from None
    return numbers.reshape(block.shape)


def first_fault(numbers: np.ndarray, positions: np.ndarray, labels: Sequence[str]) -> str | None:
    """The message for the first value that is not finite."""
    finite = np.isfinite(numbers)
    if finite.all():
        return None
    row, column = divmod(int(finite.argmin()), len(labels))
    what = "NaN" if np.isnan(numbers.reshape(len(numbers), -1)[row, column]) else "infinity"
    return f"Found {what} in {labels[column]}, first at row {int(positions[row])}."


def as_finite(block: Block, positions: np.ndarray, labels: Sequence[str]) -> np.ndarray:
    numbers = as_numbers(block, labels)
    raise_first([first_fault(numbers, positions, labels)])
    return numbers


def raise_first(faults: Sequence[str | None]) -> None:
    """Blocks report their faults instead of raising, so that the earliest row is the one named."""
    for fault in faults:
        if fault is not None:
            raise ValueError(fault)


def finite_rows(rows: Rows, name: str | list[str]) -> Rows:
    """The rows in float64. Computing a block raises an error if a value is not finite.

    ``name`` is what that error calls the table, or a list with a label for each column.
    """
    labels = column_labels(rows, name) if isinstance(name, str) else name
    like = np.empty((0, *rows.like.shape[1:]))
    return rows.map(as_finite, rows.positions(), labels, like=like)


def _checked_block(block: Block, positions: np.ndarray, labels: list[str]) -> Block:
    as_finite(block, positions, labels)
    return block


def checked_finite(rows: Rows, name: str) -> Rows:
    """The rows unchanged. Computing a block raises an error if a value is not finite."""
    return rows.map(_checked_block, rows.positions(), column_labels(rows, name), label="check")


def _largest(block: Block, positions: np.ndarray, labels: list[str]) -> tuple[float, str | None]:
    numbers = as_numbers(block, labels)
    return float(np.abs(numbers).max()), first_fault(numbers, positions, labels)


@contextmanager
def advising_on_raw_tables() -> Iterator[None]:
    """Add to an error about X's text or missing values which estimators take such a table."""
    try:
        yield
    except (ValueError, TypeError) as error:
        if str(error).startswith(("Expected numbers", "Found NaN")):
            error.add_note(RAW_TABLE_ADVICE)
        raise


def largest_magnitude(rows: Rows, name: str) -> float:
    """max |value|, from a pass that also checks that every value is a finite number."""
    labels = column_labels(rows, name)
    found = rows.per_block(_largest, rows.positions(), labels, stage=f"checking {name}")
    raise_first([fault for _, fault in found])
    return max(largest for largest, _ in found)


def _moments(numbers: np.ndarray, weights: np.ndarray | None) -> tuple[Any, ...]:
    # From the first row, so that a constant column has exactly its value and no spread.
    offsets = numbers - numbers[0]
    mean = np.average(offsets, axis=0, weights=weights)
    variance = np.average((offsets - mean) ** 2, axis=0, weights=weights)
    return len(numbers) if weights is None else weights.sum(), numbers[0] + mean, variance


def means_and_spreads(
    rows: Rows, name: str, weights: Rows | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean and standard deviation, which is 1 for a constant column."""
    found = finite_rows(rows, name).per_block(_moments, weights, stage="scaling")
    counts, means, variances = map(np.array, zip(*found, strict=True))
    mean = means[0] + np.average(means - means[0], axis=0, weights=counts)
    spread = np.sqrt(np.average(variances + (means - mean) ** 2, axis=0, weights=counts))
    return mean, np.where(spread > 0, spread, 1.0)
