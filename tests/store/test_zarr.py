"""Calibration stores and outputs."""

import pickle
from pathlib import Path

import dask.array as da
import numpy as np
import oracle
import pytest
import zarr
from conftest import noisy_predictions, snapshot
from sklearn.base import clone

from kfc_dask import GradientCOBRA
from kfc_dask.arrays import execute
from kfc_dask.io.store import records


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
