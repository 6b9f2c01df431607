"""KFC's uniform split, which leaves no class out of either part."""

import numpy as np

from kfc_dask.blocked.rows import Rows
from kfc_dask.blocked.sampling import Subset, shuffled_ranks
from kfc_dask.blocked.training import lowest_ranks
from kfc_dask.cobra.context import split_points


def _ends(labels: np.ndarray, ranks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    both = np.concatenate([lowest_ranks(labels, ranks), lowest_ranks(labels, -ranks)])
    return labels[both], ranks[both]


def _part(
    ranks: np.ndarray, low: int, high: int, always: np.ndarray, never: np.ndarray
) -> np.ndarray:
    return (ranks >= low) & (ranks < high) & ~np.isin(ranks, never) | np.isin(ranks, always)


def split_rows(y: Rows, split_ratio: float, classes: bool, seed: int) -> tuple[Subset, Subset]:
    """A class's first row in the shuffle trains and its last calibrates; a lone row does both."""
    cut, _ = split_points(len(y), split_ratio, 0.0)
    ranks = shuffled_ranks(y, seed, "split")
    firsts = lasts = np.empty(0, np.int64)
    if classes:
        found = y.survey(_ends, ranks, stage="sampling")
        labels, places = (np.concatenate(part) for part in zip(*found, strict=True))
        firsts, lasts = (places[lowest_ranks(labels, sign * places)] for sign in (1, -1))
    return (
        Subset.where(ranks.map(_part, 0, cut, firsts, lasts)),
        Subset.where(ranks.map(_part, cut, len(y), lasts, firsts)),
    )
