"""The sum over every pair."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from kfc_dask.arrays.blocks import Records
from kfc_dask.arrays.rows import Rows
from kfc_dask.components.weighting import Weighting
from kfc_dask.compute.duplicates import group_rows
from kfc_dask.compute.sums import Sums
from kfc_dask.engines.base import WORTH_COLLAPSING, Summation, Terms
from kfc_dask.state import stored


def exact_sums(queries: Records, block: Records, weighting: Weighting, terms: Terms) -> Sums:
    rows, values = terms.of(block, len(queries))
    if min(len(rows), len(queries)) >= WORTH_COLLAPSING:
        firsts, groups = group_rows(queries.points)
        if len(firsts) < len(queries):
            return weighting.sums(queries.points[firsts], rows, values)[groups]
    return weighting.sums(queries.points, rows, values)


@stored()
@dataclass(frozen=True)
class ExactEngine:
    def summation(self, calibration: Rows, queries: int) -> Summation:
        return Summation(calibration, exact_sums)

    def exact(self) -> Self:
        return self

    def updated(self, added: Rows, dropped: Rows | None, calibration: Callable[[], Rows]) -> Self:
        return self
