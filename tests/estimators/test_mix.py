"""MixCOBRA against dense formulas."""

from itertools import product

import dask.array as da
import numpy as np
import oracle
import pandas as pd
import pytest
from conftest import noisy_predictions, nothing_computed
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from kfc_dask import GradientCOBRA, MixCOBRARegressor


def two_spaces(rows, seed=0):
    """Inputs that know something of y which the predictions do not."""
    P, y = noisy_predictions(rows, 3, seed)
    X = np.random.default_rng(seed + 100).normal(size=(rows, 2))
    return X, P, y + 2 * X[:, 0]


X, P, y = two_spaces(260)
QX, QP, _ = two_spaces(50, 1)
CX, CY = oracle.scale(X, 3, 5.0), oracle.scale(y, 3, 50.0)


def mixed(A, B, alpha, beta, /, name="euclidean", **params):
    DX = oracle.distances(CX * A, CX * X, name, **params)
    return alpha * DX + beta * oracle.distances(CY * B, CY * P, name, **params)


def fitted(**options):
    return MixCOBRARegressor(random_state=0, **options).fit(X, y, pred_features=P)


def test_one_query_among_many_rows():
    many_X, many_P, many_y = two_spaces(4133)
    model = MixCOBRARegressor(alpha_list=[0.7], beta_list=[0.9], algorithm="exact")
    model.fit(many_X, many_y, pred_features=many_P)
    cx, cy = oracle.scale(many_X, 3, 5.0), oracle.scale(many_y, 3, 50.0)
    u = 0.7 * cdist(cx * QX[:1], cx * many_X) + 0.9 * cdist(cy * QP[:1], cy * many_P)
    expected = oracle.weighted_mean(-u, many_y)
    oracle.assert_close(model.predict(QX[:1], pred_X=QP[:1]), expected, many_y)


@pytest.mark.parametrize("distance", oracle.DISTANCES, ids=str)
@pytest.mark.parametrize("kernel", oracle.KERNELS, ids=str)
def test_predictions_and_scores_for_every_distance_and_kernel(distance, kernel):
    alphas, betas = [0.0, 0.7], [0.0, 0.11, 0.9]
    model = fitted(
        alpha_list=alphas,
        beta_list=betas,
        distance=distance[0],
        distance_params=distance[1],
        kernel=kernel[0],
        kernel_params=kernel[1],
    )

    def logs(A, B, *scales):
        u = mixed(A, B, *scales, distance[0], **distance[1])
        return oracle.log_weights(u, kernel[0], **kernel[1])

    history, pairs = model.optimization_outputs_["history"], list(product(alphas, betas))
    np.testing.assert_array_equal(history[["alpha", "beta"]], pairs)
    scores = [oracle.cv_score(logs(X, P, *pair), y, model.cv_folds_) for pair in pairs]
    np.testing.assert_allclose(history["score"], scores, rtol=1e-9)
    for pair in pairs:
        expected = oracle.weighted_mean(logs(QX, QP, *pair), y)
        oracle.assert_close(model.predict(QX, QP, *pair), expected, y)


@given(st.integers(7, 260), st.integers(7, 260), st.integers(9, 60), st.integers(30, 300))
def test_any_chunking(x_chunk, p_chunk, query_chunk, calibration_chunk):
    chunks = {"query_chunk": query_chunk, "calibration_chunk": calibration_chunk}
    model = MixCOBRARegressor(alpha_list=[3], beta_list=[0.5], **chunks)
    model.fit(da.from_array(X, x_chunk), y, pred_features=da.from_array(P, (p_chunk, 2)))
    with nothing_computed():
        lazy = model.predict(da.from_array(QX, x_chunk), da.from_array(QP, p_chunk))
    oracle.assert_close(lazy, oracle.weighted_mean(-mixed(QX, QP, 3, 0.5), y), y)


@pytest.mark.slow
def test_the_search_on_a_cluster_is_the_one_on_threads(request):
    expected = fitted()
    request.getfixturevalue("client")
    model = fitted(calibration_chunk=140)
    np.testing.assert_allclose(model.predict(QX, QP), expected.predict(QX, QP), rtol=1e-9)


def test_one_parameter():
    model = fitted(one_parameter=True, alpha_list=[0.3, 1, 3])
    both, queries = np.hstack([CX * X, CY * P]), np.hstack([CX * QX, CY * QP])
    np.testing.assert_allclose(model.mix_features_, both)
    D = oracle.distances(both, both)
    np.testing.assert_allclose(model.distance_matrix_mix_, D, atol=1e-12)
    scores = [oracle.cv_score(-h * D, y, model.cv_folds_) for h in (0.3, 1, 3)]
    np.testing.assert_allclose(model.optimization_outputs_["history"]["score"], scores, rtol=1e-4)
    assert model.alpha_ == model.bandwidth_ == (0.3, 1, 3)[np.argmin(scores)]
    D = oracle.distances(queries, both)
    np.testing.assert_allclose(model.distances(QX, QP), D)
    oracle.assert_close(model.predict(QX, QP, bandwidth=2), oracle.weighted_mean(-2 * D, y), y)


def test_the_pool_and_pred_x_give_the_same_space(friedman):
    inputs, targets = friedman
    model = MixCOBRARegressor(["ridge", "svr"], random_state=0).fit(inputs, targets)
    space = model.prediction_space(inputs)
    DX, DP = model.distances(inputs)
    np.testing.assert_allclose(DX, cdist(inputs * oracle.scale(inputs, 2, 5), model.X_l_norm_))
    np.testing.assert_allclose(DP, cdist(space * oracle.scale(targets, 2, 50), model.Y_l_norm_))
    u = model.alpha_ * np.asarray(DX) + model.beta_ * np.asarray(DP)
    np.testing.assert_allclose(model.kernel_weights(inputs), np.exp(-u))
    for got in (model.predict(inputs), model.predict(inputs, space)):
        oracle.assert_close(got, oracle.weighted_mean(-u, model.y_l_), targets)


def test_as_predictions_is_symmetric():
    options = {"alpha_list": [1.0], "beta_list": [0.5], "random_state": 0}
    short = MixCOBRARegressor(**options).fit(P, y, as_predictions=True)
    full = MixCOBRARegressor(**options).fit(P, y, pred_features=P)
    np.testing.assert_array_equal(short.predict(QP), full.predict(QP, QP))


def test_own_distance_and_kernel(tmp_path):
    options = {"alpha_list": [0, 2], "beta_list": [0.2, 1]}
    built_in = fitted(distance="manhattan", **options)
    for own in ({}, {"kernel": lambda u: np.exp(-u)}):
        model = fitted(distance=lambda A, B: cdist(A, B, "cityblock"), **options, **own)
        histories = (each.optimization_outputs_["history"] for each in (model, built_in))
        np.testing.assert_allclose(*histories, rtol=1e-9)
        oracle.assert_close(model.predict(QX, QP), built_in.predict(QX, QP), y)
    stored = model.predict_to_zarr(QX, tmp_path / "d", "distances", pred_X=QP, space="p")
    np.testing.assert_allclose(stored[:], cdist(CY * QP, CY * P, "cityblock"))


@pytest.mark.parametrize("kernel", ["rbf", "biweight"])
def test_the_default_search_matches_a_wide_grid(kernel):
    grid = np.geomspace(0.01, 100, 30)
    wide = fitted(alpha_list=grid, beta_list=grid, kernel=kernel)
    for lists in ({}, {"alpha_list": grid}, {"beta_list": grid}):
        found = fitted(kernel=kernel, **lists).optimization_outputs_
        assert found["score"] <= 1.005 * wide.optimization_outputs_["score"]


def test_useless_inputs_cost_nothing():
    targets = y - 2 * X[:, 0]
    alone = GradientCOBRA(random_state=0).fit(P, targets, as_predictions=True)
    for inputs in (X, np.ones_like(X)):
        found = MixCOBRARegressor(random_state=0).fit(inputs, targets, pred_features=P)
        outputs = found.optimization_outputs_
        assert (outputs["history"]["alpha"] == 0).any()
        assert outputs["score"] <= 1.0001 * alone.optimization_outputs_["score"]


def test_bad_input():
    frame = pd.DataFrame(P, columns=list("abc"))
    model = MixCOBRARegressor().fit(X, y, pred_features=frame)
    holed = np.where(np.arange(260)[:, None] * [0, 1] == 7, np.nan, X)
    text = pd.DataFrame({"size": X[:, 0], "town": "Oslo"})
    for message, work in {
        "pred_features has 259": lambda: model.fit(X, y, pred_features=P[1:]),
        "NaN in column 1 of X, first at row 7": lambda: MixCOBRARegressor().fit(holed, y),
        "numbers in column 'town'": lambda: MixCOBRARegressor().fit(text, y),
        "NaN in column 1 of X": lambda: model.predict(holed, P),
        "pass the queries' predictions as pred_X": lambda: model.predict(QX),
        "pred_X has 2 columns": lambda: model.predict(QX, QX),
        "pred_X has 260": lambda: model.predict(QX, P),
        "but fit saw": lambda: model.predict(X, frame[list("bac")]),
        "alpha must be zero or positive": lambda: model.predict(QX, QP, alpha=-1),
        "pass alpha and beta": lambda: model.predict(QX, QP, bandwidth=1),
        "no beta": lambda: fitted(one_parameter=True, beta_list=[1]),
    }.items():
        with pytest.raises(ValueError, match=message):
            work()
