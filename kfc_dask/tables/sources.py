"""Opening a table by its path: Parquet, CSV or Zarr."""

import re
from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np
import pandas as pd
import pyarrow as pa
import zarr
from fsspec.utils import infer_compression

from kfc_dask.arrays.inputs import aligned, as_column, as_table
from kfc_dask.arrays.rows import Rows
from kfc_dask.store.locations import Location
from kfc_dask.tables.csv_staging import ReadOptions
from kfc_dask.tables.csv_table import CsvTable
from kfc_dask.tables.parquet import ParquetFile, parquet_rows, with_partition_columns

_PARQUET, _CSV = (".parquet", ".parq", ".pq"), (".csv", ".tsv", ".txt")


class Table(Protocol):
    kinds: dict[str, str]
    """Each column's kind: number, date or text."""

    def raw(self, columns: list[str]) -> Rows:
        """The columns as they are stored."""

    def typed(self, kinds: Mapping[str, str]) -> Rows:
        """The columns, with text read as the kinds that are asked for."""


def _kind(arrow: pa.DataType) -> str:
    if pa.types.is_timestamp(arrow) or pa.types.is_date(arrow):
        return "date"
    numeric = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal
    return "number" if any(test(arrow) for test in numeric) else "text"


class ParquetTable:
    def __init__(self, files: list[Location], root: Location) -> None:
        self.files = with_partition_columns([ParquetFile.at(file) for file in files], root)
        schema = self.files[0].schema
        # pandas and Dask store an index without a name as a column.
        columns = [field for field in schema if not re.fullmatch("__.*index.*__", field.name)]
        self.kinds = {field.name: _kind(field.type) for field in columns}

    def raw(self, columns: list[str]) -> Rows:
        return parquet_rows(self.files, columns)

    def typed(self, kinds: Mapping[str, str]) -> Rows:
        return self.raw(list(kinds))


def _picked(X: np.ndarray, places: Mapping[str, int | str], *others: np.ndarray) -> pd.DataFrame:
    rest = iter(others)
    return pd.DataFrame(
        {n: X[:, at] if isinstance(at, int) else next(rest) for n, at in places.items()}
    )


class ZarrTable:
    """A group's ``X`` and its one-dimensional arrays, or a lone array.

    The columns of ``X`` are named by its attribute ``columns``, or else x0, x1, ...
    """

    def __init__(self, where: Location) -> None:
        node = zarr.open(where.url, mode="r")
        self.arrays = {"X": node} if isinstance(node, zarr.Array) else dict(node.arrays())
        if "X" not in self.arrays:
            raise ValueError(f"The Zarr group {where} has no array X: it has {list(self.arrays)}.")
        self.X = as_table(self.arrays["X"])
        self.features = self.arrays["X"].attrs.get("columns") or positional_names(self.X.width)
        columns = dict.fromkeys(self.features, self.arrays["X"])
        columns |= {name: array for name, array in sorted(self.arrays.items()) if array.ndim == 1}
        self.kinds = {n: "number" if a.dtype.kind in "fiu" else "text" for n, a in columns.items()}

    def raw(self, columns: list[str]) -> Rows:
        places = {n: self.features.index(n) if n in self.features else n for n in columns}
        others = [
            aligned(as_column(self.arrays[name], name), name, self.X, "X")
            for name in columns
            if name not in self.features
        ]
        like = _picked(self.X.like, places, *(other.like for other in others))
        return self.X.map(_picked, places, *others, like=like)

    def typed(self, kinds: Mapping[str, str]) -> Rows:
        return self.raw(list(kinds))


def positional_names(width: int) -> list[str]:
    return [f"x{i}" for i in range(width)]


def _suffix(file: Location) -> str:
    name = file.name.lower()
    name = name.rpartition(".")[0] if infer_compression(name) else name
    return "." + name.rpartition(".")[2]


def _natural_order(file: Location) -> list[int | str]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", file.url))]


def find_files(where: Location) -> list[Location]:
    """A file, a glob's matches or a folder's tables, with part 2 before part 10."""
    if where.is_file():
        return [where]
    files = (
        where.matches() if re.search(r"[*?\[]", where.url) else [where / n for n in where.files()]
    )
    tables = [f for f in files if _suffix(f) in _PARQUET + _CSV and f.name[0] not in "._"]
    if not tables:
        raise FileNotFoundError(f"There is no Parquet, CSV or Zarr table at {where}.")
    return sorted(tables, key=_natural_order)


def open_table(
    where: Location, wanted: Sequence[str], options: ReadOptions, scratch: Location
) -> Table:
    """``wanted`` has some names that a CSV's header holds; ``scratch`` takes its working copy."""
    if any((where / name).is_file() for name in ("zarr.json", ".zgroup", ".zarray")):
        return ZarrTable(where)
    files = find_files(where)
    parquet = {_suffix(file) in _PARQUET for file in files}
    if len(parquet) > 1:
        raise ValueError(f"{where} has both Parquet and CSV files: pick one kind with a glob.")
    if _suffix(files[0]) in (".xlsx", ".xls", ".ods", ".json", ".jsonl"):
        raise ValueError(f"{where} is not Parquet, CSV or Zarr: save it as one of those.")
    return (
        ParquetTable(files, where) if parquet.pop() else CsvTable(files, scratch, wanted, options)
    )
