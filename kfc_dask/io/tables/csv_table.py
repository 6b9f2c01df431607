"""CSV files as a table of text. What the text means is for the schema to decide.

PyArrow parses the files. This module adds what it leaves to its caller: finding the separator and
the header, and noticing a spreadsheet's totals. A compressed file, or one with line breaks in
quotes, can only be read from its start, so each file is copied once into Parquet, which every
later pass reads in parallel.
"""

import csv
import logging
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, reduce
from itertools import islice
from typing import Any, NamedTuple

import dask
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from kfc_dask.arrays.execute import compute
from kfc_dask.arrays.inputs import block_rows
from kfc_dask.arrays.rows import Rows
from kfc_dask.io.store.locations import Location
from kfc_dask.io.tables.parquet import ParquetFile, parquet_rows
from kfc_dask.schema.names import folded, match_columns, positional_names
from kfc_dask.schema.spelling import count_values

logger = logging.getLogger("kfc_dask")

_SEPARATORS = ";\t|, "
_HEADER_WITHIN = 100
_LONGEST_LINE = 16 << 20
_BLOCK_BYTES = 4 << 20
# Each column of a block has a fixed cost, so blocks grow with wider tables.
_COLUMNS_A_BLOCK = 128
_SPACED_ROWS = 8192
_TOTAL = r"(?i)^((grand |sub-? ?)?totals?|sum|average|mean)\b[^,;]{0,20}$|^.{1,40} total$"
_SUMMED_COLUMNS = 32


@dataclass(frozen=True)
class ReadOptions:
    """What the user says of a file's layout. ``header_row`` counts from 1, and 0 means none."""

    encoding: str = "utf-8-sig"
    sep: str | None = None
    header_row: int | None = None


# The header.


@dataclass(frozen=True)
class _Line:
    """A row as one separator splits it. ``number`` is that of its last line, from 1."""

    separator: str
    number: int
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return list(filter(None, self.cells))

    @property
    def could_be_names(self) -> bool:
        """pandas numbers the columns that have no names; any other number is data."""
        numbered = len(self.filled) > 1 and self.filled == [*map(str, range(len(self.filled)))]
        return numbered or not count_values(self.filled)


class _Merit(NamedTuple):
    """How well a separator suits a file. Earlier fields decide first."""

    wanted_names: int
    has_them_in_a_full_row: bool
    gives_several_columns: bool
    is_not_space: bool  # names and values of other tables hold spaces too
    earliness: int
    width: int


class _Proposal(NamedTuple):
    merit: _Merit
    header: _Line
    is_sure: bool


def _split(lines: Iterable[str], separator: str) -> Any:
    """A ``csv.reader``, to which a run of spaces is one separator."""
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_LINE))
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _cells(row: list[str], separator: str, width: int = 0) -> list[str]:
    """The row without the empty cell that spaces at the end of a line make."""
    return row[:-1] if separator == " " and len(row) > width and not row[-1] else row


def _propose(lines: list[str], separator: str, wanted: set[str], is_given: bool) -> _Proposal:
    """The header that a separator gives: the first line if that ``is_given``."""
    reader = _split(lines, separator)
    rows = [
        _Line(separator, reader.line_num, [cell.strip() for cell in _cells(row, separator)])
        for row in reader
    ]
    rows = [row for row in rows if row.filled] or [_Line(separator, 0, [])]
    width = Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0][0]
    usual = Counter(len(row.filled) for row in reversed(rows)).most_common(1)[0][0]

    def is_full(row: _Line) -> bool:
        # A title fills few cells. A header may leave the first one, an index's, empty.
        rest = sum(map(bool, row.cells[1:]))
        return len(row.cells) == width and (usual == 1 or (rest > 0 and 2 * (rest + 1) > usual))

    def hits(row: _Line) -> int:
        is_title = separator == " " and not is_full(row)  # whose words are no names
        return 0 if is_title else len(wanted.intersection(map(folded, row.cells)))

    header = rows[0] if is_given else max(rows, key=lambda row: (hits(row), is_full(row)))
    above = [row for row in rows if row.number < header.number and is_full(row)]
    follows_data = any(2 * count_values(row.cells) > len(row.filled) for row in above)
    is_found = (hits(header) > 0 or header.could_be_names) and not follows_data
    is_sure = bool(header.filled) and (is_given or is_found)
    fits = is_sure and is_full(header)
    merit = _Merit(
        wanted_names=hits(header),
        has_them_in_a_full_row=fits and hits(header) > 0,
        gives_several_columns=fits and width > 1,
        is_not_space=separator != " ",
        earliness=-header.number,
        width=width,
    )
    return _Proposal(merit, header, is_sure)


def _find_header(source: Location, wanted: Sequence[str], options: ReadOptions) -> _Line:
    """The first row with the most of the wanted names, or else the first as wide as the table."""
    given = options.header_row
    skipped = max((given or 0) - 1, 0)
    with source.open("rt", encoding=options.encoding, newline="", compression="infer") as stream:
        every = iter(lambda: stream.readline(_LONGEST_LINE), "")
        lines = list(islice(every, skipped, skipped + _HEADER_WITHIN))
    names = set(map(folded, wanted))
    proposals = [
        _propose(lines, separator, names, is_given=given is not None)
        for separator in options.sep or _SEPARATORS
    ]
    _, header, is_sure = max(proposals, key=lambda proposal: proposal.merit)
    if given and not (is_sure and lines[0].strip()):
        raise ValueError(f"{source} has no names on line {given}, which --header-row gives.")
    if not is_sure:
        raise ValueError(
            f"{source} has no row of column names above its data. Give the header's line with "
            "--header-row, or --header-row 0 if there is none, and the separator with --sep."
        )
    if given == 0:
        return _Line(header.separator, 0, positional_names(len(header.cells)))
    for name, count in Counter(header.filled).items():
        if count > 1:
            raise ValueError(f"{source} has {count} columns called {name!r}: rename them.")
    return _Line(header.separator, skipped + header.number, header.cells)


# The rows.


def _spaced(source: Location, header: _Line, encoding: str) -> Iterator[list[pa.Array]]:
    """Arrow's reader cannot take a run of spaces as one separator."""
    width = len(header.cells)
    with source.open("rt", encoding=encoding, newline="", compression="infer") as stream:
        reader = _split(islice(stream, header.number, None), " ")
        rows = filter(any, (_cells(row, " ", width) for row in reader))
        while batch := list(islice(rows, _SPACED_ROWS)):
            for row in batch:
                if len(row) != width:
                    raise csv.Error(f"Expected {width} columns, got {len(row)}: {row[:10]}")
            yield [pa.array(column, pa.string()) for column in zip(*batch, strict=True)]


def _delimited(source: Location, header: _Line, encoding: str) -> Iterator[list[pa.Array]]:
    def skip_blank(row: pyarrow.csv.InvalidRow) -> str:
        return "error" if row.text.strip(f'{header.separator} \t"\x1a') else "skip"

    columns = list(map(str, range(len(header.cells))))
    with source.open(compression="infer") as stream:
        reader = pyarrow.csv.open_csv(
            stream,
            pyarrow.csv.ReadOptions(
                use_threads=False,
                block_size=_BLOCK_BYTES * min(1 + len(columns) // _COLUMNS_A_BLOCK, 16),
                skip_rows=header.number,
                column_names=columns,
                encoding=encoding,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=header.separator, newlines_in_values=True, invalid_row_handler=skip_blank
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(columns, pa.string())),
        )
        yield from (batch.columns for batch in reader)


def _batches(source: Location, header: _Line, encoding: str) -> Iterator[pa.Table]:
    """The named columns as text, without blank rows."""
    for batch in (_spaced if header.separator == " " else _delimited)(source, header, encoding):
        named = zip(header.cells, batch, strict=True)
        cells = {name: pc.utf8_trim_whitespace(column) for name, column in named if name}
        blank = reduce(pc.and_, (pc.equal(column, "") for column in cells.values()))
        # Files joined end to end repeat their header.
        repeat = reduce(pc.and_, (pc.equal(column, name) for name, column in cells.items()))
        if table := pa.table(cells).filter(pc.invert(pc.or_(blank, repeat))):
            yield table


class _OddRows:
    """Notices a spreadsheet's units and totals. They stay in the table, as each could be data."""

    def __init__(self, width: int) -> None:
        self.rows = 0
        self.first: list[list[str]] = []
        self.last: list[str] = []
        self.labelled: int | None = None
        self.sums = dict.fromkeys(range(min(width, _SUMMED_COLUMNS)), 0.0)

    def observe(self, table: pa.Table) -> None:
        self.first += [[*row.values()] for row in table[: 2 - len(self.first)].to_pylist()]
        self.last = [column[-1].as_py() for column in table.columns]
        if self.labelled is None:
            at = pc.index(pc.match_substring_regex(table[0], _TOTAL), True).as_py()
            self.labelled = self.rows + at + 1 if at >= 0 else None
        for at in list(self.sums):
            try:
                numbers = table[at].filter(pc.not_equal(table[at], "")).cast(pa.float64())
                self.sums[at] += pc.sum(numbers, min_count=0).as_py()
            except pa.ArrowInvalid:
                del self.sums[at]
        self.rows += len(table)

    def _starts_with_units(self) -> bool:
        above_values = [
            top for top, below in zip(*self.first, strict=True) if count_values([below])
        ]
        return any(above_values) and not count_values(above_values)

    def _ends_in_totals(self) -> bool:
        are_sums = []
        for at, total in self.sums.items():
            with suppress(ValueError):
                if value := float(self.last[at]):
                    are_sums.append(math.isclose(2 * value, total, rel_tol=1e-4))
        labels = pc.match_substring_regex(pa.array(self.last, pa.string()), _TOTAL)
        return labels.true_count > 0 or (self.rows > 3 and 2 * sum(are_sums) > len(are_sums))

    def found(self) -> dict[int, str]:
        """By data row, from 1, what it seems to hold."""
        if self.rows < 2:
            return {}
        found = {1: "units"} if self._starts_with_units() else {}
        if self.labelled:
            found[self.labelled] = "totals"
        return found | ({self.rows: "totals"} if self._ends_in_totals() else {})


@dataclass(frozen=True)
class _Copied:
    """A file's header, the sizes of its copy's row groups, and its rows that may be no data."""

    header: _Line
    groups: list[int]
    odd_rows: dict[int, str]


def _copy(source: Location, copy: Location, wanted: Sequence[str], options: ReadOptions) -> _Copied:
    try:
        header = _find_header(source, wanted, options)
        schema = pa.schema(dict.fromkeys(header.filled, pa.string()))
        groups, odd_rows = [], _OddRows(len(schema))
        with copy.open("wb") as stream, pq.ParquetWriter(stream, schema) as writer:
            for table in _batches(source, header, options.encoding):
                odd_rows.observe(table)
                groups.append(len(table))
                writer.write_table(table, row_group_size=len(table))
    except UnicodeError as error:
        raise ValueError(
            f"{source} is not {options.encoding} text ({error}). Name its encoding, such as "
            "--encoding cp1252 or --encoding utf-16."
        ) from None
    except (pa.ArrowInvalid, csv.Error, EOFError) as error:
        raise ValueError(
            f"{source} is not a whole table: {error}. If its layout was misjudged, pass --sep or "
            "--header-row."
        ) from None
    return _Copied(header, groups, odd_rows.found())


class CsvTable:
    """The files one below the other, with the columns of the first."""

    def __init__(
        self, files: list[Location], scratch: Location, wanted: Sequence[str], options: ReadOptions
    ) -> None:
        # The underscore hides a copy that a killed run leaves in a folder of tables.
        self.copies = {file: scratch / f"_{i}.parquet" for i, file in enumerate(files)}
        jobs = [
            dask.delayed(partial(_copy, file, copy, wanted, options))()
            for file, copy in self.copies.items()
        ]
        self.copied = dict(zip(files, compute(jobs, "reading CSV"), strict=True))
        self.scratch = scratch
        self.names = self.copied[files[0]].header.filled
        self.separators = frozenset(each.header.separator for each in self.copied.values())
        self.file_rows = {file: sum(each.groups) for file, each in self.copied.items()}
        for file, copied in self.copied.items():
            for row, what in copied.odd_rows.items():
                logger.warning(
                    f"Data row {row:,} of {file.name} looks like a row of {what}, but is read as "
                    "data. Delete it if it is none."
                )

    def read(self, columns: list[str], exact: bool = False) -> Rows:
        files = []
        for file, copied in self.copied.items():
            names = zip(columns, match_columns(columns, copied.header.filled, file), strict=True)
            files.append(ParquetFile(self.copies[file], copied.groups, dict(names)))
        schema = pa.schema(dict.fromkeys(columns, pa.string()))
        return parquet_rows(files, schema, block_rows(len(self.names)), self.scratch)
