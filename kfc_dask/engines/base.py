"""What every engine offers: rows to sum over, and the partial sums over one block of them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import numpy as np

from kfc_dask.arrays.blocks import Records
from kfc_dask.arrays.rows import Rows
from kfc_dask.components.aggregators import Aggregator
from kfc_dask.components.weighting import Weighting
from kfc_dask.compute.duplicates import collapse
from kfc_dask.compute.sums import Sums

# Finding duplicates among rows costs as much as pairing each with a few dozen others.
WORTH_COLLAPSING = 256


@dataclass(frozen=True)
class Terms:
    """Makes a calibration block into the points and values of a sum.

    Tuning leaves out the rows of one ``fold``. With ``squares`` the squared target is a value too.
    """

    aggregator: Aggregator
    fold: int | None = None
    squares: bool = False

    def kept(self, block: Records) -> np.ndarray:
        return block.fold != (-1 if self.fold is None else self.fold)

    def of(self, block: Records, queries: int) -> tuple[np.ndarray, np.ndarray]:
        """Equal points are merged if there are enough queries for that to pay."""
        if self.fold is not None:
            block = block[self.kept(block)]
        points, values = block.points, self.aggregator.values(block.features, block.target)
        if self.squares:
            values = np.column_stack([values, values[:, 1] ** 2])
        if block.weight is not None:
            return collapse(points, values * block.weight[:, None])
        return collapse(points, values) if queries >= WORTH_COLLAPSING else (points, values)


BlockSums: TypeAlias = Callable[[Records, Records, Weighting, Terms], Sums]


@dataclass(frozen=True)
class Summation:
    """``block_sums(queries, block of rows, weighting, terms)``, added up over ``rows``.

    Trees fix the ``chunk`` of their blocks, and give a query the ``cost`` of that many rows.
    ``counted`` rows are distinct ones, each with the number of its copies as its weight.
    """

    rows: Rows
    block_sums: BlockSums
    chunk: int | None = None
    cost: float | None = None
    counted: bool = False


class Engine(Protocol):
    def summation(self, calibration: Rows, queries: int) -> Summation:
        """How to sum over these calibration rows for this many queries."""

    def exact(self) -> "Engine":
        """The engine for sums that must have no error."""
