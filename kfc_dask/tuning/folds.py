"""Cross-validation folds of the calibration rows, and which folds each split may see."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.model_selection import check_cv
from sklearn.utils.metadata_routing import get_routing_for_object

from kfc_dask.arrays.inputs import from_memory
from kfc_dask.arrays.ranking import GroupRanks, Ranking
from kfc_dask.arrays.rows import Rows
from kfc_dask.arrays.sampling import Subset
from kfc_dask.state import stored

SEEN, SCORED = 1, 2
# Updates add periods without end, and the latest say most about the next.
_MOST_PERIODS = 30


@stored("counts", "ordered", "roles")
@dataclass(frozen=True, eq=False)
class Splits:
    """``counts`` has each fold's rows. Split i scores fold i against the others, or earlier ones.

    A splitter whose test folds are no partition gives ``roles`` instead: for each split and fold,
    ``SEEN``, ``SCORED`` or neither. A fold is then the rows that all its splits treat alike.
    """

    counts: np.ndarray
    ordered: bool = False
    roles: np.ndarray | None = None

    def scored(self, split: int) -> np.ndarray:
        """Which folds this split scores, as a mask."""
        if self.roles is not None:
            return self.roles[split] == SCORED
        return np.arange(len(self.counts)) == split

    def seen(self, split: int) -> np.ndarray:
        """Which folds this split trains on, as a mask."""
        if self.roles is not None:
            return self.roles[split] == SEEN
        folds = np.arange(len(self.counts))
        return folds < split if self.ordered else folds != split

    @cached_property
    def usable(self) -> list[int]:
        """The splits that have rows on both sides."""
        if self.roles is not None:
            sides = ((self.roles == role) @ self.counts > 0 for role in (SEEN, SCORED))
            return np.flatnonzero(np.logical_and(*sides)).tolist()
        filled = np.flatnonzero(self.counts).tolist()
        return filled[1:][-_MOST_PERIODS:] if self.ordered or len(filled) < 2 else filled

    @property
    def first_scored_row(self) -> int:
        periods = self.ordered and self.roles is None and self.usable
        return int(self.counts[: self.usable[0]].sum()) if periods else 0

    def merged(self, most: int) -> "Splits":
        """At most ``most`` splits, each of which holds out several folds together."""
        if self.ordered or self.roles is not None or len(self.counts) <= most:
            return self
        scored = np.arange(len(self.counts)) % most == np.arange(most)[:, None]
        return replace(self, roles=np.where(scored, SCORED, SEEN))

    def hides(self, own: np.ndarray, others: np.ndarray) -> np.ndarray:
        """Whether no split scores the folds ``own`` against the folds ``others``."""
        if self.roles is None:
            return others >= own if self.ordered else others == own
        shown = np.zeros(np.broadcast(own, others).shape, bool)
        for roles in self.roles:
            shown |= (roles[own] == SCORED) & (roles[others] == SEEN)
        return ~shown


_MOST_FOLDS = 50_000
# Without groups, a metric is learned for rows as far ahead as one of this many periods.
_PERIODS = 256


class Fold(NamedTuple):
    """Indices of calibration rows."""

    train_idx: np.ndarray
    eval_idx: np.ndarray
    fold_id: int


@dataclass(frozen=True)
class Folds:
    """Each calibration row's fold, numbered from zero, and how the folds make ``splits``.

    ``units`` numbers the groups or periods whose rows must not learn from each other.
    ``group_ranks`` gives a group that comes back in an update its fold. ``own`` says that the user
    chose the folds.
    """

    rows: Rows
    splits: Splits
    units: Rows | None = None
    group_ranks: GroupRanks | None = None
    own: bool = False

    def subset(self, chosen: Subset) -> "Folds":
        return replace(self, rows=chosen.of(self.rows), units=self.units and chosen.of(self.units))


def _units(ranking: Ranking) -> Rows | None:
    """Each row's group, or in time order its short period. Independent rows have neither."""
    if ranking.ordered and not ranking.grouped:
        return ranking.folds(min(_PERIODS, ranking.size - 1))
    return ranking.ranks if ranking.grouped else None


def dealt_folds(ranking: Ranking, count: int) -> Folds:
    """``count`` folds by the ranking, or fewer if there are fewer rows or groups."""
    count = min(count, ranking.size - ranking.ordered)
    splits = Splits(np.zeros(count + ranking.ordered, np.int64), ranking.ordered)
    return Folds(ranking.folds(count), splits, _units(ranking), ranking.group_ranks)


def _as_partition(pairs: Iterable[Any], size: int) -> np.ndarray | None:
    """Each row's test fold, if every row has one and is trained on in all the other splits."""
    folds, count = np.full(size, -1, np.int32), 0
    for train, test in pairs:
        if len(train) + len(test) != size or (folds[test] >= 0).any():
            return None
        folds[test], count = count, count + bool(len(test))
    return None if (folds < 0).any() else folds


def _folds_and_roles(pairs: Iterable[Any], size: int) -> tuple[np.ndarray, np.ndarray]:
    """Folds of the rows that every split treats alike, and each split's role for them."""
    folds = np.zeros(size, np.int64)
    roles = np.zeros((0, 1), np.int8)
    for train, test in pairs:
        role = np.zeros(size, np.int8)
        role[train], role[test] = SEEN, SCORED
        folds, kinds = pd.factorize(3 * folds + role)
        if len(kinds) > _MOST_FOLDS:
            raise ValueError(
                f"cv's splits treat the rows in over {_MOST_FOLDS:,} different ways, which is the "
                "limit. Use fewer splits or repeats."
            )
        roles = np.vstack([roles[:, kinds // 3], (kinds % 3).astype(np.int8)])
    return folds.astype(np.int32), roles


def _checked_splits(pairs: Iterable[Any], size: int) -> Iterable[tuple[np.ndarray, np.ndarray]]:
    for pair in pairs:
        train, test = (
            np.flatnonzero(side) if side.dtype == bool else side.astype(np.intp)
            for side in map(np.asarray, pair)
        )
        if max(train.max(initial=0), test.max(initial=0)) >= size:
            raise ValueError(f"cv must index the {size:,} calibration rows, and goes beyond them.")
        yield train, test


def splitter_folds(
    cv: Any, targets: Rows, groups: Rows | None, ranking: Ranking, classifier: bool
) -> Folds:
    """The folds of a scikit-learn splitter, which needs the targets and groups in this process."""
    size, y = len(targets), targets.gather()
    splitter = check_cv(cv, y, classifier=classifier)
    hashes = None if groups is None else groups.gather()
    if (predefined := getattr(splitter, "test_fold", None)) is not None and len(predefined) != size:
        raise ValueError(
            f"cv covers {len(predefined):,} rows, and there are {size:,} calibration rows."
        )
    given = {}
    if hashes is not None and _takes_groups(splitter):
        given["groups"] = pd.factorize(hashes)[0]  # numbered in the rows' order

    def pairs() -> Iterable[Any]:
        return _checked_splits(splitter.split(np.empty((size, 0)), y, **given), size)

    folds, roles = _as_partition(pairs(), size), None
    if folds is None:
        folds, roles = _folds_and_roles(pairs(), size)
    splits = Splits(np.bincount(folds), ranking.ordered and roles is not None, roles)
    if not splits.usable:
        raise ValueError("cv must have at least two folds: a split with training and test rows.")
    group_ranks = None
    if hashes is not None:
        listed, firsts, codes = np.unique(hashes, return_index=True, return_inverse=True)
        group_ranks = GroupRanks(0, listed, folds[firsts].astype(np.int64))
        if not splits.hides(folds, folds[firsts][codes]).all() or (
            not splits.hides(folds[firsts][codes], folds).all()
        ):
            raise ValueError(
                "cv scores a row against rows of its own group. Use a splitter that keeps groups "
                "together, such as GroupKFold, or leave cv out."
            )
    if ranking.ordered and not _trains_on_earlier_rows(splits, folds):
        raise ValueError(
            "With split='ordered', cv must score rows against earlier ones alone, as "
            "TimeSeriesSplit does."
        )
    return Folds(from_memory(folds), splits, _units(ranking), group_ranks, own=True)


def _takes_groups(splitter: Any) -> bool:
    """scikit-learn's other splitters warn that they ignore them."""
    if not type(splitter).__module__.startswith("sklearn."):
        return True
    return bool(get_routing_for_object(splitter).consumes("split", ["groups"]))


def _trains_on_earlier_rows(splits: Splits, folds: np.ndarray) -> bool:
    pairs = (
        [np.flatnonzero(side[folds]) for side in (splits.seen(split), splits.scored(split))]
        for split in splits.usable
    )
    return all(seen[-1] < scored[0] for seen, scored in pairs)


def list_folds(folds: np.ndarray, splits: Splits) -> list[Fold]:
    return [
        Fold(np.flatnonzero(splits.seen(at)[folds]), np.flatnonzero(splits.scored(at)[folds]), at)
        for at in splits.usable
    ]
