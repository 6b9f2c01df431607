"""Calibration rows in storage: a Zarr group of named arrays that are chunked alike."""

import hashlib
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import zarr

from kfc_dask.arrays.blocks import Records, uniform_sizes
from kfc_dask.arrays.execute import stream
from kfc_dask.arrays.layers import OPAQUE, InMemory
from kfc_dask.arrays.rows import Rows
from kfc_dask.io.store.arrays import (
    DamagedError,
    check_present,
    create_array,
    open_array,
    read_numbers,
    read_rows,
)
from kfc_dask.io.store.locations import Location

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


# A model's tables are held in memory together or not at all, up to this many small ones' size.
_HELD_TABLES = 3


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def checked_bytes(file: Location, expected: str) -> bytes:
    if not file.is_file():
        raise DamagedError(f"The file {file} is missing.")
    data = file.read_bytes()
    if digest(data) != expected:
        raise DamagedError(f"The file {file} is damaged: its checksum does not match.")
    return data


@dataclass(frozen=True)
class SavedTable:
    """``layout`` is its entry in ``model.json``, and ``version`` changes with any of its files."""

    records: StoredRecords
    layout: dict[str, Any]
    version: str

    @classmethod
    def write(cls, rows: Rows, where: Location) -> "SavedTable":
        records = StoredRecords.write(rows, where, "saving")
        names = ["zarr.json", *(f"{name}/zarr.json" for name in records.dtypes)]
        files = {name: digest((where / name).read_bytes()) for name in names}
        place = f"{where.parent.name}/{where.name}"
        return cls(records, asdict(records) | {"where": place, "files": files}, where.version())

    @classmethod
    def open(cls, model: Location, layout: dict[str, Any]) -> "SavedTable":
        where = model / layout["where"]
        version, fields = where.version(), dict(layout, where=where)
        for name, expected in fields.pop("files").items():
            checked_bytes(where / name, expected)
        (records := StoredRecords(**fields)).check_present()
        return cls(records, layout, version)

    def rows(self, held: bool) -> Rows:
        rows = self.records.rows()
        return self.stands_for(held_if_small(rows) if held else rows)

    def stands_for(self, rows: Rows) -> Rows:
        _SAVED[rows] = self
        return rows


# Rows never change, so each can remember where it was last saved or loaded from.
_SAVED: WeakKeyDictionary[Rows, SavedTable] = WeakKeyDictionary()


def saved_in(rows: Rows, model: Location, layouts: list[dict[str, Any]]) -> SavedTable | None:
    """The table with these rows among those of the ``model``, if no file of it has changed."""
    table = _SAVED.get(rows)
    if table is None or table.layout not in layouts:
        return None
    here = model / table.layout["where"]
    return (
        table
        if here.is_within(table.records.where) and table.records.where.version() == table.version
        else None
    )


def are_held(layouts: list[dict[str, Any]]) -> bool:
    """Whether a loaded model has these tables in its memory, and so needs their files no more."""
    shapes = [
        # Format 1 has three more columns beside the points.
        (each["shape"][0], each["shape"][1] - 3)
        if "shape" in each
        else (
            each["length"],
            each["widths"]["points"] * np.dtype(each["dtypes"]["points"]).itemsize // 8,
        )
        for each in layouts
    ]
    rows, widest = sum(length for length, _ in shapes), max((w for _, w in shapes), default=0)
    return all(is_small(*shape) for shape in shapes) and is_small(rows // _HELD_TABLES, widest)
