"""The training table: each coded row with its fold, and the samples that choices are made on.

The rows are ``Records`` with the coded features as ``points``. ``key`` is a row's rank in a
shuffle. ``group`` numbers the units that must not learn from each other: shuffled rows or groups,
or in time order the rows' or groups' positions. ``fold`` is the members' fold, or the period.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from kfc_dask.arrays.blocks import Records
from kfc_dask.arrays.plan import Workers
from kfc_dask.arrays.ranking import GroupRanks, Ranking
from kfc_dask.arrays.rows import Rows
from kfc_dask.arrays.sampling import Subset, shuffled_ranks
from kfc_dask.auto.settings import Settings
from kfc_dask.fitting.data import Part
from kfc_dask.io.store.scratch import Scratch, row_bytes
from kfc_dask.pool.bagging import NO_FOLD, TrainingRows

# From here on two folds, or two held-out periods, are enough, and more would only cost time.
MANY_ROWS = 600_000
_PERIOD_STARTS, _FEW_PERIOD_STARTS = (0.2, 0.4, 0.6, 0.8), (0.6, 0.8)
# This many of each class's rows are dealt to the folds in turn, so that a rare class is in all
# folds. The first few of them are in every sample too.
_DEALT_A_CLASS, _SAMPLED_A_CLASS = 64, 8
# Rows that no member trains on show how much better the folds' mean is than one fold's model.
_NO_FOLD_SHARE, _FEWEST_NO_FOLD, _MOST_NO_FOLD, _FEWEST_NO_FOLD_GROUPS = 0.03, 100, 4000, 30
# A table that is sent to a worker whole may fill this share of its memory.
_WHOLE_SHARE = 0.25
# The race, the stopping rows and most budgets need no higher ranks than the first number. A table
# of the second number of rows stores those apart.
_SAMPLED_RANKS, _SAMPLED_FROM = 2_000_000, 8_000_000


def _first_of_each_class(y: np.ndarray, ranks: np.ndarray) -> pd.DataFrame:
    rows = pd.DataFrame({"code": y, "rank": ranks}).sort_values(["code", "rank"])
    return rows.groupby("code").head(_DEALT_A_CLASS)


@dataclass(frozen=True, eq=False)
class FoldPlan:
    """How rows get their folds. In time order, ``starts`` has each period's first unit.

    Otherwise units are dealt to ``count`` folds, but for those below ``first_dealt``, and the rows
    of the ranks ``in_turn`` are dealt in that order.
    """

    count: int
    units: int
    starts: np.ndarray | None
    first_dealt: int
    in_turn: np.ndarray
    always_sampled: np.ndarray

    @property
    def ordered(self) -> bool:
        return self.starts is not None

    @property
    def held_out(self) -> list[int]:
        """The folds that are predicted by models which did not learn from them."""
        return list(range(self.ordered, self.count + self.ordered))

    def is_held_out(self, rows: Records) -> np.ndarray:
        return rows.fold > 0 if self.ordered else np.ones(len(rows), bool)

    def learned_from(self, fold: int) -> tuple[int, ...]:
        """The folds that this fold's model learns from. In time order, fold 0 stands for all."""
        if self.ordered:
            return tuple(range(fold or self.count + 1))
        return tuple(other for other in range(self.count) if other != fold)

    def folds_of(self, units: np.ndarray, ranks: np.ndarray) -> np.ndarray:
        if self.starts is not None:
            return np.searchsorted(self.starts[1:], units, "right")
        folds = np.where(units < self.first_dealt, NO_FOLD, units % self.count)
        turns = pd.Index(self.in_turn).get_indexer(ranks)
        return np.where(turns >= 0, turns % self.count, folds)

    def rows(
        self,
        X: np.ndarray,
        y: np.ndarray,
        weights: np.ndarray | None,
        numbers: np.ndarray,
        units: np.ndarray,
        ranks: np.ndarray,
    ) -> Records:
        folds = self.folds_of(units, ranks).astype(np.int32)
        keys = np.where(np.isin(ranks, self.always_sampled), -1 - ranks, ranks)
        return Records(X, y, folds, numbers, weights, group=units, key=keys)


def _planned(y: Rows, ranks: Rows, ranking: Ranking, folds: int, classifier: bool) -> FoldPlan:
    firsts = pd.DataFrame({"code": [], "rank": []}, dtype=np.int64)
    if classifier:
        found = pd.concat(y.per_block(_first_of_each_class, ranks, stage="sampling"))
        firsts = _first_of_each_class(found["code"].to_numpy(), found["rank"].to_numpy())
    sampled = firsts.groupby("code").head(_SAMPLED_A_CLASS)["rank"].to_numpy()
    # A group is never broken up.
    in_turn = firsts["rank"].to_numpy()[: 0 if ranking.grouped else None]
    if ranking.ordered:
        shares = _FEW_PERIOD_STARTS if len(y) > MANY_ROWS or folds < 4 else _PERIOD_STARTS
        ranking.require(len(_PERIOD_STARTS), f"a pool of {len(_PERIOD_STARTS)} folds")
        starts = np.ceil(np.array([0, *shares]) * ranking.size - 1e-9).astype(np.int64)
        return FoldPlan(len(shares), ranking.size, starts, 0, in_turn[:0], sampled)
    folds = min(folds, max(ranking.size, 4)) if len(y) <= MANY_ROWS else max(folds // 2, 2)
    ranking.require(folds, f"a pool of {folds} folds")
    left_out = min(int(_NO_FOLD_SHARE * len(y)), _MOST_NO_FOLD)
    first_dealt = left_out * ranking.size // len(y)
    if left_out < _FEWEST_NO_FOLD or first_dealt < _FEWEST_NO_FOLD_GROUPS:
        first_dealt = 0
    return FoldPlan(folds, ranking.size, None, first_dealt, in_turn, sampled)


def column_of(rows: Rows, name: str) -> Rows:
    """One of the arrays of some ``Records``."""
    return rows.converted(getattr, name)


def _kept(rows: Rows, scratch: Scratch) -> Rows:
    """A member's task reads a stored table block by block, and gets any other table whole."""
    size = len(rows) * row_bytes(rows.like)
    workers = Workers.current()
    if size > _WHOLE_SHARE * workers.bytes_each:
        if not scratch.is_shared:
            raise MemoryError(
                f"The coded table has {size / 1e6:,.0f} MB, which is too much to send to a worker "
                f"of {workers.bytes_each / 1e6:,.0f} MB. Pass store=, a folder or URL that all "
                "workers see."
            )
        rows = rows.scheduled()
    return scratch.keep(rows, "coding the table")


def _totals(rows: Records, folds: int) -> tuple[np.ndarray, float, float]:
    sizes = np.bincount(rows.fold[rows.fold != NO_FOLD], minlength=folds)
    return sizes, rows.target.min(), rows.target.sum()


def _greatest(rows: Records, feature: int) -> float:
    return np.fmax.reduce(rows.points[:, feature])


def _is_below(rows: Records, rank: int) -> np.ndarray:
    return rows.key < rank


def _is_for_tuning(rows: Records, plan: FoldPlan, share: float, total: int) -> np.ndarray:
    if plan.ordered:
        return plan.is_held_out(rows) & (rows.key < share * total)
    return rows.group < share * plan.units


@dataclass(frozen=True, eq=False)
class TrainingTable:
    """The ``rows``, and the number of them in each fold."""

    rows: Rows
    plan: FoldPlan
    fold_sizes: np.ndarray
    least_target: float
    mean_target: float
    group_ranks: GroupRanks | None

    @classmethod
    def of(cls, part: Part, settings: Settings, scratch: Scratch) -> Self:
        """From a part whose X and y are coded. The rows are computed once."""
        X, y, seed, ordered = part.X, part.y, settings.seed, settings.ordered
        ranking = Ranking.of(X, part.groups, ordered, seed, "training")
        ranks = shuffled_ranks(X, seed, "training") if ordered or ranking.grouped else ranking.ranks
        plan = _planned(y, ranks, ranking, settings.effort.folds, settings.smoother.classifier)
        columns = y, part.weights, part.numbers, ranking.ranks, ranks
        likes: list[Any] = [rows and rows.like for rows in columns]
        like = plan.rows(X.like, *likes)
        rows = _kept(X.map(plan.rows, *columns, like=like), scratch)
        totals = rows.per_block(_totals, plan.count + ordered, stage="coding the table")
        sizes, least, sums = zip(*totals, strict=True)
        fold_sizes = np.sum(sizes, axis=0)
        mean_target = sum(sums) / len(rows)
        return cls(rows, plan, fold_sizes, min(least), mean_target, ranking.group_ranks)

    def column(self, name: str) -> Rows:
        return column_of(self.rows, name)

    def for_tasks(self, scratch: Scratch) -> Any:
        """The ``TrainingRows`` of the whole table, as an argument for the members' tasks."""
        rows, whole = self.rows, TrainingRows.for_tasks(self.rows)
        if len(rows) < _SAMPLED_FROM or not (callable(rows.source) and scratch.is_shared):
            return whole
        sampled = Subset.where(rows.map(_is_below, _SAMPLED_RANKS, like=np.empty(0, bool)))
        sample = scratch.write(sampled.of(rows).recut(max(rows.sizes)), "sampling")
        return whole.with_sample(sample, _SAMPLED_RANKS)

    def greatest(self, feature: int) -> float:
        return float(np.fmax.reduce(self.rows.per_block(_greatest, feature, stage="checking X")))

    def tuning_rows(self, most: int) -> Subset:
        """All rows, or about this many held-out ones, by whole groups."""
        total = len(self.rows)
        if total <= most:
            return Subset(self.rows.positions().map(np.isfinite), list(self.rows.sizes))
        share = most / self.fold_sizes[self.plan.held_out].sum()
        like = np.empty(0, bool)
        return Subset.where(self.rows.map(_is_for_tuning, self.plan, share, total, like=like))
