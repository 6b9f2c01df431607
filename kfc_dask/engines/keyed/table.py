"""A sorted table of entries, in memory or in storage, that gives any query its kernel sum.

Entries are ``Records`` with a ``key``, a ``place`` and their values as ``points``. A query has a
``key``, and its place as its one point.

A stored table is read in pages. What all other pages add to a page's sums is two more entries, one
at each end, so a query needs one page even where its key has half of all the rows.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from kfc_dask.arrays.blocks import Records, concatenate
from kfc_dask.arrays.inputs import from_memory
from kfc_dask.arrays.layers import OPAQUE, Shared
from kfc_dask.arrays.pairwise import pairwise_reduce
from kfc_dask.arrays.rows import Rows, chain
from kfc_dask.arrays.shuffling import BLOCKS_A_ROUND, routed, shuffled
from kfc_dask.engines.keyed.sweeps import RunningSums, decays_between, running_sums, sorting_order
from kfc_dask.io.store.scratch import Scratch, checkpointed, kept_for_reading, row_bytes
from kfc_dask.state import stored

PAGE_ENTRIES, _PAGES_A_BLOCK = 65_536, 8
# Entries of up to this size in all are sorted in one piece, and more in parts of the second size.
_SORTED_AT_ONCE_BYTES, _PART_BYTES = 128_000_000, 32_000_000
_SAMPLED_A_PART = 200
# With fewer blocks of queries, each reading the pages that it needs costs less than two shuffles.
_FEWEST_ROUTED_BLOCKS = 6
_SUMS_A_BLOCK = 4_000_000
_STAGE = "sorting the neighbourhoods"
_ADDRESS = np.dtype([("key", np.uint64), ("place", np.float64)])


def _in_order(entries: Records) -> Records:
    return replace(entries, number=None).taken(sorting_order(entries.key, entries.place))


def _firsts(entries: Records) -> np.ndarray:
    """Where each key and place begins among entries that are in order."""
    keys, places = entries.key, entries.place
    return np.flatnonzero(np.append(True, (keys[1:] != keys[:-1]) | (places[1:] != places[:-1])))


def _distinct(entries: Records) -> int:
    return len(_firsts(entries))


def _added_up(entries: Records, precision: Any) -> Records:
    """One entry for each key and place, from entries that are in order."""
    firsts = _firsts(entries)
    values = np.add.reduceat(entries.points, firsts, dtype=np.float64).astype(precision, copy=False)
    return Records(values, key=entries.key[firsts], place=entries.place[firsts])


def merged(entries: Records) -> Records:
    """The entries in order, with those of one key and place added up."""
    return _added_up(_in_order(entries), entries.points.dtype)


def _partly_merged(entries: Records) -> Records:
    """As ``merged``, with a second entry for what a sum loses to rounding.

    The final sums then do not depend on the blocks. A last bit would be enough to make a booster
    that learns from them grow other trees.
    """
    sums = _added_up(_in_order(entries), np.float64)
    rounded = sums.points.astype(entries.points.dtype)
    lost = (sums.points - rounded).astype(entries.points.dtype)
    rest = replace(sums, points=lost).taken(np.flatnonzero(lost.any(axis=1)))
    return concatenate(replace(sums, points=rounded), rest)


def _count_at_or_before(marks: Records, keys: np.ndarray, places: np.ndarray) -> np.ndarray:
    """For each key and place, how many of the sorted ``marks`` do not come after it."""
    counts = np.searchsorted(marks.key, keys, "right")
    tied = np.flatnonzero(marks.key[counts - 1] == keys) if len(marks) else counts[:0]
    counts[tied] = np.searchsorted(
        np.rec.fromarrays([marks.key, marks.place], _ADDRESS),
        np.rec.fromarrays([keys[tied], places[tied]], _ADDRESS),
        "right",
    )
    return counts


def _size_and_sample(entries: Records, positions: np.ndarray, step: int) -> tuple[int, Records]:
    """Each block starts at another entry, or all samples would crowd at the same few quantiles."""
    entries = _partly_merged(entries)
    first = np.random.default_rng(positions[0]).integers(step)
    return len(entries), entries.taken(np.arange(first, len(entries), step))


def _part_of(entries: Records, borders: Records) -> np.ndarray:
    return _count_at_or_before(borders, entries.key, entries.place)


def _part_sizes(parts: np.ndarray, count: int) -> np.ndarray:
    return np.bincount(parts, minlength=count)


def _numbered(entries: Records, positions: np.ndarray) -> Records:
    return replace(entries, number=positions)


def _sorted_by_shuffle(entries: Rows, scratch: Scratch) -> Rows:
    """Parts of like size are cut at borders from a sample, and each is then sorted by itself."""
    part_entries = max(_PART_BYTES // row_bytes(entries.like), 1)
    step = max(part_entries // _SAMPLED_A_PART, 1)
    # A shuffle sends a piece from every block to every part, so small blocks are joined.
    entries = entries.scheduled().recut(max(part_entries // 2, *entries.sizes))
    found = entries.per_block(_size_and_sample, entries.positions(), step, stage=_STAGE)
    sizes, samples = zip(*found, strict=True)
    entries = scratch.keep(entries.map(_partly_merged, sizes=sizes), _STAGE)
    borders = merged(concatenate(*samples))[_SAMPLED_A_PART::_SAMPLED_A_PART]
    if not len(borders):
        return entries.recut(len(entries)).map(_in_order)
    parts = entries.map(_part_of, borders, like=np.empty(0, np.int64))
    counts = parts.map(_part_sizes, len(borders) + 1, like=OPAQUE).total(np.add, _STAGE)
    numbered = entries.map(_numbered, entries.positions(), like=_numbered(entries.like, parts.like))
    return shuffled(numbered, parts, counts.tolist()).map(_in_order, like=entries.like)


def _merged_by_shuffle(entries: Rows, scratch: Scratch) -> Rows:
    parts = scratch.keep(_sorted_by_shuffle(entries, scratch), _STAGE)
    sizes = parts.per_block(_distinct, stage=_STAGE)
    return parts.map(_added_up, entries.like.points.dtype, sizes=sizes)


def _ends_of_pages(entries: Records, page_entries: int) -> tuple[Records, Records]:
    """Each page's first and last entry, with the sums over that page alone."""
    firsts, lasts = [], []
    for start in range(0, len(entries), page_entries):
        page = entries[start : start + page_entries]
        decays = decays_between(page.key, page.place)
        backward = running_sums(decays, page.points, backward=True)
        firsts.append(replace(page, points=backward).taken(np.array([0])))
        lasts.append(replace(page, points=running_sums(decays, page.points)).taken(np.array([-1])))
    return concatenate(*firsts), concatenate(*lasts)


def _carried_through(ends: Records, *, backward: bool) -> Records:
    """From the sums over each page alone to those over it and all the pages on one side."""
    decays = decays_between(ends.key, ends.place)
    return replace(ends, points=running_sums(decays, ends.points, backward=backward))


def _sums_in_memory(queries: Records, sums: RunningSums) -> np.ndarray:
    return sums.at(queries.key, queries.points[:, 0])


def _with_other_pages(
    entries: Records, pages: range, firsts: Records, lasts: Records
) -> RunningSums:
    """The entries of these pages, between the two that stand for all other pages."""
    before = lasts[max(pages.start - 1, 0) : pages.start]
    after = firsts[pages.stop :][:1]
    entries = concatenate(before, entries, after)
    return RunningSums.of(entries.key, entries.place, entries.points)


def _pages_and_sums(
    entries: Records, positions: np.ndarray, page_entries: int, firsts: Records, lasts: Records
) -> tuple[range, RunningSums]:
    pages = range(positions[0] // page_entries, positions[-1] // page_entries + 1)
    return pages, _with_other_pages(entries, pages, firsts, lasts)


def _page_of(firsts: Records, queries: Records) -> np.ndarray:
    return _count_at_or_before(firsts[1:], queries.key, queries.points[:, 0])


def _sums_within(queries: Records, block: tuple[range, RunningSums], firsts: Records) -> np.ndarray:
    """Zeros for queries on other pages. Adding up parts of a key would round its sum otherwise."""
    (pages, sums), page = block, _page_of(firsts, queries)
    is_here = (pages.start <= page) & (page < pages.stop)
    return np.where(is_here[:, None], _sums_in_memory(queries, sums), 0.0)


@stored("entries", "page_entries", "firsts", "lasts")
@dataclass(frozen=True, eq=False)
class KeyedTable:
    """``entries`` are sorted by key and place.

    ``firsts`` has each page's first entry with the sum from there on, and ``lasts`` its last entry
    with the sum up to there.
    """

    entries: Rows
    page_entries: int
    firsts: Records
    lasts: Records

    @classmethod
    def of(cls, entries: Rows, store: Any = None) -> Self:
        """From entries in any order."""
        if len(entries) * row_bytes(entries.like) <= _SORTED_AT_ONCE_BYTES or entries.eager:
            entries = from_memory(merged(checkpointed(entries, _STAGE).gather(_STAGE)), "entries")
        else:
            with Scratch(store) as scratch:
                entries = kept_for_reading(_merged_by_shuffle(entries, scratch), store, _STAGE)
                scratch.last_as_long_as(entries)
        pages = entries.recut(_PAGES_A_BLOCK * PAGE_ENTRIES)
        ends = pages.per_block(_ends_of_pages, PAGE_ENTRIES, stage=_STAGE)
        firsts, lasts = (concatenate(*side) for side in zip(*ends, strict=True))
        return cls(
            entries,
            PAGE_ENTRIES,
            _carried_through(firsts, backward=True),
            _carried_through(lasts, backward=False),
        )

    def can_absorb(self, other: "KeyedTable") -> bool:
        """Whether both are in memory, and the other is not much larger."""
        in_memory = self.entries.eager and other.entries.eager
        return in_memory and len(other.entries) <= 2 * len(self.entries)

    def absorbed(self, other: "KeyedTable") -> "KeyedTable":
        return KeyedTable.of(chain([other.entries, self.entries]))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_in_memory"}

    @cached_property
    def _in_memory(self) -> Shared:
        entries = self.entries.gather()
        return Shared(RunningSums.of(entries.key, entries.place, entries.points), "keyed-sums")

    def _page(self, number: int) -> RunningSums:
        start = number * self.page_entries
        assert callable(self.entries.source)
        entries = self.entries.source(start, min(start + self.page_entries, len(self.entries)))()
        return _with_other_pages(entries, range(number, number + 1), self.firsts, self.lasts)

    def block_sums(self, queries: Records) -> np.ndarray:
        """The sums for one block of queries. The entries must not lie on a cluster's workers."""
        if self.entries.eager:
            return _sums_in_memory(queries, self._in_memory.value)
        sums = np.empty((len(queries), self.entries.width))
        pages = _page_of(self.firsts, queries)
        order = np.argsort(pages, kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(pages[order])) + 1):
            sums[rows] = _sums_in_memory(queries.taken(rows), self._page(int(pages[rows[0]])))
        return sums

    def sums(self, queries: Rows) -> Rows:
        """For each query, the sum over the entries of its key of weight times values."""
        like = np.empty((0, self.entries.width))
        if self.entries.eager:
            return queries.map(_sums_in_memory, self._in_memory, like=like, label="keyed-sums")
        if not callable(self.entries.source):
            entries = self.entries.recut(_PAGES_A_BLOCK * self.page_entries)
            ends = self.firsts, self.lasts
            blocks = entries.map(
                _pages_and_sums, entries.positions(), self.page_entries, *ends, like=OPAQUE
            )
            sums = pairwise_reduce(_sums_within, queries, blocks, self.firsts)
            return replace(sums, like=like).map(np.asarray)
        look_up = partial(Rows.map, function=self.block_sums, like=like, label="keyed-sums")
        if len(queries.sizes) < _FEWEST_ROUTED_BLOCKS:
            return look_up(queries)
        # Each round of blocks reads the whole table, so small blocks are joined into fewer rounds.
        block = min(-(-len(queries) // BLOCKS_A_ROUND), _SUMS_A_BLOCK // self.entries.width)
        joined = queries.recut(block) if block > max(queries.sizes) else queries
        sums = routed(joined, partial(_page_of, self.firsts), look_up, table_rows=len(self.entries))
        return sums.with_sizes(queries.sizes)
