"""The one door for input: whatever the user gives becomes ``Rows``."""

import math
import operator
from dataclasses import replace
from typing import Any

import dask
import dask.array as da
import numpy as np
import pandas as pd
import zarr
from dask.task_spec import TaskRef
from sklearn.utils import check_array, column_or_1d

from kfc_dask.blocked.execute import compute
from kfc_dask.blocked.graph import Lazy, call
from kfc_dask.blocked.rows import Block, Rows, take, uniform_sizes

BLOCK_BYTES = 16_000_000


def block_rows(width: int) -> int:
    """Rows in a block of the usual size."""
    return max(BLOCK_BYTES // (8 * max(width, 1)), 1)


def from_memory(table: Block) -> Rows:
    sizes = uniform_sizes(len(table), block_rows(math.prod(table.shape[1:])))
    like = take(table, slice(0)).copy()
    return Rows(lambda start, stop: take(table, slice(start, stop)), sizes, like, local=True)


def from_zarr(array: zarr.Array) -> Rows:
    def read(start: int, stop: int) -> Lazy:
        return call(operator.getitem, array, slice(start, stop))

    chunk, wanted = array.chunks[0], block_rows(math.prod(array.shape[1:]))
    sizes = uniform_sizes(array.shape[0], max(wanted // chunk, 1) * chunk)
    like = np.empty((0, *array.shape[1:]), array.dtype)
    return Rows(read, sizes, like).limit(4 * wanted)


def _side_by_side(*blocks: np.ndarray) -> np.ndarray:
    return np.hstack(blocks)


def from_dask(collection: Any, name: str = "X") -> Rows:
    if isinstance(collection, da.Array):
        if np.isnan(collection.shape[1:]).any():
            raise ValueError(f"{name}'s column count is unknown: call compute_chunk_sizes() on it.")
        source = [Lazy(TaskRef(None), (), dict(collection.__dask_graph__()))]
        keys = [row if collection.ndim == 2 else [row] for row in collection.__dask_keys__()]
        pieces = [[Lazy(TaskRef(key), source) for key in row] for row in keys]
        blocks = [row[0] if len(row) == 1 else call(_side_by_side, *row) for row in pieces]
        like, sizes = np.empty((0, *collection.shape[1:]), collection.dtype), collection.chunks[0]
    else:
        partitions = collection.to_delayed()
        source = [Lazy(TaskRef(None), (), dict(partitions[0].__dask_graph__()))]
        blocks = [Lazy(TaskRef(partition.key), source) for partition in partitions]
        like, sizes = collection._meta, (math.nan,)
    if np.isnan(sizes).any():
        sizes = tuple(compute([call(len, block) for block in blocks], "counting rows"))
    return Rows.from_blocks(blocks, sizes, like)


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


def _in_memory(data: Any) -> bool:
    return not (isinstance(data, Rows | zarr.Array) or dask.is_dask_collection(data))


def as_table(data: Any, name: str = "X") -> Rows:
    """Rows of a two-dimensional input. DataFrames stay DataFrames, and values are not checked."""
    ready = type(data) is np.ndarray and data.ndim == 2 and data.size and data.dtype.kind in "fiub"
    if _in_memory(data) and not ready and not isinstance(data, pd.DataFrame):
        data = check_array(data, dtype=None, ensure_all_finite=False, input_name=name)
    return _enter(data, name, 2)


def _flatten(block: Block) -> np.ndarray:
    values = np.asarray(block).reshape(-1)
    return values.astype(object) if values.dtype.kind == "T" else values  # Zarr's strings


def as_column(data: Any, name: str = "y") -> Rows:
    """Rows of a one-dimensional input, as NumPy blocks."""
    if _in_memory(data):
        column = np.asarray(data)
        if column.ndim != 1 or column.dtype.kind == "c":
            column = column_or_1d(data, warn=True)
        return _enter(_flatten(column), name, 1)
    rows = _enter(data, name, 1)
    if rows.width != 1:
        raise ValueError(f"{name} must be one column, but it has {rows.width}.")
    return rows.map(_flatten, like=_flatten(rows.like))


def aligned(rows: Rows, name: str, to: Rows, to_name: str) -> Rows:
    """``rows`` in the blocks of ``to``."""
    if len(rows) != len(to):
        raise ValueError(
            f"Found inconsistent numbers of samples: {to_name} has {len(to):,} rows "
            f"and {name} has {len(rows):,}."
        )
    return replace(rows, sizes=to.sizes)


def as_labelled(X: Any, y: Any, names: tuple[str, str] = ("X", "y")) -> tuple[Rows, Rows]:
    if y is None:
        raise ValueError("This estimator requires y to be passed, but the target y is None.")
    table = as_table(X, names[0])
    return table, aligned(as_column(y, names[1]), names[1], table, names[0])
