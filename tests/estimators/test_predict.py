"""Predictions against the dense oracle."""

import gc
from weakref import WeakKeyDictionary

import dask.array as da
import numpy as np
import oracle
import pytest
from conftest import noisy_predictions, nothing_computed
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from kfc_dask import GradientCOBRA
from kfc_dask.engines import exact


def fixed(P, y, h=2.0, distance=("euclidean", {}), kernel=("rbf", {}), **options):
    model = GradientCOBRA(
        bandwidth_list=[h],
        distance=distance[0],
        distance_params=distance[1],
        kernel=kernel[0],
        kernel_params=kernel[1],
        **options,
    )
    return model.fit(P, y, as_predictions=True)


def suited(distance, P, Q):
    """Data and a bandwidth for which the distance tells rows apart."""
    if distance[0] == "hamming":
        return np.round(P / 3), np.round(Q / 3), 2.0
    return P, Q, 400.0 if distance[0] == "cosine" else 1.5


@pytest.mark.parametrize("kernel", oracle.KERNELS, ids=str)
@pytest.mark.parametrize("distance", oracle.DISTANCES, ids=str)
def test_every_distance_and_kernel(predictions, distance, kernel):
    P, y, Q = predictions
    P, Q, h = suited(distance, P, Q)
    expected = oracle.predict(P, y, Q, h, distance, kernel)
    assert expected.std() > 0.05 * y.std(), "the data must keep clear of the fallback"
    model = fixed(P, y, h, distance, kernel)
    oracle.assert_close(model.predict(Q), expected, y)
    model.set_params(query_chunk=33, calibration_chunk=47)
    oracle.assert_close(model.predict(Q), expected, y)

    c = oracle.scale(y, 4)
    D = oracle.distances(c * Q, c * P, distance[0], **distance[1])
    np.testing.assert_allclose(model.distances(Q), D, rtol=1e-12, atol=1e-14)
    weights = np.exp(oracle.log_weights(h * D, kernel[0], **kernel[1]))
    np.testing.assert_allclose(model.kernel_weights(Q, chunks=(40, 170)), weights, atol=1e-9)


@pytest.mark.parametrize("distance", oracle.DISTANCES, ids=str)
def test_a_few_queries_among_many_rows(distance):
    # The rows are no multiple of the lanes, and the last query is far from all of them.
    (P, y), (Q, _) = noisy_predictions(4133, 4), noisy_predictions(8, 4, 1)
    Q[-1] += 300
    P, Q, h = suited(distance, P, Q)
    for kernel in oracle.KERNELS:
        model = fixed(P, y, h, distance, kernel, algorithm="exact", max_validation_rows=10)
        expected = oracle.predict(P, y, Q, h, distance, kernel)
        oracle.assert_close(model.predict(Q), expected, y)
        oracle.assert_close(model.predict(Q[:1]), expected[:1], y)


def test_copies_for_single_queries_keep_a_limit_and_go_with_their_model(monkeypatch):
    monkeypatch.setattr(exact, "_tiled_blocks", copies := WeakKeyDictionary())
    monkeypatch.setattr(exact, "_MOST_TILED_BYTES", 300_000)  # room for one
    P, y = noisy_predictions(4200, 4)
    models = [fixed(P, y, algorithm="exact", max_validation_rows=200) for _ in range(2)]
    oracle.assert_close(models[0].predict(P[:1]), models[1].predict(P[:1]), y)
    assert len(copies) == 1
    del models
    gc.collect()
    assert not copies


def test_single_queries_answer_as_a_batch_between_other_requests():
    (P, y), (Q, _) = noisy_predictions(4500, 4), noisy_predictions(40, 4, 1)
    model = fixed(P[:4200], y[:4200], algorithm="exact", max_validation_rows=200)
    for method in ["predict", "predict_interval", "predict", "update", "predict"]:
        if method == "update":
            model.update(P[4200:], y[4200:] + 5)
        else:
            oracle.assert_close(getattr(model, method)(Q[:1]), getattr(model, method)(Q)[:1], y)


@pytest.mark.slow
def test_every_distance_and_kernel_on_a_cluster(predictions, client):
    for distance in oracle.DISTANCES:
        P, y, Q = predictions
        P, Q, h = suited(distance, P, Q)
        for kernel in oracle.KERNELS:
            model = fixed(P, y, h, distance, kernel, calibration_chunk=170)
            got = model.predict(da.from_array(Q, chunks=(40, 3)))
            oracle.assert_close(got, oracle.predict(P, y, Q, h, distance, kernel), y)


@given(
    rows=st.integers(1, 150),
    queries=st.integers(1, 70),
    columns=st.integers(1, 7),
    chunks=st.tuples(*[st.integers(5, 80)] * 4),
    log_h=st.floats(-3, 7),
    kernel=st.sampled_from(oracle.KERNELS),
)
def test_any_shape_and_chunking(rows, queries, columns, chunks, log_h, kernel):
    (P, y), (Q, _) = noisy_predictions(rows, columns), noisy_predictions(queries, columns, 1)
    h, lazy = np.exp(log_h), (da.from_array(P, (chunks[0], 2)), da.from_array(y, chunks[1]))
    model = fixed(*lazy, h, kernel=kernel, query_chunk=chunks[2], calibration_chunk=chunks[3])
    expected = oracle.predict(P, y, Q, h, kernel=kernel)
    oracle.assert_close(model.predict(da.from_array(Q, chunks[0])), expected, [0, 1])


@pytest.mark.parametrize("min_weight", [0, 1e-300, 1e-8, 0.5])
@pytest.mark.parametrize("chunk", ["auto", 29])
def test_the_fallback_is_decided_in_log_space(predictions, min_weight, chunk):
    P, y, Q = predictions
    Q = Q + np.geomspace(0.01, 1e4, len(Q))[:, None]
    got = fixed(P, y, min_weight=min_weight, calibration_chunk=chunk).predict(Q)
    oracle.assert_close(got, oracle.predict(P, y, Q, 2.0, min_weight=min_weight), y)
    assert (got[-1] == pytest.approx(y.mean())) == (min_weight > 0)


@pytest.mark.parametrize("kernel", oracle.KERNELS, ids=str)
def test_queries_whose_distances_overflow_fall_back(predictions, kernel):
    P, y, _ = predictions
    model = fixed(P, y, kernel=kernel, calibration_chunk=100)
    assert model.predict(np.full((1, 4), 1e200)) == pytest.approx(y.mean())


@pytest.mark.parametrize("order", [1, -1])
def test_sorted_rows_rescale_the_sums_many_times(order):
    P, y = noisy_predictions(3000, 1)
    rising = np.argsort(P[:, 0])[::order]
    P, y, Q = P[rising], y[rising], np.linspace(0, 20, 50)[:, None]
    oracle.assert_close(fixed(P, y, 300.0).predict(Q), oracle.predict(P, y, Q, 300.0), y)


@pytest.mark.parametrize(
    "change",
    [
        lambda P, y: (P + 1e6, y + 1e6),
        lambda P, y: (np.repeat(P, 3, axis=0), np.repeat(y, 3) + np.arange(3 * len(y)) % 3),
        lambda P, y: (P[:, :1], y),
        lambda P, y: (P.astype(np.float32), y.astype(np.float32)),
        lambda P, y: (P.astype(int), y.astype(int)),
    ],
    ids=["offset", "duplicates", "one column", "float32", "integers"],
)
def test_awkward_data(predictions, change):
    P, y = change(*predictions[:2])
    P.flags.writeable = y.flags.writeable = False
    model = GradientCOBRA(random_state=0).fit(P, y, as_predictions=True)
    got = model.predict(P)
    P, y = P.astype(float), y.astype(float)
    assert got.dtype == np.float64
    oracle.assert_close(got, oracle.predict(P, y, P, model.bandwidth_), y)
    assert model.score(P, y) > 0.85


@pytest.mark.parametrize("constant", [0.0, 0.1, -7e5])
def test_constant_targets(predictions, constant):
    P, y, Q = predictions
    model = GradientCOBRA().fit(P, np.full(len(y), constant), as_predictions=True)
    np.testing.assert_allclose(model.predict(Q), constant, rtol=1e-15)


def test_own_distance_and_kernel_see_bounded_tiles():
    (P, y), (Q, _) = noisy_predictions(2500), noisy_predictions(600, seed=1)
    seen = []

    def distance(A, B, metric):
        seen.append(len(A) * len(B))
        return cdist(A, B, metric)

    def kernel(u):
        seen.append(u.size)
        return 1 / (1 + u)

    own = (distance, {"metric": "cityblock"})
    for kernels in [(("rbf", {}),) * 2, ((kernel, None), ("cauchy", {}))]:
        expected = oracle.predict(P, y, Q, 2.0, ("manhattan", {}), kernels[1])
        oracle.assert_close(fixed(P, y, 2.0, own, kernels[0]).predict(Q), expected, y)
    assert 0 < max(seen) <= 256 * 1024


def test_an_override_changes_no_state(predictions):
    P, y, Q = predictions
    model = fixed(P, y)
    oracle.assert_close(model.predict(Q, bandwidth=7), oracle.predict(P, y, Q, 7), y)
    oracle.assert_close(model.predict(Q), oracle.predict(P, y, Q, 2), y)


def test_lazy_results_compute_nothing_and_keep_their_row_chunks(friedman):
    X, y = friedman
    X = da.from_array(X, (90, 4))
    model = GradientCOBRA(["ridge", "svr"]).fit(X, y)
    with nothing_computed():
        rowwise = [model.predict(X), model.prediction_space(X)]
        others = [model.distances(X), model.kernel_weights(X), model.distance_matrix_]
        others += [model.X_k_, model.y_k_, model.X_l_, model.y_l_, model.Y_l_norm_]
    assert all(isinstance(result, da.Array) for result in rowwise + others)
    assert all(result.chunks[0] == X.chunks[0] for result in rowwise)


def test_matrix_blocks_stay_under_64_mb():
    model = fixed(*noisy_predictions(50_000))
    for queries in (3, 20_000):
        weights = model.kernel_weights(da.zeros((queries, 4)))
        assert weights.shape == (queries, 50_000)
        assert 8 * np.prod(weights.chunksize) <= 64e6
    assert min(weights.numblocks) > 1
