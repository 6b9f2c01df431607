"""Subsets of rows that depend on the seed and the rows' positions alone."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.utils import check_random_state

from kfc_dask.blocked.graph import call
from kfc_dask.blocked.rows import Rows, take
from kfc_dask.compute.shuffle import Shuffle

# Up to here, ranking every row takes less time than asking a cluster to.
_RANK_LOCALLY = 1_000_000


def draw_seed(random_state: Any) -> int:
    return int(check_random_state(random_state).randint(2**31 - 1))


def shuffled_ranks(rows: Rows, seed: int, purpose: str) -> Rows:
    """Each row's place in a shuffle, in the blocks of ``rows``."""
    shuffle = Shuffle(len(rows), seed, purpose)
    local = rows.local or len(rows) <= _RANK_LOCALLY
    return Rows(lambda *span: call(shuffle.ranks, *span), rows.sizes, np.empty(0, np.int64), local)


def _between(ranks: np.ndarray, low: int, high: int) -> np.ndarray:
    return (ranks >= low) & (ranks < high)


@dataclass(frozen=True)
class Subset:
    """The rows where ``mask`` holds, in their order. ``counts`` has their number in each block."""

    mask: Rows
    counts: list[int]

    @classmethod
    def where(cls, mask: Rows) -> "Subset":
        return cls(mask, mask.survey(np.count_nonzero, stage="sampling"))

    @classmethod
    def ranked(cls, ranks: Rows, low: int, high: int) -> "Subset":
        return cls.where(ranks.map(_between, low, high))

    def of(self, rows: Rows) -> Rows:
        if sum(self.counts) == len(rows):
            return rows
        blocks = replace(rows, sizes=self.mask.sizes).map(take, self.mask).blocks()
        return Rows.from_blocks(blocks, self.counts, rows.like, rows.local and self.mask.local)
