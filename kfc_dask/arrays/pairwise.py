"""Work on every pair of a block of queries and a block of calibration rows."""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from numbers import Integral
from typing import Any

import dask.array as da
import numpy as np

from kfc_dask.arrays.layers import OPAQUE, Operand, blockwise, merged
from kfc_dask.arrays.rows import Rows, operands_of

# A block has 32 MB, half of the documented limit, since a worker also holds its encoded copy.
_MATRIX_CELLS = 4_000_000


def _over_blocks(function: Any, blocks: list[Any], merge: Any, queries: Any, *others: Any) -> Any:
    return reduce(merge, (function(queries, block, *others) for block in blocks))


def pairwise_reduce(
    function: Callable[..., Any],
    queries: Rows,
    calibration: Rows,
    *others: Any,
    merge: Callable[[Any, Any], Any] = operator.add,
) -> Rows:
    """For each block i of the queries, ``function(block i, block j, *others)`` merged over j.

    Other ``Rows`` give their block i.
    """
    if queries.eager and calibration.eager:
        at_once = partial(_over_blocks, function, calibration.blocks("summing"), merge)
        return queries.map(at_once, *others, like=OPAQUE)
    first, *rest = operands_of([queries, *others])
    arguments = [first, Operand(calibration.operand, "j"), *rest]
    if len(calibration.sizes) == 1:
        sums = blockwise(function, arguments, "i", OPAQUE, "pairs")
    else:
        pairs = blockwise(function, arguments, "ij", np.empty((0, 0), object), "pairs")
        sums = merged(pairs, merge, "sums")
    return Rows(sums, queries.sizes, OPAQUE)


def _block_shape(chunks: Any, queries: int, rows: int) -> tuple[int, int]:
    pair = chunks if isinstance(chunks, tuple | list) else (chunks, chunks)
    if len(pair) != 2 or not all(
        size == "auto" or (isinstance(size, Integral) and int(size) >= 1) for size in pair
    ):
        raise ValueError(
            f"chunks must be 'auto', a positive integer or a pair of those, got {chunks!r}."
        )
    block_queries, block_rows = pair
    if block_rows == "auto":
        usual = math.isqrt(_MATRIX_CELLS) if block_queries == "auto" else block_queries
        block_rows = min(max(_MATRIX_CELLS // min(usual, queries), 1), 250_000)
    block_rows = min(block_rows, rows)
    return min(
        max(_MATRIX_CELLS // block_rows, 1) if block_queries == "auto" else block_queries, queries
    ), block_rows


def pairwise_matrix(
    function: Callable[[Any, Any], np.ndarray], queries: Rows, rows: Rows, chunks: Any, label: str
) -> da.Array:
    """The lazy matrix of ``function(block i, block j)``. Unlike a sum's, its blocks take memory."""
    block_queries, block_rows = _block_shape(chunks, len(queries), len(rows))
    operands = [
        Operand(queries.recut(block_queries).operand),
        Operand(rows.recut(block_rows).operand, "j"),
    ]
    return blockwise(function, operands, "ij", np.empty((0, 0)), label)
