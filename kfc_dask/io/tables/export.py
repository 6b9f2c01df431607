"""Results into one Parquet or CSV file, in order, a few blocks at a time."""

from collections.abc import Iterator

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from kfc_dask.arrays.progress import listener, reporting_to
from kfc_dask.arrays.rows import Rows
from kfc_dask.io.store.locations import Location

_BLOCK_ROWS, _BLOCKS_AT_ONCE = 250_000, 8
# What a spreadsheet would run as a formula; a signed number is left alone.
_FORMULA = r"^(?![+-][\d.,]+(?:[eE][+-]?\d+)?$)([=+\-@\t\r])"


def _inert(text: pd.Series) -> pd.Series:
    return text.astype(object).astype("string[python]").str.replace(_FORMULA, r"'\1", regex=True)


def _csv_bytes(block: pd.DataFrame, header: bool = False) -> bytes:
    text = [name for name in block.columns if block[name].dtype.kind in "OU"]
    block = block.assign(**{name: _inert(block[name]) for name in text})
    names = list(_inert(block.columns.to_series())) if header else False
    return block.to_csv(index=False, header=names).encode()


def _in_order(rows: Rows) -> Iterator[bytes | pd.DataFrame]:
    rows, report = rows.recut(_BLOCK_ROWS), listener.get() or (lambda *_: None)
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
    """The file appears under its name only when it is whole."""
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
