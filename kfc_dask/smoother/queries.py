"""What a model is asked, and what it answers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import dask.array as da
import numpy as np

from kfc_dask.arrays.blocks import spans_of
from kfc_dask.arrays.layers import OPAQUE, regrouped
from kfc_dask.arrays.plan import ChunkSettings, Workload
from kfc_dask.arrays.rows import Rows
from kfc_dask.pool.members import Pool


@dataclass(frozen=True)
class Queries:
    """Rows to predict, and their predictions P, which ``pool`` makes unless they were given.

    Where gaps in P were filled, ``blank`` marks the rows that had no prediction at all.
    """

    inputs: Rows
    predictions: Rows
    pool: Pool | None
    chunks: ChunkSettings
    blank: Rows | None = None


def _stacked(*columns: np.ndarray) -> np.ndarray:
    return np.column_stack(columns)


def _count(marks: np.ndarray) -> int:
    return int(np.count_nonzero(marks))


@dataclass(frozen=True)
class Answers:
    """A result with a row for each query. A pairwise sum also tells its plan.

    ``chunk`` is the number of queries that suits one task, and ``unreached()`` marks those that no
    weight reached.
    """

    values: Rows
    chunk: int
    work: Workload | None = None
    unreached: Callable[[], Rows] | None = None

    @classmethod
    def of(cls, values: Rows) -> "Answers":
        return cls(values, max(values.sizes))

    @classmethod
    def beside(cls, parts: list["Answers"]) -> "Answers":
        """Their columns side by side, with the first's fallbacks and the finest blocks."""
        first = parts[0]
        like = _stacked(*(part.values.like for part in parts))
        values = first.values.map(_stacked, *(part.values for part in parts[1:]), like=like)
        return replace(first, values=values, chunk=min(part.chunk for part in parts))

    def fallbacks(self) -> Rows | None:
        """For each block, how many of its queries no weight reached."""
        return self.unreached().map(_count, like=OPAQUE) if self.unreached else None

    def delivered(self, lazy: bool, partitions: tuple[int, ...] | None = None) -> Any:
        """The values as users get them: a NumPy array of their own, or else a Dask array.

        That has a block for each of the ``partitions``, even for an empty one.
        """
        if not lazy:
            return np.array(self.values.gather("predicting"))
        array = self.values.to_dask()
        if partitions in (None, array.chunks[0]):
            return array
        return regrouped([array], list(spans_of(partitions or ())), self.values.like)


Result = Answers | da.Array  # a matrix over the calibration rows has blocks on both axes
