"""The order that splits and folds are cut from: of shuffled rows or groups, or of time."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from kfc_dask.arrays.rows import Rows
from kfc_dask.arrays.sampling import shuffled_ranks
from kfc_dask.state import stored

# Up to this many groups are listed, so that the folds get equal numbers of them. With more, their
# hashes alone fill every fold.
_MOST_LISTED = 4096
_RANK_BITS = 40
_CHECKED_RUNS_A_BLOCK = 20_000


def hashed_labels(labels: np.ndarray) -> np.ndarray:
    """A hash for each label, whatever its block or type: 7, 7.0 and an object 7 hash alike."""
    if labels.dtype.kind in "mM":
        labels = labels.astype(f"{labels.dtype.kind}8[us]").view(np.int64)
    if labels.dtype.kind in "iub":
        return pd.util.hash_array(labels.astype(np.int64))
    if labels.dtype.kind == "f":
        whole = (labels == np.trunc(labels)) & (np.abs(labels) < 2.0**63)
        as_integers = hashed_labels(np.where(whole, labels, 0).astype(np.int64))
        return np.where(whole, as_integers, pd.util.hash_array(labels.astype(np.float64)))
    codes, distinct = pd.factorize(labels.astype(object))
    hashes = pd.util.hash_array(np.array(list(map(str, distinct)), object), categorize=False)
    if pd.api.types.infer_dtype(distinct) != "string":
        for kind, dtype in (Real, np.float64), (int | np.integer, np.int64):
            numbers = np.array([isinstance(label, kind) for label in distinct])
            hashes[numbers] = hashed_labels(distinct[numbers].astype(dtype))
    return hashes[codes]


def _hashed_ranks(hashes: np.ndarray, key: int) -> np.ndarray:
    mixed = pd.util.hash_array(hashes ^ np.uint64(key))
    return (mixed >> np.uint64(64 - _RANK_BITS)).astype(np.int64)


def _some_distinct(hashes: np.ndarray) -> np.ndarray:
    start = pd.unique(hashes[: 16 * _MOST_LISTED])
    return (start if len(start) > _MOST_LISTED else pd.unique(hashes))[: _MOST_LISTED + 1].copy()


@stored("key", "listed", "ranks")
@dataclass(frozen=True, eq=False)
class GroupRanks:
    """A shuffle of groups: it maps their hashed labels to ranks.

    The sorted hashes in ``listed`` have ``ranks``. Any other is hashed again with ``key``.
    """

    key: int
    listed: np.ndarray
    ranks: np.ndarray

    @classmethod
    def shuffled(cls, groups: Rows, seed: int, purpose: str) -> "GroupRanks":
        key = int(np.random.SeedSequence([seed, *purpose.encode()]).generate_state(1)[0])
        found = np.unique(np.concatenate(groups.per_block(_some_distinct, stage="listing groups")))
        listed = found[:0] if len(found) > _MOST_LISTED else found
        return cls(key, listed, np.argsort(np.argsort(_hashed_ranks(listed, key), kind="stable")))

    @property
    def size(self) -> int:
        """The fitted groups' ranks are spread evenly below this."""
        return len(self.listed) or 2**_RANK_BITS

    def __call__(self, hashes: np.ndarray) -> np.ndarray:
        if not len(self.listed):
            return _hashed_ranks(hashes, self.key)
        at = np.minimum(np.searchsorted(self.listed, hashes), len(self.listed) - 1)
        ranks, unknown = self.ranks[at], self.listed[at] != hashes
        ranks[unknown] = _hashed_ranks(hashes[unknown], self.key)
        return ranks


def _run_starts(hashes: np.ndarray) -> np.ndarray:
    return np.append(True, hashes[1:] != hashes[:-1])


def _runs(hashes: np.ndarray) -> tuple[int, np.ndarray, Any]:
    """The number of runs of one label in a block, their first labels, and the last label."""
    runs = hashes[_run_starts(hashes)]
    return len(runs), runs[:_CHECKED_RUNS_A_BLOCK].copy(), hashes[-1]


def _run_numbers(hashes: np.ndarray, positions: np.ndarray, firsts: dict[int, int]) -> np.ndarray:
    return firsts[int(positions[0])] + np.cumsum(_run_starts(hashes)) - 1


def numbered_runs(groups: Rows) -> tuple[Rows, int]:
    """Each row's group, counted from zero in the rows' order, and the number of groups."""
    found = groups.per_block(_runs, stage="listing groups")
    firsts, seen, count, last = {}, [], 0, None
    for start, (runs, labels, end) in zip(np.cumsum([0, *groups.sizes]), found, strict=False):
        continues = int(labels[0] == last)
        firsts[int(start)] = count - continues
        count += runs - continues
        last = end
        seen.append(labels[continues:])
    if not pd.Index(np.concatenate(seen)).is_unique:
        raise ValueError(
            "With split='ordered', groups are periods such as days, whose rows follow one another, "
            "but a group comes back after another. Sort the rows, or pass only one of the two."
        )
    like = np.empty(0, np.int64)
    return groups.map(_run_numbers, groups.positions(), firsts, like=like), count


def _period(ranks: np.ndarray, count: int, size: int) -> np.ndarray:
    return ranks * count // size


@dataclass(frozen=True)
class Ranking:
    """Each row's rank below ``size``. The rows of a group share theirs."""

    ranks: Rows
    size: int
    ordered: bool = False
    grouped: bool = False
    group_ranks: GroupRanks | None = None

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
        group_ranks = GroupRanks.shuffled(groups, seed, purpose)
        ranks = groups.map(group_ranks.__call__, like=np.empty(0, np.int64), label="groups")
        return cls(ranks, group_ranks.size, ordered, True, group_ranks)

    def require(self, folds: int, setting: str) -> None:
        """Raise an error that names ``setting`` if there are too few rows or groups for the folds.

        In time order there is one more period than folds, since the first is only learned from.
        """
        if self.size < folds + self.ordered:
            found = f"groups: {self.size}" if self.grouped else f"rows: n_samples={self.size}"
            raise ValueError(f"Too few {found}, and {setting} needs {folds + self.ordered}.")

    def folds(self, count: int) -> Rows:
        """Each row's fold below ``count``, or in time order its period from 0 to ``count``."""
        if self.ordered:
            return self.ranks.map(_period, count + 1, self.size)
        return self.ranks.map(np.remainder, count)
