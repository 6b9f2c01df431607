"""Parquet files as rows that are read inside the tasks that use them."""

import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import dask
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from kfc_dask.arrays.execute import compute
from kfc_dask.arrays.inputs import BLOCK_BYTES, block_rows, from_memory
from kfc_dask.arrays.rows import Rows, chain
from kfc_dask.io.store.locations import Location

_BATCH_ROWS = 32_768
# A row group can only be decoded from its start. One of more blocks than this is copied in pieces.
_BLOCKS_A_GROUP = 4

ToFrame = Callable[[pa.Table], pd.DataFrame]


@dataclass(frozen=True)
class ParquetFile:
    """``groups`` has the sizes of the row groups.

    A column of the table is stored under its name in ``names``, or is one of the ``constants``
    that a partitioned table keeps in its folder names, or else is missing here.
    """

    where: Location
    groups: list[int]
    names: Mapping[str, str]
    constants: Mapping[str, pa.Scalar] = field(default_factory=dict)


def group_sizes(metadata: pq.FileMetaData) -> list[int]:
    return [metadata.row_group(i).num_rows for i in range(metadata.num_row_groups)]


def as_frame(table: pa.Table, exact: bool = False) -> pd.DataFrame:
    """With ``exact``, every column keeps a type that does not depend on the block's values."""

    def dtype(kind: pa.DataType) -> pd.ArrowDtype | None:
        native = pa.types.is_floating, pa.types.is_timestamp, pa.types.is_duration
        plain = kind in (pa.string(), pa.large_string()) or any(test(kind) for test in native)
        # NumPy would turn integers with missing values into floats, and round long identifiers.
        return pd.ArrowDtype(kind) if pa.types.is_integer(kind) or (exact and not plain) else None

    return table.to_pandas(ignore_metadata=True, use_threads=False, types_mapper=dtype)


def _decoded(file: ParquetFile, group: int, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    # In batches, since one row group can be larger than a worker's memory.
    stored = [file.names[name] for name in schema.names if name in file.names]
    size = min(_BATCH_ROWS, block_rows(len(schema)))
    buffer = min(max(BLOCK_BYTES // len(schema), 1 << 14), 1 << 20)  # each column has one
    with file.where.open() as stream:
        reader = pq.ParquetFile(stream, buffer_size=buffer, pre_buffer=False)
        yield from reader.iter_batches(size, [group], stored, use_threads=False)


def _conformed(batch: pa.RecordBatch, file: ParquetFile, schema: pa.Schema) -> pa.RecordBatch:
    stored, columns = dict(zip(batch.schema.names, batch.columns, strict=True)), []
    for name, kind in zip(schema.names, schema.types, strict=True):
        column = stored[file.names[name]] if name in file.names else None
        if column is None or column.null_count == len(column):
            column = pa.repeat(file.constants.get(name, pa.scalar(None, kind)), len(batch))
        try:
            columns.append(column if column.type == kind else column.cast(kind))
        except pa.ArrowInvalid as error:
            raise ValueError(f"Cannot read {name!r} of {file.where} as {kind}: {error}") from None
    return pa.record_batch(columns, schema=schema)


def _read_group(
    file: ParquetFile, group: int, schema: pa.Schema, frame: ToFrame, start: int, stop: int
) -> pd.DataFrame:
    batches, row = [], 0
    for batch in _decoded(file, group, schema):
        if row + len(batch) > start:
            batches.append(_conformed(batch[max(start - row, 0) : stop - row], file, schema))
        row += len(batch)
        if row >= stop:
            break
    return frame(pa.Table.from_batches(batches))


def _copy_group(file: ParquetFile, group: int, schema: pa.Schema, copy: Location) -> list[int]:
    """Write the group as Arrow batches, which can be read in any order. Give their sizes."""
    sizes, options = [], pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
    with copy.open("wb") as stream, pa.ipc.new_file(stream, schema, options=options) as writer:
        for batch in _decoded(file, group, schema):
            writer.write_batch(_conformed(batch, file, schema))
            sizes.append(len(batch))
    return sizes


def _read_copy(copy: Location, index: int, frame: ToFrame, start: int, stop: int) -> pd.DataFrame:
    with copy.open() as stream:
        reader = pa.ipc.open_file(stream, options=pa.ipc.IpcReadOptions(use_threads=False))
        return frame(pa.Table.from_batches([reader.get_batch(index)[start:stop]]))


def parquet_rows(
    files: Sequence[ParquetFile],
    schema: pa.Schema,
    block: int,
    scratch: Location,
    frame: ToFrame = as_frame,
) -> Rows:
    """The schema's columns as DataFrames of up to ``block`` rows."""
    groups = [(file, i, size) for file in files for i, size in enumerate(file.groups) if size]
    copies = {
        at: scratch / f"_{uuid.uuid4().hex}.arrow"
        for at, (*_, size) in enumerate(groups)
        if size > _BLOCKS_A_GROUP * block
    }
    jobs = [
        dask.delayed(partial(_copy_group, *groups[at][:2], schema, copy))()
        for at, copy in copies.items()
    ]
    batches = iter(compute(jobs, "splitting row groups") if jobs else [])
    like, pieces = frame(schema.empty_table()), []
    for at, (file, index, size) in enumerate(groups):
        if at in copies:
            pieces += [
                Rows(partial(partial, _read_copy, copies[at], i, frame), (rows,), like)
                for i, rows in enumerate(next(batches))
            ]
        else:
            reader = partial(partial, _read_group, file, index, schema, frame)
            pieces.append(Rows(reader, (size,), like))
    rows = chain(pieces) if pieces else from_memory(like)
    return rows.with_sizes([len(rows)]).limit(block)
