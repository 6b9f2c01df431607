"""One pass over a CSV file: its text goes into Parquet, and each column shows what it holds.

A compressed file, or one with line breaks in quotes, can only be read from its start, and a
column's kind is not known before its end. Every later pass reads the Parquet copy in parallel.
"""

import csv
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from kfc_dask.store.locations import Location
from kfc_dask.tables.names import folded
from kfc_dask.tables.spelling import MISSING, Evidence, without

_SEPARATORS = ";\t|,"
_HEADER_WITHIN = 100
_BLOCK_BYTES = 4 << 20


@dataclass(frozen=True)
class ReadOptions:
    """What the user says of a table where its text alone cannot."""

    encoding: str = "utf-8-sig"
    decimal: str | None = None
    dates: str | None = None
    missing: Sequence[str] = ()


@dataclass(frozen=True)
class Header:
    separator: str
    lines: int  # up to and including the header
    names: list[str]


def find_header(source: Location, wanted: Sequence[str], encoding: str) -> Header:
    """The first row that has the most of the wanted names, and then the most names at all."""
    with source.open("rt", encoding=encoding, newline="", compression="infer") as stream:
        lines = list(islice(iter(lambda: stream.readline(_BLOCK_BYTES), ""), _HEADER_WITHIN))
    sought, headers = set(map(folded, wanted)), []
    for separator in _SEPARATORS:
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        headers += [Header(separator, reader.line_num, [c.strip() for c in r]) for r in reader]

    def merit(header: Header) -> tuple[int, int, int]:
        words = sum(any(map(str.isalpha, name)) for name in header.names)
        return len(sought.intersection(map(folded, header.names))), words, -header.lines

    header = max(headers, key=merit, default=None)
    if header is None or not any(merit(header)[:2]):
        raise ValueError(
            f"{source} has no row of column names in its first {_HEADER_WITHIN} lines."
        )
    for name, count in Counter(filter(None, header.names)).items():
        if count > 1:
            raise ValueError(f"{source} has {count} columns called {name!r}: rename them.")
    return header


def _batches(source: Location, header: Header, encoding: str) -> Iterator[list[pa.Array]]:
    def skip_blank(row: pyarrow.csv.InvalidRow) -> str:
        return "error" if row.text.strip(f'{header.separator} \t"\x1a') else "skip"

    columns = list(map(str, range(len(header.names))))
    with source.open(compression="infer") as stream:
        reader = pyarrow.csv.open_csv(
            stream,
            pyarrow.csv.ReadOptions(
                use_threads=False,
                block_size=_BLOCK_BYTES,
                skip_rows=header.lines,
                column_names=columns,
                encoding=encoding,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=header.separator, newlines_in_values=True, invalid_row_handler=skip_blank
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(columns, pa.string())),
        )
        for batch in reader:
            cells = {
                n: pc.utf8_trim_whitespace(c)
                for n, c in zip(header.names, batch.columns, strict=True)
                if n
            }
            blank = reduce(pc.and_, (pc.equal(column, "") for column in cells.values()))
            # Files joined end to end repeat their header.
            repeat = reduce(pc.and_, (pc.equal(column, name) for name, column in cells.items()))
            yield [column.filter(pc.invert(pc.or_(blank, repeat))) for column in cells.values()]


def stage(
    source: Location, target: Location, wanted: Sequence[str], options: ReadOptions
) -> tuple[str, dict[str, Evidence]]:
    """Copy the named columns as text. Give the separator, and each column's evidence."""
    try:
        header = find_header(source, wanted, options.encoding)
        found = {name: Evidence() for name in header.names if name}
        schema, rows = pa.schema(dict.fromkeys(found, pa.string())), 0
        missing = pa.array([*MISSING, *options.missing])
        with target.open("wb") as stream, pq.ParquetWriter(stream, schema) as writer:
            for columns in _batches(source, header, options.encoding):
                for evidence, column in zip(found.values(), columns, strict=True):
                    evidence.observe(without(column, missing), rows, source.name)
                writer.write_table(pa.table(columns, schema))
                rows += len(columns[0])
    except UnicodeError as error:
        raise ValueError(
            f"{source} is not {options.encoding} text ({error}). Name its encoding, such as "
            "--encoding cp1252 or --encoding utf-16."
        ) from None
    except (pa.ArrowInvalid, csv.Error, EOFError) as error:
        raise ValueError(f"{source} is not a whole table: {error}") from None
    return header.separator, found
