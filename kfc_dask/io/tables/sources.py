"""Opening a table by its path: Parquet, CSV or Zarr."""

import logging
from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np
import pandas as pd
import zarr

from kfc_dask.arrays.inputs import aligned, as_column, as_table
from kfc_dask.arrays.rows import Rows
from kfc_dask.io.store.locations import Location
from kfc_dask.io.tables.csv_table import CsvTable, ReadOptions
from kfc_dask.io.tables.discovery import find_files, is_zarr
from kfc_dask.io.tables.parquet_table import ParquetTable
from kfc_dask.schema.names import positional_names

logger = logging.getLogger("kfc_dask")


class Table(Protocol):
    """Columns as a file stores them. The schema decides what they mean."""

    names: list[str]
    file_rows: dict[Location, int]
    """The number of rows of each file, in their order."""
    separators: frozenset[str]
    """Those of CSV files, all of whose cells are text. Other formats have none."""

    def read(self, columns: list[str], exact: bool = False) -> Rows:
        """Blocks of these columns. With ``exact`` they are for copying, and keep Arrow's types."""


def _picked(X: np.ndarray, places: Mapping[str, int | str], *others: np.ndarray) -> pd.DataFrame:
    rest = iter(others)
    return pd.DataFrame(
        {n: X[:, at] if isinstance(at, int) else next(rest) for n, at in places.items()}
    )


class ZarrTable:
    """A group's ``X`` and its one-dimensional arrays, or a lone array.

    The columns of ``X`` are named by its attribute ``columns``, or else x0, x1, ...
    """

    separators = frozenset[str]()

    def __init__(self, where: Location) -> None:
        node = zarr.open(where.url, mode="r")
        self.arrays = {"X": node} if isinstance(node, zarr.Array) else dict(node.arrays())
        if "X" not in self.arrays:
            raise ValueError(f"The Zarr group {where} has no array X: it has {list(self.arrays)}.")
        self.X = as_table(self.arrays["X"])
        self.features = self.arrays["X"].attrs.get("columns") or positional_names(self.X.width)
        others = [name for name, array in sorted(self.arrays.items()) if array.ndim == 1]
        self.names = list(dict.fromkeys([*self.features, *others]))
        self.file_rows = {where: len(self.X)}

    def read(self, columns: list[str], exact: bool = False) -> Rows:
        positions = {name: i for i, name in enumerate(self.features)}
        places = {name: positions.get(name, name) for name in columns}
        others = [
            aligned(as_column(self.arrays[name], name), name, self.X, "X")
            for name in columns
            if name not in positions
        ]
        like = _picked(self.X.like, places, *(other.like for other in others))
        return self.X.map(_picked, places, *others, like=like)


def place_of(table: Table, row: int) -> str:
    """Where a user finds the table's row of this number, which counts from 0."""
    for file, rows in table.file_rows.items():
        if row < rows:
            # Partitions and parts of one table often share their last name.
            return f"data row {row + 1:,} of {file if len(table.file_rows) > 1 else file.name}"
        row -= rows
    raise IndexError("The table has no such row.")


def open_table(
    where: Location, wanted: Sequence[str], options: ReadOptions, scratch: Location
) -> Table:
    """``wanted`` has some names that a CSV's header holds; ``scratch`` takes working copies."""
    if is_zarr(where):
        return ZarrTable(where)
    found = find_files(where)
    if found.skipped:
        names = ", ".join(file.name for file in found.skipped[:5])
        logger.warning("Skipped %d files that are no tables by name: %s", len(found.skipped), names)
    if found.parquet:
        return ParquetTable(found.files, where, scratch)
    return CsvTable(found.files, scratch, wanted, options)
