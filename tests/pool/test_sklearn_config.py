"""scikit-learn's config reaches base estimators, wherever they run."""

import dask.array as da
import numpy as np
import pytest
import sklearn
from sklearn.base import BaseEstimator, RegressorMixin

from kfc_dask import GradientCOBRA, KFCRegressor, SuperLearner
from kfc_dask.arrays.inputs import from_memory
from kfc_dask.pool.members import Pool


@pytest.fixture
def member():
    class Particular(RegressorMixin, BaseEstimator):  # local, so that workers get it by value
        def fit(self, X, y):
            assert sklearn.get_config()["working_memory"] == 11
            self.mean_ = y.mean()
            return self

        def predict(self, X):
            return np.full(len(X), float(sklearn.get_config()["working_memory"]))

    return Particular()


@pytest.mark.parametrize("where", ["memory", "dask", "cluster"])
def test_members_see_the_config_of_each_call(where, member, friedman, request):
    if where == "cluster":
        request.getfixturevalue("client")
    X, y = friedman
    X = X if where == "memory" else da.from_array(X, (100, -1))
    with sklearn.config_context(working_memory=11):
        cobra = GradientCOBRA(estimators=[member, "ridge"], n_jobs=2, random_state=0).fit(X, y)
        kfc = KFCRegressor(["euclidean"], member, "mean", random_state=0).fit(X, y)
        SuperLearner(base_learners=[member, "ridge"], random_state=0).fit(X, y)
    rows = from_memory(friedman[0]).scheduled()
    for memory in (22, 33):
        with sklearn.config_context(working_memory=memory):
            P, local = cobra.model_.pool.predict(rows), kfc.predict(X)
        np.testing.assert_array_equal(P.gather("testing")[:, 0], memory)
        np.testing.assert_allclose(np.asarray(local), memory)


def test_names_follow_the_config(member, friedman):
    def name(**config):
        with sklearn.config_context(**config):
            return Pool({"a": member}).predict(from_memory(friedman[0]).scheduled()).array().name

    assert name() == name() != name(assume_finite=True) == name(assume_finite=True)
    assert name().startswith("predictions-")
