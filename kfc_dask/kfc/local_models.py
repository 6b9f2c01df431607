"""The F-step: one local model for each divergence and cluster."""

import logging
import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from kfc_dask.arrays.blocks import Block, take
from kfc_dask.arrays.execute import Configured
from kfc_dask.arrays.inputs import aligned, as_column, as_table
from kfc_dask.arrays.layers import OPAQUE, Shared
from kfc_dask.arrays.sampling import shuffled_ranks
from kfc_dask.fitting.data import Part
from kfc_dask.io.store.checkpoints import staged
from kfc_dask.kfc.clustering import KStep
from kfc_dask.pool.members import Pool, apply_estimator
from kfc_dask.pool.specs import classifies, name_of, row_budget
from kfc_dask.pool.training import Sample, fit_all, fit_one, fit_pool, joined, warn_of_unweighted
from kfc_dask.smoother.queries import Answers
from kfc_dask.state import stored

logger = logging.getLogger("kfc_dask")


@stored("models_", "train_rows_", "dtype")
@dataclass(frozen=True, eq=False)
class FStep:
    """Fitted local models.

    Attributes
    ----------
    models_ : dict of list
        By divergence name, the model of each cluster. Clusters too small for their own share one
        that was fitted on the whole training part.
    train_rows_ : dict of list
        The rows that each of them saw.
    """

    models_: dict[str, list[Any]]
    train_rows_: dict[str, list[int]]
    dtype: str

    def predict(self, X: Any, clusters: Mapping[str, Any]) -> np.ndarray | da.Array:
        """P: a column for each divergence, given ``clusters`` from ``kstep_.predict(X)``."""
        rows = as_table(X)
        if missing := [name for name in self.models_ if name not in clusters]:
            raise ValueError(f"clusters has no labels for the divergence {missing[0]!r}.")
        labels = [aligned(as_column(clusters[n], n), "clusters", rows, "X") for n in self.models_]
        like = np.empty((0, len(labels)), self.dtype)
        P = rows.map(Configured(_local_answers), Shared(self, "estimators"), *labels, like=like)
        return Answers.of(P).delivered(lazy=not P.eager)

    def answers(self, name: str, X: Block, clusters: np.ndarray) -> np.ndarray:
        """One divergence's column of P."""
        models = self.models_[name]
        column = np.empty(len(X), self.dtype)
        if not np.isin(clusters, range(len(models))).all():
            raise ValueError(f"The clusters of {name!r} must be numbered 0 to {len(models) - 1}.")
        for cluster, model in enumerate(models):
            if len(members := np.flatnonzero(clusters == cluster)):
                column[members] = apply_estimator(f"{name} {cluster}", model, take(X, members))
        return column


def _local_answers(X: Block, fstep: FStep, *clusters: np.ndarray) -> np.ndarray:
    pairs = zip(fstep.models_, clusters, strict=True)
    return np.column_stack([fstep.answers(name, X, labels) for name, labels in pairs])


@dataclass(frozen=True)
class LocalModels:
    """One divergence's clusters and their models, as a member of a pool."""

    name: str
    kstep: KStep
    fstep: FStep

    def predict(self, X: Block) -> np.ndarray:
        return self.fstep.answers(self.name, X, self.kstep.assign(X, np.arange(len(X)), self.name))


def local_pool(kstep: KStep, fstep: FStep) -> Pool:
    return Pool({name: LocalModels(name, kstep, fstep) for name in fstep.models_})


def _by_cluster(
    X: Block,
    y: np.ndarray,
    ranks: np.ndarray,
    weights: np.ndarray | None,
    clusters: np.ndarray,
    below: list[int],
    classes: bool,
) -> list[Sample]:
    """Each cluster's rows among those whose rank is below that cluster's limit."""
    rows = Sample(X, y, ranks, weights)
    return [rows[clusters == at].candidates(limit, classes) for at, limit in enumerate(below)]


def _fit_local(name: str, estimator: Any, budget: int, sample: Sample) -> tuple[Any, int]:
    """A cluster's model, or None if it has too few rows for one."""
    X, y = sample.X, sample.y
    one_class = classifies(estimator) and len(y) and (y == y[0]).all()
    # With no more rows than coefficients, a linear model fits exactly and predicts anything.
    if len(y) <= min(X.shape[1] + 1, budget - 1) and not one_class:
        return None, 0
    try:
        model, seen = fit_one(name, estimator, budget, sample)
        # A nearest-neighbour model finds that it has too few rows only when it predicts.
        apply_estimator(name, model, take(X, slice(1)))
    except ValueError:  # a fault that is not the cluster's shows again in the global model
        return None, 0
    return model, seen


@staged("local models")
def fit_fstep(
    training: Part,
    kstep: KStep,
    estimator: Any,
    *,
    classes: np.ndarray | None,
    max_train_rows: Any,
    seed: int,
    n_jobs: int | None,
) -> FStep:
    """A copy of the estimator for each cluster, fitted on a uniform sample of its rows."""
    X, y, weights = training.X, training.y, training.weights
    if weights is not None:
        warn_of_unweighted({name_of(estimator): estimator})
    budget = row_budget(estimator, max_train_rows, len(X), X.width)
    ranks, fitted = shuffled_ranks(X, seed, "training"), {}
    # One divergence at a time, since each takes as much memory as all its clusters' samples.
    for name, counts in kstep.counts_.items():
        # The ranks under which a cluster has its budget of rows, all but surely.
        wanted = budget + 6 * math.sqrt(budget) + 6
        below = [math.ceil(len(X) * wanted / max(count, 1)) for count in counts]
        clusters = kstep.clusters(X, name)
        has_classes = classes is not None
        parts = X.map(_by_cluster, y, ranks, weights, clusters, below, has_classes, like=OPAQUE)
        fits = [
            (
                partial(_fit_local, f"{name} {i}", estimator, budget),
                joined(parts.map(operator.getitem, i)),
            )
            for i in range(len(counts))
        ]
        fitted[name] = fit_all(fits, n_jobs) if budget else [(None, 0)] * len(counts)
    if lacking := sum(model is None for models in fitted.values() for model, _ in models):
        logger.info("%d clusters are too small for a local model and get a global one", lacking)
        pool = fit_pool({"global": estimator}, max_train_rows, X, y, seed, n_jobs, weights)
        fallback = pool.members["global"], pool.train_rows["global"]
        fitted = {n: [fallback if f[0] is None else f for f in fits] for n, fits in fitted.items()}
    return FStep(
        {name: [model for model, _ in fits] for name, fits in fitted.items()},
        {name: [seen for _, seen in fits] for name, fits in fitted.items()},
        np.dtype(np.float64 if classes is None else classes.dtype).str,
    )
