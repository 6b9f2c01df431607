"""The scores of a model on test rows, against scikit-learn's."""

import dask.array as da
import numpy as np
import pytest
from sklearn import metrics

import kfc_dask
from kfc_dask import AutoCOBRAClassifier, AutoCOBRARegressor

FAST = {"effort": "fast", "random_state": 0}
rng = np.random.default_rng(0)
X, WEIGHTS = rng.normal(size=(1200, 2)), rng.integers(0, 3, 1200)
SIGNAL = X[:, 0] + rng.normal(size=1200) / 2


@pytest.fixture(scope="module", params=[2, 3])
def classified(request):
    y = np.digitize(SIGNAL, [-0.3, 1.5][3 - request.param :])
    return AutoCOBRAClassifier(["logistic_regression"], **FAST).fit(X[:500], y[:500]), y


@pytest.mark.parametrize(("points", "tolerance"), [(10**6, 1e-12), (4000, 0.01)])
def test_scores_of_classes(classified, monkeypatch, points, tolerance):
    monkeypatch.setattr("kfc_dask.evaluation._CURVE_POINTS", points)
    (model, y), weighted = classified, {"sample_weight": WEIGHTS}
    shares, lazy = model.predict_proba(X), da.from_array(X, 500)
    true = y[:, None] == model.classes_
    precision, recall, _, rows = metrics.precision_recall_fscore_support(
        y, model.predict(X), **weighted
    )
    areas = [
        area(true, shares, average=None, **weighted)
        for area in (metrics.roc_auc_score, metrics.average_precision_score)
    ]
    found = kfc_dask.score_classes(model, lazy, y.astype(str), **weighted).to_numpy().T
    np.testing.assert_allclose(found[:3], [rows / rows.sum(), precision, recall])
    np.testing.assert_allclose(found[3:], areas, atol=tolerance)
    whole = kfc_dask.compare_with_base_models(model, lazy, y, **weighted).iloc[-1]
    expected = np.mean(np.array(areas)[:, len(model.classes_) == 2 :], axis=1)
    np.testing.assert_allclose(whole[["roc_auc", "average_precision"]], expected, atol=tolerance)


def test_labels_of_another_type_and_each_class_in_its_sets(classified):
    model, y = classified
    assert model.score(X, y.astype(str)) == metrics.accuracy_score(y, model.predict(X))
    covered = model.predict_set(X)[range(len(y)), y]
    found = kfc_dask.score_uncertainty(model, X, y.astype(str)).iloc[0]
    for label in model.classes_:
        assert found[f"coverage_{label}"] == pytest.approx(covered[y == label].mean())


def test_a_threshold_and_an_absent_class(classified):
    model, y = classified
    absent = kfc_dask.score_classes(model, X[y > 0], y[y > 0]).loc[0]
    assert absent[["recall", "roc_auc"]].isna().all()
    if len(model.classes_) > 2:
        with pytest.raises(ValueError, match="two classes"):
            kfc_dask.score_classes(model, X, y, threshold=0.1)
    else:
        recall = kfc_dask.score_classes(model, X, y, threshold=0.1).loc[1, "recall"]
        assert recall == pytest.approx((model.predict_proba(X)[y == 1, 1] >= 0.1).mean())


def test_scores_of_counts():
    y = np.random.default_rng(1).poisson(np.exp(X[:, 0] / 2))
    model = AutoCOBRARegressor(objective="poisson", **FAST).fit(X[:300], y[:300])
    found = kfc_dask.compare_with_base_models(model, X, y, sample_weight=WEIGHTS).iloc[-1]
    means = model.predict(X)
    deviance = metrics.mean_poisson_deviance(y, means, sample_weight=WEIGHTS)
    assert found["deviance"] == pytest.approx(deviance)
    assert found["predicted_over_observed"] == pytest.approx(WEIGHTS @ means / (WEIGHTS @ y))
    with pytest.raises(ValueError, match="needs a classifier"):
        kfc_dask.score_classes(model, X, y)
