"""Subsets of rows that depend on the seed and the rows' positions alone."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.utils import check_random_state

from kfc_dask.arrays.blocks import take
from kfc_dask.arrays.rows import Rows, generated
from kfc_dask.compute.hashing import Shuffle

# Up to here, ranking every row takes less time than asking a cluster to.
_RANK_LOCALLY = 1_000_000


def draw_seed(random_state: Any) -> int:
    return int(check_random_state(random_state).randint(2**31 - 1))


def shuffled_ranks(rows: Rows, seed: int, purpose: str) -> Rows:
    """Each row's place in a shuffle, in the blocks of ``rows``."""
    eager = rows.eager or len(rows) <= _RANK_LOCALLY
    return generated(Shuffle(len(rows), seed, purpose).ranks, rows.sizes, eager)


def lowest_ranks(labels: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """The index of the row of lowest rank for each distinct label."""
    codes = np.unique(labels, return_inverse=True)[1]
    lowest = np.full(codes.max(initial=-1) + 1, np.iinfo(np.int64).max)
    np.minimum.at(lowest, codes, ranks)
    return np.flatnonzero(ranks == lowest[codes])


def _between(ranks: np.ndarray, low: int, high: int) -> np.ndarray:
    return (ranks >= low) & (ranks < high)


@dataclass(frozen=True)
class Subset:
    """The rows where ``mask`` holds, in their order. ``counts`` has their number in each block."""

    mask: Rows
    counts: list[int]

    @classmethod
    def where(cls, mask: Rows) -> "Subset":
        return cls(mask, mask.per_block(np.count_nonzero, stage="sampling"))

    @classmethod
    def ranked(cls, ranks: Rows, low: int, high: int) -> "Subset":
        return cls.where(ranks.map(_between, low, high))

    def of(self, rows: Rows) -> Rows:
        """The chosen rows of a table that has the mask's length."""
        if sum(self.counts) == len(rows):
            return rows
        return rows.with_sizes(self.mask.sizes).map(take, self.mask, sizes=self.counts)


def sample_of(rows: Rows, count: int, seed: int, purpose: str) -> Rows:
    """A uniform sample of at most ``count`` rows, in their order."""
    if count >= len(rows):
        return rows
    return Subset.ranked(shuffled_ranks(rows, seed, purpose), 0, count).of(rows)
