"""One input column: what it is, and its values as numbers whatever type they arrive in."""

import datetime
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Self
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from kfc_dask.schema import spelling
from kfc_dask.schema.cells import ENOUGH_VALUES, Cells, is_number
from kfc_dask.schema.names import (
    UNKNOWN,
    Vocabulary,
    is_coded_missing,
    key_of,
    loosened,
    spelled,
)
from kfc_dask.schema.spelling import MISSING, DateText, Moments, Reading, flags, floats
from kfc_dask.state import stored

KINDS = ("number", "category", "date", "time", "duration", "boolean", "ignore")
DATE_PARTS = ("", " (month)", " (weekday)", " (hour)")

_EPOCH, _MICROSECOND = datetime.datetime(1970, 1, 1), datetime.timedelta(microseconds=1)
_SIMPLE_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?")
_SIMPLE_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d{1,6})?)?(Z|[+-]\d\d:\d\d)?)?")
_MANY_CATEGORIES = 10_000
_FUTURE_WORDS = {"due", "until", "expires", "expiry", "expiration", "matures", "maturity"}
_INFINITE = "Found infinity in the column {column!r}, first at {place}."
_TWO_WAYS = "The column {column!r} can be read in two ways, as with {value!r} at {place}."
_ROUNDED = (
    "The column {column!r} has the category {value} at {place} as a float, which has lost the "
    "last digits of so long an integer. Keep the column as integers or text."
)


@stored(
    "name",
    "column",
    "kind",
    "categories",
    "usual",
    "had_missing",
    "distinct",
    "whole",
    "is_sorted",
    "common",
)
@dataclass(frozen=True)
class Feature:
    """One column of the coded table.

    Attributes
    ----------
    name, column : str
        Its own name, and that of the input column that it comes from.
    kind : {"number", "category", "time"}
        A time is a date as days since 1970 on the local clock.
    categories : int
        How many the fit knew. Their codes count from 0, commonest first.
    usual : float
        The median, or the commonest code. It stands in for a missing value unless ``had_missing``.
    distinct : int
        The number of distinct values, estimated for numbers.
    whole, is_sorted : bool
        Whether all values are integers, and whether they rise with the order of the rows.
    common : list of str
        The spellings of the first few categories.
    """

    name: str
    column: str
    kind: str
    categories: int = 0
    usual: float = 0.0
    had_missing: bool = True
    distinct: int = 0
    whole: bool = False
    is_sorted: bool = False
    common: list[str] = field(default_factory=list)


@cache
def _time_zone(name: str) -> datetime.tzinfo:
    if name[0] in "+-":
        return datetime.datetime.strptime(name, "%z").tzinfo or datetime.UTC
    return ZoneInfo(name)


def _local_clock(utc: np.ndarray, zone: str) -> np.ndarray:
    moments = pd.DatetimeIndex(np.nan_to_num(utc).astype(np.int64).view("M8[us]"), tz="UTC")
    local = moments.tz_convert(_time_zone(zone)).tz_localize(None).to_numpy().view(np.int64)
    return np.where(np.isnan(utc), np.nan, local)


def _shown(fits: dict[str, np.ndarray]) -> str | None:
    """Of two ways to read values, the one that reads more of them; None if both read the same."""
    (first, by_first), (second, by_second) = fits.items()
    if (by_first == by_second).all():
        return None
    return first if by_first.sum() >= by_second.sum() else second


def _decimal_fits(text: pa.Array) -> dict[str, np.ndarray]:
    return {mark: spelling.matches(text, pattern) for mark, pattern in spelling.NUMBER.items()}


def last_year_for(years: np.ndarray, name: str) -> int:
    """The end of the hundred years in which years of two digits, such as these, are to lie.

    The years are kept together, by breaking the century at the longest run without any. They may
    reach some years into the future: none if the column is named for births, and many if for a
    date that falls due.
    """
    now, years = datetime.date.today().year, np.unique(years % 100).astype(int)
    gaps = np.diff(years, append=years[:1] + 100)
    if not len(years) or gaps.max() < 3:
        return now
    words = {word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", name)}
    is_birth = bool(words & {"born", "dob"}) or "birth" in name.lower()
    latest = now + (0 if is_birth else 50 if words & _FUTURE_WORDS else 15)
    span = 100 - gaps.max()
    end = latest - (latest - years[gaps.argmax()]) % 100
    return int(max(end + gaps.max() // 2, min(now, end - span + 99)))


@stored(
    "name",
    "kind",
    "reason",
    "decimal",
    "dates",
    "last_year",
    "short_years",
    "zone",
    "offsets",
    "parts",
    "in_seconds",
    "vocabulary",
    "merged",
)
@dataclass(frozen=True, eq=False)
class Column:
    """An input column, and all that decides how its values are read.

    Attributes
    ----------
    reason : str or None
        Why it is left out.
    decimal, dates : str or None
        The decimal mark and the order of dates, if its own text showed them.
    last_year : int
        The last that two digits can mean. ``short_years`` says that the fit met any.
    zone : str or None
        The time zone in which hours and weekdays are counted.
    offsets : list of float
        The minutes ahead of UTC that its text had. These tell a local clock, but not its zone.
    parts : list of int
        Which of ``DATE_PARTS`` are features. Other kinds have the first alone.
    in_seconds : bool
        A column of numbers takes durations, as seconds.
    merged : int
        How many spellings joined a category that differs in case alone.
    """

    name: str
    kind: str
    reason: str | None = None
    decimal: str | None = None
    dates: str | None = None
    last_year: int = 2068
    short_years: bool = False
    zone: str | None = None
    offsets: list[float] = field(default_factory=list)
    parts: list[int] = field(default_factory=lambda: [0])
    in_seconds: bool = False
    vocabulary: Vocabulary = field(default_factory=lambda: Vocabulary.of([]))
    merged: int = 0

    @property
    def used(self) -> bool:
        return self.reason is None

    # Deciding.

    @classmethod
    def inferred(
        cls, name: str, sample: pd.Series, reading: Reading, kind: str | None = None
    ) -> Self:
        """What a sample of the values shows. A ``kind`` that is given is taken as it is."""
        if kind == "ignore":
            return cls(name, kind, "is ignored, as was asked")
        cells = Cells.of(sample)
        cells = cells if pa.types.is_floating(cells.values.type) else cells.distinct()
        column = cls(name, kind or cells.kind(reading))
        if column.kind == "ignore":
            return replace(column, reason="holds lists or other nested values")
        column = column.spelled_as(cells, reading)
        if column.kind == "date":
            return column._with_calendar(cells, reading)
        return replace(column, in_seconds=pa.types.is_duration(cells.values.type))

    def spelled_as(self, cells: Cells, reading: Reading) -> Self:
        """With the decimal mark or the order of dates that the cells show, unless it has one."""
        if not cells.is_text or self.decimal or self.dates or self.kind not in ("number", "date"):
            return self
        text = cells.text(reading)
        if self.kind == "number":
            shown = _shown(_decimal_fits(text[:ENOUGH_VALUES])) or _shown(_decimal_fits(text))
            return replace(self, decimal=reading.decimal or shown)
        if spelling.iso_dates(text) is not None:
            return self
        return replace(self, dates=reading.dates or _shown(DateText(text).fitting()))

    def _with_calendar(self, cells: Cells, reading: Reading) -> Self:
        years = np.empty(0)
        moments = self._typed_moments(cells.values)
        if moments is None and (moments := spelling.iso_dates(text := cells.text(reading))) is None:
            dates = DateText(text)
            years, moments = dates.short_years, dates.moments(self.dates or "dmy", self.last_year)
        days = moments.local[~np.isnan(moments.local)].astype(np.int64).view("M8[us]")
        full_years = days.astype("M8[Y]").astype(np.int64) + 1970
        last_year = last_year_for(years if len(years) else full_years, self.name)
        if len(full_years) and not len(years):  # the century is known, so it only needs room
            last_year = int(np.clip(last_year, full_years.max(), full_years.max() + 50))
        zone, offsets = getattr(cells.values.type, "tz", None), []
        if zone is None and moments.offsets is not None:
            offsets = pd.Series(moments.offsets).value_counts().sort_index()
            hours, minutes = divmod(abs(int(usual := offsets.idxmax())), 60)
            zone = f"{'-' if usual < 0 else '+'}{hours:02}:{minutes:02}"
            offsets = list(offsets.index)
        return replace(
            self, last_year=last_year, short_years=len(years) > 0, zone=zone, offsets=offsets
        )

    # Reading a block.

    def read(self, values: Any, positions: np.ndarray, reading: Reading) -> np.ndarray:
        """A Series or an array as floats, with NaN for what is missing.

        A category is its code, a date local microseconds since 1970, a time of day hours, and a
        duration seconds. ``positions`` are the rows' numbers, for errors.
        """
        cells = Cells.of(values, self.name, positions, self.kind, self.decimal or reading.decimal)
        return self._read(cells, reading)

    def read_leniently(self, values: Any, reading: Reading) -> tuple[np.ndarray, int]:
        """What ``read`` gives for the rows that it can read, and the number of the others."""
        faults = np.zeros(len(values), bool)
        cells = Cells.of(
            values, self.name, None, self.kind, self.decimal or reading.decimal, faults
        )
        return self._read(cells, reading)[~faults], int(faults.sum())

    def _read(self, cells: Cells, reading: Reading) -> np.ndarray:
        if self.kind == "category":
            return self._codes(cells, reading)
        if self.kind == "date":
            cells, moments = self._moments(cells, reading)
            return cells.spread(self._in_own_zone(moments))
        if self.kind in ("time", "duration"):
            return self._seconds(cells, reading) / (3600 if self.kind == "time" else 1)
        return self._numbers(cells, reading)

    def instants(self, values: Any, positions: np.ndarray, reading: Reading) -> np.ndarray:
        """Dates as microseconds in UTC, which keep their order when the clocks go back."""
        cells, moments = self._moments(Cells.of(values, self.name, positions, "date"), reading)
        return cells.spread(moments.utc)

    def features_of(self, values: np.ndarray) -> list[np.ndarray]:
        """The coded columns for what ``read`` gave."""
        if self.kind != "date":
            return [values]
        missing = np.isnan(values)
        hours = np.where(missing, 0, values).astype(np.int64) // 3_600_000_000
        makers: list[Callable[[], np.ndarray]] = [
            lambda: values / 1e6 / 86_400,
            lambda: (hours // 24).view("M8[D]").astype("M8[M]").view(np.int64) % 12 + 1,
            lambda: (hours // 24 + 3) % 7,
            lambda: hours % 24,
        ]
        return [np.where(missing, np.nan, makers[part]()) for part in self.parts]

    def _refuse_unread(self, cells: Cells, given: pa.Array, numbers: np.ndarray) -> None:
        expected = {"time": "times of day"}.get(self.kind, f"{self.kind}s")
        template = (
            f"The column {{column!r}} should hold {expected}, but has {{value!r}} at {{place}}."
        )
        cells.refuse(flags(given.is_valid()) & np.isnan(numbers), template, "value")

    def _numbers(self, cells: Cells, reading: Reading) -> np.ndarray:
        given, decimal = cells.values, self.decimal or reading.decimal
        if is_number(given.type):
            # Arrow's own cast of a decimal is not always the nearest float.
            numbers = floats(given.cast(pa.string()) if pa.types.is_decimal(given.type) else given)
        elif self.in_seconds and pa.types.is_duration(given.type):
            return self._seconds(cells, reading)
        else:
            numbers, decimal = self._parsed_numbers(cells, reading)
        if codes := reading.missing_numbers(decimal):
            numbers = np.where(np.isin(numbers, codes), np.nan, numbers)
        cells.refuse(np.isinf(numbers), _INFINITE, None)
        if self.kind == "boolean":
            self._refuse_unread(
                cells,
                pa.array(numbers, from_pandas=True),
                np.where((numbers == 0) | (numbers == 1), numbers, np.nan),
            )
        return cells.spread(numbers)

    def _parsed_numbers(self, cells: Cells, reading: Reading) -> tuple[np.ndarray, str | None]:
        text = cells.text(reading)
        decimal = self.decimal or reading.decimal
        is_point_safe = decimal == "." or not (decimal or reading.semicolons)
        if is_point_safe and (numbers := spelling.plain_numbers(text)) is not None:
            return numbers, decimal
        if not (decimal := decimal or _shown(_decimal_fits(text))):
            unsure = spelling.matches(text, "[.,]" if reading.semicolons else ",")
            cells.refuse(unsure & _decimal_fits(text)["."], _TWO_WAYS, "decimal")
        numbers = spelling.parse_numbers(text, decimal or ".")
        if (unread := flags(text.is_valid()) & np.isnan(numbers)).any():
            words = spelling.TRUTH if self.kind == "boolean" else ["true", "false"]
            numbers = np.where(unread, spelling.parse_truths(text, words), numbers)
            other = unread & _decimal_fits(text)["." if decimal == "," else ","]
            cells.refuse(other, _other_spelling(f"the decimal mark {decimal!r}"), "decimal")
            self._refuse_unread(cells, text, numbers)
        return numbers, decimal

    def _seconds(self, cells: Cells, reading: Reading) -> np.ndarray:
        given = cells.values
        if pa.types.is_duration(given.type) or pa.types.is_time(given.type):
            ticks = given.cast(pa.int64() if given.type.bit_width == 64 else pa.int32())
            return cells.spread(
                floats(ticks) / {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}[given.type.unit]
            )
        text = (cells := cells.distinct()).text(reading)
        parse = spelling.parse_times if self.kind == "time" else spelling.parse_durations
        # A plain number has no unit, even if it looks like the time 1.30.
        seconds = parse(text) if cells.is_text else np.full(len(text), np.nan)
        self._refuse_unread(cells, text, seconds)
        return cells.spread(seconds)

    @staticmethod
    def _typed_moments(given: pa.Array) -> Moments | None:
        if not (pa.types.is_timestamp(given.type) or pa.types.is_date(given.type)):
            return None
        utc = spelling.microseconds(given)
        zone = getattr(given.type, "tz", None)
        if zone is None:
            return Moments(utc)
        local = _local_clock(utc, zone)
        return Moments(local, np.round((local - utc) / 60e6))

    def _moments(self, cells: Cells, reading: Reading) -> tuple[Cells, Moments]:
        moments = self._typed_moments(cells.values) or spelling.iso_dates(cells.text(reading))
        if moments:
            return cells, moments
        dates = DateText(text := (cells := cells.distinct()).text(reading))
        if not (order := self.dates or reading.dates or _shown(dates.fitting())):
            cells.refuse(dates.needs_order & dates.fitting()["dmy"], _TWO_WAYS, "dates")
        moments = dates.moments(order or "dmy", self.last_year)
        if (unread := flags(text.is_valid()) & np.isnan(moments.local)).any():
            other = unread & np.logical_or(*dates.fitting().values())
            cells.refuse(other, _other_spelling(f"the order {order!r}"), "dates")
            self._refuse_unread(cells, text, moments.local)
        return cells, moments

    def _is_local(self, offset: float) -> bool:
        """Whether a time with this offset is on the fit's clock, which may go to summer time."""
        near = offset != 0 and any(own != 0 and abs(offset - own) <= 60 for own in self.offsets)
        return near or offset in self.offsets

    def _in_own_zone(self, moments: Moments) -> np.ndarray:
        if self.zone is None or moments.offsets is None:
            return moments.local
        local = [offset for offset in pd.unique(moments.offsets) if self._is_local(offset)]
        as_written = np.isnan(moments.offsets) | np.isin(moments.offsets, local)
        return np.where(as_written, moments.local, _local_clock(moments.utc, self.zone))

    def _codes(self, cells: Cells, reading: Reading) -> np.ndarray:
        # With very many categories, the distinct values cost as much again as finding them. So
        # those that are spelled just as in the fit are looked up at once.
        is_large = cells.places is None and _MANY_CATEGORIES < len(self.vocabulary) <= len(
            cells.values
        )
        if not (is_large and cells.is_text) or reading.missing:
            return self._codes_of_distinct(cells.distinct(), reading)
        codes = floats(pc.index_in(cells.values, self.vocabulary.spellings)).copy()
        others = np.isnan(codes)
        codes[others] = self._codes_of_distinct(
            Cells(cells.values.filter(others)).distinct(), reading
        )
        return codes

    def _codes_of_distinct(self, cells: Cells, reading: Reading) -> np.ndarray:
        spellings = self.spellings(cells)
        codes = self.vocabulary.codes(spellings)
        marks = flags(pc.is_in(spellings, pa.array(MISSING, spellings.type)))
        codes[marks & (codes >= UNKNOWN) | is_coded_missing(spellings, reading.missing)] = np.nan
        return cells.spread(codes)

    @staticmethod
    def spellings(cells: Cells) -> pa.Array:
        """The cells as categories, blank where they are null."""
        if pa.types.is_floating(cells.values.type):
            cells.refuse(np.abs(floats(cells.values)) > 2**53, _ROUNDED, None)
        return cells.spellings().fill_null("")

    # Reading one value, for serving.

    def shortcut(self, reading: Reading) -> Callable[[Any], Any]:
        """A function from a value that is not None to what ``read`` and ``features_of`` give.

        It knows the usual types and spellings, and returns None to leave the rest to ``read``.
        """
        if self.kind == "category":
            return self._category_shortcut(reading)
        if self.kind in ("number", "boolean"):
            return self._number_shortcut(reading)
        if reading.missing and self.kind == "date":
            return lambda value: None if value in reading.missing else self._date_parts(value)
        return self._date_parts if self.kind == "date" else self._one_span

    def _number_shortcut(self, reading: Reading) -> Callable[[Any], float | None]:
        decimal = self.decimal or reading.decimal
        is_boolean = self.kind == "boolean"
        special = {*reading.missing_numbers(decimal), math.inf, -math.inf}
        takes_text = decimal != "," and not reading.semicolons

        def number(value: Any) -> float | None:
            if not isinstance(value, float | int | np.floating | np.bool_) and not (
                type(value) in (np.int64, np.int32)
                or (takes_text and isinstance(value, str) and _SIMPLE_NUMBER.fullmatch(value))
            ):
                return None
            value = float(value)
            return None if value in special or (is_boolean and value not in (0, 1)) else value

        return number

    def _category_shortcut(self, reading: Reading) -> Callable[[Any], float | None]:
        missing = {loosened(key_of(code)) for code in reading.missing}
        code_of = self.vocabulary.code

        def code(value: Any) -> float | None:
            if not isinstance(value, str):
                is_exact = isinstance(value, float) and abs(value) <= 2**53
                if not (is_exact or isinstance(value, int | np.int64)):
                    return None
                value = spelled(value)
            if not (key := key_of(value)) or (missing and loosened(key) in missing):
                return math.nan
            found = code_of(key)
            return math.nan if found >= UNKNOWN and value.strip() in MISSING else found

        return code

    def _date_parts(self, value: Any) -> list[float] | None:
        if isinstance(value, str) and _SIMPLE_DATE.fullmatch(value):
            try:
                value = datetime.datetime.fromisoformat(value)
            except ValueError:
                return None
        elif type(value) is datetime.date:
            value = datetime.datetime.combine(value, datetime.time())
        elif type(value) is pd.Timestamp and not value.nanosecond:
            value = value.to_pydatetime()
        if type(value) is not datetime.datetime:
            return None
        if (offset := value.utcoffset()) is not None:
            if self.zone and not self._is_local(offset.total_seconds() / 60):
                value = value.astimezone(_time_zone(self.zone))
            value = value.replace(tzinfo=None)
        days = (value - _EPOCH) // _MICROSECOND / 1e6 / 86_400
        parts = days, value.month, value.weekday(), value.hour
        return [parts[part] for part in self.parts]

    def _one_span(self, value: Any) -> float | None:
        if self.kind == "duration" and isinstance(value, datetime.timedelta):
            return value / _MICROSECOND / 1e6
        if self.kind == "time" and isinstance(value, datetime.time) and not value.microsecond:
            return (3600 * value.hour + 60 * value.minute + value.second) / 3600
        return None


def _other_spelling(way: str) -> str:
    return (
        f"The column {{column!r}} is read with {way}, which does not fit {{value!r}} at {{place}}: "
        "it mixes two spellings, or differs from the one that was asked for or fitted."
    )
