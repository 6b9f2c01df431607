"""One booster that several workers train together, where its binned rows outgrow one of them.

Each worker bins a share of the blocks, and LightGBM's data-parallel learner adds up their
histograms. It runs in a child of the worker: when a peer dies, LightGBM can wait for ever within a
call, and only a process can be ended there.
"""

import logging
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import cloudpickle
from distributed import Client, Worker, get_worker, wait

from kfc_dask.arrays.blocks import Records, concatenate
from kfc_dask.arrays.execute import active_client
from kfc_dask.arrays.progress import Steps
from kfc_dask.io.store.checkpoints import staged
from kfc_dask.pool.bagging import FoldTask, Member, TrainingRows
from kfc_dask.pool.booster import BINNING_ROWS, STOPPING_ROWS, BoostedTrees, Booster

logger = logging.getLogger("kfc_dask")

_ATTEMPTS, _POLL_SECONDS = 3, 0.5
# How long a lost worker's replacement is waited for, and how long LightGBM waits for a peer.
_REPLACEMENT_SECONDS, _PEER_MINUTES = 60, 30


def workers_for(member: Member, rows: Any) -> int:
    """How many workers can train one of its models. The rows must be stored, for each to read."""
    client = active_client()
    if not (client and isinstance(member, BoostedTrees) and isinstance(rows, TrainingRows)):
        return 1
    return max(min(len(client.nthreads()), len(rows.readers)), 1)


def _exit_with_the_worker() -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    os._exit(1)


def child_main() -> None:
    """Fit the member in the folder that the command line names, and leave its booster there."""
    threading.Thread(target=_exit_with_the_worker, daemon=True).start()
    folder = Path(sys.argv[1])
    member, task = pickle.loads((folder / "task").read_bytes())
    (folder / "booster").write_bytes(pickle.dumps(member.fit(task)))


def _fit_in_child(member: BoostedTrees, task: FoldTask) -> Booster:
    worker = get_worker()
    state = worker.state.tasks[worker.get_current_task()]
    with tempfile.TemporaryDirectory(dir=worker.local_directory) as path:
        folder = Path(path)
        (folder / "task").write_bytes(cloudpickle.dumps((member, task)))
        with (
            (folder / "log").open("wb") as log,
            subprocess.Popen(
                [sys.executable, "-c", f"from {__name__} import child_main; child_main()", path],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            ) as child,
        ):
            while child.poll() is None and state.state != "cancelled":
                with suppress(subprocess.TimeoutExpired):
                    child.wait(_POLL_SECONDS)
            child.kill()
        if child.returncode:
            said = (folder / "log").read_text(errors="replace")[-2000:]
            raise ChildProcessError(
                f"LightGBM ended with status {child.returncode} on {worker.address}.\n{said}"
            )
        return pickle.loads((folder / "booster").read_bytes())


def _free_address(dask_worker: Worker) -> tuple[str, int]:
    with socket.create_server((dask_worker.ip, 0)) as probe:
        return probe.getsockname()


def _attempt(client: Client, member: BoostedTrees, tasks: list[FoldTask]) -> Booster:
    """Train on as many of the tasks as there are workers. All of them end with the same trees."""
    workers = sorted(client.nthreads())[: len(tasks)]
    if len(workers) < len(tasks):
        logger.warning(
            "Only %d of %d workers are left, so this booster learns from that share of its rows",
            len(workers),
            len(tasks),
        )
    addresses = client.run(_free_address, workers=workers)
    network = {
        "tree_learner": "data",
        "machines": ",".join(f"{host}:{port}" for host, port in addresses.values()),
        "num_machines": len(addresses),
        "pre_partition": True,
        "time_out": _PEER_MINUTES,
    }
    futures = []
    for (worker, (_, port)), task in zip(addresses.items(), tasks, strict=False):
        own = network | {"local_listen_port": port} if len(addresses) > 1 else {}
        shard = replace(member, settings=member.settings | own)
        futures.append(client.submit(_fit_in_child, shard, task, workers=[worker], pure=False))
    try:
        while not all(future.done() for future in futures):
            with suppress(TimeoutError):
                wait(futures, timeout=_POLL_SECONDS)
            for future in futures:
                if future.status == "error":
                    future.result()
            # Dask would keep a lost worker's task waiting for that very worker.
            if lost := addresses.keys() - client.nthreads().keys():
                raise ConnectionError(f"The worker {min(lost)} was lost while LightGBM trained.")
        return futures[0].result(timeout=_REPLACEMENT_SECONDS)
    finally:
        client.cancel(futures)


def _first(client: Client, rows: TrainingRows, count: int) -> Records:
    """``rows.first(count)``, with each block read by a task of its own."""
    wanted = rows.thinned(count)
    blocks = [wanted.reading([reader]) for reader in wanted.needed_readers]
    found = client.gather(client.map(TrainingRows.gathered, blocks, pure=False))
    return wanted.holding(concatenate(*found)).gathered()


@staged("joint booster")
def fit_together(member: Member, task: FoldTask, rows: TrainingRows, workers: int) -> Booster:
    """``member.fit(task)`` on this many workers. It starts again if one of them is lost."""
    client = active_client()
    assert client is not None and isinstance(member, BoostedTrees)
    train, stop = task.train.of_table(rows), task.stop
    # With the same settings, sample and stopping rows, all workers take the same decisions.
    task = replace(task, threads=min(client.nthreads().values(), default=1))
    member = replace(member, settings=member.boosting(task).settings_for(train.count))
    task = replace(task, sample=_first(client, train, BINNING_ROWS))
    if stop is not None:
        stop = stop.of_table(rows)
        stop = stop.thinned(STOPPING_ROWS).holding(_first(client, stop, STOPPING_ROWS))
    tasks = [
        replace(task, train=train.reading(rows.readers[share::workers]), stop=stop)
        for share in range(workers)
    ]
    with Steps(f"boosting on {workers} workers", 1) as progress:
        for attempts_left in reversed(range(_ATTEMPTS)):
            with suppress(TimeoutError):
                client.wait_for_workers(workers, timeout=_REPLACEMENT_SECONDS)
            try:
                booster = _attempt(client, member, tasks)
                break
            except OSError as error:
                if not attempts_left:
                    raise
                logger.warning("Starting a booster again: %s", error)
        progress.advance()
    return booster
