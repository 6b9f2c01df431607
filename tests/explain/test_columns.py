"""Reasons by column, against Shapley values by brute force."""

from itertools import product
from math import comb

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from test_reasons import totals

import kfc_dask
from kfc_dask import AutoCOBRAClassifier, AutoCOBRARegressor, GradientCOBRA

FAST = {"effort": "fast", "random_state": 0}


def homes(rows, seed=0):
    """Five columns: three that act together, a date and one of noise."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"size": rng.uniform(0, 2, rows), "age": rng.normal(size=rows)})
    X["town"] = rng.choice(["Oslo", "Bergen", "Bodø"], rows)
    X["sold"] = pd.Timestamp("2023-01-01") + pd.to_timedelta(rng.integers(365, size=rows), "D")
    X["noise"] = rng.normal(size=rows)
    y = 3 * X["size"] * (1 + (X["town"] == "Oslo") * (X["age"] > 0)) + X["sold"].dt.month / 4
    return X, (y - X["age"] + 0.2 * rng.normal(size=rows)).to_numpy()


(X, y), Q = homes(1000), homes(6, seed=1)[0]


def brute_force(predict, queries, usual):
    """From every set of columns and every usual row: shape (query, column)."""
    width, worth = queries.shape[1], {}
    own = queries.iloc[np.repeat(range(len(queries)), len(usual))].reset_index(drop=True)
    other = pd.concat([usual] * len(queries), ignore_index=True)
    for kept in product([0, 1], repeat=width):
        mixed = other.assign(**{name: own[name] for name in own.columns[np.flatnonzero(kept)]})
        worth[kept] = predict(mixed).reshape(len(queries), -1).mean(axis=1)
    values = np.zeros(queries.shape)
    for kept, at in product(worth, range(width)):
        if not kept[at]:
            gain = worth[(*kept[:at], 1, *kept[at + 1 :])] - worth[kept]
            values[:, at] += gain / (width * comb(width - 1, sum(kept)))
    return values


def by_column(parts):
    own = parts.loc[parts["part"] == "column", "contribution"]
    return own.to_numpy().reshape(parts["query"].nunique(), -1)


@pytest.fixture(scope="module")
def model():
    return AutoCOBRARegressor(**FAST).fit(X, y)


def test_values_agree_with_brute_force_and_sum_to_the_prediction(model):
    parts, spread = model.explain(Q, by="column"), model.predict(X).std()
    assert list(parts) == ["query", "part", "name", "value", "contribution"]
    assert parts["name"][:6].tolist() == ["intercept", *X]
    assert parts["value"][1:6].tolist() == Q.iloc[0].tolist()
    np.testing.assert_allclose(totals(parts), model.predict(Q))
    expected = brute_force(model.predict, Q, X.iloc[model.usual_rows_])
    np.testing.assert_allclose(by_column(parts), expected, atol=0.02 * spread)
    assert np.abs(by_column(parts)[:, -1]).mean() < 0.02 * spread


def test_the_usual_rows_stand_for_all_rows(model):
    expected, spread = brute_force(model.predict, Q[:2], X), model.predict(X).std()
    found = by_column(model.explain(Q[:2], by="column"))
    np.testing.assert_allclose(found, expected, atol=0.02 * spread)


def test_the_same_values_for_any_batch_and_after_a_save(model, tmp_path):
    expected = model.explain(Q, by="column")
    alone = model.explain(Q.iloc[5].to_dict(), by="column")
    np.testing.assert_allclose(by_column(alone), by_column(expected)[5:6], atol=1e-9)
    model.save(tmp_path)
    lazy = kfc_dask.load(tmp_path).explain(dd.from_pandas(Q[Q.columns[::-1]], 3), by="column")
    assert isinstance(lazy, dd.DataFrame)
    pd.testing.assert_frame_equal(lazy.compute(), expected, atol=1e-6)


def test_importances_and_pictures(model):
    importances = pd.Series(model.feature_importances_, model.feature_names_in_)
    assert importances.sum() == pytest.approx(1)
    assert importances.idxmax() == "size"
    assert importances["noise"] < 0.02
    bars = kfc_dask.ImportanceDisplay.from_estimator(model).ax_.patches
    np.testing.assert_allclose([bar.get_width() for bar in bars], np.sort(importances)[::-1])

    ax = kfc_dask.ContributionDisplay.from_estimator(model, Q, 3, most=2).ax_
    assert ax.get_yticklabels()[-1].get_text() == "3 other columns"
    last = ax.patches[-1]
    assert last.get_x() + last.get_width() == pytest.approx(model.predict(Q)[3])


def test_keys_an_exposure_and_unused_columns():
    rng = np.random.default_rng(0)
    shop, effects = rng.integers(120, size=1500), rng.normal(size=120)
    X = pd.DataFrame({"shop": [f"s{each}" for each in shop], "x": rng.normal(size=1500)})
    X = X.assign(days=rng.uniform(1, 3, 1500), constant=1)
    y = rng.poisson(X["days"] * np.exp(1 + 0.6 * effects[shop] + 0.3 * X["x"]))
    model = AutoCOBRARegressor(objective="poisson", exposure="days", **FAST).fit(X, y)
    assert ("shop",) in model.neighborhoods_["key"].tolist()
    parts = model.explain(X[:5].drop(columns="constant"), by="column")
    expected = brute_force(model.predict, X[:5], X.iloc[model.usual_rows_])
    np.testing.assert_allclose(by_column(parts), expected, atol=0.02 * model.predict(X).std())
    assert model.feature_importances_[-1] == 0
    np.testing.assert_allclose(totals(model.explain(X[:5])), model.predict(X[:5]))

    before = parts["contribution"].iloc[0]
    parts = model.update(X[:700], 3 * y[:700]).explain(X[:5], by="column")
    np.testing.assert_allclose(totals(parts), model.predict(X[:5]))
    assert parts["contribution"].iloc[0] > 1.3 * before


@pytest.mark.parametrize("classes", [2, 3])
def test_the_probability_of_a_class(classes):
    labels, columns = np.digitize(y, [4, 7][: classes - 1]), ["size", "age", "town"]
    model = AutoCOBRAClassifier(["logistic_regression"], **FAST).fit(X[columns], labels)
    shares, parts = model.predict_proba(Q), model.explain(Q, by="column")
    explained = np.ones(len(Q), int) if classes == 2 else shares.argmax(axis=1)
    np.testing.assert_array_equal(parts.groupby("query")["label"].first(), explained)
    np.testing.assert_allclose(totals(parts), shares[range(len(Q)), explained], atol=1e-12)

    def first(rows):
        return model.predict_proba(rows)[:, 0]

    expected = brute_force(first, Q[columns], X[columns].iloc[model.usual_rows_])
    found = by_column(model.explain(Q, by="column", label="0"))
    np.testing.assert_allclose(found, expected, atol=0.02 * first(X).std())


def test_one_column_gets_all_of_it():
    model = AutoCOBRARegressor(["ridge"], **FAST).fit(X[["size"]].to_numpy()[:30], y[:30])
    parts = model.explain([[0.5], [1.5]], by="column")
    np.testing.assert_allclose(totals(parts), model.predict([[0.5], [1.5]]))
    assert model.feature_importances_.tolist() == [1.0]


def test_what_cannot_be_explained_is_refused(model, predictions):
    with pytest.raises(ValueError, match="kind of explanation"):
        model.explain(Q, by="feature")
    with pytest.raises(ValueError, match="regressor"):
        model.explain(Q, by="column", label=1)
    P, targets, queries = predictions
    classic = GradientCOBRA(bandwidth_list=[1.0]).fit(P, targets, as_predictions=True)
    with pytest.raises(ValueError, match="keeps none"):
        classic.explain(queries, by="column")
    assert not hasattr(AutoCOBRARegressor(), "feature_importances_")
