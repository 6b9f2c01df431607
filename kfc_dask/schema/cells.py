"""A column of any type in one form, an Arrow array, and the kind that its values show."""

from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from kfc_dask.schema import spelling
from kfc_dask.schema.names import spelled, spellings_of
from kfc_dask.schema.spelling import DateText, Reading, ReadingError, flags, floats, matches

_NESTED = list, tuple, set, frozenset, dict, np.ndarray
_HOLDS_NESTED = "The column {column!r} should hold single values, but has {value} at {place}."
_COMPLEX = "Complex data not supported: the column {column!r} has {value} at {place}."
_TEXT = pa.large_string()
_FULL_DATE = r"\d{4}\D\d+\D\d|\d\D+\d{4}|(?i:[a-z]{3})"
_PLAIN_OBJECTS = {"string", "floating", "integer", "mixed-integer-float", "boolean", "date", "time"}
# Patterns are slow, and so many distinct values show how a column is spelled.
ENOUGH_VALUES = 5000


def column_at(block: Any, place: int) -> Any:
    return block.iloc[:, place] if isinstance(block, pd.DataFrame) else block[:, place]


def is_number(kind: pa.DataType) -> bool:
    tests = pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean, pa.types.is_decimal
    return any(test(kind) for test in tests)


def _from_objects(values: np.ndarray, kind: str | None, decimal: str | None) -> pa.Array:
    """Python objects of one plain type keep it, and all others become text."""
    found = pd.api.types.infer_dtype(values)
    if found == "decimal" and kind == "number":
        return pa.array(np.where(pd.isna(values), np.nan, values).astype(np.float64))
    # pandas also calls a mix of dates and times "date", and Arrow would cut the times off.
    if found in _PLAIN_OBJECTS and not (
        found == "date" and any(hasattr(v, "hour") for v in values)
    ):
        with suppress(pa.ArrowException, OverflowError):  # such as an integer beyond 64 bits
            return pa.array(values, from_pandas=True)
    if any(isinstance(value, _NESTED) for value in values):
        return pa.array([[str(v)] if isinstance(v, _NESTED) else None for v in values])
    if found == "complex":
        return _from_complex(values)
    as_cell = spelled if kind == "category" else partial(_as_cell, decimal=decimal or ".")
    present = zip(values, ~pd.isna(values), strict=True)
    return pa.array([as_cell(value) if is_there else None for value, is_there in present], _TEXT)


def _as_cell(value: Any, decimal: str) -> str:
    """A value as a CSV with this decimal mark has it."""
    if isinstance(value, float | np.floating | Decimal):
        return str(value if isinstance(value, Decimal) else float(value)).replace(".", decimal)
    return spelled(value.to_timestamp() if isinstance(value, pd.Period) else value)


def _from_complex(values: np.ndarray) -> pa.Array:
    return pa.array([{"real": value.real, "imaginary": value.imag} for value in values])


def _as_arrow(values: Any, kind: str | None, decimal: str | None) -> pa.Array:
    dtype = values.dtype
    if isinstance(dtype, pd.PeriodDtype) and kind != "category":
        return pa.array(pd.PeriodIndex(values).to_timestamp())
    if isinstance(dtype, pd.SparseDtype):
        return _as_arrow(np.asarray(values), kind, decimal)
    if dtype.kind == "c":
        return _from_complex(np.asarray(values))
    is_plain = isinstance(dtype, pd.StringDtype | pd.ArrowDtype) or dtype.kind in "fiubmM"
    if not is_plain:
        return _from_objects(np.asarray(values, object), kind, decimal)
    is_odd_float = (
        isinstance(dtype, np.dtype) and dtype.kind == "f" and dtype.itemsize not in (4, 8)
    )
    array = pa.array(values.astype(np.float64) if is_odd_float else values, from_pandas=True)
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


@dataclass(frozen=True)
class Cells:
    """A column's ``values``, or with ``places`` its distinct ones and each row's place among them.

    A place of -1 is a missing value. ``declared`` says that the type was a categorical one. The
    column's ``name`` and the rows' ``positions`` are for errors. With ``faults``, rows are marked
    there instead of raising one.
    """

    values: pa.Array
    places: np.ndarray | None = None
    declared: bool = False
    name: str = ""
    positions: np.ndarray | None = None
    faults: np.ndarray | None = None

    @classmethod
    def of(
        cls,
        values: Any,
        name: str = "",
        positions: np.ndarray | None = None,
        kind: str | None = None,
        decimal: str | None = None,
        faults: np.ndarray | None = None,
    ) -> Self:
        """From a Series or an array. With a ``kind`` to read it as, nested values are refused."""
        places = None
        if isinstance(values.dtype, pd.CategoricalDtype):
            # Taking the values themselves would turn integers into floats beside a missing one.
            places, values = values.array.codes, values.array.categories
        array = _as_arrow(values, kind, decimal)
        if pa.types.is_dictionary(array.type):
            places = array.indices.cast(pa.int64()).fill_null(-1).to_numpy()
            array = array.dictionary
        if pa.types.is_string(array.type) or pa.types.is_string_view(array.type):
            array = array.cast(_TEXT)
        cells = cls(array, places, places is not None, name, positions, faults)
        if kind and pa.types.is_nested(array.type):
            template = _COMPLEX if values.dtype.kind == "c" else _HOLDS_NESTED
            cells.refuse(flags(array.is_valid()), template, None)
            return replace(cells, values=pa.nulls(len(array), _TEXT))
        return (
            replace(cells, values=pa.nulls(len(array), _TEXT))
            if array.null_count == len(array)
            else cells
        )

    @property
    def is_text(self) -> bool:
        return self.values.type == _TEXT

    def distinct(self) -> Self:
        """The same cells, with each value once, so that it is parsed once."""
        if self.places is not None or pa.types.is_nested(self.values.type):
            return self
        encoded = self.values.dictionary_encode()
        return replace(
            self, values=encoded.dictionary, places=encoded.indices.fill_null(-1).to_numpy()
        )

    def counts(self) -> np.ndarray:
        """The rows that have each of the distinct values."""
        assert self.places is not None
        return np.bincount(self.places.astype(np.intp) + 1, minlength=len(self.values) + 1)[1:]

    def spread(self, numbers: np.ndarray) -> np.ndarray:
        """From a number for each value to one for each row."""
        return numbers if self.places is None else np.append(numbers, np.nan).take(self.places)

    def refuse(self, faulty: np.ndarray, template: str, remedy: str | None) -> None:
        """Raise for the first row whose value is ``faulty``, if there is one."""
        if not faulty.any():
            return
        rows = faulty if self.places is None else np.append(faulty, False)[self.places]
        if self.faults is not None:
            self.faults[rows] = True
        elif rows.any():
            row = int(rows.argmax())
            value = self.values[row if self.places is None else int(self.places[row])].as_py()
            position = row if self.positions is None else int(self.positions[row])
            raise ReadingError(template, self.name, str(value), position, remedy)

    def _strings(self) -> pa.Array:
        values = self.values
        if self.is_text or pa.types.is_integer(values.type):
            return values.cast(_TEXT)
        if pa.types.is_floating(values.type):
            numbers = floats(values)
            values = pa.array(numbers, from_pandas=True)
            if not ((numbers != np.floor(numbers)) | (np.abs(numbers) > 2**53))[
                ~np.isnan(numbers)
            ].any():
                return values.cast(pa.int64()).cast(_TEXT)
        return pa.array([None if v is None else spelled(v) for v in values.to_pylist()], _TEXT)

    def spellings(self) -> pa.Array:
        """The values as categories are spelled."""
        return spellings_of(self._strings())

    def text(self, reading: Reading) -> pa.Array:
        """The values as trimmed text, with null for all that marks a missing number or date."""
        marks = [*spelling.MISSING, *spelling.PLACEHOLDERS, *reading.missing]
        return spelling.without(pc.utf8_trim_whitespace(self._strings()), marks)

    def kind(self, reading: Reading) -> str:
        """What these distinct values are. Text is what it spells, but codes stay categories."""
        given = self.values.type
        if pa.types.is_nested(given):
            return "ignore"
        if self.is_text:
            kind = self._spelled_kind(reading)
            return "category" if self.declared and kind == "number" else kind
        if pa.types.is_boolean(given):
            return "boolean"
        if is_number(given):
            return "category" if self.declared or _needs_every_digit(self.values) else "number"
        if pa.types.is_timestamp(given) or pa.types.is_date(given):
            return "date"
        return (
            "time"
            if pa.types.is_time(given)
            else "duration"
            if pa.types.is_duration(given)
            else "category"
        )

    def _spelled_kind(self, reading: Reading) -> str:
        text = self.text(reading)
        present = flags(text.is_valid()) & (self.counts() > 0)
        text, counts = text.filter(present), self.counts()[present]
        if not len(text):
            labels = spelling.without(self.spellings(), [*spelling.MISSING, *reading.missing])
            return "category" if len(labels.drop_null()) else "number"
        some, counts = text[:ENOUGH_VALUES], counts[:ENOUGH_VALUES]

        def share(fits: np.ndarray) -> float:
            return float(counts[fits].sum() / counts.sum())

        truths = ~np.isnan(spelling.parse_truths(some, ["true", "false"]))
        if truths.any() and (truths | matches(some, r"^[01](\.0)?$")).all():
            return "boolean"
        numbers = matches(some, "|".join(spelling.NUMBER.values()))
        if share(numbers) >= 0.5:
            return _number_or_code(text, numbers, share(numbers))
        if spelling.iso_dates(some) is not None:
            return "date"
        shares = {
            "date": share(np.logical_or(*DateText(some).fitting().values())),
            "time": share(~np.isnan(spelling.parse_times(some))),
            "duration": share(~np.isnan(spelling.parse_durations(some))),
        }
        kind = max(shares, key=shares.__getitem__)
        # Seasons (2011-12), versions (3.10.12) and scores (21:15) fit these kinds now and then.
        is_unmistakable = kind == "date" and share(matches(some, _FULL_DATE)) >= 0.5
        return kind if shares[kind] >= (0.5 if is_unmistakable else 0.95) else "category"


def _needs_every_digit(values: pa.Array) -> bool:
    """Whether these are identifiers so long that some would become the same float."""
    is_whole = pa.types.is_integer(values.type) or getattr(values.type, "scale", None) == 0
    return is_whole and len(np.unique(floats(values))) < len(values)


def _number_or_code(text: pa.Array, numbers: np.ndarray, share_of_rows: float) -> str:
    """For distinct text whose first values are mostly ``numbers``.

    If the column is taken as numbers, its other values will be errors.
    """
    some = text[: len(numbers)]
    if matches(some, r"[.,]\d*[1-9]")[numbers].mean() >= 0.5:
        return "number" if numbers.mean() >= 0.8 or len(some) <= 20 else "category"
    if matches(text, r"^0\d+$").any():
        return "category"
    if numbers.all():
        long = text.filter(matches(text, r"^-?\d{16,}$"))
        return "category" if len(np.unique(floats(long))) < len(long) else "number"
    # A few strays among numbers are mistakes. But "2", "3", "4" and "5 or more" are labels, and
    # so is a letter among digits, however rare.
    is_lone_word = (~numbers).sum() == 1 and not matches(some, r"^\pL$").any()
    among_many = numbers.mean() >= 0.9 and numbers.sum() > 20
    return "number" if among_many or (is_lone_word and share_of_rows >= 0.99) else "category"
