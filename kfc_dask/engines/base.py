"""What every engine offers: rows to sum over, and the partial sums over one block of them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np

from kfc_dask.arrays.blocks import Records
from kfc_dask.arrays.rows import Rows
from kfc_dask.components.aggregators import Aggregator
from kfc_dask.components.weighting import Weighting
from kfc_dask.compute.hashing import collapse
from kfc_dask.compute.sums import FEWEST_SHORTCUT_PAIRS, Sums

# Finding duplicates among rows costs as much as pairing each with a few dozen others.
_FEWEST_PARTNERS = 256


def worth_collapsing(rows: int, partners: int) -> bool:
    """Whether to look for duplicates among rows that are each paired with so many partners."""
    return partners >= _FEWEST_PARTNERS and rows * partners >= FEWEST_SHORTCUT_PAIRS


@dataclass(frozen=True, eq=False)
class Summands:
    """Makes a calibration block into the points and values of a sum.

    Tuning sums only the folds that are ``seen``. With ``squares`` the squared target is one too.
    """

    aggregator: Aggregator
    seen: np.ndarray | None = None
    squares: bool = False

    def gives_values_of(self, other: "Summands") -> bool:
        return self.aggregator is other.aggregator and self.squares == other.squares

    def kept(self, block: Records) -> np.ndarray:
        return np.ones(len(block), bool) if self.seen is None else self.seen[block.fold]

    def of(self, block: Records, queries: int) -> tuple[np.ndarray, np.ndarray]:
        """Equal points are merged if there are enough queries for that to pay."""
        if self.seen is not None:
            block = block[self.kept(block)]
        points, values = block.points, self.aggregator.values(block.features, block.target)
        if self.squares:
            values = np.column_stack([values, values[:, 1] ** 2])
        if block.weight is not None:
            values = values * block.weight[:, None]
        # Counted patterns, which have no numbers, repeat for each class and fold.
        repeats = queries and block.weight is not None and block.number is None
        worth = repeats or worth_collapsing(len(points), queries)
        return collapse(points, values) if worth else (points, values)


BlockSums: TypeAlias = Callable[[Records, Any, Weighting, Summands], Sums]


class Walks(Protocol):
    """What a tree finds beside the aggregator's sums. Each is a ``BlockSums``."""

    def plain_and_squared(
        self, queries: Records, block: Any, weighting: Weighting, summands: Summands
    ) -> Sums: ...

    def nearest_sums(
        self, queries: Records, block: Any, weighting: Weighting, summands: Summands, k: int
    ) -> Sums: ...

    def binned_sums(
        self,
        queries: Records,
        block: Any,
        weighting: Weighting,
        summands: Summands,
        places: Callable[[Records], np.ndarray],
        count: int,
    ) -> Sums: ...


@dataclass(frozen=True)
class Summation:
    """``block_sums(queries, block of rows, weighting, terms)``, added up over ``rows``.

    Trees fix their blocks, hold at most ``chunk`` rows at a time, and give a query the ``cost`` of
    that many rows. ``held`` rows are in this process; by default all eager ones. ``counted`` rows
    are distinct ones, each with the number of its copies as its weight. Queries with like ``homes``
    read the same few stored rows.
    """

    rows: Rows
    block_sums: BlockSums
    chunk: int | None = None
    cost: float | None = None
    counted: bool = False
    held: int | None = None
    walks: Walks | None = None
    homes: Callable[[Records], np.ndarray] | None = None

    @property
    def held_bytes(self) -> int:
        held = len(self.rows) * self.rows.eager if self.held is None else self.held
        return 8 * held * (self.rows.width + 3)

    def blocks(self, chunk: int) -> Rows:
        return self.rows if self.chunk else self.rows.recut(chunk)


class Engine(Protocol):
    def summation(self, calibration: Rows, queries: int) -> Summation:
        """How to sum over these calibration rows for this many queries."""

    def exact(self) -> "Engine":
        """The engine for sums that must have no error."""

    def updated(self, added: Rows, dropped: Rows | None, remaining: Callable[[], Rows]) -> "Engine":
        """The engine after rows were ``added``, and any rows, known by their numbers, ``dropped``.

        ``remaining()`` gives the calibration rows that are left, in their order of arrival.
        """


def answers_of(sums: Sums, queries: Records, aggregator: Aggregator) -> np.ndarray:
    """The aggregate, or the overall one for queries that are blank."""
    answers = aggregator.finalize(sums, queries.features)
    if queries.blank is not None:
        answers[queries.blank] = aggregator.learned if answers.ndim == 2 else aggregator.learned[0]
    return answers
