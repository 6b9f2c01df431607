"""Neighbours, support and pictures."""

import dask.array as da
import numpy as np
import oracle
import pytest
from conftest import noisy_labels, noisy_predictions, nothing_computed
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from scipy.special import softmax
from sklearn.calibration import calibration_curve

import kfc_dask
from kfc_dask import CombinedClassifier, GradientCOBRA, KFCRegressor, MixCOBRARegressor

P, y = noisy_predictions(300)
Q = noisy_predictions(40, seed=1)[0]


def assert_explains(model, queries, u, k, kernel=("rbf", {})):
    logs = oracle.log_weights(u, kernel[0], **kernel[1])
    with np.errstate(invalid="ignore"):
        shares = np.nan_to_num(softmax(logs, axis=1))
    nearest = np.argsort(u, axis=1, kind="stable")[:, :k]
    with nothing_computed():
        lazy = da.from_array(queries, 17)
        (indices, found), support = model.neighbors(lazy, k), model.support(lazy)
    np.testing.assert_array_equal(indices, nearest)
    np.testing.assert_allclose(found, np.take_along_axis(shares, nearest, axis=1), atol=1e-9)
    expected = shares.sum(axis=1) / np.maximum((shares**2).sum(axis=1), 1e-9)
    np.testing.assert_allclose(support, expected, rtol=1e-9)


@pytest.mark.parametrize("kernel", oracle.KERNELS, ids=str)
def test_every_kernel(kernel):
    options = {"kernel": kernel[0], "kernel_params": kernel[1], "min_weight": 0}
    model = GradientCOBRA(bandwidth_list=[2], calibration_chunk=110, **options)
    queries = np.concatenate([Q, Q[:3] + 2000])  # far enough for every weight to underflow
    u = 2 * oracle.scale(y, 4) * oracle.distances(queries, P)
    assert_explains(model.fit(P, y, as_predictions=True), queries, u, 7, kernel)


@given(st.integers(1, 300), st.integers(20, 300))
def test_ties_go_to_the_earliest_row_under_any_chunking(k, chunk):
    points, labels = noisy_labels(300)
    model = CombinedClassifier(bandwidth_list=[3], calibration_chunk=chunk)
    u = 3 * oracle.distances(points[:30], points, "hamming")
    assert_explains(model.fit(points, labels, as_predictions=True), points[:30], u, k)


def test_own_functions_on_a_cluster(client):
    own = {"distance": cdist, "kernel": lambda u: 1 / (1 + u), "calibration_chunk": 110}
    model = GradientCOBRA(bandwidth_list=[2], **own).fit(P, y, as_predictions=True)
    assert_explains(model, Q, 2 * oracle.scale(y, 4) * cdist(Q, P), 5, ("cauchy", {}))


@pytest.mark.parametrize(
    "model",
    [
        GradientCOBRA(["ridge"], max_calibration_rows=90),
        MixCOBRARegressor(["ridge"]),
        KFCRegressor(),
    ],
)
def test_indices_are_rows_of_the_data_given_to_fit(model):
    model.set_params(random_state=0).fit(P, y)
    indices, shares = model.neighbors(Q, len(getattr(model, "cstep_", model).y_l_))
    oracle.assert_close((shares * y[indices]).sum(axis=1), model.predict(Q), y)
    with pytest.raises(ValueError, match="k == 151"):
        model.neighbors(Q, 151)


def test_the_fallback_has_no_support_and_is_counted(tmp_path):
    model = GradientCOBRA(bandwidth_list=[2], query_chunk=16).fit(P, y, as_predictions=True)
    queries = np.concatenate([Q, Q[:3] + 2000])
    assert (model.support(queries) == 0).tolist() == [False] * 40 + [True] * 3
    assert not model.neighbors(queries)[1][-3:].any()
    assert model.predict_to_zarr(queries, tmp_path).attrs["kfc_dask"]["fell_back"] == 3
    assert kfc_dask.compare_with_base_models(model, queries, y[:43]).attrs["fell_back"] == 3


def test_pictures_show_the_models_figures():
    model = GradientCOBRA(random_state=0).fit(P, y, as_predictions=True)
    curve, chosen = kfc_dask.TuningDisplay.from_estimator(model).ax_.lines
    np.testing.assert_array_equal(curve.get_xydata(), model.optimization_outputs_["history"])
    assert chosen.get_xdata()[0] == model.bandwidth_
    mix = MixCOBRARegressor(random_state=0).fit(P**2, y, pred_features=P)
    star = kfc_dask.TuningDisplay.from_estimator(mix).ax_.lines[0]
    assert star.get_xydata().tolist() == [[mix.alpha_, mix.beta_]]

    dots = kfc_dask.PredictionDisplay.from_estimator(model, da.from_array(P, 70), y, subsample=50)
    assert len(dots.y_true) == 50
    oracle.assert_close(dots.y_pred, model.predict(P)[np.isin(y, dots.y_true)], y)
    bars = kfc_dask.BaseModelsDisplay.from_estimator(model, P, y).ax_.patches
    errors = np.column_stack([P, model.predict(P)]) - y[:, None]
    np.testing.assert_allclose([bar.get_width() for bar in bars], np.sqrt((errors**2).mean(axis=0)))

    points, labels = noisy_labels(500, classes=2)
    classifier = CombinedClassifier(random_state=0).fit(points, labels, as_predictions=True)
    diagram = kfc_dask.ReliabilityDisplay.from_estimator(classifier, points, labels)
    expected = calibration_curve(
        labels, classifier.predict_proba(points)[:, 1], n_bins=10, strategy="uniform"
    )
    np.testing.assert_allclose([diagram.prob_true, diagram.prob_pred], expected)
