"""Life inside scikit-learn: its checks, pipelines, searches and pickles."""

import pickle

import dask.array as da
import numpy as np
import pytest
from conftest import start_cluster
from distributed import Client
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from kfc_dask import (
    AutoCOBRAClassifier,
    AutoCOBRARegressor,
    CombinedClassifier,
    GradientCOBRA,
    KernelSmoother,
    KFCClassifier,
    KFCProcedure,
    KFCRegressor,
    MixCOBRARegressor,
    SuperLearner,
)
from kfc_dask.io.store import scratch

FEW_TREES = {"random_forest_regressor": {"n_estimators": 5}}


def shuffled_apart(estimator):
    reason = "Copies of a row fall into different parts of a split, and a weighted row into one."
    return {
        f"check_sample_weight_equivalence_on_{form}_data": reason for form in ("dense", "sparse")
    }


@parametrize_with_checks(
    [
        GradientCOBRA(estimators_params=FEW_TREES),
        CombinedClassifier(),
        KernelSmoother(),
        KFCRegressor(n_init=2),
    ],
    expected_failed_checks=shuffled_apart,
)
def test_checks(estimator, check):
    check(estimator)


@pytest.mark.slow
@parametrize_with_checks(
    [
        MixCOBRARegressor(estimators_params=FEW_TREES),
        SuperLearner(base_params=FEW_TREES, n_fold=3),
        KFCClassifier(n_init=2),
        KFCProcedure(["euclidean"], combiner="majority_vote", task="classification"),
        CombinedClassifier(response="predict_proba"),
        AutoCOBRARegressor(effort="fast"),
        AutoCOBRAClassifier(effort="fast"),
    ],
    expected_failed_checks=shuffled_apart,
)
def test_checks_of_the_other_estimators(estimator, check):
    check(estimator)


def test_a_pipeline_in_a_grid_search(friedman):
    pipeline = make_pipeline(StandardScaler(), GradientCOBRA(random_state=0))
    grid = {"gradientcobra__estimators": [["mean_regressor"], ["ridge", "svr"]]}
    search = GridSearchCV(pipeline, grid, cv=2).fit(*friedman)
    assert search.best_index_ == 1
    assert search.best_score_ > 0.5


@pytest.mark.slow
def test_a_model_outlives_its_client(friedman):
    X, y = friedman
    with start_cluster(n_workers=1) as cluster, Client(cluster):
        lazy = da.from_array(X, 90).persist()
        model = GradientCOBRA(["ridge", "svr"]).fit(lazy, da.from_array(y, 70))
        expected = model.predict(lazy).compute()
    restored = pickle.loads(pickle.dumps(model))
    assert not hasattr(restored, "X_k_")
    for each in (model, restored):
        np.testing.assert_allclose(each.predict(X), expected, rtol=1e-12)


@pytest.mark.slow
def test_a_large_space_stays_on_the_workers_and_refuses_to_pickle(predictions, client, monkeypatch):
    P, y, Q = predictions
    expected = GradientCOBRA(random_state=0).fit(P, y, as_predictions=True).predict(Q)
    monkeypatch.setattr(scratch, "HELD_BYTES", 1000)
    model = GradientCOBRA(random_state=0, calibration_chunk=110, max_validation_rows=None)
    model.fit(da.from_array(P, 70), y, as_predictions=True)
    np.testing.assert_allclose(model.predict(Q), expected, rtol=1e-12)
    assert any("calibration" in str(key) for key in client.who_has())
    with pytest.raises(TypeError, match=r"store=.*save"):
        pickle.dumps(model)
