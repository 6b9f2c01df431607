"""Rows that move between blocks."""

import gc
from contextlib import ExitStack

import dask
import numpy as np
import pytest
from distributed import Client

from kfc_dask.arrays import shuffling
from kfc_dask.arrays.blocks import Records
from kfc_dask.arrays.inputs import from_memory
from kfc_dask.arrays.shuffling import shuffled

RNG = np.random.default_rng(0)
ROWS = Records(
    points=RNG.choice([np.nan, -0.0, np.inf, 1 / 3], (200, 3)).astype(np.float32),
    number=2**62 + RNG.permutation(200),
    group=RNG.integers(2**63, 2**64, (200, 2), np.uint64),
    fold=RNG.integers(-5, 5, 200, np.int8),
    blank=RNG.random(200) < 0.5,
    base=np.empty((200, 0)),
)
TARGETS = RNG.choice([0, 1, 3], 200)


def moved(sizes):
    rows, targets = (from_memory(block, "rows").recut(70) for block in (ROWS, TARGETS))
    return shuffled(rows, targets, sizes)


@pytest.mark.parametrize("scheduler", ["threads", "client", "threads beside a client"])
def test_every_value_arrives_bit_for_bit(scheduler, cluster):
    with ExitStack() as stack:
        if "client" in scheduler:
            stack.enter_context(Client(cluster))
        if "threads" in scheduler:
            stack.enter_context(dask.config.set(scheduler="threads"))
        found = moved(np.bincount(TARGETS).tolist()).gather()
    for name, expected in ROWS.taken(np.lexsort([ROWS.number, TARGETS])).arrays.items():
        array = found.arrays[name]
        assert (array.dtype, array.shape) == (expected.dtype, expected.shape)
        assert array.tobytes() == expected.tobytes()


def test_a_lazy_shuffle_keeps_its_persisted_input(client):
    rows = from_memory(ROWS).recut(70).scheduled().persisted()
    lazy = shuffled(rows, from_memory(TARGETS), np.bincount(TARGETS).tolist())
    del rows
    gc.collect()
    assert sorted(lazy.gather().number) == sorted(ROWS.number)


def test_a_window_of_lazy_rows_may_be_empty():
    empty = from_memory(ROWS).scheduled().persisted().window(5, 5)
    assert len(empty) == len(empty.gather()) == 0


def test_rows_that_do_not_arrive_are_an_error():
    with pytest.raises(RuntimeError, match="A shuffle delivered"):
        moved((np.bincount(TARGETS) + np.array([1, -1, 0, 0])).tolist()).gather()


@pytest.mark.parametrize(("table_rows", "rounds"), [(100, [40] * 3), (240, [60] * 2), (999, [120])])
def test_a_round_of_queries_grows_with_the_table_that_it_reads(table_rows, rounds, monkeypatch):
    monkeypatch.setattr(shuffling, "BLOCKS_A_ROUND", 2)
    points, found = RNG.random((120, 2)), []

    def work(queries):
        found.append(len(queries))
        return queries.map(getattr, "points", like=points[:0])

    queries = from_memory(Records(points)).recut(20)
    answers = shuffling.routed(queries, lambda block: block.points[:, 0], work, table_rows)
    assert found == rounds
    np.testing.assert_array_equal(answers.gather(), points)
