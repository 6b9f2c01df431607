"""The calibration rows: named arrays in memory, on the cluster or in storage."""

import operator
from dataclasses import dataclass
from functools import cached_property

import dask.array as da

from kfc_dask.arrays.rows import Rows, chain
from kfc_dask.state import stored


@stored("segments")
@dataclass(frozen=True, eq=False)
class CalibrationSet:
    """Segments of ``Records``, oldest first. Appending one leaves the others where they are."""

    segments: tuple[Rows, ...]

    def __len__(self) -> int:
        return sum(map(len, self.segments))

    @cached_property
    def rows(self) -> Rows:
        return chain(self.segments)

    @property
    def is_on_workers(self) -> bool:
        return any(isinstance(segment.source, da.Array) for segment in self.segments)

    def column(self, name: str) -> Rows:
        """One of the arrays, such as ``points`` or ``target``."""
        return self.rows.map(getattr, name, like=self.rows.like.arrays[name], label=name)

    def points(self, columns: slice = slice(None)) -> Rows:
        points, index = self.column("points"), (slice(None), columns)
        return points.map(operator.getitem, index, like=points.like[index])

    def appended(self, rows: Rows) -> "CalibrationSet":
        return CalibrationSet((*self.segments, rows))

    def first(self, count: int) -> "CalibrationSet":
        return CalibrationSet((self.rows.window(0, min(count, len(self))),))
