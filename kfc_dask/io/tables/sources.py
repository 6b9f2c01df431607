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
from kfc_dask.io.tables.csv_staging import ReadOptions
from kfc_dask.io.tables.csv_table import CsvTable
from kfc_dask.io.tables.discovery import find_files, is_zarr
from kfc_dask.io.tables.parquet_table import ParquetTable
from kfc_dask.schema.names import positional_names

logger = logging.getLogger("kfc_dask")


class Table(Protocol):
    kinds: dict[str, str]
    """Each column's kind: number, date or text, or nested for one that no model takes."""

    def raw(self, columns: list[str]) -> Rows:
        """The columns as they are stored."""

    def typed(self, kinds: Mapping[str, str]) -> Rows:
        """The columns, with text read as the kinds that are asked for."""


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
        positions = {name: i for i, name in enumerate(self.features)}
        places = {name: positions.get(name, name) for name in columns}
        others = [
            aligned(as_column(self.arrays[name], name), name, self.X, "X")
            for name in columns
            if name not in positions
        ]
        like = _picked(self.X.like, places, *(other.like for other in others))
        return self.X.map(_picked, places, *others, like=like)

    def typed(self, kinds: Mapping[str, str]) -> Rows:
        return self.raw(list(kinds))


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
