"""Sample weights and class weights, against the dense oracle and against copies of rows."""

import dask.array as da
import numpy as np
import oracle
import pytest
import sklearn
from conftest import noisy_labels, noisy_predictions
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, GroupKFold, PredefinedSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import kfc_dask
from kfc_dask import (
    AutoCOBRAClassifier,
    AutoCOBRARegressor,
    CombinedClassifier,
    GradientCOBRA,
    KernelSmoother,
    KFCClassifier,
    KFCRegressor,
    MixCOBRARegressor,
    SuperLearner,
    compare_with_base_models,
)

READY = {"as_predictions": True}


def log_weights(P, y, Q, h, weights, kernel=("rbf", {})):
    c = oracle.scale(y, P.shape[1])
    return oracle.log_weights(h * oracle.distances(c * Q, c * P), kernel[0], **kernel[1]) + np.log(
        weights
    )


@given(st.integers(0, 99), st.sampled_from(oracle.KERNELS[:6]), st.integers(9, 200), st.booleans())
def test_every_result_is_the_oracles(seed, kernel, chunk, lazy):
    (P, y), Q = noisy_predictions(150, seed=seed), noisy_predictions(40, seed=seed + 1)[0]
    w = np.random.default_rng(seed).lognormal(0, 2, 150) * (np.arange(150) % 7 > 0)
    options = {"kernel": kernel[0], "kernel_params": kernel[1], "calibration_chunk": chunk}
    model = GradientCOBRA(bandwidth_list=[2.0], query_chunk=chunk, **options)
    model.fit(
        da.from_array(P, 60) if lazy else P,
        y,
        sample_weight=da.from_array(w, 45) if lazy else w,
        **READY,
    )
    kept = w > 0
    logs = log_weights(P[kept], y[kept], Q, 2.0, w[kept], kernel)
    shares = np.exp(logs) / np.exp(logs).sum(axis=1, keepdims=True)
    oracle.assert_close(model.predict(Q), shares @ y[kept], y)
    assert model.global_mean_ == pytest.approx(np.average(y, weights=w))
    np.testing.assert_allclose(model.support(Q), 1 / (shares**2).sum(axis=1), rtol=1e-9)
    rows, found = model.neighbors(Q, 3)
    places = np.searchsorted(np.flatnonzero(kept), rows)
    np.testing.assert_allclose(found, np.take_along_axis(shares, places, 1), rtol=1e-9)
    np.testing.assert_allclose(model.kernel_weights(Q), np.exp(logs) / w[kept].mean(), rtol=1e-9)


@pytest.mark.filterwarnings("ignore:.*near-duplicate")
@pytest.mark.parametrize(
    "kind, options",
    [
        (GradientCOBRA, {"bandwidth_list": [0.5, 1, 2, 4]}),
        (GradientCOBRA, {"bandwidth_list": [0.5, 1, 2], "loss": lambda y, guess: abs(y - guess)}),
        (MixCOBRARegressor, {"alpha_list": [0, 1], "beta_list": [1, 3]}),
        (KernelSmoother, {"bandwidth_list": [1, 3, 9]}),
        (CombinedClassifier, {"bandwidth_list": [1, 3, 9]}),
    ],
)
def test_a_weight_is_that_many_copies(kind, options):
    make = noisy_labels if kind is CombinedClassifier else noisy_predictions
    (P, y), Q, rng = make(200), make(50, seed=1)[0], np.random.default_rng(0)
    w, folds, mode = (
        rng.integers(4, size=200),
        np.arange(200) % 3,
        {} if kind is KernelSmoother else READY,
    )
    ours = kind(cv=PredefinedSplit(folds[w > 0]), **options).fit(
        P, y, sample_weight=1e6 * w, **mode
    )
    copies = kind(cv=PredefinedSplit(folds.repeat(w)), **options)
    copies.fit(P.repeat(w, axis=0), y.repeat(w), **mode)
    scores = (each.optimization_outputs_["history"]["score"] for each in (ours, copies))
    np.testing.assert_allclose(*scores, rtol=1e-4)
    method = "predict_proba" if kind is CombinedClassifier else "predict"
    np.testing.assert_allclose(getattr(ours, method)(Q), getattr(copies, method)(Q), rtol=1e-9)


def test_the_tree_keeps_its_promise_with_weights():
    (P, y), Q = noisy_predictions(20_000, 2), noisy_predictions(500, 2, seed=1)[0]
    w = np.random.default_rng(0).lognormal(0, 1.5, len(y))
    model = GradientCOBRA(algorithm="tree", bandwidth_list=[2.0], random_state=0)
    model.fit(P, y, sample_weight=w, **READY)
    errors = model.predict(Q) - oracle.weighted_mean(log_weights(P, y, Q, 2.0, w), y)
    assert model.algorithm_ == "tree"
    assert 0 < np.sqrt((errors**2).mean()) < 0.01 * np.sqrt(model.optimization_outputs_["score"])


@pytest.fixture(scope="module")
def two_laws():
    """Half of the rows follow the opposite law, and hardly count."""
    rng = np.random.default_rng(0)
    X, heavy = rng.uniform(-1, 1, (1200, 2)), rng.random(1200) < 0.5
    law = 3 * X[:, 0] + np.abs(X[:, 1])
    return X, np.where(heavy, law, -law) + rng.normal(0, 0.1, 1200), np.where(heavy, 1, 1e-5), law


@pytest.mark.parametrize(
    "model",
    [
        GradientCOBRA(["ridge", make_pipeline(StandardScaler(), Ridge())], cross_fit=3),
        GradientCOBRA(["ridge"], aggregator="residual_mean"),
        MixCOBRARegressor(["ridge"], aggregator="residual_mean", metric="diagonal"),
        KernelSmoother(metric="full"),
        AutoCOBRARegressor(effort="fast"),
        SuperLearner(["ridge", "mean_regressor"], n_fold=3),
        SuperLearner(["ridge"], meta_learners=["mean_regressor", "ridge"], n_fold=3),
        KFCRegressor(["euclidean"], n_init=2),
        KFCRegressor(["euclidean"], combiner="weighted_mean", n_init=2),
        KFCRegressor(["euclidean"], combiner="stacking_regressor", n_init=2),
    ],
    ids=lambda model: type(model).__name__,
)
def test_weights_reach_every_stage(model, two_laws):
    X, y, w, law = two_laws
    model.set_params(random_state=0).fit(X, y, sample_weight=w)
    assert np.sqrt(np.mean((model.predict(X) - law) ** 2)) < 0.35  # 1.8 without the weights
    if hasattr(model, "predict_interval"):
        rng = np.random.default_rng(1)
        Q = rng.uniform(-1, 1, (1000, 2))
        truth = 3 * Q[:, 0] + np.abs(Q[:, 1]) + rng.normal(0, 0.1, 1000)
        low, high = model.predict_interval(Q).T
        assert 0.84 < np.mean((low <= truth) & (truth <= high)) < 0.96
    scores = compare_with_base_models(model, X, y, sample_weight=w)
    expected = np.sqrt(np.average((model.predict(X) - y) ** 2, weights=w))
    assert scores["rmse"].iloc[-1] == pytest.approx(expected)


def test_weighted_centroids():
    X, w = np.array([[0.0], [1], [10], [11]] * 50), np.array([3, 1, 1, 3] * 50)
    model = KFCRegressor(["euclidean"], n_clusters=2, random_state=0).fit(
        X, X[:, 0], sample_weight=w
    )
    assert np.sort(model.kstep_.centroids_["euclidean"][:, 0]) == pytest.approx(
        [0.25, 10.75], abs=0.1
    )
    assert model.kstep_.counts_["euclidean"].sum() == 100


@pytest.mark.parametrize(
    "model",
    [CombinedClassifier(["logistic_regression"]), AutoCOBRAClassifier(), KFCClassifier(n_init=1)],
    ids=lambda model: type(model).__name__,
)
@pytest.mark.slow
def test_class_weights_are_sample_weights(model):
    X = np.random.default_rng(0).normal(size=(500, 2))
    y = np.where(X[:, 0] + np.random.default_rng(1).normal(size=500) > 1.5, "rare", "common")
    balanced = sklearn.clone(model).set_params(class_weight="balanced", random_state=0).fit(X, y)
    w = sklearn.utils.compute_sample_weight("balanced", y)
    model.set_params(random_state=0).fit(X, y, sample_weight=w)
    np.testing.assert_allclose(balanced.predict_proba(X), model.predict_proba(X), atol=1e-4)
    assert balanced.predict_proba(X)[:, 1].mean() > 2 * np.mean(y == "rare")


def test_a_member_without_weights_is_named(friedman):
    with pytest.warns(UserWarning, match=r"no sample_weight.*: 'k_neighbors_regressor'\.$"):
        GradientCOBRA(["ridge", "k_neighbors_regressor"]).fit(*friedman, sample_weight=range(400))


def test_rows_of_weight_zero_are_absent_and_keep_the_others_numbers(friedman):
    X, y = friedman
    w = np.arange(400) >= 100
    ours = GradientCOBRA(["ridge"], random_state=0).fit(X, np.where(w, y, np.nan), sample_weight=w)
    without = GradientCOBRA(["ridge"], random_state=0).fit(X[100:], y[100:])
    np.testing.assert_array_equal(ours.predict(X), without.predict(X))
    np.testing.assert_array_equal(ours.row_numbers_, without.row_numbers_ + 100)


def test_weights_go_on_from_X_to_X_l(friedman):
    (X, y), w = friedman, np.arange(1.0, 401)
    model = GradientCOBRA(["ridge"]).fit(X[:150], y[:150], X[150:], y[150:], sample_weight=w)
    assert model.global_mean_ == pytest.approx(np.average(y[150:], weights=w[150:]))
    expected = Ridge().fit(X[:150], y[:150], w[:150] / w.mean())
    np.testing.assert_allclose(model.estimators_[0].coef_, expected.coef_)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"sample_weight": np.ones(399)}, "sample_weight has 399 values, and needs 400"),
        ({"sample_weight": np.r_[np.ones(399), -1]}, "negative sample_weight, first at row 399"),
        ({"sample_weight": np.r_[1, np.nan, np.ones(398)]}, "NaN in sample_weight, first at row 1"),
        ({"sample_weight": np.r_[np.inf, np.ones(399)]}, "infinity in sample_weight"),
        ({"sample_weight": np.zeros(400)}, "Every weight is zero"),
        ({"sample_weight": ["heavy"] * 400}, "Expected numbers in sample_weight"),
        ({"groups": range(401)}, "groups has 401 values"),
        ({"groups": ["a"] * 7 + [None] * 393}, "missing label in groups, first at row 7"),
        ({"groups": np.arange(400) % 6}, "Too few groups for the folds"),
        ({"groups": np.zeros(400)}, "Too few groups to split: 1"),
        ({"row_ids": range(3)}, "row_ids has 3 values"),
    ],
)
def test_bad_columns_are_refused_before_any_member_is_fitted(
    arguments, message, friedman, monkeypatch
):
    model = GradientCOBRA(["ridge"]).fit(*friedman)
    before = model.predict(friedman[0])
    monkeypatch.setattr(Ridge, "fit", None)
    with pytest.raises(ValueError, match=message):
        model.fit(*friedman, **arguments)
    np.testing.assert_array_equal(model.predict(friedman[0]), before)


def test_routing_through_a_pipeline_in_a_search(two_laws):
    X, y, w, _ = two_laws
    given = {"sample_weight": w, "groups": np.arange(len(y)) // 10}
    with sklearn.config_context(enable_metadata_routing=True):
        ours = GradientCOBRA([make_pipeline(StandardScaler(), Ridge())], random_state=0)
        ours.set_fit_request(sample_weight=True, groups=True).set_score_request(sample_weight=True)
        pipeline = make_pipeline(StandardScaler().set_fit_request(sample_weight=False), ours)
        search = GridSearchCV(pipeline, {"gradientcobra__n_cv": [3]}, cv=GroupKFold(2))
        search.fit(X, y, **given)
    direct = (
        sklearn.clone(ours)
        .set_params(n_cv=3)
        .fit(scaled := StandardScaler().fit_transform(X), y, **given)
    )
    np.testing.assert_allclose(search.predict(X), direct.predict(scaled))
    assert search.best_score_ > 0.9


@pytest.mark.slow
def test_on_a_cluster_and_through_storage(client, two_laws, tmp_path):
    X, y, w, _ = two_laws
    groups, ids = np.arange(len(y)) // 7, np.char.add("row ", np.arange(len(y)).astype(str))
    given = {"sample_weight": w, "groups": groups, "row_ids": ids}
    model = GradientCOBRA(["ridge"], cross_fit=3, random_state=0, store=tmp_path / "store")
    lazy = {name: da.from_array(values, 333) for name, values in given.items()}
    sklearn.clone(model).fit(da.from_array(X, (500, 2)), y, **lazy).save(tmp_path / "model")
    loaded = kfc_dask.load(tmp_path / "model")
    np.testing.assert_allclose(
        loaded.predict_interval(X), model.fit(X, y, **given).predict_interval(X)
    )
    assert np.asarray(loaded.row_ids_).tolist() == ids.tolist()
