"""The folds that the Auto estimators' members are fitted without."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from kfc_dask.arrays.ranking import Ranking
from kfc_dask.arrays.rows import Rows
from kfc_dask.pool.bagging import UNSEEN

FOLDS = 4
# This many of each class's rows are dealt to the folds in turn, so that a rare one is in all.
_DEALT_A_CLASS = 64
# Rows that no member trains on show how much better the folds' mean is than one fold's model.
_UNSEEN_SHARE, _FEWEST_UNSEEN, _MOST_UNSEEN, _FEWEST_UNSEEN_GROUPS = 0.03, 100, 2000, 30


def _first_of_each_class(y: np.ndarray, ranks: np.ndarray) -> pd.DataFrame:
    rows = pd.DataFrame({"code": y, "rank": ranks}).sort_values("rank")
    return rows.groupby("code").head(_DEALT_A_CLASS)


def _dealt(ranks: np.ndarray, unseen: int, in_turn: np.ndarray) -> np.ndarray:
    folds = np.where(ranks < unseen, UNSEEN, ranks % FOLDS)
    turn = pd.Index(in_turn).get_indexer(ranks)
    return np.where(turn >= 0, turn % FOLDS, folds)


@dataclass(frozen=True, eq=False)
class MemberFolds:
    """Each row's fold. Every sample must hold the rows of the ranks ``firsts``, for their classes.

    About ``unseen`` rows are in no fold.
    """

    rows: Rows
    firsts: np.ndarray
    unseen: int
    ordered: bool

    @classmethod
    def planned(
        cls, y: Rows, ranks: Rows, ranking: Ranking, classifier: bool, keep_unseen: bool
    ) -> "MemberFolds":
        """``ranks`` is the shuffle of the rows, and ``ranking`` that of their groups, if any."""
        ranking.require(FOLDS, f"a pool of {FOLDS} folds")
        firsts, unseen = np.empty(0, np.int64), min(int(_UNSEEN_SHARE * len(y)), _MOST_UNSEEN)
        if classifier:
            found = pd.concat(y.per_block(_first_of_each_class, ranks, stage="sampling"))
            found = _first_of_each_class(found["code"].to_numpy(), found["rank"].to_numpy())
            firsts = found.sort_values(["code", "rank"])["rank"].to_numpy()
        if ranking.ordered:
            return cls(ranking.folds(FOLDS), firsts, 0, True)
        below = unseen * ranking.size // len(y)
        if (
            classifier
            or not keep_unseen
            or unseen < _FEWEST_UNSEEN
            or below < _FEWEST_UNSEEN_GROUPS
        ):
            unseen = below = 0
        in_turn = firsts[:0] if ranking.grouped else firsts  # a group is never broken up
        return cls(ranking.ranks.map(_dealt, below, in_turn), firsts, unseen, False)
