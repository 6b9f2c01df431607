"""Tables of ``Records`` in storage: Zarr groups of named arrays that are chunked alike.

A saved model's table is a list of pieces, each a run of rows of one group. So a save can drop rows
by writing the chunk that they end in, and removing the chunks before it.
"""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import zarr

from kfc_dask.arrays.blocks import Records, edges_of, uniform_sizes
from kfc_dask.arrays.execute import stream
from kfc_dask.arrays.layers import OPAQUE, InMemory
from kfc_dask.arrays.rows import Rows, chain
from kfc_dask.io.store.arrays import (
    DamagedError,
    check_present,
    chunk_name,
    create_array,
    open_array,
    present_chunks,
    read_numbers,
    read_rows,
)
from kfc_dask.io.store.locations import Location

_CHUNK_BYTES = 4_000_000
_CHUNKS_A_BLOCK = 4
# A saved table of up to this size is read into memory when its model is loaded.
LOADED_BYTES = 64_000_000
# A model's tables are held in memory together or not at all, up to this many small ones' size.
_HELD_TABLES = 3


def bytes_of(rows: Rows) -> int:
    arrays = rows.like.arrays.values()
    return len(rows) * sum(array.itemsize * math.prod(array.shape[1:]) for array in arrays)


def held_if_small(rows: Rows) -> Rows:
    """Stored rows in this process, where they answer at once and outlive their files."""
    if not (callable(rows.source) and bytes_of(rows) <= LOADED_BYTES):
        return rows
    block = rows.source(0, len(rows))() if len(rows) else rows.like
    whole = InMemory([block], [len(rows)], "calibration")
    return Rows(whole, rows.sizes, rows.like, eager=True)


def are_held(tables: Sequence[Rows]) -> bool:
    """Whether a loaded model has these tables in its memory, and so needs their files no more."""
    sizes = list(map(bytes_of, tables))
    return max(sizes, default=0) <= LOADED_BYTES and sum(sizes) <= _HELD_TABLES * LOADED_BYTES


def _chunk_for(rows: Rows) -> int:
    """Rows a chunk. Where it divides the blocks, tasks write them without being cut again."""
    most = min(max(_CHUNK_BYTES // (8 * (rows.width + 3)), 1), len(rows))
    block = rows.sizes[0]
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
        chunk = _chunk_for(rows) if len(rows) else 1
        zarr.create_group(where.url, zarr_format=3)
        for name, like in arrays.items():
            columns = like.shape[1:]
            create_array(where / name, (len(rows), *columns), (chunk, *columns), like.dtype)
        dtypes = {name: like.dtype.str for name, like in arrays.items()}
        widths = {name: like.shape[1] for name, like in arrays.items() if like.ndim == 2}
        table = cls(where, len(rows), chunk, dtypes, widths)
        if len(rows):
            rows = rows.recut(max(max(rows.sizes) // chunk, 1) * chunk).scheduled()
            stream(rows.map(table._write, rows.positions(), like=OPAQUE).array(), stage)
        return table

    def _write(self, block: Records, positions: np.ndarray) -> None:
        for name, array in block.arrays.items():
            open_array(self.where / name, "r+")[positions[0] : positions[-1] + 1] = array

    def read(self, start: int, stop: int) -> Records:
        return Records(**{name: self._read(name, start, stop) for name in self.dtypes})

    def _read(self, name: str, start: int, stop: int) -> np.ndarray:
        if self.widths.get(name) == 0:  # an array without columns has no chunks
            return np.empty((stop - start, 0), self._like(name).dtype)
        if (like := self._like(name)).dtype.kind in "fiu":
            return read_numbers(self.where / name, like, self.chunk, start, stop)
        return read_rows(self.where / name, start, stop)

    def _like(self, name: str) -> np.ndarray:
        dtype = np.dtype(self.dtypes[name]).newbyteorder("=")
        return np.empty((0, self.widths[name]) if name in self.widths else 0, dtype)

    def __call__(self, start: int, stop: int) -> Any:
        return partial(self.read, start, stop)

    def without(self, names: set[str]) -> "StoredRecords":
        """A reader that spares itself these arrays."""
        return replace(self, dtypes={n: kind for n, kind in self.dtypes.items() if n not in names})

    def rows(self) -> Rows:
        like = Records(**{name: self._like(name) for name in self.dtypes})
        return Rows(self, uniform_sizes(self.length, _CHUNKS_A_BLOCK * self.chunk), like)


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
class Piece:
    """The rows from ``start`` to ``stop`` of a group in a model's folder.

    ``files`` has the checksums of the group's metadata, and ``version`` changes with any file.
    """

    records: StoredRecords
    files: dict[str, str]
    start: int
    stop: int
    version: str = ""

    @classmethod
    def write(cls, rows: Rows, where: Location) -> "Piece":
        records = StoredRecords.write(rows, where, "saving")
        names = ["zarr.json", *(f"{name}/zarr.json" for name in records.dtypes)]
        files = {name: digest((where / name).read_bytes()) for name in names}
        return cls(records, files, 0, len(rows))

    @classmethod
    def described(cls, model: Location, layout: dict[str, Any]) -> "Piece":
        """From its entry in ``model.json``, without a look at its files."""
        where = model / layout["where"]
        shape = {name: layout[name] for name in ("length", "chunk", "dtypes", "widths")}
        return cls(StoredRecords(where, **shape), layout["files"], layout["start"], layout["stop"])

    @property
    def place(self) -> str:
        """The group's path within the model's folder."""
        return f"{self.records.where.parent.name}/{self.records.where.name}"

    @property
    def layout(self) -> dict[str, Any]:
        own = {"where": self.place, "files": self.files, "start": self.start, "stop": self.stop}
        return asdict(self.records) | own

    @property
    def chunks(self) -> range:
        return range(self.start // self.records.chunk, -(-self.stop // self.records.chunk))

    def stamped(self) -> "Piece":
        """With the version that its files have now."""
        return replace(self, version=self.records.where.version())

    def checked(self) -> "Piece":
        """Raise ``DamagedError`` unless its metadata is intact and its chunks are there."""
        piece, records = self.stamped(), self.records
        for name, expected in self.files.items():
            checked_bytes(records.where / name, expected)
        for name in records.dtypes:
            if records.widths.get(name) != 0:
                check_present(records.where / name, self.chunks, name in records.widths)
        return piece

    def whole_chunks(self) -> "Piece":
        """Without the rows at its ends that share a chunk with rows outside it."""
        chunk = self.records.chunk
        start = min(-(-self.start // chunk) * chunk, self.stop)
        stop = self.stop if self.stop == self.records.length else self.stop // chunk * chunk
        return replace(self, start=start, stop=max(start, stop))

    def __len__(self) -> int:
        return self.stop - self.start

    def rows(self) -> Rows:
        rows = self.records.rows()
        return rows if len(self) == len(rows) else rows.window(self.start, self.stop)


# Rows never change, so each can remember where it was last saved or loaded from: the pieces that
# hold some of the rows, by the position of their first row.
_SAVED: WeakKeyDictionary[Rows, dict[int, Piece]] = WeakKeyDictionary()


def remember(rows: Rows, pieces: list[Piece]) -> Rows:
    """Note that the pieces hold these rows."""
    _SAVED[rows] = dict(zip(edges_of(list(map(len, pieces))), pieces, strict=False))
    return rows


def rows_of(pieces: list[Piece]) -> Rows:
    return chain([piece.rows() for piece in pieces])


def window_of(rows: Rows, start: int, stop: int) -> Rows:
    """``rows.window``, for a model's table. A save then leaves its whole chunks where they are."""
    if (start, stop) == (0, len(rows)):
        return rows
    window, pieces = rows.window(start, stop), {}
    for offset, piece in _SAVED.get(rows, {}).items():
        low = max(start - offset, 0)
        high = min(stop - offset, len(piece))
        if low < high:
            part = replace(piece, start=piece.start + low, stop=piece.start + high)
            pieces[offset + low - start] = part
    _SAVED[window] = pieces
    return window


def joined(tables: Sequence[Rows]) -> Rows:
    """``chain``, for parts of a model's table. A save then leaves their whole chunks in place."""
    rows = chain(tables)
    starts = edges_of(list(map(len, tables)))
    _SAVED[rows] = {
        start + offset: piece
        for start, table in zip(starts, tables, strict=False)
        for offset, piece in _SAVED.get(table, {}).items()
    }
    return rows


def save_table(rows: Rows, model: Location, new_group: Callable[[], Location]) -> list[Piece]:
    """Pieces that hold these rows and no others. Only what the folder lacks is written."""
    pieces: list[Piece] = []

    def write_up_to(stop: int) -> None:
        if (start := sum(map(len, pieces))) < stop:
            part = rows if stop - start == len(rows) else rows.window(start, stop)
            pieces.append(Piece.write(part, new_group()))

    for offset, piece in _SAVED.get(rows, {}).items():
        where, staying = piece.records.where, piece.whole_chunks()
        is_here = (model / piece.place).is_within(where)
        if len(staying) and is_here and where.version() == piece.version:
            write_up_to(offset + staying.start - piece.start)
            pieces.append(staying)
    write_up_to(len(rows))
    return pieces or [Piece.write(rows, new_group())]


def remove_other_chunks(pieces: Sequence[Piece]) -> None:
    """Remove the chunks of the pieces' groups that none of the pieces needs."""
    for place, records in {piece.place: piece.records for piece in pieces}.items():
        needed = {index for piece in pieces if piece.place == place for index in piece.chunks}
        if len(needed) * records.chunk < records.length:
            for array in (records.where / name for name in records.dtypes):
                unused = (chunk for chunk in present_chunks(array) if chunk[0] not in needed)
                array.remove_files(map(chunk_name, unused))
