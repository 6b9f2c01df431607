"""Programs written for kfc_procedure, and that package itself if the peers extra is there."""

import numpy as np
import oracle
import pytest
from conftest import noisy_labels
from sklearn.datasets import load_iris

from kfc_dask.cobra import CombinedClassifier, GradientCOBRA, MixCOBRARegressor


def test_inspecting_gradient_cobra(friedman):
    model = GradientCOBRA(random_state=42).fit(*friedman)
    assert model.Y_l_norm_.shape == model._load_predictions(model.X_l_).shape == (200, 6)
    assert model.distance_matrix_.shape == (200, 200)
    assert model.normalize_constant_ == pytest.approx(oracle.scale(friedman[1], 6))


def test_inspecting_the_classifier():
    classifier = CombinedClassifier(random_state=42).fit(*load_iris(return_X_y=True))
    assert classifier.pred_l_.shape == (75, 4)
    np.testing.assert_array_equal(
        classifier.pred_l_[:5], classifier._load_predictions(classifier.X_l_)[:5]
    )
    expected = oracle.distances(classifier.pred_l_, classifier.pred_l_, "hamming")
    np.testing.assert_allclose(classifier.distance_matrix_, expected)
    P, y = noisy_labels(100)
    classifier = CombinedClassifier(distance="hamming", random_state=42)
    assert classifier.fit(P, y, as_predictions=True).score(P, y) > 0.8
    assert not hasattr(classifier, "estimators_")


def test_inspecting_mix_cobra(friedman):
    model = MixCOBRARegressor(random_state=42).fit(*friedman)
    assert model.X_l_norm_.shape == model.Y_l_norm_.shape == (200, 6)
    for name, space in {"x": model.X_l_norm_, "y": model.Y_l_norm_}.items():
        matrix = getattr(model, f"distance_matrix_{name}_")
        np.testing.assert_allclose(matrix, oracle.distances(space, space), atol=1e-12)
    model = MixCOBRARegressor(one_parameter=True, random_state=42).fit(*friedman)
    assert model.mix_features_.shape == (200, 12)
    assert model.distance_matrix_mix_.shape == (200, 200)


@pytest.fixture
def peer():
    return pytest.importorskip("kfc_procedure.cobra", reason="needs the peers extra")


@pytest.mark.parametrize("kernel", ["rbf", "cauchy", "epanechnikov", "triweight"])
@pytest.mark.parametrize(
    ("name", "lists"),
    [
        ("GradientCOBRA", {"bandwidth_list": np.array([1.5])}),
        ("MixCOBRARegressor", {"alpha_list": np.array([0.6]), "beta_list": np.array([0.4])}),
    ],
)
@pytest.mark.slow
def test_the_regressors_agree_with_the_peer(peer, friedman, name, lists, kernel):
    X, y = friedman
    options = {"estimators": ["ridge", "k_neighbors_regressor"], "kernel": kernel, **lists}
    models = globals()[name](min_weight=1e-8, **options), getattr(peer, name)(**options)
    ours, theirs = (
        m.fit(X[:150], y[:150], X[150:300], y[150:300]).predict(X[300:]) for m in models
    )
    oracle.assert_close(ours, theirs.astype(float), y, 1e-6)


def test_the_labels_agree_with_the_peer(peer):
    (P, y), Q = noisy_labels(400), noisy_labels(200, seed=1)[0]
    models = (
        kind(bandwidth_list=np.array([5.0]))
        for kind in (CombinedClassifier, peer.CombinedClassifier)
    )
    np.testing.assert_array_equal(*(m.fit(P, y, as_predictions=True).predict(Q) for m in models))
