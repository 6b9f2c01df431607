"""Checksummed Zarr arrays, written one whole chunk a task and never read back as zeros."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import zarr
from zarr.codecs import BloscCodec, Crc32cCodec

from kfc_dask.blocked.execute import keep, stream
from kfc_dask.blocked.graph import Lazy, call
from kfc_dask.blocked.rows import Rows, uniform_sizes
from kfc_dask.store.locations import Location

TASKS_A_BATCH = 2048
_CHUNK_BYTES = 2_000_000


class DamagedError(ValueError):
    """Stored data is missing or does not match its checksum."""


def create_array(
    where: Location, shape: tuple[int, ...], chunks: tuple[int, ...], dtype: Any, **options: Any
) -> zarr.Array:
    # An unwritten chunk reads as the fill value, which should look like no result.
    kind, fill = np.dtype(dtype).kind, None
    if kind in "OUT":
        dtype = str  # of any length: a fixed one would cut longer labels
    elif kind in "fiu":
        fill = np.nan if kind == "f" else np.iinfo(dtype).min or np.iinfo(dtype).max
    codecs = [BloscCodec(cname="lz4", clevel=1, shuffle="shuffle"), Crc32cCodec()]
    return zarr.create_array(
        where.url,
        shape=shape,
        chunks=chunks,
        dtype=dtype,
        fill_value=fill,
        compressors=codecs,
        **options,
    )


def open_array(where: Location, mode: Literal["r", "r+"] = "r") -> zarr.Array:
    # By default Zarr skips a chunk of fill values, which then looks like one never written.
    array = zarr.open_array(where.url, mode=mode, zarr_format=3)
    return array.with_config({"write_empty_chunks": True})


def chunk_name(place: Sequence[int]) -> str:
    return "/".join(["c", *map(str, place)])


def present_chunks(where: Location) -> set[tuple[int, ...]]:
    names = (name.split("/") for name in (where / "c").files())
    return {tuple(map(int, name)) for name in names if name[-1].isdigit()}


def intact_chunks(where: Location, places: Sequence[tuple[int, ...]]) -> list[tuple[int, ...]]:
    """Those of the chunks that match their checksums."""
    array, intact = open_array(where), []
    for place in places:
        with suppress(ValueError, RuntimeError):
            array.get_block_selection(place)
            intact.append(place)
    return intact


def write_whole(array: np.ndarray, where: Location) -> None:
    create_array(where, array.shape, array.shape, array.dtype)
    write_chunk(array, where, (0,) * array.ndim)


def read_whole(where: Location) -> np.ndarray:
    array = open_array(where)
    chunk = where / chunk_name((0,) * array.ndim)
    if not chunk.is_file():
        raise DamagedError(f"The chunk {chunk} is missing.")
    try:
        return array[...]
    except (ValueError, RuntimeError) as error:
        raise DamagedError(f"The chunk {chunk} is damaged: {error}") from None


def write_chunk(block: np.ndarray, where: Location, place: tuple[int, ...]) -> None:
    open_array(where, "r+").set_block_selection(place, block)


@dataclass(frozen=True)
class StoredTable:
    """A float64 table whose last column is never NaN, so that a missing chunk shows."""

    where: Location
    shape: tuple[int, int]
    chunk: int

    @classmethod
    def write(
        cls, rows: Rows, where: Location, stage: str, shipped: Sequence[Lazy] = ()
    ) -> "StoredTable":
        chunk = min(max(_CHUNK_BYTES // (8 * rows.width), 1), len(rows))
        table = cls(where, (len(rows), rows.width), chunk)
        create_array(where, table.shape, (chunk, rows.width), np.float64)
        spans = list(rows.recut(max(max(rows.sizes) // chunk, 1) * chunk).spans())
        keep(shipped)
        writes = (call(table.write_rows, rows.read(*span), span[0]) for span in spans)
        stream(writes, len(spans), TASKS_A_BATCH, stage)
        return table

    def write_rows(self, block: np.ndarray, start: int) -> None:
        open_array(self.where, "r+")[start : start + len(block)] = block

    def read(self, start: int, stop: int) -> np.ndarray:
        try:
            array = open_array(self.where)
        except FileNotFoundError:
            raise DamagedError(f"The array {self.where} is missing.") from None
        block = np.empty((stop - start, self.shape[1]))
        for index in range(start // self.chunk, -(-stop // self.chunk)):
            low, high = max(index * self.chunk, start), min((index + 1) * self.chunk, stop)
            name = self.where / chunk_name((index, 0))
            try:
                block[low - start : high - start] = array[low:high]
            except (ValueError, RuntimeError) as error:
                raise DamagedError(f"The chunk {name} is damaged: {error}") from None
            if np.isnan(block[low - start, -1]):
                raise DamagedError(f"The chunk {name} is missing.")
        return block

    def check_present(self) -> None:
        present = present_chunks(self.where)
        for index in range(-(-self.shape[0] // self.chunk)):
            if (index, 0) not in present:
                raise DamagedError(f"The chunk {self.where / chunk_name((index, 0))} is missing.")

    def rows(self) -> Rows:
        sizes = uniform_sizes(self.shape[0], 8 * self.chunk)
        return Rows(lambda *span: call(self.read, *span), sizes, np.empty((0, self.shape[1])))
