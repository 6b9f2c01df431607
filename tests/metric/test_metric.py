"""The learned metric: its gradient, its neighbours, and the models that use it."""

from dataclasses import replace

import dask.array as da
import numpy as np
import oracle
import pandas as pd
import pytest
from sklearn.model_selection import PredefinedSplit

import kfc_dask
from kfc_dask import GradientCOBRA, KernelSmoother, MetricDisplay, MixCOBRARegressor
from kfc_dask.arrays.blocks import Records
from kfc_dask.arrays.inputs import from_memory
from kfc_dask.components.kernels import resolve_kernel
from kfc_dask.components.losses import REGRESSION_LOSSES, resolve_loss
from kfc_dask.metric.learning import fine_scales
from kfc_dask.metric.neighbors import Batch, find_batch
from kfc_dask.metric.objective import LocalFit, Objective

SMOOTH = [kernel for kernel in oracle.KERNELS if kernel[0] not in ("cobra", "naive")]


def ridge_in_noise(rows, seed, noise_columns=4):
    """The target follows one slanted direction, and the other columns say nothing."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, 2 + noise_columns))
    return X, np.sin(2 * (X[:, 0] + X[:, 1])) + 0.1 * rng.normal(size=rows)


(X, y), (Q, truth) = ridge_in_noise(1500, 0), ridge_in_noise(500, 1)


def rmse(model, queries=Q, **given):
    return np.sqrt(np.mean((np.asarray(model.predict(queries, **given)) - truth) ** 2))


@pytest.mark.parametrize("diagonal", [False, True])
@pytest.mark.parametrize(
    ("kernel", "loss", "classes", "prior"),
    [(kernel, "mse", 0, 0.7) for kernel in SMOOTH]
    + [(SMOOTH[0], "huber", 0, 0.0), (SMOOTH[0], "quantile", 0, 2.0), (SMOOTH[0], "mse", 3, 0.7)],
    ids=str,
)
def test_the_gradient_against_differences_of_a_dense_loss(kernel, loss, classes, prior, diagonal):
    rng, outputs = np.random.default_rng(0), classes or 1
    z, base = X[:60, :3], rng.random((60, outputs))
    target = rng.integers(classes, size=60).astype(float) if classes else y[:60]
    truths = np.eye(classes)[target.astype(int)] if classes else target[:, None]
    counts = (1 - np.eye(60)[:20]) * rng.integers(1, 4, 60)
    matrix = 0.3 * (rng.random(3) + 0.5 if diagonal else rng.normal(size=(2, 3)))
    at = LocalFit(matrix, prior, 0.8, 0.1 * rng.normal(size=(3, outputs)))

    def dense(at):
        points, stack = z * at.matrix if diagonal else z @ at.matrix.T, base + z @ at.slopes
        w = counts * np.exp(
            oracle.log_weights(oracle.distances(points[:20], points), kernel[0], **kernel[1])
        )
        guess = stack[:20] + at.gain * w @ (truths - stack) / (w.sum(axis=1) + at.prior)[:, None]
        return outputs * oracle.loss(truths[:20], guess, loss)

    objective = Objective(
        resolve_kernel(*kernel), resolve_loss(loss, None, REGRESSION_LOSSES), classes
    )
    others = np.tile(np.arange(60), (20, 1))
    batch = Batch(Records(z, target, base=base), np.arange(20), others, counts)
    score, gradient = objective.with_gradient(at, batch)
    assert score == pytest.approx(dense(at), rel=1e-10)
    for name, value in vars(at).items():
        steps = 1e-6 * np.eye(np.size(value)).reshape(-1, *np.shape(value))
        steps = steps * prior if name == "prior" else steps  # by its logarithm
        moved = [
            [dense(replace(at, **{name: value + s * step})) for s in (1, -1)] for step in steps
        ]
        expected = np.subtract(*np.transpose(moved)) / 2e-6
        np.testing.assert_allclose(
            np.ravel(getattr(gradient, name)), expected, rtol=1e-4, atol=1e-8
        )


@pytest.mark.parametrize("chunk", [1500, 211])
def test_neighbours_come_from_all_rows_and_stand_in_for_them(chunk):
    z, ranks = X.astype(np.float32), np.arange(1500)
    rows, scales = Records(z, y, ranks, ranks), np.array([3, 3, 1, 1, 0.1, 0.1])
    batch = find_batch(from_memory(rows).recut(chunk), rows[:300], scales, 700)
    D = oracle.distances(X[:300] * scales, X * scales)
    np.fill_diagonal(D, np.inf)
    listed = batch.rows.number[batch.others]
    for i in range(300):
        assert set(listed[i, batch.counts[i] == 1]) == set(np.argsort(D[i])[:31])
    for h in (0.05, 3):
        estimate = (batch.counts * np.exp(-h * np.take_along_axis(D, listed, 1))).sum(axis=1)
        assert np.mean(estimate / np.exp(-h * D).sum(axis=1)) == pytest.approx(1, abs=0.1)


def test_a_start_is_narrow_in_a_column_along_which_errors_repeat():
    rng = np.random.default_rng(0)
    z, weather = rng.uniform(0, 3, (20_000, 3)), rng.normal(size=300)
    noise = rng.normal(size=(20_000, 1))
    scales = fine_scales(z, noise + weather[(100 * z[:, 1:2]).astype(int)])
    assert 50 < scales[1] < 400
    assert scales[[0, 2]].max() < 1
    assert fine_scales(z, noise) is None


@pytest.fixture(scope="module")
def full():
    return KernelSmoother(metric="full", random_state=0).fit(X, y)


def test_predictions_are_the_kernel_mean_under_the_matrix(full, tmp_path):
    A = full.metric_.to_numpy()
    points, asked = ((rows - X.mean(axis=0)) / X.std(axis=0) @ A.T for rows in (X, Q))
    full.save(tmp_path)
    for model in (full, kfc_dask.load(tmp_path)):
        oracle.assert_close(
            model.predict(Q), oracle.weighted_mean(-oracle.distances(asked, points), y), y
        )
        assert (model.metric_kind_, list(model.metric_)) == ("full", [f"x{i}" for i in range(6)])


def test_each_freedom_pays_where_the_target_needs_it(full):
    fixed, diagonal = (
        KernelSmoother(metric=m, random_state=0).fit(X, y) for m in ("fixed", "diagonal")
    )
    assert rmse(full) < 0.12 < 0.9 * rmse(diagonal) < 0.5 * rmse(fixed)
    scales = np.diag(diagonal.metric_)
    np.testing.assert_array_equal(diagonal.metric_, np.diag(scales))
    assert scales[:2].min() > 10 * scales[2:].max()
    bars = MetricDisplay.from_estimator(full).ax_
    assert {label.get_text() for label in bars.get_yticklabels()[:2]} == {"x0", "x1"}
    assert bars.patches[0].get_width() == pytest.approx(np.linalg.norm(full.metric_, axis=0).max())


@pytest.mark.parametrize("scheduler", ["threads", pytest.param("cluster", marks=pytest.mark.slow)])
def test_chunks_and_workers_change_nothing(full, scheduler, request):
    if scheduler == "cluster":
        request.getfixturevalue("client")
    model = KernelSmoother(metric="full", calibration_chunk=400, random_state=0)
    oracle.assert_close(model.fit(da.from_array(X, (410, 4)), y).predict(Q), full.predict(Q), y)


def test_mix_cobra_corrects_a_stack_by_what_the_inputs_know():
    frame, queries = (pd.DataFrame(rows, columns=list("abcdef")) for rows in (X, Q))
    options = {"aggregator": "residual_mean", "metric": "auto", "cross_fit": 3, "random_state": 0}
    model = MixCOBRARegressor(["ridge"], **options).fit(frame, y)
    assert list(model.metric_) == [*"abcdef", "ridge"]
    assert rmse(model, queries) < 0.13
    low, high = model.predict_interval(queries).T
    assert np.mean((low <= truth) & (truth <= high)) == pytest.approx(0.9, abs=0.04)


def test_held_out_rows_may_choose_no_correction():
    noisy = X[:, 0] + np.random.default_rng(2).normal(size=len(X))
    model = GradientCOBRA(aggregator="residual_mean", metric="auto", random_state=0)
    model.fit(X, noisy, as_predictions=True)
    assert model.metric_kind_ == "none"
    linear = np.linalg.lstsq(np.column_stack([X, np.ones(len(X))]), model.predict(X))
    assert linear[1] < 1e-15
    assert linear[0][0] == pytest.approx(1, abs=0.1)


def test_the_folds_of_cv_keep_a_rows_duplicates_out_of_its_neighbours():
    noise = np.random.default_rng(3).normal(size=300)
    copies, targets, group = np.repeat(X[:300], 3, axis=0), np.repeat(noise, 3), np.arange(900) // 3
    model = KernelSmoother(metric="diagonal", random_state=0)
    assert model.fit(copies, targets).optimization_outputs_["score"] < 0.1
    model.set_params(cv=PredefinedSplit(group % 5))
    assert model.fit(copies, targets).optimization_outputs_["score"] > 0.7


@pytest.mark.slow
def test_a_wide_table_goes_through_a_choice_of_columns():
    (wide, targets), (queries, wanted) = (
        ridge_in_noise(n, s, 498) for n, s in ((2500, 0), (300, 1))
    )
    targets, wanted = targets + np.abs(wide[:, 7]), wanted + np.abs(queries[:, 7])
    model = KernelSmoother(metric="auto", random_state=0).fit(wide, targets)
    assert len(model.metric_) <= 32
    assert model.metric_.shape[1] == 500
    assert model.score(queries, wanted) > 0.3


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (GradientCOBRA(metric="full", distance="manhattan"), "needs distance='euclidean'"),
        (MixCOBRARegressor(metric="auto", beta_list=[1]), "needs no alpha_list or beta_list"),
        (KernelSmoother(metric="diagonal", kernel="naive"), "not a step"),
        (KernelSmoother(metric="mahalanobis"), "Known: auto, diagonal, fixed, full"),
    ],
)
def test_bad_settings(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(None, None)
