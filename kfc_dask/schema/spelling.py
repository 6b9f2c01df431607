"""Numbers, dates, times and missing values as text spells them.

Each parser takes trimmed text in which missing values are null, and gives NaN for what it cannot
read. The caller knows the column and the rows, and so raises the error.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from kfc_dask.state import stored

MISSING = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "\\N", "<NA>")
# Missing among numbers and dates, but a fair label in a column of categories.
PLACEHOLDERS = ("None", "none", "na", "NAN", "Null", "NaT", "-", "--", "\u2013", "?", ".")
TRUTH = dict.fromkeys(["true", "t", "yes", "y"], 1.0) | dict.fromkeys(
    ["false", "f", "no", "n"], 0.0
)
MICROSECONDS_A_DAY = 86_400_000_000

_SPACES = " '\u2019\u00a0\u202f"
_CURRENCY = r"\p{Sc}"


def _number_pattern(decimal: str, grouping: str) -> str:
    whole = rf"([1-9]\d{{0,2}}([{grouping}{_SPACES}]\d{{3}})+|\d+)"
    digits = rf"({whole}([{decimal}]\d*)?|[{decimal}]\d+)([eE][+-]?\d+)?"
    sign = "[+\u2212-]?"
    return rf"^{sign}({_CURRENCY} ?{sign})?({digits}|(?i:inf|infinity))[{_SPACES}]?[%{_CURRENCY}]?$"


NUMBER = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}

# These patterns are for text in lower case.
_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_MONTH_NAME = rf"(?P<name>{'|'.join(_MONTHS)})[a-z]*\.?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_YEAR, _DAY = r"(?P<year>\d{4}|\d\d)", r"(?P<day>\d{1,2})"
_SECOND = r"(?P<second>\d\d(?:\.\d+)?)"
_CLOCK = rf"(?P<hour>\d{{1,2}})[:.](?P<minute>\d\d)(?:[:.]{_SECOND})?\s?(?P<half>[ap]m)?"
_ZONE = r" ?(?P<utc>z|utc|gmt)? ?(?:(?P<sign>[+-])(?P<ahead>\d{1,2}):?(?P<ahead_minutes>\d\d)?)?"
_THEN_CLOCK = rf"(?:[t ,]+{_CLOCK}{_ZONE})?$"
_DATE_FORMS = (
    rf"^(?P<year>\d{{4}})[./-](?P<month>\d{{1,2}})[./-]{_DAY}{_THEN_CLOCK}",
    rf"^(?P<first>\d{{1,2}})[./-](?P<middle>\d{{1,2}})[./-]{_YEAR}{_THEN_CLOCK}",
    rf"^{_WEEKDAY}{_DAY}\.?[ /-]?{_MONTH_NAME}[ ,/-]*{_YEAR}{_THEN_CLOCK}",
    rf"^{_WEEKDAY}{_MONTH_NAME} {_DAY}(?:st|nd|rd|th)?,? (?P<year>\d{{4}}){_THEN_CLOCK}",
    rf"^(?P<year>\d{{4}})(?P<month>\d\d)(?P<day>\d\d)"
    rf"(?:t(?P<hour>\d\d)(?P<minute>\d\d){_SECOND}?{_ZONE})?$",
    r"^(?P<year>\d{4})-(?P<month>\d\d)$",
    r"^(?P<year>\d{4})-?q(?P<quarter>[1-4])$",
)
_DATE = "|".join(_DATE_FORMS)
_ISO_OFFSET = r"(Z|[+-]\d\d(:?\d\d)?)$"
_DURATION = (
    r"^(-?\d+ days?(,? \+?\d+:\d\d:\d\d(\.\d+)?)?|-?\d+:\d\d:\d\d(\.\d+)?|-?p[\d.wdthms]+[wdhms])$"
)


@stored("decimal", "dates", "missing")
@dataclass(frozen=True)
class Reading:
    """How a table's text is read. What is None is left to the values to show.

    Attributes
    ----------
    decimal : {".", ","} or None
    dates : {"dmy", "mdy"} or None
        The order in a date such as 01/02/2024.
    missing : tuple of str
        Codes for a missing value beyond the usual marks. A number matches by its value.
    semicolons : bool
        The text comes from a file with semicolons, where 1.234 may well be over a thousand. This
        describes one file, and is not saved.
    """

    decimal: str | None = None
    dates: str | None = None
    missing: tuple[str, ...] = ()
    semicolons: bool = False

    def completed(self, columns: Iterable[Any]) -> Self:
        """With each open field set to what the columns showed, if they agree."""
        columns = list(columns)
        found: dict[str, Any] = {}
        for option in ("decimal", "dates"):
            shown = {getattr(column, option) for column in columns} - {None}
            found[option] = getattr(self, option) or (shown.pop() if len(shown) == 1 else None)
        return replace(self, **found)

    def missing_numbers(self, decimal: str | None) -> list[float]:
        """The values of those codes that are numbers."""
        numbers = []
        for code in self.missing:
            with suppress(ValueError):
                numbers.append(float(code.replace(",", ".") if decimal == "," else code))
        return numbers


_ADVICE = {
    "value": " Correct that value, or pass columns={{{column!r}: 'category'}} if these are labels.",
    "decimal": " Convert the column to numbers first.",
    "dates": " Convert the column with pandas.to_datetime first.",
    None: "",
}


class ReadingError(ValueError):
    """A value that cannot be read. ``row`` counts from 0.

    ``template`` has the fields column, value and place. ``remedy`` says what would help: another
    ``"value"``, naming the ``"decimal"`` mark or the order of ``"dates"``, or None.
    """

    def __init__(self, template: str, column: str, value: str, row: int, remedy: str | None):
        super().__init__(template, column, value, row, remedy)
        self.template, self.column, self.value = template, column, value
        self.row, self.remedy = row, remedy

    def sentence(self, place: str) -> str:
        """What is wrong, with the row called ``place``."""
        return self.template.format(column=self.column, value=self.value[:60], place=place)

    def __str__(self) -> str:
        return self.sentence(f"row {self.row}") + _ADVICE[self.remedy].format(column=self.column)


def flags(mask: pa.Array) -> np.ndarray:
    """Arrow's booleans in NumPy, with null as False."""
    return mask.fill_null(False).to_numpy(zero_copy_only=False)


def floats(values: pa.Array) -> np.ndarray:
    return values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def matches(text: pa.Array, pattern: str) -> np.ndarray:
    return flags(pc.match_substring_regex(text, pattern))


def without(text: pa.Array, marks: Iterable[str]) -> pa.Array:
    marked = pc.is_in(text, pa.array(marks, text.type))
    return pc.if_else(marked, None, text) if marked.true_count else text


def count_values(cells: list[str]) -> int:
    """How many cells are numbers or dates."""
    text = pc.utf8_lower(pa.array(cells, pa.string()))
    return int(matches(text, "|".join([*NUMBER.values(), _DATE])).sum())


def _cast(text: pa.Array, kind: pa.DataType) -> pa.Array | None:
    """Arrow's own parsing, or None if any value is beyond it."""
    try:
        text[:32].cast(kind)  # failing on every row of a long column is slow
        return text.cast(kind)
    except pa.ArrowInvalid:
        return None


def plain_numbers(text: pa.Array) -> np.ndarray | None:
    """The values if all are spelled like -1234.5, which takes no pattern to read."""
    numbers = _cast(text, pa.float64())
    return None if numbers is None else floats(numbers)


def parse_numbers(text: pa.Array, decimal: str) -> np.ndarray:
    """Also with thousands marks, a currency or a percent sign."""
    if decimal == "." or not pc.match_substring(text, ".").true_count:
        pointed = text if decimal == "." else pc.replace_substring(text, ",", ".")
        if (numbers := plain_numbers(pointed)) is not None:
            return numbers
    text = pc.if_else(pc.match_substring_regex(text, NUMBER[decimal]), text, None)
    grouping = "," if decimal == "." else "."
    bare = pc.replace_substring_regex(text, f"[{grouping}{_SPACES}{_CURRENCY}%+]", "")
    bare = pc.replace_substring(pc.replace_substring(bare, ",", "."), "\u2212", "-")
    bare = pc.if_else(pc.starts_with(bare, "--"), None, bare)
    return floats(bare) / np.where(flags(pc.ends_with(text, "%")), 100, 1)


def parse_truths(text: pa.Array, words: Iterable[str] = TRUTH) -> np.ndarray:
    words = list(words)
    places = pc.index_in(pc.utf8_lower(text), pa.array(words, text.type)).fill_null(-1)
    return np.array([*map(TRUTH.get, words), np.nan])[places.to_numpy()]


def _fields(text: pa.Array, forms: Iterable[str]) -> dict[str, np.ndarray]:
    """The named groups of the first form that each value fits, as numbers. The rest are NaN."""
    names = "year quarter month name day first middle short_year"
    names += " hour minute second half utc sign ahead ahead_minutes"
    found = {name: np.full(len(text), np.nan) for name in names.split()}
    words = {"name": _MONTHS, "half": ["am", "pm"], "utc": ["z", "utc", "gmt"], "sign": ["-", "+"]}
    left = np.flatnonzero(flags(text.is_valid()))
    text = pc.utf8_lower(text.drop_null())
    for form in forms:
        if not len(left):
            break
        groups = pc.extract_regex(text, form)
        fits = flags(groups.is_valid())
        groups = groups.drop_null()
        for name in groups.type.names:
            group = groups.field(name)
            if name in words:
                values = pc.index_in(group, pa.array(words[name], group.type))
            else:
                values = without(group, [""])
            found[name][left[fits]] = floats(values)
            if name == "year":
                found["short_year"][left[fits]] = flags(pc.equal(pc.utf8_length(group), 2))
        left, text = left[~fits], text.filter(~fits)
    return found


def _seconds_of_day(fields: dict[str, np.ndarray]) -> np.ndarray:
    hour, minute, second = (np.nan_to_num(fields[name]) for name in ("hour", "minute", "second"))
    half = fields["half"]
    seconds = 3600 * np.where(np.isnan(half), hour, hour % 12 + 12 * half) + 60 * minute + second
    valid = (minute < 60) & (second < 61) & (seconds <= 86_400) & (np.isnan(half) | (hour <= 12))
    return np.where(valid, seconds, np.nan)


@dataclass(frozen=True)
class Moments:
    """Microseconds since 1970 on the local clock, and the minutes that it is ahead of UTC.

    ``offsets`` is NaN for a time without a zone, and None if no time has one.
    """

    local: np.ndarray
    offsets: np.ndarray | None = None

    @property
    def utc(self) -> np.ndarray:
        return (
            self.local if self.offsets is None else self.local - 60e6 * np.nan_to_num(self.offsets)
        )


def microseconds(moments: pa.Array) -> np.ndarray:
    """Of timestamps or dates since 1970 in UTC."""
    zone = getattr(moments.type, "tz", None)
    return floats(moments.cast(pa.timestamp("us", zone), safe=False).cast(pa.int64()))


def iso_dates(text: pa.Array) -> Moments | None:
    """The values if all are in ISO 8601, which takes no pattern to read."""
    if (naive := _cast(text, pa.timestamp("us"))) is not None:
        return Moments(microseconds(naive))
    if (zoned := _cast(text, pa.timestamp("us", "UTC"))) is None:
        return None
    local = microseconds(pc.replace_substring_regex(text, _ISO_OFFSET, ""))
    return Moments(local, np.round((local - microseconds(zoned)) / 60e6))


class DateText:
    """Dates taken apart, before the order of day and month and the century are chosen."""

    def __init__(self, text: pa.Array) -> None:
        self.text, self.fields = text, _fields(text, _DATE_FORMS)

    def fitting(self) -> dict[str, np.ndarray]:
        """For each order, the values that it makes a date of. Dots always have the day first."""
        fits = {order: ~np.isnan(self.moments(order, 2099).local) for order in ("dmy", "mdy")}
        fits["mdy"] &= ~(fits["dmy"] & matches(self.text, r"^\d{1,2}\.\d"))
        return fits

    @property
    def needs_order(self) -> np.ndarray:
        return np.abs(self.fields["first"] - self.fields["middle"]) > 0

    @property
    def short_years(self) -> np.ndarray:
        return self.fields["year"][self.fields["short_year"] == 1]

    def moments(self, order: str, last_year: int) -> Moments:
        """A year of two digits is the latest such year up to ``last_year``."""
        fields = self.fields
        day, month = fields["first"], fields["middle"]
        day, month = (day, month) if order == "dmy" else (month, day)
        month = np.fmax.reduce(
            [month, fields["month"], fields["name"] + 1, 3 * fields["quarter"] - 2]
        )
        day = np.nan_to_num(np.fmax(day, fields["day"]), nan=1)
        year = fields["year"]
        year = np.where(fields["short_year"] == 1, last_year - (last_year - year) % 100, year)
        months = np.nan_to_num(12 * (year - 1970) + month - 1).astype(np.int64).astype("M8[M]")
        following = months + np.timedelta64(1, "M")
        start, stop = (each.astype("M8[D]").astype(np.int64) for each in (months, following))
        valid = (month >= 1) & (month <= 12) & (day >= 1) & (start + day <= stop)
        days = np.where(valid, start + day - 1, np.nan)
        local = days * MICROSECONDS_A_DAY + np.round(1e6 * _seconds_of_day(fields))
        ahead = 60 * fields["ahead"] + np.nan_to_num(fields["ahead_minutes"])
        offsets = (2 * fields["sign"] - 1) * ahead
        offsets[np.isnan(offsets) & ~np.isnan(fields["utc"])] = 0
        return Moments(local, None if np.isnan(offsets).all() else offsets)


def parse_times(text: pa.Array) -> np.ndarray:
    """Times of day, as seconds since midnight."""
    fields = _fields(text, [f"^{_CLOCK}$"])
    return np.where(np.isnan(fields["hour"]), np.nan, _seconds_of_day(fields))


def parse_durations(text: pa.Array) -> np.ndarray:
    """Spellings such as ``2 days 03:00:00``, ``27:00:00`` and ``PT27H``, as seconds."""
    text = pc.if_else(pc.match_substring_regex(text, _DURATION, ignore_case=True), text, None)
    spans = pd.to_timedelta(text.to_pandas(), errors="coerce")
    return spans.dt.total_seconds().to_numpy(np.float64)
