"""The calibration rows: named arrays in memory, on the cluster or in storage."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import dask.array as da
import numpy as np

from kfc_dask.arrays.blocks import Records
from kfc_dask.arrays.inputs import from_memory
from kfc_dask.arrays.ranking import GroupRanks
from kfc_dask.arrays.rows import Rows, chain
from kfc_dask.state import stored


@stored("rows", "weight_unit", "classes", "class_weights", "grouped", "group_ranks")
@dataclass(frozen=True, eq=False)
class RowBookkeeping:
    """``rows`` have been numbered so far. Stored weights are the user's over ``weight_unit``.

    ``classes`` are those of the fit, with their ``class_weights``.
    ``group_ranks`` gives groups folds.
    """

    rows: int
    weight_unit: float = 1.0
    classes: np.ndarray | None = None
    class_weights: np.ndarray | None = None
    grouped: bool = False
    group_ranks: GroupRanks | None = None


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


@stored("rows", "ids", "dropped", "recoding", "spread_features")
@dataclass(frozen=True, eq=False)
class Segment:
    """The rows of one fit or update, which never change, and how they are seen today.

    The first ``dropped`` no longer count. ``ids`` has the user's labels for them. Those and
    the ``spread_features`` are tables of their own, so that no prediction has to read them.
    """

    rows: Rows
    ids: Rows | None = None
    dropped: int = 0
    recoding: Recoding | None = None
    spread_features: Rows | None = None

    def __len__(self) -> int:
        return len(self.rows) - self.dropped

    def left_of(self, rows: Rows) -> Rows:
        return rows.window(self.dropped, len(rows)) if self.dropped else rows

    def current(self, weighted: bool) -> Rows:
        rows = self.left_of(self.rows)
        rows = rows.converted(self.recoding.records) if self.recoding else rows
        return rows.converted(_with_weights) if weighted and rows.like.weight is None else rows


@stored("segments")
@dataclass(frozen=True, eq=False)
class CalibrationSet:
    """Segments of ``Records``, oldest first. Rows come and go without moving the others."""

    segments: tuple[Segment, ...]

    @classmethod
    def of(
        cls, rows: Rows, ids: Rows | None = None, spread_features: Rows | None = None
    ) -> "CalibrationSet":
        return cls((Segment(rows, ids, spread_features=spread_features),))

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
        tables = (
            rows
            for each in self.segments
            for rows in (each.rows, each.ids, each.spread_features)
            if rows
        )
        return any(isinstance(rows.source, da.Array) for rows in tables)

    def column(self, name: str) -> Rows:
        """One of the arrays, such as ``points`` or ``target``."""
        return self.rows.map(getattr, name, like=self.rows.like.arrays[name], label=name)

    def points(self, columns: slice = slice(None)) -> Rows:
        points, index = self.column("points"), (slice(None), columns)
        return points.map(operator.getitem, index, like=points.like[index])

    def ids(self) -> Rows:
        """The user's labels, or numbers for rows that got none; all as text if any is."""
        tables = [segment.left_of(segment.ids or segment.rows) for segment in self.segments]
        as_text = any(_ids(rows.like, False).dtype.kind not in "iu" for rows in tables)
        return chain([rows.converted(_ids, as_text) for rows in tables])

    def on_spread_features(self, project: Callable[[np.ndarray], np.ndarray]) -> Rows:
        """The rows with points that are made from their traits."""
        spread_features = chain(
            [each.left_of(each.spread_features) for each in self.segments if each.spread_features]
        )
        return self.rows.converted(_with_points, spread_features, project)

    def appended(self, segment: Segment) -> "CalibrationSet":
        return CalibrationSet((*self.segments, segment))

    def recoded(self, recoding: Recoding) -> "CalibrationSet":
        return CalibrationSet(
            tuple(replace(s, recoding=recoding.after(s.recoding)) for s in self.segments)
        )

    def first(self, count: int) -> "CalibrationSet":
        segments: list[Segment] = []
        for each in self.segments:
            if (wanted := min(count - sum(map(len, segments)), len(each))) > 0:
                kept = each.spread_features and each.left_of(each.spread_features).window(0, wanted)
                segments.append(
                    Segment(each.current(self._weighted).window(0, wanted), spread_features=kept)
                )
        spread_features = [each.spread_features for each in segments if each.spread_features]
        rows = chain([each.rows for each in segments])
        return CalibrationSet.of(
            rows, spread_features=chain(spread_features) if spread_features else None
        )

    def without_first(self, count: int) -> "CalibrationSet":
        segments = []
        for segment in self.segments:
            if count < len(segment):
                segments.append(replace(segment, dropped=segment.dropped + count))
            count = max(count - len(segment), 0)
        return CalibrationSet(tuple(segments))
