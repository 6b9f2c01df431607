"""A method's result as a recipe for each block of queries: to compute, stay lazy, or be written."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import dask.array as da
import numpy as np

from kfc_dask.blocked.execute import compute
from kfc_dask.blocked.graph import Lazy, call, to_dask_array
from kfc_dask.blocked.plan import Workload
from kfc_dask.blocked.rows import Rows


@dataclass(frozen=True)
class Tallied:
    """A block of results, and for how many of its rows no weight arrived."""

    values: np.ndarray
    fell_back: int

    def __sizeof__(self) -> int:
        return self.values.nbytes


def untallied(block: Any) -> np.ndarray:
    return block.values if isinstance(block, Tallied) else block


def _then(block: Any, function: Callable[..., Any], *arguments: Any) -> Any:
    values = function(untallied(block), *arguments)
    return replace(block, values=values) if isinstance(block, Tallied) else values


@dataclass(frozen=True)
class Job:
    """``run(block of queries)`` gives the result's blocks for those rows, left to right.

    ``columns`` has their widths, and is empty when the result is one-dimensional. ``chunk`` is the
    number of queries a task should get; ``shipped`` holds what all tasks share. A
    ``tallied`` job's blocks are ``Tallied``.
    """

    queries: Rows
    run: Callable[[Any], list[Lazy]]
    dtype: np.dtype
    chunk: int
    columns: tuple[int, ...] = ()
    shipped: Sequence[Lazy] = ()
    tasks_a_block: int = 1
    small: bool = False
    work: Workload | None = None
    tallied: bool = False

    @classmethod
    def of(cls, rows: Rows, shipped: Sequence[Lazy] = (), small: bool = False) -> "Job":
        """The job whose result is these rows."""
        like = rows.like
        return cls(
            rows, lambda b: [b], like.dtype, max(rows.sizes), like.shape[1:], shipped, 1, small
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.queries), sum(self.columns)) if self.columns else (len(self.queries),)

    def then(self, function: Callable[..., Any], *arguments: Any, like: np.ndarray) -> "Job":
        """The job with a row-wise function applied to its result."""

        def run(block: Any) -> list[Lazy]:
            return [call(_then, part, function, *arguments) for part in self.run(block)]

        return replace(self, run=run, dtype=like.dtype, columns=like.shape[1:])

    def blocks(self) -> list[Lazy]:
        return [
            call(untallied, part) for block in self.queries.blocks() for part in self.run(block)
        ]

    def rows(self) -> Rows:
        """The result of a job with one block across, for any run of rows; maybe tallied."""
        like = np.empty((0, *self.columns), self.dtype)
        return Rows(lambda *span: self.run(self.queries.read(*span))[0], self.queries.sizes, like)

    def to_dask(self, label: str) -> da.Array:
        chunks = (self.queries.sizes, self.columns) if self.columns else (self.queries.sizes,)
        return to_dask_array(self.blocks(), chunks, self.dtype, label)

    def result(self, label: str) -> np.ndarray | da.Array:
        """NumPy for queries in memory, else a lazy Dask array."""
        if not self.queries.local:
            return self.to_dask(label)
        return np.concatenate(compute(self.blocks(), label, here=self.small))
