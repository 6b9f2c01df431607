"""The inner step of binned tuning: add one pair to a bin's moments, in one vector operation."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from kfc_dask.compute.jit import inlined
from kfc_dask.compute.lanes import broadcast, call_llvm
from kfc_dask.compute.tiles import zero_tiles

# A bin holds the sums of value x (1, t, t^2, t^3), for two values at a time: one cache line.
ORDER = 4
_LINE = 2 * ORDER


@intrinsic
def _add_moments(typing: Any, flat: Any, at: Any, t: Any, first: Any, second: Any) -> Any:
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        array, offset, *scalars = arguments
        t, first, second = (broadcast(builder, scalar, _LINE) for scalar in scalars)
        ones = t.type([1.0] * _LINE)

        def pick(flags: list[int], yes: ir.Value, no: ir.Value) -> ir.Value:
            return builder.select(ir.VectorType(ir.IntType(1), _LINE)(flags), yes, no)

        powers = builder.fmul(
            pick([0, 1, 0, 1] * 2, t, ones), pick([0, 0, 1, 1] * 2, builder.fmul(t, t), ones)
        )
        values = pick([1] * ORDER + [0] * ORDER, first, second)
        data = context.make_array(signature.args[0])(context, builder, array).data
        line = builder.bitcast(builder.gep(data, [offset]), t.type.as_pointer())
        total = call_llvm(builder, "fmuladd", powers, values, builder.load(line, align=8))
        builder.store(total, line, align=8)

    return types.void(flat, types.intp, types.float64, types.float64, types.float64), lower


@inlined
def scatter_row(
    moments: np.ndarray, bins: np.ndarray, offsets: np.ndarray, values: np.ndarray, j: int
) -> None:
    """Add ``values[j]`` to each lane's bin, at the lane's offset within it."""
    pairs, lanes, count = moments.shape[:3]
    for pair in range(pairs):
        first, second = values[j, 2 * pair], values[j, 2 * pair + 1]
        if first != 0.0 or second != 0.0:  # class indicators are mostly zero
            for lane in range(lanes):
                at = ((pair * lanes + lane) * count + bins[lane]) * _LINE
                _add_moments(moments, at, offsets[lane], first, second)


def empty_moments(
    tiles: np.ndarray, values: np.ndarray, bins: int
) -> tuple[np.ndarray, np.ndarray]:
    """Zero moments (tile, value pair, lane, bin, line), and the values padded to whole pairs."""
    padded = np.zeros((len(values), values.shape[1] + values.shape[1] % 2))
    padded[:, : values.shape[1]] = values
    line_tiles = np.empty((len(tiles), _LINE))
    return zero_tiles(line_tiles, padded.shape[1] // 2, tiles.shape[-1], bins), padded


def moments_by_query(moments: np.ndarray, queries: int, values: int) -> np.ndarray:
    """The same moments as (query, value, bin, power)."""
    tiles, pairs, lanes, bins, _ = moments.shape
    split = moments.reshape(tiles, pairs, lanes, bins, 2, ORDER).transpose(0, 2, 1, 4, 3, 5)
    return split.reshape(tiles * lanes, 2 * pairs, bins, ORDER)[:queries, :values]
