"""What the fit's values of a column looked like, and whether later ones are like them.

A difference is flagged when it is both large and beyond chance. The first keeps millions of rows
quiet, and the second a few dozen.
"""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from scipy.special import xlogy

from kfc_dask.schema.names import UNKNOWN
from kfc_dask.schema.spelling import MICROSECONDS_A_DAY
from kfc_dask.state import stored

COMPARED_CATEGORIES = 32
_QUANTILES = 29
# Rounding to single precision, as files often do, must not move a value out of its bin.
_ROUNDING = 1e-6
# A G statistic that chance passes once in 10**10 trials. Each column is many trials.
_BEYOND_CHANCE = 42.0
_LARGE_DRIFT, _MORE_MISSING, _MORE_UNSEEN, _OUT_OF_RANGE = 0.25, 0.1, 0.02, 0.05
_TEN_YEARS = 3653 * MICROSECONDS_A_DAY


def _beyond_chance(
    share: float, rows: float, fit_share: float, fit_rows: float, more: float = 0
) -> bool:
    """The G-test of two shares. ``more`` raises the bar for a set that was picked from many."""
    counts = np.clip([[share, 1 - share], [fit_share, 1 - fit_share]], 0, 1) * [[rows], [fit_rows]]
    expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / max(counts.sum(), 1)
    return 2 * (xlogy(counts, counts) - xlogy(counts, expected)).sum() > _BEYOND_CHANCE + more


def _drift(counts: np.ndarray, fit_counts: np.ndarray, ordered: bool) -> tuple[float, bool]:
    """The most that the share of any interval, or any set of categories, has changed."""
    rows, fit_rows = counts.sum(), fit_counts.sum()
    if not (rows and fit_rows):
        return np.nan, False
    change = counts / rows - fit_counts / fit_rows
    if ordered:
        running = np.cumsum(change)
        start, stop = sorted([running.argmin(), running.argmax()])
        chosen: Any = slice(start + 1, stop + 1)
    else:
        chosen = change > 0
    share, fit_share = counts[chosen].sum() / rows, fit_counts[chosen].sum() / fit_rows
    drift = abs(share - fit_share)
    more = 0 if ordered else int(np.count_nonzero(fit_counts))
    return drift, drift > _LARGE_DRIFT and _beyond_chance(share, rows, fit_share, fit_rows, more)


@stored("kind", "rows", "missing", "low", "high", "unseen", "edges", "counts", "is_sorted")
@dataclass(frozen=True, eq=False)
class Profile:
    """A column of the fit, in the units of ``Column.read``. What is not known is NaN.

    ``unseen`` is the share of categories in further such rows that would be new. ``counts`` has the
    rows of each common category and of the rest, or else those below, at and between the ``edges``.
    """

    kind: str
    rows: int = 0
    missing: float = np.nan
    low: float = np.nan
    high: float = np.nan
    unseen: float = np.nan
    edges: np.ndarray = field(default_factory=lambda: np.empty(0))
    counts: np.ndarray = field(default_factory=lambda: np.zeros(1, np.int64))
    is_sorted: bool = False

    @classmethod
    def of_numbers(cls, sample: np.ndarray, **known: Any) -> Self:
        """From a sample's values that are not missing."""
        if not len(sample):
            return cls(**known)
        sample = np.sort(sample)
        values, counts = np.unique(sample, return_counts=True)
        # In a column of nearly all zeros, a change of unit shows in the other values alone.
        mode = values[counts.argmax()]
        others = sample[sample != mode] if len(values) > 1 else sample
        edges = others[np.linspace(0, len(others) - 1, _QUANTILES).astype(np.intp)]
        edges = np.union1d(edges, [mode])
        return cls(edges=edges, counts=cls(edges=edges, **known)._binned(sample), **known)

    def _binned(self, values: np.ndarray) -> np.ndarray:
        if self.kind == "category":
            bins = np.minimum(values, len(self.counts) - 1).astype(np.intp)
            return np.bincount(bins, minlength=len(self.counts))
        margins = _ROUNDING * np.abs(self.edges) + np.finfo(float).tiny
        bounds = np.sort(np.concatenate([self.edges - margins, self.edges + margins]))
        return np.bincount(np.searchsorted(bounds, values), minlength=len(bounds) + 1)

    def tally(self, values: np.ndarray, unreadable: int = 0) -> np.ndarray:
        """Counts that add up over blocks: five totals, and then the rows in each bin."""
        known = values[~np.isnan(values)]
        unseen = np.count_nonzero(known >= UNKNOWN) if self.kind == "category" else 0
        margin = 0 if self.kind == "date" else _ROUNDING * max(abs(self.low), abs(self.high))
        below = known < self.low - margin
        above = known > self.high + margin
        alarming = below | above
        if self.kind == "date":  # new rows are expected to have new dates, but not in another era
            reach = max(self.high - self.low, _TEN_YEARS)
            alarming = (known < self.low - reach) | (known > self.high + reach)
        elif self.is_sorted:
            alarming = below
        totals = len(values) - len(known), unseen, (below | above).sum(), alarming.sum()
        return np.concatenate([totals, [unreadable], self._binned(known)])

    def compared(self, tally: np.ndarray, rows: int) -> dict[str, Any]:
        """A row of ``check``, from the blocks' summed tallies."""
        (missing, unseen, outside, alarming, unreadable), counts = tally[:5], tally[5:]
        present = max(rows - missing, 1)
        drift, drifted = _drift(counts, self.counts, ordered=self.kind != "category")
        if self.kind == "date":
            drifted = False
        elif self.is_sorted and len(self.edges):  # it is expected to go on rising
            latest = 2 * int(np.searchsorted(self.edges, np.quantile(self.edges, 0.75)))
            drifted = _drift(counts[:latest], self.counts[:latest], ordered=True)[1]
            drifted &= counts[:latest].sum() > present / 2
        elif self.kind != "category":
            rest = np.arange(len(counts)) != self.counts.argmax()
            drifted |= _drift(counts * rest, self.counts * rest, ordered=True)[1]
        # A single value that cannot be read is enough to stop a prediction.
        flagged = (
            unreadable
            or drifted
            or self._has_changed(missing / rows, rows, unseen / present, alarming / present)
        )
        shares = {"missing": missing, "unseen": unseen + unreadable, "out_of_range": outside}
        return {name: n / rows for name, n in shares.items()} | {
            "drift": drift,
            "flagged": bool(flagged),
        }

    def _has_changed(self, missing: float, rows: int, unseen: float, alarming: float) -> bool:
        present = rows * (1 - missing)
        if not self.rows:  # an old model, of which only categories and ranges are known
            gross = [(missing > 0.99, rows), (unseen > 0.9, present), (alarming > 0.5, present)]
            return any(is_so and among >= 20 for is_so, among in gross)
        fit_present = self.rows * (1 - self.missing)
        emptier = missing - self.missing > min(_MORE_MISSING, 0.75 * (1 - self.missing))
        expected = np.nan_to_num(self.unseen)
        return bool(
            (
                (emptier or self.missing - missing > _LARGE_DRIFT)
                and _beyond_chance(missing, rows, self.missing, self.rows)
            )
            or (
                unseen - expected > _MORE_UNSEEN + expected * (1 - expected) / 2
                and _beyond_chance(unseen, present, expected, fit_present)
            )
            or (alarming > _OUT_OF_RANGE and _beyond_chance(alarming, present, 0.0, fit_present))
        )
