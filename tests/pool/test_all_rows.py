"""Members that learn from all rows, with none of them gathered."""

import sys

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from conftest import noisy_labels, noisy_predictions
from distributed import Client
from lightgbm import DaskLGBMClassifier, DaskLGBMRegressor, LGBMClassifier
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.linear_model import SGDRegressor
from sklearn.naive_bayes import MultinomialNB
from xgboost.dask import DaskXGBClassifier, DaskXGBRegressor

import kfc_dask as kd
from kfc_dask.arrays.inputs import as_table, from_memory
from kfc_dask.pool import in_place, training

P, Y = noisy_predictions(3000, 3)
ALL = {"max_train_rows": None, "random_state": 0}


class Recorder(RegressorMixin, BaseEstimator):
    def fit(self, X, y, sample_weight=None):
        self.calls_ = None
        return self

    def partial_fit(self, X, y, sample_weight=None):
        self.calls_ = [*getattr(self, "calls_", []), np.column_stack([X, y, sample_weight])]
        return self

    def predict(self, X):
        return X[:, 0]


@pytest.fixture
def nothing_gathered(monkeypatch):
    monkeypatch.setattr(training, "_join", None)
    monkeypatch.setattr(in_place, "_STEP_CELLS", 2000)


def member(kind, estimator, X, y, **arguments):
    """Trained on all of X."""
    model = kind(estimators=[estimator], bandwidth_list=[1], **ALL)
    model.fit(X, y, P[:50] if kind is kd.GradientCOBRA else X[:50], y[:50], **arguments)
    assert list(model.train_rows_.values()) == [len(y)]
    return model.estimators_[0]


def test_each_row_comes_once_in_small_steps_whatever_the_chunks(nothing_gathered):
    weights = np.linspace(1, 2, len(Y) + 50)
    first, second = (
        member(kd.GradientCOBRA, Recorder(), da.from_array(P, (n, -1)), Y, sample_weight=weights)
        for n in (411, 3000)
    )
    seen = np.concatenate(first.calls_)
    np.testing.assert_array_equal(seen[:, :4], np.concatenate(second.calls_)[:, :4])
    seen = seen[np.argsort(seen[:, 4])]
    np.testing.assert_array_equal(seen[:, :4], np.column_stack([P, Y]))
    np.testing.assert_allclose(seen[:, 4] / seen[0, 4], weights[:-50])
    assert max(map(len, first.calls_)) < 700


def test_rows_in_memory_still_get_fit():
    assert member(kd.GradientCOBRA, Recorder(), P, Y).calls_ is None


def test_sorted_classes_give_the_counts_of_one_fit(nothing_gathered, client):
    X, y = noisy_labels(1500)
    X, y = X[np.argsort(y)], np.array(["a", "b", "c"])[np.sort(y)]
    found = member(kd.CombinedClassifier, MultinomialNB(), da.from_array(X, (400, -1)), y)
    np.testing.assert_allclose(found.feature_log_prob_, MultinomialNB().fit(X, y).feature_log_prob_)


@pytest.mark.parametrize("stops_early", [False, True])
def test_descent_on_sorted_rows_is_as_good_as_its_fit(stops_early):
    X, y = (P - P.mean(axis=0))[np.argsort(Y)], np.sort(Y)
    descent = SGDRegressor(max_iter=30, early_stopping=stops_early, random_state=0)
    found = member(kd.GradientCOBRA, descent, da.from_array(X, (500, -1)), y)
    assert found.score(X, y) > descent.fit(X, y).score(X, y) - 0.005


@pytest.mark.slow
def test_auto_streams_each_fold():
    X = dd.from_pandas(pd.DataFrame(P).add_prefix("p"), npartitions=3)
    model = kd.AutoCOBRARegressor([SGDRegressor(max_iter=10), "ridge"], **ALL).fit(X, Y)
    assert list(model.train_rows_) == ["sgd_regressor", "ridge"]
    assert model.train_rows_["sgd_regressor"] == model.train_rows_["ridge"]
    assert model.summary()["rmse"].iloc[0] < 1.02 * model.summary()["rmse"].iloc[1]


BOOSTERS = {
    "lightgbm": (DaskLGBMRegressor, DaskLGBMClassifier, {"verbose": -1}),
    "xgboost": (DaskXGBRegressor, DaskXGBClassifier, {}),
}


@pytest.mark.slow
@pytest.mark.parametrize("frame", [False, True])
@pytest.mark.parametrize("classes", [False, True])
@pytest.mark.parametrize("library", BOOSTERS)
def test_dask_boosters(library, classes, frame, nothing_gathered, cluster, tmp_path):
    *kinds, options = BOOSTERS[library]
    table, y = pd.DataFrame(P).add_prefix("p") if frame else P, 1 * (Y > 10) if classes else Y
    X = dd.from_pandas(table, npartitions=4) if frame else da.from_array(table, (800, -1))
    kind = kd.CombinedClassifier if classes else kd.GradientCOBRA
    model = kind(estimators=[kinds[classes](n_estimators=30, max_depth=3, **options)], **ALL)
    with Client(cluster):
        model.fit(X, y, sample_weight=1 + (Y > 12)).save(tmp_path)
    assert list(model.train_rows_.values()) == [1500]
    loaded = kd.load(tmp_path)
    assert "Dask" not in type(loaded.estimators_[0]).__name__
    assert loaded.score(table, y) > 0.87


@pytest.mark.slow
def test_lightgbm_where_each_worker_lacks_classes_and_categories(client):
    """Each half of the table has two of the three classes, and knows only its own categories."""
    y = np.repeat(["a", "b", "b", "c"], [100, 500, 300, 300])
    X = dd.from_map(lambda half: pd.DataFrame({"kind": pd.Categorical(half)}), np.split(y, 2))
    queries = pd.DataFrame({"kind": pd.Categorical(["a", "b", "c"])})
    options = {"n_estimators": 5, "class_weight": "balanced", "verbose": -1}
    found = in_place.trained_on_cluster(
        DaskLGBMClassifier(**options), as_table(X), from_memory(y, "y"), None
    )
    alone = LGBMClassifier(**options).fit(pd.DataFrame({"kind": pd.Categorical(y)}), y)
    assert found.booster_.params["num_machines"] == 2
    assert found.classes_.tolist() == found.predict(queries).tolist() == ["a", "b", "c"]
    np.testing.assert_allclose(found.predict_proba(queries), alone.predict_proba(queries), 1e-5)


def test_a_missing_openmp_library_is_explained(tmp_path, monkeypatch):
    (tmp_path / "lightgbm.py").write_text("raise OSError('libgomp.so.1: cannot open')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "lightgbm")
    with pytest.raises(ImportError, match=r"(?s)libgomp\.so\.1.*install libgomp1.*install libomp"):
        in_place.import_lightgbm()


def test_a_dask_booster_asks_for_a_cluster():
    with pytest.raises(
        ValueError, match="DaskLGBMRegressor trains on a cluster, and there is none"
    ):
        kd.GradientCOBRA(estimators=["lightgbm.DaskLGBMRegressor"]).fit(P, Y)
