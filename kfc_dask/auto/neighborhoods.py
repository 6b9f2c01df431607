"""Neighbourhoods of rows that share a key, and their sums for rows that must not see themselves."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from kfc_dask.arrays.blocks import Records
from kfc_dask.auto.folds import FoldPlan
from kfc_dask.engines.keyed.sweeps import (
    decays_between,
    grouped_by_code,
    out_of_fold_sums,
    running_sums,
)
from kfc_dask.state import stored

# A row sees all but one of this many folds, so nearly all the neighbours that a query has.
_FOLDS = 16
# From sums that leave out so little, a booster learns each crowded key's total, and with it the
# row's own target. So its sums have few folds, unless a narrow kernel leaves few rows in them.
_FOLDS_OF_CROWDS, _CROWD = 4, 30
# In time order most rows are predicted from their period's start, as a forecast's rows are. The
# others look less far ahead, down to this share of a period, as a model that gets updates does.
_NEAR_SHARE, _NEAREST = 0.3, 1 / 200


def mixed_bits(hashes: np.ndarray) -> np.ndarray:
    """The finaliser of SplitMix64, in which each bit of the input moves all of the result."""
    hashes = (hashes ^ (hashes >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    hashes = (hashes ^ (hashes >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return hashes ^ (hashes >> np.uint64(31))


def value_bits(values: np.ndarray) -> np.ndarray:
    """Equal for equal values. All missing values are one, and so are both zeros."""
    return (np.where(np.isnan(values), np.inf, values) + 0.0).view(np.uint64)


@stored("key", "axis", "width", "prior", "gain")
@dataclass(frozen=True)
class Neighborhood:
    """The rows with a query's values of the features ``key``, weighted along the feature ``axis``.

    A row's weight is exp(-distance / ``width``), or 1 with no axis. A correction counts ``prior``
    rows of no residual beside them. ``gain`` is the share of the held-out loss that it saved.
    """

    key: tuple[int, ...]
    axis: int | None = None
    width: float = np.inf
    prior: float = 1.0
    gain: float = 0.0

    def places(self, X: np.ndarray) -> np.ndarray:
        if self.axis is None:
            return np.zeros(len(X))
        return np.where(np.isnan(values := X[:, self.axis]), 0.0, values / self.width)

    def described(self, names: list[str]) -> str:
        """Such as "same shop and product, within 3.5 in date", with the features' ``names``."""
        parts = ["same " + " and ".join(names[at] for at in self.key)] if self.key else []
        if self.axis is not None:
            parts.append(f"within {self.width:.3g} in {names[self.axis]}")
        return ", ".join(parts)


def addresses(neighborhoods: list[Neighborhood], X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows' hashed keys and their places, both of shape (neighbourhoods, rows).

    Each neighbourhood has hashes of its own. Rows that lack the axis are neighbours of each other.
    """
    longest = max(len(each.key) for each in neighborhoods)
    # A last column of zeros stands in for the columns that a neighbourhood does not have.
    columns = np.zeros((X.shape[1] + 1, len(X)))
    columns[:-1] = X.T
    keys = np.array([each.key + (-1,) * (longest - len(each.key)) for each in neighborhoods], int)
    places = columns[[-1 if each.axis is None else each.axis for each in neighborhoods]]
    missing = np.isnan(places)
    hashes = mixed_bits(np.arange(1, 2 * len(keys), 2, dtype=np.uint64)[:, None] + missing)
    bits = value_bits(columns)
    for column in keys.T:
        hashes = mixed_bits(hashes ^ bits[column])
    widths = np.array([each.width for each in neighborhoods])
    return hashes, np.where(missing, 0.0, places / widths[:, None])


def first_hidden_units(plan: FoldPlan, units: np.ndarray) -> np.ndarray:
    """In time order, the first unit that each of these rows may not see."""
    assert plan.starts is not None
    periods = np.searchsorted(plan.starts[1:], units, "right")
    starts = plan.starts[periods]
    lengths = np.diff(plan.starts, append=plan.units)[periods]
    draws = mixed_bits(units.astype(np.uint64) + np.uint64(1)) / 2.0**64
    lead = (lengths * _NEAREST ** (draws / _NEAR_SHARE)).astype(np.int64)
    return np.where(draws < _NEAR_SHARE, np.maximum(units - lead, starts), starts)


@dataclass(frozen=True, eq=False)
class Sorting:
    """Rows in memory by key and axis. ``codes`` and ``axis`` are in that ``order``.

    Either the rows have ``folds``, or each sees its key's rows up to the position ``latest``,
    which is negative if there is none.
    """

    order: np.ndarray
    codes: np.ndarray
    axis: np.ndarray
    folds: np.ndarray | None
    latest: np.ndarray | None

    def sums(self, width: float, values: np.ndarray, folds: int = _FOLDS) -> np.ndarray:
        """The weighted sum of the sorted ``values`` that each row may see."""
        places = self.axis / width
        decays = decays_between(self.codes, places)
        if self.latest is None:
            assert self.folds is not None
            return out_of_fold_sums(decays, values, self.folds % folds, folds)
        distances = np.abs(places - places[self.latest])
        weights = np.exp(-np.minimum(distances, 60.0)) * ((self.latest >= 0) & (distances < 60.0))
        return running_sums(decays, values).take(self.latest, axis=0) * weights[:, None]


class HeldOutRows:
    """Rows in memory, each of which sees only those that a query like it would.

    Shuffled rows see the other folds, and never their own group. In time order they see earlier
    units, and the axis must rise with those.
    """

    def __init__(self, rows: Records, plan: FoldPlan) -> None:
        self.rows, self.plan = rows, plan
        self._codes: dict[int, np.ndarray] = {}
        self._orders: dict[int | None, np.ndarray] = {None: np.arange(len(rows))}

    @cached_property
    def first_hidden(self) -> np.ndarray:
        """The position of the first row that each row may not see."""
        return np.searchsorted(self.rows.group, first_hidden_units(self.plan, self.rows.group))

    def codes(self, key: tuple[int, ...]) -> np.ndarray:
        """Small integers that are equal for rows of one key."""
        codes = np.zeros(len(self.rows), np.int64)
        for column in key:
            if column not in self._codes:
                self._codes[column] = pd.factorize(value_bits(self.rows.points[:, column]))[0]
            codes = codes * (self._codes[column].max() + 1) + self._codes[column]
            codes = pd.factorize(codes)[0] if codes.max() > len(codes) else codes
        return codes

    def sorting(self, key: tuple[int, ...], axis: int | None) -> Sorting:
        codes = self.codes(key)
        values = Neighborhood(key, axis, 1.0).places(self.rows.points)
        if axis is not None and (missing := np.isnan(self.rows.points[:, axis])).any():
            codes = 2 * codes + missing
        if self.plan.ordered:
            order = grouped_by_code(self._orders[None], codes)
            codes, offsets = codes[order], codes[order] * len(order)
            latest = np.searchsorted(offsets + order, offsets + self.first_hidden[order]) - 1
            latest[codes[latest] != codes] = -1
            return Sorting(order, codes, values[order], None, latest)
        if axis not in self._orders:
            self._orders[axis] = np.argsort(values, kind="stable")
        order = grouped_by_code(self._orders[axis], codes)
        return Sorting(order, codes[order], values[order], self.rows.group[order] % _FOLDS, None)

    def sums(self, neighborhood: Neighborhood, values: np.ndarray) -> np.ndarray:
        """Each row's sum of the ``values``, in a form that is safe for a booster to read."""
        sorting = self.sorting(neighborhood.key, neighborhood.axis)
        sums = np.empty(values.shape)
        width = neighborhood.width
        is_crowded = (
            neighborhood.axis is None
            or sorting.sums(width, np.ones((len(sums), 1))).mean() > _CROWD
        )
        folds = _FOLDS_OF_CROWDS if is_crowded else _FOLDS
        sums[sorting.order] = sorting.sums(width, values.take(sorting.order, axis=0), folds)
        return sums
