"""The combined classifier against dense formulas."""

import dask.array as da
import numpy as np
import oracle
import pandas as pd
import pytest
from conftest import noisy_labels, nothing_computed
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_iris

from kfc_dask import CombinedClassifier
from kfc_dask.engines import exact

P, y = noisy_labels(300)
Q = noisy_labels(60, seed=1)[0]
NAMES = np.array(["ant", "bumblebee", "cat"])
LOSSES = {
    "brier": lambda truth, shares: ((truth - shares) ** 2).sum(axis=1).mean(),
    "log_loss": lambda truth, shares: -np.log((truth * shares).sum(axis=1)).mean(),
    "zero_one": lambda truth, shares: (truth.argmax(1) != shares.round(12).argmax(1)).mean(),
    "hinge": lambda truth, shares: (1 - ((2 * truth - 1) * shares).sum(axis=1)).mean(),
}


def shares(points, labels, queries, h, distance=("hamming", {}), kernel=("rbf", {})):
    u = h * oracle.distances(1.0 * queries, 1.0 * points, distance[0], **distance[1])
    logs = oracle.log_weights(u, kernel[0], **kernel[1])
    return oracle.weighted_mean(logs, 1.0 * (labels[:, None] == np.unique(labels)))


def fitted(points=P, labels=y, **options):
    return CombinedClassifier(random_state=0, **options).fit(points, labels, as_predictions=True)


@pytest.fixture(params=["patterns", "rows"])
def either_way(request, monkeypatch):
    if request.param == "rows":
        monkeypatch.setattr(exact, "_MOST_BYTES", 0)
    return request.param


@pytest.mark.parametrize("distance", oracle.DISTANCES, ids=str)
def test_every_distance_and_kernel(distance, either_way):
    for kernel in oracle.KERNELS:
        model = fitted(
            bandwidth_list=[1.37],
            distance=distance[0],
            distance_params=distance[1],
            kernel=kernel[0],
            kernel_params=kernel[1],
        )
        assert isinstance(model.model_.smoother.engine, exact.PatternEngine) != (
            either_way == "rows"
        )
        expected = shares(P, y, Q, 1.37, distance, kernel)
        np.testing.assert_allclose(model.predict_proba(Q), expected, atol=1e-9)
        np.testing.assert_array_equal(model.predict(Q), expected.round(12).argmax(axis=1))


@pytest.mark.parametrize("loss", LOSSES)
def test_scores_for_every_loss(loss, either_way):
    points, labels = noisy_labels(300, classes=2 if loss == "hinge" else 3)
    grid = np.geomspace(0.5, 20, 9)
    model = fitted(points, labels, bandwidth_list=grid, loss=loss, calibration_chunk=110)
    D, truth = oracle.distances(points, points, "hamming"), np.eye(labels.max() + 1)[labels]
    expected = [oracle.cv_score(-h * D, truth, model.cv_folds_, LOSSES[loss]) for h in grid]
    scores = model.optimization_outputs_["history"]["score"]
    np.testing.assert_allclose(scores, expected, rtol=1e-9 if either_way == "patterns" else 1e-4)


def test_an_own_loss_gets_codes_and_shares():
    own = fitted(loss=lambda codes, shares: ((np.eye(3)[codes] - shares) ** 2).sum(axis=1))
    assert own.optimization_outputs_["score"] == pytest.approx(
        fitted().optimization_outputs_["score"], rel=1e-3
    )


@given(st.integers(20, 300), st.integers(9, 60), st.integers(30, 300))
def test_any_chunking(chunk, query_chunk, calibration_chunk):
    model = fitted(
        da.from_array(NAMES[P], (chunk, 3)),
        da.from_array(NAMES[y], 41),
        query_chunk=query_chunk,
        calibration_chunk=calibration_chunk,
    )
    with nothing_computed():
        lazy = model.predict_proba(da.from_array(NAMES[Q], chunk))
    np.testing.assert_allclose(lazy, shares(P, y, Q, fitted().bandwidth_), atol=1e-9)


@pytest.mark.slow
def test_on_a_cluster(client):
    model = fitted(da.from_array(P, 70), da.from_array(y, 90))
    np.testing.assert_allclose(model.predict_proba(Q), shares(P, y, Q, model.bandwidth_), atol=1e-9)


@pytest.mark.parametrize(
    "names",
    [NAMES, NAMES.astype(object), np.array([-7, 3, 100], np.int8), 2**60 + np.arange(3)],
    ids=["text", "objects", "sparse", "huge"],
)
def test_any_labels(names):
    model, plain = fitted(names[P], names[y]), fitted()
    assert model.predict(names[Q]).dtype == model.classes_.dtype == names.dtype
    np.testing.assert_array_equal(model.predict(names[Q]), names[plain.predict(Q)])
    np.testing.assert_array_equal(model.y_l_, names[y])
    np.testing.assert_array_equal(model.pred_l_, names[P] if names.dtype == np.int8 else P)
    np.testing.assert_array_equal(model.prediction_space(names[Q]), names[Q])


def test_bool_and_categorical_labels():
    assert fitted(P > 0, y > 0).predict(Q > 0).dtype == bool
    frame = pd.DataFrame(NAMES[P], columns=list("abcd")).astype("category")
    model = fitted(frame, pd.Series(NAMES[y], dtype="category"))
    np.testing.assert_array_equal(model.predict(frame), NAMES[fitted().predict(P)])


def test_labels_that_are_no_class():
    names = np.append(NAMES, ["unsure", "never seen"])
    points, queries = (
        np.where(np.arange(300)[:, None] % 7, P, 3),
        np.where(Q == 2, 4, Q + (Q == 0) * 3),
    )
    model = fitted(names[points], names[y], bandwidth_list=[4])
    np.testing.assert_allclose(model.predict_proba(names[queries]), shares(points, y, queries, 4))


def test_ties_and_the_fallback():
    points, labels = [[0, 0], [0, 0], [1, 1], [1, 1], [1, 1]], ["b", "a", "c", "c", "b"]
    model = fitted(points, labels, bandwidth_list=[3], kernel="naive")
    assert model.global_majority_class_ == "b"
    assert model.predict([[0, 0], [5, 5]]).tolist() == ["a", "b"]
    np.testing.assert_allclose(model.predict_proba([[5, 5]]), [[0.2, 0.4, 0.4]])


def test_rare_classes_in_a_sorted_file():
    X, labels = load_iris(return_X_y=True)
    labels = np.append(NAMES[labels[:-1]], "lone")
    for seed in range(4):
        model = CombinedClassifier(random_state=seed, max_train_rows=20).fit(X, labels)
        assert model.classes_.tolist() == [*NAMES, "lone"]
        assert model.score(X, labels) > 0.8
    model = CombinedClassifier().fit(X[:100], labels[:100], X[::2], labels[::2])
    assert model.classes_.tolist() == NAMES.tolist()
    assert model.predict_proba(X).shape == (150, 3)


def test_probabilities_as_the_space():
    X, labels = load_iris(return_X_y=True)
    model = CombinedClassifier(["logistic_regression", "svc"], response="predict_proba")
    model.fit(X[50:], NAMES[labels[50:]], X[::2], NAMES[labels[::2]])
    logistic, svc = model.estimators_
    space = np.column_stack(
        [np.zeros(150), logistic.predict_proba(X), svc.predict(X)[:, None] == NAMES]
    )
    np.testing.assert_allclose(model.prediction_space(X), space)
    expected = shares(space[::2], labels[::2], space, model.bandwidth_, ("euclidean", {}))
    np.testing.assert_allclose(model.predict_proba(X), expected, atol=1e-9)


@pytest.mark.parametrize(
    ("points", "labels", "options", "message"),
    [
        (P, y + 0.5, {}, "continuous"),
        (P, da.from_array(y * np.pi), {}, "continuous"),
        (P, np.zeros(300), {}, "only one class"),
        (P, [*NAMES[y[:9]], None, *NAMES[y[10:]]], {}, "missing label in y, first at row 9"),
        (P, np.array([1, "a"] * 150, object), {}, "mix text and numbers"),
        (np.where(P == 2, None, NAMES[P]), y, {}, "missing label in X"),
        (np.ones((1500, 1)), np.arange(1500), {}, "more than 1,000 classes"),
        (P, y, {"loss": "hinge"}, "two classes"),
        (P, y, {"response": "decision"}, "Known: predict, predict_proba"),
        (P, y, {"aggregator": "weighted_mean"}, "Known: weighted_vote"),
    ],
)
def test_bad_input(points, labels, options, message):
    with pytest.raises(ValueError, match=message):
        fitted(points, labels, **options)
