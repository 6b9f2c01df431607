"""One tree over all rows: its nodes and cells, and every result that goes through it."""

import gc
import tempfile

import dask.array as da
import numpy as np
import oracle
import pytest
import zarr
from dask.callbacks import Callback
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from test_tree import ROWS, awkward, fitted

import kfc_dask
from kfc_dask import CombinedClassifier, KernelSmoother, MixCOBRARegressor
from kfc_dask.arrays import shuffling
from kfc_dask.engines.base import Summands
from kfc_dask.engines.tree import nodes
from kfc_dask.engines.tree.cells import Frame
from kfc_dask.engines.tree.partition import cells_of, planes_of, tree_order
from kfc_dask.fitting import searching
from kfc_dask.io.store import records, scratch

pytestmark = pytest.mark.usefixtures("small_cells")
(P, y), Q = awkward("plain", ROWS, 0), awkward("plain", 400, 1)[0]


def assert_within_the_promise(model, found, expected):
    assert model.algorithm_ == "tree", model.algorithm_reason_
    gaps = (found - expected).reshape(len(found), -1)
    errors = np.linalg.norm(gaps, axis=1) / np.sqrt(model.optimization_outputs_["score"])
    assert 0 < np.sqrt(np.mean(errors**2)) <= model.approx_tol
    assert errors.max() <= 10 * model.approx_tol


def kernel_of(model, P, Q):
    return np.exp(-model.bandwidth_ * model.normalize_constant_ * cdist(Q, P))


@given(st.integers(1, 5000), st.integers(1, 4), st.integers(0, 3))
def test_every_node_summarises_its_rows(count, width, decimals):
    rng = np.random.default_rng(count)
    rows, kept = rng.normal(size=(count, width)).round(decimals), rng.random(count) < 0.8
    order = tree_order(rows)
    assert np.array_equal(np.sort(order), np.arange(count))
    rows, weights, v = rows[order], rng.uniform(0.5, 2, count), rng.normal(size=count)
    values = np.column_stack([weights, weights * v])
    frame = Frame(np.zeros(width), np.eye(width), np.ones(width))
    tree = nodes.summarised(rows, frame, values, kept, np.zeros(width), width, 1, np.float64)
    root, size = tree.nodes[-2 * tree.lines.node : -tree.lines.node], 16
    while 16 * size < count:
        size *= 16
    for child, start in enumerate(range(0, count, size)):
        mine = start + np.flatnonzero(kept[start : start + size])
        x, w, z = rows[mine], weights[mine], v[mine]
        if not len(mine):
            assert not root[:, child].any()
            continue
        gaps = x - w @ x / w.sum()
        _, parts = np.unique(mine // (size // 16), return_inverse=True)
        deviations = np.bincount(parts, w * (z - w @ z / w.sum()))
        scatter = np.sqrt(w.sum() * (deviations**2 / np.bincount(parts, w)).sum())
        peak = root[nodes.PEAK, child]
        assert peak >= np.abs(deviations).max() - 1e-9
        radius = np.linalg.norm(np.ptp(x, axis=0)) / 2
        boxes = [x.min(axis=0), x.max(axis=0), x[0] - gaps[0], w @ gaps**2 / w.sum(), w * z @ gaps]
        expected = np.concatenate([[scatter, peak, radius, 0, w.sum(), w @ z], *boxes])
        np.testing.assert_allclose(root[:, child], expected, atol=1e-9)


@pytest.mark.parametrize("decimals", [3, -1])
def test_cells_are_of_one_size_even_if_most_rows_are_equal(decimals):
    points, numbers = P.round(decimals), np.arange(ROWS)
    counts = np.bincount(cells_of(planes_of(points[::7], numbers[::7], 11), points, numbers))
    assert len(counts) == 11
    assert 0.8 * ROWS / 11 < counts.min() <= counts.max() < 1.2 * ROWS / 11


def test_no_chunk_store_or_batch_changes_an_answer(tmp_path, monkeypatch):
    expected = (model := fitted(P, y, bandwidth_list=[9])).predict(Q)
    assert [model.predict(Q[i : i + 1])[0] for i in range(20)] == expected[:20].tolist()
    options = {"bandwidth_list": [9], "calibration_chunk": 777, "query_chunk": 33}
    shuffled = fitted(da.from_array(P, 1900), y, store=tmp_path, **options)
    oracle.assert_close(shuffled.predict(Q), expected, y)

    # Without a store, a large tree lies in the temporary folder for as long as its model lives.
    monkeypatch.setattr(scratch, "HELD_BYTES", 1000)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    (tmp_path / "temporary").mkdir()
    large = fitted(da.from_array(P, 7000), y, bandwidth_list=[9])
    oracle.assert_close(large.predict(Q), expected, y)
    assert list((tmp_path / "temporary").glob("calibration-*"))
    del large
    gc.collect()
    assert not list((tmp_path / "temporary").glob("calibration-*"))


def test_a_cluster_grows_the_same_tree(client, tmp_path):
    model = fitted(da.from_array(P, 3000), y, bandwidth_list=[9], store=tmp_path)
    expected = fitted(P, y, bandwidth_list=[9]).predict(Q)
    oracle.assert_close(model.predict(da.from_array(Q, 70)).compute(), expected, y)


@pytest.mark.parametrize("on_a_cluster", [False, True])
@pytest.mark.slow
def test_many_queries_travel_to_their_cells_and_back(on_a_cluster, request, tmp_path, monkeypatch):
    if on_a_cluster:
        request.getfixturevalue("client")
    monkeypatch.setattr(shuffling, "BLOCKS_A_ROUND", 3)
    monkeypatch.setattr(shuffling, "_ROWS_A_QUERY", ROWS)
    model, queries = fitted(P, y, bandwidth_list=[9], store=tmp_path / "store"), Q.copy()
    queries[[5, 399]] = 1e6
    expected = model.predict_interval(queries)
    lazy = model.set_params(query_chunk=70).predict_interval(da.from_array(queries, 150))
    assert any("barrier" in str(key) for key in dict(lazy.dask))
    oracle.assert_close(lazy.compute(), expected, y)
    output = model.predict_to_zarr(queries, tmp_path / "out")
    assert output.attrs["kfc_dask"]["fell_back"] == 2
    (tmp_path / "out/c/4").unlink()
    output = model.predict_to_zarr(queries, tmp_path / "out", resume=True)
    oracle.assert_close(output[:], expected.mean(axis=1), y)


def test_no_block_of_the_input_waits_for_its_routed_results(tmp_path):
    model = fitted(P, y, bandwidth_list=[9], store=tmp_path / "store", query_chunk=50)
    tasks, awaited = [], []

    def note_inputs(key, graph, state):
        tasks.append(str(key))
        if "write" in str(key):
            awaited.extend(np.shape(state["cache"][each]) for each in state["dependencies"][key])

    with Callback(pretask=note_inputs):
        model.predict_to_zarr(zarr.array(Q), tmp_path / "out")
    assert any("barrier" in task for task in tasks)
    assert awaited and (50, Q.shape[1]) not in awaited


def test_other_machines_without_a_store_order_the_rows_in_each_task(client, monkeypatch):
    monkeypatch.setattr(scratch, "HELD_BYTES", 1000)
    monkeypatch.setattr("kfc_dask.engines.tree.fitting.is_remote", lambda: True)
    model = fitted(da.from_array(P, 3000), y, bandwidth_list=[9])
    assert_within_the_promise(model, model.predict(Q), oracle.predict(P, y, Q, 9))


def test_a_query_reads_only_the_cells_that_it_opens_and_those_once(tmp_path, monkeypatch):
    fitted(P, y, bandwidth_list=[200]).save(tmp_path)
    monkeypatch.setattr(records, "LOADED_BYTES", 0)
    model, read, rows_read = kfc_dask.load(tmp_path), records.StoredRecords.read, []

    def counting(self, start, stop):
        rows_read.append(stop - start)
        return read(self, start, stop)

    monkeypatch.setattr(records.StoredRecords, "read", counting)
    assert model.predict(Q[:1]) == model.predict(Q[:1])
    assert 0 < sum(rows_read) < ROWS / 3


@pytest.mark.parametrize("kind", ["heavy tails", "duplicated"])
@pytest.mark.parametrize("bandwidth", [10.0, 500.0])
def test_neighbors_are_exact_and_shares_and_support_near(kind, bandwidth):
    (P, y), Q = awkward(kind, ROWS, 0), awkward(kind, 300, 1)[0]
    weights = np.random.default_rng(0).uniform(0.5, 2, ROWS)
    tree, exact = (
        kfc_dask.GradientCOBRA(algorithm=algorithm, bandwidth_list=[bandwidth], random_state=0).fit(
            P, y, as_predictions=True, sample_weight=weights
        )
        for algorithm in ("tree", "exact")
    )
    assert tree.algorithm_ == "tree"
    (found, shares), (expected, exact_shares) = tree.neighbors(Q, 25), exact.neighbors(Q, 25)
    np.testing.assert_array_equal(found, expected)
    np.testing.assert_allclose(shares, exact_shares, rtol=0.05)
    kernel = kernel_of(tree, P, Q) * weights
    kernel = (kernel / kernel.max(axis=1, keepdims=True))[reached := kernel.sum(axis=1) > 1e-290]
    support = kernel.sum(axis=1) ** 2 / (kernel**2).sum(axis=1)
    np.testing.assert_allclose(tree.support(Q)[reached], support, rtol=0.05)


@pytest.mark.parametrize("kernel", ["rbf", "cauchy", "epanechnikov"])
def test_a_histogram_loses_a_thousandth_of_its_weight_at_most(kernel):
    smoother = fitted(P, y, kernel=kernel, bandwidth_list=[40]).model_.smoother
    summation = smoother.engine.summation(smoother.calibration.rows, len(Q))
    (cells,), rows = summation.rows.blocks("test"), smoother.calibration.rows.gather()
    queries = type(rows)(Q * rows.points[0, 0] / P[0, 0])
    summands, bins = Summands(smoother.aggregator), y.astype(int) % 7
    found = summation.walks.binned_sums(
        queries, cells, smoother.weighting, summands, lambda block: block.target.astype(int) % 7, 7
    )
    weights = np.exp(oracle.log_weights(40 * cdist(queries.points, rows.points), kernel))
    lost = (
        weights @ (bins[:, None] == np.arange(7)) - found.totals[:, 1:] * 2 ** -found.shift[:, None]
    )
    whole = weights.sum(axis=1, keepdims=True)
    assert (lost >= -1e-10 * whole).all()
    assert (lost.sum(axis=1, keepdims=True) <= 1e-3 * whole).all()


def test_quantiles_are_those_of_the_exact_sum():
    tree, exact = (fitted(P, y, bandwidth_list=[9], algorithm=name) for name in ("tree", "exact"))
    found, expected = (model.predict_quantiles(Q, [0.05, 0.5, 0.95]) for model in (tree, exact))
    assert 0 < np.abs(found - expected).mean() < 0.005


@pytest.mark.parametrize(("alpha", "beta"), [(60, 2), (0, 5), (40, 0)])
@pytest.mark.parametrize("distance", ["euclidean", "sqeuclidean"])
def test_two_spaces(distance, alpha, beta):
    X, new = np.random.default_rng(0).random((ROWS, 2)), np.random.default_rng(1).random((400, 2))
    options = {"alpha_list": [alpha], "beta_list": [beta], "distance": distance, "random_state": 0}
    model = MixCOBRARegressor(algorithm="tree", max_validation_rows=2000, **options)
    model.fit(X, target := y + np.sin(9 * X[:, 0]), pred_features=P)
    cx, cy = model.normalize_constant_x_, model.normalize_constant_y_
    u = alpha * cdist(cx * new, cx * X, distance) + beta * cdist(cy * Q, cy * P, distance)
    weights = np.exp(u.min(axis=1, keepdims=True) - u)
    assert_within_the_promise(model, model.predict(new, Q), weights @ target / weights.sum(axis=1))
    np.testing.assert_array_equal(model.neighbors(new, 3, pred_X=Q)[0], np.argsort(u)[:, :3])


@pytest.mark.slow
def test_two_spaces_are_tuned_through_the_tree(monkeypatch):
    monkeypatch.setattr(searching, "_TUNED_EXACTLY", 0)
    X = np.random.default_rng(0).random((ROWS, 2))
    tree, exact = (
        MixCOBRARegressor(algorithm=name, max_validation_rows=500, random_state=0)
        .fit(X, y + np.sin(9 * X[:, 0]), pred_features=P)
        .optimization_outputs_
        for name in ("tree", "exact")
    )
    assert tree["evaluations"] < exact["evaluations"] / 2
    assert tree["score"] == pytest.approx(exact["score"], rel=0.005)


def test_a_tree_that_is_tuned_and_measured_on_one_fold(monkeypatch):
    monkeypatch.setattr(searching, "_TUNED_EXACTLY", 0)
    model = fitted(da.from_array(P, 3000), y, max_validation_rows=200)
    assert model.model_.smoother.holdout.one_fold
    assert_within_the_promise(model, model.predict(Q), oracle.predict(P, y, Q, model.bandwidth_))


def test_probabilities_and_a_class_that_comes_later():
    shares, new = (1 / (1 + np.exp(-values / 3)) for values in (P, Q))
    labels = np.digitize(y, [-2, 2])
    options = {"response": "predict_proba", "max_validation_rows": 2000, "random_state": 0}
    model = CombinedClassifier(algorithm="tree", **options).fit(shares, labels, as_predictions=True)
    weights = np.exp(-model.bandwidth_ * cdist(new, shares))
    expected = weights @ np.eye(3)[labels] / weights.sum(axis=1, keepdims=True)
    assert_within_the_promise(model, model.predict_proba(new), expected)
    assert model.update(shares[:5], [-1] * 5).predict_proba(new).shape == (400, 4)
    assert model.algorithm_ == "exact"


@pytest.mark.slow
def test_a_learned_metric_in_many_columns():
    rng = np.random.default_rng(0)
    X = rng.random((ROWS + 400, 12))
    target = np.sin(12 * X[:, 0]) * np.sin(12 * X[:, 1]) + rng.normal(0, 0.1, len(X))
    tree, exact = (
        KernelSmoother(metric="full", algorithm=name, random_state=0).fit(X[400:], target[400:])
        for name in ("tree", "exact")
    )
    assert_within_the_promise(tree, tree.predict(X[:400]), exact.predict(X[:400]))


@pytest.mark.parametrize("scale", [1e-12, 1e100])
def test_huge_and_tiny_numbers_and_wild_queries(scale):
    model, wild = fitted(P * scale, y * scale, bandwidth_list=[9]), np.array([[1e25, 0, 0]])
    assert_within_the_promise(
        model, model.predict(Q * scale), oracle.predict(P * scale, y * scale, Q * scale, 9)
    )
    assert model.predict(wild * scale) == pytest.approx(y.mean() * scale)
    assert np.isfinite(fitted(P, y, bandwidth_list=[9]).predict_interval(wild)).all()
