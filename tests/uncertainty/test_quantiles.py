"""Quantiles and skewed intervals."""

import dask.array as da
import numpy as np
import oracle
import pandas as pd
import pytest
from conftest import near_copies, noisy_predictions
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import expon

import kfc_dask
from kfc_dask import GradientCOBRA, KernelSmoother, MixCOBRARegressor
from kfc_dask.components.ranked import TooFewRows

LEVELS = [0.9, 0.05, 0.31, 0.5, 0.977]


def fitted(P, y, fit=None, **settings):
    model = GradientCOBRA(**{"bandwidth_list": [1.0], "random_state": 0} | settings)
    return model.fit(P, y, as_predictions=True, **fit or {})


def dense_quantiles(model, P, y, Q, weights, distance=("euclidean", {}), kernel=("rbf", {})):
    """At the bandwidth and the prior that the model chose."""
    chosen, scale = model.model_.distribution(), model.model_.space.scale
    u = chosen.scales[0] * oracle.distances(scale * Q, scale * P, distance[0], **distance[1])
    near = np.exp(oracle.log_weights(u, kernel[0], **kernel[1])) * weights
    return oracle.weighted_quantiles(near, y, LEVELS, weights, chosen.prior)


def skewed(rows, seed):
    """The first column moves the target, and the second scales its exponential noise."""
    rng = np.random.default_rng(seed)
    X = rng.random((rows, 4))
    return X, 10 * X[:, 0] + (0.2 + 3 * X[:, 1]) * rng.exponential(size=rows)


def pinball(y, quantiles, levels):
    return np.mean(
        [oracle.loss(y, q, "quantile", tau=t) for q, t in zip(quantiles.T, levels, strict=True)]
    )


@given(
    st.integers(0, 99),
    st.sampled_from(oracle.DISTANCES[:4]),
    st.sampled_from(oracle.KERNELS),
    st.sampled_from(["auto", 70]),
    st.booleans(),
)
def test_quantiles_of_weighted_and_updated_rows_match_the_oracle(
    seed, distance, kernel, chunk, weighted
):
    (P, y), Q = noisy_predictions(150, seed=seed), noisy_predictions(20, seed=100)[0]
    weights = np.random.default_rng(seed).uniform(0.2, 3, 150) if weighted else np.ones(150)
    names = dict(
        zip(
            ["distance", "distance_params", "kernel", "kernel_params"],
            distance + kernel,
            strict=True,
        )
    )
    model = fitted(P[:120], y[:120], {"sample_weight": weights[:120]}, n_cv=2, **names)
    model.update(P[120:], y[120:], sample_weight=weights[120:], keep_last=140)
    unit = weights[10:] / weights[:120].mean()
    expected = dense_quantiles(model, P[10:], y[10:], Q, unit, distance, kernel)
    found = model.set_params(calibration_chunk=chunk).predict_quantiles(Q, LEVELS)
    np.testing.assert_array_equal(found, expected)


def test_own_functions_give_the_same_quantiles(predictions):
    P, y, Q = predictions
    own = fitted(P, y, distance=oracle.distances, kernel=lambda u: np.exp(-u))
    oracle.assert_close(
        own.predict_quantiles(Q, LEVELS), fitted(P, y).predict_quantiles(Q, LEVELS), y
    )


def test_bins_stay_near_the_exact_quantiles():
    (P, y), Q = noisy_predictions(4000), noisy_predictions(60, seed=1)[0]
    model = fitted(P, y, max_validation_rows=500)
    ranks = [
        np.searchsorted(np.sort(y), each) / len(y)
        for each in (
            model.predict_quantiles(Q, LEVELS),
            dense_quantiles(model, P, y, Q, np.ones(4000)),
        )
    ]
    assert np.abs(ranks[0] - ranks[1]).max() <= 1 / 128


def test_residuals_lie_around_the_stack():
    (P, y), Q = noisy_predictions(200), noisy_predictions(30, seed=1)[0]
    model = fitted(P, y, aggregator="residual_mean")
    stack, scale = model.aggregator_.stack, model.model_.space.scale
    expected = dense_quantiles(model, P, y - stack(scale * P), Q, np.ones(200))
    oracle.assert_close(model.predict_quantiles(Q, LEVELS), expected + stack(scale * Q)[:, None], y)


@pytest.mark.parametrize("aggregator", ["weighted_mean", "residual_mean"])
def test_point_masses_stay_exact(aggregator):
    (P, y), (Q, truth) = noisy_predictions(1500), noisy_predictions(2000, seed=1)
    many = np.arange(1, 100) / 100

    def quantiles(change):
        model = fitted(P, change(y), aggregator=aggregator)
        found, (low, high) = (
            model.predict_quantiles(Q, many),
            model.predict_interval(Q, 0.9, "quantile").T,
        )
        assert (np.diff(found) >= 0).all()
        assert (
            change(y).min() <= low.min() and high.max() <= change(y).max() and (low <= high).all()
        )
        assert np.mean((low <= change(truth)) & (change(truth) <= high)) > 0.88
        return found

    zeros = quantiles(lambda y: np.clip(y - 12, 0, 3))
    assert (zeros[Q.mean(axis=1) < 8, :95] == 0).all()
    assert np.mean(zeros == 0) == pytest.approx(np.mean(truth <= 12), abs=0.03)
    capped = quantiles(lambda y: np.clip(y, 5, 15))
    assert np.mean(capped == 15) == pytest.approx(np.mean(truth >= 15), abs=0.02)
    assert (quantiles(lambda y: np.round(np.clip(y, 3, 16))) % 1 == 0).all()


def test_a_metric_of_its_own_finds_the_column_of_the_spread():
    (X, y), (Q, truth) = skewed(1500, 0), skewed(3000, 1)
    model = KernelSmoother(metric="diagonal", random_state=0).fit(X, y)
    true = 10 * Q[:, :1] + (0.2 + 3 * Q[:, 1:2]) * expon.ppf(LEVELS)
    found = model.predict_quantiles(Q, LEVELS)
    assert pinball(truth, found, LEVELS) < 1.1 * pinball(truth, true, LEVELS)
    lengths = np.linalg.norm(model.model_.distribution().metric.matrix, axis=0)
    assert lengths[1] > 2 * lengths[2:4].max()


def test_whole_numbers_go_on_beyond_the_seen_ones():
    rng = np.random.default_rng(0)
    P = rng.uniform(0, 50, (1000, 1))
    model = fitted(P, np.round(P[:, 0] + rng.normal(size=1000)), aggregator="residual_mean")
    ((low, high),) = model.predict_interval([[60.0]], method="quantile")
    assert 56 <= low < 60 < high <= 64
    assert low % 1 == high % 1 == 0


@pytest.mark.parametrize("method", ["spread", "quantile"])
def test_no_bound_is_negative_where_no_target_is(method):
    rng = np.random.default_rng(0)
    P = rng.exponential(size=(500, 1))
    model = fitted(P, P[:, 0] * rng.exponential(size=500), aggregator="residual_mean")
    assert model.predict_interval([[-1.0], [0.0]], method=method)[:, 0].tolist() == [0, 0]


def test_a_save_calibrates_the_default_intervals(predictions, tmp_path):
    P, y, Q = predictions
    model = fitted(P[:-20], y[:-20]).update(P[-20:], y[-20:])
    assert model.model_.smoother.conformal.value is None
    model.save(tmp_path / "model")
    loaded = kfc_dask.load(tmp_path / "model")
    assert loaded.model_.smoother.conformal.value is not None
    np.testing.assert_allclose(loaded.predict_interval(Q), model.predict_interval(Q))


def test_chunks_can_be_tuned_for_quantiles(predictions):
    P, y, Q = predictions
    how = {"method": "predict_quantiles", "quantiles": LEVELS, "time_budget": 0.1}
    tuning = kfc_dask.tune_chunks(fitted(P, y), Q, calibration_chunks=[100], **how)
    assert tuning.best["calibration_chunk"] == 100


def test_quantiles_on_a_cluster_and_into_zarr(predictions, client, tmp_path):
    P, y, Q = predictions
    expected = fitted(P, y, aggregator="residual_mean", n_cv=2).predict_quantiles(Q, LEVELS)
    model = fitted(
        da.from_array(P, 110), y, aggregator="residual_mean", n_cv=2, store=tmp_path / "s"
    )
    model.set_params(calibration_chunk=170, query_chunk=40)
    lazy = model.predict_quantiles(da.from_array(Q, 30), LEVELS)
    oracle.assert_close(lazy.compute(), expected, y)
    stored = model.predict_to_zarr(Q, tmp_path / "q.zarr", "predict_quantiles", quantiles=LEVELS)
    oracle.assert_close(stored[:], expected, y)


def test_intervals_hold_on_new_groups():
    (X, y, group), (Q, truth, _) = near_copies(400, 5), near_copies(2000, 1, seed=1)
    model = GradientCOBRA(["ridge", "k_neighbors_regressor"], cross_fit=2, random_state=0)
    low, high = model.fit(X, y, groups=group).predict_interval(Q, method="quantile").T
    assert 0.86 < np.mean((low <= truth) & (truth <= high)) < 0.96


def test_other_estimators_have_quantiles(friedman):
    X, y = friedman
    mix = MixCOBRARegressor(random_state=0).fit(X[:300], y[:300], pred_features=X[:300, 3:])
    smoother = KernelSmoother(metric="diagonal", random_state=0).fit(X[:300], y[:300])
    overall = np.tile(np.quantile(y[:300], LEVELS), (100, 1))
    for found in (
        mix.predict_quantiles(X[300:], LEVELS, pred_X=X[300:, 3:]),
        smoother.predict_quantiles(X[300:], LEVELS),
    ):
        assert pinball(y[300:], found, LEVELS) < 0.8 * pinball(y[300:], overall, LEVELS)


def test_a_query_without_any_prediction_gets_the_overall_quantiles():
    P, y = noisy_predictions(200)
    model = fitted(pd.DataFrame(P), y, aggregator="residual_mean", missing="impute")
    found = model.predict_quantiles(np.full((1, 4), np.nan), LEVELS)[0]
    np.testing.assert_array_equal(found, np.quantile(y, LEVELS, method="inverted_cdf"))


@pytest.mark.parametrize("levels", [[], [0.0], [0.5, 1], [np.nan], [[0.5]], "median", None, [95]])
def test_bad_quantiles_are_refused_before_any_work(predictions, levels):
    model = fitted(*predictions[:2])
    with pytest.raises(ValueError, match="quantiles must"):
        model.predict_quantiles(predictions[2], levels)
    assert model.model_.smoother.distribution.value is None


@pytest.mark.parametrize(("method", "needed"), [("spread", 99), ("quantile", 199)])
def test_a_coverage_is_refused_with_the_rows_that_it_needs(predictions, method, needed):
    P, y, Q = predictions
    with pytest.raises(TooFewRows, match=rf"{needed - 1} held-out rows.* needs {needed}\."):
        fitted(P[: needed - 1], y[: needed - 1]).predict_interval(Q, 0.99, method)
    assert np.isfinite(fitted(P[:needed], y[:needed]).predict_interval(Q, 0.99, method)).all()
    with pytest.raises(ValueError, match="interval method 'cqr'"):
        fitted(P, y).predict_interval(Q, method="cqr")
