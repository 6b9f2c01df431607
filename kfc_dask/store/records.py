"""Calibration rows in storage: a Zarr group of named arrays that are chunked alike."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import zarr

from kfc_dask.arrays.blocks import Records, uniform_sizes
from kfc_dask.arrays.execute import stream
from kfc_dask.arrays.rows import Rows
from kfc_dask.arrays.sources import OPAQUE, InMemory
from kfc_dask.store.arrays import check_present, create_array, open_array, read_numbers, read_rows
from kfc_dask.store.locations import Location

_CHUNK_BYTES = 4_000_000
_CHUNKS_A_BLOCK = 4
# A saved table of up to this size is read into memory when its model is loaded.
LOADED_BYTES = 64_000_000


def is_small(length: int, width: int) -> bool:
    return 8 * length * (width + 3) <= LOADED_BYTES


def held_if_small(rows: Rows) -> Rows:
    """Stored rows in this process, where they answer at once and outlive their files."""
    width = rows.width * rows.like.points.itemsize // 8
    if not (callable(rows.source) and is_small(len(rows), width)):
        return rows
    whole = InMemory([rows.source(0, len(rows))()], [len(rows)], "calibration")
    return Rows(whole, rows.sizes, rows.like, eager=True)


def _chunk_for(rows: Rows) -> int:
    """Rows a chunk. Where it divides the blocks, tasks write them without being cut again."""
    most, block = min(max(_CHUNK_BYTES // (8 * (rows.width + 3)), 1), len(rows)), rows.sizes[0]
    fewest = -(-block // most)
    chunk = next((block // n for n in range(fewest, 2 * fewest + 1) if block % n == 0), 0)
    return chunk if 4 * chunk >= most and rows.sizes == uniform_sizes(len(rows), block) else most


@dataclass(frozen=True)
class StoredRecords:
    """A reader of stored ``Records``. ``dtypes`` names the arrays, and ``widths`` the 2-D ones."""

    where: Location
    length: int
    chunk: int
    dtypes: dict[str, str]
    widths: dict[str, int]

    @classmethod
    def write(cls, rows: Rows, where: Location, stage: str) -> "StoredRecords":
        """Each task writes whole chunks, so that no chunk has two writers."""
        arrays = rows.like.arrays
        chunk = _chunk_for(rows)
        zarr.create_group(where.url)
        for name, like in arrays.items():
            columns = like.shape[1:]
            create_array(where / name, (len(rows), *columns), (chunk, *columns), like.dtype)
        dtypes = {name: like.dtype.str for name, like in arrays.items()}
        widths = {name: like.shape[1] for name, like in arrays.items() if like.ndim == 2}
        table = cls(where, len(rows), chunk, dtypes, widths)
        rows = rows.recut(max(max(rows.sizes) // chunk, 1) * chunk).scheduled()
        stream(rows.map(table._write, rows.positions(), like=OPAQUE).array(), stage)
        return table

    def _write(self, block: Records, positions: np.ndarray) -> None:
        for name, array in block.arrays.items():
            open_array(self.where / name, "r+")[positions[0] : positions[-1] + 1] = array

    def read(self, start: int, stop: int) -> Records:
        return Records(**{name: self._read(name, start, stop) for name in self.dtypes})

    def _read(self, name: str, start: int, stop: int) -> np.ndarray:
        if (like := self._like(name)).dtype.kind in "fiu":
            return read_numbers(self.where / name, like, self.chunk, start, stop)
        return read_rows(self.where / name, start, stop)

    def _like(self, name: str) -> np.ndarray:
        return np.empty((0, self.widths[name]) if name in self.widths else 0, self.dtypes[name])

    def __call__(self, start: int, stop: int) -> Any:
        return partial(self.read, start, stop)

    def without(self, names: set[str]) -> "StoredRecords":
        """A reader that spares itself these arrays."""
        return replace(self, dtypes={n: kind for n, kind in self.dtypes.items() if n not in names})

    def check_present(self) -> None:
        for name in self.dtypes:
            check_present(self.where / name, -(-self.length // self.chunk), name in self.widths)

    def rows(self) -> Rows:
        like = Records(**{name: self._like(name) for name in self.dtypes})
        return Rows(self, uniform_sizes(self.length, _CHUNKS_A_BLOCK * self.chunk), like)
