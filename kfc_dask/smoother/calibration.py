"""The calibration rows: named arrays in memory, on the cluster or in storage."""

import operator
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd

from kfc_dask.arrays.blocks import Records, spans_of
from kfc_dask.arrays.inputs import from_memory
from kfc_dask.arrays.layers import Shared
from kfc_dask.arrays.pairwise import pairwise_reduce
from kfc_dask.arrays.ranking import GroupRanks
from kfc_dask.arrays.rows import Rows, chain
from kfc_dask.arrays.sampling import Subset
from kfc_dask.io.store.records import window_of
from kfc_dask.io.store.scratch import kept
from kfc_dask.state import stored

_IDS_AT_ONCE = 1_000_000
_CANDIDATES_A_BLOCK = 256


@stored(
    "rows",
    "weight_unit",
    "classes",
    "class_weights",
    "grouped",
    "group_ranks",
    "time_kind",
    "groups_are_times",
    "last_update",
    "drops",
)
@dataclass(frozen=True, eq=False)
class RowBookkeeping:
    """What an update has to know of the rows that came before.

    Attributes
    ----------
    rows : int
        How many rows have been numbered so far.
    weight_unit : float
        Stored weights are the user's divided by this.
    classes, class_weights : ndarray or None
        The classes of the fit, and their weights.
    grouped : bool
        Whether the fit had groups. ``group_ranks`` gives each group its fold.
    time_kind : {"date", "number"} or None
        What the rows' times are, if they have any. ``groups_are_times`` says where they came from.
    last_update : str or None
        A hash of the rows of the last update.
    drops : int
        How many updates have dropped rows.
    """

    rows: int
    weight_unit: float = 1.0
    classes: np.ndarray | None = None
    class_weights: np.ndarray | None = None
    grouped: bool = False
    group_ranks: GroupRanks | None = None
    time_kind: str | None = None
    groups_are_times: bool = False
    last_update: str | None = None
    drops: int = 0

    def after(self, update: "RowBookkeeping", dropped_rows: bool) -> "RowBookkeeping":
        """With the rows of an update counted."""
        return replace(
            self,
            rows=self.rows + update.rows,
            time_kind=self.time_kind or update.time_kind,
            last_update=update.last_update,
            drops=self.drops + dropped_rows,
        )


@stored("places", "count")
@dataclass(frozen=True, eq=False)
class Recoding:
    """Where earlier classes stand among the ``count`` that there are now."""

    places: np.ndarray
    count: int

    def after(self, earlier: "Recoding | None") -> "Recoding":
        return self if earlier is None else Recoding(self.places[earlier.places], self.count)

    def shares(self, shares: np.ndarray) -> np.ndarray:
        """A column for every class, with zeros for the new ones."""
        wider = np.zeros((*shares.shape[:-1], self.count))
        wider[..., self.places] = shares
        return wider

    def records(self, block: Records) -> Records:
        target = self.places[block.target.astype(np.intp)].astype(np.float64)
        return replace(
            block, target=target, base=None if block.base is None else self.shares(block.base)
        )


def _with_weights(block: Records) -> Records:
    return replace(block, weight=block.weights)


def _with_points(
    block: Records, spread_features: Records, project: Callable[..., np.ndarray]
) -> Records:
    return replace(block, points=project(spread_features.points))


def _ids(block: Records, as_text: bool) -> np.ndarray:
    ids = block.number if block.label is None else block.label
    return ids.astype(str if ids.dtype.kind in "iu" else object).astype(object) if as_text else ids


def _first_known(block: Records, ids: np.ndarray) -> Any:
    """Integers and text are compared as text, which is how a table's ids are read."""
    if (block.label.dtype.kind in "iu") != (ids.dtype.kind in "iu"):
        known = block.label.astype(str).astype(object)
        ids = ids.astype(str).astype(object)
    else:
        known = block.label
    is_known = pd.Series(known).isin(ids).to_numpy()
    return known[is_known.argmax()] if is_known.any() else None


def _times(block: Records) -> np.ndarray:
    return block.points[:, 0]


def _spread_between(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """Evenly spaced ones of the distinct values between the bounds."""
    inside = np.unique(values[(values > low) & (values < high)])
    return inside[:: max(len(inside) // _CANDIDATES_A_BLOCK, 1)]


def _counts_up_to(values: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    return np.searchsorted(np.sort(values), bounds, side="right")


def _nth_smallest(values: Rows, n: int) -> float:
    """Narrows the bounds in a few passes, so that no pass gathers the values. ``n`` starts at 1."""
    low, high, stage = -np.inf, np.inf, "finding the oldest rows"
    while len(
        bounds := np.unique(np.hstack(values.per_block(_spread_between, low, high, stage=stage)))
    ):
        bounds = bounds[:: max(len(bounds) // (4 * _CANDIDATES_A_BLOCK), 1)]
        enough = sum(values.per_block(_counts_up_to, bounds, stage=stage)) >= n
        low = bounds[~enough].max(initial=low)
        high = bounds[enough].min(initial=high)
    return high


def _earlier_and_equal(times: np.ndarray, time: float) -> tuple[int, int]:
    return int((times < time).sum()), int((times == time).sum())


def _is_before(times: np.ndarray, positions: np.ndarray, time: float, position: int) -> np.ndarray:
    return (times < time) | ((times == time) & (positions <= position))


def _oldest(times: Rows, count: int) -> Rows:
    """Marks that many rows with the earliest times. Of rows with one time, the first are older."""
    time, stage = _nth_smallest(times, count), "finding the oldest rows"
    earlier, equal = np.array(times.per_block(_earlier_and_equal, time, stage=stage)).T
    ties = count - earlier.sum()
    block = int(np.searchsorted(equal.cumsum(), ties))
    start, stop = list(spans_of(times.sizes))[block]
    in_block = np.flatnonzero(times.window(start, stop).gather(stage) == time)
    last = start + int(in_block[ties - equal[:block].sum() - 1])
    return times.map(_is_before, times.positions(), time, last, like=np.empty(0, bool))


def _is_among(block: Records, numbers: np.ndarray) -> np.ndarray:
    return np.isin(block.number, numbers)


def _end_of_marks(marks: np.ndarray, positions: np.ndarray) -> int:
    return int(positions[marks].max(initial=-1)) + 1


@stored("rows", "ids", "recoding", "spread_features", "times")
@dataclass(frozen=True, eq=False)
class Segment:
    """The rows that are left of one fit or update.

    ``ids`` has the user's labels for them. Those, the ``spread_features`` and the ``times`` are
    tables of their own, so that no prediction has to read them.
    """

    rows: Rows
    ids: Rows | None = None
    recoding: Recoding | None = None
    spread_features: Rows | None = None
    times: Rows | None = None

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def tables(self) -> dict[str, Rows]:
        return {name: rows for name, rows in vars(self).items() if isinstance(rows, Rows)}

    def current(self, weighted: bool) -> Rows:
        """The rows with today's class codes, and with weights if other segments have them."""
        rows = self.rows.converted(self.recoding.records) if self.recoding else self.rows
        return rows.converted(_with_weights) if weighted and rows.like.weight is None else rows

    def with_tables(self, change: Callable[[Rows], Rows]) -> "Segment":
        changed: dict[str, Any] = {name: change(rows) for name, rows in self.tables.items()}
        return replace(self, **changed)

    def window(self, start: int, stop: int) -> "Segment":
        return self.with_tables(lambda rows: window_of(rows, start, stop))

    def split(self, marks: Rows, store: Any) -> tuple["Segment", "Segment"]:
        """The marked rows, and the others."""
        marked = Subset.where(marks)
        count = sum(marked.counts)
        if max(marks.per_block(_end_of_marks, marks.positions(), stage="dropping rows")) == count:
            return self.window(0, count), self.window(count, len(self))
        others = Subset.where(marks.map(np.logical_not))
        return self.with_tables(marked.of), self.with_tables(
            lambda rows: kept(others.of(rows), store, "dropping rows")
        )


@stored("segments")
@dataclass(frozen=True, eq=False)
class CalibrationSet:
    """Segments of ``Records``, in order of arrival. Rows come and go without moving the others."""

    segments: tuple[Segment, ...]

    @classmethod
    def of(
        cls,
        rows: Rows,
        ids: Rows | None = None,
        spread_features: Rows | None = None,
        times: Rows | None = None,
    ) -> "CalibrationSet":
        return cls((Segment(rows, ids, spread_features=spread_features, times=times),))

    def __len__(self) -> int:
        return sum(map(len, self.segments))

    @property
    def _weighted(self) -> bool:
        return any(segment.rows.like.weight is not None for segment in self.segments)

    @cached_property
    def rows(self) -> Rows:
        rows = chain([segment.current(self._weighted) for segment in self.segments])
        # Joined once, since a single query would otherwise pay for that each time.
        joins = rows.eager and len(self.segments) > 1
        return from_memory(rows.gather(), "calibration") if joins else rows

    def __getstate__(self) -> dict[str, object]:
        return {"segments": self.segments}

    @property
    def is_on_workers(self) -> bool:
        tables = (rows for segment in self.segments for rows in segment.tables.values())
        return any(isinstance(rows.source, da.Array) for rows in tables)

    def column(self, name: str) -> Rows:
        """One of the arrays, such as ``points`` or ``target``."""
        return self.rows.map(getattr, name, like=self.rows.like.arrays[name], label=name)

    def points(self, columns: slice = slice(None)) -> Rows:
        points = self.column("points")
        index = slice(None), columns
        return points.map(operator.getitem, index, like=points.like[index])

    def ids(self) -> Rows:
        """The user's labels, or numbers for rows that got none; all as text if any is."""
        tables = [segment.ids or segment.rows for segment in self.segments]
        as_text = any(_ids(rows.like, False).dtype.kind not in "iu" for rows in tables)
        return chain([rows.converted(_ids, as_text) for rows in tables])

    def on_spread_features(self, project: Callable[[np.ndarray], np.ndarray]) -> Rows:
        """The rows with points that are made from their spread features."""
        spread_features = chain(
            [each.spread_features for each in self.segments if each.spread_features]
        )
        return self.rows.converted(_with_points, spread_features, project)

    def appended(self, segment: Segment) -> "CalibrationSet":
        return CalibrationSet((*self.segments, segment))

    def recoded(self, recoding: Recoding) -> "CalibrationSet":
        return CalibrationSet(
            tuple(replace(s, recoding=recoding.after(s.recoding)) for s in self.segments)
        )

    def first(self, count: int) -> "CalibrationSet":
        """The rows that came first, as one segment."""
        count = min(count, len(self))
        features = [each.spread_features for each in self.segments if each.spread_features]
        return CalibrationSet.of(
            self.rows.window(0, count),
            spread_features=chain(features).window(0, count) if features else None,
        )

    def known_id(self, ids: Rows) -> Any:
        """One of these ids that the user has given to a row of the set, or None."""
        tables = [segment.ids for segment in self.segments if segment.ids]
        for start in range(0, len(ids) if tables else 0, _IDS_AT_ONCE):
            batch = ids.window(start, min(start + _IDS_AT_ONCE, len(ids))).gather("checking ids")
            shared = Shared(batch[batch != ""] if batch.dtype.kind == "O" else batch, "ids")
            for table in tables:
                for found in table.per_block(_first_known, shared, stage="checking ids"):
                    if found is not None:
                        return found
        return None

    def times(self) -> Rows | None:
        """Each row's time. Rows from before the set had times count as older than all others."""
        if not any(segment.times for segment in self.segments):
            return None
        unknown, like = np.finfo(np.float64).min, np.empty(0)
        return chain(
            [
                each.times.converted(_times)
                if each.times
                else each.rows.positions().map(np.full_like, unknown, np.float64, like=like)
                for each in self.segments
            ]
        )

    def without(self, numbers: Rows, store: Any = None) -> tuple["CalibrationSet", Rows | None]:
        """The set without the rows of these numbers, and those rows if it had any."""
        parts = []
        for segment in self.segments:
            marks = pairwise_reduce(_is_among, segment.rows, numbers, merge=operator.or_)
            parts.append(segment.split(replace(marks, like=np.empty(0, bool)), store))
        dropped = [gone.current(self._weighted) for gone, _ in parts if gone]
        remaining = CalibrationSet(tuple(left for _, left in parts if left))
        return remaining, chain(dropped) if dropped else None

    def latest(self, count: int | None, store: Any = None) -> tuple["CalibrationSet", Rows | None]:
        """The set with its latest rows alone, and the rows that are dropped.

        Rows with times go by those, and others by their arrival. Both results keep the order of
        the rows. A segment that loses other rows than its first is computed anew, into ``store``.
        """
        if count is None or (surplus := len(self) - count) <= 0:
            return self, None
        times, parts = self.times(), []
        oldest = times and _oldest(times, surplus)
        spans = spans_of(list(map(len, self.segments)))
        for segment, (start, stop) in zip(self.segments, spans, strict=True):
            if oldest:
                parts.append(segment.split(oldest.window(start, stop), store))
            else:
                cut = min(max(surplus - start, 0), len(segment))
                parts.append((segment.window(0, cut), segment.window(cut, len(segment))))
        if not parts[-1][1]:
            warnings.warn(
                f"The new rows are all older than the latest {count:,}, so keep_last drops them.",
                stacklevel=2,
            )
        dropped = chain([gone.current(self._weighted) for gone, _ in parts if gone])
        return CalibrationSet(tuple(left for _, left in parts if left)), dropped
