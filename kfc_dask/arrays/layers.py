"""Where blocks come from, and the two Dask layers on them: blockwise, and a tree reduction."""

import hashlib
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from typing import Any, TypeAlias

import cloudpickle
import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.layers import ArrayBlockwiseDep
from dask.task_spec import Alias, DataNode, Task, TaskRef
from dask.utils import funcname

from kfc_dask.arrays.blocks import Block, concatenate, edges_of, overlaps, take

# Given (start, stop), a small function that reads those rows when a task calls it.
Reader: TypeAlias = Callable[[int, int], Callable[[], Block]]

# The `like` of blocks that Dask cannot describe, such as partial sums.
OPAQUE = np.empty(0, object)


def meta_of(like: Block) -> np.ndarray:
    return like if isinstance(like, np.ndarray) else OPAQUE


def array_of(
    name: str, tasks: dict[Any, Any], sizes: Sequence[float], like: Block, *inputs: da.Array
) -> da.Array:
    """The array of row blocks that ``tasks`` defines under the keys from ``block_key``."""
    meta = meta_of(like)
    graph = HighLevelGraph.from_collections(name, tasks, dependencies=inputs)
    return da.Array(graph, name, (tuple(sizes), *((n,) for n in meta.shape[1:])), meta=meta)


def block_key(name: str, index: int, like: Block) -> tuple[Any, ...]:
    return (name, index, *[0] * (meta_of(like).ndim - 1))


@dataclass(frozen=True, eq=False)
class InMemory:
    """Blocks in this process. Each run of rows gets a key, so that it reaches a worker once."""

    blocks: Sequence[Any]
    sizes: Sequence[int]
    label: str = "rows"

    @cached_property
    def _edges(self) -> list[int]:
        return edges_of(self.sizes)

    @cached_property
    def _token(self) -> str:
        return tokenize(self.blocks)

    def __dask_tokenize__(self) -> str:
        return self._token

    def read(self, start: int, stop: int) -> Block:
        if start == 0 and stop == self.sizes[0]:  # every step of one row's answer comes here
            return self.blocks[0]
        parts = overlaps(self._edges, start, stop)
        return concatenate(*(take(self.blocks[i], s) if s else self.blocks[i] for i, s in parts))

    def array(self, spans: list[tuple[int, int]], like: Block) -> da.Array:
        name = f"{self.label}-{tokenize(self._token, spans)}"
        keys = (block_key(name, i, like) for i in range(len(spans)))
        nodes = {k: DataNode(k, self.read(*span)) for k, span in zip(keys, spans, strict=True)}
        return array_of(name, nodes, [stop - start for start, stop in spans], like)


class Reads(ArrayBlockwiseDep):
    """Hands each task the function that reads its block.

    A block with a key of its own would wait in memory for its last user. Read within the task,
    it is gone when the task ends.
    """

    def __init__(self, reader: Reader, sizes: tuple[int, ...]) -> None:
        super().__init__((sizes,))
        self.reader, self.edges, self.ndim = reader, edges_of(sizes), 1
        self.name = f"read-{tokenize(reader, sizes)}"

    def __getitem__(self, index: tuple[int, ...]) -> Callable[[], Block]:
        block = int(np.ravel(index)[0])  # listed, if the layer drops this axis
        return self.reader(self.edges[block], self.edges[block + 1])

    def __dask_tokenize__(self) -> str:
        return self.name


def regrouped(arrays: Sequence[da.Array], spans: list[tuple[int, int]], like: Block) -> da.Array:
    """A block for each span of the arrays' rows. Dask's rechunk cannot cut DataFrame blocks."""
    token = tokenize([array.name for array in arrays], spans)
    name, tasks = f"regroup-{token}", {}
    keys = [block_key(a.name, i, like) for a in arrays for i in range(a.numblocks[0])]
    edges = edges_of([size for array in arrays for size in array.chunks[0]])
    for index, span in enumerate(spans):
        pieces = []
        for i, part in overlaps(edges, *span):
            pieces.append((f"split-{token}", index, i) if part else keys[i])
            if part:
                tasks[pieces[-1]] = Task(pieces[-1], take, TaskRef(keys[i]), part)
        key = block_key(name, index, like)
        joined = Task(key, concatenate, *map(TaskRef, pieces)) if pieces else DataNode(key, like)
        tasks[key] = Alias(key, pieces[0]) if len(pieces) == 1 else joined
    return array_of(name, tasks, [stop - start for start, stop in spans], like, *arrays)


class _Digest:
    def __init__(self) -> None:
        self.hash, self.size = hashlib.sha256(), 0

    def write(self, data: Any) -> None:
        view = pickle.PickleBuffer(data).raw()
        self.hash.update(view)
        self.size += view.nbytes


@dataclass(frozen=True, eq=False)
class Shared:
    """A large argument of many tasks, such as a forest: one key, named once by its content."""

    value: Any
    label: str

    @cached_property
    def _name_and_size(self) -> tuple[str, int]:
        digest = _Digest()
        cloudpickle.dump(self.value, digest, protocol=pickle.HIGHEST_PROTOCOL)
        return f"{self.label}-{digest.hash.hexdigest()[:32]}", digest.size

    @property
    def nbytes(self) -> int:
        """The memory that the value takes; Dask's ``sizeof`` sees only the outer object."""
        return self._name_and_size[1]

    @property
    def operand(self) -> da.Array:
        key = (self._name_and_size[0],)
        return da.Array({key: DataNode(key, self.value)}, key[0], (), meta=np.empty((), object))


_FAN_IN = 4


@dataclass(frozen=True)
class Operand:
    """An argument that comes in blocks, along axis i (queries) or j (calibration rows)."""

    blocks: da.Array | Reads
    axis: str = "i"

    @property
    def index(self) -> str:
        """The columns are one block, on an axis of their own."""
        return {"i": "ik", "j": "jl"}[self.axis][: self.blocks.ndim]


@dataclass(frozen=True)
class _BlockCall:
    """A task's function: it holds the constant arguments, and gets the operands' blocks."""

    function: Callable[..., Any]
    arguments: list[Any]
    operands: list[tuple[int, bool, int]]

    def __call__(self, *blocks: Any) -> Any:
        arguments = list(self.arguments)
        for (place, unread, dropped_axes), block in zip(self.operands, blocks, strict=True):
            if unread:
                block = block()
            else:
                for _ in range(dropped_axes):  # Dask lists the blocks along an axis that is dropped
                    (block,) = block
            arguments[place] = block
        return self.function(*arguments)


def blockwise(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    out: str,
    meta: np.ndarray,
    label: str | None = None,
    sizes: Sequence[int] | None = None,
) -> da.Array:
    """``da.blockwise``, with a name that follows from the function and its arguments."""
    operands = {at: item for at, item in enumerate(arguments) if isinstance(item, Operand)}
    names = [operands[at].blocks.name if at in operands else a for at, a in enumerate(arguments)]
    call = _BlockCall(
        function,
        [None if at in operands else item for at, item in enumerate(arguments)],
        [
            (at, isinstance(item.blocks, Reads), len(set(item.index) - set(out)))
            for at, item in operands.items()
        ],
    )
    columns = {"k": meta.shape[1]} if "k" in out else {}
    had_columns = any("k" in item.index for item in operands.values())
    return da.blockwise(
        call,
        out,
        *(part for item in operands.values() for part in (item.blocks, item.index)),
        name=f"{label or funcname(function).strip('_')}-{tokenize(function, names, out, sizes)}",
        meta=meta,
        align_arrays=False,
        adjust_chunks=({"i": tuple(sizes)} if sizes else {}) | columns,
        new_axes=None if had_columns else columns,
    )


def _unchanged(block: Any, **_: Any) -> Any:
    return block


def _merge_all(merge: Callable[[Any, Any], Any], blocks: Any, **_: Any) -> Any:
    # Dask also calls this on an empty array, to learn the result's type.
    return reduce(merge, blocks) if isinstance(blocks, list) else blocks


def merged(partials: da.Array, merge: Callable[[Any, Any], Any], label: str) -> da.Array:
    """Partial results merged along the last axis, in a tree, so that few wait at a time."""
    return da.reduction(
        partials,
        _unchanged,
        partial(_merge_all, merge),
        axis=-1,
        dtype=object,
        split_every=_FAN_IN,
        concatenate=False,
        name=label,
        meta=np.empty((0,) * (partials.ndim - 1), object),
    )
