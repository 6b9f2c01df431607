"""Columns that say something about a table's rows: their weight, group, id and time."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from kfc_dask.arrays.blocks import take
from kfc_dask.arrays.inputs import aligned, from_memory
from kfc_dask.arrays.numbers import as_numbers, raise_first
from kfc_dask.arrays.rows import Rows
from kfc_dask.io.store.scratch import HELD_BYTES, is_small
from kfc_dask.io.tables.selection import find_columns, labelled_rows
from kfc_dask.io.tables.sources import Table
from kfc_dask.schema.names import as_text

logger = logging.getLogger("kfc_dask")


def find_roles(table: Table, names: Mapping[str, str | None]) -> dict[str, str]:
    """The table's column for each role that was given one."""
    roles = {}
    for role, name in names.items():
        if name is not None:
            roles[role], *more = find_columns(table, [name])
            if more:
                raise ValueError(f"--{role} takes one column, got {name!r}.")
    if "time" in roles and table.kinds[roles["time"]] not in ("number", "date"):
        raise ValueError(f"--time needs dates or numbers, and {roles['time']!r} holds text.")
    return roles


def _text(block: pd.DataFrame) -> np.ndarray:
    return as_text(block.iloc[:, 0]).to_numpy(object)


def _numbers(block: pd.DataFrame) -> np.ndarray:
    return as_numbers(block, [f"the column {block.columns[0]!r}"])[:, 0]


def _moments(block: pd.DataFrame) -> np.ndarray:
    moments = pd.to_datetime(block.iloc[:, 0], utc=True, format="ISO8601")
    return moments.dt.tz_localize(None).to_numpy("M8[us]")


def role_column(table: Table, role: str, name: str) -> Rows:
    """Labels are read as text, so that they are the same in any file."""
    kind = {"weight": "number", "time": table.kinds[name]}.get(role, "text")
    read = {"number": _numbers, "date": _moments, "text": _text}[kind]
    dtype = {"number": np.float64, "date": "M8[us]", "text": object}[kind]
    return table.typed({name: kind}).map(read, like=np.empty(0, dtype))


def _fault(values: np.ndarray, numbers: np.ndarray, role: str, name: str) -> str | None:
    if (missing := pd.isna(values)).any():
        row = numbers[missing.argmax()] + 1
        return f"The --{role} column {name!r} has no value at data row {row:,}."
    return None


def _disorder(times: np.ndarray, numbers: np.ndarray) -> tuple[Any, ...]:
    back = np.flatnonzero(times[1:] < times[:-1])
    return times[0], times[-1], numbers[0], numbers[back[0] + 1] if len(back) else None


def _first_out_of_order(times: Rows, numbers: Rows) -> int | None:
    latest = None
    for first, last, number, within in times.per_block(_disorder, numbers, stage="checking --time"):
        if latest is not None and first < latest:
            return int(number)
        if within is not None:
            return int(within)
        latest = last
    return None


@dataclass(frozen=True)
class Labelled:
    """The rows that have a target, with their ``numbers`` in the table and a column by role."""

    X: Rows
    y: Rows
    numbers: Rows
    columns: dict[str, Rows] = field(default_factory=dict)

    @classmethod
    def read(
        cls, table: Table, X: Rows, target: str, kind: str, classes: bool, roles: Mapping[str, str]
    ) -> "Labelled":
        """With a ``time``, in its order."""
        known, y = labelled_rows(table, X, target, kind, classes)
        numbers, columns = known.of(X.positions()), {}
        for role, name in roles.items():
            columns[role] = known.of(aligned(role_column(table, role, name), name, X, "X"))
            if role != "id":
                raise_first(
                    columns[role].per_block(_fault, numbers, role, name, stage=f"checking --{role}")
                )
        rows = cls(known.of(X), y, numbers, columns)
        return rows._in_time_order(roles["time"]) if "time" in roles else rows

    def _in_time_order(self, name: str) -> "Labelled":
        if (row := _first_out_of_order(self.columns["time"], self.numbers)) is None:
            return self
        if not is_small(self.X):
            raise ValueError(
                f"The rows are not in the order of {name!r}: data row {row + 1:,} is earlier than "
                f"the one before it. Only tables of up to {HELD_BYTES / 1e6:.0f} MB are sorted "
                "here; sort this one first."
            )
        logger.info("Sorting the rows by %r", name)
        order = np.argsort(self.columns["time"].gather("sorting"), kind="stable")

        def ordered(rows: Rows) -> Rows:
            return from_memory(take(rows.gather("sorting"), order))

        columns = {role: ordered(rows) for role, rows in self.columns.items()}
        return Labelled(ordered(self.X), ordered(self.y), ordered(self.numbers), columns)

    @property
    def arguments(self) -> dict[str, Any]:
        """For ``fit`` and ``update``. Rows of one time are a group, as none of them is earlier."""
        found = self.columns.get
        groups = found("groups") or found("time")
        return {
            "sample_weight": found("weight"),
            "groups": groups,
            "row_ids": found("id"),
            "numbers": self.numbers,
        }
