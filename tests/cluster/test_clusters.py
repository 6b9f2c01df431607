"""The cluster configs, the memory plan and the chunk tuner."""

import json
import os
import platform
import resource
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.request import urlopen

import dask
import numpy as np
import pytest
import yaml
from conftest import free_port, noisy_predictions, start_cluster
from distributed import Security

from kfc_dask import GradientCOBRA, connect, tune_chunks
from kfc_dask.arrays import plan
from kfc_dask.arrays.plan import Workers
from kfc_dask.cluster.connect import applied, cluster_class, read_config
from kfc_dask.cluster.tuner import tied_with_the_best

CONFIGS = Path(__file__).parents[2] / "cluster_configs"


def check_a_job(predictions):
    P, y, Q = predictions
    model = GradientCOBRA(random_state=0, calibration_chunk=110, query_chunk=20)
    found = model.fit(P, y, as_predictions=True).predict(Q)
    with dask.config.set(scheduler="threads"):
        np.testing.assert_allclose(found, model.fit(P, y, as_predictions=True).predict(Q))


@contextmanager
def running(*commands, env=None):
    with ExitStack() as stack:
        for command in commands:
            process = stack.enter_context(subprocess.Popen(list(map(str, command)), env=env))
            stack.callback(process.terminate)
        yield


@pytest.mark.parametrize(("name", "limit"), [("local", None), ("local-small-memory", 1e9)])
@pytest.mark.slow
def test_local_configs(name, limit, predictions):
    with connect(CONFIGS / f"{name}.yaml") as client:
        assert client.scheduler.address.startswith("tcp://127.0.0.1")
        assert client.cluster.scheduler.http_server.address == "127.0.0.1"
        assert limit in (None, Workers.current().bytes_each)
        check_a_job(predictions)


def shuffle_buffers(client):
    def limit(dask_worker):
        return dask_worker.plugins["shuffle"].memory_limiter_comms.limit

    return set(client.run(limit).values())


@pytest.mark.slow
def test_a_local_cluster_keeps_the_users_settings_and_leaves_nothing_behind(tmp_path, monkeypatch):
    tick, profile = "distributed.admin.tick.interval", "distributed.worker.profile.interval"
    for name in ("MALLOC_TRIM_THRESHOLD_", "OMP_NUM_THREADS", "PYTHONHASHSEED"):
        monkeypatch.delenv(name, raising=False)
    before, environment = dask.config.get(profile), dict(os.environ)
    (tmp_path / "mine.yaml").write_text(
        "cluster: {class: distributed.LocalCluster, n_workers: 1}\n"
        "distributed: {admin: {tick: {interval: 33ms}}, p2p: {comm: {buffer: 7 MB}}}"
    )
    with connect(tmp_path / "mine.yaml") as client:
        assert client.gather(client.map(dask.config.get, [tick, profile])) == ["33ms", "200ms"]
        assert shuffle_buffers(client) == {7e6}
        assert dict(os.environ) == environment
        client.restart()
    assert (dask.config.get(profile), dict(os.environ)) == (before, environment)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is told to keep memory")
def test_a_cluster_of_the_users_own_gets_the_memory_settings(cluster):
    def page_faults_of_a_second_array():
        np.ones(2**21, np.uint8)
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        np.ones(2**21, np.uint8)
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

    with connect(scheduler=cluster.scheduler_address) as client:
        assert shuffle_buffers(client) == {100 * 2**20}
        assert max(client.run(page_faults_of_a_second_array).values()) < 50  # of its 512 pages


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is told to keep memory")
@pytest.mark.slow
def test_freed_memory_does_not_pause_a_worker_for_good(tmp_path):
    def resident(dask_worker):
        return dask_worker.monitor.get_process_memory()

    def leave_holes(dask_worker):
        blocks = []
        while dask_worker.monitor.get_process_memory() < 850e6:  # Dask pauses at 800 MB
            blocks.append(b"x" * (2**20 + len(blocks)))
        dask_worker.kept_blocks = blocks[::8]

    (tmp_path / "mine.yaml").write_text(
        "cluster: {class: distributed.LocalCluster, n_workers: 1, memory_limit: 1GB}"
    )
    with connect(tmp_path / "mine.yaml") as client:
        client.run(leave_holes)
        deadline = time.monotonic() + 30
        while max(client.run(resident).values()) > 650e6:
            assert time.monotonic() < deadline, "the worker kept what it had freed"
            time.sleep(0.1)
        assert client.submit(abs, -1).result(timeout=30) == 1


@pytest.mark.slow
def test_separate_processes_with_tls(predictions, tmp_path, monkeypatch):
    keys = Security.temporary()
    (tmp_path / "ca.pem").write_text(keys.tls_ca_file)
    for role in ("scheduler", "worker", "client"):
        (tmp_path / f"{role}.pem").write_text(keys.tls_client_cert)
        (tmp_path / f"{role}.key").write_text(keys.tls_client_key)
    monkeypatch.setenv("KFC_TLS", str(tmp_path))
    config, address = tmp_path / "tls.yaml", f"tls://127.0.0.1:{free_port()}"
    config.write_text(yaml.dump(read_config(CONFIGS / "existing-tls.yaml")[1]))
    dask_command, quiet = (
        Path(sys.executable).parent / "dask",
        ["--dashboard-address", "127.0.0.1:0"],
    )
    scheduler = [dask_command, "scheduler", "--host", address, *quiet]
    worker = [dask_command, "worker", address, "--host", "127.0.0.1", "--nthreads", 1, *quiet]
    with (
        running(scheduler, worker, worker, env=os.environ | {"DASK_CONFIG": str(config)}),
        connect(CONFIGS / "existing-tls.yaml", address) as client,
    ):
        client.wait_for_workers(2, timeout=60)
        assert all(name.startswith("tls://") for name in client.nthreads())
        check_a_job(predictions)


@pytest.mark.parametrize(
    ("name", "line"), [("slurm", "#SBATCH -t 01"), ("pbs", "#PBS -l walltime=01")]
)
def test_batch_scripts(name, line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options, settings = read_config(CONFIGS / f"{name}.yaml")
    kind = cluster_class(options["class"])
    assert settings["jobqueue"][name].keys() <= dask.config.get(f"jobqueue.{name}").keys()
    with applied(settings):
        script = kind.job_cls("tcp://127.0.0.1:8786", name="w").job_script()
    assert line in script
    assert "--nworkers 8" in script
    assert "--lifetime 53m --lifetime-stagger 4m" in script


def test_the_kubernetes_files_agree():
    from distributed.cli.dask_worker import main as worker_command

    cluster, scaler = yaml.safe_load_all((CONFIGS / "kubernetes/dask-cluster.yaml").read_text())
    name, scheduler = cluster["metadata"]["name"], cluster["spec"]["scheduler"]
    assert (
        scaler["spec"]["cluster"]
        == scheduler["service"]["selector"]["dask.org/cluster-name"]
        == name
    )
    ports = {
        port["name"]: port["containerPort"] for port in scheduler["spec"]["containers"][0]["ports"]
    }
    assert {port["targetPort"]: port["port"] for port in scheduler["service"]["ports"]} == ports
    address = read_config(CONFIGS / "kubernetes/client.yaml")[1]["scheduler-address"]
    assert address == f"tcp://{name}-scheduler:{ports['tcp-comm']}"
    worker = cluster["spec"]["worker"]["spec"]["containers"][0]
    flags, limits = (
        worker_command.make_context("worker", worker["args"][2:]).params,
        worker["resources"]["limits"],
    )
    assert (str(flags["nthreads"]), flags["memory_limit"]) == (
        limits["cpu"],
        limits["memory"] + "B",
    )


def test_the_kubernetes_scheduler_serves_what_the_operator_calls():
    cluster, _ = yaml.safe_load_all((CONFIGS / "kubernetes/dask-cluster.yaml").read_text())
    (container,) = cluster["spec"]["scheduler"]["spec"]["containers"]
    settings = dask.config.collect_env({each["name"]: each["value"] for each in container["env"]})
    with applied(settings), start_cluster(n_workers=0) as local:
        server = f"http://127.0.0.1:{local.scheduler.http_server.port}"
        assert json.load(urlopen(f"{server}/api/v1/adaptive_target")) == {"workers": 0}
        assert json.load(urlopen(f"{server}/api/v1/retire_workers", b'{"n": 1}')) == {}
        assert urlopen(server + container["readinessProbe"]["httpGet"]["path"]).status == 200


@pytest.mark.parametrize(
    ("setting", "threads"), [("3", 3), ("2,1", 2), ("64", 8), ("0", 8), ("", 8), ("many", 8)]
)
def test_threads_follow_openmp_within_the_quota(setting, threads, monkeypatch):
    monkeypatch.setattr(plan, "CPU_COUNT", 8)
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    assert plan.usable_threads() == Workers.current().cores == threads


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cluster: [", "not valid YAML"),
        ("workers: 2", "must have a `cluster`"),
        ("cluster: {class: no.such.Cluster}", "Cannot import"),
        ("cluster: {class: pathlib.Path}", "not a Dask cluster"),
    ],
)
def test_bad_configs(text, message, tmp_path):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(ValueError, match=message), connect(tmp_path / "bad.yaml"):
        pass


@pytest.fixture
def small_workers(monkeypatch):
    monkeypatch.setattr(Workers, "current", classmethod(lambda cls: cls(2, 1, 500e6)))
    model = GradientCOBRA(bandwidth_list=[2]).fit(*noisy_predictions(2000), as_predictions=True)
    return model, np.zeros((600_000, 4))


def test_a_plan_that_cannot_fit_is_refused_with_one_that_can(small_workers, tmp_path):
    model, Q = small_workers
    with pytest.raises(MemoryError, match="limit is 500 MB") as error:
        model.set_params(query_chunk=600_000).predict_to_zarr(Q, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    offered = [word.split("=") for word in str(error.value).split() if "=" in word][-2:]
    assert model.set_params(**{name: int(size) for name, size in offered}).predict(Q).shape == (
        600_000,
    )


def test_sizes_are_tied_where_their_probes_overlap():
    assert tied_with_the_best({"a": [1.0, 1.1, 1.05], "b": [1.3, 1.08], "c": [1.15]}) == {"a", "b"}
    assert tied_with_the_best({"a": [1.0], "b": [1.15], "c": [1.25]}) == {"a", "b"}


def test_the_tuner_drops_what_does_not_fit_and_picks_the_fastest(small_workers, tmp_path):
    model, Q = small_workers
    sizes = {"query_chunks": [1000, 50_000, 600_000], "calibration_chunks": [2000]}
    tuning = tune_chunks(model, Q, time_budget=3, **sizes)
    table = tuning.table.set_index("query_chunk")
    assert table.loc[600_000, "status"] == "too large"
    assert tuning.best == {"query_chunk": table["seconds"].idxmin(), "calibration_chunk": 2000}
    assert table["tied"][[tuning.best["query_chunk"], 600_000]].tolist() == [True, False]
    assert model.query_chunk == "auto"
    assert "too large" in [text.get_text() for text in tuning.plot().texts]
    with pytest.raises(MemoryError, match="would fit"):
        tune_chunks(model, Q, query_chunks=[600_000])
