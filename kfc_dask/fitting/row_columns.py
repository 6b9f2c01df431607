"""What ``fit`` and ``update`` take for each row beside X and y: weights, groups and ids."""

from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from kfc_dask.arrays.groups import hashed_labels
from kfc_dask.arrays.inputs import as_column, from_memory
from kfc_dask.arrays.numbers import as_numbers, first_fault, raise_first
from kfc_dask.arrays.rows import Rows
from kfc_dask.tables.preprocessing import as_text


def _column(given: Any, name: str, tables: dict[str, Rows]) -> Rows:
    rows, wanted = as_column(given, name), sum(map(len, tables.values()))
    if len(rows) != wanted:
        raise ValueError(
            f"{name} has {len(rows):,} values, and needs {wanted:,}: one for each row of "
            f"{' and then of '.join(tables)}."
        )
    return rows


def _weight_fault(weights: np.ndarray, positions: np.ndarray) -> str | None:
    if (negative := weights < 0).any():
        return f"Found a negative sample_weight, first at row {positions[negative.argmax()]}."
    return first_fault(weights, positions, ["sample_weight"])


def _missing_fault(labels: np.ndarray, positions: np.ndarray, name: str) -> str | None:
    if (missing := pd.isna(labels)).any():
        return f"Found a missing label in {name}, first at row {positions[missing.argmax()]}."
    return None


def _id_labels(ids: np.ndarray) -> np.ndarray:
    if ids.dtype.kind in "iu":
        return np.array(ids)
    return as_text(pd.Series(ids)).fillna("").to_numpy(object)


def weight_column(given: Any, tables: dict[str, Rows]) -> Rows:
    if isinstance(given, Real):  # as scikit-learn takes it
        given = from_memory(np.full(sum(map(len, tables.values())), given))
    rows = _column(given, "sample_weight", tables)
    rows = rows.map(as_numbers, ["sample_weight"], like=np.empty(0))
    raise_first(rows.survey(_weight_fault, rows.positions(), stage="checking weights"))
    return rows


def group_column(given: Any, tables: dict[str, Rows]) -> Rows:
    """The labels' hashes."""
    rows = _column(given, "groups", tables)
    if rows.like.dtype.kind not in "iub":
        faults = rows.survey(_missing_fault, rows.positions(), "groups", stage="checking groups")
        raise_first(faults)
    return rows.map(hashed_labels, like=np.empty(0, np.uint64))


def id_column(given: Any, tables: dict[str, Rows]) -> Rows:
    """Integers as they are, and anything else as text."""
    rows = _column(given, "row_ids", tables)
    return rows.map(_id_labels, like=_id_labels(rows.like))
