"""The results are ordinary Dask arrays, and no work is done twice."""

import pickle
import re
from dataclasses import dataclass
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import oracle
import pytest
import zarr
from conftest import noisy_labels, noisy_predictions, start_cluster
from distributed import Client
from sklearn.linear_model import Ridge

import kfc_dask
from kfc_dask import (
    CombinedClassifier,
    GradientCOBRA,
    KFCClassifier,
    KFCRegressor,
    MixCOBRARegressor,
    SuperLearner,
)
from kfc_dask.components.aggregators import WeightedMean, WeightedVote
from kfc_dask.io.store import scratch

SEEN = []


class CountingRidge(Ridge):
    def predict(self, X):
        SEEN.append(len(X))
        return super().predict(X)


def counted(block):
    SEEN.append(len(block))
    return block


@pytest.fixture
def model(friedman):
    model = GradientCOBRA([CountingRidge()], calibration_chunk=70, random_state=0).fit(*friedman)
    SEEN.clear()
    return model


def test_names_follow_from_model_and_input(model, friedman, tmp_path):
    X = friedman[0]
    stored = zarr.create_array(tmp_path / "X.zarr", data=X)
    for queries in (lambda: da.from_array(X, 90), lambda: zarr.open_array(tmp_path / "X.zarr")):
        assert model.predict(queries()).name == model.predict(queries()).name
        assert model.predict(queries()).name != model.predict(queries(), bandwidth=2).name
    before = model.predict(stored).name
    stored[0] = 0
    assert model.predict(stored).name != before
    layers = {name.rsplit("-", 1)[0] for name in model.predict(stored).dask.layers}
    assert {"predictions", "points", "pairs", "sums-aggregate", "aggregate"} <= layers


def test_two_results_share_one_pass_of_the_pool(model, friedman):
    X = da.from_array(friedman[0], 90)
    dask.compute(model.predict(X), model.support(X), model.predict_interval(X))
    assert sum(SEEN) == len(X)


def test_a_slice_computes_its_block_alone(model, friedman):
    model.predict(da.from_array(friedman[0], 90))[100:110].compute()
    assert SEEN == [90]


@pytest.mark.parametrize("wrap", [np.asarray, lambda a: da.from_array(a, 90)])
def test_the_comparison_runs_the_pool_once(model, friedman, wrap):
    kfc_dask.compare_with_base_models(model, *map(wrap, friedman))
    assert sum(SEEN) == 400


@pytest.mark.parametrize("held", [True, False], ids=["in memory", "in files"])
@pytest.mark.parametrize(
    "model",
    [
        GradientCOBRA(["ridge"], cross_fit=5),
        MixCOBRARegressor(["ridge"], cross_fit=5, max_iter=1),
        KFCRegressor(combiner="mixcobra"),
        KFCRegressor(),
        SuperLearner(["ridge"]),
    ],
    ids=repr,
)
def test_a_lazy_input_is_computed_once_in_a_fit(model, held, friedman, monkeypatch):
    X, y = friedman
    expected = model.set_params(random_state=0).fit(X, y).predict(X)
    if not held:
        monkeypatch.setattr(scratch, "HELD_BYTES", 0)
    SEEN.clear()
    model.fit(da.from_array(X, (90, -1)).map_blocks(counted, meta=X[:0]), y)
    assert sum(SEEN) == len(X)
    oracle.assert_close(model.predict(X), expected, y)
    if hasattr(smoother := getattr(model, "cstep_", model), "X_l_"):
        assert len(smoother.X_l_.compute()) == len(smoother.y_l_)


def test_cross_fitting_works_in_the_store_and_leaves_the_calibration_rows_alone(
    friedman, tmp_path, monkeypatch
):
    def fit_and_look(self, X, y):
        found.update(path.name.split("-")[0] for path in tmp_path.iterdir())
        return fit(self, X, y)

    fit, found = Ridge.fit, set()
    monkeypatch.setattr(Ridge, "fit", fit_and_look)
    model = GradientCOBRA(["ridge"], cross_fit=3, store=tmp_path)
    model.fit(da.from_array(friedman[0], 90), friedman[1])
    assert found == {"scratch"}
    assert list(map(str, tmp_path.iterdir())) == [model.store_path_]


def peak_bytes():
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.mark.slow
def test_ten_times_the_calibration_rows_stay_under_a_workers_limit(tmp_path):
    limit = 650e6

    def peak_of(rows):
        P = da.random.default_rng(0).random((rows, 6), chunks=(200_000, 6))
        model = GradientCOBRA(bandwidth_list=[3], store=tmp_path, calibration_chunk=200_000)
        model.fit(P, P[:, 0], as_predictions=True)
        assert np.isfinite(model.predict(np.full((64, 6), 0.5))).all()
        return max(client.run(peak_bytes).values())

    # Compiled here, since the compiler's memory would stay with the worker.
    few = np.random.default_rng(0).random((100, 6))
    GradientCOBRA(bandwidth_list=[3]).fit(few, few[:, 0], as_predictions=True).predict(few)
    # A lone worker that paused would wait for ever. Past its limit it is still ended.
    with dask.config.set({"distributed.worker.memory.pause": False}):
        cluster = start_cluster(n_workers=1, memory_limit=limit)
    # The larger calibration set has 680 MB, so one worker cannot hold it.
    with cluster, Client(cluster) as client:
        worker = cluster.workers[0].pid
        small, large = peak_of(1_000_000), peak_of(10_000_000)
        assert cluster.workers[0].pid == worker
    assert large < min(limit, small + 100e6)


@dataclass(frozen=True, eq=False)
class SharpVote(WeightedVote):
    def finalize(self, sums, queries):
        squares = super().finalize(sums, queries) ** 2
        return squares / squares.sum(axis=-1, keepdims=True)


def test_a_classifier_uses_the_aggregator_that_it_was_given():
    P, y = noisy_labels(300)
    plain, sharp = (
        CombinedClassifier(aggregator=each, bandwidth_list=[3]).fit(P, y, as_predictions=True)
        for each in ("weighted_vote", SharpVote())
    )
    squares = plain.predict_proba(P) ** 2
    np.testing.assert_allclose(sharp.predict_proba(P), squares / squares.sum(axis=1, keepdims=True))
    with pytest.raises(ValueError, match="must give class shares"):
        CombinedClassifier(aggregator=WeightedMean()).fit(P, y)


def test_kfc_shows_only_the_methods_that_work():
    assert hasattr(KFCRegressor(), "predict_interval")
    assert not hasattr(KFCClassifier(), "predict_interval")
    assert hasattr(KFCClassifier(), "neighbors")
    for name in ("predict_interval", "neighbors", "support"):
        assert not hasattr(KFCRegressor(combiner="mean"), name)


@pytest.mark.parametrize("model", [GradientCOBRA(["ridge"]), KFCRegressor(combiner="mixcobra")])
def test_a_pickle_holds_no_training_table(model):
    X, y = noisy_predictions(500, 40)
    pickled = pickle.dumps(model.fit(X, y))
    assert not any(row.tobytes() in pickled for row in X)
    np.testing.assert_array_equal(pickle.loads(pickled).predict(X), model.predict(X))
