"""The recipes of CONTRIBUTING.md, and what the table of families refuses."""

import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import oracle
import pytest
from conftest import noisy_predictions

import kfc_dask
from kfc_dask.components.distances import Distance, resolve_distance
from kfc_dask.components.kernels import Kernel, resolve_kernel
from kfc_dask.components.weighting import Weighting
from kfc_dask.compute.bandwidth_bins import CutoffBins, LogBins
from kfc_dask.compute.kernels import CODES, FAMILIES, Family, Tail

TESTS = Path(__file__).parent
BANDWIDTHS = np.array([0.3, 1.0, 4.0])
EXTENT = np.array([[0.0, 5.0]])


def follow_the_recipe(folder):
    """Append each code block of the page to the table that its step names."""
    page = (TESTS.parent / "CONTRIBUTING.md").read_text(encoding="utf-8")
    pattern = r"In `(kfc_dask/\S+)`.*?`([A-Z]+)`.*?```python\n(.*?) *```"
    steps = re.findall(pattern, page.partition("## Adding a kernel")[2], re.DOTALL)
    assert len(steps) == 2
    for path, table, entry in steps:
        source = (folder / path).read_text(encoding="utf-8")
        end = source.index("\n}\n", source.index(f"\n{table}")) + 1
        entry = textwrap.indent(textwrap.dedent(entry), "    ")
        (folder / path).write_text(source[:end] + entry + source[end:], encoding="utf-8")


def check_lorentz():
    """Runs in a process that imports the extended copy."""
    (P, y), Q = noisy_predictions(200), noisy_predictions(40, seed=1)[0]
    c = oracle.scale(y, 4)

    def logs(A, B, h):
        return -np.log1p((h * oracle.distances(A, B)) ** 2)

    options = {"kernel": "lorentz", "random_state": 0}
    model = kfc_dask.GradientCOBRA(bandwidth_list=np.geomspace(0.1, 300, 20), **options)
    history = model.fit(P, y, as_predictions=True).optimization_outputs_["history"]
    scores = [
        oracle.cv_score(logs(c * P, c * P, h), y, model.cv_folds_) for h in history["bandwidth"]
    ]
    np.testing.assert_allclose(history["score"], scores, rtol=1e-4)
    expected = logs(c * Q, c * P, model.bandwidth_)
    oracle.assert_close(model.predict(Q), oracle.weighted_mean(expected, y), y)
    np.testing.assert_allclose(model.kernel_weights(Q), np.exp(expected), atol=1e-9)

    weighting = Weighting(resolve_distance("euclidean"), resolve_kernel("lorentz"), (0.7,))
    above, below = (np.exp(logs(Q, P, 0.7 * np.exp(step))) @ y for step in (1e-6, -1e-6))
    slopes = weighting.slope_sums(Q, P, y[:, None]).totals[:, 1]
    np.testing.assert_allclose(slopes, (above - below) / 2e-6, rtol=1e-6)

    P, y = noisy_predictions(20_000, 3)
    Q, c = noisy_predictions(200, 3, seed=1)[0], oracle.scale(y, 3)
    model = kfc_dask.GradientCOBRA(algorithm="tree", bandwidth_list=[9], **options)
    model.fit(P, y, as_predictions=True)
    errors = model.predict(Q) - oracle.weighted_mean(logs(c * Q, c * P, 9), y)
    assert model.algorithm_ == "tree", model.algorithm_reason_
    assert 0 < np.mean(errors**2) <= model.approx_tol**2 * model.optimization_outputs_["score"]


def run_in(folder, check):
    """In a process that imports the extended copy."""
    done = subprocess.run(
        [sys.executable, "-c", f"import test_extending; test_extending.{check.__name__}()"],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), str(TESTS)])},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr


def check_the_auto_parts():
    rng = np.random.default_rng(0)
    (X, Q), noise = rng.uniform(-1, 1, (2, 1500, 2)), rng.normal(size=(2, 1500))

    def fitted(y, *pool, **options):
        model = kfc_dask.AutoCOBRARegressor(*pool, effort="fast", random_state=0, **options)
        model.fit(X, y).save(name := f"model-{rng.integers(2**32)}")
        np.testing.assert_allclose(kfc_dask.load(name).predict(Q), model.predict(Q))
        return model

    losses = fitted(np.sin(4 * X.sum(axis=1)) + 0.05 * noise[0]).summary()["rmse"]
    assert losses["waves"] < losses["lightgbm"]

    model = fitted(X[:, 0] + noise[0], objective="upper_decile")
    assert np.mean(Q[:, 0] + noise[1] < model.predict(Q)) == pytest.approx(0.9, abs=0.03)

    model = fitted(y := np.tanh(5 * X.sum(axis=1)) + 0.1 * noise[0], ["ridge"])
    assert model.neighborhoods_["axis"][0] == "score"
    losses = model.summary()["rmse"]
    assert losses["+ bands of the score"] < 0.5 * losses["stack"]
    assert np.std(model.predict(Q) - np.tanh(5 * Q.sum(axis=1))) < 0.3 * losses["stack"]
    model.update(X[:100] / 2, y[:100])
    totals = model.explain(Q[:5]).groupby("query")["contribution"].sum()
    np.testing.assert_allclose(totals, model.predict(Q[:5]))
    assert np.isfinite(model.predict_interval(Q[:5])).all()


@pytest.mark.slow
def test_a_member_an_objective_and_a_correction_added_as_the_page_says(tmp_path):
    # With the compiled routines, which these parts do not change.
    shutil.copytree(Path(kfc_dask.__file__).parent, tmp_path / "kfc_dask")
    page = (TESTS.parent / "CONTRIBUTING.md").read_text(encoding="utf-8")
    section = page.partition("## Adding a member")[2].partition("\n## ")[0]
    line, *files = re.findall(r"```python\n(.*?)```", section, re.DOTALL)
    assert len(files) == 3 and line.count("\n") == 1
    for source in files:
        (tmp_path / source.split()[1]).write_text(source, encoding="utf-8")
    with open(tmp_path / "kfc_dask/auto/__init__.py", "a", encoding="utf-8") as package:
        package.write(line)
    run_in(tmp_path, check_the_auto_parts)


@pytest.mark.slow
def test_a_kernel_added_as_the_page_says(tmp_path):
    package = Path(kfc_dask.__file__).parent
    shutil.copytree(package, tmp_path / "kfc_dask", ignore=shutil.ignore_patterns("__pycache__"))
    follow_the_recipe(tmp_path)
    run_in(tmp_path, check_lorentz)


@pytest.fixture
def added(monkeypatch):
    """Adds a family for NumPy alone: the compiled loops know only those present at import."""

    def add(family):
        monkeypatch.setitem(CODES, "new", len(FAMILIES))
        monkeypatch.setitem(FAMILIES, "new", family)
        return Kernel("new").profile

    return add


def test_any_cubic_with_a_cut_off_is_tuned_exactly(added):
    def formula(u, p):
        return np.maximum(1 - u * u / 4, 0)

    profile = added(Family(Tail.CUT_OFF, formula, lambda u, p: 2 / (1 - 4 / u**2), lambda p: 2.0))
    (P, y), bins = noisy_predictions(90), CutoffBins(profile, BANDWIDTHS)
    sums = bins.sums(bins.fill(Distance("euclidean").metric([4]), P, P, y[:, None]))
    expected = [formula(h * oracle.distances(P, P), 1) @ y for h in BANDWIDTHS]
    np.testing.assert_allclose(sums.totals[:, :, 0].T, expected, rtol=1e-10)


def test_bins_refuse_kernels_that_they_would_get_wrong(added):
    with pytest.raises(ValueError, match="cubic"):
        CutoffBins(Kernel("polynomial", 2.5).profile, BANDWIDTHS)
    with pytest.raises(ValueError, match="needs LogBins"):
        CutoffBins(Kernel("cauchy").profile, BANDWIDTHS)
    with pytest.raises(ValueError, match="needs CutoffBins"):
        LogBins(Kernel("step").profile, BANDWIDTHS, EXTENT, 3)
    profile = added(Family(Tail.EXPONENTIAL, lambda u, p: u * u, lambda u, p: u * u * -2))
    with pytest.raises(ValueError, match="straight line"):
        LogBins(profile, BANDWIDTHS, EXTENT, 3)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Family(Tail.CUT_OFF, np.subtract, np.subtract), "needs a reach"),
        (lambda: Family(Tail.HEAVY, np.subtract, np.subtract, abs), "needs a reach"),
        (lambda: Family(Tail.HEAVY, np.subtract, None), "no elasticity"),
        (lambda: Family(Tail.CUT_OFF, np.subtract, None, abs), "no elasticity"),
        (lambda: Kernel("unlisted"), "Unknown kernel family"),
        (lambda: Kernel("own", function=np.exp).profile, "compiled routines"),
        (lambda: Distance("unlisted"), "Unknown distance"),
    ],
)
def test_entries_that_contradict_themselves(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_the_released_codes_stay():
    kernels = [np.exp, "rbf", "reverse_cosh", "cauchy", "biweight", "naive"]
    assert [resolve_kernel(kernel).code for kernel in kernels] == list(range(-1, 5))
    distances = ["l2", "sqeuclidean", "l1", "chebyshev", "lp", "cosine", "hamming", np.dot]
    assert [resolve_distance(distance).code for distance in distances] == list(range(8))
