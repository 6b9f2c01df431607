"""The F-step: one local model for each divergence and cluster."""

import logging
import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np

from kfc_dask.blocked.budgets import row_budget
from kfc_dask.blocked.graph import Lazy, call, share
from kfc_dask.blocked.inputs import aligned, as_column, as_table
from kfc_dask.blocked.job import Job
from kfc_dask.blocked.pool import apply_estimator
from kfc_dask.blocked.rows import Block, Rows, take
from kfc_dask.blocked.sampling import shuffled_ranks
from kfc_dask.blocked.training import (
    Sample,
    candidates,
    classifies,
    fit_all,
    fit_one,
    fit_pool,
    join,
)
from kfc_dask.kfc.kstep import KStep

logger = logging.getLogger("kfc_dask")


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
    _like: np.ndarray

    def predict(self, X: Any, clusters: Mapping[str, Any]) -> np.ndarray | da.Array:
        """P: a column for each divergence, given ``clusters`` from ``kstep_.predict(X)``."""
        rows = as_table(X)
        if missing := [name for name in self.models_ if name not in clusters]:
            raise ValueError(f"clusters has no labels for the divergence {missing[0]!r}.")
        labels = [aligned(as_column(clusters[n], n), "clusters", rows, "X") for n in self.models_]
        P = rows.map(_local_answers, share(self, "estimators"), *labels, like=self._like)
        return Job.of(P).result("predictions")


def _local_answers(X: Block, fstep: FStep, *clusters: np.ndarray) -> np.ndarray:
    P = np.empty((len(X), len(clusters)), fstep._like.dtype)
    for column, ((name, models), labels) in enumerate(
        zip(fstep.models_.items(), clusters, strict=True)
    ):
        if not np.isin(labels, range(len(models))).all():
            raise ValueError(f"The clusters of {name!r} must be numbered 0 to {len(models) - 1}.")
        for cluster, model in enumerate(models):
            if len(members := np.flatnonzero(labels == cluster)):
                P[members, column] = apply_estimator(f"{name} {cluster}", model, take(X, members))
    return P


def _predictions(X: Block, positions: np.ndarray, kstep: KStep, fstep: FStep) -> np.ndarray:
    return _local_answers(X, fstep, *(kstep.assign(X, positions, name) for name in fstep.models_))


def local_predictions(X: Rows, kstep: KStep, fstep: FStep) -> tuple[Rows, Lazy]:
    """P for the rows, and the models that its tasks share."""
    shipped = share(fstep, "estimators")
    return X.map(_predictions, X.positions(), kstep, shipped, like=fstep._like), shipped


def _by_cluster(
    X: Block, y: np.ndarray, ranks: np.ndarray, labels: np.ndarray, below: list[int], classes: bool
) -> list[Sample]:
    members = (np.flatnonzero(labels == cluster) for cluster in range(len(below)))
    return [
        candidates(take(X, some), y[some], ranks[some], limit, classes)
        for some, limit in zip(members, below, strict=True)
    ]


def _fit_local(name: str, estimator: Any, sample: Sample, budget: int) -> tuple[Any, int]:
    """A cluster's model, or None if it has too few rows for one."""
    X, y, _ = sample
    one_class = classifies(estimator) and len(y) and (y == y[0]).all()
    # With no more rows than coefficients, a linear model fits exactly and predicts anything.
    if len(y) <= min(X.shape[1] + 1, budget - 1) and not one_class:
        return None, 0
    try:
        model, seen = fit_one(name, estimator, sample, budget)
        apply_estimator(name, model, take(X, slice(1)))  # where neighbours find that they lack rows
    except ValueError:  # a fault that is not the cluster's shows again in the global model
        return None, 0
    return model, seen


def fit_fstep(
    X: Rows,
    y: Rows,
    kstep: KStep,
    estimator: Any,
    max_train_rows: Any,
    classes: np.ndarray | None,
    seed: int,
    n_jobs: int | None,
) -> FStep:
    budget = row_budget(estimator, max_train_rows, len(X), X.width)
    ranks, fitted = shuffled_ranks(X, seed, "training"), {}
    # One divergence at a time, since each takes as much memory as all its clusters' samples.
    for name, counts in kstep.counts_.items():
        # The ranks under which a cluster has its budget of rows, all but surely.
        wanted = budget + 6 * math.sqrt(budget) + 6
        below = [math.ceil(len(X) * wanted / max(count, 1)) for count in counts]
        parts = X.map(_by_cluster, y, ranks, kstep.clusters(X, name), below, classes is not None)
        blocks, fits = [share(block, "clusters") for block in parts.blocks()], []
        for cluster in range(len(counts)):
            pieces = (share(call(operator.getitem, block, cluster), "sample") for block in blocks)
            fits.append(
                (f"{name} {cluster}", estimator, share(call(join, *pieces), "samples"), budget)
            )
        fitted[name] = (
            fit_all(fits, n_jobs, parts.local, _fit_local) if budget else [(None, 0)] * len(counts)
        )

    if lacking := sum(model is None for models in fitted.values() for model, _ in models):
        logger.info("%d clusters are too small for a local model and get a global one", lacking)
        models, seen = fit_pool({"global": estimator}, {"global": budget}, X, y, seed, n_jobs)
        fallback = models["global"], seen["global"]
        fitted = {n: [fallback if f[0] is None else f for f in fits] for n, fits in fitted.items()}
    return FStep(
        {name: [model for model, _ in fits] for name, fits in fitted.items()},
        {name: [seen for _, seen in fits] for name, fits in fitted.items()},
        np.empty((0, len(fitted)), np.float64 if classes is None else classes.dtype),
    )
