"""Real processes that die, run out of disk or race, and the uninterrupted run's result."""

import os
import resource
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import cloudpickle
import dask.array as da
import numpy as np
import pytest
import zarr
from conftest import noisy_predictions, stamps, start_cluster
from distributed import Client
from sklearn.datasets import make_friedman1
from sklearn.ensemble import RandomForestRegressor
from sklearn.frozen import FrozenEstimator

import kfc_dask
from kfc_dask import GradientCOBRA, open_predictions

pytestmark = pytest.mark.slow


def test_workers_killed_during_fit_and_predict(tmp_path):
    def fatal_once(A, B):
        if os.getpid() != client_pid:
            with suppress(FileExistsError):
                (tmp_path / "death").touch(exist_ok=False)
                os.kill(os.getpid(), signal.SIGKILL)
        return np.abs(A[:, None] - B).sum(axis=2)

    client_pid = os.getpid()
    X, y = make_friedman1(1500, noise=1.0, random_state=0)
    options = {"query_chunk": 200, "calibration_chunk": 400, "random_state": 0}
    expected = GradientCOBRA(["ridge", "svr"], distance="l1", **options).fit(X, y).predict(X)
    with start_cluster() as cluster, Client(cluster):
        model = GradientCOBRA(["ridge", "svr"], distance=fatal_once, **options)
        model.fit(da.from_array(X, 300), da.from_array(y, 300))
        (tmp_path / "death").unlink()  # there is one only if a worker died
        stored = model.predict_to_zarr(da.from_array(X, 300), tmp_path / "out")
        assert (tmp_path / "death").exists()
    np.testing.assert_allclose(stored[:], expected, rtol=1e-9)


@pytest.fixture
def job(tmp_path):
    P, y = noisy_predictions(3000)
    Q = noisy_predictions(30_000, seed=1)[0]
    model = GradientCOBRA(query_chunk=100).fit(P, y, as_predictions=True)
    model.save(tmp_path / "model")
    zarr.create_array(tmp_path / "Q.zarr", data=Q)
    return model, Q


def test_a_client_killed_mid_write(job, cluster, tmp_path):
    out, command = tmp_path / "out.zarr", Path(sys.executable).parent / "kfc-dask"
    arguments = [command, "predict", tmp_path / "model", tmp_path / "Q.zarr", out]
    with subprocess.Popen(
        [*arguments, "--scheduler", cluster.scheduler_address], cwd=tmp_path
    ) as run:
        while run.poll() is None and len(list(out.glob("c/*"))) < 20:
            time.sleep(0.01)
        run.kill()
    while cluster.scheduler.tasks:
        time.sleep(0.05)
    time.sleep(0.5)  # for the writes that were under way
    before = {path: stamp for path, stamp in stamps(out / "c").items() if path.name.isdigit()}
    assert 10 < len(before) < 300
    with pytest.raises(ValueError, match="unfinished"):
        open_predictions(out)
    subprocess.run([*arguments, "--resume"], check=True)
    assert before.items() <= stamps(out / "c").items()
    model, Q = job
    np.testing.assert_allclose(open_predictions(out), model.predict(Q), rtol=1e-12)


def test_a_disk_that_fills_up(job, tmp_path):
    def limit_files(size):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    model, Q = kfc_dask.load(tmp_path / "model"), job[1][:3000]
    expected, out = model.predict(Q), tmp_path / "out"

    def full_from_the_middle(block, block_info):
        if block_info[0]["array-location"][0][0] == 1500 and out.exists():
            limit_files(400)  # the kernel then fails every write half way through a chunk
        return block

    with start_cluster(n_workers=1) as cluster, Client(cluster) as client:
        failing = da.from_array(Q, 100).map_blocks(full_from_the_middle, meta=Q[:0])
        with pytest.raises(OSError, match="File too large"):
            model.predict_to_zarr(failing, out)
        assert not zarr.open_array(out).attrs["kfc_dask"]["complete"]
        while cluster.scheduler.tasks:
            time.sleep(0.05)
        time.sleep(0.3)
        client.run(limit_files, resource.RLIM_INFINITY)
        model.predict_to_zarr(Q, out, resume=True)
    np.testing.assert_allclose(open_predictions(out), expected, rtol=1e-12)


def test_a_forest_reaches_each_worker_once(client, tmp_path):
    class CountedForest(RandomForestRegressor):
        def __setstate__(self, state):
            with open(tmp_path / "arrivals", "a") as log:
                log.write(".")
            vars(self).update(state)

    X, y = make_friedman1(4000, noise=1.0, random_state=0)
    forest = CountedForest(45, max_features=1, random_state=0).fit(X, y)
    assert len(cloudpickle.dumps(forest)) > 15e6
    model = GradientCOBRA([FrozenEstimator(forest)], bandwidth_list=[1], query_chunk=20).fit(X, y)
    (tmp_path / "arrivals").write_text("")
    assert model.predict_to_zarr(X, tmp_path / "out").nchunks == 200
    assert 1 <= len((tmp_path / "arrivals").read_text()) <= 5  # two workers and their scheduler


def test_workers_start_together_on_a_cold_and_then_a_read_only_cache(predictions, tmp_path):
    def refuse_writes():
        # Permissions do not bind root, so the process refuses for itself.
        def audit(event, arguments):
            if event == "open" and str(arguments[0]).startswith(str(tmp_path)) and arguments[2] & 3:
                raise PermissionError(30, "Read-only file system", arguments[0])

        sys.addaudithook(audit)

    P, y, Q = predictions
    model = GradientCOBRA(bandwidth_list=[2], query_chunk=5).fit(P, y, as_predictions=True)
    expected = model.predict(Q)
    for read_only in (False, True):
        environment = {
            "NUMBA_CACHE_DIR": str(tmp_path),
            "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
        }
        with start_cluster(env=environment) as cluster, Client(cluster) as client:
            if read_only:
                client.run(refuse_writes)
            np.testing.assert_array_equal(model.predict(Q), expected)
        assert list(tmp_path.rglob("*.nbc"))
