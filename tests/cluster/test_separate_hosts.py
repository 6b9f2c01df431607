"""The commands on hosts that share no memory and no working folder, with all files on S3.

Each host is a set of Linux namespaces. Their network is one bridge with no route out, and they end
with the process that holds them, which ends by itself.
"""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from kfc_dask.cli import main

pytestmark = pytest.mark.slow

LIFETIME = 1500
BIN = Path(sys.executable).parent
UNSHARE = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
NAMES = ["s3", "scheduler", "client", "worker-1", "worker-2", "worker-3"]
ADDRESSES = {name: f"10.77.0.{number}" for number, name in enumerate(NAMES, 1)}
SCHEDULER = f"tcp://{ADDRESSES['scheduler']}:8786"
# Which of a command's tasks kills its worker: one that comes when there are results to lose.
FATAL_TASKS = {"fit": 30, "predict": 2, "update": 2, "explain": 1}
PROXIES = ("http_proxy", "https_proxy", "all_proxy")


class Host:
    """Namespaces whose ``disk``, their working and temporary folder, no other host sees."""

    def __init__(self, name, folder, stack):
        self.name, self.address, self.stack = name, ADDRESSES[name], stack
        self.disk, self.log = folder / "disk", folder / f"{name}.log"
        inherited = {
            key: value
            for key, value in os.environ.items()
            if not key.startswith("AWS_") and key.lower() not in PROXIES
        }
        self.environment = inherited | {
            "TMPDIR": str(self.disk),
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_ENDPOINT_URL": f"http://{ADDRESSES['s3']}:9000",
            "AWS_EC2_METADATA_DISABLED": "true",
            # At Dask's own rates, the polling of seven processes would take most of a core.
            "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
            "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "500ms",
            "KFC_DASK_TRACEBACK": "1",
            "KFC_DASK_TEST_FOLDER": str(folder),
        }
        script = f'mount -t tmpfs none "$0" && ip link set lo up && echo && exec sleep {LIFETIME}'
        self.holder = stack.enter_context(
            subprocess.Popen([*UNSHARE, "sh", "-c", script, self.disk], stdout=subprocess.PIPE)
        )
        stack.callback(self.holder.kill)
        if not self.holder.stdout.readline():
            pytest.skip("Namespaces cannot be set up here.")

    def _inside(self, command):
        own = f"/proc/{self.holder.pid}/ns"
        entry = [f"--net={own}/net", f"--mount={own}/mnt", f"--pid={own}/pid_for_children"]
        return list(map(str, ["nsenter", *entry, "env", "-C", self.disk, *command]))

    def run(self, *command):
        done = subprocess.run(
            self._inside(command), env=self.environment, capture_output=True, text=True, timeout=600
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def start(self, *command):
        with self.log.open("a") as log:
            process = subprocess.Popen(
                self._inside(command), env=self.environment, stdout=log, stderr=log
            )
        self.stack.callback(process.wait, 60)
        self.stack.callback(self.holder.kill)  # which ends every process of the host

    def wait_for(self, text):
        deadline = time.monotonic() + 300
        while text not in self.log.read_text():
            assert time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.1)


def join(hosts):
    """Plug every host into a bridge that lies within the first."""
    switch = hosts[0]
    try:
        switch.run("sh", "-c", "ip link add switch type bridge && ip link set switch up")
    except AssertionError:
        pytest.skip("A bridge cannot be made here.")
    for host in hosts:
        # From outside its PID namespace, where the host's process number has a meaning.
        cable = f"ip link add {host.name} type veth peer name eth0 netns {host.holder.pid}"
        subprocess.run(["nsenter", "-t", str(switch.holder.pid), "-n", *cable.split()], check=True)
        switch.run("ip", "link", "set", host.name, "master", "switch", "up")
        host.run("sh", "-c", f"ip address add {host.address}/24 dev eth0 && ip link set eth0 up")
        assert "default" not in host.run("ip", "route")


class Site:
    """The client's host, from which a test runs commands and reaches the bucket."""

    def __init__(self, host, folder):
        self.host, self.folder = host, folder

    def s3(self, call):
        self.host.run(sys.executable, "-c", f"import s3fs; s3fs.S3FileSystem().{call}")

    def command(self, *arguments):
        """The JSON result of a command during which a worker was killed."""
        (self.folder / "killed").unlink(missing_ok=True)
        (self.folder / "counter").write_bytes(b"")
        (self.folder / "fatal-task").write_text(str(FATAL_TASKS[arguments[0]]))
        program = f"from {main.__name__} import main; main()"
        flags = ["--scheduler", SCHEDULER, "--scratch", "s3://bucket/scratch", "--json"]
        printed = self.host.run(sys.executable, "-c", program, *arguments, *flags)
        assert (self.folder / "killed").exists(), f"{arguments[0]} ran too few tasks"
        return json.loads(printed)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    try:
        subprocess.run([*UNSHARE, "nsenter", "--version"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("Namespaces cannot be made here.")
    folder = tmp_path_factory.mktemp("hosts")
    (folder / "disk").mkdir()
    with ExitStack() as stack:
        s3, scheduler, client, *workers = hosts = [Host(name, folder, stack) for name in NAMES]
        join(hosts)
        s3.start(BIN / "moto_server", "--host", s3.address, "--port", 9000)
        for host in scheduler, *workers:
            role = ["scheduler"] if host is scheduler else ["worker", SCHEDULER, "--nthreads", 1]
            preload = (
                [] if host is scheduler else ["--preload", Path(__file__).parent / "killer.py"]
            )
            listen = ["--host", host.address, "--dashboard-address", f"{host.address}:8787"]
            host.start(BIN / "dask", *role, *listen, "--no-dashboard", *preload)
        s3.wait_for("Running on")
        for worker in workers:
            worker.wait_for("Registered to")
        site = Site(client, folder)
        site.s3("mkdir('bucket')")
        yield site


@pytest.fixture
def alone(capsys, monkeypatch):
    """Runs a command on this process's threads."""
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("warnings.showwarning", lambda *_: None)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["kfc-dask", *map(str, arguments), "--json"])
        with pytest.raises(SystemExit) as exit:
            main.main()
        printed = capsys.readouterr()
        assert not exit.value.code, printed.err
        return json.loads(printed.out)

    return run


def write_parts(table, folder, parts):
    folder.mkdir()
    for number, rows in enumerate(np.array_split(np.arange(len(table)), parts)):
        table.iloc[rows].to_parquet(folder / f"part-{number}.parquet", index=False)


def sales(rows):
    """Each shop has a level of its own, which drifts over the days."""
    rng = np.random.default_rng(0)
    shop, day, price = rng.integers(120, size=rows), np.arange(rows) // 40, rng.random(rows)
    level = rng.normal(size=120)[shop] + np.sin(day / 15 + shop)
    return pd.DataFrame(
        {
            "shop": [f"shop {number}" for number in shop],
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(day, "D"),
            "price": price,
            "y": 10 + level - 3 * price**2 + 0.3 * rng.normal(size=rows),
        }
    )


def assert_same_output(site, folder):
    site.s3(f"get_file('bucket/{folder.name}/out.parquet', '{folder}/from-s3.parquet')")
    found, expected = (pd.read_parquet(folder / f"{name}.parquet") for name in ("from-s3", "out"))
    assert_frame_equal(found, expected, rtol=1e-6)
    return found


def test_an_auto_model_from_fit_to_explanation(site, alone, tmp_path):
    table = sales(4400)
    write_parts(table[:3600], tmp_path / "train", parts=6)
    write_parts(table[3600:4000], tmp_path / "new", parts=2)
    write_parts(table[4000:], tmp_path / "queries", parts=4)
    site.s3(f"put('{tmp_path}', 'bucket/{tmp_path.name}', recursive=True)")

    def life(run, root):
        model, queries = f"{root}/model", f"{root}/queries"
        flags = ["--time=day", "--seed=0", "--set=effort=fast", f"--set=store={root}/store"]
        run("fit", f"{root}/train", "--model", model, *flags)
        run("predict", model, queries, f"{root}/out.parquet", "--keep=shop")
        assert run("update", model, f"{root}/new")["rows"] == 400
        return run("explain", model, queries, "--row=399")

    found, expected = life(site.command, f"s3://bucket/{tmp_path.name}"), life(alone, tmp_path)
    assert assert_same_output(site, tmp_path)["shop"].tolist() == table["shop"][4000:].tolist()
    assert leaves(found) == {
        path: pytest.approx(value, rel=1e-6, abs=1e-9) if isinstance(value, float) else value
        for path, value in leaves(expected).items()
    }


def leaves(value, path=""):
    """Nested JSON as one flat dict."""
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, item in items for k, v in leaves(item, f"{path}/{key}").items()}
