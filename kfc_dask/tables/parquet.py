"""Parquet files as rows that are read inside the tasks that use them."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from kfc_dask.blocked.graph import Lazy, call
from kfc_dask.blocked.inputs import block_rows
from kfc_dask.blocked.rows import Rows, concatenate
from kfc_dask.store.locations import Location
from kfc_dask.tables.names import find_column

_BATCH_ROWS = 32_768


@dataclass(frozen=True)
class ParquetFile:
    """``label`` is what messages call it, and ``groups`` has the sizes of its row groups."""

    where: Location
    label: str
    schema: pa.Schema
    groups: list[int]

    @classmethod
    def at(cls, where: Location, label: str | None = None) -> "ParquetFile":
        try:
            with where.open() as stream:
                file = pq.ParquetFile(stream)
        except pa.ArrowInvalid as error:
            raise ValueError(f"{where} is not a whole Parquet file: {error}") from None
        groups = [file.metadata.row_group(i).num_rows for i in range(file.num_row_groups)]
        return cls(where, label or where.url, file.schema_arrow, groups)


def _frame(table: pa.Table, names: list[str]) -> pd.DataFrame:
    def whole_numbers(kind: pa.DataType) -> pd.ArrowDtype | None:
        # NumPy would turn integers with gaps into floats, and round long identifiers.
        return pd.ArrowDtype(kind) if pa.types.is_integer(kind) else None

    table = table.rename_columns(names)
    return table.to_pandas(ignore_metadata=True, use_threads=False, types_mapper=whole_numbers)


def _read(
    where: Location, group: int, start: int, stop: int, names: dict[str, str]
) -> pd.DataFrame:
    # In batches, since one row group can be larger than a worker's memory.
    batches, row = [], 0
    with where.open() as stream:
        file = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        for batch in file.iter_batches(_BATCH_ROWS, [group], list(names), use_threads=False):
            if row + len(batch) > start:
                batches.append(batch[max(start - row, 0) : stop - row])
            row += len(batch)
            if row >= stop:
                break
    return _frame(pa.Table.from_batches(batches).select(list(names)), list(names.values()))


def parquet_rows(files: Sequence[ParquetFile], columns: list[str]) -> Rows:
    """The columns, matched by name in every file, as DataFrame blocks."""
    names = [{find_column(c, f.schema.names, f.label): c for c in columns} for f in files]
    groups = [
        (file.where, index, size, found)
        for file, found in zip(files, names, strict=True)
        for index, size in enumerate(file.groups)
        if size
    ]
    starts = [0, *accumulate(size for _, _, size, _ in groups)]

    def read(start: int, stop: int) -> Lazy:
        pieces = []
        for i in range(bisect_right(starts, start) - 1, bisect_left(starts, stop)):
            where, index, _, found = groups[i]
            pieces.append(call(_read, where, index, start - starts[i], stop - starts[i], found))
        return call(concatenate, *pieces)

    like = _frame(files[0].schema.empty_table().select(list(names[0])), columns)
    return Rows(read, (starts[-1],) * bool(groups), like).limit(block_rows(len(files[0].schema)))
