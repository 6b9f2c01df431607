"""Saved models."""

import json
import ntpath
import pickle
import shutil
from pathlib import Path

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import zarr
from conftest import flip_a_byte, noisy_labels, snapshot
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import kfc_dask
from kfc_dask import CombinedClassifier, DamagedError, GradientCOBRA, MixCOBRARegressor
from kfc_dask.arrays.blocks import Records
from kfc_dask.arrays.inputs import from_memory
from kfc_dask.io.store import locations, models, records, scratch

FEW_TREES = {"random_forest_regressor": {"n_estimators": 3}}


def bump(u):
    return 1 / (1 + u**4)


@pytest.fixture
def saved(predictions, tmp_path, monkeypatch):
    monkeypatch.setattr(records, "_CHUNK_BYTES", 4000)
    P, y, Q = predictions
    model = GradientCOBRA(random_state=0).fit(P, y, as_predictions=True)
    model.save(tmp_path / "model")
    return tmp_path / "model", Q, model.predict(Q)


@pytest.mark.parametrize(
    "model",
    [
        GradientCOBRA(estimators_params=FEW_TREES),
        GradientCOBRA([HistGradientBoostingRegressor(max_iter=3)], cv=KFold(3), opt_method="grad"),
        MixCOBRARegressor(estimators_params=FEW_TREES),
        CombinedClassifier(),
        CombinedClassifier(response="predict_proba"),
    ],
    ids=repr,
)
def test_a_moved_model_loads_whole(model, friedman, tmp_path):
    X, y = friedman
    y = np.where(y > 14, "high", "low") if isinstance(model, CombinedClassifier) else y
    model = clone(model).set_params(random_state=0).fit(X, y)
    model.save(tmp_path / "here")
    loaded = kfc_dask.load(shutil.move(tmp_path / "here", tmp_path / "there"))
    assert repr(loaded) == repr(model)
    assert not hasattr(loaded, "X_k_")
    assert isinstance(loaded.y_l_, da.Array)
    np.testing.assert_array_equal(loaded.y_l_, model.y_l_)
    assert loaded.optimization_outputs_["history"].equals(model.optimization_outputs_["history"])
    np.testing.assert_array_equal(loaded.predict(X), model.predict(X))
    np.testing.assert_array_equal(loaded.fit(X, y).predict(X), model.predict(X))


def test_a_space_on_the_workers_is_saved_from_there(client, tmp_path, monkeypatch):
    monkeypatch.setattr(scratch, "HELD_BYTES", 100)
    P, y = noisy_labels(500)
    model = CombinedClassifier().fit(da.from_array(P, 70), y, as_predictions=True)
    model.save(tmp_path)
    np.testing.assert_array_equal(kfc_dask.load(tmp_path).pred_l_, P)


@pytest.mark.parametrize("loaded_bytes", [10**6, 100])
def test_saving_over_its_own_directory(saved, loaded_bytes, monkeypatch):
    monkeypatch.setattr(records, "LOADED_BYTES", loaded_bytes)
    path, Q, expected = saved
    model = kfc_dask.load(path)
    (path / "notes.txt").write_text("mine")
    (link := path.with_name("link")).symlink_to(path)
    for _ in range(3):
        model.save(link)
    assert len(list(path.glob("parts-*"))) == 2  # the table's folder, and that of the rest
    assert len(list(path.glob("parts-*/table-*"))) == 1
    assert (path / "notes.txt").read_text() == "mine"
    for each in (model, kfc_dask.load(path)):
        np.testing.assert_array_equal(each.predict(Q), expected)


@pytest.mark.parametrize(
    "step", [(records.StoredRecords, "_write"), (models, "write_whole"), (locations.os, "fsync")]
)
def test_an_interrupted_save_leaves_the_previous_model(saved, step, monkeypatch):
    path, Q, expected = saved
    model = pickle.loads(pickle.dumps(kfc_dask.load(path)))  # whose table is written anew

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(*step, interrupt)
        model.save(path)
    np.testing.assert_array_equal(kfc_dask.load(path).predict(Q), expected)
    model.save(path)
    assert len(list(path.iterdir())) == 2


def test_damage_anywhere_is_named(friedman, tmp_path, monkeypatch):
    monkeypatch.setattr(records, "_CHUNK_BYTES", 4000)
    X, y = friedman
    GradientCOBRA(["ridge"], bandwidth_list=np.arange(1, 99)).fit(X, y).save(tmp_path)
    files = snapshot(tmp_path)
    assert len(files) > 7
    for file, contents in files.items():
        for damage in (flip_a_byte, Path.unlink):
            damage(file)
            with pytest.raises((DamagedError, FileNotFoundError)) as error:
                kfc_dask.load(tmp_path).predict(X)
            assert file.name in str(error.value)
            assert str(file.parent) in str(error.value)
            file.write_bytes(contents)


def test_loading_a_large_model_reads_no_calibration_rows(saved, monkeypatch):
    monkeypatch.setattr(records, "LOADED_BYTES", 100)
    monkeypatch.setattr(records.StoredRecords, "read", None)
    assert kfc_dask.load(saved[0]).Y_l_norm_.shape == (300, 4)


def test_other_versions(saved):
    file = saved[0] / "model.json"
    manifest = json.loads(file.read_text())
    running = manifest["versions"]["scikit-learn"]
    file.write_text(json.dumps(manifest | {"versions": {"scikit-learn": "1.3.2"}}))
    with pytest.warns(UserWarning, match=f"1.3.2 .* {running}"):
        kfc_dask.load(saved[0])
    file.write_text(json.dumps(manifest | {"format": 4}))
    with pytest.raises(ValueError, match="has format 4"):
        kfc_dask.load(saved[0])


def test_own_functions_need_trust(predictions, tmp_path):
    P, y, Q = predictions
    model = GradientCOBRA(kernel=bump).fit(P, y, as_predictions=True)
    model.save(tmp_path)
    with pytest.raises(ValueError, match=r"test_saving.bump.*trusted="):
        kfc_dask.load(tmp_path)
    for trusted in ([bump], ["test_saving.bump"]):
        np.testing.assert_array_equal(kfc_dask.load(tmp_path, trusted).predict(Q), model.predict(Q))


@pytest.mark.parametrize(
    "options",
    [
        {"estimators": ["ridge"], "kernel": lambda u: 1 / (1 + u)},
        {"estimators": [make_pipeline(FunctionTransformer(lambda X: X), GradientCOBRA(["ridge"]))]},
    ],
)
def test_what_would_not_load_is_refused_before_writing(options, friedman, tmp_path):
    with pytest.raises(ValueError, match=r"(?s)Cannot save .*lambda"):
        GradientCOBRA(**options).fit(*friedman).save(tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_a_folder_that_is_not_ours(saved, tmp_path):
    before = snapshot(tmp_path)
    with pytest.raises(FileExistsError, match="not a saved model"):
        kfc_dask.load(saved[0]).save(tmp_path)
    assert snapshot(tmp_path) == before


def test_what_we_own_is_plain_data_and_long_values_are_files(saved, tmp_path):
    keys = np.array([f"shop {i} \u00fc\x00" for i in range(5000)] + [None], object)
    table = Records(
        np.arange(9, dtype=np.uint64)[:, None] + 2**63, number=np.arange(9, dtype=">i8")
    )
    values = {
        "text": "tree\n" * 9000,
        "bytes": [bytes(range(256)) * 40, b""],
        "keys": keys,
        "names": keys[:-1].tolist(),
        "dates": np.arange(99).astype("M8[D]"),
        "by_class": {0: 1.0, (1, "a"): np.float32(2)},
        "big-endian": np.arange(99, dtype=">f8"),
    }
    model = kfc_dask.load(saved[0])
    model.feature_names_in_ = values | {"tables": [from_memory(table), from_memory(table[:0])]}
    model.save(tmp_path / "new")
    found = kfc_dask.load(tmp_path / "new").feature_names_in_
    whole, empty = found.pop("tables")
    np.testing.assert_equal(found, values)
    np.testing.assert_equal(whole.gather().arrays, table.arrays)
    assert (whole.like.points.dtype, len(empty)) == (np.uint64, 0)
    assert not list(tmp_path.rglob("*.skops"))
    assert "shop" not in (tmp_path / "new/model.json").read_text()
    flip_a_byte(file := next(tmp_path.glob("new/*/bytes-0.zst")))
    with pytest.raises(DamagedError, match=file.name):
        kfc_dask.load(tmp_path / "new")


def test_big_endian_input_and_the_users_zarr_settings(predictions, tmp_path):
    P, y, Q = predictions
    ids = np.arange(1000, 1300).astype(">i8")
    with zarr.config.set({"default_zarr_format": 2}):
        model = GradientCOBRA(bandwidth_list=[2], store=tmp_path / "store")
        model.fit(P.astype(">f8"), y.astype(">f8"), row_ids=ids, as_predictions=True)
        model.save(tmp_path / "model")
        loaded = kfc_dask.load(tmp_path / "model")
        stored = loaded.predict_to_zarr(pd.DataFrame(Q).to_numpy(">f8"), tmp_path / "out")
    np.testing.assert_array_equal(loaded.row_ids_, ids)
    np.testing.assert_array_equal(loaded.y_l_, y)
    np.testing.assert_allclose(stored[:], model.predict(Q), rtol=1e-12)


def test_paths_have_slashes_on_windows(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(locations, "os", type("os", (), {"path": ntpath, "sep": "\\", "fspath": str}))
        where = locations.Location.of("C:\\models\\first")
    assert (where.url, where.name, where.parent.name) == ("C:/models/first", "first", "models")


def test_a_folder_that_cannot_be_read_is_not_taken_for_empty(saved, monkeypatch):
    def deny(path, **_):
        raise PermissionError(13, "Permission denied", path)

    where = locations.Location.of(saved[0])
    for function, look in [("stat", (where / "model.json").is_file), ("scandir", where.files)]:
        with monkeypatch.context() as patch, pytest.raises(PermissionError):
            patch.setattr(locations.os, function, deny)
            look()


def rewrite(folder, change):
    """Change a model's contents, and give them a checksum that fits."""
    manifest = json.loads((folder / "model.json").read_text())
    change(manifest["contents"])
    manifest["checksum"] = models._checksum(manifest["contents"])
    (folder / "model.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    "change",
    [
        lambda contents: contents.update(folder=f"../other/{contents['folder']}"),
        lambda contents: contents["files"].update({"../../other/model.json": ""}),
        lambda contents: (piece := contents["tables"][0][0]).update(
            where=f"../other/{piece['where']}"
        ),
        lambda contents: contents["tables"][0][0]["dtypes"].update({"../../../other": "<f8"}),
        lambda contents: contents.update(model={"zarr": "0.zarr/../../../other"}),
    ],
)
def test_a_model_names_no_path_outside_its_folder(change, saved):
    model, other = kfc_dask.load(saved[0]), shutil.copytree(saved[0], saved[0].with_name("other"))
    before = snapshot(other)
    rewrite(saved[0], change)
    with pytest.raises(ValueError, match=r"outside|not a number"):
        kfc_dask.load(saved[0])
    model.fit(*noisy_labels(50), as_predictions=True).save(saved[0])
    assert snapshot(other) == before


def test_nor_does_it_follow_a_link_to_a_folder_outside(saved):
    parts = next(saved[0].glob("parts-*"))
    parts.symlink_to(outside := shutil.move(parts, saved[0].with_name("outside")))
    before = snapshot(outside)
    with pytest.raises(DamagedError, match="leads outside"):
        kfc_dask.load(saved[0])
    GradientCOBRA().fit(*noisy_labels(50), as_predictions=True).save(saved[0])
    assert snapshot(outside) == before
