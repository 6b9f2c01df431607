"""Running expressions: on the active client, else on Dask's threads."""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any

import dask
import dask.core
import dask.threaded
from dask.base import get_scheduler
from dask.task_spec import DataNode
from distributed import Client, Future, as_completed

from kfc_dask.blocked.graph import Lazy, graph_of, share
from kfc_dask.blocked.progress import listener
from kfc_dask.blocked.threads import one_blas_thread

# Base estimators and NumPy input travel in the graph on purpose: unlike scattered data, the
# scheduler can then hand them out again when a worker dies.
_LARGE_GRAPHS = {"distributed.admin.large-graph-warning-threshold": "1 TB"}


def active_client() -> Client | None:
    client = getattr(get_scheduler(), "__self__", None)
    return client if isinstance(client, Client) else None


def _submit(client: Client, shared: Sequence[Lazy]) -> list[Future]:
    with dask.config.set(_LARGE_GRAPHS):
        return client.get(*graph_of(shared), sync=False)


def _run(shared: Sequence[Lazy], advance: Callable[[int], None] | None) -> list[Any]:
    client = active_client()
    if client is not None and advance is not None:
        futures = _submit(client, shared)
        for done, future in enumerate(as_completed(futures), 1):
            if future.status != "finished":
                future.result()
            advance(done)
        return client.gather(futures)
    with one_blas_thread, dask.config.set(_LARGE_GRAPHS if client else {}):
        return list((get_scheduler() or dask.threaded.get)(*graph_of(shared)))


def _reporter(stage: str, before: int, total: int) -> Callable[[int], None] | None:
    report = listener.get()
    if report is None:
        return None
    report(stage, before, total)
    return lambda done: report(stage, before + done, total)


def compute(values: Sequence[Any], stage: str, *, here: bool = False) -> list[Any]:
    """The values of expressions. ``here`` runs work too small to be worth scheduling."""
    shared = [share(value, stage.replace(" ", "-")) for value in values]
    if here:
        return list(dask.core.get(*graph_of(shared)))
    return _run(shared, _reporter(stage, 0, len(shared)))


def stream(writes: Iterable[Lazy], total: int, batch: int, stage: str, done: int = 0) -> list[Any]:
    """Compute a long run of small results, building the graph of ``batch`` of them at a time."""
    results: list[Any] = []
    writes = iter(writes)
    while shared := [share(write, "write") for write in islice(writes, batch)]:
        results += _run(shared, _reporter(stage, done + len(results), total))
    return results


def keep(shared: Sequence[Lazy], *, here: bool = False) -> None:
    """Compute shared values once; later graphs refer to the results while the values live."""
    if not shared:
        return
    client = None if here else active_client()
    keys = [lazy.node.key for lazy in shared]
    if client is not None:
        results = _submit(client, shared)
    else:
        results = list(map(DataNode, keys, compute(shared, "keeping", here=here)))
    for lazy, key, result in zip(shared, keys, results, strict=True):
        lazy.parents, lazy.layer = (), {key: result}
