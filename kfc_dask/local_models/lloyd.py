"""Lloyd's iteration over blocks, for many clusterings in each pass."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from kfc_dask.arrays.rows import Rows
from kfc_dask.arrays.sources import OPAQUE
from kfc_dask.components.divergences import Divergence
from kfc_dask.compute.assignment import cluster_totals
from kfc_dask.store.stages import Stage


@dataclass(eq=False)
class Clustering:
    """``floor`` is the rows' mean divergence from their centre; ``history`` has the distortions."""

    divergence: Divergence
    centroids: np.ndarray
    floor: float = 0.0
    history: list[float] = field(default_factory=list)
    counts: np.ndarray = field(default_factory=lambda: np.empty(0))


def spread_starts(
    sample: np.ndarray, divergence: Divergence, count: int, rng: np.random.Generator
) -> np.ndarray:
    """k-means++: each start is drawn in proportion to its divergence from the earlier ones."""
    starts, gaps = [sample[rng.integers(len(sample))]], np.full(len(sample), np.inf)
    while len(starts) < count:
        gaps = np.minimum(gaps, np.maximum(divergence(sample, starts[-1]), 0))
        cumulative = np.cumsum(gaps)
        starts.append(sample[np.searchsorted(cumulative, rng.random() * cumulative[-1])])
    return np.array(starts)


def _totals(block: np.ndarray, centre: np.ndarray, planes: np.ndarray, weights: Any) -> np.ndarray:
    return cluster_totals(block - centre, planes, weights)


def measure(
    rows: Rows, clusterings: Sequence[Clustering], centre: np.ndarray, weights: Rows | None = None
) -> np.ndarray:
    """One pass: note each clustering's distortion and counts, and give its clusters' means."""
    planes = np.array([each.divergence.planes(each.centroids, centre) for each in clusterings])
    blocks = rows.map(_totals, centre, planes, weights, like=OPAQUE)
    summed = partial(blocks.total, operator.add, "clustering")
    totals = summed() if rows.eager else Stage.next("pass").result(summed)
    for clustering, own in zip(clusterings, totals, strict=True):
        clustering.counts = own[:, -2]
        clustering.history.append(max(clustering.floor + own[:, -1].sum() / own[:, -2].sum(), 0.0))
    return centre + totals[..., :-2] / np.maximum(totals[..., -2:-1], 1e-300)


def _reseed(clustering: Clustering, sample: np.ndarray) -> None:
    """Move each empty cluster onto the sampled row that the others serve worst."""
    placed = clustering.counts > 0
    for empty in np.flatnonzero(~placed):
        gaps = np.min([clustering.divergence(sample, c) for c in clustering.centroids[placed]], 0)
        clustering.centroids[empty], placed[empty] = sample[gaps.argmax()], True


def iterate(
    rows: Rows,
    clusterings: Sequence[Clustering],
    centre: np.ndarray,
    sample: np.ndarray,
    max_iter: int,
    tol: float,
    weights: Rows | None = None,
) -> None:
    """Improve each clustering until a pass lowers its distortion by at most the share ``tol``."""
    for _ in range(max_iter):
        if not clusterings:
            return
        found = measure(rows, clusterings, centre, weights)
        for clustering, means in zip(clusterings, found, strict=True):
            clustering.centroids = means
            _reseed(clustering, sample)
        clusterings = [
            each
            for each in clusterings
            if len(each.history) < 2
            or each.history[-2] - each.history[-1] > tol * each.history[-1] + 1e-13 * each.floor
        ]
