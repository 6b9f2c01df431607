import gc
import os
import socket
from contextlib import contextmanager
from pathlib import Path

import dask
import numpy as np
import pytest
from distributed import Client, LocalCluster
from hypothesis import HealthCheck, settings
from sklearn.datasets import make_friedman1

from kfc_dask.cluster.connect import _SLOW_POLLING

settings.register_profile(
    "quick",
    max_examples=25,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk through every imported library


def seed_unseeded_fits():
    """``random_state=None`` draws from NumPy's global generator. Every run gets the same draws."""
    np.random.seed(int(os.environ.get("KFC_DASK_TEST_SEED", 0)))  # noqa: NPY002


# A shared fixture is made for whichever test comes first, so each one starts from the seed too.
@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup():
    seed_unseeded_fits()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call():
    seed_unseeded_fits()


def noisy_predictions(rows, columns=4, seed=0):
    """Nearly collinear columns, as base models give, and their target."""
    rng = np.random.default_rng(seed)
    signal = 3 * rng.normal(size=rows) + 10
    P = signal[:, None] + rng.normal(size=(rows, columns)) * np.linspace(0.3, 1, columns)
    return P, signal + np.sin(signal) + 0.5 * rng.normal(size=rows)


def noisy_labels(rows, columns=4, classes=3, seed=0):
    """Labels from models that are mostly right, and the true ones."""
    rng = np.random.default_rng(seed)
    y, guesses = rng.integers(classes, size=rows), rng.integers(classes, size=(rows, columns))
    return np.where(rng.random((rows, columns)) < 0.6, y[:, None], guesses), y


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def stamps(folder):
    """What changes when a file is written again, even with the same bytes."""
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in snapshot(folder)}


def flip_a_byte(file):
    contents = bytearray(file.read_bytes())
    contents[len(contents) // 2] ^= 0x41
    file.write_bytes(contents)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def start_cluster(**options):
    options = {"n_workers": 2, "threads_per_worker": 1} | options
    with dask.config.set(_SLOW_POLLING):
        return LocalCluster(host="127.0.0.1", dashboard_address="127.0.0.1:0", **options)


@contextmanager
def nothing_computed():
    def refuse(*_, **__):
        raise AssertionError("Dask computed something")

    with dask.config.set(scheduler=refuse):
        yield


@pytest.fixture
def predictions():
    """P, y and queries."""
    return *noisy_predictions(300), noisy_predictions(70, seed=1)[0]


@pytest.fixture
def friedman():
    return make_friedman1(400, n_features=6, noise=1.0, random_state=0)


@pytest.fixture(scope="session")
def cluster():
    with start_cluster() as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with Client(cluster) as client:
        yield client


def near_copies(groups, copies=10, seed=0):
    """X, y and groups. Each group has an offset of its own, which no new group's X can tell."""
    rng = np.random.default_rng(seed)
    X, y = make_friedman1(groups, n_features=5, noise=2.0, random_state=seed)
    group = rng.permutation(np.repeat(np.arange(groups), copies))
    noise = rng.normal(size=(len(group), 6))
    return X[group] + 0.002 * noise[:, :5], y[group] + 0.1 * noise[:, 5], group


@pytest.fixture
def small_cells(monkeypatch):
    """Cells of some 3,000 rows, so that a test's table has several."""
    monkeypatch.setattr("kfc_dask.engines.tree.cells._CELL_BYTES", 120_000)


@pytest.fixture
def s3(monkeypatch):
    """An S3 server on loopback, with a bucket named "bucket"."""
    import s3fs
    from moto.server import ThreadedMotoServer

    port = free_port()
    server = ThreadedMotoServer("127.0.0.1", port, verbose=False)
    server.start()
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "testing")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    try:
        s3fs.S3FileSystem.clear_instance_cache()  # they remember the last server's port
        s3 = s3fs.S3FileSystem(use_listings_cache=False)
        s3.mkdirs("bucket", exist_ok=True)
        yield s3
    finally:
        server.stop()
