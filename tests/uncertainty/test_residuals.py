"""The Auto regressor's intervals and quantiles, which it learns from its held-out errors."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from scipy.stats import expon
from sklearn.datasets import make_friedman1

import kfc_dask
from kfc_dask import AutoCOBRARegressor
from kfc_dask.components.ranked import TooFewRows
from kfc_dask.uncertainty.residuals import ResidualDistribution
from kfc_dask.uncertainty.shapes import ShapeForest

LEVELS = np.array([0.9, 0.05, 0.31, 0.5, 0.977])


def auto(estimators=("ridge",), **settings):
    return AutoCOBRARegressor(
        estimators and list(estimators), effort="fast", **{"random_state": 0} | settings
    )


def coverage(bounds, truth):
    low, high = np.asarray(bounds).T
    return np.mean((low <= truth) & (truth <= high))


def widths(model, X):
    return np.ptp(model.predict_interval(X), axis=1)


def pinball(truth, quantiles):
    gaps = np.asarray(truth)[:, None] - quantiles
    return np.mean(gaps * (LEVELS - (gaps < 0)))


def skewed(rows, seed):
    """``a`` moves the target, and ``b`` scales its exponential noise."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.random((rows, 4)), columns=list("abcd"))
    return X, 10 * X["a"] + (0.2 + 3 * X["b"]) * rng.exponential(size=rows)


Q, TRUTH = skewed(6000, 1)


@pytest.fixture(scope="module")
def model():
    return auto().fit(*skewed(3500, 0))


def test_quantiles_are_nearly_the_true_ones_and_never_cross(model):
    true = 10 * Q[["a"]].to_numpy() + (0.2 + 3 * Q[["b"]].to_numpy()) * expon.ppf(LEVELS)
    assert pinball(TRUTH, model.predict_quantiles(Q, LEVELS)) < 1.04 * pinball(TRUTH, true)
    assert (np.diff(model.predict_quantiles(5 * Q[:500], np.arange(1, 200) / 200)) >= 0).all()


def test_intervals_are_skewed_and_miss_both_sides_alike(model):
    frame = model.predict_frame(Q, interval=0.9, quantiles=[0.05, 0.5], support=True)
    assert list(frame) == ["prediction", "lower", "upper", "q0.05", "q0.5", "support"]
    np.testing.assert_array_equal(frame[["lower", "upper"]], model.predict_interval(Q))
    np.testing.assert_array_equal(frame[["q0.05", "q0.5"]], model.predict_quantiles(Q, [0.05, 0.5]))
    guess, low, high = frame.to_numpy().T[:3]
    np.testing.assert_array_equal(guess, model.predict(Q))
    assert [(low > TRUTH).mean(), (high < TRUTH).mean()] == pytest.approx([0.05, 0.05], abs=0.017)
    assert (high - guess).mean() > 1.5 * (guess - low).mean()
    scores = kfc_dask.score_uncertainty(model, Q, TRUTH).loc[0.9]
    assert scores["width"] == pytest.approx((high - low).mean())


def test_the_spread_is_symmetric_above_the_floor(model):
    bounds, guess = model.predict_interval(Q, method="spread"), model.predict(Q)
    free = bounds[:, 0] > 0
    assert 0.5 < free.mean() < 1 and bounds.min() == 0
    np.testing.assert_allclose(bounds[free].mean(axis=1), guess[free])
    assert coverage(bounds, TRUTH) == pytest.approx(0.9, abs=0.02)


def test_intervals_widen_away_from_the_rows(model):
    far = pd.DataFrame({"a": 0.9, "b": 0.5, "c": [0.99, 1.5, 3, 30], "d": 0.5})
    assert (np.diff(widths(model, far)) > 0).all()


def test_a_saved_model_has_its_intervals_ready(model, tmp_path, monkeypatch):
    fresh = pickle.loads(pickle.dumps(model))
    fresh.model_.uncertainty.value = None
    fresh.save(tmp_path / "model")
    expected = model.predict_frame(Q[:900], interval=0.8, quantiles=LEVELS)
    monkeypatch.setattr(ResidualDistribution, "fitted", None)
    loaded = kfc_dask.load(tmp_path / "model").set_params(query_chunk=170)
    lazy = loaded.predict_frame(dd.from_pandas(Q[:900], 3), interval=0.8, quantiles=LEVELS)
    pd.testing.assert_frame_equal(lazy.compute(), expected, atol=1e-9)


def test_threads_calibrate_once_between_them(model, monkeypatch):
    fresh, calls, fit = pickle.loads(pickle.dumps(model)), [], ResidualDistribution.fitted
    fresh.model_.uncertainty.value, start = None, threading.Barrier(4)
    monkeypatch.setattr(ResidualDistribution, "fitted", lambda *a: calls.append(1) or fit(*a))

    def ask(_):
        start.wait()
        return fresh.predict_interval(Q[:1])

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(ask, range(4)))
    assert len(calls) == 1
    np.testing.assert_array_equal(found, [model.predict_interval(Q[:1])] * 4)


def test_intervals_on_a_cluster_and_into_zarr(model, client, tmp_path):
    lazy = dd.from_pandas(Q[:300], 3)
    stored = model.predict_to_zarr(lazy, tmp_path / "bounds.zarr", "predict_interval")
    np.testing.assert_allclose(stored[:], model.predict_interval(Q[:300]), atol=1e-9)


def test_the_picture_of_a_distribution(model):
    display = kfc_dask.DistributionDisplay.from_estimator(model, Q, 3, k=5)
    np.testing.assert_allclose(
        display.quantiles, model.predict_quantiles(Q[3:4], display.levels)[0]
    )
    np.testing.assert_allclose(
        display.targets, skewed(3500, 0)[1][model.neighbors(Q[3:4], 5)[0][0]]
    )


def test_a_forest_gives_the_mean_of_its_leaves_histograms():
    rng = np.random.default_rng(0)
    inputs = np.column_stack([rng.integers(2, size=200), np.zeros(200)]).astype(float)
    inputs[inputs[:, 0] == 1, 0] = np.nan
    errors, weights = rng.integers(5, size=200) + 3.0 * np.isnan(inputs[:, 0]), rng.random(200)
    folds, groups = np.arange(200) % 2, np.isnan(inputs[:, 0])
    forest = ShapeForest.fitted(inputs, errors, weights, folds)
    # Each tree can only split the missing values from the rest, and learns from one fold.
    for query, group in [([0.0, 0.0], ~groups), ([np.nan, 0.0], groups)]:
        each = [
            np.bincount(errors[own].astype(int), weights[own], 8) / weights[own].sum()
            for own in (group & (folds == fold) for fold in (0, 1))
        ]
        np.testing.assert_allclose(forest.shares(np.array([query]))[0], np.mean(each, 0), atol=1e-6)
        held_out = forest.shares(np.array([query]), np.array([0]), of=2)[0]
        np.testing.assert_allclose(held_out, each[1], atol=1e-6)


def test_an_unseen_key_is_covered_until_an_update_brings_it():
    rng = np.random.default_rng(0)
    effects = rng.normal(0, 3, 300)

    def sales(rows, shops):
        shop, load = rng.choice(shops, rows), rng.normal(size=rows)
        X = pd.DataFrame({"load": load, "shop": [f"shop {each}" for each in shop]})
        return X, load + effects[shop] + rng.normal(0, 0.5, rows)

    old, new = np.arange(150), np.arange(150, 300)
    model, (known, truth), (unseen, theirs) = auto(), sales(2000, old), sales(2000, new)
    model.fit(*sales(2500, old))
    assert coverage(model.predict_interval(known), truth) == pytest.approx(0.9, abs=0.03)
    assert coverage(model.predict_interval(unseen), theirs) > 0.8
    assert widths(model, unseen).mean() > 3 * widths(model, known).mean()
    model.update(*sales(2500, new))
    assert coverage(model.predict_interval(unseen), theirs) > 0.85
    assert widths(model, unseen).mean() < 1.5 * widths(model, known).mean()


def test_a_trend_is_covered_and_intervals_widen_with_the_horizon():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"day": np.arange(1400), "x": rng.normal(size=1400)})
    y = 0.1 * X["day"] + 2 * rng.normal(size=1400)
    model = auto(None, split="ordered").fit(X[:1200], y[:1200])
    assert coverage(model.predict_interval(X[1200:]), y[1200:]) > 0.82
    ahead = pd.DataFrame({"day": [1200, 1400, 3000], "x": 0.0})
    assert (np.diff(widths(model, ahead)) > 0).all()


def test_a_forecast_of_whole_numbers_leaves_the_seen_ones():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"ads": rng.uniform(0, 10, 1000)})
    model = auto().fit(X, np.round(5 * X["ads"] + rng.normal(size=1000)))
    found = model.predict_frame(pd.DataFrame({"ads": [11.0, 12.0]}), interval=0.9, quantiles=[0.5])
    assert (found["lower"] < found["prediction"]).all() and (found["upper"] > [55, 60]).all()
    assert (found["q0.5"] % 1 == 0).all() and (found["q0.5"] > 53).all()


def test_a_floor_and_a_cap_bound_the_quantiles_and_the_prediction_lies_inside():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 2))
    y = np.clip(10 * X[:, 0] + 5 * X[:, 1] + rng.normal(size=3000), 0, 15)
    model = auto(None).fit(X[:1000], y[:1000])
    guess, low, high, *quantiles = model.predict_frame(
        X[1000:], interval=0.9, quantiles=LEVELS
    ).T.values
    assert ((low >= 0) & (low <= guess) & (guess <= high)).all()
    assert (np.min(quantiles), np.max(quantiles)) == (0, 15)
    assert np.mean(quantiles[3] == 0) == pytest.approx(np.mean(y == 0), abs=0.05)
    assert coverage(np.column_stack([low, high]), y[1000:]) > 0.87


def test_each_scale_of_a_learned_metric_counts_as_tuned():
    X, y = make_friedman1(200, n_features=10, noise=1.0, random_state=0)
    model = AutoCOBRARegressor(["ridge"], metric="diagonal", effort="fast", random_state=0)
    steps = model.fit(X, y).model_.combiner
    # The intercept and the member, the neighbourhoods, and the columns with two predictions.
    tuned = 1 + 2 + 3 * len(model.neighborhoods_) + 10 + 2
    assert steps.optimism(200) == pytest.approx(np.sqrt((200 + tuned) / (200 - tuned)))


@pytest.mark.slow
def test_forty_rows_are_covered():
    # One fit's coverage has a deviation of 0.08, so it takes this many to know the mean to 0.01.
    found = []
    for seed in range(48):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(1040, 5))
        y = X[:, 0] + np.sin(2 * X[:, 1]) + 0.5 * rng.normal(size=1040)
        model = AutoCOBRARegressor(random_state=seed).fit(X[:40], y[:40])
        found.append(coverage(model.predict_interval(X[40:]), y[40:]))
    assert 0.86 <= np.mean(found) <= 0.95


def test_too_few_rows_are_named_and_the_model_is_saved_all_the_same(tmp_path):
    model = auto().fit(*skewed(12, 0))
    model.save(tmp_path / "model")
    with pytest.raises(TooFewRows, match=r"12 held-out rows .* needs 19\."):
        kfc_dask.load(tmp_path / "model").predict_interval(Q[:1])


@pytest.mark.parametrize("objective", ["auto", "poisson", "gamma", "tweedie", "absolute_error"])
def test_every_objective_with_an_exposure(objective):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"risk": rng.normal(size=5000), "years": rng.uniform(0.1, 4, 5000)})
    means = X["years"] * np.exp(0.5 * X["risk"])
    y = rng.poisson(means) if objective in ("auto", "poisson") else rng.gamma(3, means / 3)
    model = auto(None, objective=objective, exposure="years").fit(X[:1500], y[:1500])
    queries, truth = X[1500:], y[1500:]
    frame = model.predict_frame(queries, interval=0.9)
    np.testing.assert_allclose(frame["prediction"], model.predict(queries))
    assert (frame >= 0).all(axis=None)
    for half in (queries["years"] < 2).to_numpy(), (queries["years"] >= 2).to_numpy():
        assert coverage(frame[["lower", "upper"]][half], truth[half]) > 0.85
    assert coverage(frame[["lower", "upper"]], truth) < 0.94
    assert not model.predict_interval(queries[:3].assign(years=0.0)).any()
    with pytest.raises(ValueError, match="'years' must be zero or more, and in row 1"):
        model.predict_interval(queries[:2].assign(years=[1.0, -1.0]))


def test_rows_count_by_their_weights():
    rng = np.random.default_rng(0)
    X, is_wild = rng.normal(size=(2000, 1)), rng.random(2000) < 0.5
    y = X[:, 0] + np.where(is_wild, 5, 1) * rng.normal(size=2000)
    model = auto().fit(X, y, sample_weight=np.where(is_wild, 0.001, 1))
    assert widths(model, X).mean() == pytest.approx(2 * 1.645, rel=0.12)


def test_a_constant_target_has_intervals_of_no_width():
    bounds = auto().fit(Q[:200], np.full(200, -3.0)).predict_interval(Q[200:210])
    np.testing.assert_allclose(bounds, -3.0)


def test_spells_of_large_errors_widen_the_intervals_in_time_order():
    rng = np.random.default_rng(0)
    X, noise = rng.normal(size=(2400, 1)), rng.normal(size=2400)
    spells = np.repeat(rng.choice([0.5, 1.5], 12), 200)
    steady, uneven = (
        auto(split="ordered").fit(X, X[:, 0] + size * noise).model_.distribution().factor
        for size in (1.0, spells)
    )
    assert steady < 1.06 and uneven > 1.3


def test_the_summary_tells_the_loss_on_new_rows_beside_the_best_member(model):
    summary = model.summary()
    assert summary["rmse"].iloc[-1] == pytest.approx(np.std(model.predict(Q) - TRUTH), rel=0.03)
    np.testing.assert_allclose(
        summary["vs_best_member"], summary["rmse"] / summary["rmse"]["ridge"]
    )
