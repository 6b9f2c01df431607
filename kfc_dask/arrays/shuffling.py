"""Moving rows between blocks by Dask's shuffle, and sending their results back in order."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise

import dask.array as da
import numpy as np
import pandas as pd
from dask.highlevelgraph import HighLevelGraph
from distributed import futures_of

from kfc_dask.arrays.blocks import Records, edges_of
from kfc_dask.arrays.execute import active_client
from kfc_dask.arrays.inputs import partitions_as_blocks
from kfc_dask.arrays.rows import Rows, chain
from kfc_dask.arrays.worker_memory import WorkerMemory

_WORD = np.dtype(np.int64)


def _row_layout(like: Records) -> np.dtype:
    """A row's fields side by side, each in its own type, and padded to whole words."""
    fields = [(name, array.dtype, array.shape[1:]) for name, array in like.arrays.items()]
    padding = -np.dtype(fields).itemsize % _WORD.itemsize
    return np.dtype([*fields, ("padding", np.uint8, (padding,))])


def _packed(block: Records, targets: np.ndarray, like: Records) -> np.ndarray:
    """Each row's target and then its bytes, as integers, which a shuffle moves unchanged."""
    rows = np.zeros(len(block), [("target", _WORD), ("row", _row_layout(like))])
    rows["target"] = targets
    for name in like.arrays:
        rows["row"][name] = block.arrays[name]
    return rows.view(_WORD).reshape(len(block), rows.itemsize // _WORD.itemsize)


def _unpacked(frame: pd.DataFrame, positions: np.ndarray, like: Records) -> Records:
    if len(frame) != len(positions):
        raise RuntimeError(
            f"A shuffle delivered {len(frame):,} of a block's {len(positions):,} rows. A lazy "
            "result that was made with no client cannot run on several machines: connect first."
        )
    rows = np.ascontiguousarray(frame.to_numpy()).view(_row_layout(like))[:, 0]
    order = np.argsort(rows["number"], kind="stable")
    return Records(**{name: rows[name].take(order, axis=0) for name in like.arrays})


def _keeping_futures(rows: Rows, inputs: da.Array) -> Rows:
    """A DataFrame's graph only names persisted inputs, which would go with their last owner."""
    if not (futures := {future.key: future for future in futures_of(inputs)}):
        return rows
    array = rows.array()
    held = HighLevelGraph.from_collections(f"held-{inputs.name}", futures)
    graph = HighLevelGraph.merge(array.dask, held)
    return replace(rows, source=da.Array(graph, array.name, array.chunks, meta=array))


def shuffled(rows: Rows, targets: Rows, sizes: Sequence[int]) -> Rows:
    """Block i has the ``sizes[i]`` rows whose target is i, by rising ``number``.

    The blocks are ``Records`` of any types of fixed size. Every value arrives bit for bit.
    """
    import dask.dataframe as dd  # slow to import, and only large jobs come here

    if client := active_client():
        client.register_plugin(WorkerMemory())
    like = _packed(rows.like, targets.like, rows.like)
    words = rows.scheduled().map(_packed, targets, rows.like, like=like).array()
    table = dd.from_dask_array(words, columns=list(map(str, range(like.shape[1]))))
    # Dask would choose by its default client, which need not be the scheduler in use.
    moved = table.set_index(
        "0",
        divisions=[*range(len(sizes)), len(sizes) - 1],
        shuffle_method="p2p" if client else "disk",
    )
    frames = partitions_as_blocks(moved, rows.like, sizes)
    return _keeping_futures(frames, words).map(_unpacked, frames.positions(), rows.like)


# This many blocks trade rows with one another. A killed job loses no more than one such round.
BLOCKS_A_ROUND = 64
# Each round reads all of the table that answers it, so a round grows to a query for this many rows.
_ROWS_A_QUERY = 4


def _numbered(block: Records, positions: np.ndarray) -> Records:
    return replace(block, number=positions)


def _equal_parts(size: int, count: int) -> np.ndarray:
    return np.diff(np.arange(count + 1) * size // count)


def _part_of(block: Records, key: Callable[[Records], np.ndarray], count: int) -> np.ndarray:
    """Equal parts by rank, so that no task gets too many queries, wherever they crowd."""
    parts = np.empty(len(block), np.int32)
    parts[np.argsort(key(block), kind="stable")] = np.arange(count).repeat(
        _equal_parts(len(block), count)
    )
    return parts


def _with_numbers(results: np.ndarray, block: Records) -> Records:
    return Records(results, number=block.number)


def _block_of(block: Records, edges: list[int]) -> np.ndarray:
    return np.searchsorted(edges, block.number, "right") - 1


def _round(
    queries: Rows, key: Callable[[Records], np.ndarray], work: Callable[[Rows], Rows]
) -> Rows:
    count = min(len(queries.sizes), max(queries.sizes))
    places = np.empty(0, np.int64)
    queries = queries.map(_numbered, queries.positions(), like=_numbered(queries.like, places))
    sizes = sum(_equal_parts(size, count) for size in queries.sizes)
    moved = shuffled(
        queries, queries.map(_part_of, key, count, like=places), np.ravel(sizes).tolist()
    )
    results = work(moved)
    results = results.map(_with_numbers, moved, like=_with_numbers(results.like, moved.like))
    homes = results.map(_block_of, edges_of(queries.sizes), like=places)
    back = shuffled(results, homes, queries.sizes)
    return back.map(getattr, "points", like=back.like.points, label="results")


def routed(
    queries: Rows,
    key: Callable[[Records], np.ndarray],
    work: Callable[[Rows], Rows],
    table_rows: int,
) -> Rows:
    """``work(queries)``, a matrix with a row for each, done on blocks whose ``key`` is alike.

    The work looks its answers up in a stored table of ``table_rows``.
    """
    edges = np.array(edges_of(queries.sizes))
    blocks = len(queries.sizes)
    a_round = max(BLOCKS_A_ROUND, -(-table_rows * blocks // (_ROWS_A_QUERY * len(queries))))
    ends = edges[np.append(0, _equal_parts(blocks, -(-blocks // a_round)).cumsum())].tolist()
    return chain([_round(queries.window(*span), key, work) for span in pairwise(ends)])
