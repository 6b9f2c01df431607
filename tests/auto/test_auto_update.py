"""An update of an Auto model always counts, and is checked as a fit is."""

import copy

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import kfc_dask
from kfc_dask import AutoCOBRAClassifier, AutoCOBRARegressor


def regressor(**settings):
    return AutoCOBRARegressor(["ridge"], effort="fast", random_state=0, **settings)


def plain(rows, seed):
    """Nothing is local here."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(rows, 2)), columns=["a", "b"])
    return X, X["a"] + rng.normal(size=rows)


def shops(rows, seed, first=0):
    """Sales of 150 shops from the ``first`` on, each with a level of its own."""
    rng, levels = np.random.default_rng(seed), np.random.default_rng(9).normal(0, 3, 300)
    shop, load = first + rng.integers(150, size=rows), rng.normal(size=rows)
    X = pd.DataFrame({"load": load, "shop": [f"shop {each}" for each in shop]})
    return X, load + levels[shop] + rng.normal(0, 0.5, rows)


def rmse(model, X, y):
    return np.sqrt(np.mean((model.predict(X) - y) ** 2))


def coverage(model, X, y):
    low, high = model.predict_interval(X).T
    return np.mean((low <= y) & (y <= high))


@pytest.fixture(scope="module")
def fits():
    return {"plain": regressor().fit(*plain(600, 0)), "shops": regressor().fit(*shops(2000, 0))}


@pytest.fixture
def level(fits):
    return copy.deepcopy(fits["plain"])


@pytest.fixture
def keyed(fits):
    return copy.deepcopy(fits["shops"])


@pytest.mark.parametrize(("keep_last", "moved"), [(None, 25), (600, 50)])
def test_the_level_moves_where_nothing_is_local(level, keep_last, moved):
    (X, y), (Q, truth) = plain(600, 1), plain(2000, 2)
    assert level.neighborhoods_.empty
    before = level.predict(Q)
    level.predict_interval(Q[:1])
    level.update(X, y + 50, keep_last=keep_last)
    np.testing.assert_allclose(level.predict(Q) - before, moved, atol=0.2)
    assert coverage(level, Q, truth + 50) > 0.85


def test_intervals_follow_the_noise_of_the_rows_that_count(level):
    (X, y), (Q, truth) = plain(600, 1), plain(2000, 2)
    level.update(X, X["a"] + 5 * (y - X["a"]), keep_last=600)
    assert coverage(level, Q, Q["a"] + 5 * (truth - Q["a"])) == pytest.approx(0.9, abs=0.04)


def test_new_keys_are_learned_whatever_holds_the_rows(keyed, tmp_path):
    (X, y), test = shops(2000, 1, first=150), shops(1000, 2, first=150)
    assert rmse(keyed, *test) > 2.5
    keyed.save(tmp_path / "model")
    stored, lazy = kfc_dask.load(tmp_path / "model"), dd.from_pandas(X.assign(y=y), 3)
    stored.update(lazy.drop(columns="y"), lazy["y"]).save(tmp_path / "model")
    keyed.update(X[:700], y[:700]).update(X[700:], y[700:])
    assert rmse(keyed, *test) < 0.7
    found = kfc_dask.load(tmp_path / "model").predict(test[0])
    np.testing.assert_allclose(found, keyed.predict(test[0]), atol=1e-4)


def test_dropped_rows_leave_no_trace(keyed):
    (X, y), (Q, _) = shops(1500, 1), shops(300, 2)
    other = copy.deepcopy(keyed).update(X[:500], y[:500] + 20)
    for model in (keyed, other):
        model.update(X[500:], y[500:], keep_last=1000)
    np.testing.assert_allclose(other.predict(Q), keyed.predict(Q), atol=1e-4)


def test_an_update_reaches_a_learned_metric():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.uniform(-3, 3, size=(1200, 2)), columns=["a", "b"])
    y = np.sin(2 * X["a"] + X["b"]) + 0.1 * rng.normal(size=1200)
    model = regressor(metric="full").fit(X[:500], y[:500])
    assert model.metric_kind_ == "full"
    model.update(X[500:1000], -y[500:1000], keep_last=500)
    assert rmse(model, X[1000:], -y[1000:]) < 0.4


def test_retuning_finds_a_neighborhood_that_only_the_new_rows_have():
    (X, y), (new, theirs), test = shops(1000, 0), shops(2000, 1), shops(500, 2)
    model = regressor().fit(X, X["load"] + np.random.default_rng(0).normal(size=len(y)))
    assert model.neighborhoods_.empty
    assert "no local correction helps" in model.summary().index
    model.update(new, theirs, keep_last=2000, retune=True)
    assert model.neighborhoods_["key"][0] == ("shop",)
    assert model.summary()["rmse"].iloc[-1] == pytest.approx(rmse(model, *test), rel=0.15)
    assert rmse(model, *test) < 0.7
    assert coverage(model, *test) == pytest.approx(0.9, abs=0.05)


def test_a_rate_follows_an_update_with_an_exposure():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"risk": rng.normal(size=2000), "years": rng.uniform(0.1, 4, 2000)})
    model = regressor(objective="poisson", exposure="years")
    model.fit(X[:1000], rng.poisson(X["years"][:1000]))
    model.update(X[1000:], claims := rng.poisson(3 * X["years"][1000:]), keep_last=1000)
    assert model.predict(X[1000:]).sum() == pytest.approx(claims.sum(), rel=0.01)
    assert coverage(model, X, rng.poisson(3 * X["years"])) > 0.87
    with pytest.raises(ValueError, match="needs targets of zero or more"):
        model.update(X[:2], [1, -1])


@pytest.mark.parametrize("retune", [False, True])
def test_a_new_class_is_learned(retune, tmp_path):
    rng, (X, y) = np.random.default_rng(0), plain(1200, 0)
    labels = np.where(y > 0, "yes", "no")
    model = AutoCOBRAClassifier(["logistic_regression"], effort="fast", random_state=0)
    before = model.fit(X[:600], labels[:600]).score(X[600:], labels[600:])
    new = pd.DataFrame(rng.normal([0, 6], 0.3, (600, 2)), columns=["a", "b"])
    model.update(new[:300], ["fraud"] * 300, retune=retune).save(tmp_path / "model")
    model = kfc_dask.load(tmp_path / "model")
    assert model.classes_.tolist() == ["fraud", "no", "yes"]
    assert np.mean(model.predict(new[300:]) == "fraud") > 0.95
    assert model.score(X[600:], labels[600:]) > before - 0.02
    np.testing.assert_allclose(model.predict_proba(new).sum(axis=1), 1)
    sets = model.predict_set(X[600:])
    assert sets[np.arange(600), 1 + (y[600:] > 0)].mean() > 0.85 and sets[:, 0].mean() < 0.05
    assert model.predict_set(new[300:])[:, 0].mean() > 0.85


def test_a_wild_target_is_refused_and_changes_nothing(level):
    X, y = plain(100, 1)
    before = level.predict(X)
    with pytest.raises(ValueError, match="target of the new row 3"):
        level.update(X, y.mask(X.index == 3, 999_999_999))
    np.testing.assert_array_equal(level.predict(X), before)


def test_weights_on_another_scale_are_refused():
    X, y = plain(400, 0)
    weights = np.random.default_rng(0).uniform(5e3, 15e3, 400)
    model = regressor().fit(X[:200], y[:200], sample_weight=weights[:200])
    with pytest.raises(ValueError, match="Without sample_weight"):
        model.update(X[200:], y[200:] + 10)
    before = model.predict(X)
    model.update(X[200:], y[200:] + 10, sample_weight=weights[200:])
    np.testing.assert_allclose(model.predict(X) - before, 5, atol=0.4)


def test_an_update_in_time_order_moves_the_horizon():
    X, y = plain(1000, 0)
    X["day"] = np.arange(1000)
    model, last = regressor(split="ordered").fit(X[:600], y[:600]), X[-1:].assign(day=2000)
    assert model.model_.horizon.of(model.model_input(last).gather()) == 1401
    model.update(X[600:], y[600:])
    assert model.model_.horizon.of(model.model_input(last).gather()) == 1001
    assert np.isfinite(model.predict_interval(last)).all()
