"""Saved models."""

import json
import pickle
import shutil
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
from conftest import flip_a_byte, noisy_labels, snapshot
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import kfc_dask
from kfc_dask import CombinedClassifier, DamagedError, GradientCOBRA, MixCOBRARegressor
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
    file.write_text(json.dumps(manifest | {"format": 3}))
    with pytest.raises(ValueError, match="has format 3"):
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
