"""The schema: what a fit decided of each column, and the one way from any table to numbers."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from kfc_dask.arrays.blocks import Block
from kfc_dask.arrays.inputs import block_rows, column_names, records_frame
from kfc_dask.arrays.layers import OPAQUE, Shared
from kfc_dask.arrays.rows import Rows
from kfc_dask.schema.cells import Cells, column_at
from kfc_dask.schema.checking import COMPARED_CATEGORIES, Profile
from kfc_dask.schema.columns import DATE_PARTS, Column, Feature
from kfc_dask.schema.inference import Sample, decide
from kfc_dask.schema.names import (
    UNKNOWN,
    Vocabulary,
    WithCaches,
    as_text,
    match_columns,
    positional_names,
)
from kfc_dask.schema.spelling import Reading
from kfc_dask.state import stored

# Up to here, coding value by value is faster than column by column.
_FEW_ROWS = 32
_WEEKDAYS = "Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"


@stored("columns", "profiles", "features", "reading", "named", "verbatim")
@dataclass(frozen=True, eq=False)
class Schema(WithCaches):
    """A table's ``columns``, each with its profile, and the ``features`` that the used ones give.

    If the columns were not ``named``, they match by position. A ``verbatim`` schema is for a table
    of predictions: it leaves no column out, and fills in no missing value.
    """

    columns: list[Column]
    profiles: list[Profile]
    features: list[Feature]
    reading: Reading
    named: bool = True
    verbatim: bool = False

    @classmethod
    def fitted(
        cls,
        X: Rows,
        *,
        columns: Mapping[Any, str] | None = None,
        ordered: bool = False,
        seed: int,
        reading: Reading | None = None,
        y: Rows | None = None,
        numbers: Rows | None = None,
        verbatim: bool = False,
    ) -> Self:
        """Decide what each column is, and warn of those that look like a mistake.

        Parameters
        ----------
        X : Rows
        columns : dict, optional
            Kinds by name, which overrule what the values show.
        ordered : bool, default=False
            The rows are in time order, so a column may well count them.
        seed : int
            For the sample that the kinds come from.
        reading : Reading, optional
        y : Rows, optional
            The target, only to find a column that gives it away.
        numbers : Rows, optional
            What errors call the rows, if not their positions.
        verbatim : bool, default=False
        """
        names = column_names(X) or positional_names(X.width)
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise ValueError(f"X has several columns named {repeated[0]!r}: rename or drop them.")
        decided, reading = decide(
            X,
            names,
            kinds=columns,
            reading=reading or Reading(),
            positions=numbers or X.positions(),
            y=y,
            ordered=ordered,
            keep_all=verbatim,
            seed=seed,
        )
        features = [feature for one in decided if one.column.used for feature in one.features]
        return cls(
            [
                one.column if one.column.used else replace(one.column, vocabulary=Vocabulary.of([]))
                for one in decided
            ],
            [one.profile for one in decided],
            [replace(f, had_missing=True) for f in features] if verbatim else features,
            replace(reading, missing=tuple(reading.missing)),
            named=_has_names(X.like),
            verbatim=verbatim,
        )

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @cached_property
    def used(self) -> list[str]:
        return [column.name for column in self._used]

    @cached_property
    def _used(self) -> list[Column]:
        return [column for column in self.columns if column.used]

    @cached_property
    def _shared(self) -> Shared:
        return Shared(self, "schema")

    def with_required_number(self, name: Any) -> tuple[Self, int]:
        """The schema with this column as a feature, even if it was constant, and that one's place.

        Its missing values stay missing.
        """
        (name,) = match_columns([str(name)], self.names, "X")
        at = self.names.index(name)
        if (column := self.columns[at]).kind not in ("number", "duration"):
            raise ValueError(f"The column {name!r} must hold numbers, and it is a {column.kind}.")
        columns = [*self.columns[:at], replace(column, reason=None), *self.columns[at + 1 :]]
        features = [feature for feature in self.features if feature.column != name]
        place = sum(feature.column in self.names[:at] for feature in features)
        features.insert(place, Feature(name, name, "number"))
        return replace(self, columns=columns, features=features), place

    def with_reading(self, reading: Reading, X: Rows | None = None) -> Self:
        """The schema for a table whose text is spelled otherwise.

        What ``reading`` sets overrules the fit's, and its missing-value codes are added. What is
        still open, as after a fit on typed columns, is settled from a sample of X.
        """
        given: dict[str, Any] = {"decimal": reading.decimal, "dates": reading.dates}
        given = {option: way for option, way in given.items() if way}
        columns = [replace(column, **dict.fromkeys(given)) for column in self.columns]  # type: ignore[arg-type]
        missing = tuple(dict.fromkeys([*self.reading.missing, *reading.missing]))
        reading = replace(self.reading, **given, missing=missing, semicolons=reading.semicolons)
        is_open = {"number": not reading.decimal, "date": not reading.dates}
        if X is not None and isinstance(X.like, pd.DataFrame):
            places = dict(zip(self.used, self.places(X.like), strict=True))
            wanted = {
                column.name
                for column in self._used
                if is_open.get(column.kind) and X.like.dtypes.iloc[places[column.name]].kind in "OU"
            }
            if wanted:
                sample = Sample.drawn(X, 0, X.positions()).X
                columns = [
                    c.spelled_as(Cells.of(column_at(sample, places[c.name])).distinct(), reading)
                    if c.name in wanted
                    else c
                    for c in columns
                ]
                reading = reading.completed(columns)
        return replace(self, columns=columns, reading=reading)

    # From a table to numbers.

    def places(self, like: Block) -> list[int]:
        """Where the used columns stand in a table."""
        by_position = [place for place, column in enumerate(self.columns) if column.used]
        if isinstance(like, pd.DataFrame):
            names = list(map(str, like.columns.tolist()))
            is_nameless = not (self.named and _has_names(like)) and len(names) == len(self.columns)
            if not is_nameless or set(self.used) <= set(names):
                return _places_by_name(self.used, names)
        elif like.shape[1] != len(self.columns):
            raise ValueError(f"X has {like.shape[1]} columns; the model needs {self.names}.")
        return by_position

    def apply(self, X: Rows, numbers: Rows | None = None) -> Rows:
        """The coded table: float64 with a column for each feature, and NaN for what is missing.

        ``numbers`` is what errors call the rows, if not their positions.
        """
        X = X.limit(block_rows(max(X.width, len(self.features))))
        like = np.empty((0, len(self.features)))
        places = self.places(X.like)
        numbers = numbers or X.positions()
        coded = X.map(_coded, numbers, self._shared, places, like=like, label="code")
        # The blocks must stay small when a category becomes a column for each common value.
        widened = sum(min(f.categories, COMPARED_CATEGORIES) or 1 for f in self.features)
        return coded.limit(block_rows(widened))

    def as_given(self, X: Rows, numbers: Rows | None = None) -> Rows:
        """A table of predictions under the fit's names: numbers, or labels as text."""
        coded = self.apply(X, numbers)
        if all(column.kind != "category" for column in self.columns):
            return coded.map(_as_frame, self.names, like=_as_frame(coded.like, self.names))
        like = pd.DataFrame(columns=self.names, dtype="str")
        return coded.map(_as_labels, X, self.places(X.like), self.names, like=like)

    def code_block(self, block: Block, positions: np.ndarray, places: Sequence[int]) -> np.ndarray:
        if len(block) <= _FEW_ROWS and isinstance(block, pd.DataFrame):
            rows = block.to_numpy(object)[:, places].tolist()
            if (coded := self._code_values(rows)) is not None:
                return coded
        coded, start = np.empty((len(block), len(self.features)), order="F"), 0
        plain = self._plain_numbers(block, places)
        if plain is not None and plain.shape == coded.shape:
            coded = plain
        else:
            for column, place in zip(self._used, places, strict=True):
                values = column.read(column_at(block, place), positions, self.reading)
                for feature in column.features_of(values):
                    coded[:, start], start = feature, start + 1
        if (missing := np.isnan(coded)).any():
            np.copyto(coded, self._fillers, where=missing)
        return coded

    def _plain_numbers(self, block: Block, places: Sequence[int]) -> np.ndarray | None:
        """A table of finite numbers at once: a wide one has many blocks, each with many columns."""
        dtypes = block.dtypes.iloc[places] if isinstance(block, pd.DataFrame) else [block.dtype]
        if (
            self.reading.missing
            or any(column.kind != "number" for column in self._used)
            or not all(isinstance(dtype, np.dtype) and dtype.kind in "fiub" for dtype in dtypes)
        ):
            return None
        if list(places) != list(range(block.shape[1])):
            block = block.iloc[:, places] if isinstance(block, pd.DataFrame) else block[:, places]
        numbers = np.array(block, np.float64)
        return None if np.isinf(numbers).any() else numbers

    @cached_property
    def _fillers(self) -> list[float]:
        return [math.nan if feature.had_missing else feature.usual for feature in self.features]

    @cached_property
    def _shortcuts(self) -> list[tuple[Column, Callable[[Any], Any], list[float]]]:
        """Each used column, its shortcut, and its features for a missing value."""
        fillers = iter(self._fillers)
        return [
            (column, column.shortcut(self.reading), [next(fillers) for _ in column.parts])
            for column in self._used
        ]

    def _code_values(self, rows: Sequence[Sequence[Any]]) -> np.ndarray | None:
        """Rows of the used columns' values. None leaves them to be coded column by column."""
        coded: list[float] = []
        for row in rows:
            for value, (column, shortcut, for_missing) in zip(row, self._shortcuts, strict=True):
                is_missing = value is None or value is pd.NA or value is pd.NaT
                if is_missing or (type(value) is float and value != value):
                    coded += for_missing
                    continue
                found = shortcut(value)
                if found is None and len(rows) == 1:
                    found = self._code_value(column, value)
                if found is None:
                    return None
                if type(found) is list:
                    coded += found
                elif found == found:
                    coded.append(found)
                else:
                    coded += for_missing
        return np.array(coded, np.float64).reshape(len(rows), len(self.features))

    def _code_value(self, column: Column, value: Any) -> list[float] | float | None:
        cell = np.empty(1, object)
        cell[0] = value
        try:
            values = column.read(cell, np.zeros(1, int), self.reading)
        except ValueError:
            return None
        return math.nan if np.isnan(values[0]) else [part[0] for part in column.features_of(values)]

    def code_rows(
        self, rows: Mapping[Any, Any] | Sequence[Mapping[Any, Any]] | pd.DataFrame
    ) -> np.ndarray:
        """What ``apply`` gives, for a few rows and without Dask. It is thread-safe."""
        if not isinstance(rows, pd.DataFrame):
            records = [rows] if isinstance(rows, Mapping) else rows
            if len(records) <= _FEW_ROWS:
                try:
                    coded = self._code_values(
                        [[row[name] for name in self.used] for row in records]
                    )
                except KeyError:  # the names are spelled otherwise, or one is absent
                    coded = None
                if coded is not None:
                    return coded
            rows = records_frame(records)
        return self.code_block(rows, np.arange(len(rows)), self.places(rows))

    # For people.

    def label(self, feature: int, value: float) -> str:
        """A coded value of the feature at this place, as people would write it."""
        described = self.features[feature]
        column = next(column for column in self._used if column.name == described.column)
        if math.isnan(value):
            return "(missing)"
        if column.kind == "category":
            is_known = 0 <= value < min(len(column.vocabulary), UNKNOWN)
            return column.vocabulary.spellings[int(value)].as_py() if is_known else "(unseen)"
        if described.kind == "time":
            return str(_shown("date", round(value * 86_400) * 1e6)).removesuffix(" 00:00:00")
        if column.kind == "date" and described.name == column.name + DATE_PARTS[2]:
            return _WEEKDAYS[int(value) % 7]
        if column.kind in ("number", "date"):
            return (
                str(int(value))
                if float(value).is_integer() and abs(value) < 2**53
                else f"{value:.6g}"
            )
        return str(_shown(column.kind, value))

    def frame(self) -> pd.DataFrame:
        """The estimators' ``schema_``."""
        rows = [
            {
                "kind": column.kind,
                "used": column.used,
                "reason": column.reason or "",
                "missing": profile.missing,
                "min": _shown(column.kind, profile.low),
                "max": _shown(column.kind, profile.high),
                "categories": len(column.vocabulary) or None,
                "reading": self._remarks(column),
            }
            for column, profile in zip(self.columns, self.profiles, strict=True)
        ]
        frame = pd.DataFrame(rows, pd.Index(self.names, name="column"))
        return frame.astype({"categories": "Int64"})

    def _remarks(self, column: Column) -> str:
        order = column.kind == "date" and (column.dates or self.reading.dates)
        remarks = {
            "decimal comma": column.kind == "number"
            and (column.decimal or self.reading.decimal) == ",",
            "day first": order == "dmy",
            "month first": order == "mdy",
            f"two-digit years up to {column.last_year}": column.short_years,
            f"time zone {column.zone}": column.zone,
            f"case ignored in {column.merged:,} spellings": column.merged,
        }
        return ", ".join(remark for remark, holds in remarks.items() if holds)

    def check(self, X: Rows) -> pd.DataFrame:
        """The estimators' ``check``, from one pass over X."""
        X = X.limit(block_rows(X.width))
        places = self.places(X.like)
        tallies = X.map(_tallies, self._shared, places, like=OPAQUE, label="check")
        totals = tallies.total(_added, "checking the columns")
        rows = [
            profile.compared(total, len(X))
            for profile, total in zip(self.used_profiles, totals, strict=True)
        ]
        return pd.DataFrame(rows, pd.Index(self.used, name="column"))

    @property
    def used_profiles(self) -> list[Profile]:
        return [p for column, p in zip(self.columns, self.profiles, strict=True) if column.used]


def _has_names(like: Block) -> bool:
    """A DataFrame that was made of an array has only the numbers of its columns."""
    return isinstance(like, pd.DataFrame) and like.columns.tolist() != list(range(like.shape[1]))


def _places_by_name(wanted: list[str], names: list[str]) -> list[int]:
    places = {name: place for place, name in enumerate(names)}
    if len(places) < len(names) or not all(name in places for name in wanted):
        wanted = match_columns(wanted, names, "X")
        counts = Counter(names)
        if repeated := [name for name in wanted if counts[name] > 1]:
            raise ValueError(f"X has several columns named {repeated[0]!r}: rename or drop them.")
    return [places[name] for name in wanted]


def _coded(block: Block, positions: np.ndarray, schema: Schema, places: list[int]) -> np.ndarray:
    return schema.code_block(block, positions, places)


def _as_frame(coded: np.ndarray, names: list[str]) -> pd.DataFrame:
    return pd.DataFrame(coded, columns=names)


def _as_labels(
    coded: np.ndarray, block: Block, places: list[int], names: list[str]
) -> pd.DataFrame:
    labels = (as_text(pd.Series(column_at(block, place))).array for place in places)
    return pd.DataFrame(dict(zip(names, labels, strict=True))).mask(np.isnan(coded))


def _tallies(block: Block, schema: Schema, places: list[int]) -> list[np.ndarray]:
    columns = [column for column in schema.columns if column.used]
    return [
        profile.tally(*column.read_leniently(column_at(block, place), schema.reading))
        for column, profile, place in zip(columns, schema.used_profiles, places, strict=True)
    ]


def _added(first: list[np.ndarray], second: list[np.ndarray]) -> list[np.ndarray]:
    return [a + b for a, b in zip(first, second, strict=True)]


def _shown(kind: str, value: float) -> Any:
    """A value of ``Column.read`` in the type of its kind."""
    if math.isnan(value):
        return value
    if kind == "date":
        return pd.Timestamp(np.datetime64(int(value), "us"))
    if kind == "time":
        return pd.Timestamp(round(3600 * value), unit="s").time()
    return (
        pd.Timedelta(seconds=value)
        if kind == "duration"
        else bool(value)
        if kind == "boolean"
        else value
    )
