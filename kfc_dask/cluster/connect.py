"""A client from a config file, a scheduler's address, or nothing."""

import logging
import os
import pkgutil
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any

import dask
import yaml
from distributed import Client, LocalCluster
from distributed.deploy import Cluster

from kfc_dask.arrays.worker_memory import WorkerMemory, dask_default
from kfc_dask.cluster.jobs import JobAdaptive

logger = logging.getLogger("kfc_dask")
# The dashboard would listen on every interface, whatever `host` says. Errors reach the client.
_LOCAL = {
    "host": "127.0.0.1",
    "dashboard_address": "127.0.0.1:0",
    "threads_per_worker": 1,
    "silence_logs": logging.CRITICAL,
}
# At Dask's own 10 and 20 ms, this polling takes a tenth of a core from the workers.
_SLOW_POLLING = {
    "distributed.worker.profile.interval": "200ms",
    "distributed.admin.tick.interval": "500ms",
}


def read_config(file: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The ``cluster`` section, and the Dask settings around it."""
    try:
        settings = yaml.safe_load(Path(file).read_text("utf-8-sig"))
    except yaml.YAMLError as error:
        raise ValueError(f"{file} is not valid YAML: {error}") from None
    settings = dask.config.expand_environment_variables(settings)
    cluster = settings.pop("cluster", {}) if isinstance(settings, dict) else None
    if not isinstance(cluster, dict) or not (
        cluster.get("class") or settings.get("scheduler-address")
    ):
        raise ValueError(f"{file} must have a `cluster` with a `class`, or a `scheduler-address`.")
    return cluster, settings


@contextmanager
def applied(settings: dict[str, Any]) -> Iterator[None]:
    """Dask's config with these settings merged in; ``set`` alone would replace whole sections."""
    current = {key: value for key, value in dask.config.config.items() if key in settings}
    with dask.config.set(dask.config.merge(current, settings)):
        yield


def _unless_chosen(settings: dict[str, Any]) -> dict[str, Any]:
    """Those of these settings that the user has left at Dask's defaults."""
    return {key: new for key, new in settings.items() if dask.config.get(key) == dask_default(key)}


def _interrupt_handler() -> Any:
    """The handler of Ctrl-C, where this thread could set it again."""
    in_main = threading.current_thread() is threading.main_thread()
    return signal.getsignal(signal.SIGINT) if in_main else None


@contextmanager
def _keeping_interrupt_handler() -> Iterator[None]:
    """Importing dask-jobqueue would make Ctrl-C end the process with status 0."""
    handler = _interrupt_handler()
    try:
        yield
    finally:
        if handler is not None:
            signal.signal(signal.SIGINT, handler)


@contextmanager
def _deferring_interrupts() -> Iterator[None]:
    """Processes started within never get Ctrl-C. This one gets it on leaving.

    A terminal sends it to local workers too, and a cluster that is half started cannot be closed.
    """
    if not hasattr(signal, "pthread_sigmask"):  # Windows
        yield
        return
    resource_tracker.ensure_running()  # starting it later would unblock the signal
    with ExitStack() as undo:
        if callable(handler := _interrupt_handler()):
            arrived: list[int] = []
            undo.callback(lambda: signal.raise_signal(signal.SIGINT) if arrived else None)
            undo.callback(signal.signal, signal.SIGINT, handler)
            signal.signal(signal.SIGINT, lambda number, _: arrived.append(number))
        # New threads inherit the mask, and pass it to the processes that they start.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
        yield


@contextmanager
def _keeping_environment() -> Iterator[None]:
    """Take back the variables that Dask's nannies set in this process for their workers."""
    names = [*dask.config.get("distributed.nanny.pre-spawn-environ"), "PYTHONHASHSEED"]
    unset = [name for name in names if name not in os.environ]
    try:
        yield
    finally:
        for name in unset:
            os.environ.pop(name, None)


def cluster_class(name: str) -> type:
    try:
        with _keeping_interrupt_handler():
            kind = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"Cannot import the cluster class {name!r}: {error}.") from None
    if not (isinstance(kind, type) and issubclass(kind, Cluster)):
        raise ValueError(f"{name!r} is not a Dask cluster class.")
    return kind


@contextmanager
def connect(
    config: str | os.PathLike[str] | None = None, scheduler: str | None = None
) -> Iterator[Client]:
    """Start or join a cluster, and close what was started on leaving.

    Parameters
    ----------
    config : str or path-like, optional
        A YAML file of Dask settings. Its ``cluster`` section names a ``class`` and that class's
        arguments; without one, ``scheduler-address`` is joined.
    scheduler : str, optional
        A running scheduler's address, joined with the file's settings. With neither argument a
        local cluster starts on loopback.

    Yields
    ------
    distributed.Client
    """
    options, settings = read_config(config) if config else ({}, {})
    address: Any = scheduler or settings.pop("scheduler-address", None)
    # Before the settings are merged, since importing a cluster's package adds its defaults.
    kind: Any = None if address else cluster_class(options.pop("class", "distributed.LocalCluster"))
    with ExitStack() as stack:
        stack.enter_context(applied(settings))
        local = kind is LocalCluster
        if local:
            stack.enter_context(dask.config.set(_unless_chosen(_SLOW_POLLING)))
        if kind:
            stack.enter_context(_keeping_environment())  # a restarted worker sets them again
            with _keeping_environment(), _deferring_interrupts():
                address = stack.enter_context(kind(**_LOCAL | options if local else options))
        if kind and not local:
            limits = dask.config.get("distributed.adaptive")
            in_jobs = {"Adaptive": JobAdaptive} if hasattr(kind, "job_cls") else {}
            address.adapt(minimum=max(limits["minimum"], 1), maximum=limits["maximum"], **in_jobs)
        client = stack.enter_context(Client(address))
        client.register_plugin(WorkerMemory())
        if not client.nthreads():
            logger.info("Waiting for the first worker")
            client.wait_for_workers(1)  # chunk sizes are planned from its memory
        yield client
