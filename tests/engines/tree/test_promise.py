"""The tree's promise for queries unlike the fit's rows, and after rows were dropped."""

import numpy as np
import oracle
import pytest
import zarr
from conftest import stamps
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

import kfc_dask
from kfc_dask import GradientCOBRA
from kfc_dask.io.store import records

pytestmark = [
    pytest.mark.usefixtures("small_cells"),
    pytest.mark.filterwarnings("ignore:The target of row"),
]
ROWS = 9000


def clusters(rng, width, rows=ROWS):
    which = rng.integers(20, size=rows)
    P = 10 * rng.normal(size=(20, width))[which] + 0.05 * rng.normal(size=(rows, width))
    return P, which % 7 + 0.05 * rng.normal(size=rows)


def waves(rng, width):
    P = rng.uniform(-3, 3, (ROWS, width))
    return P, np.sin(2 * P).sum(axis=1) + 0.1 * rng.normal(size=ROWS)


def huge_targets(rng, width):
    P, y = waves(rng, width)
    y[:4] += 100
    return P, y


def heavy_tails(rng, width):
    P = rng.standard_t(2, (ROWS, width))
    return P, np.tanh(P).sum(axis=1) + 0.1 * rng.standard_t(3, ROWS)


def unusual_queries(rng, P, count=100):
    """Around the first rows, between any two, anywhere in their box, and at any distance."""
    low, high, shape = P.min(axis=0), P.max(axis=0), (count, P.shape[1])
    first, second = P[rng.integers(len(P), size=(2, count))]
    steps = rng.normal(size=shape) * (high - low)
    around = P[rng.integers(4, size=count)] + steps * np.geomspace(1e-3, 0.1, count)[:, None]
    between = first + rng.uniform(0.3, 0.7, (count, 1)) * (second - first)
    outside = first + steps * np.geomspace(0.05, 30, count)[:, None]
    return np.concatenate([around, between, rng.uniform(low, high, shape), outside])


def fitted(P, y, rng, distance="euclidean", kernel=("rbf", {}), neighbors=30):
    """A tree whose kernel falls by one unit over the nearest ``neighbors`` of a usual row."""
    points = P * oracle.scale(y, P.shape[1])
    nearest = np.sort(cdist(points[rng.integers(len(P), size=30)], points, distance), axis=1)
    return GradientCOBRA(
        algorithm="tree",
        distance=distance,
        kernel=kernel[0],
        kernel_params=kernel[1],
        bandwidth_list=[1 / np.median(nearest[:, neighbors])],
        max_validation_rows=500,
        random_state=0,
    ).fit(P, y, as_predictions=True)


def errors_in_tolerances(model, P, y, Q):
    scale = model.normalize_constant_
    u = model.bandwidth_ * cdist(scale * Q, scale * P, model.distance)
    exact = oracle.weighted_mean(oracle.log_weights(u, model.kernel, **model.kernel_params), y)
    assert model.algorithm_ == "tree", model.algorithm_reason_
    unit = model.approx_tol * np.sqrt(model.optimization_outputs_["score"])
    return np.abs(model.predict(Q) - exact) / unit


@given(
    table=st.sampled_from([clusters, waves, huge_targets, heavy_tails]),
    width=st.integers(1, 3),
    distance=st.sampled_from(["euclidean", "sqeuclidean"]),
    kernel=st.just(("rbf", {})) | st.sampled_from(oracle.KERNELS),
    neighbors=st.sampled_from([3, 30, 300]),
    seed=st.integers(0, 1000),
)
def test_no_query_is_off_by_ten_tolerances(table, width, distance, kernel, neighbors, seed):
    rng = np.random.default_rng(seed)
    P, y = table(rng, width)
    model = fitted(P, y, rng, distance, kernel, neighbors)
    assert errors_in_tolerances(model, P, y, unusual_queries(rng, P)).max() <= 10


def test_a_query_whose_own_cell_weighs_far_less_than_the_fallback_finds_the_other_cells():
    rng = np.random.default_rng(3)
    P, y = clusters(rng, 2, rows=12_000)
    options = {"distance": "sqeuclidean", "kernel_params": {}, "max_validation_rows": 500}
    model = GradientCOBRA(algorithm="tree", bandwidth_list=[67.4], random_state=0, **options)
    model.fit(P, y, as_predictions=True)
    Q = rng.uniform(1.3 * P.min(axis=0), 1.3 * P.max(axis=0), (10_000, 2))
    nearest = 67.4 * (model.normalize_constant_ * KDTree(P).query(Q)[0]) ** 2
    Q = Q[(nearest > 600) & (nearest < 700)]  # the fallback answers from 691 on
    assert errors_in_tolerances(model, P, y, Q).max() <= 10


def test_a_heavy_tail_keeps_its_slope_far_outside_the_data():
    rng = np.random.default_rng(0)
    P, y = clusters(rng, 2)
    model = fitted(P, y, rng, "sqeuclidean", ("cauchy", {}))
    Q = rng.normal(size=(300, 2)) * np.ptp(P, axis=0) * np.geomspace(3, 100, 300)[:, None]
    assert errors_in_tolerances(model, P, y, Q).max() <= 2


@pytest.mark.parametrize("updated", [False, True])
def test_far_cells_of_huge_targets_are_not_left_out(updated):
    rng = np.random.default_rng(0)
    is_huge = np.arange(ROWS) % 2  # each kind fills one cell
    P = rng.uniform(0, 1, (ROWS, 1)) + 1.015 * is_huge[:, None]
    y = 1e6 * is_huge + 0.1 * rng.normal(size=ROWS)
    model = fitted(P, y, rng, neighbors=3)
    if updated:  # the values are then taken from another mean
        P, y = np.r_[P, P[:900] + 5], np.r_[y, np.full(900, -1e7)]
        model.update(P[ROWS:], y[ROWS:])
    assert errors_in_tolerances(model, P, y, np.linspace(1, 1.015, 400)[:, None]).max() <= 10


def targets_on_disk(folder):
    return np.concatenate([zarr.open_array(path)[:] for path in folder.rglob("target")])


@pytest.mark.parametrize("loaded_bytes", [100, 10**8], ids=["stored", "held"])
def test_rows_dropped_by_time_leave_the_tree_and_the_disk(loaded_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(records, "LOADED_BYTES", loaded_bytes)
    rng = np.random.default_rng(0)
    (P, y), days = waves(rng, 2), np.arange(ROWS) // 10
    y += days / 300  # so that it matters which rows count
    # The fit gets the odd days and the update the even ones, so time and arrival disagree.
    first, kept = days % 2 == 1, days >= 300
    model = GradientCOBRA(algorithm="tree", bandwidth_list=[10], split="ordered", kernel_params={})
    model.fit(P[first], y[first], groups=days[first], as_predictions=True).save(tmp_path)
    model = kfc_dask.load(tmp_path)
    model.update(P[~first], y[~first], groups=days[~first], keep_last=kept.sum()).save(tmp_path)

    assert set(targets_on_disk(tmp_path)) & set(y) == set(y[kept])
    Q = unusual_queries(rng, P, 50)
    for each in model, kfc_dask.load(tmp_path):
        assert 0 < errors_in_tolerances(each, P[kept], y[kept], Q).max() <= 10
        assert np.isin(each.neighbors(Q, 5)[0], np.asarray(each.row_numbers_)).all()


def test_a_save_keeps_the_chunks_of_cells_that_lost_no_row(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "_CHUNK_BYTES", 20_000)
    rng = np.random.default_rng(0)
    P, y = waves(rng, 2)
    (model := fitted(P, y, rng)).save(tmp_path)
    before = {path: stamp for path, stamp in stamps(tmp_path).items() if "target" in path.parts}
    model.update(P[:1] + 0.1, y[:1] + 1, keep_last=ROWS).save(tmp_path)
    after = stamps(tmp_path)
    # The rows are stored twice, and the one that was dropped lay in one of the tree's three cells.
    assert sum(after.get(path) == stamp for path, stamp in before.items()) > 0.7 * len(before)
    assert y[0] not in targets_on_disk(tmp_path)
    Q = unusual_queries(rng, P, 10)
    oracle.assert_close(kfc_dask.load(tmp_path).predict(Q), model.predict(Q), y)


def test_queries_between_tight_clusters_of_unlike_targets():
    rng = np.random.default_rng(0)
    cluster = rng.integers(20, size=12_000)
    P = 10 * np.random.default_rng(5).normal(size=(20, 2))[cluster]
    P += 0.05 * rng.normal(size=P.shape)
    y = cluster % 7 + 0.05 * rng.normal(size=len(P))
    model = kfc_dask.KernelSmoother(algorithm="tree", random_state=0, max_validation_rows=2000)
    Q = rng.uniform(P.min(axis=0), P.max(axis=0), (10_000, 2))
    found = model.fit(P, y).predict(Q)
    exact = model.predict(Q, bandwidth=model.bandwidth_ * (1 + 1e-12))  # which the tree cannot do
    assert model.algorithm_ == "tree"
    assert 0 < np.abs(found - exact).max() <= 0.1 * np.sqrt(model.optimization_outputs_["score"])
