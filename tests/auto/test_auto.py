"""The Auto estimators, on tables as people have them."""

import json
import re
import sys
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import oracle
import pandas as pd
import polars as pl
import pytest
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.metrics import brier_score_loss

import kfc_dask
from kfc_dask import (
    AutoCOBRAClassifier,
    AutoCOBRARegressor,
    GradientCOBRA,
    KFCRegressor,
    MixCOBRARegressor,
)


def sales(rows, seed):
    """Prices with a market mood that changes every few days, and that no column states."""
    rng, mood = np.random.default_rng(seed), np.random.default_rng(9).normal(0, 12, 400)
    size, town, day = (
        rng.uniform(30, 200, rows),
        rng.integers(3, size=rows),
        rng.integers(1200, size=rows),
    )
    table = pd.DataFrame(
        {
            "id": [f"sale {seed}-{i}" for i in range(rows)],
            "size": np.where(rng.random(rows) < 0.02, np.nan, size),
            "town": np.array(["Oslo", "Bergen", None])[town],
            "sold": pd.Timestamp("2021-01-01") + pd.to_timedelta(day, "D"),
            "listed": pd.to_timedelta(rng.integers(90, size=rows), "D"),
            "garden": rng.random(rows) < 0.5,
            "currency": "NOK",
            "empty": np.nan,
        }
    )
    return table, size / 4 + 30 * town + mood[day // 3] + rng.normal(0, 2, rows)


(X, y), (Q, truth) = sales(4000, 0), sales(3000, 1)


@pytest.fixture(scope="module")
def model():
    return AutoCOBRARegressor(random_state=0).fit(X, y)


def test_the_correction_finds_what_the_booster_misses(model):
    ours, booster = (
        np.std(guess - truth) for guess in (model.predict(Q), model.prediction_space(Q)[:, 0])
    )
    assert ours < 0.8 * booster
    assert model.neighborhoods_.nlargest(1, "gain")["axis"].item() == "sold"
    assert not any(name.startswith(("id", "currency", "empty")) for name in model.metric_)
    summary, members = model.summary(), list(model.train_rows_)
    assert {"lightgbm", "ridge_cv"} <= set(members)
    assert list(summary.index[: len(members) + 1]) == [*members, "stack"]
    assert summary.loc["AutoCOBRARegressor", "rmse"] == pytest.approx(ours, rel=0.2)


def test_the_attributes_of_the_first_auto_model_are_all_there(model):
    stored = json.loads((Path(__file__).parents[1] / "fixtures/format-2/auto.json").read_text())
    names = {re.search(r"[a-z_]+_\b", name)[0] for name in stored["attributes"]}
    assert {"cv_folds_", "adapter_"} <= names
    assert not [name for name in names if not hasattr(model, name)]
    assert model.adapter_.transform(2.0) == 2 * model.bandwidth_
    judged = np.concatenate([fold.eval_idx for fold in model.cv_folds_])
    assert len(set(judged)) == len(judged) > 0.9 * len(X)
    for train, test, _ in model.cv_folds_:
        assert sorted([*train, *test]) == sorted(judged)


def test_intervals_cover(model):
    low, high = model.predict_interval(Q).T
    assert np.mean((low <= truth) & (truth <= high)) == pytest.approx(0.9, abs=0.02)


def test_a_saved_model_is_plain_data(model, tmp_path, monkeypatch):
    for name in ("skops", "skops.io"):
        monkeypatch.setitem(sys.modules, name, None)
    model.save(tmp_path / "model")
    assert not list(tmp_path.rglob("*.skops"))
    loaded = kfc_dask.load(tmp_path / "model")
    assert loaded.summary().equals(model.summary())
    stored = loaded.predict_to_zarr(dd.from_pandas(Q, 3), tmp_path / "out")
    oracle.assert_close(stored[:], model.predict(Q), y)
    oracle.assert_close(loaded.predict_interval(Q[:9]), model.predict_interval(Q[:9]), y)


@pytest.mark.parametrize("form", ["polars", "dask", "spelled dates"])
@pytest.mark.slow
def test_every_form_of_the_table_gives_the_same_model(form, request):
    table, targets = X[:600], y[:600]
    expected = AutoCOBRARegressor(metric="full", n_jobs=1, random_state=0).fit(table, targets)
    answers = expected.predict(table)
    if form == "dask":
        request.getfixturevalue("client")
    given = {
        "polars": lambda: pl.from_pandas(table),
        "dask": lambda: dd.from_pandas(table, 3),
        "spelled dates": lambda: table.astype({"sold": str, "town": "category"}),
    }[form]()
    oracle.assert_close(clone(expected).fit(given, targets).predict(given), answers, y, 1e-7)


def test_odd_queries_get_sane_answers_or_a_clear_error(model):
    odd = Q[:4].assign(
        town=["Tromsø", "OSLO ", "Oslo", ""],
        size=[1e12, 50, 50, np.nan],
        sold=Q["sold"][0],
        listed=pd.NaT,
        garden=True,
    )
    found = model.predict(odd)
    assert found[1] == pytest.approx(found[2])
    assert (np.abs(found - y.mean()) < 5 * y.std()).all()
    for message, queries in {
        "infinity in the column 'size', first at row 2": Q[:4].assign(size=[1, 1, np.inf, 1]),
        "'size' should hold numbers, but has 'large' at row 0": Q[:4].assign(size="large"),
        "'sold' should hold dates, but has 'soon' at row 0": Q[:4].assign(sold="soon"),
    }.items():
        with pytest.raises(ValueError, match=message):
            model.predict(queries)


def test_fifty_rows_own_estimators_and_progress(capsys):
    pool = [HistGradientBoostingRegressor(max_iter=20, min_samples_leaf=3), "ridge"]
    small = AutoCOBRARegressor(pool, verbose=1, random_state=0).fit(X[:50], y[:50])
    assert small.score(Q, truth) > 0.6
    assert small.estimators_[0].models[0].estimator.is_categorical_.sum() == 1
    assert "learning the metric" in capsys.readouterr().err
    assert AutoCOBRARegressor(random_state=0).fit(X[:50], y[:50]).score(Q, truth) > 0.6
    assert not capsys.readouterr().err


def test_given_calibration_rows():
    given = AutoCOBRARegressor(["ridge"], random_state=0).fit(X[:300], y[:300], X[300:], y[300:])
    np.testing.assert_array_equal(given.y_l_, y[300:])
    assert given.score(Q, truth) > 0.95


def test_probabilities_beat_the_boosters_and_keep_rare_classes():
    names, edges = np.array(["cheap", "usual", "dear"], object), np.quantile(y, [0.3, 0.7])
    labels, wanted = (names[np.digitize(prices, edges)] for prices in (y, truth))
    labels[:3] = "pair", "pair", "lone"
    classifier = AutoCOBRAClassifier(effort="fast", random_state=0).fit(X, labels)
    shares, classes = classifier.predict_proba(Q), classifier.classes_
    assert list(classes) == ["cheap", "dear", "lone", "pair", "usual"]
    assert (shares > 0).all()
    np.testing.assert_allclose(shares.sum(axis=1), 1)
    np.testing.assert_array_equal(classifier.predict(Q), classes[shares.argmax(axis=1)])
    booster = classifier.prediction_space(Q)[:, :5]
    ours, its = (brier_score_loss(wanted, p, labels=classes) for p in (shares, booster))
    assert ours < 0.8 * its
    # Each fold's model has seen one of the two rows, or it would rule their class out.
    linear = classifier.estimators_[-1]
    assert all(
        each(linear.encoding(classifier.model_.held_out.gather().points))[:, 3].max() > 1e-4
        for each in linear.models
    )


@pytest.mark.parametrize("kind", [GradientCOBRA, MixCOBRARegressor, KFCRegressor])
@pytest.mark.parametrize("columns", [["size"], ["town", "garden"]], ids=["gaps", "text"])
def test_the_other_estimators_point_to_auto(kind, columns):
    with pytest.raises(ValueError, match="AutoCOBRARegressor and AutoCOBRAClassifier take"):
        kind().fit(X[columns], y)
