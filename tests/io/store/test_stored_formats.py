"""Models, outputs and pickles as each release wrote them; see ``fixtures/make_models.py``."""

import gzip
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import zarr
from cli.running import run
from conftest import stamps
from fixtures import recording

import kfc_dask
from kfc_dask.cli.upgrade import upgrade
from kfc_dask.estimators.streaming import identity_of

FIXTURES = Path(__file__).parents[2] / "fixtures"
pytestmark = pytest.mark.filterwarnings(
    "ignore:The model was saved with", "ignore:Trying to unpickle"
)


def each(pattern, formats="format-*"):
    paths = sorted(FIXTURES.glob(f"{formats}/{pattern}"))
    assert paths
    names = [f"{path.relative_to(FIXTURES).parts[0]}-{path.name.split('.')[0]}" for path in paths]
    return pytest.mark.parametrize("path", paths, ids=names)


def read(path):
    return json.loads(path.read_text())


def assert_keeps_its_promise(model, case):
    """A stored tree answers by today's walk, so the exact sum is its measure."""
    X = np.array(case["X"])
    exact = model.predict(X, bandwidth=model.bandwidth_ * (1 + 1e-12))
    errors = np.abs(model.predict(X) - exact) / np.sqrt(model.optimization_outputs_["score"])
    assert np.sqrt(np.mean(errors**2)) <= model.approx_tol
    assert errors.max() <= 10 * model.approx_tol
    if "answers" in case:
        assert exact.tolist() == pytest.approx(case["answers"]["predict"], abs=case["tolerance"])
        return
    assert not recording.differences(recording.attributes(model, X), case["attributes"])
    # Support and shares through a tree are within 5%; the neighbours are the same rows.
    results = recording.answers(model, X, case["methods"])
    assert not recording.differences(results, case["results"], 0.05)
    assert results["neighbors"] == case["results"]["neighbors"]


def assert_as_recorded(model, case):
    if getattr(model, "algorithm_", None) == "tree":
        assert_keeps_its_promise(model, case)
        return
    # The oldest cases hold whole answers, and no attributes.
    for method, expected in case.get("answers", {}).items():
        found = getattr(model, method)(case["X"]).ravel().tolist()
        assert found == pytest.approx(expected, abs=case["tolerance"])
    if "answers" not in case:
        X, arguments = recording.queries(case)
        assert type(model).__name__ == case["class"]
        assert not recording.differences(recording.attributes(model, X), case["attributes"])
        results = recording.answers(model, X, case["methods"], **arguments)
        assert not recording.differences(results, case["results"], case["tolerance"])


def assert_has_reasons_and_quantiles_or_sets(model, case):
    if not model.smooths():
        assert not hasattr(model, "explain")
        return
    X, arguments = (case["X"], {}) if "answers" in case else recording.queries(case)
    totals = model.explain(X, 2, **arguments).groupby("query")["contribution"].sum()
    if hasattr(model, "classes_"):
        shares, sets = model.predict_proba(X), model.predict_set(X, 0.8, per_class=False)
        np.testing.assert_allclose(totals, shares.max(axis=1))
        assert (
            np.where(sets, shares, 1).min(axis=1) >= np.where(sets, 0, shares).max(axis=1)
        ).all()
        assert sets.any(axis=1).all() and not sets.all()
    else:
        guess = model.predict(X, **arguments)
        np.testing.assert_allclose(totals, guess)
        low, high = model.predict_quantiles(X, [0.02, 0.98], **arguments).T
        assert np.mean((low < guess) & (guess < high)) > 0.8


@each("*.json")
def test_stored_models_answer_as_they_did_and_when_saved_again(path, tmp_path):
    old = shutil.copytree(path.with_suffix(""), tmp_path / "old")
    before, model = stamps(old), kfc_dask.load(old)
    model.save(tmp_path / "new")
    assert_as_recorded(model, read(path))
    assert_has_reasons_and_quantiles_or_sets(model, read(path))
    assert stamps(old) == before
    shutil.rmtree(old)
    again = kfc_dask.load(tmp_path / "new")
    assert_as_recorded(again, read(path))
    assert identity_of(again) == identity_of(model)


@each("tree-blocks.json")
def test_a_stored_model_can_be_saved_over_itself(path, tmp_path):
    folder = shutil.copytree(path.with_suffix(""), tmp_path / "model")
    kfc_dask.load(folder).save(folder)
    assert_as_recorded(kfc_dask.load(folder), read(path))


def test_rows_that_format_2_only_hid_leave_with_the_next_save(tmp_path):
    folder = shutil.copytree(FIXTURES / "format-2/updated", tmp_path / "model")
    (model := kfc_dask.load(folder)).save(folder)
    stored = [zarr.open_array(path)[:] for path in folder.rglob("target")]
    assert sum(map(len, stored)) == len(np.asarray(model.y_l_)) == 50


@each("pickles/*.pickle.gz")
def test_old_pickles_are_upgraded(path, tmp_path):
    with pytest.raises((ModuleNotFoundError, AttributeError)):
        pickle.loads(gzip.decompress(path.read_bytes()))
    upgrade(str(path), str(tmp_path / "new"))
    case = read(path.parents[1] / path.name.replace(".pickle.gz", ".json"))
    assert_as_recorded(kfc_dask.load(tmp_path / "new"), case)


def test_the_upgrade_command(tmp_path):
    old, case = FIXTURES / "format-1/kfc-mean", read(FIXTURES / "format-1/kfc-mean.json")
    assert run("upgrade", old, tmp_path / "new")["format"] == 3
    assert "choose a new path" in run("upgrade", old, tmp_path / "new", fails=True)
    run("upgrade", old.parent / "pickles/kfc-mean.pickle.gz", tmp_path / "new.pkl")
    assert_as_recorded(pickle.loads((tmp_path / "new.pkl").read_bytes()), case)
    run("upgrade", tmp_path / "new.pkl", tmp_path / "again")
    assert_as_recorded(kfc_dask.load(tmp_path / "again"), case)
    assert "not a pickle" in run("upgrade", old.with_suffix(".json"), tmp_path / "x", fails=True)


def origin(path):
    """The model and the queries that made an output."""
    stored = path.parents[1] / read(path)["model"]
    return kfc_dask.load(stored), recording.queries(read(stored.with_suffix(".json")))[0]


def assert_holds(output, case):
    found = kfc_dask.open_predictions(output).compute()
    assert found.shape == np.shape(case["values"])
    assert found.ravel().tolist() == pytest.approx(np.ravel(case["values"]).tolist(), abs=1e-9)


@each("outputs/*.json")
def test_stored_outputs_open_only_if_finished(path):
    if read(path)["complete"]:
        assert_holds(path.with_suffix(".zarr"), read(path))
    else:
        with pytest.raises(ValueError, match="unfinished"):
            kfc_dask.open_predictions(path.with_suffix(".zarr"))


@each("outputs/*.json", "format-2")
@pytest.mark.parametrize("saved_again", [False, True])
def test_stored_outputs_resume_and_keep_their_finished_chunks(path, saved_again, tmp_path):
    output, (model, X) = shutil.copytree(path.with_suffix(".zarr"), tmp_path / "out"), origin(path)
    if saved_again:
        model.save(tmp_path / "model")
        model = kfc_dask.load(tmp_path / "model")
    finished = stamps(output / "c")
    model.predict_to_zarr(X, output, read(path)["method"], resume=True)
    assert_holds(output, read(path))
    assert finished.items() <= stamps(output / "c").items()


@each("outputs/unfinished.json", "format-2")
def test_stored_outputs_refuse_another_model_or_input(path, tmp_path):
    output, (model, X) = shutil.copytree(path.with_suffix(".zarr"), tmp_path / "out"), origin(path)
    other, method = kfc_dask.load(path.parents[1] / "gradient-fixed"), read(path)["method"]
    with pytest.raises(ValueError, match="another input"):
        model.predict_to_zarr(X[1:], output, method, resume=True)
    for changed in (other, model.update(X, np.ones(len(X)))):
        with pytest.raises(ValueError, match="another model"):
            changed.predict_to_zarr(X, output, method, resume=True)


@each("outputs/unfinished.json", "format-1")
def test_an_output_without_receipts_is_overwritten_and_not_resumed(path, tmp_path):
    output, (model, X) = shutil.copytree(path.with_suffix(".zarr"), tmp_path / "out"), origin(path)
    with pytest.raises(ValueError, match=r"early release.*Overwrite it"):
        model.predict_to_zarr(X, output, read(path)["method"], resume=True)
    model.predict_to_zarr(X, output, read(path)["method"], overwrite=True)
    assert_holds(output, read(path))
