"""Quantiles and skewed intervals."""

import pickle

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
from kfc_dask import AutoCOBRARegressor, GradientCOBRA, KernelSmoother, MixCOBRARegressor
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
    assert (quantiles(lambda y: np.round(np.clip(y, 3, 17))) % 1 == 0).all()


@pytest.fixture(scope="module")
def auto():
    X, y = skewed(3500, 0)
    return AutoCOBRARegressor(["linear_regression"], random_state=0).fit(
        X, y, row_ids=-np.arange(3500)
    )


def test_a_metric_of_its_own_finds_the_column_of_the_spread(auto):
    Q, truth = skewed(6000, 1)
    true = 10 * Q[:, :1] + (0.2 + 3 * Q[:, 1:2]) * expon.ppf(LEVELS)
    assert pinball(truth, auto.predict_quantiles(Q, LEVELS), LEVELS) < 1.04 * pinball(
        truth, true, LEVELS
    )
    lengths = np.linalg.norm(auto.model_.distribution().metric.matrix, axis=0)
    assert lengths[1] > 3 * lengths[2:4].max()


def test_auto_intervals_are_skewed_and_miss_both_sides_alike(auto):
    Q, truth = skewed(6000, 1)
    frame = auto.predict_frame(Q, interval=0.9, quantiles=[0.05, 0.5], support=True)
    assert list(frame) == ["prediction", "lower", "upper", "q0.05", "q0.5", "support"]
    np.testing.assert_allclose(
        frame[["lower", "upper"]], auto.predict_interval(Q, method="quantile")
    )
    np.testing.assert_allclose(frame[["q0.05", "q0.5"]], auto.predict_quantiles(Q, [0.05, 0.5]))
    guess, low, high = frame.to_numpy().T[:3]
    np.testing.assert_allclose(guess, auto.predict(Q))
    assert [np.mean(truth < low), np.mean(truth > high)] == pytest.approx([0.05, 0.05], abs=0.017)
    assert (high - guess).mean() > 1.5 * (guess - low).mean()
    assert np.allclose(auto.predict_interval(Q[:9], method="spread").mean(axis=1), guess[:9])

    scores = kfc_dask.score_uncertainty(auto, Q, truth, [0.5, 0.9]).loc[0.9]
    ends = [0.05, 0.5, 0.95]
    expected = [
        np.mean(truth < low),
        (high - low).mean(),
        pinball(truth, auto.predict_quantiles(Q, ends), ends),
    ]
    assert scores[["below", "width", "pinball"]].tolist() == pytest.approx(expected)


@pytest.mark.slow
def test_a_saved_model_tunes_alike_and_keeps_what_it_tuned(auto, tmp_path, monkeypatch):
    (Q, new), before = skewed(300, 2), pickle.loads(pickle.dumps(auto))
    expected = auto.predict_interval(Q)
    before.model_.smoother.distribution.value = before.model_.smoother.spread_metric.value = None
    before.save(tmp_path / "untuned")
    monkeypatch.setattr("kfc_dask.io.store.records.LOADED_BYTES", 1000)
    streamed = kfc_dask.load(tmp_path / "untuned").set_params(calibration_chunk=2000)
    np.testing.assert_allclose(streamed.predict_interval(Q), expected, atol=1e-6)

    auto.save(tmp_path / "tuned")
    monkeypatch.setattr(
        "kfc_dask.uncertainty.distribution_fit.MetricSearch", None
    )  # not learned again
    loaded = kfc_dask.load(tmp_path / "tuned")
    np.testing.assert_allclose(loaded.predict_interval(Q), expected, atol=1e-9)
    loaded.update(np.tile(Q[:5], (40, 1)), np.tile(new[:5] + 50, 40), keep_last=3600)
    assert (loaded.predict_quantiles(Q[:5], [0.99])[:, 0] > new[:5] + 40).all()


def test_chunks_can_be_tuned_for_quantiles(auto):
    how = {"method": "predict_quantiles", "quantiles": LEVELS, "time_budget": 0.1}
    tuning = kfc_dask.tune_chunks(auto, skewed(50, 3)[0], calibration_chunks=[500], **how)
    assert tuning.best["calibration_chunk"] == 500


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
