"""A CSV file's separator and row of names: as the user gives them, or as its first lines show."""

import csv
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from kfc_dask.io.store.locations import Location
from kfc_dask.io.tables.spelling import count_values
from kfc_dask.schema.names import folded, positional_names

_SEPARATORS = ";\t|, "
_HEADER_WITHIN = 100
_LONGEST_LINE = 16 << 20


@dataclass(frozen=True)
class Header:
    separator: str
    lines: int  # up to and including the header
    names: list[str]


def split_lines(lines: Iterable[str], separator: str) -> Any:
    """A ``csv.reader``, to which a run of spaces is one separator."""
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_LINE))
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def cells_of(row: list[str], separator: str, width: int = 0) -> list[str]:
    """Without the empty cell that spaces at the end of a line make."""
    return row[:-1] if separator == " " and len(row) > width and not row[-1] else row


def _filled(row: Header) -> int:
    return sum(map(bool, row.names))


def _is_names(row: Header) -> bool:
    """pandas numbers the columns that have no names; any other number is data."""
    names = list(filter(None, row.names))
    return not count_values(names) or (len(names) > 1 and names == [*map(str, range(len(names)))])


def _proposal(
    lines: list[str], separator: str, sought: set[str], skipped: int, fixed: bool
) -> tuple[tuple[int, ...], Header, bool]:
    """How well a separator fits, the header that it gives, and whether that is beyond doubt."""
    reader = split_lines(lines, separator)
    rows = [
        Header(separator, skipped + reader.line_num, [c.strip() for c in cells_of(row, separator)])
        for row in reader
    ]
    rows = [row for row in rows if any(row.names)] or [Header(separator, 0, [])]
    width = Counter(len(row.names) for row in reversed(rows)).most_common(1)[0][0]
    usual = Counter(map(_filled, reversed(rows))).most_common(1)[0][0]

    def is_full(row: Header) -> bool:
        # A title fills few cells. A header may leave the first one, an index's, empty.
        rest = sum(map(bool, row.names[1:]))
        return len(row.names) == width and (usual == 1 or (rest > 0 and 2 * (rest + 1) > usual))

    def hits(row: Header) -> int:
        counts = separator != " " or is_full(row)  # a title's words are no names
        return len(sought.intersection(map(folded, row.names))) if sought and counts else 0

    header = rows[0] if fixed else max(rows, key=lambda row: (hits(row), is_full(row)))
    above = (row for row in rows if row.lines < header.lines and is_full(row))
    sure = any(header.names) and (
        fixed
        or (
            (hits(header) > 0 or _is_names(header))
            and not any(2 * count_values(row.names) > _filled(row) for row in above)
        )
    )
    fits = is_full(header) and sure
    splits = fits and width > 1
    # Spaces come last, since names and values of other tables hold them too.
    merit = hits(header), hits(header) > 0 and fits, splits, separator != " ", -header.lines, width
    return merit, header, sure


def find_header(
    source: Location, wanted: Sequence[str], encoding: str, separator: str | None, line: int | None
) -> Header:
    """The first row with the most of the wanted names, or else the first as wide as the table.

    ``line`` counts from 1, and is 0 for a file without a header.
    """
    skipped = max((line or 0) - 1, 0)
    with source.open("rt", encoding=encoding, newline="", compression="infer") as stream:
        every = iter(lambda: stream.readline(_LONGEST_LINE), "")
        lines = list(islice(every, skipped, skipped + _HEADER_WITHIN))
    sought = set(map(folded, wanted))
    proposals = [
        _proposal(lines, mark, sought, skipped, line is not None)
        for mark in separator or _SEPARATORS
    ]
    _, header, sure = max(proposals, key=lambda proposal: proposal[0])
    if line and not (sure and lines[0].strip()):
        raise ValueError(f"{source} has no names on line {line}, which --header-row gives.")
    if not sure:
        raise ValueError(
            f"{source} has no row of column names above its data. Give the header's line with "
            "--header-row, or --header-row 0 if there is none, and the separator with --sep."
        )
    if line == 0:
        return Header(header.separator, 0, positional_names(len(header.names)))
    for name, count in Counter(filter(None, header.names)).items():
        if count > 1:
            raise ValueError(f"{source} has {count} columns called {name!r}: rename them.")
    return header
