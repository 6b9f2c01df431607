"""A table in blocks of whole rows: the one form that every input and result takes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from typing import Any, NamedTuple

import dask.array as da
import numpy as np

from kfc_dask.arrays.blocks import (
    Block,
    SparseRows,
    concatenate,
    edges_of,
    overlaps,
    spans_of,
    uniform_sizes,
)
from kfc_dask.arrays.execute import compute, persist
from kfc_dask.arrays.layers import (
    OPAQUE,
    InMemory,
    Operand,
    Reader,
    Reads,
    Shared,
    blockwise,
    merged,
    meta_of,
    regrouped,
)

# Rows in memory that follow stored ones travel inside the tasks, up to this many values.
_CARRIED_CELLS = 500_000


@dataclass(frozen=True, eq=False)
class Rows:
    """A Dask array cut by rows, with three things that Dask lacks.

    Its blocks may be DataFrames or ``Records``; ``like`` is an empty one. Rows in storage are read
    within the tasks that use them. And work on ``eager`` rows, which are in this process's
    memory, runs at once with no graph. Changing ``sizes`` costs nothing until the rows are used.
    """

    source: InMemory | da.Array | Reader
    sizes: tuple[int, ...]
    like: Block
    eager: bool = False

    def __len__(self) -> int:
        return sum(self.sizes)

    @property
    def width(self) -> int:
        return math.prod(self.like.shape[1:])

    @property
    def cells(self) -> int:
        """The numbers that a row takes in memory."""
        return min(self.like.cells, self.width) if isinstance(self.like, SparseRows) else self.width

    # Other blocks of the same rows.

    def with_sizes(self, sizes: Sequence[int]) -> "Rows":
        """The rows in blocks of these sizes. If the sizes sum to fewer, the first rows."""
        sizes = tuple(int(size) for size in sizes if size)
        return self if sizes == self.sizes else Rows(self.source, sizes, self.like, self.eager)

    def recut(self, chunk: int) -> "Rows":
        """Blocks of exactly ``chunk`` rows, but for the last."""
        return self.with_sizes(uniform_sizes(len(self), chunk))

    def limit(self, chunk: int) -> "Rows":
        """The same blocks, with those over ``chunk`` rows split evenly."""
        even = (uniform_sizes(size, -(-size // -(-size // chunk))) for size in self.sizes)
        return self.with_sizes([size for sizes in even for size in sizes])

    def window(self, start: int, stop: int) -> "Rows":
        """The rows from start to stop."""
        edges, source = edges_of(self.sizes), self.source
        sizes = np.diff(np.unique(np.clip(edges, start, stop))).tolist()
        spans = [(start + low, start + high) for low, high in spans_of(sizes)]
        if isinstance(source, InMemory):
            source = InMemory([source.read(*span) for span in spans], sizes)
        elif isinstance(source, da.Array):
            source = regrouped([source], spans, self.like) if spans else source
        else:
            source = partial(_shifted, source, start)
        return Rows(source, tuple(sizes), self.like, self.eager)

    def converted(self, function: Callable[..., Block], *others: Any) -> "Rows":
        """``map`` for a cheap change of each row. Stored rows are still read within tasks."""
        like = function(self.like, *(o.like if isinstance(o, Rows) else o for o in others))
        if not all(callable(o.source) for o in (self, *others) if isinstance(o, Rows)):
            return self.map(function, *others, like=like)
        readers = [_Read(o.source) if isinstance(o, Rows) else o for o in (self, *others)]
        return Rows(partial(_converted, function, readers), self.sizes, like)

    def scheduled(self) -> "Rows":
        """The same rows, with all work on them left to Dask."""
        return replace(self, eager=False)

    def persisted(self) -> "Rows":
        """The same rows, computed once and held by the workers."""
        return self if self.eager else replace(self, source=persist(self.array()))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "operand"}

    # As Dask sees them.

    @cached_property
    def operand(self) -> Any:
        """The blocks as an argument of a blockwise layer: a Dask array, or reads of storage."""
        spans = list(spans_of(self.sizes))
        if isinstance(self.source, InMemory):
            return self.source.array(spans, self.like)
        if not isinstance(self.source, da.Array):
            return Reads(self.source, self.sizes)
        same = self.source.chunks[0] == self.sizes
        return self.source if same else regrouped([self.source], spans, self.like)

    def array(self) -> da.Array:
        operand = self.operand
        return self.map(_same, label="read").source if isinstance(operand, Reads) else operand

    def to_dask(self) -> da.Array:
        """An array of NumPy blocks, to hand to the user."""
        if not self.sizes:
            return da.from_array(np.asarray(self.like))
        if isinstance(self.like, np.ndarray):
            return self.array()
        return self.scheduled().map(np.asarray, like=np.asarray(self.like)).array()

    # Work.

    def map(
        self,
        function: Callable[..., Any],
        *others: Any,
        like: Block = None,
        label: str | None = None,
        sizes: Sequence[int] | None = None,
    ) -> "Rows":
        """``function(block, *others)`` for each block. Other ``Rows`` give their matching block.

        ``like`` and ``sizes`` describe the results where they differ from these rows.
        """
        like, sizes = self.like if like is None else like, self.sizes if sizes is None else sizes
        arguments = [
            self,
            *(o.with_sizes(self.sizes) if isinstance(o, Rows) else o for o in others),
        ]
        if all(item.eager for item in arguments if isinstance(item, Rows)):
            blocks = [function(*blocks_at(span, arguments)) for span in spans_of(self.sizes)]
            return Rows(InMemory(blocks, sizes), (), like, eager=True).with_sizes(sizes)
        meta = meta_of(like)
        array = blockwise(function, operands_of(arguments), "ik"[: meta.ndim], meta, label, sizes)
        return Rows(array, (), like).with_sizes(sizes)

    def positions(self) -> "Rows":
        """Each row's number, in the same blocks."""
        return generated(np.arange, self.sizes, self.eager)

    def blocks(self, stage: str) -> list[Any]:
        """Compute every block into this process. ``stage`` names the work in progress reports."""
        if self.eager:
            return [blocks_at(span, [self])[0] for span in spans_of(self.sizes)]
        return compute([self.array()], stage) if self.sizes else []

    def per_block(self, function: Callable[..., Any], *others: Any, stage: str) -> list[Any]:
        """Compute a small result for each block."""
        return self.map(function, *others, like=OPAQUE).blocks(stage)

    def total(self, merge: Callable[[Any, Any], Any], stage: str) -> Any:
        """The blocks' partial results, merged in a tree."""
        if self.eager:
            return reduce(merge, self.blocks(stage))
        return compute([merged(self.array(), merge, "total")], stage)[0]

    def gather(self, stage: str = "gathering") -> Block:
        """Compute all rows into this process, as one block."""
        whole = self.with_sizes([len(self)]) if self.eager else self
        return concatenate(*whole.blocks(stage) or [self.like])


def blocks_at(span: tuple[int, int], arguments: Sequence[Any]) -> list[Any]:
    """The arguments of one eager call."""
    sources = (item.source if isinstance(item, Rows) else item for item in arguments)
    blocks = (item.read(*span) if isinstance(item, InMemory) else item for item in sources)
    return [item.value if isinstance(item, Shared) else item for item in blocks]


def operands_of(arguments: Sequence[Any]) -> list[Any]:
    """The arguments of a blockwise layer."""
    return [Operand(a.operand) if isinstance(a, Rows | Shared) else a for a in arguments]


def _same(block: Block) -> Block:
    return block


def _shifted(reader: Reader, offset: int, start: int, stop: int) -> Callable[[], Block]:
    return reader(offset + start, offset + stop)


class _Read(NamedTuple):
    """Marks the arguments of a conversion that are read."""

    read: Any


def _read_and_convert(function: Any, *arguments: Any) -> Block:
    return function(*(a.read() if isinstance(a, _Read) else a for a in arguments))


def _converted(function: Any, arguments: list[Any], start: int, stop: int) -> Any:
    spans = (_Read(a.read(start, stop)) if isinstance(a, _Read) else a for a in arguments)
    return partial(_read_and_convert, function, *spans)


def _carried(source: InMemory, start: int, stop: int) -> Callable[[], Block]:
    return partial(_same, source.read(start, stop))


def generated(make: Callable[[int, int], np.ndarray], sizes: Sequence[int], eager: bool) -> Rows:
    """Integers that ``make(start, stop)`` computes from the rows' positions alone."""
    like, sizes = np.empty(0, np.int64), tuple(sizes)
    if eager:
        return Rows(InMemory([make(*span) for span in spans_of(sizes)], sizes), sizes, like, True)
    return Rows(partial(partial, make), sizes, like)


def _read_all(*reads: Callable[[], Block]) -> Block:
    return concatenate(*(read() for read in reads))


def _chained(readers: Sequence[Reader], edges: list[int], start: int, stop: int) -> Any:
    parts = ((i, s or slice(0, edges[i + 1] - edges[i])) for i, s in overlaps(edges, start, stop))
    return partial(_read_all, *(readers[i](part.start, part.stop) for i, part in parts))


def chain(tables: Sequence[Rows]) -> Rows:
    """The tables one below the other, in their own blocks."""
    if len(tables) == 1:
        return tables[0]
    sizes, like = tuple(size for table in tables for size in table.sizes), tables[0].like
    if all(table.eager for table in tables):
        blocks = [block for table in tables for block in table.blocks("gathering")]
        return Rows(InMemory(blocks, sizes), sizes, like, eager=True)
    readers: list[Any] = [table.source for table in tables]
    if sum(len(t) * t.width for t in tables if t.eager) <= _CARRIED_CELLS:
        readers = [partial(_carried, r) if isinstance(r, InMemory) else r for r in readers]
    if all(map(callable, readers)):
        return Rows(partial(_chained, readers, edges_of(list(map(len, tables)))), sizes, like)
    return Rows(regrouped([t.array() for t in tables], list(spans_of(sizes)), like), sizes, like)
