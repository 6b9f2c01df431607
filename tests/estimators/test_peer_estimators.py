"""The kernel smoother and the super learner."""

import dask.array as da
import numpy as np
import oracle
import pytest
from conftest import noisy_predictions
from scipy.optimize import minimize
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.neighbors import KNeighborsRegressor

import kfc_dask
from kfc_dask import GradientCOBRA, KernelSmoother, SuperLearner


@pytest.mark.parametrize("wrap", [np.asarray, lambda a: da.from_array(a, 70)])
def test_the_kernel_smoother_sums_over_standardised_columns(friedman, wrap, tmp_path):
    X, y = friedman
    X = np.column_stack([X * [1, 1e4, 1, 1e-3, 1, 1] + 1e5, np.full(len(X), 0.1)])
    Z = (X - X.mean(axis=0))[:, :-1] / X.std(axis=0)[:-1]
    model = KernelSmoother(bandwidth_list=[1, 4, 16], random_state=0).fit(wrap(X), wrap(y))
    D = oracle.distances(Z, Z)
    scores = [oracle.cv_score(-h * D, y, model.cv_folds_) for h in (1, 4, 16)]
    np.testing.assert_allclose(model.optimization_outputs_["history"]["score"], scores, rtol=1e-4)
    model.save(tmp_path)
    for each in (model, kfc_dask.load(tmp_path)):
        expected = oracle.weighted_mean(-model.bandwidth_ * D, y)
        oracle.assert_close(each.predict(wrap(X)), expected, y, 1e-6)
    assert list(kfc_dask.compare_with_base_models(model, X, y).index) == ["KernelSmoother"]


def test_the_kernel_smoothers_intervals_cover():
    (X, y), (Q, truth) = noisy_predictions(3000), noisy_predictions(4000, seed=1)
    low, high = KernelSmoother(random_state=0).fit(X * 1000, y).predict_interval(Q * 1000).T
    assert np.mean((low <= truth) & (truth <= high)) == pytest.approx(0.9, abs=0.02)
    assert np.mean(high - low) < y.std()


def best_convex_weights(P, y):
    start, total = np.full(P.shape[1], 1 / P.shape[1]), {"type": "eq", "fun": lambda w: w.sum() - 1}
    options = {"bounds": [(0, 1)] * len(start), "constraints": total, "tol": 1e-14}
    return minimize(lambda w: np.mean((P @ w - y) ** 2), start, **options).x


@pytest.mark.parametrize("offset", [0, 1e6])
def test_the_super_learners_weights_are_the_best_convex_ones(offset):
    P, y = noisy_predictions(500)
    P = np.column_stack([P, 3 * P[:, 0] - 2 * y])
    model = SuperLearner().fit(da.from_array(P + offset, 70), y + offset, as_predictions=True)
    np.testing.assert_allclose(model.weights_, best_convex_weights(P, y), atol=1e-5)
    assert model.weights_[-1] == 0
    np.testing.assert_allclose(model.predict(P), P @ model.weights_)


@pytest.mark.parametrize("wrap", [np.asarray, lambda a: da.from_array(a, 150)])
def test_the_super_learner_weighs_out_of_fold_predictions(friedman, wrap, tmp_path):
    X, y = friedman
    pool, folds = [Ridge(), KNeighborsRegressor(1)], np.empty(len(y))
    same_folds = GradientCOBRA(n_cv=4, random_state=0).fit(X, y, as_predictions=True)
    for _, test, number in same_folds.cv_folds_:
        folds[test] = number
    P = np.column_stack([cross_val_predict(e, X, y, cv=PredefinedSplit(folds)) for e in pool])
    SuperLearner(pool, n_fold=4, random_state=0).fit(wrap(X), wrap(y)).save(tmp_path)
    model = kfc_dask.load(tmp_path)
    np.testing.assert_allclose(model.weights_, best_convex_weights(P, y), atol=1e-5)
    expected = np.column_stack([e.fit(X, y).predict(X) for e in pool]) @ model.weights_
    np.testing.assert_allclose(model.predict(wrap(X)), expected)


def test_the_best_meta_learner_is_chosen_on_held_out_rows():
    P = noisy_predictions(300)[0]
    y = P.mean(axis=1) + np.random.default_rng(1).normal(size=300)
    # The tree has no error on the rows that it was fitted on.
    candidates = ["decision_tree_regressor", "linear_regression", "mean_regressor"]
    model = SuperLearner(meta_learners=candidates, random_state=0).fit(P, y, as_predictions=True)
    assert isinstance(model.meta_learner_, LinearRegression)
    np.testing.assert_allclose(model.predict(P), LinearRegression().fit(P, y).predict(P))
