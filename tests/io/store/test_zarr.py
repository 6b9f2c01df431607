"""Calibration stores and outputs."""

import csv
import pickle
from itertools import count
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import oracle
import pandas as pd
import pytest
import xarray as xr
import zarr
from conftest import noisy_predictions, snapshot, stamps
from sklearn.base import clone

from kfc_dask import GradientCOBRA, open_predictions
from kfc_dask.arrays import execute
from kfc_dask.arrays.blocks import Records
from kfc_dask.arrays.inputs import from_memory
from kfc_dask.io.store import records
from kfc_dask.io.store.datasets import write_dataset
from kfc_dask.io.store.locations import Location
from kfc_dask.io.store.writers import Writer
from kfc_dask.io.tables.export import write_table


@pytest.fixture
def model(predictions):
    P, y, _ = predictions
    return GradientCOBRA(bandwidth_list=[2], query_chunk=16).fit(P, y, as_predictions=True)


@pytest.mark.parametrize("scheduler", ["threads", "cluster"])
@pytest.mark.parametrize("method", ["predict", "prediction_space", "distances", "kernel_weights"])
def test_misaligned_blocks_are_written_whole(
    model, method, scheduler, tmp_path, request, monkeypatch
):
    monkeypatch.setattr(execute, "TASKS_A_BATCH", 1)
    Q = noisy_predictions(211, seed=2)[0]
    expected = np.asarray(getattr(model, method)(Q))
    if scheduler == "cluster":
        request.getfixturevalue("client")
    options = {"chunks": (23, 170)} if expected.shape[-1] == 300 else {}
    out = model.predict_to_zarr(da.from_array(Q, (37, 3)), tmp_path / "out", method, **options)
    np.testing.assert_allclose(zarr.open_array(tmp_path / "out")[:], expected, rtol=1e-13)
    assert out.attrs["kfc_dask"]["complete"]


def test_lazy_weights_store_through_dask(model, predictions, tmp_path):
    weights = model.kernel_weights(predictions[2], chunks=(30, 110))
    weights.to_zarr(tmp_path / "w")
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "w")[:], weights.compute())


def test_an_output_is_replaced_only_on_request(model, predictions, tmp_path):
    Q, path = predictions[2], tmp_path / "out.zarr"
    model.predict_to_zarr(Q, path)
    before = snapshot(path)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        model.predict_to_zarr(Q, path)
    with pytest.raises(ValueError, match="features"):
        model.predict_to_zarr(Q[:, :2], path, overwrite=True)
    with pytest.raises(ValueError, match="NaN"):
        model.predict_to_zarr(Q * np.nan, path, overwrite=True)
    assert snapshot(path) == before
    out = model.predict_to_zarr(Q[:5], path, overwrite=True, bandwidth=9)
    np.testing.assert_array_equal(out[:], model.predict(Q[:5], bandwidth=9))
    assert {file.name for file in path.iterdir()} == {"zarr.json", "c", "receipts"}
    assert len(snapshot(path)) == 3


def test_a_failed_overwrite_keeps_the_old_output_and_can_be_resumed(model, predictions, tmp_path):
    Q = predictions[2]
    old, bad = model.predict_to_zarr(Q[:40], tmp_path)[:], Q.copy()
    bad[35] = np.nan
    with pytest.raises(ValueError, match="NaN"), dask.config.set(scheduler="synchronous"):
        model.predict_to_zarr(bad, tmp_path, "prediction_space", overwrite=True)
    np.testing.assert_array_equal(open_predictions(tmp_path), old)
    np.testing.assert_array_equal(zarr.open_array(tmp_path)[:], old)
    finished = {stamp for path, stamp in stamps(tmp_path).items() if path.name.startswith("c.")}
    model.predict_to_zarr(Q, tmp_path, "prediction_space", resume=True)
    np.testing.assert_allclose(open_predictions(tmp_path), Q)
    assert set() < finished < set(stamps(tmp_path / "c").values())
    assert {file.name for file in tmp_path.iterdir()} == {"zarr.json", "c", "receipts"}


def interruptions(monkeypatch, write):
    """Runs ``write`` until it gets through, stopping it one written file later each time."""
    check = Writer.check
    for allowed in count():
        steps = count()

        def stop(writer, allowed=allowed, steps=steps):
            if next(steps) >= allowed:
                raise KeyboardInterrupt
            check(writer)

        with monkeypatch.context() as patch, dask.config.set(scheduler="synchronous"):
            patch.setattr(Writer, "check", stop)
            try:
                write()
                return
            except KeyboardInterrupt:
                pass
        yield


def test_an_overwrite_that_stops_at_any_step_leaves_old_or_new(model, tmp_path, monkeypatch):
    old, new = noisy_predictions(40)[0], noisy_predictions(20, seed=1)[0]
    results, seen = [model.predict(old), new], set()
    model.predict_to_zarr(old, tmp_path)
    for _ in interruptions(
        monkeypatch,
        lambda: model.predict_to_zarr(new, tmp_path, "prediction_space", overwrite=True),
    ):
        found = open_predictions(tmp_path).compute()
        np.testing.assert_allclose(found, results[found.ndim - 1])
        seen.add(found.ndim)
        model.predict_to_zarr(old, tmp_path, overwrite=True)
        assert len(snapshot(tmp_path)) == 7
    assert seen == {1, 2}


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_so_does_that_of_a_dataset(tmp_path, monkeypatch):
    old, new = {"a": [1.0, 2.0], "b": [3.0, 4.0]}, {"b": [5.0], "c": [6.0]}

    def write(columns):
        rows = {name: from_memory(np.array(values)) for name, values in columns.items()}
        write_dataset(rows, Location.of(tmp_path), {"method": "predict"})

    def read():
        return {name: column.values.tolist() for name, column in xr.open_zarr(tmp_path).items()}

    write(old)
    seen = []
    for _ in interruptions(monkeypatch, lambda: write(new)):
        seen.append([old, new].index(read()))
        write(old)
        assert len(snapshot(tmp_path)) == 7
    assert set(seen) == {0, 1}
    assert read() == new
    assert {file.name for file in tmp_path.iterdir()} == {"zarr.json", "b", "c"}


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_and_that_of_a_table(name, tmp_path):
    rows, where = from_memory(pd.DataFrame({"a": [1, 2]})), Location.of(tmp_path / name)
    (tmp_path / f"{name}.{'0' * 32}.partial").write_text("of a killed run")
    write_table(rows, where)
    before = snapshot(tmp_path)
    with pytest.raises(KeyError):
        write_table(rows.scheduled().map(lambda block: block[["b"]]), where)
    assert snapshot(tmp_path) == before == {tmp_path / name: where.read_bytes()}


def test_text_in_a_csv_file_stays_one_cell_and_starts_no_formula(tmp_path):
    plain = ["a\r=1+1", "a\r\n=b", 'say "x"\r\n', "a\n@b", "-1.5", "+3e5", "", "a,=b"]
    formulas = ["=1+1", "+a", "-1+1", "@a", "\t=a", "\r=a", " =a", "\n=a", "-1\n", "\uff1da"]
    text = plain + formulas
    frame = pd.DataFrame({"=a": text, "b\r=c": pd.Categorical(text), "c": -1.5})
    write_table(from_memory(frame), Location.of(tmp_path / "out.csv"))
    with open(tmp_path / "out.csv", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["'=a", "b\r=c", "c"]
    assert rows == [[cell, cell, "-1.5"] for cell in plain + [f"'{cell}" for cell in formulas]]
    assert b"5\r" not in (tmp_path / "out.csv").read_bytes()


@pytest.mark.parametrize("kind", ["folder", "file", "zarr", "ours with a guest"])
def test_what_is_not_ours_is_never_touched(model, predictions, tmp_path, kind):
    Q, path = predictions[2], tmp_path / "out"
    if kind == "zarr":
        zarr.create_array(path, data=Q)
    elif kind == "file":
        path.write_text("notes")
    else:
        path.mkdir() if kind == "folder" else model.predict_to_zarr(Q, path)
        (path / "notes.txt").write_text("notes")
    before = snapshot(tmp_path)
    with pytest.raises(FileExistsError, match="not an output of kfc_dask"):
        model.predict_to_zarr(Q, path, overwrite=True)
    assert snapshot(tmp_path) == before


def test_each_fit_gets_its_own_store(tmp_path, client, monkeypatch):
    monkeypatch.setattr(records, "_CHUNK_BYTES", 4000)
    (P, y), (Q, _) = noisy_predictions(900), noisy_predictions(50, seed=1)
    first = GradientCOBRA(store=tmp_path, calibration_chunk=250, random_state=0)
    first.fit(da.from_array(P, 130), y, as_predictions=True)
    second = clone(first).fit(P, -y, as_predictions=True)
    assert {Path(m.store_path_) for m in (first, second)} == set(tmp_path.iterdir())
    pickled, points = pickle.dumps(first), first.calibration_points().gather()
    assert not any(value.tobytes() in pickled for value in [*P[:, 0], *points[:, 0]])
    got = pickle.loads(pickle.dumps(first)).predict(Q)
    oracle.assert_close(got, oracle.predict(P, y, Q, first.bandwidth_), y)
    oracle.assert_close(second.predict(Q), -got, y)

    (Path(first.store_path_) / "points" / "c" / "3" / "0").unlink()
    with pytest.raises(ValueError, match="c/3/0 is missing"):
        first.predict(Q)


def test_a_table_of_codes_is_compressed_column_by_column(tmp_path):
    rng = np.random.default_rng(0)
    points = np.column_stack([rng.random(20_000), *rng.integers(5, size=(7, 20_000))])
    stored = records.StoredRecords.write(from_memory(Records(points)), Location.of(tmp_path), "")
    np.testing.assert_array_equal(stored.rows().gather().points, points)
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "points")[:], points)
    assert sum(map(len, snapshot(tmp_path).values())) < 0.35 * points.nbytes
