"""Models, outputs and pickles as each release wrote them; see ``fixtures/make_models.py``."""

import gzip
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from conftest import stamps
from fixtures import recording

import kfc_dask

FIXTURES = Path(__file__).parents[1] / "fixtures"
pytestmark = pytest.mark.filterwarnings(
    "ignore:The model was saved with", "ignore:Trying to unpickle"
)


def each(pattern):
    paths = sorted(FIXTURES.glob(f"format-*/{pattern}"))
    assert paths
    names = [f"{path.relative_to(FIXTURES).parts[0]}-{path.name.split('.')[0]}" for path in paths]
    return pytest.mark.parametrize("path", paths, ids=names)


def read(path):
    return json.loads(path.read_text())


def assert_as_recorded(model, case):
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


@each("*.json")
def test_stored_models_of_every_format_still_answer(path):
    before = stamps(path.with_suffix(""))
    assert_as_recorded(kfc_dask.load(path.with_suffix("")), read(path))
    assert stamps(path.with_suffix("")) == before


@each("*.json")
def test_stored_models_answer_alike_when_saved_again(path, tmp_path):
    old = shutil.copytree(path.with_suffix(""), tmp_path / "old")
    kfc_dask.load(old).save(tmp_path / "new")
    shutil.rmtree(old)
    assert_as_recorded(kfc_dask.load(tmp_path / "new"), read(path))


@each("*.json")
def test_stored_models_have_reasons_and_quantiles_or_sets(path):
    model, case = kfc_dask.load(path.with_suffix("")), read(path)
    if not model.smooths():
        assert not hasattr(model, "explain")
        return
    X, arguments = (case["X"], {}) if "answers" in case else recording.queries(case)
    totals = model.explain(X, 2, **arguments).groupby("query")["contribution"].sum()
    if hasattr(model, "classes_"):
        shares, sets = model.predict_proba(X), model.predict_set(X, 0.8)
        np.testing.assert_allclose(totals, shares.max(axis=1))
        assert shares[sets].min(initial=1) > shares[~sets].max()
    else:
        guess = model.predict(X, **arguments)
        np.testing.assert_allclose(totals, guess)
        low, high = model.predict_quantiles(X, [0.02, 0.98], **arguments).T
        assert np.mean((low < guess) & (guess < high)) > 0.8


@each("tree-blocks.json")
def test_a_stored_model_can_be_saved_over_itself(path, tmp_path):
    folder = shutil.copytree(path.with_suffix(""), tmp_path / "model")
    kfc_dask.load(folder).save(folder)
    assert_as_recorded(kfc_dask.load(folder), read(path))


@each("pickles/*.pickle.gz")
def test_pickles_still_answer(path):
    model = pickle.loads(gzip.decompress(path.read_bytes()))
    assert_as_recorded(model, read(path.parents[1] / path.name.replace(".pickle.gz", ".json")))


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


@each("outputs/*.json")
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


@each("outputs/unfinished.json")
def test_stored_outputs_refuse_another_model_or_input(path, tmp_path):
    output, (model, X) = shutil.copytree(path.with_suffix(".zarr"), tmp_path / "out"), origin(path)
    other, method = kfc_dask.load(path.parents[1] / "gradient-fixed"), read(path)["method"]
    # Format 2 knows each chunk's input, and refuses only another number of rows.
    changed = X[::-1] if path.parents[1].name == "format-1" else X[1:]
    with pytest.raises(ValueError, match="another input"):
        model.predict_to_zarr(changed, output, method, resume=True)
    with pytest.raises(ValueError, match="another model"):
        other.predict_to_zarr(X, output, method, resume=True)
