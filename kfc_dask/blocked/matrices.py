"""Whole distance and weight matrices as lazy arrays. Unlike sums, their blocks exist in memory."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from kfc_dask.blocked.graph import Lazy, call, share
from kfc_dask.blocked.job import Job
from kfc_dask.blocked.rows import Rows
from kfc_dask.components.weighting import Weighting

# Half of the 64 MB promised, since a worker holds a few blocks and their encoded copies.
_BLOCK_CELLS = 4_000_000


def _block_shape(chunks: Any, queries: int, rows: int) -> tuple[int, int]:
    pair = chunks if isinstance(chunks, tuple | list) else (chunks, chunks)
    if len(pair) != 2 or not all(
        size == "auto" or (isinstance(size, Integral) and int(size) >= 1) for size in pair
    ):
        raise ValueError(
            f"chunks must be 'auto', a positive integer or a pair of those, got {chunks!r}."
        )
    down, across = pair
    if across == "auto":
        usual = math.isqrt(_BLOCK_CELLS) if down == "auto" else down
        across = min(max(_BLOCK_CELLS // min(usual, queries), 1), 250_000)
    across = min(across, rows)
    return min(max(_BLOCK_CELLS // across, 1) if down == "auto" else down, queries), across


def matrix_job(
    queries: Rows,
    points: Rows,
    weighting: Weighting,
    weights: bool,
    chunks: Any = "auto",
    shipped: Sequence[Lazy] = (),
) -> Job:
    """The scaled distances, or the weights, from every query to every point."""
    down, across = _block_shape(chunks, len(queries), len(points))
    points = points.recut(across)
    parts = [share(part, "calibration") if points.local else part for part in points.blocks()]

    def run(block: Any) -> list[Lazy]:
        shared = share(block, "queries")
        return [call(weighting.matrix, shared, part, weights) for part in parts]

    shipped = [*shipped, *(parts if points.local else [])]
    queries = queries.recut(down).scheduled()
    return Job(queries, run, np.dtype(np.float64), down, points.sizes, shipped, len(parts))
