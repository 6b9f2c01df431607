"""The KFC procedure."""

import dask.array as da
import numpy as np
import oracle
import pandas as pd
import pytest
from conftest import nothing_computed
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import xlogy
from sklearn.cluster import KMeans
from sklearn.datasets import load_breast_cancer, load_wine
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression

import kfc_dask
from kfc_dask import KFCClassifier, KFCProcedure, KFCRegressor
from kfc_dask.arrays.inputs import as_table
from kfc_dask.arrays.sampling import draw_seed
from kfc_dask.components.distances import Divergence
from kfc_dask.fitting.data import FitData
from kfc_dask.fitting.pools import split_rows
from kfc_dask.kfc import clustering
from kfc_dask.kfc.clustering import Clustering, iterate

FORMULAS = {
    "euclidean": lambda x, c: (x - c) ** 2,
    "gkl": lambda x, c: xlogy(x, x / c) - x + c,
    "is": lambda x, c: x / c - np.log(x / c) - 1,
    "logistic": lambda x, c: xlogy(x, x / c) + xlogy(1 - x, (1 - x) / (1 - c)),
}
NAMES = list(FORMULAS)


def regimes(rows, seed=0):
    """Three overlapping clusters in (0, 1), sorted, each with its own linear law."""
    rng = np.random.default_rng(seed)
    cluster = np.arange(rows) * 3 // rows
    X = np.clip(0.25 + 0.4 * np.eye(3)[cluster] + rng.normal(0, 0.09, (rows, 3)), 0.01, 0.99)
    slopes = np.array([[9, -4, 0], [0, -8, 5], [-6, 3, 1]])
    return X, (X * slopes[cluster]).sum(axis=1) + rng.normal(0, 0.05, rows)


X, y = regimes(600)
Q = regimes(90, 1)[0]
LABELS = np.array(["low", "middle", "high"])[np.digitize(y, [-3, 1])]


def table(name, rows, centroids):
    return FORMULAS[name](rows[:, None], centroids).sum(axis=2)


def parts(targets=y, classes=False):
    split = split_rows(FitData(X, targets).opened(), draw_seed(0), every_class=classes)
    return [part.numbers.gather() for part in split]


@pytest.mark.parametrize("name", NAMES)
def test_clusters_follow_the_formulas(name):
    np.testing.assert_allclose(Divergence(name)(X[:, None], Q), table(name, X, Q), rtol=1e-9)
    step = KFCRegressor([name], combiner="mean", tol=0, random_state=0).fit(X, y).kstep_
    training, centroids = X[parts()[0]], step.centroids_[name]
    found = table(name, training, centroids)
    np.testing.assert_array_equal(step.predict(Q)[name], table(name, Q, centroids).argmin(axis=1))
    means = [training[found.argmin(axis=1) == cluster].mean(axis=0) for cluster in range(3)]
    np.testing.assert_allclose(centroids, means)
    assert step.distortions_[name] == pytest.approx(found.min(axis=1).mean())


@given(st.sampled_from(NAMES), st.integers(1, 7), st.integers(0, 99))
def test_distortion_never_rises_and_empty_clusters_are_reseeded(name, count, seed):
    starts = X[np.random.default_rng(seed).integers(3, size=count)]  # with repeats: empty clusters
    clustering = Clustering(Divergence(name), starts, table(name, X, X.mean(axis=0)).mean())
    iterate(as_table(X), [clustering], X.mean(axis=0), X, 100, 0.0)
    assert clustering.history[0] == pytest.approx(table(name, X, starts).min(axis=1).mean())
    assert (np.diff(clustering.history) <= 1e-12).all()
    assert clustering.counts.all()


@pytest.mark.parametrize("passes", [1, 3, 300])
@pytest.mark.parametrize("offset", [0, 1e6])
def test_euclidean_clustering_is_scikit_learns_lloyd(passes, offset):
    data, starts = X + offset, X[:5] + offset
    ours = Clustering(Divergence("euclidean"), starts, data.var(axis=0).sum())
    iterate(as_table(da.from_array(data, 77)), [ours], data.mean(axis=0), data, passes, 0.0)
    theirs = KMeans(5, init=starts, n_init=1, max_iter=passes, tol=0).fit(data)
    np.testing.assert_allclose(ours.centroids - offset, theirs.cluster_centers_ - offset, atol=1e-8)


@pytest.mark.parametrize("scheduler", ["threads", pytest.param("cluster", marks=pytest.mark.slow)])
def test_chunks_change_nothing(scheduler, request, monkeypatch):
    monkeypatch.setattr(clustering, "_SAMPLE_ROWS", 60)
    model = KFCRegressor(NAMES, max_train_rows=40, random_state=0)
    expected = model.fit(X, y).predict(Q)
    assert model.fstep_.train_rows_["gkl"] == [40] * 3
    if scheduler == "cluster":
        request.getfixturevalue("client")
    model.fit(da.from_array(X, (170, 2)), da.from_array(y, 250))
    with nothing_computed():
        queries = da.from_array(Q, 31)
        lazy = model.predict(queries)
        by_steps = model.cstep_.predict(
            model.fstep_.predict(queries, model.kstep_.predict(queries))
        )
    oracle.assert_close(lazy, expected, y)
    oracle.assert_close(by_steps, expected, y)


def test_local_models_are_fitted_on_their_clusters():
    model, (training, _) = KFCRegressor(NAMES, random_state=0).fit(X, y), parts()
    P, clusters = model.prediction_space(Q), model.kstep_.predict(Q)
    for column, (name, labels) in enumerate(model.kstep_.predict(X[training]).items()):
        for cluster in range(3):
            rows, queries = training[labels == cluster], clusters[name] == cluster
            expected = LinearRegression().fit(X[rows], y[rows]).predict(Q[queries])
            np.testing.assert_allclose(P[queries, column], expected)


@pytest.mark.parametrize(
    "combiner", ["gradientcobra", "mixcobra", "mean", "weighted_mean", "stacking_regressor"]
)
def test_regression_combiners(combiner, tmp_path):
    model = KFCRegressor(NAMES, "ridge", combiner, n_clusters=5, random_state=0).fit(X, y)
    rows, step = parts()[1], model.cstep_
    P, targets, queries = model.prediction_space(X[rows]), y[rows], model.prediction_space(Q)

    def mix():
        DX = oracle.distances(Q, X[rows]) * oracle.scale(X[rows], 4, 5)
        DP = oracle.distances(queries, P) * oracle.scale(targets, 4, 50)
        return oracle.weighted_mean(-step.alpha_ * DX - step.beta_ * DP, targets)

    expected = {
        "gradientcobra": lambda: oracle.predict(P, targets, queries, step.bandwidth_),
        "mixcobra": mix,
        "mean": lambda: queries.mean(axis=1),
        "weighted_mean": lambda: queries @ np.linalg.lstsq(P, targets)[0],
        "stacking_regressor": lambda: LinearRegression().fit(P, targets).predict(queries),
    }[combiner]()
    model.save(tmp_path / "model")
    loaded = kfc_dask.load(tmp_path / "model")
    oracle.assert_close(model.predict(Q), expected, y)
    oracle.assert_close(loaded.predict_to_zarr(da.from_array(Q, 40), tmp_path / "out"), expected, y)


@pytest.mark.parametrize(
    "combiner", ["combined_classifier", "majority_vote", "stacking_classifier"]
)
def test_classification_combiners(combiner, tmp_path):
    model = KFCProcedure(NAMES, combiner=combiner, task="classification", random_state=0)
    model.fit(X, LABELS)
    rows, classes = parts(LABELS, True)[1], np.unique(LABELS)
    P, queries = (np.searchsorted(classes, model.prediction_space(at)) for at in (X[rows], Q))
    votes, asked = (np.eye(3)[codes] for codes in (P, queries))
    expected = {
        "combined_classifier": lambda: oracle.weighted_mean(
            -model.cstep_.bandwidth_ * oracle.distances(queries, P, "hamming"),
            1.0 * (LABELS[rows, None] == classes),
        ),
        "majority_vote": lambda: asked.mean(axis=1),
        "stacking_classifier": lambda: (
            LogisticRegression()
            .fit(votes.reshape(len(P), -1), LABELS[rows])
            .predict_proba(asked.reshape(len(Q), -1))
        ),
    }[combiner]()
    model.save(tmp_path)
    for each in (model, kfc_dask.load(tmp_path)):
        np.testing.assert_allclose(each.predict_proba(Q), expected, atol=1e-9)
        np.testing.assert_array_equal(each.predict(Q), classes[expected.argmax(axis=1)])


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("load", [load_breast_cancer, load_wine])
def test_clusters_of_one_class(load):
    inputs, labels = load(return_X_y=True)
    model = KFCClassifier(["euclidean", "gkl"], "logistic_regression", random_state=0)
    assert model.fit(inputs, labels).score(inputs, labels) > 0.85
    assert any(isinstance(m, DummyClassifier) for ms in model.fstep_.models_.values() for m in ms)


def test_a_lone_class_is_in_both_parts():
    labels = np.append(LABELS[:-3], ["lone", "pair", "pair"])
    training, calibration = parts(labels, True)
    assert set(labels[training]) == set(labels[calibration]) == set(labels)
    assert np.intersect1d(training, calibration).tolist() == [597]


@pytest.mark.parametrize("local_model", ["linear_regression", "k_neighbors_regressor", "lasso_cv"])
def test_small_clusters_get_the_global_model(local_model):
    model = KFCRegressor(["euclidean"], local_model, n_clusters=9, random_state=0)
    assert np.isfinite(model.fit(X[::15, :1], y[::15]).prediction_space(Q[:, :1])).all()
    assert 20 in model.fstep_.train_rows_["euclidean"]


def test_zeros_constant_columns_and_rescaling():
    counts = np.column_stack([np.where(X < 0.5, 0, X), np.zeros(600), np.ones(600)])
    for names in (["euclidean", "gkl", "logistic"], None):
        assert KFCRegressor(names, random_state=0).fit(counts, y).score(counts, y) > 0.8
    model = KFCRegressor(["is"], rescale=True, random_state=0).fit(X * 100 - 50, y)
    low, high = X.min(axis=0), X.max(axis=0)
    mapped = [
        0.05 + 0.9 * (np.clip(rows, low, high) - low) / (high - low)
        for rows in (3 * Q - 1, (model.kstep_.centroids_["is"] + 50) / 100)
    ]
    found = model.kstep_.predict((3 * Q - 1) * 100 - 50)["is"]
    np.testing.assert_array_equal(found, table("is", *mapped).argmin(axis=1))


def test_bad_input():
    frame = pd.DataFrame(X, columns=list("abc"))
    fitted = KFCRegressor(["logistic"]).fit(frame, y)
    for message, work in {
        "'gkl' needs .* column 'b' of X has -.*rescale=True": lambda: KFCRegressor(["gkl"]).fit(
            frame.assign(b=-frame["b"]), y
        ),
        "'is' needs values that are above zero": lambda: KFCRegressor(["is"]).fit(X.round(), y),
        "'logistic' needs .* column 'c' of X has 2": lambda: fitted.predict(frame.assign(c=2)),
        "Fewer rows than clusters": lambda: KFCRegressor(n_clusters=9).fit(X[:16], y[:16]),
        "not for regression": lambda: KFCRegressor(combiner="majority_vote").fit(X, y),
        "not for classification": lambda: KFCClassifier(combiner="mean").fit(X, LABELS),
        "must be a classifier": lambda: KFCClassifier(None, LinearRegression()).fit(X, LABELS),
        "'gkl' is listed twice": lambda: KFCRegressor(["gkl", "GKL"]).fit(X, y),
        "Known: euclidean, gkl": lambda: KFCRegressor(["kl"]).fit(X, y),
        "Unknown task": lambda: KFCProcedure(task="ranking").fit(X, y),
        "Unknown kernel": lambda: KFCRegressor(combiner_params={"kernel": "x"}).fit(None, None),
    }.items():
        with pytest.raises(ValueError, match=message):
            work()
