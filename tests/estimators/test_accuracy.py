"""The residual aggregator, cross-fitting and intervals."""

import dask.array as da
import numpy as np
import oracle
import pytest
from conftest import noisy_predictions, nothing_computed
from engines.tree.test_tree import awkward
from scipy.optimize import brentq
from sklearn.base import clone
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.neighbors import KNeighborsRegressor

import kfc_dask
from kfc_dask import CombinedClassifier, GradientCOBRA, KFCRegressor, MixCOBRARegressor
from kfc_dask.components.stack import LinearStack
from kfc_dask.fitting.searching import exact_scorer
from kfc_dask.io.store import scratch

PRIOR = {"aggregator": "residual_mean", "aggregator_params": {"prior": 3}}


def ridges(P, y):
    """Ridge regressions by rising penalty, and their generalised cross-validation errors."""
    singular = np.linalg.svd(P - P.mean(axis=0), compute_uv=False) ** 2
    models = [Ridge(singular[0] * share).fit(P, y) for share in np.geomspace(1e-11, 1, 45)]
    spare = [len(y) - 1 - (singular / (singular + model.alpha)).sum() for model in models]
    errors = [((model.predict(P) - y) ** 2).sum() for model in models]
    return models, np.divide(errors, np.square(spare))


def stack(P, y):
    """The best of them. Errors within a millionth are a tie, which the larger penalty wins."""
    models, errors = ridges(P, y)
    return models[np.flatnonzero(errors <= errors.min() * (1 + 1e-6))[-1]]


def residual_mean(weights, P, y, Q):
    ridge = stack(P, y)
    return ridge.predict(Q) + weights @ (y - ridge.predict(P)) / (weights.sum(axis=1) + 3)


@pytest.mark.parametrize("kernel", ["rbf", "biweight"])
@pytest.mark.parametrize("offset", [0, 1e6])
def test_residual_mean_and_its_scores_without_leaks(predictions, kernel, offset):
    P, y, Q = (array + offset for array in predictions)
    Q[-1] += 1e4
    c = oracle.scale(y, 4)
    grid = np.array([0.1, 0.5, 2]) / c
    model = GradientCOBRA(bandwidth_list=grid, kernel=kernel, calibration_chunk=70, **PRIOR)
    model.fit(da.from_array(P, 41), y, as_predictions=True)

    def dense(h, rows, queries):
        weights = np.exp(oracle.log_weights(h * c * oracle.distances(queries, P[rows]), kernel))
        return residual_mean(weights, P[rows], y[rows], queries)

    scores = [
        np.mean(
            [oracle.loss(y[test], dense(h, train, P[test])) for train, test, _ in model.cv_folds_]
        )
        for h in grid
    ]
    np.testing.assert_allclose(model.optimization_outputs_["history"]["score"], scores, rtol=1e-4)
    found, expected = model.predict(Q), dense(model.bandwidth_, slice(None), Q)
    oracle.assert_close(found[:-1], expected[:-1], y)
    assert found[-1] == pytest.approx(stack(P, y).predict(Q[-1:])[0], rel=1e-9)
    assert model.global_mean_ == pytest.approx(y.mean())


@pytest.mark.parametrize(("lead", "larger_wins"), [(-5e-7, True), (5e-7, True), (2e-6, False)])
def test_a_tie_of_two_penalties_goes_to_the_larger(predictions, lead, larger_wins):
    """So rounding, which differs between chunkings, does not choose between equally good ones."""
    P, y, Q = predictions
    smaller = np.argmin(ridges(P, y)[1])
    noise = np.random.default_rng(1).normal(size=len(y))

    def excess_lead(amount):
        errors = ridges(P, y + amount * noise)[1]
        return errors[smaller + 1] / errors[smaller] - 1 - lead

    y = y + brentq(excess_lead, 0, 5, xtol=1e-6) * noise
    expected = ridges(P, y)[0][smaller + larger_wins].predict(Q)
    np.testing.assert_allclose(LinearStack.fitted(P, y)(Q)[:, 0], expected, rtol=1e-9)
    np.testing.assert_allclose(stack(P, y).predict(Q), expected, rtol=1e-9)


def test_mix_cobra_stacks_the_predictions_alone_and_descends(predictions):
    P, y, Q = predictions
    model = MixCOBRARegressor(random_state=0, **PRIOR).fit(np.cos(P), y, pred_features=P)
    weights = model.kernel_weights(np.cos(Q), pred_X=Q).compute()
    oracle.assert_close(model.predict(np.cos(Q), Q), residual_mean(weights, P, y, Q), y)
    scorer, at = exact_scorer(model.model_.smoother, model.loss_), np.array([2.0, 0.5])
    steps = np.exp(1e-6 * np.eye(2))
    differences = (scorer.at(at * steps) - scorer.at(at / steps)) / 2e-6
    np.testing.assert_allclose(scorer.with_gradient(at)[1], differences, rtol=1e-4)


def test_the_stack_answers_where_nothing_local_is_left():
    P, Q = (noisy_predictions(2000, seed=seed)[0] for seed in (0, 1))
    y = P @ [0.5, 0.2, 0.4, -0.1] + np.random.default_rng(0).normal(size=2000)
    model = GradientCOBRA(aggregator="residual_mean", random_state=0).fit(P, y, as_predictions=True)
    assert np.std(model.predict(Q) - stack(P, y).predict(Q)) < 0.03
    for columns in (np.ones((2000, 2)), P[:, [0, 0]]):
        expected = LinearRegression().fit(columns, y).score(columns, y)
        assert model.fit(columns, y, as_predictions=True).score(columns, y) >= expected - 1e-3


def test_residual_mean_and_intervals_through_the_tree():
    (P, y), (Q, truth) = awkward("heavy tails", 20_000, 0), awkward("heavy tails", 4000, 1)
    model = GradientCOBRA(algorithm="tree", random_state=0, **PRIOR).fit(P, y, as_predictions=True)
    exact = clone(model).set_params(algorithm="exact", bandwidth_list=[model.bandwidth_])
    errors = model.predict(Q) - exact.fit(P, y, as_predictions=True).predict(Q)
    errors /= np.sqrt(model.optimization_outputs_["score"])
    assert 0 < np.sqrt(np.mean(errors**2)) <= 0.01
    assert np.abs(errors).max() <= 0.1
    low, high = model.predict_interval(Q).T
    assert np.mean((low <= truth) & (truth <= high)) == pytest.approx(0.9, abs=0.02)


@pytest.mark.parametrize("kind", [GradientCOBRA, MixCOBRARegressor, CombinedClassifier])
@pytest.mark.parametrize("form", ["memory", "cluster"])
@pytest.mark.slow
def test_cross_fitting(kind, form, friedman, request, monkeypatch):
    X, y = friedman
    pool = [Ridge(), KNeighborsRegressor()]
    if kind is CombinedClassifier:
        y, pool = np.where(y > 14, "high", "low"), [LogisticRegression()]
    given = X, y
    if form == "cluster":
        request.getfixturevalue("client")
        monkeypatch.setattr(scratch, "HELD_BYTES", 0)
        given = da.from_array(X, (150, 4)), da.from_array(y, 110)
    model = kind(pool, cross_fit=3, n_cv=3, max_iter=1, random_state=0).fit(*given)
    folds = np.empty(400)
    for _, test, number in model.cv_folds_:
        folds[test] = number
    expected = np.column_stack(
        [cross_val_predict(e, X, y, cv=PredefinedSplit(folds)) for e in pool]
    )
    if kind is CombinedClassifier:
        np.testing.assert_array_equal(model.classes_[np.asarray(model.pred_l_)], expected)
    else:
        np.testing.assert_allclose(model.Y_l_norm_, expected * model.model_.space.scale)
    np.testing.assert_allclose(model.estimators_[0].coef_, clone(pool[0]).fit(X, y).coef_)
    assert set(model.train_rows_.values()) == {400}


def test_cross_fitting_under_a_cap_and_its_errors(friedman):
    X, y = friedman
    model = GradientCOBRA(["ridge"], cross_fit=4, random_state=0)
    whole = model.fit(X, y).Y_l_norm_
    capped = model.set_params(max_calibration_rows=50).fit(X, y)
    np.testing.assert_allclose(capped.Y_l_norm_, whole[np.isin(y, capped.y_l_)])
    with pytest.raises(ValueError, match="as_predictions and cross_fit"):
        model.fit(X, y, as_predictions=True)
    with pytest.raises(ValueError, match="cross_fit == 1"):
        GradientCOBRA(cross_fit=1).fit(X, y)


def uneven_noise(rows, seed):
    rng = np.random.default_rng(seed)
    signal = rng.uniform(1, 10, rows)
    return signal[:, None] + rng.normal(0, 0.1, (rows, 3)), signal * (1 + rng.normal(0, 0.2, rows))


@pytest.mark.parametrize("aggregator", ["weighted_mean", "residual_mean"])
def test_intervals_cover_and_follow_the_noise(aggregator, tmp_path):
    (P, y), (Q, truth) = uneven_noise(5000, 0), uneven_noise(10_000, 1)
    model = GradientCOBRA(aggregator=aggregator, random_state=0).fit(P, y, as_predictions=True)
    for coverage in (0.5, 0.9):
        low, high = model.predict_interval(Q, coverage).T
        inside = (low <= truth) & (truth <= high)
        assert inside.mean() == pytest.approx(coverage, abs=0.02)
    assert inside[np.argsort(Q[:, 0])].reshape(5, -1).mean(axis=1).min() > 0.85
    oracle.assert_close((low + high) / 2, model.predict(Q), y)
    usual, disagreeing = np.ptp(model.predict_interval([[3, 3, 3], [-7, 3, 13]]), axis=1)
    assert disagreeing > 2 * usual

    model.save(tmp_path)
    loaded = kfc_dask.load(tmp_path).set_params(calibration_chunk=1700)
    with nothing_computed():
        lazy = loaded.predict_interval(da.from_array(Q[:900], 400))
    oracle.assert_close(lazy, np.column_stack([low, high])[:900], y)


def test_interval_widths_against_dense_formulas(predictions):
    P, y, Q = predictions
    model = GradientCOBRA(bandwidth_list=[1.5], random_state=0).fit(P, y, as_predictions=True)

    def parts(rows, queries):
        weights = np.exp(-1.5 * oracle.scale(y, 4) * oracle.distances(queries, P[rows]))
        guess = weights @ y[rows] / weights.sum(axis=1)
        scatter = (weights * (y[rows] - guess[:, None]) ** 2).sum(axis=1)
        return guess, scatter + ((queries - guess[:, None]) ** 2).mean(axis=1), weights.sum(axis=1)

    held = np.empty((3, 300))
    for train, test, _ in model.cv_folds_:
        held[:, test] = parts(train, P[test])
    noise, (guess, scatter, mass) = 2 * np.mean((held[0] - y) ** 2), parts(slice(None), Q)
    scores = np.sort(np.abs(held[0] - y) / np.sqrt((held[1] + noise) / (held[2] + 1)))
    half = scores[240] * np.sqrt((scatter + noise) / (mass + 1))  # the 241st: ceil(301 x 0.8)
    oracle.assert_close(
        model.predict_interval(Q, 0.8), np.column_stack([guess - half, guess + half]), y
    )
    for coverage, message in {0: "positive", 1: "between 0 and 1", 0.999: "at most 0.996"}.items():
        with pytest.raises(ValueError, match=message):
            model.predict_interval(Q, coverage)


def test_intervals_from_mix_cobra_and_kfc():
    (P, y), (Q, truth) = uneven_noise(3000, 0), uneven_noise(3000, 1)
    mix = MixCOBRARegressor(random_state=0).fit(P**2, y, pred_features=P)
    kfc = KFCRegressor(random_state=0).fit(P, y)
    for low, high in (mix.predict_interval(Q**2, pred_X=Q).T, kfc.predict_interval(Q).T):
        assert np.mean((low <= truth) & (truth <= high)) == pytest.approx(0.9, abs=0.03)


def test_intervals_after_cross_fitting_allow_for_the_refitted_models():
    def rows(count, seed):
        X = np.random.default_rng(seed).random((count, 1))
        return X, X[:, 0]

    # The nearest neighbour's error is in proportion to the gap between rows, so intervals from the
    # out-of-fold errors alone would cover 97%.
    (X, y), (Q, truth) = rows(6000, 0), rows(10_000, 1)
    options = {"aggregator": "residual_mean", "bandwidth_list": [1e-3], "random_state": 0}
    model = GradientCOBRA([KNeighborsRegressor(1)], cross_fit=3, **options).fit(X, y)
    low, high = model.predict_interval(Q).T
    assert np.mean((low <= truth) & (truth <= high)) == pytest.approx(0.9, abs=0.025)
