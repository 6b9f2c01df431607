"""The two kinds of Dask layer that everything is built from: blockwise, and a tree reduction."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.utils import funcname

from kfc_dask.arrays.sources import Reads

_FAN_IN = 4


@dataclass(frozen=True)
class Operand:
    """An argument that comes in blocks, along axis i (queries) or j (calibration rows)."""

    blocks: da.Array | Reads
    axis: str = "i"

    @property
    def index(self) -> str:
        """The columns are one block, on an axis of their own."""
        return {"i": "ik", "j": "jl"}[self.axis][: self.blocks.ndim]


@dataclass(frozen=True)
class _BlockCall:
    """A task's function: it holds the constant arguments, and gets the operands' blocks."""

    function: Callable[..., Any]
    arguments: list[Any]
    operands: list[tuple[int, bool, int]]

    def __call__(self, *blocks: Any) -> Any:
        arguments = list(self.arguments)
        for (place, unread, dropped_axes), block in zip(self.operands, blocks, strict=True):
            if unread:
                block = block()
            else:
                for _ in range(dropped_axes):  # Dask lists the blocks along an axis that is dropped
                    (block,) = block
            arguments[place] = block
        return self.function(*arguments)


def blockwise(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    out: str,
    meta: np.ndarray,
    label: str | None = None,
    sizes: Sequence[int] | None = None,
) -> da.Array:
    """``da.blockwise``, with a name that follows from the function and its arguments."""
    operands = {at: item for at, item in enumerate(arguments) if isinstance(item, Operand)}
    names = [operands[at].blocks.name if at in operands else a for at, a in enumerate(arguments)]
    call = _BlockCall(
        function,
        [None if at in operands else item for at, item in enumerate(arguments)],
        [
            (at, isinstance(item.blocks, Reads), len(set(item.index) - set(out)))
            for at, item in operands.items()
        ],
    )
    columns = {"k": meta.shape[1]} if "k" in out else {}
    had_columns = any("k" in item.index for item in operands.values())
    return da.blockwise(
        call,
        out,
        *(part for item in operands.values() for part in (item.blocks, item.index)),
        name=f"{label or funcname(function).strip('_')}-{tokenize(function, names, out, sizes)}",
        meta=meta,
        align_arrays=False,
        adjust_chunks=({"i": tuple(sizes)} if sizes else {}) | columns,
        new_axes=None if had_columns else columns,
    )


def _unchanged(block: Any, **_: Any) -> Any:
    return block


def _merge_all(merge: Callable[[Any, Any], Any], blocks: Any, **_: Any) -> Any:
    # Dask also calls this on an empty array, to learn the result's type.
    return reduce(merge, blocks) if isinstance(blocks, list) else blocks


def merged(partials: da.Array, merge: Callable[[Any, Any], Any], label: str) -> da.Array:
    """Partial results merged along the last axis, in a tree, so that few wait at a time."""
    return da.reduction(
        partials,
        _unchanged,
        partial(_merge_all, merge),
        axis=-1,
        dtype=object,
        split_every=_FAN_IN,
        concatenate=False,
        name=label,
        meta=np.empty((0,) * (partials.ndim - 1), object),
    )
