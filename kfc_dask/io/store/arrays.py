"""Checksummed Zarr arrays, written one whole chunk a task and never read back as zeros."""

import json
import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import zarr
from numcodecs import Blosc
from numcodecs.checksum32 import CRC32C
from zarr.buffer.cpu import Buffer
from zarr.codecs import BloscCodec, Crc32cCodec

from kfc_dask.io.store.locations import Location

# Blosc does not shuffle a larger unit.
_LARGEST_SHUFFLED_BYTES = 255


class DamagedError(ValueError):
    """Stored data is missing or does not match its checksum."""


def _shuffled_bytes(chunks: tuple[int, ...], dtype: np.dtype) -> int:
    """The unit whose like bytes Blosc puts side by side.

    With a whole row as the unit, each column is compressed by itself. That halves a table of codes
    and counts.
    """
    row = dtype.itemsize * math.prod(chunks[1:])
    return row if 0 < row <= _LARGEST_SHUFFLED_BYTES else dtype.itemsize


def create_array(
    where: Location | dict[str, Any],
    shape: tuple[int, ...],
    chunks: tuple[int, ...],
    dtype: Any,
    **options: Any,
) -> zarr.Array:
    # An unwritten chunk reads as the fill value, which should look like no result.
    kind, fill = np.dtype(dtype).kind, None
    # Text has any length, since a fixed one would cut longer labels.
    dtype = str if kind in "OUT" else np.dtype(dtype).newbyteorder("<")
    if kind in "fiu":
        fill = np.nan if kind == "f" else np.iinfo(dtype).min or np.iinfo(dtype).max
    unit = _shuffled_bytes(chunks, np.dtype(dtype)) if kind in "fiu" else None
    codecs = [BloscCodec(cname="lz4", clevel=1, shuffle="shuffle", typesize=unit), Crc32cCodec()]
    return zarr.create_array(
        where.url if isinstance(where, Location) else where,
        shape=shape,
        chunks=tuple(max(size, 1) for size in chunks),  # also for an array with no columns
        dtype=dtype,
        fill_value=fill,
        compressors=codecs,
        zarr_format=3,  # whatever the user's Zarr configuration says
        **options,
    )


def array_metadata(
    shape: tuple[int, ...], chunks: tuple[int, ...], dtype: Any, **options: Any
) -> dict[str, Any]:
    """The ``zarr.json`` that ``create_array`` would write."""
    files: dict[str, Any] = {}
    create_array(files, shape, chunks, dtype, **options)
    return json.loads(files["zarr.json"].to_bytes())


def encoded_chunk(metadata: dict[str, Any], place: tuple[int, ...], block: np.ndarray) -> bytes:
    """The file that holds this block in the array that ``metadata`` describes."""
    files: dict[str, Any] = {"zarr.json": Buffer.from_bytes(json.dumps(metadata).encode())}
    array = zarr.open_array(files, mode="r+", zarr_format=3)
    array.with_config({"write_empty_chunks": True}).set_block_selection(place, block)
    return files[array.metadata.encode_chunk_key(place)].to_bytes()


def open_array(where: Location, mode: Literal["r", "r+"] = "r") -> zarr.Array:
    # By default Zarr skips a chunk of fill values, which then looks like one never written.
    array = zarr.open_array(where.url, mode=mode, zarr_format=3)
    return array.with_config({"write_empty_chunks": True})


def chunk_name(place: Sequence[int], separator: str = "/") -> str:
    return separator.join(["c", *map(str, place)])


def present_chunks(where: Location, separator: str = "/") -> set[tuple[int, ...]]:
    files = [f"c/{name}" for name in (where / "c").files()] if separator == "/" else where.names()
    names = (name.split(separator) for name in files)
    return {
        tuple(map(int, place))
        for prefix, *place in names
        if prefix == "c" and place and all(map(str.isdigit, place))
    }


def write_whole(array: np.ndarray, where: Location) -> None:
    create_array(where, array.shape, array.shape, array.dtype)
    open_array(where, "r+")[...] = array


def read_rows(where: Location, start: int = 0, stop: int | None = None) -> np.ndarray:
    """Rows of an array that is chunked by rows alone. A missing or damaged chunk is an error."""
    try:
        array = open_array(where)
    except FileNotFoundError:
        raise DamagedError(f"The array {where} is missing.") from None
    stop = array.shape[0] if stop is None else stop
    chunk = array.chunks[0]
    rows = np.empty((stop - start, *array.shape[1:]), array.dtype)
    for index in range(start // chunk, -(-stop // chunk)):
        low = max(index * chunk, start)
        high = min((index + 1) * chunk, stop)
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
    chunks = np.empty((last - first, chunk, *like.shape[1:]), like.dtype.newbyteorder("<"))
    for index, rows in enumerate(chunks, first):
        file = where / chunk_name((index, *[0] * (like.ndim - 1)))
        try:
            Blosc().decode(CRC32C().decode(file.read_bytes()), rows)
        except FileNotFoundError:
            raise DamagedError(f"The chunk {file} is missing.") from None
        except (ValueError, RuntimeError) as error:
            raise DamagedError(f"The chunk {file} is damaged: {error}") from None
    return chunks.reshape(-1, *like.shape[1:])[start - first * chunk : stop - first * chunk]


def check_present(where: Location, chunks: range, has_columns: bool) -> None:
    present = present_chunks(where)
    for index in chunks:
        if (place := (index, *[0] * has_columns)) not in present:
            raise DamagedError(f"The chunk {where / chunk_name(place)} is missing.")
