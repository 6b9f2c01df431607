"""The sum over every pair, in which rows that repeat are summed once."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self
from weakref import WeakKeyDictionary

import numpy as np

from kfc_dask.arrays.blocks import Records, concatenate
from kfc_dask.arrays.inputs import from_memory
from kfc_dask.arrays.layers import OPAQUE
from kfc_dask.arrays.rows import Rows
from kfc_dask.components.weighting import Weighting
from kfc_dask.compute.hashing import group_rows
from kfc_dask.compute.sums import Sums, TiledRows
from kfc_dask.engines.base import Engine, Summands, Summation, worth_collapsing
from kfc_dask.state import stored

# So few queries are summed with the rows in the lanes, unless those are too few to compile for.
_MOST_QUERIES_ALONE, _FEWEST_TILED_ROWS = 8, 4096
# A block keeps that copy of its rows as long as it lives. Dask does not count the copies, so
# those of one process have a limit.
_MOST_TILED_BYTES = 64_000_000
_tiled_blocks: WeakKeyDictionary[Records, tuple[Summands, TiledRows]] = WeakKeyDictionary()
_tiling = threading.Lock()


def _tiled(block: Records, summands: Summands) -> TiledRows | None:
    """None if there is no room for this block."""
    with _tiling:
        known = _tiled_blocks.get(block)
        if known and known[0].gives_values_of(summands):
            return known[1]
        others = sum(tiles.nbytes for key, (_, tiles) in _tiled_blocks.items() if key is not block)
        needed = 8 * len(block) * (block.shape[1] + summands.aggregator.width + summands.squares)
        if others + needed > _MOST_TILED_BYTES:
            return None
        tiles = TiledRows.of(*summands.of(block, queries=1))
        _tiled_blocks[block] = summands, tiles
        return tiles


def exact_sums(queries: Records, block: Records, weighting: Weighting, summands: Summands) -> Sums:
    is_request = len(queries) <= _MOST_QUERIES_ALONE and summands.seen is None
    suits_tiles = len(block) >= _FEWEST_TILED_ROWS and weighting.takes_tiled_rows
    if is_request and suits_tiles and (tiles := _tiled(block, summands)):
        return weighting.tiled_sums(queries.points, tiles)
    rows, values = summands.of(block, len(queries))
    if worth_collapsing(len(queries), len(rows)):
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

    def updated(self, added: Rows, dropped: Rows | None, remaining: Callable[[], Rows]) -> Self:
        return self


_MOST_BYTES = 16_000_000
_FEW_PATTERNS = 2000


def _counted(block: Records) -> Records | None:
    firsts, groups = group_rows(np.column_stack([block.points, block.target, block.fold]))
    weight = np.bincount(groups, block.weight).astype(np.float64)
    patterns = Records(block.points[firsts], block.target[firsts], block.fold[firsts], None, weight)
    return patterns if 8 * len(firsts) * (block.shape[1] + 3) <= _MOST_BYTES else None


def _merge(a: Records | None, b: Records | None) -> Records | None:
    return None if a is None or b is None else _counted(concatenate(a, b))


def count_patterns(rows: Rows) -> Records | None:
    """Each distinct (point, target, fold) and its count, or None if there are too many to hold."""
    return rows.map(_counted, like=OPAQUE).total(_merge, "counting patterns")


@stored("patterns")
@dataclass(frozen=True)
class PatternEngine:
    patterns: Records

    def summation(self, calibration: Rows, queries: int) -> Summation:
        return Summation(from_memory(self.patterns, "calibration"), exact_sums, counted=True)

    def exact(self) -> Self:
        return self

    def updated(self, added: Rows, dropped: Rows | None, remaining: Callable[[], Rows]) -> Engine:
        found = _merge(self.patterns, count_patterns(added))
        if found is not None and dropped is not None:
            gone = count_patterns(dropped)
            # Only whole counts can be taken away without a remainder.
            if gone is None or (found.weight % 1).any() or (gone.weight % 1).any():
                return patterns_if_repeating(remaining())
            found = _merge(found, replace(gone, weight=-gone.weight))
        return ExactEngine() if found is None else PatternEngine(found[found.weight > 0])


def patterns_if_repeating(rows: Rows) -> Engine:
    patterns = count_patterns(rows)
    if patterns is None or len(patterns) > max(0.8 * len(rows), _FEW_PATTERNS):
        return ExactEngine()
    return PatternEngine(patterns)
