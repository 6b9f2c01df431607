"""A table as a recipe for any run of its rows, so that re-cutting and aligning it cost nothing."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

import dask.array as da
import numpy as np
import pandas as pd

from kfc_dask.blocked.execute import compute
from kfc_dask.blocked.graph import Lazy, call, share, to_dask_array

Block: TypeAlias = Any  # a NumPy array or a pandas DataFrame


def take(block: Block, rows: slice | np.ndarray) -> Block:
    return block.iloc[rows] if isinstance(block, pd.DataFrame) else block[rows]


def concatenate(*blocks: Block) -> Block:
    if len(blocks) == 1:
        return blocks[0]
    if not isinstance(blocks[0], pd.DataFrame):
        return np.concatenate(blocks)
    # Partitions may each know only their own categories, and pandas then drops the type.
    categorical = blocks[0].select_dtypes("category").columns
    return pd.concat(blocks).astype(dict.fromkeys(categorical, "category"))


def uniform_sizes(total: int, chunk: int) -> tuple[int, ...]:
    full, rest = divmod(total, chunk)
    return (chunk,) * full + (rest,) * (rest > 0)


@dataclass(frozen=True)
class Rows:
    """Rows in blocks of ``sizes``. ``read(start, stop)`` is the expression for any run of them.

    ``like`` is an empty block with the table's columns and type. ``local`` rows are in this
    process's memory and cheap to work on, so passes over them skip the scheduler. Targets that
    were picked from a larger table carry their ``numbers`` in it.
    """

    read: Callable[[int, int], Any]
    sizes: tuple[int, ...]
    like: Block
    local: bool = False
    numbers: "Rows | None" = None

    @classmethod
    def from_blocks(
        cls, blocks: Sequence[Lazy], sizes: Sequence[int], like: Block, local: bool = False
    ) -> "Rows":
        blocks = [block for block, size in zip(blocks, sizes, strict=True) if size]
        sizes = tuple(int(size) for size in sizes if size)
        starts = [0, *accumulate(sizes)]
        shared: dict[int, Lazy] = {}

        def piece(i: int, start: int, stop: int) -> Lazy:
            if start <= starts[i] and starts[i + 1] <= stop:
                return blocks[i]
            if i not in shared:
                shared[i] = share(blocks[i], "rows")
            return call(take, shared[i], slice(max(start - starts[i], 0), stop - starts[i]))

        def read(start: int, stop: int) -> Lazy:
            touched = range(bisect_right(starts, start) - 1, bisect_left(starts, stop))
            pieces = [piece(i, start, stop) for i in touched]
            return pieces[0] if len(pieces) == 1 else call(concatenate, *pieces)

        return cls(read, sizes, like, local)

    def __len__(self) -> int:
        return sum(self.sizes)

    @property
    def width(self) -> int:
        return math.prod(self.like.shape[1:])

    def spans(self) -> Iterator[tuple[int, int]]:
        return pairwise([0, *accumulate(self.sizes)])

    def blocks(self) -> list[Any]:
        return [self.read(start, stop) for start, stop in self.spans()]

    def positions(self) -> "Rows":
        """Each row's number, in the same blocks."""
        like = np.empty(0, np.int64)
        return replace(self, read=lambda start, stop: call(np.arange, start, stop), like=like)

    def map(self, function: Callable[..., Block], *others: Any, like: Block = None) -> "Rows":
        """Apply a row-wise function. Other ``Rows`` give the same rows; the rest go as they are."""

        def read(start: int, stop: int) -> Lazy:
            arguments = (
                item.read(start, stop) if isinstance(item, Rows) else item for item in others
            )
            return call(function, self.read(start, stop), *arguments)

        local = self.local and all(item.local for item in others if isinstance(item, Rows))
        return Rows(read, self.sizes, self.like if like is None else like, local)

    def survey(self, function: Callable[..., Any], *others: Any, stage: str) -> list[Any]:
        """Compute a small result for each block."""
        results = self.map(function, *others)
        return compute(results.blocks(), stage, here=results.local)

    def recut(self, chunk: int) -> "Rows":
        """Blocks of exactly ``chunk`` rows, but for the last."""
        return replace(self, sizes=uniform_sizes(len(self), chunk))

    def limit(self, chunk: int) -> "Rows":
        """The same blocks, with those over ``chunk`` rows split evenly."""
        even = (uniform_sizes(size, -(-size // -(-size // chunk))) for size in self.sizes)
        return replace(self, sizes=tuple(size for sizes in even for size in sizes))

    def scheduled(self) -> "Rows":
        """The same rows, with all work on them left to the scheduler."""
        return replace(self, local=False)

    def gather(self, stage: str = "gathering") -> Block:
        return concatenate(*compute(self.blocks(), stage, here=self.local) or [self.like])

    def to_dask(self, label: str) -> da.Array:
        like = np.asarray(self.like)
        blocks = self.map(np.asarray).blocks() or [like]
        chunks = (self.sizes or (0,), *((size,) for size in like.shape[1:]))
        return to_dask_array(blocks, chunks, like.dtype, label)
