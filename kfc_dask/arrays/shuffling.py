"""Moving rows between blocks by Dask's shuffle, and sending their results back in order."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd

from kfc_dask.arrays.blocks import Records, edges_of
from kfc_dask.arrays.inputs import partitions_as_blocks
from kfc_dask.arrays.rows import Rows, chain


def _as_matrix(block: Records, targets: np.ndarray) -> np.ndarray:
    """A column after the other in memory, as a DataFrame has them."""
    return np.vstack([targets, *(array.T for array in block.arrays.values())], dtype=np.float64).T


def _as_records(frame: pd.DataFrame, like: Records) -> Records:
    ends = np.cumsum([math.prod(empty.shape[1:]) for empty in like.arrays.values()])
    parts = zip(like.arrays.items(), np.split(frame.to_numpy(), ends[:-1], axis=1), strict=True)
    arrays = {
        name: np.ascontiguousarray(part if empty.ndim == 2 else part[:, 0], empty.dtype)
        for (name, empty), part in parts
    }
    return Records(**arrays).taken(np.argsort(arrays["number"], kind="stable"))


def shuffled(rows: Rows, targets: Rows, sizes: Sequence[int]) -> Rows:
    """Block i has the ``sizes[i]`` numeric ``Records`` whose target is i, by rising ``number``."""
    import dask.dataframe as dd  # slow to import, and only large jobs come here

    like = _as_matrix(rows.like, targets.like)
    matrix = rows.scheduled().map(_as_matrix, targets, like=like).array()
    table = dd.from_dask_array(matrix, columns=list(map(str, range(like.shape[1]))))
    moved = table.set_index("0", divisions=[*map(float, range(len(sizes))), len(sizes) - 1.0])
    return partitions_as_blocks(moved, rows.like, sizes).map(_as_records, rows.like)


# This many blocks trade rows with one another. A killed job loses no more than one such round.
_MOST_BLOCKS = 64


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
    count, places = min(len(queries.sizes), max(queries.sizes)), np.empty(0, np.int64)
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
    queries: Rows, key: Callable[[Records], np.ndarray], work: Callable[[Rows], Rows]
) -> Rows:
    """``work(queries)``, a matrix with a row for each, done on blocks whose ``key`` is alike."""
    edges, blocks = np.array(edges_of(queries.sizes)), len(queries.sizes)
    ends = edges[np.append(0, _equal_parts(blocks, -(-blocks // _MOST_BLOCKS)).cumsum())].tolist()
    return chain([_round(queries.window(*span), key, work) for span in pairwise(ends)])
