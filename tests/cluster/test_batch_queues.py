"""Jobs of several workers: how many are asked for, and their replacement."""

import getpass
import os
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import yaml
from conftest import free_port
from distributed import Client, Event, Worker
from test_clusters import CONFIGS, check_a_job, running

from kfc_dask import connect


def eventually(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)
    return found


def on_loopback(name, lifetime):
    """A shipped config, with its addresses on loopback and its workers' lifetime in seconds."""
    config = yaml.safe_load((CONFIGS / f"{name}.yaml").read_text())
    job = config["jobqueue"][name]
    job["scheduler-options"] = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    flags = job["worker-extra-args"]
    flags[flags.index("--lifetime") + 1] = f"{lifetime}s"
    flags[flags.index("--lifetime-stagger") + 1] = f"{lifetime / 13}s"
    flags += ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"]
    return config


def written(config):
    Path("cluster.yaml").write_text(yaml.dump(config))
    return "cluster.yaml"


@pytest.fixture
def queue(tmp_path, monkeypatch):
    """Stand-ins for the queues' commands. A job is a file that the test may start itself."""
    monkeypatch.chdir(tmp_path)
    (jobs := tmp_path / "jobs").mkdir()
    submit, cancel = f'cp "$1" {jobs}/$$ && echo $$', f'rm -f {jobs}/"$1"'
    for name, line in {"sbatch": submit, "qsub": submit, "scancel": cancel, "qdel": cancel}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{line}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    return lambda: set(jobs.iterdir())


@pytest.mark.parametrize("name", ["slurm", "pbs"])
@pytest.mark.slow
def test_jobs_are_counted_whole_and_replaced(name, queue, monkeypatch):
    monkeypatch.setattr(Client, "wait_for_workers", lambda *_: None)  # this test starts them
    config = on_loopback(name, 3600)
    config["distributed"]["adaptive"] |= {"maximum": 20, "interval": "50ms"}
    config["distributed"]["deploy"] = {"lost-worker-timeout": "500ms"}
    with connect(written(config)) as client:

        async def start(script):
            words = script.read_text().split()
            job, count = (words[words.index(flag) + 1] for flag in ("--name", "--nworkers"))
            options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "nthreads": 1}
            address = client.scheduler.address
            return [await Worker(address, name=f"{job}-{i}", **options) for i in range(int(count))]

        (first,) = eventually(queue, 30)
        workers = client.sync(start, first)
        assert len(workers) == 8
        assert queue() == {first}

        # Twenty workers at most are two jobs. The one that never started is the one to go.
        work = client.map(lambda _: Event("done").wait(), range(400))
        eventually(lambda: len(queue()) == 2, 30)
        Event("done").set()
        client.gather(work)
        eventually(lambda: queue() == {first}, 30)
        del work

        for worker in workers:
            client.sync(worker.close)
        (second,) = eventually(lambda: queue() - {first}, 30)
        time.sleep(1)  # a job that waits in the queue is not taken for an ended one
        assert queue() == {second}
        asked = [step["n"] for _, step in client.cluster._adaptive.log if "n" in step]
        assert max(asked) == 2
    assert not queue()


@pytest.fixture
def slurm(monkeypatch):
    """One node that claims the size of one shipped job. Gives the ids of the jobs in its queue."""
    host = socket.gethostname().split(".")[0]
    if not socket.gethostbyname(host).startswith("127."):
        pytest.fail(f"SLURM listens on the address of {host!r}, which must be a loopback one.")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.chmod(0o755)  # munged insists that its socket can be reached
        monkeypatch.chdir(folder)
        settings = f"""
            ClusterName=test SlurmctldHost={host}(127.0.0.1) SlurmUser={getpass.getuser()}
            SlurmctldPort={free_port()} SlurmdPort={free_port()}
            CommunicationParameters=NoCtldInAddrAny,NoInAddrAny AuthInfo=socket={folder}/munge
            ProctrackType=proctrack/linuxproc TaskPlugin=task/none SelectType=select/cons_tres
            StateSaveLocation={folder} SlurmdSpoolDir={folder} SlurmdParameters=config_overrides
            SlurmctldPidFile={folder}/ctld.pid SlurmdPidFile={folder}/d.pid ReturnToService=2
        """.split()
        node = f"NodeName={host} NodeAddr=127.0.0.1 CPUs=8 RealMemory=16000"
        lines = [*settings, node, "PartitionName=all Nodes=ALL Default=YES"]
        Path("slurm.conf").write_text("\n".join(lines) + "\n")
        monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        Path("key").touch(0o600)
        Path("key").write_bytes(os.urandom(128))
        files = [f"--{name}-file={folder}/{name}" for name in ("key", "pid", "seed")]
        stack.enter_context(running(["munged", "-F", f"--socket={folder}/munge", *files]))
        eventually(Path("munge").exists, 30)
        stack.enter_context(running(["slurmctld", "-D"], ["slurmd", "-D"]))

        def jobs():
            return subprocess.check_output(["squeue", "-h", "-o", "%i"], text=True).split()

        yield jobs
        subprocess.run(["scancel", "--user", getpass.getuser()], check=True)
        eventually(lambda: not jobs(), 60)


@pytest.mark.skipif(not os.environ.get("KFC_DASK_TEST_SLURM"), reason="run by make test-slurm")
def test_slurm(slurm, predictions):
    check_a_job(predictions)  # compiles, which would outlast the workers
    with connect(written(on_loopback("slurm", 90))) as client:

        def job_of_each_worker():
            client.wait_for_workers(8, timeout=240)
            return list(client.run(lambda: os.environ["SLURM_JOB_ID"]).values())

        (first,) = slurm()
        assert job_of_each_worker() == [first] * 8
        check_a_job(predictions)
        kept = client.submit(np.arange, 5)
        eventually(lambda: first not in slurm())
        np.testing.assert_array_equal(kept.result(timeout=240), range(5))
        second = job_of_each_worker()
        assert second == second[:1] * 8 != [first] * 8
        check_a_job(predictions)
    eventually(lambda: not slurm(), 60)
