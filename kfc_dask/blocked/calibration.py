"""The calibration rows: one float64 table, in memory, on the cluster or in storage."""

from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Protocol, TypeAlias

import dask.array as da
import numpy as np

from kfc_dask.blocked.execute import keep
from kfc_dask.blocked.graph import Lazy, share
from kfc_dask.blocked.inputs import from_dask, from_memory
from kfc_dask.blocked.numbers import first_fault, raise_first
from kfc_dask.blocked.plan import rows_in_use
from kfc_dask.blocked.rows import Rows
from kfc_dask.components.aggregators import Aggregator
from kfc_dask.compute.duplicates import collapse

# The columns: a row's point, its target, its fold, and its number in the data given to `fit`.
POINT, TARGET, FOLD, SOURCE = slice(-3), -3, -2, -1
# In a table of counted rows the last column says how many calibration rows each one stands for.
COUNT = -1
EXTRA_COLUMNS = 3
HELD_BYTES = 256_000_000
# Finding duplicates among rows costs as much as pairing each with a few dozen others.
WORTH_COLLAPSING = 256


class Stored(Protocol):
    def rows(self) -> Rows: ...


Table: TypeAlias = np.ndarray | da.Array | Stored


def rows_of(table: Table) -> Rows:
    if isinstance(table, np.ndarray):
        return from_memory(table)
    return from_dask(table) if isinstance(table, da.Array) else table.rows()


def hold(rows: Rows, size: int, stage: str) -> np.ndarray | da.Array:
    """Compute rows once: into NumPy if ``size`` bytes is small, else into the workers' memory."""
    if size <= HELD_BYTES:
        return rows.gather(stage)
    blocks = [share(block, "calibration") for block in rows.blocks()]
    keep(blocks)
    return Rows.from_blocks(blocks, rows.sizes, rows.like).to_dask("held")


@dataclass(frozen=True)
class Calibration:
    """Calibration rows as the other side of pairwise work.

    Trees fix the ``chunk`` of their blocks, and give a query the ``cost`` of that many rows.
    """

    rows: Rows
    counted: bool = False
    chunk: int | None = None
    cost: float | None = None

    def operands(self, aggregator: Aggregator, fold: int | None = None) -> "Operands":
        return Operands(aggregator, fold, self.counted)

    @property
    def width(self) -> int:
        return self.rows.width - EXTRA_COLUMNS

    @property
    def held_bytes(self) -> int:
        """What each worker comes to hold of rows that travel from this process."""
        return 8 * len(self.rows) * self.rows.width if self.rows.local else 0

    def parts(self, chunk: int) -> list[Lazy]:
        """Blocks for pair tasks. Stored ones are read within each task and never held."""
        blocks = (
            replace(self.rows, sizes=(rows_in_use(len(self.rows)),))
            .recut(self.chunk or chunk)
            .blocks()
        )
        return [share(block, "calibration") for block in blocks] if self.rows.local else blocks

    def shipped(self, parts: list[Lazy]) -> list[Lazy]:
        """Those of the parts that travel from this process, and are worth keeping on workers."""
        return parts if self.rows.local else []


@dataclass(frozen=True)
class Operands:
    """Makes a calibration block into points and values, leaving out ``fold`` when tuning."""

    aggregator: Aggregator
    fold: int | None = None
    counted: bool = False
    squares: bool = False

    def __call__(self, block: np.ndarray, queries: int) -> tuple[np.ndarray, np.ndarray]:
        if self.fold is not None:
            block = block[block[:, FOLD] != self.fold]
        points = np.ascontiguousarray(block[:, POINT])
        values = self.aggregator.values(points, block[:, TARGET])
        if self.squares:
            values = np.column_stack([values, values[:, 1] ** 2])
        if self.counted:
            return collapse(points, values * block[:, COUNT:])
        return collapse(points, values) if queries >= WORTH_COLLAPSING else (points, values)


def _block_statistics(
    block: np.ndarray, aggregator: Aggregator, labels: list[str]
) -> tuple[dict[int, np.ndarray], str | None]:
    fault = first_fault(block[:, POINT], block[:, SOURCE], labels)
    if fault is not None:
        return {}, fault
    order = np.argsort(block[:, FOLD].astype(np.int32), kind="stable")
    groups = np.split(block[order], np.flatnonzero(np.diff(block[order, FOLD])) + 1)
    return {
        int(rows[0, FOLD]): aggregator.statistics(rows[:, POINT], rows[:, TARGET])
        for rows in groups
    }, None


def _add_by_key(a: dict[int, Any], b: dict[int, Any]) -> dict[int, Any]:
    return a | {key: a.get(key, 0) + value for key, value in b.items()}


def fold_statistics(rows: Rows, aggregator: Aggregator, labels: list[str]) -> np.ndarray:
    """The aggregator's statistics, one row a fold, from a pass that also checks the points."""
    found = rows.survey(_block_statistics, aggregator, labels, stage="checking predictions")
    raise_first([fault for _, fault in found])
    by_fold = reduce(_add_by_key, (statistics for statistics, _ in found))
    return np.array([by_fold[fold] for fold in sorted(by_fold)])
