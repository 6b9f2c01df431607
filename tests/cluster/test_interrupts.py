"""Ctrl-C, as a terminal sends it: to the command and to its workers."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
from test_batch_queues import eventually, on_loopback, queue, written  # noqa: F401

pytestmark = pytest.mark.slow


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(
    "moment", ["workers start", "members fit", "members fit alone", "jobs wait"]
)
def test_ctrl_c(moment, tmp_path, queue):  # noqa: F811
    table = pd.DataFrame(np.random.default_rng(0).random((3000, 3)), columns=list("aby"))
    table.to_csv(tmp_path / "data.csv", index=False)
    (scratch := tmp_path / "scratch").mkdir()
    endless = 'estimators=[["gradient_boosting_regressor", {"n_estimators": 1000000}]]'
    arguments = ["data.csv", "--model=model", "--target=y", "--scratch=scratch", "--set", endless]
    arguments.append("--estimator=gradient")
    if moment == "jobs wait":
        arguments += ["--cluster", written(on_loopback("slurm", 3600))]
    elif moment != "members fit alone":
        arguments += ["--cluster", Path(__file__).parents[2] / "cluster_configs/local.yaml"]
    log = tmp_path / "log"
    with log.open("w") as stream:
        command = psutil.Popen(
            [Path(sys.executable).parent / "kfc-dask", "fit", *arguments],
            cwd=tmp_path,
            stdout=stream,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            # A test runner in the background would hand on an ignored SIGINT.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
    try:
        if moment == "workers start":
            eventually(lambda: len(command.children()) > 1 or not alive(command))
        elif moment == "jobs wait":
            eventually(lambda: (queue() and "Waiting" in log.read_text()) or not alive(command))
        else:
            eventually(lambda: "fitting base" in log.read_text() or not alive(command))
            assert any(scratch.iterdir()), log.read_text()
        workers, before = command.children(), log.read_text()
        assert bool(workers) == (moment != "members fit alone"), before
        os.killpg(command.pid, signal.SIGINT)
        assert command.wait(120) == 130
        eventually(lambda: not any(map(alive, workers)), 30)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(command.pid, signal.SIGKILL)
    assert log.read_text() == before + "Interrupted.\n"
    assert not queue()
    assert not any(scratch.iterdir())
    assert not (tmp_path / "model").exists()
