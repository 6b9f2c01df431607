"""The K-step: one Bregman k-means for each divergence."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from kfc_dask.arrays.blocks import Block
from kfc_dask.arrays.inputs import as_table, from_memory
from kfc_dask.arrays.layers import OPAQUE
from kfc_dask.arrays.numbers import as_finite, as_numbers, column_labels
from kfc_dask.arrays.rows import Rows
from kfc_dask.arrays.sampling import sample_of
from kfc_dask.components.distances import Divergence
from kfc_dask.compute.assignment import best_centroids, cluster_totals
from kfc_dask.io.store.checkpoints import Stage, staged
from kfc_dask.smoother.queries import Answers
from kfc_dask.state import stored


@dataclass(frozen=True)
class KMeansSettings:
    """The arguments of scikit-learn's ``KMeans`` that have the same names."""

    n_clusters: int
    n_init: int
    max_iter: int
    tol: float


@dataclass(eq=False)
class Clustering:
    """One restart of k-means while it runs.

    ``floor`` is the rows' mean divergence from their centre, ``history`` has the distortion of each
    pass, and ``counts`` the weight of each cluster's rows.
    """

    divergence: Divergence
    centroids: np.ndarray
    floor: float = 0.0
    history: list[float] = field(default_factory=list)
    counts: np.ndarray = field(default_factory=lambda: np.empty(0))


def spread_starts(
    sample: np.ndarray, divergence: Divergence, count: int, rng: np.random.Generator
) -> np.ndarray:
    """k-means++: each start is drawn in proportion to its divergence from the earlier ones."""
    starts = [sample[rng.integers(len(sample))]]
    distances = np.full(len(sample), np.inf)
    while len(starts) < count:
        distances = np.minimum(distances, np.maximum(divergence(sample, starts[-1]), 0))
        cumulative = np.cumsum(distances)
        starts.append(sample[np.searchsorted(cumulative, rng.random() * cumulative[-1])])
    return np.array(starts)


def _cluster_totals(
    block: np.ndarray, centre: np.ndarray, planes: np.ndarray, weights: Any
) -> np.ndarray:
    return cluster_totals(block - centre, planes, weights)


def measure(
    rows: Rows, clusterings: Sequence[Clustering], centre: np.ndarray, weights: Rows | None = None
) -> np.ndarray:
    """Record each clustering's distortion and counts in one pass, and return its new means."""
    planes = np.array([each.divergence.planes(each.centroids, centre) for each in clusterings])
    blocks = rows.map(_cluster_totals, centre, planes, weights, like=OPAQUE)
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
        distances = np.min(
            [clustering.divergence(sample, c) for c in clustering.centroids[placed]], 0
        )
        clustering.centroids[empty], placed[empty] = sample[distances.argmax()], True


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


# Every restart first converges on a sample of this many values, which saves passes over all rows.
_SAMPLE_CELLS, _SAMPLE_ROWS = 2_000_000, 20_000


@stored("divergences_", "centroids_", "distortions_", "counts_", "n_iter_", "centre", "labels")
@dataclass(frozen=True, eq=False)
class KStep:
    """Fitted clusterings. Each attribute is a dict by divergence name.

    Attributes
    ----------
    centroids_ : dict of ndarray of shape (clusters, features)
        In the units of X, also with ``rescale``.
    distortions_ : dict of float
        The training rows' mean divergence from their centroids.
    counts_ : dict of ndarray
        The training rows in each cluster.
    n_iter_ : dict of int
        The passes that the best restart made over all training rows.
    """

    divergences_: dict[str, Divergence]
    centroids_: dict[str, np.ndarray]
    distortions_: dict[str, float]
    counts_: dict[str, np.ndarray]
    n_iter_: dict[str, int]
    centre: np.ndarray
    labels: list[str]

    def predict(self, X: Any) -> dict[str, np.ndarray | da.Array]:
        """Each row's cluster under each divergence; lazy for Dask and Zarr input."""
        rows = as_table(X)
        if rows.width != len(self.labels):
            raise ValueError(f"X has {rows.width} columns, but fit saw {len(self.labels)}.")
        return {
            name: Answers.of(self.clusters(rows, name)).delivered(lazy=not rows.eager)
            for name in self.divergences_
        }

    def clusters(self, X: Rows, name: str) -> Rows:
        return X.map(self.assign, X.positions(), name, like=np.empty(0, np.int64))

    def assign(self, block: Block, positions: np.ndarray, name: str) -> np.ndarray:
        X = as_finite(block, positions, self.labels)
        divergence = self.divergences_[name]
        divergence.check_domain(X.min(axis=0), X.max(axis=0), self.labels)
        planes = divergence.planes(self.centroids_[name], self.centre)
        return best_centroids(divergence.clipped(X) - self.centre, planes)


def _summary(block: Block, positions: np.ndarray, labels: list[str]) -> np.ndarray:
    X = as_finite(block, positions, labels)
    return np.array([X.min(axis=0), X.max(axis=0), X.sum(axis=0)])


@staged("checking X")
def column_summary(X: Rows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each column's least, greatest and mean value."""
    found = np.array(
        X.per_block(_summary, X.positions(), column_labels(X, "X"), stage="checking X")
    )
    low, high = found[:, 0].min(axis=0), found[:, 1].max(axis=0)
    return low, high, np.clip(found[:, 2].sum(axis=0) / len(X), low, high)


def _divergences_from_centre(
    block: np.ndarray, weights: Any, divergences: list[Divergence], centre: np.ndarray
) -> list[float]:
    """The rows' weight, and then their summed divergences from the centre."""
    weights = np.ones(len(block)) if weights is None else weights
    return [weights.sum(), *((each(block, centre) * weights).sum() for each in divergences)]


@staged("clustering")
def fit_kstep(
    X: Rows,
    divergences: list[Divergence],
    centre: np.ndarray,
    settings: KMeansSettings,
    seed: int,
    weights: Rows | None = None,
) -> KStep:
    """For each divergence, the best of several restarts of k-means.

    ``centre`` is any point amid the rows. Divergences are computed relative to it, so that a large
    offset costs no digits.
    """
    labels, clusters = column_labels(X, "X"), settings.n_clusters
    rows = X.map(as_numbers, labels, like=np.empty((0, X.width)))
    size = max(min(_SAMPLE_ROWS, _SAMPLE_CELLS // X.width), 10 * clusters)
    sample = sample_of(rows, size, seed, "starts").gather("sampling")
    groups = []
    for divergence in divergences:
        rng = np.random.default_rng([seed, *divergence.name.encode()])
        starts = (spread_starts(sample, divergence, clusters, rng) for _ in range(settings.n_init))
        groups.append([Clustering(divergence, centroids) for centroids in starts])

    sampled = weights and from_memory(sample_of(weights, size, seed, "starts").gather("sampling"))
    stages = [(from_memory(sample), sampled), (rows.scheduled(), weights)]
    every = [each for group in groups for each in group]
    for stage, counts in stages[: 1 + (len(sample) < len(rows))]:
        found = stage.per_block(
            _divergences_from_centre, counts, divergences, centre, stage="clustering"
        )
        total, *floors = np.sum(found, axis=0)
        for group, floor in zip(groups, floors, strict=True):
            for clustering in group:
                clustering.floor, clustering.history = floor / total, []
        iterate(stage, every, centre, sample, settings.max_iter, settings.tol, counts)

    best = {}
    for group in groups:
        # Restarts that agree but for rounding are a tie, which must not hang on the chunks.
        enough = min(each.history[-1] for each in group) + 1e-10 * group[0].floor
        winner = next(each for each in group if each.history[-1] <= enough)
        best[winner.divergence.name] = winner
    measure(stage, list(best.values()), centre, counts)
    sizes = [replace(each, history=[]) for each in best.values()]
    if weights is not None:  # the local models' samples go by rows
        measure(stage, sizes, centre)
    return KStep(
        {name: each.divergence for name, each in best.items()},
        {name: each.centroids for name, each in best.items()},
        {name: float(each.history[-1]) for name, each in best.items()},
        {name: each.counts.astype(np.int64) for name, each in zip(best, sizes, strict=True)},
        {name: len(each.history) - 1 for name, each in best.items()},
        centre,
        labels,
    )
