"""Calibration rows that repeat, as the distinct rows with their counts."""

import numpy as np

from kfc_dask.blocked.calibration import COUNT
from kfc_dask.blocked.execute import compute
from kfc_dask.blocked.graph import combine
from kfc_dask.blocked.rows import Rows
from kfc_dask.compute.duplicates import collapse

_MOST_BYTES = 16_000_000


def _count(rows: np.ndarray, counts: np.ndarray) -> np.ndarray | None:
    patterns = np.hstack(collapse(rows, counts))
    return patterns if patterns.nbytes <= _MOST_BYTES else None


def _count_block(block: np.ndarray) -> np.ndarray | None:
    return _count(block[:, :COUNT], np.ones((len(block), 1)))


def _merge(a: np.ndarray | None, b: np.ndarray | None) -> np.ndarray | None:
    if a is None or b is None:
        return None
    both = np.concatenate([a, b])
    return _count(both[:, :COUNT], both[:, COUNT:])


def count_patterns(rows: Rows) -> np.ndarray | None:
    """Each distinct (point, target, fold) and its count, or None if there are too many to hold."""
    merged = combine(rows.map(_count_block).blocks(), _merge, "patterns")
    return compute([merged], "counting patterns", here=rows.local)[0]
