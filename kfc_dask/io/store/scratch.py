"""Rows that a fit needs several times, computed once."""

import math
import pickle
import tempfile
import uuid
import weakref
from functools import partial
from typing import Any, Self

import dask.array as da
import numpy as np

from kfc_dask.arrays.blocks import Block, Records, take
from kfc_dask.arrays.execute import is_remote, stream
from kfc_dask.arrays.inputs import from_memory
from kfc_dask.arrays.layers import OPAQUE
from kfc_dask.arrays.rows import Rows, chain
from kfc_dask.io.store.checkpoints import Stage
from kfc_dask.io.store.locations import Location
from kfc_dask.io.store.records import StoredRecords

# Rows of up to this size are held in this process.
HELD_BYTES = 256_000_000


def row_bytes(like: Records) -> int:
    return sum(array.itemsize * math.prod(array.shape[1:]) for array in like.arrays.values())


def is_small(rows: Rows) -> bool:
    size = 4 if isinstance(rows.like, Records) and rows.like.points.dtype == np.float32 else 8
    return len(rows) * (size * rows.cells + 8) <= HELD_BYTES


def hold(rows: Rows, stage: str, label: str = "rows") -> Rows:
    """Computed once: into this process if they are small, else into the workers' memory."""
    rows = checkpointed(rows, stage)
    return (
        from_memory(rows.gather(stage), label) if is_small(rows) else rows.scheduled().persisted()
    )


def _write_block(block: Block, positions: np.ndarray, folder: Location, durable: bool) -> None:
    file = folder / str(positions[0])
    with file.replacing() if durable else file.open("wb") as opened:
        pickle.dump(block, opened, pickle.HIGHEST_PROTOCOL)


def _read_block(file: Location, start: int, stop: int) -> Block:
    return take(pickle.loads(file.read_bytes()), slice(start, stop))


def _written(rows: Rows, folder: Location, stage: str, durable: bool = False) -> Rows:
    stream(rows.map(_write_block, rows.positions(), folder, durable, like=OPAQUE).array(), stage)
    starts = np.cumsum([0, *rows.sizes[:-1]])
    readers = (partial(partial, _read_block, folder / str(start)) for start in starts)
    return chain([Rows(r, (n,), rows.like) for r, n in zip(readers, rows.sizes, strict=True)])


def checkpointed(rows: Rows, stage: str) -> Rows:
    """Lazy rows by way of the fit's checkpoint, if it has one."""
    own = Stage.next(f"rows of {stage}")
    if own.file is None or rows.eager or not rows.sizes:
        return rows

    def write() -> tuple[Rows, Location, str]:
        folder = Location(f"{own.file}.{uuid.uuid4().hex}")
        return _written(rows, folder, stage, durable=True), folder, folder.version()

    kept, _, _ = own.result(write, lambda found: found[1].version() == found[2])
    return kept.with_sizes(rows.sizes)


def written(rows: Rows, store: Any, stage: str) -> StoredRecords:
    where = Location.of(store) / f"calibration-{uuid.uuid4().hex}.zarr"
    return StoredRecords.write(rows, where, stage)


def kept(rows: Rows, store: Any, stage: str) -> Rows:
    """The rows, computed once and for good: into a new child of ``store``, or else into memory."""
    if store is None:
        return hold(rows, stage, "calibration")
    own = Stage.next(f"table of {stage}")

    def write() -> tuple[StoredRecords, str | None]:
        table = written(rows, store, stage)
        if own.file is None:
            return table, None
        table.where.sync(below=True)
        return table, table.where.version()

    def is_whole(found: tuple[StoredRecords, str | None]) -> bool:
        where = found[0].where
        return where.parent == Location.of(store) and where.version() == found[1]

    return own.result(write, is_whole)[0].rows()


def kept_for_reading(rows: Rows, store: Any, stage: str) -> Rows:
    """As ``kept``, but a large table goes to a temporary folder, where tasks read parts of it."""
    # Other machines cannot see this one's temporary folder.
    if store is not None or is_remote() or len(rows) * row_bytes(rows.like) <= HELD_BYTES // 2:
        return kept(rows, store, stage)
    table = written(checkpointed(rows, stage), tempfile.gettempdir(), stage)
    weakref.finalize(table, table.where.remove)
    return table.rows()


class Scratch:
    """A context that keeps rows for one fit, in ``store`` if there is one, and then drops them."""

    def __init__(self, store: Any = None) -> None:
        self.store = store
        self.folders: list[Location] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for folder in self.folders:
            folder.remove()

    @property
    def is_shared(self) -> bool:
        """Whether all workers see its files. Other machines miss this one's temporary folder."""
        return self.store is not None or not is_remote()

    def last_as_long_as(self, rows: Rows) -> None:
        """Stay while these rows are on the workers: Dask computes them again if one dies."""
        if isinstance(rows.source, da.Array):
            while self.folders:
                weakref.finalize(rows, self.folders.pop().remove)

    def keep_like(self, rows: Rows, source: Rows, stage: str) -> Rows:
        """In this process if the ``source`` that they were made from is."""
        if source.eager:
            return from_memory(checkpointed(rows, stage).gather(stage))
        return self.keep(rows, stage)

    def keep(self, rows: Rows, stage: str) -> Rows:
        given, rows = rows, checkpointed(rows, stage)
        if rows.eager or not rows.sizes:
            return rows
        # Other machines spill to their own disks.
        if not self.is_shared or (self.store is None and is_small(rows)):
            return rows.persisted()
        return self.write(rows, stage) if rows is given else rows

    def write(self, rows: Rows, stage: str) -> Rows:
        """Into files that any task can read. The scratch must be shared."""
        parent = Location.of(tempfile.gettempdir() if self.store is None else self.store)
        self.folders.append(folder := parent / f"scratch-{uuid.uuid4().hex}")
        return _written(rows, folder, stage)
