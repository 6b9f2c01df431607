"""Checksummed Zarr arrays, written one whole chunk a task and never read back as zeros."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal

import numpy as np
import zarr
from numcodecs import Blosc
from numcodecs.checksum32 import CRC32C
from zarr.buffer.cpu import Buffer
from zarr.codecs import BloscCodec, Crc32cCodec

from kfc_dask.io.store.locations import Location


class DamagedError(ValueError):
    """Stored data is missing or does not match its checksum."""


def create_array(
    where: Location | dict[str, Any],
    shape: tuple[int, ...],
    chunks: tuple[int, ...],
    dtype: Any,
    **options: Any,
) -> zarr.Array:
    # An unwritten chunk reads as the fill value, which should look like no result.
    kind, fill = np.dtype(dtype).kind, None
    if kind in "OUT":
        dtype = str  # of any length: a fixed one would cut longer labels
    elif kind in "fiu":
        fill = np.nan if kind == "f" else np.iinfo(dtype).min or np.iinfo(dtype).max
    codecs = [BloscCodec(cname="lz4", clevel=1, shuffle="shuffle"), Crc32cCodec()]
    return zarr.create_array(
        where.url if isinstance(where, Location) else where,
        shape=shape,
        chunks=chunks,
        dtype=dtype,
        fill_value=fill,
        compressors=codecs,
        **options,
    )


def array_metadata(*layout: Any, **options: Any) -> bytes:
    """The ``zarr.json`` that ``create_array`` would write."""
    files: dict[str, Any] = {}
    create_array(files, *layout, **options)
    return files["zarr.json"].to_bytes()


def encoded_chunk(metadata: bytes, place: tuple[int, ...], block: np.ndarray) -> bytes:
    """The file that holds this block in the array that ``metadata`` describes."""
    files: dict[str, Any] = {"zarr.json": Buffer.from_bytes(metadata)}
    array = zarr.open_array(files, mode="r+", zarr_format=3)
    array.with_config({"write_empty_chunks": True}).set_block_selection(place, block)
    return files[chunk_name(place)].to_bytes()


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
    open_array(where, "r+")[...] = array


def read_rows(where: Location, start: int = 0, stop: int | None = None) -> np.ndarray:
    """Rows of an array that is chunked by rows alone. A missing or damaged chunk is an error."""
    try:
        array = open_array(where)
    except FileNotFoundError:
        raise DamagedError(f"The array {where} is missing.") from None
    stop, chunk = array.shape[0] if stop is None else stop, array.chunks[0]
    rows = np.empty((stop - start, *array.shape[1:]), array.dtype)
    for index in range(start // chunk, -(-stop // chunk)):
        low, high = max(index * chunk, start), min((index + 1) * chunk, stop)
        file = where / chunk_name((index, *[0] * (array.ndim - 1)))
        try:
            part = rows[low - start : high - start] = array[low:high]
        except (ValueError, RuntimeError) as error:
            raise DamagedError(f"The chunk {file} is damaged: {error}") from None
        # Zarr reads a missing chunk as the fill value, which true data rarely starts with.
        unwritten = np.array_equal(part.flat[0], array.fill_value, equal_nan=part.dtype.kind == "f")
        if unwritten and not file.is_file():
            raise DamagedError(f"The chunk {file} is missing.")
    return rows


def read_numbers(
    where: Location, like: np.ndarray, chunk: int, start: int, stop: int
) -> np.ndarray:
    """``read_rows`` for an array of ``create_array`` whose type and chunks are known.

    Its two codecs run directly. Zarr's own pipeline takes ten times as long, and a tree reads much.
    """
    first, last = start // chunk, -(-stop // chunk)
    chunks = np.empty((last - first, chunk, *like.shape[1:]), like.dtype)
    for index, rows in enumerate(chunks, first):
        file = where / chunk_name((index, *[0] * (like.ndim - 1)))
        try:
            Blosc().decode(CRC32C().decode(file.read_bytes()), rows)
        except FileNotFoundError:
            raise DamagedError(f"The chunk {file} is missing.") from None
        except (ValueError, RuntimeError) as error:
            raise DamagedError(f"The chunk {file} is damaged: {error}") from None
    return chunks.reshape(-1, *like.shape[1:])[start - first * chunk : stop - first * chunk]


def check_present(where: Location, chunks: int, has_columns: bool) -> None:
    present = present_chunks(where)
    for index in range(chunks):
        if (place := (index, *[0] * has_columns)) not in present:
            raise DamagedError(f"The chunk {where / chunk_name(place)} is missing.")
