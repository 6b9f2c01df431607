"""A client from a config file, a scheduler's address, or nothing."""

import logging
import os
import pkgutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import dask
import yaml
from distributed import Client, LocalCluster
from distributed.deploy import Cluster

from kfc_dask.cluster.allocator import KEEP_FREED, TrimWhenShort
from kfc_dask.cluster.interrupts import keeping_handler, starting_workers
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
# A shuffle would fill a gibibyte before it waits for the other workers.
_SMALL_BUFFER = {"distributed.p2p.comm.buffer": "100 MiB"}
_ENVIRONMENT = "distributed.nanny.pre-spawn-environ"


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
    defaults, get = dask.config.merge(*dask.config.defaults), dask.config.get
    return {key: new for key, new in settings.items() if get(key) == get(key, config=defaults)}


def cluster_class(name: str) -> type:
    try:
        with keeping_handler():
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
            memory = _SMALL_BUFFER | {_ENVIRONMENT: dask.config.get(_ENVIRONMENT) | KEEP_FREED}
            stack.enter_context(dask.config.set(_unless_chosen(_SLOW_POLLING | memory)))
        if kind:
            with starting_workers():
                address = stack.enter_context(kind(**_LOCAL | options if local else options))
        if kind and not local:
            limits = dask.config.get("distributed.adaptive")
            in_jobs = {"Adaptive": JobAdaptive} if hasattr(kind, "job_cls") else {}
            address.adapt(minimum=max(limits["minimum"], 1), maximum=limits["maximum"], **in_jobs)
        client = stack.enter_context(Client(address))
        if local:
            client.register_plugin(TrimWhenShort())
        if not client.nthreads():
            logger.info("Waiting for the first worker")
            client.wait_for_workers(1)  # chunk sizes are planned from its memory
        yield client
