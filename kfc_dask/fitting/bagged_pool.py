"""The Auto estimators' pool: a booster, a network and a linear model, each fitted once a fold."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from kfc_dask.arrays.execute import active_client
from kfc_dask.arrays.plan import Workers
from kfc_dask.arrays.rows import Rows
from kfc_dask.arrays.sampling import shuffled_ranks
from kfc_dask.arrays.sources import OPAQUE
from kfc_dask.arrays.threads import one_thread
from kfc_dask.fitting.data import Part
from kfc_dask.pool.bagging import UNSEEN, Bagged, EstimatorModel, in_form, out_of_fold_columns
from kfc_dask.pool.booster import Booster, fit_booster
from kfc_dask.pool.budgets import row_budgets
from kfc_dask.pool.config import Configured
from kfc_dask.pool.members import Pool
from kfc_dask.pool.network import fit_network
from kfc_dask.pool.specs import last_step
from kfc_dask.pool.training import Sample, fit_all, fit_one, joined
from kfc_dask.tables.coding import TableCoder

FOLDS = 4
# This many of each class's rows are dealt to the folds in turn, so that a rare one is in all.
_DEALT_A_CLASS = 64
_STOPPING_ROWS = 50_000
# Rows that no member trains on show how much better the folds' mean is than one fold's model.
_UNSEEN_SHARE, _FEWEST_UNSEEN, _MOST_UNSEEN = 0.03, 100, 2000
_BOOSTERS = ("lightgbm", "xgboost", "catboost", "sklearn.ensemble._hist_gradient_boosting")


def _first_of_each_class(y: np.ndarray, ranks: np.ndarray) -> pd.DataFrame:
    rows = pd.DataFrame({"code": y, "rank": ranks}).sort_values("rank")
    return rows.groupby("code").head(_DEALT_A_CLASS)


@dataclass(frozen=True, eq=False)
class Folds:
    """A row's fold follows from its rank in a shuffle, but for the ``dealt`` ranks."""

    unseen: int
    dealt: pd.Series

    @classmethod
    def planned(cls, y: Rows, ranks: Rows, classifier: bool, keep_unseen: bool) -> "Folds":
        if classifier:
            found = pd.concat(y.survey(_first_of_each_class, ranks, stage="sampling"))
            firsts = _first_of_each_class(found["code"].to_numpy(), found["rank"].to_numpy())
            order = firsts.sort_values(["code", "rank"])["rank"].to_numpy()
            return cls(0, pd.Series(np.arange(len(order)) % FOLDS, index=order))
        unseen = min(int(_UNSEEN_SHARE * len(y)), _MOST_UNSEEN)
        return cls(unseen * (keep_unseen and unseen >= _FEWEST_UNSEEN), pd.Series([], dtype=int))

    def __call__(self, ranks: np.ndarray) -> np.ndarray:
        folds, at = (
            np.where(ranks < self.unseen, UNSEEN, ranks % FOLDS),
            self.dealt.index.get_indexer(ranks),
        )
        folds[at >= 0] = self.dealt.to_numpy()[at[at >= 0]]
        return folds

    def sampled(self, X: np.ndarray, y: np.ndarray, ranks: np.ndarray, below: int) -> Sample:
        wanted = (ranks >= self.unseen) & (ranks < self.unseen + below) | np.isin(
            ranks, self.dealt.index
        )
        return X[wanted], y[wanted], ranks[wanted]


@dataclass(frozen=True, eq=False)
class _FoldFit:
    """Fits models on the sample without one fold, which stops their training instead."""

    coder: TableCoder
    folds: Folds
    fold: int
    classes: np.ndarray | None
    seed: int

    def _parts(self, form: str, sample: Sample) -> tuple[Any, Any, int]:
        (X, y, ranks), held = sample, self.folds(sample[2]) == self.fold
        stop = np.flatnonzero(held)
        stop = stop[np.argsort(ranks[stop])[:_STOPPING_ROWS]]
        train, held_out = ((in_form(self.coder, form, X[rows]), y[rows]) for rows in (~held, stop))
        return train, held_out, 0 if self.classes is None else len(self.classes)

    def booster(self, threads: int, sample: Sample) -> tuple[Any, int]:
        train, stop, classes = self._parts("coded", sample)
        categorical = np.flatnonzero(self.coder.sizes).tolist()
        return fit_booster(train, stop, classes, categorical, self.seed, threads), len(train[1])

    def network(self, steps: int, sample: Sample) -> tuple[Any, int]:
        with one_thread():
            train, stop, classes = self._parts("dense", sample)
            return fit_network(train, stop, classes, steps, self.seed), len(train[1])

    def estimator(self, name: str, estimator: Any, form: str, budget: int, sample: Sample) -> Any:
        X, y, ranks = (array[self.folds(sample[2]) != self.fold] for array in sample)
        y = y if self.classes is None else self.classes[y.astype(np.intp)]
        fitted, seen = fit_one(name, estimator, budget, (in_form(self.coder, form, X), y, ranks))
        return EstimatorModel(name, fitted, self.classes), seen


def _network_steps(rounds: float, rows: int) -> int:
    """In proportion to the booster's work: a table that needs many trees is a hard one."""
    return int(np.clip(rounds * rows / 4000, 400, 12_000))


def fit_bagged_pool(
    estimators: dict[str, Any],
    with_own: bool,
    coder: TableCoder,
    part: Part,
    y: Rows,
    classes: np.ndarray | None,
    max_train_rows: Any,
    n_jobs: int | None,
    seed: int,
    keep_unseen: bool,
) -> tuple[Pool, Rows]:
    """The pool, and each row's fold. ``with_own`` puts the booster and the network first."""
    X, ranks = part.X, shuffled_ranks(part.X, seed, "training")
    if len(X) < FOLDS:
        raise ValueError(f"Too few rows: n_samples={len(X)}, and there are {FOLDS} folds.")
    folds = Folds.planned(y, ranks, classes is not None, keep_unseen)
    own = dict.fromkeys(("lightgbm", "neural_network") if with_own else ())
    width = max(X.width, len(coder.dense_names))
    budgets = row_budgets(own | estimators, max_train_rows, len(X), width)
    below = -(-max(budgets.values()) * FOLDS // (FOLDS - 1))
    sample = joined(X.map(folds.sampled, y, ranks, below, like=OPAQUE), keep=True)
    fits = [_FoldFit(coder, folds, fold, classes, seed + fold) for fold in range(FOLDS)]
    members: dict[str, Bagged] = {}
    seen: dict[str, int] = {}

    def bag(plans: dict[str, tuple[str, Callable[..., Any], tuple[Any, ...]]]) -> None:
        tasks = [
            (partial(method, fit, *given), sample)
            for _, method, given in plans.values()
            for fit in fits
        ]
        found = iter(fit_all(tasks, n_jobs))
        for name, (form, _, _) in plans.items():
            models, rows = zip(*(next(found) for _ in fits), strict=True)
            members[name], seen[name] = Bagged(list(models), coder, form, classes), max(rows)

    plans: dict[str, Any] = {}
    if with_own:
        # Cores beyond one a fold go to the booster's threads. A cluster's are not ours to take.
        cores = (
            1 if active_client() else n_jobs if n_jobs and n_jobs > 0 else Workers.current().cores
        )
        bag({"lightgbm": ("coded", _FoldFit.booster, (max(cores // FOLDS, 1),))})
        steps = _network_steps(boosting_rounds(members), seen["lightgbm"])
        plans["neural_network"] = "dense", _FoldFit.network, (steps,)
    for name, estimator in estimators.items():
        form = (
            "frame"
            if type(last_step(estimator)).__module__.startswith(_BOOSTERS)
            and last_step(estimator) is estimator
            else "dense"
        )
        plans[name] = form, _FoldFit.estimator, (name, estimator, form, budgets[name])
    bag(plans)
    return Pool(dict(members), seen, classes), ranks.map(folds)


def boosting_rounds(members: dict[str, Any]) -> float:
    """The booster's mean number of trees, or 0 if the pool has none of ours."""
    models = members["lightgbm"].models if "lightgbm" in members else []
    return float(np.mean([m.tree_count for m in models if isinstance(m, Booster)] or 0))


def bagged_predictions(pool: Pool, X: Rows, folds: Rows) -> Rows:
    like = np.empty((0, len(pool.labels)))
    return pool.spread(X).map(
        Configured(out_of_fold_columns), folds, pool.shared, like=like, label="predictions"
    )
