"""Fit modes, base estimators and the exported helpers."""

import logging

import dask.array as da
import dask.dataframe as dd
import numpy as np
import oracle
import pandas as pd
import pytest
from sklearn.dummy import DummyRegressor
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVR
from threadpoolctl import threadpool_info

import kfc_dask
from kfc_dask import GradientCOBRA
from kfc_dask.pool.specs import row_budget


def test_the_default_pool_and_the_fitted_attributes(friedman):
    X, y = friedman
    model = GradientCOBRA(random_state=0).fit(X, y)
    names = "LinearRegression RidgeCV LassoCV KNeighborsRegressor RandomForestRegressor SVR"
    assert [type(estimator).__name__ for estimator in model.estimators_] == names.split()
    P = np.column_stack([estimator.predict(model.X_l_) for estimator in model.estimators_])
    c = oracle.scale(y, 6)
    np.testing.assert_allclose(model._load_predictions(model.X_l_), P)
    np.testing.assert_allclose(model.Y_l_norm_, c * P)
    assert (model.normalize_constant_, model.as_predictions_) == (pytest.approx(c), False)
    assert model.global_mean_ == pytest.approx(model.y_l_.mean())
    D = oracle.distances(c * P, c * P)
    np.testing.assert_allclose(model.distance_matrix_, D, atol=1e-12)
    weights = model.kernel_(model.adapter_.transform(model.distance_.matrix(c * P, c * P)))
    np.testing.assert_allclose(weights, np.exp(-model.bandwidth_ * D), atol=1e-12)
    expected = oracle.weighted_mean(-model.bandwidth_ * D, model.y_l_)
    oracle.assert_close(model.predict(model.X_l_), expected, y)
    np.testing.assert_array_equal(
        GradientCOBRA(random_state=0).fit(X, y).predict(X), model.predict(X)
    )


@pytest.mark.parametrize(("ratio", "overlap"), [(0.5, 0), (0.3, 0.2), (0.5, 1.0)])
def test_the_split(ratio, overlap):
    y = np.arange(333.0)
    model = GradientCOBRA(["ridge"], random_state=1)
    model.fit(y[:, None], y, split_ratio=ratio, overlap=overlap)
    assert len(model.y_k_) == int(333 * (ratio + overlap / 2))
    assert len(model.y_l_) == 333 - int(333 * (ratio - overlap / 2))
    np.testing.assert_array_equal(np.union1d(model.y_k_, model.y_l_), y)
    assert (np.diff(model.y_l_) > 0).all()
    np.testing.assert_array_equal(model.X_l_[:, 0], model.y_l_)
    context = kfc_dask.resolve_training_context(
        da.from_array(y[:, None], 50), y, split_ratio=ratio, overlap=overlap, random_state=1
    )
    np.testing.assert_array_equal(context.X_k.compute(), model.X_k_)
    np.testing.assert_array_equal(context.y_l, model.y_l_)


def test_given_calibration_rows_and_a_refit_on_predictions(friedman):
    X, y = friedman
    model = GradientCOBRA(["ridge"], norm_constant=7).fit(X[:300], y[:300], X[300:], 2 * y[300:])
    np.testing.assert_allclose(model.estimators_[0].coef_, Ridge().fit(X[:300], y[:300]).coef_)
    np.testing.assert_array_equal(model.y_l_, 2 * y[300:])
    assert model.normalize_constant_ == pytest.approx(oracle.scale(y[:300], 1, 7))
    model.fit(X, y, as_predictions=True)
    assert not hasattr(model, "estimators_")
    assert model.X_k_ is None


def test_the_calibration_cap_samples_the_whole_file():
    y = np.arange(5000.0)
    model = GradientCOBRA(max_calibration_rows=400, random_state=0)
    kept = model.fit(y[:, None], y, as_predictions=True).y_l_
    assert len(kept) == 400
    assert np.histogram(kept, 4, (0, 5000))[0].min() > 70


def test_specs_are_cloned_seeded_and_configured(friedman):
    X, y = friedman
    forest, frozen = RandomForestRegressor(3), FrozenEstimator(Ridge().fit(X, -y))
    specs = [
        forest,
        frozen,
        ("Ridge", {"alpha": 5}),
        "mean_regressor",
        RandomForestRegressor(2, random_state=9),
    ]
    model = GradientCOBRA(specs, estimators_params={"random_forest_regressor": {"max_depth": 2}})
    fitted = model.fit(X, y).estimators_
    assert not hasattr(forest, "estimators_")
    assert (forest.random_state, forest.max_depth) == (None, None)
    assert (type(fitted[0].random_state), fitted[0].max_depth) == (int, 2)
    assert (fitted[2].alpha, fitted[4].random_state) == (5, 9)
    np.testing.assert_array_equal(model.prediction_space(X)[:, 1], frozen.predict(X))
    assert list(model.train_rows_.values()) == [200, 0, 200, 200, 200]


@pytest.mark.parametrize(
    ("estimator", "width", "rows"),
    [
        (make_pipeline(StandardScaler(), SVR()), 5, 5_000),
        (RandomForestRegressor(), 5, 10_000),
        (Ridge(), 5, 1_000_000),
        (Ridge(), 1000, 16_000),
    ],
)
def test_automatic_budgets(estimator, width, rows):
    assert row_budget(estimator, "auto", 10**9, width) == rows


def test_a_budget_that_bites_is_reported(friedman, caplog):
    model = GradientCOBRA(
        ["k_neighbors_regressor", "ridge"], max_train_rows={"k_neighbors_regressor": 30}
    )
    with caplog.at_level(logging.INFO, "kfc_dask"):
        model.fit(*friedman)
    assert model.train_rows_ == {"k_neighbors_regressor": 30, "ridge": 200}
    assert model.estimators_[0].n_samples_fit_ == 30
    assert "k_neighbors_regressor on 30 of 200 rows" in caplog.text


def test_frames_reach_the_estimators_whole():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"kind": np.sort(rng.choice(list("abc"), 600)), "size": rng.random(600)})
    y = frame["kind"].map({"a": 0.0, "b": 9.0, "c": 4.0}) + frame["size"]
    frame.loc[::7, "size"] = np.nan
    lazy = dd.from_pandas(frame, 4).astype({"kind": "category"})
    model = GradientCOBRA([HistGradientBoostingRegressor(max_iter=30)], random_state=0).fit(lazy, y)
    assert model.estimators_[0].is_categorical_.tolist() == [True, False]
    assert model.score(lazy, y) > 0.99


class ThreadCounter(DummyRegressor):
    def predict(self, X):
        return np.full(len(X), max(pool["num_threads"] for pool in threadpool_info()))


def test_base_estimators_get_one_thread_and_give_the_others_back(friedman):
    X, y = friedman
    before = threadpool_info()
    model = GradientCOBRA([ThreadCounter()], query_chunk=50).fit(X, y)
    assert (model.prediction_space(da.from_array(X)).compute() == 1).all()
    assert threadpool_info() == before


@pytest.mark.parametrize("wrap", [np.asarray, lambda a: da.from_array(a, 70)])
def test_helpers(friedman, wrap):
    X, y = friedman
    fitted = kfc_dask.fit_estimators(wrap(X), wrap(y), {"ridge": {"alpha": 3}}, ["ridge", "svr"], 2)
    P = kfc_dask.predict_estimators(wrap(X), fitted, n_jobs=1)
    D = kfc_dask.pairwise_distances(wrap(X), X[:50], "minkowski", p=4, chunks=(90, 20))
    assert type(P) is type(D) is type(wrap(X))
    expected = [Ridge(3).fit(X, y).predict(X), SVR().fit(X, y).predict(X)]
    np.testing.assert_allclose(P, np.transpose(expected))
    np.testing.assert_allclose(D, oracle.distances(X, X[:50], "minkowski", 4), rtol=1e-12)
    assert kfc_dask.compute_normalization_constant(wrap(y), None, 30, 3) == oracle.scale(y, 3)
    assert kfc_dask.compute_normalization_constant(wrap(X), 5, M=2) == oracle.scale(X, 2, 5)
