"""Ensembles whose members are sometimes absent, and pools that are frozen."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from conftest import noisy_labels, noisy_predictions
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, Ridge

import kfc_dask
from kfc_dask import AutoCOBRARegressor, CombinedClassifier, GradientCOBRA, MixCOBRARegressor

READY = {"as_predictions": True}


def with_gaps(P, share=0.3, seed=0):
    return np.where(np.random.default_rng(seed).random(P.shape) < share, np.nan, P)


class Patchy(Ridge):
    """Has no answer where the first column is high."""

    def predict(self, X):
        return np.where(np.asarray(X)[:, 0] > 0.8, np.nan, super().predict(X))


def test_a_gap_gets_the_regression_on_the_other_members():
    P, y = noisy_predictions(5000)
    P = P * [1, 2, 1, 1] + [0, 0, 5, 0]  # a row's mean would be far off
    model = GradientCOBRA(missing="impute", bandwidth_list=[1]).fit(with_gaps(P), y, **READY)
    for absent in [1], [0, 2]:
        others, Q = np.delete(P, absent, axis=1), P[:200].copy()
        Q[:, absent] = np.nan
        expected = LinearRegression().fit(others, P[:, absent]).predict(others[:200])
        filled = model.prediction_space(Q)
        np.testing.assert_allclose(filled[:, absent], expected, atol=0.2)
        np.testing.assert_array_equal(np.delete(filled, absent, axis=1), others[:200])


@pytest.mark.parametrize(
    "model",
    [
        GradientCOBRA(),
        GradientCOBRA(aggregator="residual_mean"),
        GradientCOBRA(aggregator="residual_mean", metric="diagonal"),
        MixCOBRARegressor(one_parameter=True),
    ],
)
@pytest.mark.slow
def test_gaps_cost_little_and_a_blank_row_gets_the_fallback(model, tmp_path):
    (P, y), (Q, truth) = noisy_predictions(1500), noisy_predictions(1000, seed=1)
    P, Q = with_gaps(P), with_gaps(Q, seed=1)
    with pytest.raises(ValueError, match="Found NaN"):
        model.fit(P, y, **READY)
    model.set_params(missing="impute", random_state=0).fit(P, y, **READY).save(tmp_path)
    model, blank = kfc_dask.load(tmp_path), np.isnan(Q).all(axis=1)
    assert len(model.y_l_) == np.isfinite(P).any(axis=1).sum() < len(P)
    found = model.predict_frame(Q, interval=0.9, support=True)
    assert np.sqrt(np.mean((found["prediction"] - truth)[~blank] ** 2)) < 0.9
    assert 0.86 < np.mean((found["lower"] <= truth) & (truth <= found["upper"])) < 0.94
    assert blank.any() and (found["prediction"][blank] == model.global_mean_).all()
    assert (found["support"][blank] == 0).all() and (found["support"][~blank] > 0).all()
    assert (found["upper"] - found["lower"])[blank].min() > 2 * y.std()
    np.testing.assert_allclose(model.predict(da.from_array(Q, (90, 4))), found["prediction"])
    assert len(model.update(Q, truth).y_l_) == np.isfinite(np.r_[P, Q]).any(axis=1).sum()


@pytest.mark.parametrize("kind", [GradientCOBRA, AutoCOBRARegressor])
def test_a_member_that_is_sometimes_absent(kind, friedman):
    X, y = friedman
    model = kind([Patchy(), "ridge"], missing="impute", random_state=0).fit(X, y)
    P = model.prediction_space(X)
    np.testing.assert_allclose(P[:, 0], P[:, 1], atol=1e-2)
    assert model.score(X, y) > 0.6


@pytest.mark.parametrize("names", [np.array([0.0, 1, 2]), np.array(["a", "b", "c"], object)])
def test_a_missing_label_is_the_others_majority(names):
    P, y = noisy_labels(400)
    frame = pd.DataFrame(names[P]).mask(np.isnan(with_gaps(P)))
    model = CombinedClassifier(missing="impute").fit(frame, names[y], **READY)
    Q = pd.DataFrame(names[[[2, 1, 1, 0], [0] * 4]]).mask(np.array([[0, 0, 0, 1], [1] * 4], bool))
    assert model.prediction_space(Q)[0].tolist() == names[[2, 1, 1, 1]].tolist()
    np.testing.assert_allclose(model.predict_proba(Q)[1], np.mean(model.y_l_[:, None] == names, 0))


def test_what_cannot_be_imputed(predictions):
    P, y, _ = predictions
    with pytest.raises(ValueError, match="only gaps in column 2 of X"):
        GradientCOBRA(missing="impute").fit(P * [1, 1, np.nan, 1], y, **READY)
    P[5, :2] = np.nan, np.inf
    with pytest.raises(ValueError, match="infinity in column 1 of X, first at row 5"):
        GradientCOBRA(missing="impute").fit(P, y, **READY)


def test_a_frozen_pool_lets_all_rows_calibrate(friedman):
    X, y = friedman
    pool = [FrozenEstimator(Ridge(alpha).fit(X[:50], y[:50])) for alpha in (0.1, 9)]
    model = GradientCOBRA(pool, random_state=0).fit(X, y, split_ratio=0)
    ready = GradientCOBRA(random_state=0).fit(P := model.prediction_space(X), y, **READY)
    assert model.X_k_ is None and len(model.y_l_) == 400
    np.testing.assert_allclose(model.predict(X), ready.predict(P))
    with pytest.raises(ValueError, match=r"no rows to train 'svr'.*FrozenEstimator"):
        GradientCOBRA([*pool, "svr"]).fit(X, y, split_ratio=0)
