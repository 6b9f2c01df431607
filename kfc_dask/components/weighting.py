"""A distance and a kernel put together, and the routine that suits them on a pair of blocks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Self, TypeVar

import numpy as np

from kfc_dask.components.distances import Distance
from kfc_dask.components.kernels import Kernel
from kfc_dask.compute.candidates import candidate_sums, slope_sums
from kfc_dask.compute.distances import LOOKUP, Metric, distance_extent, distance_matrix
from kfc_dask.compute.kernels import Profile
from kfc_dask.compute.sums import Sums, TiledRows, binned_sums, kernel_sums
from kfc_dask.state import stored

T = TypeVar("T")
# The most queries and rows that a user's own distance or kernel sees at once: 2 MB of pairs.
_TILE_QUERIES, _TILE_ROWS = 256, 1024


def spans(size: int, step: int) -> Iterator[slice]:
    return (slice(start, start + step) for start in range(0, max(size, 1), step))


def stack_sums(parts: Sequence[Sums]) -> Sums:
    return Sums(
        np.concatenate([part.totals for part in parts]),
        np.concatenate([part.shift for part in parts]),
    )


def side_by_side(parts: Sequence[Sums]) -> Sums:
    """Several sums for the same queries, shape (query, part, value)."""
    return Sums(np.stack([p.totals for p in parts], 1), np.stack([p.shift for p in parts], 1))


def widest(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The (nearest, farthest) distances over two sets of rows."""
    return np.column_stack([np.minimum(a[:, 0], b[:, 0]), np.maximum(a[:, 1], b[:, 1])])


def suits_float32(distance: Distance, kernel: Kernel) -> bool:
    """Centring must leave the distance as it is, and no rounding may decide a row's membership."""
    smooth = kernel.function is None and not kernel.is_compact
    return smooth and distance.name not in ("cosine", "hamming", "own")


@stored("distance", "kernel", "scales", "split", "dtype")
@dataclass(frozen=True)
class Weighting:
    """K(scales[0] x D on the columns before ``split`` + scales[1] x D on the rest).

    With one scale, the bandwidth, there is one distance on all columns.
    """

    distance: Distance
    kernel: Kernel
    scales: tuple[float, ...] = (1.0,)
    split: int = 0
    dtype: str = "float64"
    squared: bool = False

    def scaled(self, *scales: float) -> Self:
        """A copy with these scales: one bandwidth, or one scale for each of two spaces."""
        return replace(self, scales=tuple(map(float, scales)))

    @property
    def profile(self) -> Profile:
        """A built-in kernel as compiled code takes it, squared if the weights are."""
        return self.kernel.profile._replace(squared=self.squared)

    def metric(self, width: int) -> Metric:
        widths = [self.split, width - self.split] if len(self.scales) == 2 else [width]
        return self.distance.metric(widths, self.scales)

    def sums(self, queries: np.ndarray, rows: np.ndarray, values: np.ndarray) -> Sums:
        """Each query's sum of weight x values over the rows."""
        if self.kernel.function is not None:
            sums = self.candidate_sums(np.array([self.scales]), queries, rows, values)
            return sums[:, 0]

        def routine(_: slice, metric: Metric, *arrays: np.ndarray) -> Sums:
            return kernel_sums(metric, self.profile, *arrays, dtype=self.dtype)

        if self.dtype == "float32":  # centred first, so that an offset costs no digits
            centre = np.median(rows[:: len(rows) // 64 + 1], axis=0)
            queries, rows = queries - centre, rows - centre
        return stack_sums(self.run(routine, queries, rows, values))

    @property
    def takes_tiled_rows(self) -> bool:
        """Whether compiled code does all of a sum, on the rows as they are."""
        is_built_in = self.kernel.function is None and self.distance.function is None
        return is_built_in and self.distance.name != "cosine" and all(self.scales)

    def tiled_sums(self, queries: np.ndarray, rows: TiledRows) -> Sums:
        """``sums`` for a few queries."""
        return rows.sums(self.metric(queries.shape[1]), self.profile, queries)

    def binned_sums(
        self,
        queries: np.ndarray,
        rows: np.ndarray,
        bins: np.ndarray,
        weights: np.ndarray,
        count: int,
    ) -> Sums:
        """Each query's whole weight, and then its weight in each of ``count`` bins."""

        def as_indicators(some: slice) -> Sums:
            inside = np.column_stack([bins[some] >= 0, bins[some, None] == np.arange(count)])
            return self.sums(queries, rows[some], inside * weights[some, None])

        def routine(_: slice, metric: Metric, *arrays: np.ndarray) -> Sums:
            return binned_sums(metric, self.kernel.profile, count, *arrays)

        if self.kernel.function is not None:
            return reduce(Sums.__add__, map(as_indicators, spans(len(rows), _TILE_ROWS)))
        return stack_sums(self.run(routine, queries, rows, np.column_stack([bins, weights])))

    def slope_sums(self, queries: np.ndarray, rows: np.ndarray, values: np.ndarray) -> Sums:
        """The sums, and beside them their derivatives for each scale that is not zero."""

        def routine(_: slice, metric: Metric, *arrays: np.ndarray) -> Sums:
            return slope_sums(metric, self.kernel.profile, *arrays)

        return stack_sums(self.run(routine, queries, rows, values))

    def candidate_sums(
        self, candidates: np.ndarray, queries: np.ndarray, rows: np.ndarray, values: np.ndarray
    ) -> Sums:
        """Sums for each row of scales in ``candidates``, shape (query, candidate, value)."""
        unit = self.scaled(*np.ones(candidates.shape[1]))
        if self.kernel.function is not None:
            return unit._own_kernel_sums(candidates, queries, rows, values)

        def routine(_: slice, metric: Metric, *arrays: np.ndarray) -> Sums:
            return candidate_sums(metric, self.kernel.profile, candidates, *arrays)

        return stack_sums(unit.run(routine, queries, rows, values))

    def _own_kernel_sums(
        self, candidates: np.ndarray, queries: np.ndarray, rows: np.ndarray, values: np.ndarray
    ) -> Sums:
        totals = np.zeros((len(queries), len(candidates), values.shape[1]))
        for some in spans(len(queries), _TILE_QUERIES):
            for others in spans(len(rows), _TILE_ROWS):
                spaces = self._distances(queries[some], rows[others])
                for c, scales in enumerate(candidates):
                    u = reduce(np.add, map(np.multiply, scales, spaces))
                    totals[some, c] += self.kernel(u) ** (1 + self.squared) @ values[others]
        return Sums(totals, np.zeros(totals.shape[:2]))

    def extent(self, queries: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Each query's smallest and largest scaled distance."""

        def routine(_: slice, metric: Metric, *arrays: np.ndarray) -> np.ndarray:
            return distance_extent(metric, *arrays[:2])

        return np.concatenate(self.run(routine, queries, rows, rows, widest))

    def matrix(self, queries: np.ndarray, rows: np.ndarray, weights: bool = False) -> np.ndarray:
        """All scaled distances, or all weights."""
        matrix = np.empty((len(queries), len(rows)))
        queries, rows = self._prepared(queries), self._prepared(rows)
        for some in spans(len(queries), _TILE_QUERIES):
            for others in spans(len(rows), _TILE_ROWS):
                if self.distance.function is None:
                    u = distance_matrix(self.metric(rows.shape[1]), queries[some], rows[others])
                else:
                    spaces = self._distances(queries[some], rows[others])
                    u = reduce(np.add, map(np.multiply, self.scales, spaces))
                matrix[some, others] = self.kernel(u) if weights else u
        return matrix

    def run(
        self,
        routine: Callable[..., T],
        queries: np.ndarray,
        rows: np.ndarray,
        values: np.ndarray,
        combine: Callable[[Any, Any], T] = lambda a, b: a + b,
    ) -> list[T]:
        """Run a compiled ``routine(query slice, metric, queries, rows, values)`` on all pairs.

        A user's distance is computed a tile at a time and handed over as a lookup table. The
        results are combined over the rows, and listed by slice of the queries.
        """
        if len(self.scales) == 2 and not all(self.scales):  # a space that does not count is free
            used = slice(self.split) if self.scales[0] else slice(self.split, None)
            alone = self.scaled(sum(self.scales))
            return alone.run(routine, queries[:, used], rows[:, used], values, combine)
        if self.distance.function is None:
            points = self._prepared(queries), self._prepared(rows)
            return [routine(slice(None), self.metric(rows.shape[1]), *points, values)]

        def on_tile(some: slice, others: slice) -> T:
            table = np.hstack(self._distances(queries[some], rows[others]))
            columns = np.arange(table.shape[1]).reshape(len(self.scales), -1).T
            return routine(
                some, Metric(LOOKUP, 0.0, 1, *self.scales), table, columns, values[others]
            )

        return [
            reduce(combine, (on_tile(some, others) for others in spans(len(rows), _TILE_ROWS)))
            for some in spans(len(queries), _TILE_QUERIES)
        ]

    @property
    def _spaces(self) -> list[slice]:
        return (
            [slice(self.split), slice(self.split, None)] if len(self.scales) == 2 else [slice(None)]
        )

    def _prepared(self, rows: np.ndarray) -> np.ndarray:
        if self.distance.name != "cosine":
            return rows
        return np.hstack([self.distance.prepared(rows[:, space]) for space in self._spaces])

    def _distances(self, queries: np.ndarray, rows: np.ndarray) -> list[np.ndarray]:
        return [self.distance.matrix(queries[:, space], rows[:, space]) for space in self._spaces]
