"""What a job remembers of its model and input, so that resuming mixes in no others."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from kfc_dask.arrays.blocks import Block, SparseRows
from kfc_dask.arrays.rows import Rows, chain

_WINDOWS, _WINDOW_ROWS = 8, 8192
SAMPLED_ROWS = _WINDOWS * _WINDOW_ROWS


def _short_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _hash_block(block: Block) -> str:
    hashes = pd.util.hash_pandas_object(pd.DataFrame(block), index=False)
    return hashlib.sha256(hashes.to_numpy().tobytes()).hexdigest()


def rows_fingerprint(rows: Rows) -> str:
    """The shape, and the values in evenly spaced windows that take in the first and last row."""
    size = len(rows)
    starts = np.unique(np.linspace(0, max(size - _WINDOW_ROWS, 0), _WINDOWS).astype(int)).tolist()
    length = min(_WINDOW_ROWS, size)
    windows = chain([rows.window(at, at + length) for at in starts]).recut(length)
    return _short_digest(
        str([size, rows.width, windows.per_block(_hash_block, stage="checking X")])
    )


def _exact_parts(block: Block) -> list[np.ndarray]:
    """Arrays of plain numbers that differ whenever the block's values do."""
    if isinstance(block, np.ndarray) and block.dtype.kind in "biuf":
        return [block]
    if isinstance(block, SparseRows):
        block = block.sorted_indices()
        return [block.data, block.indices.astype(np.int64), block.indptr.astype(np.int64)]
    frame = pd.DataFrame(block.astype(object) if isinstance(block, np.ndarray) else block)
    plain = [isinstance(kind, np.dtype) and kind.kind in "biuf" for kind in frame.dtypes]
    if all(plain) and frame.dtypes.nunique() == 1:
        return [frame.to_numpy()]
    return [
        (column if is_plain else pd.util.hash_pandas_object(column, index=False)).to_numpy()
        for (_, column), is_plain in zip(frame.items(), plain, strict=True)
    ]


def input_hash(*blocks: Block) -> str:
    """Of every value in the blocks, however they lie in memory."""
    digest = hashlib.sha256()
    for part in (part for block in blocks for part in _exact_parts(block)):
        digest.update(f"{part.dtype.str}{part.shape}".encode())
        digest.update(np.ascontiguousarray(part).data)
    return digest.hexdigest()[:32]


def _mixed(hashes: np.ndarray, values: np.ndarray) -> np.ndarray:
    hashes = (hashes ^ values) * np.uint64(0x9E3779B97F4A7C15)
    return hashes ^ (hashes >> np.uint64(29))


def _column_bits(column: pd.Series) -> np.ndarray:
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "iuf":
        return column.to_numpy(f"{column.dtype.kind}8").view(np.uint64)
    return pd.util.hash_pandas_object(column, index=False).to_numpy()


def _summed_hashes(block: Block, positions: np.ndarray) -> int:
    hashes = pd.util.hash_array(positions)
    if isinstance(block, SparseRows):
        cells = block.tocoo()
        hashes = _mixed(hashes[cells.row], cells.col.astype(np.uint64))
        block = cells.data
    for _, column in pd.DataFrame(block, copy=False).items():
        hashes = _mixed(hashes, _column_bits(column))
    return int(pd.util.hash_array(hashes).sum())


def content_hash(rows: Rows) -> str:
    """Of every value and its place, whatever the blocks."""
    total = sum(rows.per_block(_summed_hashes, rows.positions(), stage="checking the data"))
    return f"{len(rows)}x{rows.width} {total % 2**64:016x}"


def _described(value: Any) -> Any:
    """The same in every process, unlike a repr with an address in it."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return sorted((str(key), _described(item)) for key, item in value.items())
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, list | tuple):
        return list(map(_described, value))
    if hasattr(value, "__code__"):
        constants = [c for c in value.__code__.co_consts if isinstance(c, int | float)]
        return [value.__qualname__, value.__code__.co_names, constants]
    return type(value).__name__


def settings_fingerprint(settings: Mapping[str, Any]) -> str:
    return _short_digest(str(_described(settings)))


def block_checksums(block: np.ndarray, positions: np.ndarray) -> np.ndarray:
    # The golden ratio gives each position its own weight, so that the order of rows counts.
    weights = 0.5 + (positions * 0.6180339887498949) % 1
    return np.concatenate([weights @ np.maximum(block, 0), weights @ np.maximum(-block, 0)])


def table_checksums(rows: Rows) -> list[float]:
    """Sums that differ between tables, but only by rounding between chunkings of one table."""
    return np.sum(
        rows.per_block(block_checksums, rows.positions(), stage="fingerprinting"), axis=0
    ).tolist()


def same_model(a: Mapping[str, Any], b: Mapping[str, Any]) -> bool:
    """A seeded fit repeated on another cluster is the same model, though its last digits differ."""
    alike = a["settings"] == b["settings"] and len(a["numbers"]) == len(b["numbers"])
    return alike and np.allclose(a["numbers"], b["numbers"], rtol=1e-10, atol=0)
