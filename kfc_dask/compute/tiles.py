"""Rows of queries to and from tiles: (tile, column, lane) arrays that ``Lanes`` are loaded from."""

import math

import numpy as np
from numpy.typing import DTypeLike

from kfc_dask.compute.lanes import TILE_BYTES

_CACHE_LINE = 64
# A tile is compared with this many rows at a time, which fit the first-level cache. Distance,
# kernel and sum each have their own loop over such a run, as one fused loop runs out of registers.
RUN = 64


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike = np.float64) -> np.ndarray:
    """Zeros that start on a cache line, so that no vector load straddles two."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    return memory[start : start + size].view(dtype).reshape(shape)


def zero_tiles(like: np.ndarray, *lines: int) -> np.ndarray:
    """Zeros with the tiles and lanes of ``like`` and the given dimensions between them."""
    return aligned_zeros((len(like), *lines, like.shape[-1]), like.dtype)


def run_buffers(like: np.ndarray, count: int) -> np.ndarray:
    """Scratch for ``count`` runs, with the lanes of ``like``."""
    return aligned_zeros((count, RUN, like.shape[-1]), like.dtype)


def to_tiles(rows: np.ndarray, dtype: DTypeLike = np.float64) -> np.ndarray:
    """Spare lanes of the last tile repeat the last row."""
    lanes = TILE_BYTES // np.dtype(dtype).itemsize
    full, rest = divmod(len(rows), lanes)
    width = rows.shape[1]
    tiles = aligned_zeros((full + (rest > 0), width, lanes), dtype)
    by_row = tiles.transpose(0, 2, 1)
    by_row[:full] = rows[: full * lanes].reshape(full, lanes, width)
    if rest:
        by_row[full, :rest] = rows[-rest:]
        by_row[full, rest:] = rows[-1]
    return tiles


def from_tiles(tiles: np.ndarray, count: int) -> np.ndarray:
    """The first ``count`` rows, in float64."""
    by_row = np.ascontiguousarray(np.moveaxis(tiles, -1, 1), dtype=np.float64)
    return by_row.reshape(len(tiles) * tiles.shape[-1], *tiles.shape[1:-1])[:count]


def plain(array: np.ndarray, dtype: DTypeLike = np.float64) -> np.ndarray:
    """C-contiguous and writable: Numba compiles anew for every other layout."""
    return np.require(array, dtype, ["C", "W", "E"])
