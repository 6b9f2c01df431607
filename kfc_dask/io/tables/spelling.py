"""Numbers and dates as they are spelled in text, and what a column of text shows of its kind."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

MISSING = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "\\N")
# Missing among numbers and dates, but a fair label in a column of text.
_PLACEHOLDERS = pa.array(
    ["None", "none", "na", "NAN", "Null", "NaT", "-", "--", "\u2013", "?", "."]
)
_SPACES = " '\u2019\u00a0\u202f"
_CURRENCY = r"\p{Sc}"


def _number_pattern(decimal: str, grouping: str) -> str:
    whole = rf"([1-9]\d{{0,2}}([{grouping}{_SPACES}]\d{{3}})+|\d+)"
    digits = rf"({whole}([{decimal}]\d*)?|[{decimal}]\d+)([eE][+-]?\d+)?"
    sign = "[+\u2212-]?"
    return rf"^{sign}({_CURRENCY} ?{sign})?({digits}|(?i:inf|infinity))[{_SPACES}]?[%{_CURRENCY}]?$"


_TIME = r"([T ,]+\d{1,2}:\d\d.*)?$"
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-zA-Z]*\.?"
_DAY, _PAST_12, _YEAR = r"\d{1,2}", r"(1[3-9]|[23]\d)", r"(\d{4}|\d\d)"
_NAMED = rf"({_DAY}\.?[ -]{_MONTH}[ ,-]+{_YEAR}|{_MONTH} {_DAY}(st|nd|rd|th)?,? \d{{4}})"
_YEAR_LAST = rf"^{_DAY}[./-]{_DAY}[./-]{_YEAR}{_TIME}"
_COMPACT = r"^\d{8}T\d{4}(\d\d(\.\d+)?)?(Z|[+-]\d\d(:?\d\d)?)?$"
_DATE = rf"^(\d{{4}}[./-]{_DAY}[./-]{_DAY}|{_NAMED}){_TIME}|{_YEAR_LAST}|{_COMPACT}"
_NUMBER = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}
_DATE_SIGNS = {
    "year last": _YEAR_LAST,
    "dmy": rf"^({_PAST_12}[/-]{_DAY}[/-]|{_DAY}\.{_DAY}\.){_YEAR}{_TIME}",
    "mdy": rf"^{_DAY}[/-]{_PAST_12}[/-]{_YEAR}{_TIME}",
}


def without(values: pa.Array, missing: pa.Array) -> pa.Array:
    return pc.if_else(pc.is_in(values, missing), None, values)


def count_values(cells: list[str]) -> int:
    """How many cells are numbers or dates."""
    pattern = "|".join([*_NUMBER.values(), _DATE])
    return pc.match_substring_regex(pa.array(cells, pa.string()), pattern).true_count


@dataclass
class Evidence:
    """How many of a column's values are numbers or dates, and examples of what decides how.

    ``examples`` maps a finding to the first value that shows it and where that stands. ``total``
    is the sum of one file's values, if they are plain numbers.
    """

    values: int = 0
    numbers: int = 0
    dates: int = 0
    examples: dict[str, str] = field(default_factory=dict)
    total: float = 0.0

    def __add__(self, later: "Evidence") -> "Evidence":
        counts = self.values + later.values, self.numbers + later.numbers, self.dates + later.dates
        return Evidence(*counts, later.examples | self.examples)

    def observe(self, values: pa.Array, first_row: int, file: str) -> None:
        values = without(values, _PLACEHOLDERS)

        def note(finding: str, flags: pa.Array) -> None:
            at = -1 if finding in self.examples else pc.index(flags, True).as_py()
            if at >= 0:
                place = f"data row {first_row + at + 1:,} of {file}"
                self.examples[finding] = f"{values[at].as_py()[:60]!r} in {place}"

        def matches(pattern: str) -> pa.Array:
            return pc.match_substring_regex(values, pattern)

        present = len(values) - values.null_count
        self.values += present
        plain = plain_numbers(values)
        self.total += np.nan if plain is None else pc.sum(plain, min_count=0).as_py()
        if plain is not None and (
            "." in self.examples or not pc.any(pc.match_substring(values, ".")).as_py()
        ):  # nothing to learn, so spare the patterns
            self.numbers += present
            return
        point, comma, date = matches(_NUMBER["."]), matches(_NUMBER[","]), matches(_DATE)
        number = pc.or_(point, comma)
        self.numbers += number.true_count
        self.dates += date.true_count
        note("no number", pc.invert(number))
        note("no date", pc.invert(date))
        note(".", pc.and_not(point, comma))
        note(",", pc.and_not(comma, point))
        for mark in ".,":
            note(f"either {mark}", pc.and_(pc.and_(point, comma), pc.match_substring(values, mark)))
        if date.true_count:
            for finding, pattern in _DATE_SIGNS.items():
                note(finding, matches(pattern))

    @property
    def kind(self) -> str:
        """What most of the values are."""
        if self.values and 2 * self.dates >= self.values:
            return "date"
        return "number" if self.values and 2 * self.numbers >= self.values else "text"


def plain_numbers(values: pa.Array) -> pa.Array | None:
    try:
        return pc.cast(values, pa.float64())
    except pa.ArrowInvalid:
        return None


def parse_numbers(values: pa.Array, decimal: str) -> np.ndarray:
    values = without(values, _PLACEHOLDERS)
    numbers = plain_numbers(values) if decimal == "." else None
    if numbers is None:
        grouping = "," if decimal == "." else "."
        bare = pc.replace_substring_regex(values, f"[{grouping}{_SPACES}{_CURRENCY}%]", "")
        bare = pc.replace_substring(pc.replace_substring(bare, ",", "."), "\u2212", "-")
        numbers = pc.divide(
            pc.cast(bare, pa.float64()), pc.if_else(pc.ends_with(values, "%"), 100, 1)
        )
    return numbers.to_numpy(zero_copy_only=False)


def parse_dates(values: pa.Array, day_first: bool) -> pd.Series:
    values = without(values, _PLACEHOLDERS)
    if day_first:  # pandas would also swap day and month after a leading year
        values = pc.replace_substring_regex(values, rf"^({_DAY})[./-]({_DAY})[./-]", r"\2/\1/")
    # pandas reads GMT+2 as POSIX does, as two hours behind.
    values = pc.replace_substring_regex(values, r"(?i) ?(?:GMT|UTC) ?([+-]\d)", r" \1")
    # Nanoseconds reach only to the year 2262.
    values = pc.replace_substring_regex(values, r"(:\d\d\.\d{6})\d+", r"\1")
    return pd.to_datetime(values.to_pandas(), format="mixed", utc=True).dt.as_unit("us")
