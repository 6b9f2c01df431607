"""One block of rows in memory: a NumPy array, a pandas DataFrame, sparse rows or ``Records``."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from scipy import sparse

from kfc_dask.state import stored


class SparseRows(sparse.csr_matrix):
    """A CSR matrix that has a length, as every other block does."""

    # What a row of the whole matrix takes in memory, in numbers; set on the empty block `like`.
    cells = 1000

    def __len__(self) -> int:
        return int(self.shape[0])


def for_estimators(block: Any) -> Any:
    """The block in the type that they know. Some keep it, and are then saved with it."""
    return sparse.csr_matrix(block) if isinstance(block, SparseRows) else block


Block: TypeAlias = Any


@stored(
    *("points", "target", "fold", "number", "weight", "splits", "base", "spread_features"),
    *("key", "place"),
)
@dataclass(frozen=True, eq=False)
class Records:
    """Named arrays with a row each: calibration rows, or queries, which have points alone.

    ``number`` is a row's position in the data given to ``fit``, and ``weight`` how many rows it
    stands for. Rows in tree order list their block's ``splits``. ``base`` is a stack's prediction,
    where the points no longer show the predictions. While a metric is learned, rows of one
    ``group`` do not see each other. A ``blank`` query has no prediction at all, and a ``label`` is
    the user's own name for a row. ``spread_features`` serve its distribution.

    The keyed engine's entries have a ``key`` and a ``place`` on an axis. An Auto model's rows have
    their members' ``predictions``, and the ``evidence`` that their neighbourhoods found.
    """

    points: np.ndarray
    target: Any = None
    fold: Any = None
    number: Any = None
    weight: Any = None
    splits: Any = None
    base: Any = None
    group: Any = None
    blank: Any = None
    label: Any = None
    spread_features: Any = None
    key: Any = None
    place: Any = None
    predictions: Any = None
    evidence: Any = None

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        return {name: array for name, array in vars(self).items() if array is not None}

    @property
    def features(self) -> np.ndarray:
        """What an aggregator reads of a row beside its target."""
        return self.points if self.base is None else self.base

    @property
    def weights(self) -> np.ndarray:
        """``weight``, or ones."""
        return np.ones(len(self)) if self.weight is None else self.weight

    @property
    def shape(self) -> tuple[int, ...]:
        return self.points.shape

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, rows: Any) -> "Records":
        return Records(**{name: array[rows] for name, array in self.arrays.items()})

    def taken(self, rows: np.ndarray) -> "Records":
        """``self[rows]`` for an array of positions, and several times as fast."""
        return Records(**{name: array.take(rows, axis=0) for name, array in self.arrays.items()})

    def __sizeof__(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())


def take(block: Block, rows: slice | np.ndarray) -> Block:
    return block.iloc[rows] if isinstance(block, pd.DataFrame) else block[rows]


def concatenate(*blocks: Block) -> Block:
    first = blocks[0]
    if len(blocks) == 1:
        return first
    if isinstance(first, Records):
        return Records(**{n: np.concatenate([b.arrays[n] for b in blocks]) for n in first.arrays})
    if isinstance(first, SparseRows):
        return SparseRows(sparse.vstack(list(map(for_estimators, blocks)), "csr"))
    if not isinstance(first, pd.DataFrame):
        return np.concatenate(blocks)
    # Partitions may each know only their own categories, and pandas then drops the type.
    categorical = first.select_dtypes("category").columns
    joined = pd.concat(blocks)
    # Even with nothing to convert, astype takes a wide frame apart column by column.
    return joined.astype(dict.fromkeys(categorical, "category")) if len(categorical) else joined


def uniform_sizes(total: int, chunk: int) -> tuple[int, ...]:
    full, rest = divmod(total, chunk)
    return (chunk,) * full + (rest,) * (rest > 0)


def edges_of(sizes: Sequence[int]) -> list[int]:
    return [0, *accumulate(sizes)]


def spans_of(sizes: Sequence[int]) -> Iterator[tuple[int, int]]:
    return pairwise(edges_of(sizes))


def overlaps(edges: Sequence[int], start: int, stop: int) -> Iterator[tuple[int, slice | None]]:
    """The blocks that hold the rows from start to stop, each with its part; None for all of it."""
    for i in range(bisect_right(edges, start) - 1, bisect_left(edges, stop)):
        low, high = max(start, edges[i]), min(stop, edges[i + 1])
        if low < high:
            whole = (low, high) == (edges[i], edges[i + 1])
            yield i, None if whole else slice(low - edges[i], high - edges[i])
