"""The order that splits and folds are cut from: of shuffled rows or groups, or of time."""

from dataclasses import dataclass

import numpy as np

from kfc_dask.arrays.groups import GroupRanks, numbered_runs
from kfc_dask.arrays.rows import Rows
from kfc_dask.arrays.sampling import shuffled_ranks


def _period(ranks: np.ndarray, count: int, size: int) -> np.ndarray:
    return ranks * count // size


@dataclass(frozen=True)
class Ranking:
    """Each row's rank below ``size``. The rows of a group share theirs."""

    ranks: Rows
    size: int
    ordered: bool = False
    grouped: bool = False
    dealer: GroupRanks | None = None

    @classmethod
    def of(
        cls, rows: Rows, groups: Rows | None, ordered: bool, seed: int, purpose: str
    ) -> "Ranking":
        if groups is None:
            ranks = rows.positions() if ordered else shuffled_ranks(rows, seed, purpose)
            return cls(ranks, len(rows), ordered)
        groups = groups.with_sizes(rows.sizes)
        if ordered:
            return cls(*numbered_runs(groups), ordered, grouped=True)
        dealer = GroupRanks.shuffled(groups, seed, purpose)
        ranks = groups.map(dealer.__call__, like=np.empty(0, np.int64), label="groups")
        return cls(ranks, dealer.size, ordered, True, dealer)

    def require(self, folds: int, setting: str) -> None:
        """In time order there is one more period than folds: the first is only learned from."""
        if self.size < folds + self.ordered:
            found = f"groups: {self.size}" if self.grouped else f"rows: n_samples={self.size}"
            raise ValueError(f"Too few {found}, and {setting} needs {folds + self.ordered}.")

    def folds(self, count: int) -> Rows:
        """Dealt in turn from 0 to ``count`` - 1, or in time order periods from 0 to ``count``."""
        if self.ordered:
            return self.ranks.map(_period, count + 1, self.size)
        return self.ranks.map(np.remainder, count)
