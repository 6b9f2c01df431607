"""The rows behind an Auto model's answers, for keyed neighbourhoods and under a learned metric."""

import copy

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from conftest import nothing_computed
from test_reasons import totals

import kfc_dask
from kfc_dask import AutoCOBRAClassifier, AutoCOBRARegressor

FAST = {"effort": "fast", "random_state": 0}


def sales(rows, seed=0):
    """Each shop's level drifts with the day. Some days are missing."""
    rng, phase = np.random.default_rng(seed), np.random.default_rng(9).uniform(0, 7, 30)
    shop, day = rng.integers(30, size=rows), rng.integers(60, size=rows)
    X = pd.DataFrame({"shop": [f"s{each}" for each in shop], "day": 1.0 * day})
    X["price"] = rng.normal(size=rows)
    y = X["price"] + 3 * np.sin(phase[shop] + day / 6) + 0.3 * rng.normal(size=rows)
    X.loc[::50, "day"] = np.nan
    return X, y.to_numpy()


X, y = sales(1500)
WEIGHTS = np.random.default_rng(0).uniform(0.5, 2, len(y))
Q = sales(24, seed=1)[0]
Q.loc[3, "shop"] = "a new shop"


@pytest.fixture(scope="module")
def keyed():
    model = AutoCOBRARegressor(["ridge"], columns={"day": "number"}, **FAST)
    return model.fit(X, y, sample_weight=WEIGHTS)


def waves(rows=400):
    X = np.random.default_rng(0).random((rows, 3))
    return X, X[:, 0] + np.sin(9 * (X[:, 1] + X[:, 2]))


@pytest.fixture(scope="module")
def metric():
    return AutoCOBRARegressor(["ridge", "lasso"], metric="full", **FAST).fit(*waves())


def dense_distances(neighborhood, queries=Q, rows=X):
    distances = np.zeros((len(queries), len(rows)))
    if pd.notna(axis := neighborhood["axis"]):
        a, b = queries[axis].to_numpy()[:, None], rows[axis].to_numpy()
        distances = np.where(np.isnan(a) & np.isnan(b), 0, np.abs(a - b))
    for name in neighborhood["key"]:
        a, b = queries[name].fillna(-1).to_numpy()[:, None], rows[name].fillna(-1).to_numpy()
        distances[a != b] = np.inf
    return np.nan_to_num(distances, nan=np.inf, posinf=np.inf)


def dense_weights(neighborhood):
    width = np.nan_to_num(neighborhood["width"], nan=1.0)
    return np.exp(-dense_distances(neighborhood) / width) * WEIGHTS / WEIGHTS.mean()


def test_the_keyed_neighborhood_of_largest_gain_matches_dense_sums(keyed):
    best = keyed.neighborhoods_.nlargest(1, "gain").iloc[0]
    assert (best["key"], best["axis"]) == (("shop",), "day")
    distances, weights = dense_distances(best), dense_weights(best)
    mass, lazy = np.maximum(weights.sum(axis=1), 1e-99), dd.from_pandas(Q, 2)
    np.testing.assert_allclose(keyed.distances(Q, chunks=(7, 400)), distances)
    np.testing.assert_allclose(keyed.kernel_weights(Q), weights)
    support = mass**2 / np.maximum((weights**2).sum(axis=1), 1e-99)
    np.testing.assert_allclose(keyed.support(lazy), support, rtol=1e-5, atol=1e-9)
    np.testing.assert_allclose(keyed.predict_frame(Q, support=True)["support"], keyed.support(Q))

    indices, shares = keyed.neighbors(Q, 70)
    found = np.where(indices >= 0, np.take_along_axis(distances, indices, 1), np.inf)
    np.testing.assert_allclose(found, np.sort(distances, axis=1)[:, :70])
    expected = np.take_along_axis(weights, indices, 1) / mass[:, None] * (indices >= 0)
    np.testing.assert_allclose(shares, expected, rtol=1e-5, atol=1e-12)
    assert (indices[3] == -1).all()


def test_each_keyed_neighborhood_lists_its_own_rows(keyed):
    parts = keyed.explain(Q, k=4)
    np.testing.assert_allclose(totals(parts), keyed.predict(Q))
    rows = parts[parts["part"] == "neighbor"]
    np.testing.assert_array_equal(rows["target"], y[rows["name"].astype(int)])
    names = [name for name in parts["neighborhood"].unique() if name not in ("", "their mix")]
    residuals = keyed.model_.calibration.rows.gather().base[:, 0] - y
    for name, (_, neighborhood) in zip(names, keyed.neighborhoods_.iterrows(), strict=True):
        own, weights = rows[rows["neighborhood"] == name], dense_weights(neighborhood)
        at = own["query"].to_numpy(), own["name"].to_numpy(int)
        expected = weights[at] / weights.sum(axis=1)[at[0]]
        np.testing.assert_allclose(own["share"], expected, rtol=1e-5, atol=1e-12)
        # Within a query, the rows contribute in proportion to their weighted residuals.
        ratios = (own["contribution"] / (weights[at] * -residuals[at[1]])).groupby(own["query"])
        np.testing.assert_allclose(ratios.min(), ratios.max(), rtol=1e-3, atol=1e-9)
        assert ratios.min().min() >= 0
    assert rows["contribution"].abs().max() > 0.3


def test_an_empty_neighborhood_says_why(keyed):
    parts = keyed.explain(Q[3:4]).query("neighborhood.str.startswith('same shop, within')")
    assert set(parts["part"]) == {"others"}
    assert set(parts["note"]) == {"No row with this shop is near in day."}


def test_a_model_without_corrections_says_so_and_shows_an_update():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 2))
    y = X @ [1, 2] + rng.normal(size=200)
    model = AutoCOBRARegressor(["ridge"], **FAST).fit(X[:100], y[:100])
    assert model.neighborhoods_.empty
    assert "no local correction" in model.explain(X[:1])["note"].iloc[-1]
    np.testing.assert_allclose(model.support(X[:2]), 100)
    parts = model.update(X[100:], y[100:] + 6).explain(X[:1])
    assert "Updates have moved" in parts["note"].iloc[-1]
    assert parts["contribution"].iloc[-1] == pytest.approx(3, abs=0.4)
    np.testing.assert_allclose(totals(parts), model.predict(X[:1]))


def test_stored_and_updated_rows_with_ids_on_a_cluster(keyed, client, tmp_path):
    model, (new, targets) = copy.deepcopy(keyed), sales(100, seed=2)
    model.update(new, targets, row_ids=[f"sale {each}" for each in range(100)])
    expected = model.explain(new[:20], k=3)
    assert expected["name"].str.startswith("sale").any()
    np.testing.assert_allclose(totals(expected), model.predict(new[:20]))
    model.save(tmp_path)
    stored = kfc_dask.load(tmp_path)
    found = stored.explain(dd.from_pandas(new[:20], 2), k=3).compute()
    pd.testing.assert_frame_equal(found, expected, atol=1e-5)


def test_rows_under_a_learned_metric_match_the_kernel_weights(metric):
    X, y = waves()
    queries = X[:20] + 0.01
    weights, (indices, shares) = metric.kernel_weights(queries).compute(), metric.neighbors(queries)
    distances = metric.distances(queries).compute()
    np.testing.assert_allclose(weights, np.exp(-metric.bandwidth_ * distances), atol=1e-5)
    np.testing.assert_array_equal(indices, np.argsort(distances, axis=1)[:, :10])
    mass = weights.sum(axis=1)
    expected = np.take_along_axis(weights, indices, 1) / mass[:, None]
    np.testing.assert_allclose(shares, expected, atol=1e-5)
    np.testing.assert_allclose(metric.support(queries), mass**2 / (weights**2).sum(axis=1), 1e-4)

    with nothing_computed():
        parts = metric.explain(da.from_array(queries, 8))
    parts = parts.compute()
    np.testing.assert_allclose(totals(parts), metric.predict(queries))
    assert parts.loc[parts["part"] == "member", "name"].tolist()[:2] == ["ridge", "lasso"]
    rows = parts.query("part == 'neighbor' and neighborhood == 'learned metric'")
    np.testing.assert_array_equal(rows["name"].astype(int), indices.ravel())
    np.testing.assert_array_equal(rows["target"], y[indices.ravel()])


@pytest.mark.parametrize("name", ["keyed", "metric"])
def test_chunks_can_be_tuned(name, request):
    model, queries = request.getfixturevalue(name), {"keyed": X, "metric": waves()[0]}[name]
    found = kfc_dask.tune_chunks(model, queries, query_chunks=[200], time_budget=0.1)
    assert found.best["query_chunk"] == 200
    assert found.seconds > 0


@pytest.mark.parametrize("classes", [2, 3])
def test_a_classifier_explains_any_class(classes):
    labels = np.array(["low", "high", "top"])[np.digitize(y, [0, 2][: classes - 1])]
    model = AutoCOBRAClassifier(["logistic_regression"], metric="diagonal", **FAST)
    model.fit(X[:700], labels[:700])
    shares, parts = model.predict_proba(Q), model.explain(Q, k=700)
    np.testing.assert_allclose(totals(parts), shares.max(axis=1))
    np.testing.assert_array_equal(parts.groupby("query")["label"].first(), model.predict(Q))
    stacked = model.stack_(model.prediction_space(Q))[np.arange(len(Q)), shares.argmax(axis=1)]
    np.testing.assert_allclose(totals(parts[parts["neighborhood"] == ""]), stacked)
    rows = parts[parts["part"] == "neighbor"]
    assert (rows["target"] == labels[rows["name"].astype(int)]).all()
    # With every row listed, nothing is left for the others.
    others = parts[(parts["part"] == "others") & (parts["neighborhood"] != "their mix")]
    np.testing.assert_allclose(others["contribution"], 0, atol=1e-5)
    np.testing.assert_allclose(totals(model.explain(Q, label="high")), shares[:, 0])
    with pytest.raises(ValueError, match="one of the classes"):
        model.explain(Q, label="middle")
