"""One pass over a CSV file: its text goes into Parquet, and each column shows what it holds.

A compressed file, or one with line breaks in quotes, can only be read from its start, and a
column's kind is not known before its end. Every later pass reads the Parquet copy in parallel.
"""

import csv
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from kfc_dask.io.store.locations import Location
from kfc_dask.io.tables.csv_header import Header, cells_of, find_header, split_lines
from kfc_dask.io.tables.odd_rows import OddRows
from kfc_dask.io.tables.spelling import MISSING, Evidence, without

_BLOCK_BYTES = 4 << 20
# Each column of a block has a fixed cost, so blocks grow with wider tables.
_COLUMNS_A_BLOCK = 128
_SPACED_ROWS = 8192


@dataclass(frozen=True)
class ReadOptions:
    """What the user says of a table where its text alone cannot."""

    encoding: str = "utf-8-sig"
    decimal: str | None = None
    dates: str | None = None
    missing: Sequence[str] = ()
    sep: str | None = None
    header_row: int | None = None


@dataclass(frozen=True)
class Staged:
    """A copied file: its columns' evidence, its row groups' sizes, and what to warn of."""

    separator: str
    evidence: dict[str, Evidence]
    groups: list[int]
    notes: list[str]


def _spaced(source: Location, header: Header, encoding: str) -> Iterator[list[pa.Array]]:
    """Arrow's reader cannot take a run of spaces as one separator."""
    width = len(header.names)
    with source.open("rt", encoding=encoding, newline="", compression="infer") as stream:
        reader = split_lines(islice(stream, header.lines, None), " ")
        rows = filter(any, (cells_of(row, " ", width) for row in reader))
        while batch := list(islice(rows, _SPACED_ROWS)):
            for row in batch:
                if len(row) != width:
                    raise csv.Error(f"Expected {width} columns, got {len(row)}: {row[:10]}")
            yield [pa.array(column, pa.string()) for column in zip(*batch, strict=True)]


def _delimited(source: Location, header: Header, encoding: str) -> Iterator[list[pa.Array]]:
    def skip_blank(row: pyarrow.csv.InvalidRow) -> str:
        return "error" if row.text.strip(f'{header.separator} \t"\x1a') else "skip"

    columns = list(map(str, range(len(header.names))))
    with source.open(compression="infer") as stream:
        reader = pyarrow.csv.open_csv(
            stream,
            pyarrow.csv.ReadOptions(
                use_threads=False,
                block_size=_BLOCK_BYTES * min(1 + len(columns) // _COLUMNS_A_BLOCK, 16),
                skip_rows=header.lines,
                column_names=columns,
                encoding=encoding,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=header.separator, newlines_in_values=True, invalid_row_handler=skip_blank
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(columns, pa.string())),
        )
        yield from (batch.columns for batch in reader)


def _batches(source: Location, header: Header, encoding: str) -> Iterator[list[pa.Array]]:
    for batch in (_spaced if header.separator == " " else _delimited)(source, header, encoding):
        cells = {
            n: pc.utf8_trim_whitespace(c) for n, c in zip(header.names, batch, strict=True) if n
        }
        blank = reduce(pc.and_, (pc.equal(column, "") for column in cells.values()))
        # Files joined end to end repeat their header.
        repeat = reduce(pc.and_, (pc.equal(column, name) for name, column in cells.items()))
        kept = pc.invert(pc.or_(blank, repeat))
        if kept.true_count:
            yield [column.filter(kept) for column in cells.values()]


def stage(
    source: Location, target: Location, wanted: Sequence[str], options: ReadOptions
) -> Staged:
    """Copy the named columns as text."""
    try:
        header = find_header(source, wanted, options.encoding, options.sep, options.header_row)
        found = {name: Evidence() for name in header.names if name}
        schema, groups, odd = pa.schema(dict.fromkeys(found, pa.string())), [], OddRows()
        missing = pa.array([*MISSING, *options.missing])
        with target.open("wb") as stream, pq.ParquetWriter(stream, schema) as writer:
            for columns in _batches(source, header, options.encoding):
                for evidence, column in zip(found.values(), columns, strict=True):
                    evidence.observe(without(column, missing), odd.rows, source.name)
                odd.observe(columns)
                groups.append(len(columns[0]))
                writer.write_table(pa.table(columns, schema), row_group_size=groups[-1])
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
    return Staged(header.separator, found, groups, [*odd.notes([*found.values()], source.name)])
