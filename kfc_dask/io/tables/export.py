"""Results into one Parquet or CSV file, in order, a few blocks at a time."""

import re
from collections.abc import Iterator

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from kfc_dask.arrays.progress import listener, reporting_to
from kfc_dask.arrays.rows import Rows
from kfc_dask.io.store.locations import Location

_BLOCK_ROWS, _BLOCKS_AT_ONCE = 250_000, 8
# What a spreadsheet would run as a formula, also after spaces; a signed number is left alone.
_FORMULA = r"^(?!\s*[+-][\d.,]+(?:[eE][+-]?\d+)?\Z)(?=[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20])"


def _inert(text: pd.Series) -> pd.Series:
    return text.astype(object).astype("string[python]").str.replace(_FORMULA, "'", regex=True)


def _csv_bytes(block: pd.DataFrame, header: bool = False) -> bytes:
    names = list(_inert(block.columns.to_series())) if header else False
    columns = [column for _, column in block.items()]
    columns = [_inert(column) if column.dtype.kind in "OSU" else column for column in columns]
    # Python quotes a cell only for the characters that end its lines, so these have to be both.
    text = pd.concat(columns, axis=1).to_csv(index=False, header=names, lineterminator="\r\n")
    return _with_line_feeds(text).encode()


def _with_line_feeds(text: str) -> str:
    """Lines that end in a line feed alone. Every other part between quotes is inside a cell."""
    parts = text.split('"')
    parts[::2] = [part.replace("\r\n", "\n") for part in parts[::2]]
    return '"'.join(parts)


def _in_order(rows: Rows) -> Iterator[bytes | pd.DataFrame]:
    rows = rows.recut(_BLOCK_ROWS)
    report = listener.get() or (lambda *_: None)
    for done in range(0, len(rows.sizes), _BLOCKS_AT_ONCE):
        report("writing", done, len(rows.sizes))
        start = done * _BLOCK_ROWS
        with reporting_to(None):
            results = rows.window(
                start, min(start + _BLOCKS_AT_ONCE * _BLOCK_ROWS, len(rows))
            ).blocks("writing")
        yield from results
    report("writing", len(rows.sizes), len(rows.sizes))


def write_table(rows: Rows, where: Location) -> None:
    """The file takes its name, and an older file's place, only when it is whole."""
    leftover = re.compile(rf"{re.escape(where.name)}\.[0-9a-f]{{32}}\.partial")  # of a killed run
    where.parent.remove_files(filter(leftover.fullmatch, where.parent.names()))
    with where.replacing() as stream:
        if where.name.lower().endswith(".csv"):
            stream.write(_csv_bytes(rows.like, header=True))
            stream.writelines(_in_order(rows.recut(_BLOCK_ROWS).map(_csv_bytes)))
            return
        tables = (pa.Table.from_pandas(block, preserve_index=False) for block in _in_order(rows))
        first = next(tables)
        with pq.ParquetWriter(stream, first.schema.remove_metadata()) as writer:
            writer.write_table(first)
            for table in tables:
                writer.write_table(table.cast(first.schema))
