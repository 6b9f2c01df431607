"""Outputs that would harm an input, and two writers in one place."""

import errno
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pytest
import zarr
from conftest import noisy_predictions, snapshot

import kfc_dask
from kfc_dask import GradientCOBRA, MixCOBRARegressor, open_predictions
from kfc_dask.io.store import locations, records, writers

P, y = noisy_predictions(300)
Q = noisy_predictions(100, seed=1)[0]


def fitted(targets=y, **options):
    model = GradientCOBRA(bandwidth_list=[2], query_chunk=25, random_state=0, **options)
    return model.fit(P, targets, as_predictions=True)


@pytest.fixture
def stored_input(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fitted().predict_to_zarr(Q, "p.zarr", "prediction_space")
    Path("link").symlink_to("p.zarr")
    before = snapshot("p.zarr")
    yield tmp_path / "p.zarr"
    assert snapshot("p.zarr") == before


@pytest.mark.parametrize(
    "read",
    [
        zarr.open_array,
        open_predictions,
        lambda path: zarr.open_array(f"file://{path}"),
        lambda path: da.from_zarr("link"),
        lambda path: da.concatenate([Q, 2 * da.from_zarr(path)])[::2],
        lambda path: dd.from_dask_array(open_predictions(path)) + 1,
    ],
)
def test_an_output_never_replaces_its_input(read, stored_input):
    for name in ("p.zarr", "link", "link/../p.zarr/", f"file://{stored_input}"):
        with pytest.raises(ValueError, match="among the input"):
            fitted().predict_to_zarr(read(stored_input), name, overwrite=True)


def test_nor_does_it_when_resuming_or_through_pred_x(stored_input):
    lazy = open_predictions(stored_input)
    with pytest.raises(ValueError, match="among the input"):
        fitted().predict_to_zarr(lazy + 1, "link", "prediction_space", resume=True)
    model = MixCOBRARegressor(alpha_list=[1], beta_list=[1]).fit(P, y, pred_features=P)
    with pytest.raises(ValueError, match="among the input"):
        model.predict_to_zarr(Q, "link", overwrite=True, pred_X=lazy)


def test_a_neighbour_of_the_input_is_replaced(stored_input):
    for _ in range(2):
        stored = fitted().predict_to_zarr(open_predictions("link"), "p.zarr2", overwrite=True)
    np.testing.assert_allclose(stored[:], fitted().predict(Q), rtol=1e-9)


def test_nothing_is_written_inside_stored_data(stored_input):
    model = fitted(store="spaces")
    model.save("model")
    before, parts = snapshot("."), next(Path("model").glob("parts-*"))
    for path in ("link/c/9", parts / "out", f"{model.store_path_}/points/c/9"):
        with pytest.raises(ValueError, match="inside the stored data"):
            model.predict_to_zarr(Q, path)
        with pytest.raises(ValueError, match="inside the stored data"):
            model.save(path)
    for path in ("model", model.store_path_):
        with pytest.raises(FileExistsError):
            model.predict_to_zarr(Q, path, overwrite=True)
    assert snapshot(".") == before


def meanwhile(action):
    """Queries that run ``action`` in a task, once their third block is asked for."""

    def pause(block, block_id):
        if block_id[0] == 2:
            with ThreadPoolExecutor(1) as other:
                other.submit(action).result()
        return block

    return da.from_array(Q, 25).map_blocks(pause, meta=Q[:0])


def test_a_second_prediction_is_refused(tmp_path):
    def second():
        with pytest.raises(BlockingIOError, match="Another writer is at work"):
            fitted(-y).predict_to_zarr(Q, tmp_path / "link", overwrite=True)

    (tmp_path / "link").symlink_to("out")
    stored = fitted().predict_to_zarr(meanwhile(second), tmp_path / "out")
    np.testing.assert_allclose(stored[:], fitted().predict(Q), rtol=1e-12)


def test_without_locks_the_later_writer_wins_and_stragglers_write_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(writers, "_take_lock", lambda *_: None)
    later = fitted(-y)
    queries = meanwhile(lambda: later.predict_to_zarr(Q, tmp_path, overwrite=True))
    with pytest.raises(BlockingIOError, match="taken over"), dask.config.set(scheduler="sync"):
        fitted().predict_to_zarr(queries, tmp_path)
    np.testing.assert_allclose(open_predictions(tmp_path), later.predict(Q), rtol=1e-12)


def test_without_locks_the_later_save_wins(tmp_path, monkeypatch):
    monkeypatch.setattr(writers, "_take_lock", lambda *_: None)
    write, later = records.StoredRecords.write, fitted(-y)

    def overtaken(*arguments):
        monkeypatch.setattr(records.StoredRecords, "write", write)
        with ThreadPoolExecutor(1) as other:
            other.submit(later.save, tmp_path).result()
        return write(*arguments)

    monkeypatch.setattr(records.StoredRecords, "write", overtaken)
    with pytest.raises(BlockingIOError, match="taken over"):
        fitted().save(tmp_path)
    np.testing.assert_array_equal(kfc_dask.load(tmp_path).predict(Q), later.predict(Q))


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, 524])
def test_a_file_system_without_locks_can_be_written(number, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(number, "no locks here")

    monkeypatch.setattr(writers.fcntl, "flock", refuse)
    fitted().save(tmp_path)
    np.testing.assert_array_equal(kfc_dask.load(tmp_path).predict(Q), fitted().predict(Q))


def test_saves_take_turns(tmp_path):
    both, together = [fitted(), fitted(-y)], threading.Barrier(2)

    def save(model):
        for _ in range(3):
            together.wait(60)
            model.save(tmp_path / "model")

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(save, both))
    found = kfc_dask.load(tmp_path / "model").predict(Q)
    assert any(np.array_equal(found, model.predict(Q)) for model in both)
    assert len(list((tmp_path / "model").iterdir())) == 2


@pytest.mark.parametrize(("loaded_bytes", "saves"), [(10**6, 3), (100, 1)])
def test_a_loaded_model_outlives_new_saves(loaded_bytes, saves, tmp_path, monkeypatch):
    monkeypatch.setattr(records, "LOADED_BYTES", loaded_bytes)
    fitted().save(tmp_path)
    served = kfc_dask.load(tmp_path)
    for _ in range(saves):
        fitted(-y).save(tmp_path)
    np.testing.assert_array_equal(served.predict(Q), fitted().predict(Q))


@pytest.mark.parametrize("step", ["checked_bytes", "held_if_small"])
def test_a_load_that_a_save_overtakes_gives_the_new_model(step, tmp_path, monkeypatch):
    fitted().save(tmp_path)
    original = getattr(records, step)

    def overtaken(*arguments):
        monkeypatch.setattr(records, step, original)
        fitted(-y).save(tmp_path)
        return original(*arguments)

    monkeypatch.setattr(records, step, overtaken)
    np.testing.assert_array_equal(kfc_dask.load(tmp_path).predict(Q), fitted(-y).predict(Q))


def test_new_parts_reach_the_disk_before_old_ones_go(tmp_path, monkeypatch):
    fitted().save(tmp_path)
    old, synced, fsync = next(tmp_path.glob("parts-*")), set(), locations.os.fsync

    def record(descriptor):
        if old.exists():
            synced.add(locations.os.fstat(descriptor).st_ino)
        fsync(descriptor)

    monkeypatch.setattr(locations.os, "fsync", record)
    fitted(-y).save(tmp_path)
    assert not old.exists()
    assert {path.stat().st_ino for path in [tmp_path, *tmp_path.rglob("*")]} <= synced


@pytest.mark.slow
def test_a_few_kills_and_races_of_real_processes():
    command = [sys.executable, "-m", "benchmarks.safety", "4"]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert len(done.stdout.splitlines()) == 5
