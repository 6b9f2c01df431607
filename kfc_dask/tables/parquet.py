"""Parquet files as rows that are read inside the tasks that use them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from urllib.parse import unquote

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from kfc_dask.arrays.inputs import block_rows, from_memory
from kfc_dask.arrays.rows import Rows, chain
from kfc_dask.store.locations import Location
from kfc_dask.tables.names import find_column

_BATCH_ROWS = 32_768
_NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class ParquetFile:
    """``label`` is what messages call it, and ``groups`` has the sizes of its row groups.

    ``constants`` are the columns that a partitioned table keeps in its folder names.
    """

    where: Location
    label: str
    schema: pa.Schema
    groups: list[int]
    constants: dict[str, pa.Scalar] = field(default_factory=dict)

    @classmethod
    def at(cls, where: Location, label: str | None = None) -> "ParquetFile":
        try:
            with where.open() as stream:
                file = pq.ParquetFile(stream)
        except pa.ArrowInvalid as error:
            raise ValueError(f"{where} is not a whole Parquet file: {error}") from None
        groups = [file.metadata.row_group(i).num_rows for i in range(file.num_row_groups)]
        return cls(where, label or where.url, file.schema_arrow, groups)


def with_partition_columns(files: list[ParquetFile], root: Location) -> list[ParquetFile]:
    folders = [re.findall(r"([^/=]+)=([^/]*)/", f.where.url.removeprefix(root.url)) for f in files]
    for name in dict.fromkeys(name for found in folders for name, _ in found):
        texts = [unquote(dict(found).get(name, _NO_PARTITION)) for found in folders]
        values = pa.array([None if text == _NO_PARTITION else text for text in texts], pa.string())
        if pc.all(pc.match_substring_regex(values, r"^-?\d{1,18}$")).as_py():
            values = values.cast(pa.int64())
        for i, (file, value) in enumerate(zip(files, values, strict=True)):
            if name not in file.schema.names:
                schema = file.schema.append(pa.field(name, values.type))
                files[i] = replace(file, schema=schema, constants=file.constants | {name: value})
    return files


def _frame(table: pa.Table, names: list[str]) -> pd.DataFrame:
    def whole_numbers(kind: pa.DataType) -> pd.ArrowDtype | None:
        # NumPy would turn integers with gaps into floats, and round long identifiers.
        return pd.ArrowDtype(kind) if pa.types.is_integer(kind) else None

    table = table.rename_columns(names)
    return table.to_pandas(ignore_metadata=True, use_threads=False, types_mapper=whole_numbers)


def _read(
    where: Location,
    group: int,
    names: dict[str, str],
    constants: dict[str, pa.Scalar],
    start: int,
    stop: int,
) -> pd.DataFrame:
    # In batches, since one row group can be larger than a worker's memory.
    batches, row, stored = [], 0, [name for name in names if name not in constants]
    with where.open() as stream:
        file = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        for batch in file.iter_batches(_BATCH_ROWS, [group], stored, use_threads=False):
            if row + len(batch) > start:
                batches.append(batch[max(start - row, 0) : stop - row])
            row += len(batch)
            if row >= stop:
                break
    table = pa.Table.from_batches(batches)
    columns = [pa.repeat(constants[n], len(table)) if n in constants else table[n] for n in names]
    return _frame(pa.table(columns, list(names)), list(names.values()))


def parquet_rows(files: Sequence[ParquetFile], columns: list[str]) -> Rows:
    """The columns, matched by name in every file, as DataFrame blocks."""
    names = [{find_column(c, f.schema.names, f.label): c for c in columns} for f in files]
    like = _frame(files[0].schema.empty_table().select(list(names[0])), columns)
    groups = [
        Rows(partial(partial, _read, file.where, index, found, file.constants), (size,), like)
        for file, found in zip(files, names, strict=True)
        for index, size in enumerate(file.groups)
        if size
    ]
    rows = chain(groups) if groups else from_memory(like)
    return rows.with_sizes([len(rows)]).limit(block_rows(len(files[0].schema)))
