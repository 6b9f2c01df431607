"""Which folds each split of a cross-validation scores, and which those rows may see."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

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
        if self.roles is not None:
            return self.roles[split] == SCORED
        return np.arange(len(self.counts)) == split

    def seen(self, split: int) -> np.ndarray:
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
        """At most this many splits, each of which scores several folds that saw one another."""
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
