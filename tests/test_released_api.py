"""What release 0.1.0 offered is still there and answers alike. Anything may be added."""

import importlib
import json
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
from fixtures import make_released_api as current
from fixtures import recording

RELEASED = json.loads((Path(__file__).parent / "fixtures/released-api.json").read_text())

# Each has its upgrade step in the changelog, and a test of its new default with the commands'.
CHANGED_ON_PURPOSE = {"fit": {"--estimator"}}


def changed(now, then):
    return {name: (now.get(name), was) for name, was in then.items() if now.get(name) != was}


@pytest.mark.parametrize("name", RELEASED["names"])
def test_names(name):
    module = importlib.import_module(name)
    assert set(RELEASED["names"][name]) <= set(module.__all__) & set(dir(module))


@pytest.fixture(scope="module")
def signatures():
    return current.signatures()


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_arguments_keep_their_place_and_default(name, signatures):
    now, then = signatures[name], RELEASED["signatures"][name]
    assert not changed(now, then)
    if then:
        added = [now[argument] for argument in now.keys() - then.keys()]
        assert not [each for each in added if each.startswith(("pos", "key")) and "=" not in each]


@pytest.mark.parametrize("name", RELEASED["commands"])
def test_flags_keep_their_default(name):
    now, then = current.commands()[name], RELEASED["commands"][name]
    assert changed(now, then).keys() == CHANGED_ON_PURPOSE.get(name, set())
    assert not [flag for flag in now.keys() - then.keys() if now[flag].endswith("required")]


@pytest.mark.parametrize("lazy", [False, True], ids=["numpy", "dask"])
@pytest.mark.parametrize("name", RELEASED["fits"])
def test_seeded_fits_answer_as_released(name, lazy):
    then, (model, X, arguments) = RELEASED["fits"][name], current.seeded_fit(name, lazy)
    assert isinstance(model.predict(X, **arguments), da.Array if lazy else np.ndarray)
    results = recording.answers(model, X, then["methods"], **arguments)
    assert not recording.differences(results, then["results"], 1e-8)
    assert not recording.differences(recording.attributes(model, X), then["attributes"], 1e-7)
