"""The Auto estimators on Dask input and on a cluster, with small tables taken as large ones."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from tempfile import TemporaryDirectory
from unittest.mock import patch

import dask.dataframe as dd
import numpy as np
import pandas as pd
import psutil
import pytest
from conftest import start_cluster
from distributed import Client

import kfc_dask
from kfc_dask import AutoCOBRAClassifier, AutoCOBRARegressor
from kfc_dask.arrays.blocks import Records
from kfc_dask.arrays.inputs import from_memory
from kfc_dask.arrays.plan import Workers
from kfc_dask.auto.folds import TrainingTable
from kfc_dask.auto.settings import EFFORTS
from kfc_dask.components.objectives import LogLoss, SquaredError
from kfc_dask.io.store.scratch import Scratch, written
from kfc_dask.pool.bagging import FoldTask, TrainingRows
from kfc_dask.pool.booster import BoostedTrees, TreeEncoding
from kfc_dask.pool.joint_boosting import fit_together

# These decide on which samples the choices are made, and so every fit here has them.
SAMPLES = {
    "auto.calibration._TUNING_ROWS": 2000,
    "auto.pool._RACED_WHOLE": 2000,
    "auto.pool._RACE_ROWS": 800,
    "auto.folds.MANY_ROWS": 2000,
    "auto.calibration.MANY_ROWS": 2000,
    "auto.metric._LEARNING_ROWS": 700,
    "estimators.auto.EFFORTS": {
        name: replace(effort, search_rows=2000, network_steps=400, learning_rate=5.0)
        for name, effort in EFFORTS.items()
    },
}
# These decide only where the rows lie.
OUT_OF_CORE = {
    "io.store.scratch.HELD_BYTES": 0,
    "io.store.records.LOADED_BYTES": 0,
    "arrays.sampling._RANK_LOCALLY": 0,
    "auto.folds._SAMPLED_FROM": 0,
    "auto.folds._SAMPLED_RANKS": 2500,
    "engines.keyed.table._SORTED_AT_ONCE_BYTES": 0,
    "engines.keyed.table._PART_BYTES": 60_000,
    "engines.keyed.table.PAGE_ENTRIES": 1000,
}


@contextmanager
def patched(values):
    with ExitStack() as stack:
        for name, value in values.items():
            stack.enter_context(patch(f"kfc_dask.{name}", value))
        yield


def sales(rows, classes):
    """Each shop has a level of its own, which drifts over the days."""
    rng = np.random.default_rng(0)
    shop, day = rng.integers(120, size=rows), np.arange(rows) // 30
    price, size = rng.random((2, rows))
    y = rng.normal(size=120)[shop] + np.sin(day / 15 + shop) + np.sin(12 * (price + size))
    y += 0.3 * rng.normal(size=rows)
    return pd.DataFrame(
        {
            "shop": [f"shop {number}" for number in shop],
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(day, "D"),
            "price": price,
            "size": size,
            "y": pd.qcut(y, classes, labels=False) if classes else y,
        }
    )


def answers(classes, split, effort, partitions=None, has_store=False):
    """After a fit, an update and one that drops rows, each with a save and a load before it."""
    table, found = sales(4400, classes), []
    train, *updates, queries = (
        dd.from_pandas(part, partitions) if partitions else part
        for part in (table[:3800], table[3800:4000], table[4000:4200], table[4200:])
    )
    kind = AutoCOBRAClassifier if classes else AutoCOBRARegressor
    method, queries = "predict_proba" if classes else "predict", queries.drop(columns="y")
    with TemporaryDirectory() as folder, patched(SAMPLES):
        store = f"{folder}/store" if has_store else None
        model = kind(split=split, effort=effort, store=store, random_state=0)
        model.fit(train.drop(columns="y"), train["y"])
        assert any("shop" in key for key in model.neighborhoods_["key"])
        found.append(np.asarray(getattr(model, method)(queries)))
        for new, keep_last in zip(updates, [None, 3000], strict=True):
            model.save(f"{folder}/model")
            model = kfc_dask.load(f"{folder}/model")
            model.update(new.drop(columns="y"), new["y"], keep_last=keep_last)
            found.append(model.predict_to_zarr(queries, f"{folder}/{keep_last}", method)[:])
    return np.array(found)


answers_in_memory = cache(answers)


def test_out_of_core_on_threads():
    expected = answers_in_memory(0, "shuffle", "fast")
    with patched(OUT_OF_CORE):
        found = answers(0, "shuffle", "fast", partitions=3)
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("classes", "split", "effort", "has_store"),
    [
        (3, "ordered", "fast", True),
        (0, "shuffle", "normal", False),
    ],
)
def test_on_workers_that_see_no_folder_but_the_store(classes, split, effort, has_store, cluster):
    expected = answers_in_memory(classes, split, effort)
    # Joined by its address, a cluster counts as one of other machines.
    with Client(cluster.scheduler_address), patched(OUT_OF_CORE):
        found = answers(classes, split, effort, partitions=4, has_store=has_store)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_table_that_outgrows_other_machines_needs_a_store(cluster, monkeypatch):
    monkeypatch.setattr(Workers, "current", classmethod(lambda cls: cls(2, 1, 100_000)))
    table = dd.from_pandas(sales(2000, classes=0), 2)
    with Client(cluster.scheduler_address), pytest.raises(MemoryError, match="Pass store="):
        AutoCOBRARegressor(split="shuffle").fit(table.drop(columns="y"), table["y"])


@pytest.mark.slow
def test_a_booster_that_outgrows_a_worker_still_learns_from_all_rows(client, monkeypatch, tmp_path):
    table = sales(4000, classes=0).drop(columns=["shop", "day"])
    lazy = dd.from_pandas(table, 4)
    # A fold's model has 1,940 rows, of 56 bytes each.
    monkeypatch.setattr("kfc_dask.auto.table._MEMBER_BYTES", 1200 * 56)
    monkeypatch.setattr("kfc_dask.auto.pool.CANDIDATES", {})
    with patched(SAMPLES):
        model = AutoCOBRARegressor(effort="fast", store=tmp_path, random_state=0)
        model.fit(lazy.drop(columns="y"), lazy["y"])
    assert model.train_rows_["lightgbm"] == 3880  # 3% of the rows are in no fold
    assert model.summary().loc["lightgbm", "rmse"] < 0.95 * table["y"].std()


def test_a_small_choice_of_rows_reads_only_the_stored_sample(tmp_path, monkeypatch):
    monkeypatch.setattr("kfc_dask.auto.folds._SAMPLED_FROM", 0)
    monkeypatch.setattr("kfc_dask.auto.folds._SAMPLED_RANKS", 500)
    ranks = np.random.default_rng(0).permutation(4000)
    rows = Records(np.arange(4000.0)[:, None], fold=ranks % 2, key=ranks)
    with Scratch(tmp_path) as scratch:
        stored = scratch.write(from_memory(rows).recut(1000).scheduled(), "writing")
        table = TrainingTable(stored, None, None, 0.0, 0.0, None).for_tasks(scratch)
        fold = TrainingRows([], folds=(1,), rank_limit=4000, count=2000).of_table(table)
        assert len(fold.first(400)) == 400
        scratch.folders[0].remove()  # the whole table
        np.testing.assert_array_equal(fold.first(100).key, ranks[(ranks < 200) & (ranks % 2 == 1)])


def boosting_job(objective, folder, count=24_000):
    """A task, its stored rows in two blocks, and new rows. Each block has other targets."""
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.normal(size=(2 * count, 3)), rng.integers(8, size=2 * count)])
    y = X[:, 0] + np.sin(2 * X[:, 1]) + (X[:, 3] == 5) + rng.normal(size=2 * count)
    y = 1.0 * np.digitize(y, [-1, 1]) if isinstance(objective, LogLoss) else 1e6 + y
    rows = Records(X, y)[np.argsort(y[:count], kind="stable")]
    ranks = rng.permutation(count)
    rows = replace(rows, key=ranks, fold=1 * (ranks % 4 == 0))
    stored = written(from_memory(rows), folder, "writing").rows().recut(count // 2)
    stored = TrainingRows.for_tasks(stored)
    train = replace(stored, folds=(0,), rank_limit=count, count=count * 3 // 4)
    stop = replace(stored, folds=(1,), rank_limit=count, count=count // 4)
    encoding = TreeEncoding.of_columns([0, 1, 2, 3], np.array([0, 0, 0, 8]), count)
    task = FoldTask(train, stop, encoding, objective, 0, 1, earlier=[], difficulty=0.0, pace=1.0)
    return task, stored, Records(X, y)[count:]


def assert_as_good(booster, task, new):
    alone = BoostedTrees(pace=2.0).fit(task)
    losses = [
        task.objective.losses(new.target, each(new.points)).mean() for each in (booster, alone)
    ]
    assert losses[0] == pytest.approx(losses[1], rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("objective", [SquaredError(), LogLoss(3)], ids=["numbers", "classes"])
def test_workers_with_unlike_rows_boost_as_well_as_one_process(objective, client, tmp_path):
    task, rows, new = boosting_job(objective, tmp_path)
    assert rows.readers[0]().target.max() <= rows.readers[1]().target.min()
    assert_as_good(fit_together(BoostedTrees(pace=2.0), task, rows, workers=2), task, new)


def boosting_children(cluster):
    workers = (psutil.Process(nanny.pid) for nanny in cluster.workers.values() if nanny.pid)
    children = (child for worker in workers for child in worker.children())
    return [child for child in children if "child_main" in " ".join(child.cmdline())]


@pytest.mark.slow
def test_joint_boosting_starts_again_when_a_worker_is_killed(tmp_path, caplog):
    task, rows, new = boosting_job(SquaredError(), tmp_path)
    with start_cluster() as cluster, Client(cluster), ThreadPoolExecutor(1) as pool:
        fit = pool.submit(fit_together, BoostedTrees(pace=2.0), task, rows, 2)
        while not (first := boosting_children(cluster)) or not all(
            any(link.status == "ESTABLISHED" for link in child.net_connections()) for child in first
        ):
            assert not fit.done(), fit.result()
            time.sleep(0.02)
        first[0].parent().kill()
        booster = fit.result(timeout=300)
    assert "Starting a booster again" in caplog.text
    assert not psutil.wait_procs(first, timeout=10)[1]
    assert_as_good(booster, task, new)
