"""The tree's promise, and float32, against the dense oracle."""

import dask.array as da
import numpy as np
import oracle
import pytest
from conftest import noisy_predictions, nothing_computed

import kfc_dask
from kfc_dask import GradientCOBRA, KFCRegressor, MixCOBRARegressor
from kfc_dask.fitting import searching

ROWS = 20_000


def awkward(kind, rows, seed):
    rng = np.random.default_rng(seed)
    signal = {
        "heavy tails": lambda: 3 * rng.standard_t(2.5, rows),
        "clustered": lambda: rng.choice([-300, 0, 1, 50], rows, p=[0.002, 0.5, 0.3, 0.198]),
    }.get(kind, lambda: 3 * rng.normal(size=rows))()
    P = signal[:, None] + rng.normal(size=(rows, 3)) * [0.2, 0.4, 0.6]
    y = signal + np.sin(signal) + rng.normal(size=rows)
    if kind == "duplicated":
        P = P.round()
    order = np.argsort(y) if kind == "sorted" else slice(None)
    return P[order], y[order]


def assert_promise_kept(model, P, y, Q, found=None):
    distance, kernel = (model.distance, {}), (model.kernel, model.kernel_params or {})
    exact = [oracle.predict(P, y, q, model.bandwidth_, distance, kernel) for q in np.split(Q, 4)]
    found = model.predict(Q) if found is None else found
    errors = np.abs(found - np.concatenate(exact)) / np.sqrt(model.optimization_outputs_["score"])
    assert model.algorithm_ == "tree", model.algorithm_reason_
    assert model.approximation_error_ <= model.approx_tol
    assert np.sqrt(np.mean(errors**2)) <= model.approx_tol
    assert errors.max() <= 10 * model.approx_tol
    return errors


def fitted(P, y, **options):
    options = {"algorithm": "tree", "max_validation_rows": 2000, "random_state": 0} | options
    return GradientCOBRA(**options).fit(P, y, as_predictions=True)


@pytest.mark.parametrize("kind", ["plain", "heavy tails", "clustered", "duplicated", "sorted"])
@pytest.mark.parametrize("kernel", ["rbf", "epanechnikov"])
def test_the_promise_on_awkward_data(kind, kernel, small_cells):
    (P, y), Q = awkward(kind, ROWS, 0), awkward(kind, 600, 1)[0]
    model = fitted(P, y, kernel=kernel)
    assert_promise_kept(model, P, y, Q)
    outside = np.concatenate([P.max(axis=0) + np.abs(Q[:100]) / 2, Q[:100] * [1, -1, 2]])
    assert_promise_kept(model, P, y, outside)


@pytest.mark.parametrize("distance", ["euclidean", "sqeuclidean"])
@pytest.mark.parametrize("kernel", oracle.KERNELS, ids=str)
def test_the_promise_for_every_kernel(distance, kernel):
    (P, y), Q = awkward("plain", ROWS, 0), awkward("plain", 400, 1)[0]
    model = fitted(P, y, distance=distance, kernel=kernel[0], kernel_params=kernel[1])
    assert assert_promise_kept(model, P, y, Q).max() > 0


def test_a_tighter_tolerance_and_a_fixed_bandwidth():
    (P, y), Q = awkward("plain", ROWS, 0), awkward("plain", 400, 1)[0]
    loose, tight = (fitted(P, y, bandwidth_list=[9], approx_tol=tol) for tol in (0.02, 0.001))
    scored = fitted(P, y, bandwidth_list=[9, 9], algorithm="exact").optimization_outputs_["score"]
    assert tight.optimization_outputs_["score"] == pytest.approx(scored, rel=1e-3)
    assert assert_promise_kept(tight, P, y, Q).max() < assert_promise_kept(loose, P, y, Q).max()
    oracle.assert_close(loose.predict(Q, bandwidth=3), oracle.predict(P, y, Q, 3), y)


def test_tuning_through_the_trees_finds_the_exact_optimum(monkeypatch):
    monkeypatch.setattr(searching, "_TUNED_EXACTLY", 0)
    P, y = awkward("heavy tails", ROWS, 0)
    found, best = fitted(P, y), fitted(P, y, algorithm="exact").optimization_outputs_["score"]
    assert found.optimization_outputs_["evaluations"] < 40
    rescored = fitted(P, y, algorithm="exact", bandwidth_list=[found.bandwidth_] * 2)
    assert rescored.optimization_outputs_["score"] <= 1.002 * best


def test_out_of_core_on_a_cluster_and_saved(client, tmp_path, small_cells):
    (P, y), Q = awkward("plain", ROWS, 0), awkward("plain", 400, 1)[0]
    model = fitted(da.from_array(P, 3000), y, store=tmp_path / "spaces")
    model.save(tmp_path / "model")
    loaded = kfc_dask.load(tmp_path / "model")
    with nothing_computed():
        lazy = loaded.predict(da.from_array(Q, 150))
    assert assert_promise_kept(loaded, P, y, Q, lazy.compute()).max() > 1e-6


@pytest.mark.parametrize(
    ("options", "columns", "rows", "reason"),
    [
        ({"distance": "manhattan"}, 3, 3000, "needs the euclidean"),
        ({"kernel": lambda u: 1 / (1 + u), "bandwidth_list": [1]}, 3, 3000, "built-in kernel"),
        ({}, 3, 500, "2,000 calibration rows"),
        ({}, 40, 6000, "the tree costs"),
    ],
)
def test_the_exact_sum_runs_where_the_tree_does_not_pay(options, columns, rows, reason):
    P = np.random.default_rng(0).normal(size=(rows, columns))
    model, exact = (fitted(P, P.sum(axis=1), algorithm=a, **options) for a in ("tree", "exact"))
    assert (model.algorithm_, model.approximation_error_) == ("exact", 0)
    assert reason in model.algorithm_reason_
    np.testing.assert_array_equal(model.predict(P[:99]), exact.predict(P[:99]))


def test_constant_targets_and_kfc():
    P, y = awkward("plain", 8000, 0)
    np.testing.assert_allclose(fitted(P, np.full(8000, 7.0)).predict(P[:99]), 7.0)
    model = KFCRegressor(combiner_params={"algorithm": "tree"}, random_state=0).fit(P, y)
    assert model.cstep_.algorithm_ == "tree"
    assert model.score(P, y) > 0.85


@pytest.mark.parametrize("distance", oracle.DISTANCES, ids=str)
@pytest.mark.parametrize("kernel", oracle.KERNELS[:7], ids=str)
def test_float32(distance, kernel):
    (P, y), Q = noisy_predictions(2500), noisy_predictions(40, seed=1)[0]
    P, y, Q = (array + 1e6 for array in (P, y, np.concatenate([Q, Q[:5] + 30])))
    h = 2 / np.median(
        oracle.distances(*[P[:50] * oracle.scale(y, 4)] * 2, distance[0], **distance[1]) + 1e-15
    )
    options = {"distance_params": distance[1], "kernel_params": kernel[1], "bandwidth_list": [h]}
    options |= {"distance": distance[0], "kernel": kernel[0], "algorithm": "exact"}
    single, double = (fitted(P, y, dtype=dtype, **options) for dtype in ("float32", "float64"))
    unsuited = distance[0] in ("cosine", "hamming") or kernel[0] == "epanechnikov"
    assert single.dtype_ == ("float64" if unsuited else "float32")
    oracle.assert_close(single.predict(Q), double.predict(Q), y, 1e-4)
    assert np.array_equal(single.predict(Q), double.predict(Q)) == unsuited


def test_float32_in_two_spaces(predictions):
    P, y, Q = predictions
    models = (MixCOBRARegressor(dtype=dtype, random_state=0) for dtype in (np.float32, "float64"))
    oracle.assert_close(
        *(m.fit(P**2, y, pred_features=P).predict(Q**2, Q) for m in models), y, 1e-4
    )


@pytest.mark.parametrize("options", [{"algorithm": "fast"}, {"approx_tol": 0}, {"dtype": "int32"}])
def test_bad_settings(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        GradientCOBRA(**options).fit(None, None)
