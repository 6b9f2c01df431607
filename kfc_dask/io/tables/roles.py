"""The columns that describe a table's rows: their target, weight, group, id and time."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from kfc_dask.arrays.blocks import take
from kfc_dask.arrays.inputs import aligned, from_memory
from kfc_dask.arrays.labels import MOST_CLASSES
from kfc_dask.arrays.rows import Rows
from kfc_dask.arrays.sampling import Subset
from kfc_dask.io.store.scratch import HELD_BYTES, is_small
from kfc_dask.io.tables.selection import find_columns
from kfc_dask.io.tables.sources import Table, place_of
from kfc_dask.schema.cells import Cells
from kfc_dask.schema.columns import Column
from kfc_dask.schema.inference import Sample
from kfc_dask.schema.names import Vocabulary, match_labels, typed_labels
from kfc_dask.schema.schema import Schema
from kfc_dask.schema.spelling import Reading, ReadingError

logger = logging.getLogger("kfc_dask")

QUANTITIES = ("number", "duration", "boolean")
_CONTINUOUS = (
    "The target {column!r} is continuous, with {value} at {place}, and a classifier needs labels."
)


def find_roles(table: Table, names: Mapping[str, str | None]) -> dict[str, str]:
    """The table's column for each role that was given one."""
    roles = {}
    for role, name in names.items():
        if name is not None:
            roles[role], *more = find_columns(table, [name])
            if more:
                raise ValueError(f"--{role} takes one column, got {name!r}.")
    return roles


def _inferred(rows: Rows, reading: Reading, kind: str | None = None) -> Column:
    """What a sample shows of the one column of these rows."""
    sample = Sample.drawn(rows, 0, rows.positions()).X
    return Column.inferred(sample.columns[0], sample.iloc[:, 0], reading, kind)


def _numbers(block: pd.DataFrame, positions: np.ndarray, column: Column, reading: Reading) -> Any:
    return column.read(block.iloc[:, 0], positions, reading)


def _moments(block: pd.DataFrame, positions: np.ndarray, column: Column, reading: Reading) -> Any:
    return column.instants(block.iloc[:, 0], positions, reading).astype("M8[us]")


def _distinct(block: pd.DataFrame, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The column's distinct values as text, and each row's place among them, or -1."""
    cells = Cells.of(block.iloc[:, 0], block.columns[0], positions, "category").distinct()
    assert cells.places is not None
    return Column.spellings(cells).to_numpy(zero_copy_only=False), cells.places


def _names(block: pd.DataFrame, positions: np.ndarray, column: Column, reading: Reading) -> Any:
    spellings, places = _distinct(block, positions)
    missing = np.isnan(_numbers(block, positions, column, reading))
    return np.where(missing, np.array(None), np.append(spellings, "")[places])


# The target.


def _has_value(block: pd.DataFrame, positions: np.ndarray, column: Column, reading: Reading) -> Any:
    return ~np.isnan(_numbers(block, positions, column, reading))


def _few_values(numbers: np.ndarray) -> set[float]:
    return set(pd.unique(numbers[~np.isnan(numbers)])[:3].tolist())


def _labels(
    block: pd.DataFrame, positions: np.ndarray, column: Column, reading: Reading, classes: Any
) -> np.ndarray:
    """The labels of rows that all have one: booleans, exact integers or text.

    Text that spells one of a model's ``classes`` becomes that class.
    """
    if column.kind == "category":
        spellings, places = _distinct(block, positions)
        return (spellings if classes is None else match_labels(spellings, classes))[places]
    numbers = _numbers(block, positions, column, reading)
    if column.kind == "boolean":
        return numbers.astype(bool)
    if (fractional := numbers % 1 != 0).any():
        at = fractional.argmax()
        raise ReadingError(_CONTINUOUS, column.name, str(numbers[at]), int(positions[at]), None)
    long = np.abs(numbers) >= 2**53  # a float has lost their last digits
    labels = np.where(long, 0, numbers).astype(np.int64)
    if long.any():
        spellings, places = _distinct(block[long], positions[long])
        if (exact := typed_labels(spellings)).dtype != np.int64:
            raise ValueError(
                f"The labels in {column.name!r} are too long for integers: fit with --text "
                f"{column.name!r}."
            )
        labels[long] = exact[places]
    return labels


@dataclass(frozen=True)
class Target:
    """A table's target: the ``kind`` of its values, and the ``column`` that reads them."""

    rows: Rows
    column: Column
    reading: Reading
    kind: str
    classes: np.ndarray | None = None

    @classmethod
    def inferred(cls, table: Table, name: str, reading: Reading, as_text: bool) -> Self:
        """For a fit, as the schema would read a feature."""
        rows = table.read([name])
        column = _inferred(rows, reading, "category" if as_text else None)
        if column.kind != "category":
            return cls(rows, column, reading, column.kind)
        # Its categories say whether a mark such as "NA" is a label here.
        kinds = {name: "category"}
        schema = Schema.fitted(rows, columns=kinds, reading=reading, seed=0, verbatim=True)
        (column,) = schema.columns
        labels = typed_labels(column.vocabulary.spellings[: MOST_CLASSES + 1].to_pylist())
        if not as_text and labels.dtype == np.int64 and (np.abs(labels) >= 2**53).any():
            column = Column(name, "number")  # integers that are categories only for their length
        return cls(rows, column, reading, "category")

    @classmethod
    def of_model(cls, table: Table, name: str, reading: Reading, model: Any) -> Self:
        """As a fitted model needs it: numbers, or labels of the type of its classes."""
        rows = table.read([name])
        classes = getattr(model, "classes_", None)
        if classes is None:
            column = _inferred(rows, reading)
            column = column if column.kind in QUANTITIES else _inferred(rows, reading, "number")
        elif classes.dtype.kind in "OU":
            column = Column(name, "category", vocabulary=Vocabulary.of(classes.tolist()))
        else:
            column = _inferred(rows, reading, "boolean" if classes.dtype == bool else "number")
        return cls(rows, column, reading, column.kind, classes)

    def _read(self, function: Any, dtype: Any) -> Rows:
        like = np.empty(0, dtype)
        return self.rows.map(function, self.rows.positions(), self.column, self.reading, like=like)

    def has_two_whole_values(self) -> bool:
        found = self._read(_numbers, float).per_block(_few_values, stage="checking the target")
        values = set().union(*found)
        return len(values) == 2 and all(value % 1 == 0 for value in values)

    def known(self, X: Rows, as_labels: bool) -> tuple[Subset, Rows]:
        """The rows of X that have a target, and their targets."""
        name, kind = self.column.name, self.column.kind
        target = replace(self, rows=aligned(self.rows, name, X, "X"))
        known = Subset.where(target._read(_has_value, bool))
        if not sum(known.counts):
            raise ValueError(f"No row has a value for the target {name!r}.")
        if dropped := len(X) - sum(known.counts):
            logger.info("Dropped %s rows without a target", f"{dropped:,}")
        if not as_labels:
            return known, known.of(target._read(_numbers, float))
        like = np.empty(0, {"category": object, "boolean": bool}.get(kind, np.int64))
        rows = known.of(target.rows)
        positions = known.of(X.positions())
        return known, rows.map(
            _labels, positions, self.column, self.reading, self.classes, like=like
        )


# The other roles.


def _role_column(table: Table, role: str, name: str, reading: Reading) -> Rows:
    """Groups and ids are read as text, so that they are the same in any file."""
    rows = table.read([name])
    if role in ("groups", "id"):
        # Of the usual marks for a missing value, this one is also a fair name.
        column = Column(name, "category", vocabulary=Vocabulary.of(["NA"]))
    else:
        column = _inferred(rows, reading, "number" if role == "weight" else None)
        if column.kind in ("category", "ignore"):
            raise ValueError(f"--time needs dates or numbers, and {name!r} holds text.")
    readers: dict[str, Any] = {"category": (_names, object), "date": (_moments, "M8[us]")}
    read, dtype = readers.get(column.kind, (_numbers, float))
    return rows.map(read, rows.positions(), column, reading, like=np.empty(0, dtype))


def _refuse_missing(values: np.ndarray, numbers: np.ndarray, role: str, name: str) -> None:
    if (missing := pd.isna(values)).any():
        template = f"The --{role} column {{column!r}} has no value at {{place}}."
        raise ReadingError(template, name, "", int(numbers[missing.argmax()]), None)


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
    def for_model(
        cls, table: Table, X: Rows, model: Any, name: str, roles: Mapping[str, str], given: Reading
    ) -> "Labelled":
        """The rows for a fitted model, whose own reading holds once ``model_input`` has set it."""
        reading = model.input_schema_.reading if hasattr(model, "input_schema_") else given
        target = Target.of_model(table, name, reading, model)
        return cls.read(table, X, target, hasattr(model, "classes_"), roles)

    @classmethod
    def read(
        cls, table: Table, X: Rows, target: Target, as_labels: bool, roles: Mapping[str, str]
    ) -> "Labelled":
        """With a ``time`` among the roles, the rows come in its order."""
        known, y = target.known(X, as_labels)
        numbers, columns = known.of(X.positions()), {}
        for role, name in roles.items():
            column = _role_column(table, role, name, target.reading)
            columns[role] = known.of(aligned(column, name, X, "X"))
            if role != "id":
                stage = f"checking --{role}"
                columns[role].per_block(_refuse_missing, numbers, role, name, stage=stage)
        rows = cls(known.of(X), y, numbers, columns)
        return rows._in_time_order(table, roles["time"]) if "time" in roles else rows

    def _in_time_order(self, table: Table, name: str) -> "Labelled":
        if (row := _first_out_of_order(self.columns["time"], self.numbers)) is None:
            return self
        if not is_small(self.X):
            raise ValueError(
                f"The rows are not in the order of {name!r}: {place_of(table, row)} is earlier "
                f"than the one before it. Only tables of up to {HELD_BYTES / 1e6:.0f} MB are "
                "sorted here; sort this one first."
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
            "times": found("time"),
            "numbers": self.numbers,
        }
