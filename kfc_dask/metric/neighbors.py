"""Batches of rows, each with neighbours that stand in for its sum over all rows.

A row's list has its nearest rows among all, then its nearest among a sixth of them that lie
farther out, each counted six times, and so on. Near rows are exact and far ones are sampled, so
a few hundred pairs estimate a narrow kernel's sum as well as a broad one's.

The rows here are numbered by their ranks in a shuffle, and each block is sorted by them.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from kfc_dask.arrays.blocks import Records, concatenate
from kfc_dask.arrays.inputs import from_memory
from kfc_dask.arrays.pairwise import pairwise_reduce
from kfc_dask.arrays.plan import Workers
from kfc_dask.arrays.rows import Rows
from kfc_dask.compute.neighbors import nearest_in_prefixes
from kfc_dask.tuning.folds import Splits

NEAREST, THINNING = 32, 6
_STAGE = "learning the metric"


@dataclass(frozen=True)
class Batch:
    """Row ``own[i]`` of ``rows`` has the neighbours ``others[i]``, each ``counts[i]`` times."""

    rows: Records
    own: np.ndarray
    others: np.ndarray
    counts: np.ndarray

    def part(self, some: slice) -> "Batch":
        """Some of the batch, with only the rows that it needs."""
        needed = np.zeros(len(self.rows), bool)
        needed[self.own[some]] = needed[self.others[some]] = True
        place = np.cumsum(needed) - 1
        return Batch(
            self.rows[needed], place[self.own[some]], place[self.others[some]], self.counts[some]
        )


@dataclass(frozen=True)
class Visibility:
    """Which rows may not be a row's neighbours, beside itself and its own group.

    ``ordered`` groups are periods, and hide the later ones too. The user's ``splits`` hide folds.
    """

    ordered: bool = False
    splits: Splits | None = None

    def hides(self, rows: Records, own: np.ndarray, others: np.ndarray) -> np.ndarray:
        mine, theirs = rows.fold[own, None], rows.fold[others]
        hidden = self.splits.hides(mine, theirs) if self.splits else theirs == mine
        if rows.group is None:
            return hidden
        compare = np.greater_equal if self.ordered else np.equal
        return hidden | compare(rows.group[others], rows.group[own, None])


def _with_ranks(block: Records, ranks: np.ndarray) -> Records:
    at = np.minimum(np.searchsorted(block.number, ranks), len(block) - 1)
    return block[at[block.number[at] == ranks]]


def fetch(rows: Rows, ranks: np.ndarray) -> Records:
    """The rows of these distinct ranks, in rising order."""
    found = concatenate(*rows.per_block(_with_ranks, np.sort(ranks), stage=_STAGE))
    return found[np.argsort(found.number)]


def _in_parallel(queries: Records, rows: Rows) -> Rows:
    """Queries in enough blocks to give every core work."""
    tasks = -(-2 * Workers.current().cores // len(rows.sizes))
    blocks = from_memory(queries).limit(max(-(-len(queries) // tasks), 256))
    return blocks.scheduled() if len(queries) * len(rows) > 4_000_000 else blocks


def _nearest(
    queries: Records, block: Records, matrix: np.ndarray, sizes: np.ndarray, offset: int
) -> np.ndarray:
    """The samples are the first rows from the rank ``offset`` on, which is new for each batch."""
    order = np.roll(np.arange(len(block)), -np.searchsorted(block.number, offset))
    places = (block.number[order] - offset) % sizes[-1]
    points = project(block.points, matrix)[order]
    ends = np.searchsorted(places, sizes)
    return nearest_in_prefixes(NEAREST, project(queries.points, matrix), points, places, ends)


def project(z: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """A vector stands for a diagonal matrix."""
    return z * matrix if matrix.ndim == 1 else z @ matrix.T


def _merge(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    both = np.concatenate([a, b], axis=2)
    order = np.lexsort((both[..., 1], both[..., 0]))[..., :NEAREST, None]
    return np.take_along_axis(both, order, axis=2)


def find_batch(
    rows: Rows,
    queries: Records,
    matrix: np.ndarray,
    offset: int,
    visibility: Visibility | None = None,
) -> Batch:
    """The queries, which are among the rows, with the neighbours that they may see."""
    total, sizes = len(rows), [len(rows)]
    while sizes[0] > NEAREST:
        sizes.insert(0, max(sizes[0] // THINNING, NEAREST))
    samples = matrix, np.array(sizes), offset
    lists = pairwise_reduce(_nearest, _in_parallel(queries, rows), rows, *samples, merge=_merge)
    distances, places = np.moveaxis(np.concatenate(lists.blocks(_STAGE)), -1, 0)

    # A sampled row counts only beyond the reach of the next larger sample's list.
    counted = places >= 0
    reach = distances[:, 1:, -1:]
    last = places[:, 1:, -1:]
    counted[:, :-1] &= (distances[:, :-1] > reach) | (distances[:, :-1] == reach) & (
        places[:, :-1] > last
    )
    counts = (counted * (total / np.array(sizes))[:, None]).reshape(len(queries), -1)

    ranks = (places.astype(np.int64).reshape(counts.shape) + offset) % total
    others, needed = pd.factorize(np.column_stack([queries.number, ranks]).ravel(), sort=True)
    found = fetch(rows, needed)
    others = others.reshape(len(queries), -1)
    own, others = others[:, 0].copy(), others[:, 1:].copy()
    counts[(visibility or Visibility()).hides(found, own, others)] = 0.0
    return Batch(
        found, own, others, counts if found.weight is None else counts * found.weight[others]
    )
