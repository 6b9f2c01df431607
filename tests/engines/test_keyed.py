"""The keyed engine against dense sums: in memory, in pages of storage, and on a cluster."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kfc_dask.arrays.blocks import Records
from kfc_dask.arrays.inputs import from_memory
from kfc_dask.auto.corrections import RowChange
from kfc_dask.auto.folds import FoldPlan
from kfc_dask.auto.keyed import KeyedCorrection, NeighborhoodSums
from kfc_dask.auto.neighborhoods import HeldOutRows, Neighborhood
from kfc_dask.components.objectives import SquaredError
from kfc_dask.engines.keyed import table as tables
from kfc_dask.engines.keyed.table import KeyedTable
from kfc_dask.io.store.scratch import Scratch

# Values and running sums are kept in single precision.
ROUNDING = 3e-7
NO_ROWS = np.empty(0, np.int64)


def assert_sums(found, weights, values):
    """Rounding is relative to the terms that were added, since their sum may cancel."""
    values = values.astype(np.float64)
    allowed = ROUNDING * (weights @ np.abs(values)) + 1e-20
    np.testing.assert_array_less(np.abs(found - weights @ values), allowed)


def entry_weights(queries, entries):
    same = queries.key[:, None] == entries.key
    return same * np.exp(-np.abs(queries.points - entries.place))


def random_entries(count, keys, seed=0, reach=50.0):
    """One key has half of the entries, and many places are tied."""
    rng = np.random.default_rng(seed)
    hashes = np.random.default_rng(0).integers(2**64, size=keys, dtype=np.uint64)
    chosen = np.where(rng.random(count) < 0.5, 0, rng.integers(keys, size=count))
    places = rng.integers(-count, count, size=count, endpoint=True) * reach / count
    values = rng.normal(size=(count, 2)).astype(np.float32)
    return Records(values, key=hashes[chosen], place=places)


def as_queries(entries):
    return Records(entries.place[:, None], key=entries.key)


def assert_answers(table, entries, queries, block=10_000):
    found = table.sums(from_memory(queries).recut(block)).gather()
    assert_sums(found, entry_weights(queries, entries), entries.points)


@pytest.fixture
def out_of_core(monkeypatch):
    """Parts of 500 entries and pages of 64, so that the largest key spans many of both."""
    monkeypatch.setattr(tables, "_SORTED_AT_ONCE_BYTES", 0)
    monkeypatch.setattr(tables, "_PART_BYTES", 500 * 24)
    monkeypatch.setattr(tables, "PAGE_ENTRIES", 64)


hashes = st.sampled_from([0, 1, 2, 2**53, 2**53 + 1, 2**63, 2**64 - 1])
places = st.one_of(st.integers(-3, 3).map(float), st.floats(-100, 100), st.just(1e15))
values = st.floats(-1e6, 1e6, width=32, allow_subnormal=False)


@given(
    st.lists(st.tuples(hashes, places, values), min_size=1, max_size=40),
    st.lists(st.tuples(hashes, places), min_size=1, max_size=20),
    st.integers(1, 8),
)
def test_any_entries_give_the_dense_sums_in_memory_and_in_pages(rows, wanted, page_entries):
    key, place, value = zip(*rows, strict=True)
    entries = Records(np.float32(value)[:, None], key=np.uint64(key), place=np.array(place))
    key, place = zip(*wanted, strict=True)
    queries = Records(np.array(place)[:, None], key=np.uint64(key))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tables, "PAGE_ENTRIES", page_entries)
        table = KeyedTable.of(from_memory(entries))
    assert_answers(table, entries, queries)

    held = table.entries.gather()
    stored = replace(table.entries, source=lambda *span: lambda: held[slice(*span)], eager=False)
    found = replace(table, entries=stored).block_sums(queries)
    assert_sums(found, entry_weights(queries, entries), entries.points)


def test_a_stored_table_does_not_depend_on_the_blocks(out_of_core, tmp_path):
    entries, queries = random_entries(3000, 900), as_queries(random_entries(400, 1000, seed=1))
    first, second = (
        KeyedTable.of(from_memory(entries).recut(block).scheduled(), tmp_path)
        for block in (700, 3000)
    )
    assert callable(first.entries.source)
    for table, block in (first, 400), (first, 60), (second, 400):  # many blocks are shuffled
        assert_answers(table, entries, queries, block)
    assert len(list(tmp_path.iterdir())) == 2, "the working files of the sort are left"


def test_stored_entries_are_those_in_memory_to_the_last_bit(out_of_core, tmp_path):
    """A booster learns from the sums, and grows other trees if one bit differs."""
    entries = random_entries(3000, 20)
    entries = replace(entries, place=entries.place.round(-1))
    expected = KeyedTable.of(from_memory(entries)).entries.gather()
    found = KeyedTable.of(from_memory(entries).recut(170).scheduled(), tmp_path).entries.gather()
    assert len(expected) < 300
    for name, array in expected.arrays.items():
        np.testing.assert_array_equal(found.arrays[name], array)


def test_small_blocks_of_queries_are_joined_and_come_back_as_they_were(
    out_of_core, monkeypatch, tmp_path
):
    monkeypatch.setattr(tables, "BLOCKS_A_ROUND", 3)
    entries, queries = random_entries(400, 90), as_queries(random_entries(200, 100, seed=1))
    table = KeyedTable.of(from_memory(entries).scheduled(), tmp_path)
    blocks = table.sums(from_memory(queries).recut(7)).blocks("summing")
    assert list(map(len, blocks)) == [7] * 28 + [4]
    assert_sums(np.vstack(blocks), entry_weights(queries, entries), entries.points)


def test_the_parts_of_a_sort_are_even_though_a_block_gives_few_samples(monkeypatch, tmp_path):
    rng = np.random.default_rng(0)
    keys = rng.integers(2**63, size=60_000, dtype=np.uint64)
    entries = Records(np.ones((len(keys), 2)), key=keys, place=np.zeros(len(keys)))
    monkeypatch.setattr(tables, "_PART_BYTES", 32 * 2000)
    monkeypatch.setattr(tables, "_SAMPLED_A_PART", 20)
    with Scratch(tmp_path) as scratch:
        sizes = tables._sorted_by_shuffle(from_memory(entries).recut(150), scratch).sizes
    assert sum(sizes) == len(keys)
    assert max(sizes) < 2 * 2000


def test_one_key_at_one_place_in_every_block(out_of_core, tmp_path):
    entries = replace(random_entries(2000, 1), place=np.zeros(2000))
    table = KeyedTable.of(from_memory(entries).recut(200).scheduled(), tmp_path)
    assert len(table.entries) <= 10
    assert_answers(table, entries, as_queries(random_entries(20, 2, seed=1, reach=2.0)))


def test_a_query_reads_one_page_though_its_key_fills_many(out_of_core, tmp_path):
    entries = random_entries(3000, 900, reach=2.0)
    table, read = KeyedTable.of(from_memory(entries).recut(1500).scheduled(), tmp_path), []

    def counting(start, stop):
        read.append(stop - start)
        return table.entries.source(start, stop)

    query = as_queries(random_entries(1, 1, reach=0.0))
    found = replace(table, entries=replace(table.entries, source=counting)).block_sums(query)
    assert read == [64]
    weights = entry_weights(query, entries)
    assert np.count_nonzero(weights) > 1400
    assert_sums(found, weights, entries.points)


@pytest.mark.slow
@pytest.mark.parametrize("has_store", [True, False])
def test_on_a_cluster(has_store, client, out_of_core, monkeypatch, tmp_path):
    """Without a store, other machines hold the entries in their memory."""
    monkeypatch.setattr("kfc_dask.io.store.scratch.is_remote", lambda: True)
    monkeypatch.setattr("kfc_dask.io.store.scratch.HELD_BYTES", 0)
    entries, queries = random_entries(2000, 600), as_queries(random_entries(300, 700, seed=1))
    rows = from_memory(entries).recut(700).scheduled()
    table = KeyedTable.of(rows, tmp_path if has_store else None)
    assert (table.entries.eager, callable(table.entries.source)) == (False, has_store)
    assert_answers(table, entries, queries, block=50)
    # To the last bit, since a learned metric can grow that into a visible difference.
    in_memory = KeyedTable.of(from_memory(entries)).block_sums(queries)
    np.testing.assert_array_equal(table.sums(from_memory(queries)).gather(), in_memory)


# From here on, keys and axes are columns of a table.

NEIGHBORHOODS = [
    Neighborhood((0,)),
    Neighborhood((0, 1), axis=2, width=3.0),
    Neighborhood((1, 0)),
    Neighborhood((), axis=2, width=0.5),
]


def random_rows(count, seed, missing=0.1):
    """Two keys, which share their values, and a rising time. Any of them may be missing."""
    rng = np.random.default_rng(seed)
    keys = rng.choice([-0.0, 0.0, 1.0, 2.0, 2.0**52], size=(count, 2))
    points = np.column_stack([keys, np.sort(rng.integers(40, size=count))])
    points[rng.random(points.shape) < missing] = np.nan
    target, base, weight = rng.normal(size=count), rng.normal(size=(count, 1)), rng.random(count)
    return Records(points, target, weight=weight, base=base, group=np.arange(count) // 2)


def row_weights(neighborhood, A, B):
    """A missing value is equal to a missing value, and to nothing else."""
    both_missing = np.isnan(A[:, None]) & np.isnan(B)
    weights = ((A[:, None] == B) | both_missing)[:, :, list(neighborhood.key)].all(axis=2) * 1.0
    if (axis := neighborhood.axis) is None:
        return weights
    along = np.exp(-np.abs(A[:, None, axis] - B[:, axis]) / neighborhood.width)
    return weights * np.where(both_missing[:, :, axis], 1.0, np.nan_to_num(along))


def assert_counts_only(correction, rows, X):
    sums = np.hstack(correction.summing.looked_up(from_memory(X), correction.tables).blocks(""))
    terms = [rows.target - rows.base[:, 0], np.ones(len(rows)), rows.target, np.ones(len(rows))]
    values = np.column_stack(terms) * rows.weight[:, None]
    for neighborhood, found in zip(NEIGHBORHOODS, sums, strict=True):
        assert_sums(found, row_weights(neighborhood, X, rows.points), values)


@given(st.lists(st.integers(1, 30), min_size=2, max_size=12), st.integers(0, 1000))
def test_updates_add_up_and_dropped_rows_leave_no_trace(sizes, seed):
    rows, X = random_rows(sum(sizes), seed), random_rows(25, seed + 1).points
    summing = NeighborhoodSums(SquaredError(), NEIGHBORHOODS, np.zeros(1), 1.0)
    correction, edges = KeyedCorrection(summing, None, [], []), np.cumsum([0, *sizes])
    for start, stop in pairwise(edges):
        added, remain = from_memory(rows[start:stop]), from_memory(rows[:stop])
        correction = correction.updated(RowChange(added, None, None, remain, None))
        assert_counts_only(correction, rows[:stop], X)
    assert len(correction.tables) <= np.log2(len(rows)) + 2

    dropped, remain = from_memory(rows[: sizes[0]]), from_memory(rows[sizes[0] :])
    correction = correction.updated(RowChange(None, None, dropped, remain, None))
    assert_counts_only(correction, rows[sizes[0] :], X)


@given(st.sampled_from(NEIGHBORHOODS), st.integers(1, 80), st.integers(0, 1000))
def test_a_shuffled_row_sees_the_other_folds_and_never_its_own_group(neighborhood, count, seed):
    rows = random_rows(count, seed)
    held = HeldOutRows(rows, FoldPlan(4, count, None, 0, NO_ROWS, NO_ROWS))
    # The sums of an identity matrix are the weights themselves.
    found = held.sums(neighborhood, np.eye(count))
    assert not found[rows.group[:, None] == rows.group].any()
    # These tables are too small for a kernel to hold a crowd, which has fewer folds.
    folds = 4 if neighborhood.axis is None else 16
    other_fold = (rows.group[:, None] - rows.group) % folds != 0
    expected = other_fold * row_weights(neighborhood, rows.points, rows.points)
    np.testing.assert_allclose(found, expected, rtol=1e-12, atol=1e-20)


@given(st.sampled_from(NEIGHBORHOODS), st.integers(8, 80), st.integers(0, 1000))
def test_a_row_in_time_order_sees_earlier_periods_and_nothing_later(neighborhood, count, seed):
    rows = random_rows(count, seed)
    units = rows.group[-1] + 1
    starts = np.array([0, units // 3, 2 * units // 3])
    held = HeldOutRows(rows, FoldPlan(2, units, starts, 0, NO_ROWS, NO_ROWS))
    found = held.sums(neighborhood, np.eye(count))
    assert not found[rows.group[:, None] <= rows.group].any()
    own_start = starts[np.searchsorted(starts, rows.group, "right") - 1]
    assert (held.first_hidden >= np.searchsorted(rows.group, own_start)).all()
    is_seen = np.arange(count) < held.first_hidden[:, None]
    expected = is_seen * row_weights(neighborhood, rows.points, rows.points)
    np.testing.assert_allclose(found, expected, rtol=1e-12, atol=1e-20)
