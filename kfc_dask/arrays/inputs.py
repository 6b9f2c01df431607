"""Whatever table or column the user gives, as ``Rows``."""

import math
import operator
import sys
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import dask
import dask.array as da
import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import zarr
from dask.base import tokenize
from dask.task_spec import Alias
from scipy import sparse
from sklearn.utils import check_array, column_or_1d
from zarr.storage import FsspecStore, LocalStore

from kfc_dask.arrays.blocks import Block, SparseRows, take, uniform_sizes
from kfc_dask.arrays.layers import InMemory, array_of
from kfc_dask.arrays.rows import Rows

BLOCK_BYTES = 16_000_000


def block_rows(width: int) -> int:
    """Rows in a block of the usual size."""
    return max(BLOCK_BYTES // (8 * max(width, 1)), 1)


def from_memory(table: Block, label: str = "rows") -> Rows:
    sizes = uniform_sizes(len(table), block_rows(math.prod(table.shape[1:])))
    like = take(table, np.empty(0, np.intp))
    return Rows(InMemory([table], [len(table)], label), sizes, like, eager=True)


def _content_version(array: zarr.Array) -> str:
    """What changes when the array is written again; its path would not."""
    if isinstance(array.store, LocalStore):
        files = fsspec.filesystem("file")
        root = str(array.store.root)
    elif isinstance(array.store, FsspecStore):
        files, root = getattr(array.store.fs, "sync_fs", array.store.fs), array.store.path
        options = files.storage_options | {"asynchronous": False, "skip_instance_cache": True}
        files = type(files)(*files.storage_args, **options)
    else:
        return uuid.uuid4().hex
    return tokenize(files.find(f"{root}/{array.path}", detail=True))


@dataclass(frozen=True)
class ZarrReader:
    array: zarr.Array
    version: str

    def __call__(self, start: int, stop: int) -> Any:
        return partial(operator.getitem, self.array, slice(start, stop))

    def __dask_tokenize__(self) -> str:
        return self.version


def from_zarr(array: zarr.Array) -> Rows:
    chunk = array.chunks[0]
    wanted = block_rows(math.prod(array.shape[1:]))
    sizes = uniform_sizes(array.shape[0], max(wanted // chunk, 1) * chunk)
    like = np.empty((0, *array.shape[1:]), array.dtype)
    return Rows(ZarrReader(array, _content_version(array)), sizes, like).limit(4 * wanted)


def _partitions(frame: Any, like: Block) -> da.Array:
    """A Dask DataFrame's partitions as blocks of unknown size."""
    partitions = frame.to_delayed()
    name = f"partitions-{tokenize([part.key for part in partitions])}"
    aliases = {(name, i): Alias((name, i), part.key) for i, part in enumerate(partitions)}
    # `from_delayed` gives its aliases their targets' keys, which would mislead the fusion of tasks.
    graph = {
        key: Alias(key, node.target) if isinstance(node, Alias) else node
        for key, node in partitions[0].dask.items()
    }
    return array_of(name, graph | aliases, [np.nan] * len(aliases), like)


def partitions_as_blocks(frame: Any, like: Block, sizes: Sequence[int]) -> Rows:
    return _sized(_partitions(frame, like), tuple(sizes), like)


def from_dask(collection: Any, name: str = "X") -> Rows:
    if isinstance(collection, da.Array):
        if np.isnan(collection.shape[1:]).any():
            raise ValueError(f"{name}'s column count is unknown: call compute_chunk_sizes() on it.")
        like = np.empty((0, *collection.shape[1:]), collection.dtype)
        array = collection.rechunk({1: -1}, method="tasks") if like.ndim == 2 else collection
    else:
        frame = collection if collection.ndim == 2 else collection.to_frame()
        like = frame._meta
        array = _partitions(frame, like)
    sizes = array.chunks[0]
    if np.isnan(sizes).any():
        sizes = tuple(_sized(array, (1,) * len(sizes), like).per_block(len, stage="counting rows"))
    return _sized(array, sizes, like)


def _sized(array: da.Array, sizes: tuple[int, ...], like: Block) -> Rows:
    known = da.Array(array.dask, array.name, (sizes, *array.chunks[1:]), meta=array)
    return Rows(known, (), like).with_sizes(sizes)


def _enter(data: Any, name: str, ndim: int) -> Rows:
    lazy = isinstance(data, zarr.Array) or dask.is_dask_collection(data)
    if isinstance(data, Rows):
        rows = data
    elif not lazy:
        rows = from_memory(data)
    elif getattr(data, "ndim", None) not in (ndim, 2):
        found = f"{data.ndim}-D" if hasattr(data, "ndim") else f"a {type(data).__name__}"
        raise ValueError(f"{name} must be a {ndim}-D array or table, but it is {found}.")
    else:
        rows = from_zarr(data) if isinstance(data, zarr.Array) else from_dask(data, name)
    if not rows.sizes or not rows.width:
        shape = (len(rows), *rows.like.shape[1:])
        raise ValueError(f"{name} is empty (shape={shape}): at least 1 row and column is required.")
    return rows


def _is_from(data: Any, package: str, kind: str) -> bool:
    """An instance check that imports nothing: a package that is not loaded has no instances."""
    return isinstance(data, getattr(sys.modules.get(package), kind, ()))


def _in_memory(data: Any) -> bool:
    return not (isinstance(data, Rows | zarr.Array) or dask.is_dask_collection(data))


def _named(block: np.ndarray, names: list[str]) -> pd.DataFrame:
    return pd.DataFrame(block, columns=names)


def _from_xarray(data: Any, name: str) -> Rows:
    """Text labels along the second dimension name the columns, so that their order is checked."""
    rows = as_table(data.data, name)
    labels = data.indexes.get(data.dims[-1], [0])
    if not all(isinstance(label, str) for label in labels):
        return rows
    return rows.map(_named, list(labels), like=_named(rows.like, list(labels)))


def _from_sparse(data: Any, name: str) -> Rows:
    if data.ndim != 2:
        raise ValueError(
            f"{name} must be a 2-D array or table, but it is {data.ndim}-D and sparse."
        )
    like = SparseRows((0, data.shape[1]), dtype=data.dtype)
    if isinstance(data, da.Array):
        return from_dask(data, name).map(SparseRows, like=like)
    matrix = SparseRows(data)
    like.cells = 2 * matrix.nnz // max(len(matrix), 1) + 1
    sizes = uniform_sizes(len(matrix), block_rows(like.cells))
    return Rows(InMemory([matrix], [len(matrix)]), sizes, like, eager=True)


def _is_text_column(data: Any) -> bool:
    if isinstance(data, list | tuple):
        return bool(data) and isinstance(data[0], str)
    if _is_from(data, "polars", "Series"):
        return str(data.dtype) == "String"
    if (
        getattr(data, "ndim", None) != 1
        or not hasattr(data, "dtype")
        or data.dtype.kind not in "OUT"
    ):
        return False
    return not _in_memory(data) or pd.api.types.infer_dtype(data) == "string"


def records_frame(records: Sequence[Mapping[Any, Any]]) -> pd.DataFrame:
    """A row for each dict. The values stay as they are: a missing one rounds no long integer."""
    names = list(dict.fromkeys(name for record in records for name in record))
    cells = (record.get(name) for record in records for name in names)
    values = np.fromiter(cells, object, len(records) * len(names)).reshape(len(records), len(names))
    return pd.DataFrame(values, columns=names, dtype=object)


def _from_arrow(table: pa.Table, frame: pd.DataFrame) -> pd.DataFrame:
    """The table's ``frame``, without the rounding of long integers beside a missing value."""
    for name, column in zip(table.column_names, table.columns, strict=True):
        if column.null_count and pa.types.is_integer(column.type) and name in frame:
            ends = pc.min_max(column).as_py().values()
            if any(end and abs(end) > 2**53 for end in ends):
                frame[name] = pd.arrays.ArrowExtensionArray(column)
    return frame


def as_table(data: Any, name: str = "X") -> Rows:
    """Rows of a table, or of one column of text. Their type stays, and values are not checked."""
    if isinstance(data, Rows):
        return _enter(data, name, 2)
    if sparse.issparse(getattr(data, "_meta", data)):
        return _enter(_from_sparse(data, name), name, 2)
    if _is_text_column(data) and not _is_from(data, "xarray", "DataArray"):
        return as_column(np.asarray(data, object) if _in_memory(data) else data, name)
    if _is_from(data, "xarray", "DataArray"):
        return _from_xarray(data, name)
    if isinstance(data, dict):
        data = [data]
    if isinstance(data, list | tuple) and data and all(isinstance(row, Mapping) for row in data):
        data = records_frame(data)
    elif _is_from(data, "polars", "DataFrame"):
        data = _from_arrow(data.to_arrow(), data.to_pandas())
    elif isinstance(data, pa.Table | pa.RecordBatch):
        data = _from_arrow(pa.table(data), data.to_pandas())
    elif _is_from(data, "polars", "LazyFrame") or _is_from(data, "xarray", "Dataset"):
        remedy = (
            "collect()" if hasattr(data, "collect") else "to_dataarray() or to_dask_dataframe()"
        )
        raise TypeError(f"{name} is a {type(data).__name__}: call its {remedy} first.")
    ready = type(data) is np.ndarray and data.ndim == 2 and data.size and data.dtype.kind in "fiub"
    if _in_memory(data) and not ready and not isinstance(data, pd.DataFrame):
        data = check_array(data, dtype=None, ensure_all_finite=False, input_name=name)
    return _enter(data, name, 2)


def _flatten(block: Block) -> np.ndarray:
    values = np.asarray(block).reshape(-1)
    return values.astype(object) if values.dtype.kind == "T" else values  # Zarr's strings


def as_column(data: Any, name: str = "y") -> Rows:
    """Rows of a one-dimensional input, as NumPy blocks."""
    data = data.data if _is_from(data, "xarray", "DataArray") else data
    if _in_memory(data):
        column = np.asarray(data)
        if column.ndim != 1 or column.dtype.kind == "c":
            column = column_or_1d(data, warn=True)
        return _enter(_flatten(column), name, 1)
    rows = _enter(data, name, 1)
    if rows.width != 1:
        raise ValueError(f"{name} must be one column, but it has {rows.width}.")
    return rows.map(_flatten, like=_flatten(rows.like))


def column_names(rows: Rows) -> list[str] | None:
    return list(map(str, rows.like.columns)) if isinstance(rows.like, pd.DataFrame) else None


def aligned(rows: Rows, name: str, to: Rows, to_name: str) -> Rows:
    """``rows`` in the blocks of ``to``."""
    if len(rows) != len(to):
        raise ValueError(
            f"Found inconsistent numbers of samples: {to_name} has {len(to):,} rows "
            f"and {name} has {len(rows):,}."
        )
    return rows.with_sizes(to.sizes)


def as_labelled(X: Any, y: Any, names: tuple[str, str] = ("X", "y")) -> tuple[Rows, Rows]:
    if y is None:
        raise ValueError("This estimator requires y to be passed, but the target y is None.")
    table = as_table(X, names[0])
    return table, aligned(as_column(y, names[1]), names[1], table, names[0])
