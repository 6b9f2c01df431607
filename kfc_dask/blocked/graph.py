"""Expressions that become Dask tasks.

Unlike with ``dask.delayed``, nested calls run inside one task until ``share`` cuts them. That
decides what workers hold: a block read from storage within the task that uses it is gone when the
task ends, where a shared one would wait in memory for its last reader.
"""

import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import dask.array as da
import numpy as np
from dask.optimization import cull
from dask.task_spec import Alias, DataNode, Task, TaskRef
from numpy.typing import DTypeLike

_FAN_IN = 4


@dataclass(eq=False, slots=True)
class Lazy:
    """A value that a task will compute. ``layer`` and the parents hold the keys it refers to."""

    node: Task | TaskRef
    parents: Sequence["Lazy"] = ()
    layer: Mapping[Any, Any] | None = None


def call(function: Callable[..., Any], *arguments: Any) -> Lazy:
    nodes = (item.node if isinstance(item, Lazy) else item for item in arguments)
    parents = [item for item in arguments if isinstance(item, Lazy)]
    return Lazy(Task(None, function, *nodes), parents)


def _new_key(label: str) -> str:
    return f"{label}-{uuid.uuid4().hex}"


def _under_key(value: Any, key: Any) -> Lazy:
    if not isinstance(value, Lazy):
        return Lazy(TaskRef(key), (), {key: DataNode(key, value)})
    node = value.node
    task = Alias(key, node.key) if isinstance(node, TaskRef) else Task(key, node.func, *node.args)
    return Lazy(TaskRef(key), [value], {key: task})


def share(value: Any, label: str) -> Lazy:
    """Give an expression or an object a key: it is made once, and reaches a worker once."""
    if isinstance(value, Lazy) and isinstance(value.node, TaskRef):
        return value
    return _under_key(value, _new_key(label))


def combine(parts: Sequence[Lazy], merge: Callable[[Any, Any], Any], label: str) -> Lazy:
    """Merge partial results in a tree, so that few of them are in memory at a time."""
    while len(parts) > 1:
        parts = [share(part, label) for part in parts]
        groups = (parts[i : i + _FAN_IN] for i in range(0, len(parts), _FAN_IN))
        parts, label = [call(_merge_all, merge, *group) for group in groups], "combine"
    return parts[0]


def _merge_all(merge: Callable[[Any, Any], Any], *parts: Any) -> Any:
    return reduce(merge, parts)


def graph_of(shared: Iterable[Lazy]) -> tuple[dict[Any, Any], list[Any]]:
    """The tasks that these shared values need, and their keys."""
    waiting = list(shared)
    keys = [lazy.node.key for lazy in waiting]
    graph: dict[Any, Any] = {}
    seen: set[int] = set()
    while waiting:
        lazy = waiting.pop()
        if id(lazy) not in seen:
            seen.add(id(lazy))
            graph.update(lazy.layer or {})
            waiting.extend(lazy.parents)
    return cull(graph, keys)[0], keys


def to_dask_array(
    blocks: Sequence[Any], chunks: tuple[tuple[int, ...], ...], dtype: DTypeLike, label: str
) -> da.Array:
    """A Dask array from its blocks, listed row by row."""
    name, places = _new_key(label), np.ndindex(*map(len, chunks))
    keyed = [_under_key(block, (name, *place)) for block, place in zip(blocks, places, strict=True)]
    return da.Array(graph_of(keyed)[0], name, chunks, meta=np.empty((0,) * len(chunks), dtype))
