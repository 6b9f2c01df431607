"""Running graphs with progress reports, and the threads and settings that their tasks get."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from itertools import count
from typing import Any

import dask
import dask.array as da
import dask.threaded
import joblib
import sklearn
from dask.base import get_scheduler, normalize_token
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph
from dask.optimization import cull
from dask.task_spec import DataNode
from dask.utils import funcname
from distributed import Client, Future, LocalCluster, as_completed, wait
from threadpoolctl import ThreadpoolController

from kfc_dask.arrays.progress import listener


@cache
def _pools(api: str) -> ThreadpoolController:
    return ThreadpoolController().select(user_api=api)


class _BlasLimit:
    """BLAS has one setting a process: the first task in lowers it, the last one out restores it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.users = 0
        self.limit = ExitStack()

    def __enter__(self) -> None:
        with self.lock:
            if not self.users:
                self.limit.enter_context(_pools("blas").limit(limits=1))
            self.users += 1

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.users -= 1
            if not self.users:
                self.limit.close()


one_blas_thread = _BlasLimit()


_has_one_thread: ContextVar[bool] = ContextVar("has_one_thread", default=False)


@contextmanager
def one_thread() -> Iterator[None]:
    if _has_one_thread.get():  # setting the limits again would cost more than one row's answer
        yield
        return
    with one_blas_thread, _pools("openmp").limit(limits=1), joblib.parallel_config("sequential"):
        token = _has_one_thread.set(True)
        try:
            yield
        finally:
            _has_one_thread.reset(token)


@dataclass(frozen=True)
class Configured:
    """A function that runs under the config that held when it was wrapped, wherever it runs."""

    function: Callable[..., Any]
    config: dict[str, Any] = field(default_factory=sklearn.get_config)

    def __call__(self, *arguments: Any) -> Any:
        with sklearn.config_context(**self.config):
            return self.function(*arguments)

    @property
    def __name__(self) -> str:
        """What Dask calls its tasks."""
        return funcname(self.function)

    def __dask_tokenize__(self) -> Any:
        return normalize_token(self.function), sorted(self.config.items())


TASKS_A_BATCH = 2048

# Base estimators and NumPy input travel in the graph on purpose: unlike scattered data, the
# scheduler can then hand them out again when a worker dies.
_LARGE_GRAPHS = {"distributed.admin.large-graph-warning-threshold": "1 TB"}


def active_client() -> Client | None:
    client = getattr(get_scheduler(), "__self__", None)
    return client if isinstance(client, Client) else None


def is_remote() -> bool:
    """Whether tasks may run on other machines."""
    client = active_client()
    return client is not None and not isinstance(client.cluster, LocalCluster)


def keys_of(*collections: Any) -> list[Any]:
    return [key for collection in collections for key in flatten(collection.__dask_keys__())]


def _optimised(collections: Sequence[Any], keys: list[Any]) -> dict[Any, Any]:
    graph = HighLevelGraph.merge(*(collection.__dask_graph__() for collection in collections))
    return dict(da.Array.__dask_optimize__(graph, keys))


def _submit(client: Client, graph: dict[Any, Any], keys: list[Any]) -> list[Future]:
    with dask.config.set(_LARGE_GRAPHS):
        return client.get(graph, keys, sync=False)


def _counting(keys: set[Any], advance: Callable[[int], None]) -> tuple[Any, ...]:
    """Dask's local schedulers take (start, start_state, pretask, posttask, finish)."""
    done = count(1)
    return None, None, None, lambda key, *_: advance(next(done)) if key in keys else None, None


def _run(graph: dict[Any, Any], keys: list[Any], advance: Callable[[int], None] | None) -> Any:
    client = active_client()
    if client is not None and advance is not None:
        futures = _submit(client, graph, keys)
        for done, future in enumerate(as_completed(futures), 1):
            if future.status != "finished":
                future.result()
            advance(done)
        return client.gather(futures)
    options = {} if advance is None else {"callbacks": [_counting(set(keys), advance)]}
    with one_blas_thread, dask.config.set(_LARGE_GRAPHS if client else {}):
        return list((get_scheduler() or dask.threaded.get)(graph, keys, **options))


def _reporter(stage: str, before: int, total: int) -> Callable[[int], None] | None:
    report = listener.get()
    if report is None:
        return None
    report(stage, before, total)
    return lambda done: report(stage, before + done, total)


def compute(collections: Sequence[Any], stage: str) -> list[Any]:
    """Every block of these arrays and every delayed value, in one flat list."""
    keys = keys_of(*collections)
    return _run(_optimised(collections, keys), keys, _reporter(stage, 0, len(keys)))


def _send_data(client: Client, graph: dict[Any, Any]) -> dict[Any, Future]:
    data = {key: node for key, node in graph.items() if isinstance(node, DataNode)}
    return dict(zip(data, _submit(client, data, list(data)), strict=True))


def with_data_sent(array: da.Array) -> da.Array:
    """The array, with the data that its graph carries already on the cluster."""
    graph = _optimised([array], keys_of(array))
    if client := active_client():
        graph |= (sent := _send_data(client, graph))
        wait(list(sent.values()))
    return da.Array(graph, array.name, array.chunks, meta=array)


def has_shuffle(array: da.Array) -> bool:
    """Whether some of its blocks wait for all others."""
    layers = (layer for layer in array.dask.layers.values() if layer.is_materialized())
    return any("barrier-" in str(key) for layer in layers for key in layer)


def stream(array: da.Array, stage: str, keys: list[Any] | None = None) -> list[Any]:
    """Compute blocks that are small, a batch at a time, so that the scheduler's graph is too."""
    keys, total = keys_of(array) if keys is None else keys, array.npartitions
    graph = _optimised([array], keys)
    size = max(TASKS_A_BATCH * 3 * len(keys) // max(len(graph), 1), 8)
    batches = [keys[i : i + size] for i in range(0, len(keys), size)]
    if len(batches) > 1 and has_shuffle(array):  # each batch would shuffle again
        batches = [keys]
    if len(batches) > 1 and (client := active_client()):
        # Data that both ends need, such as the base estimators, is sent once and not each batch.
        first, last = (cull(graph, batch)[0] for batch in (batches[0], batches[-1]))
        graph |= _send_data(client, {key: node for key, node in first.items() if key in last})
    results: list[Any] = []
    for batch in batches:
        advance = _reporter(stage, total - len(keys) + len(results), total)
        results += _run(cull(graph, batch)[0], batch, advance)
    return results


def persist(array: da.Array) -> da.Array:
    """The array with its blocks computed and held by the workers."""
    keys, client = keys_of(array), active_client()
    if client is None:
        blocks = list(map(DataNode, keys, compute([array], "keeping")))
    else:
        blocks = _submit(client, _optimised([array], keys), keys)
    return da.Array(dict(zip(keys, blocks, strict=True)), array.name, array.chunks, meta=array)
