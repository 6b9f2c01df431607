"""The Auto estimators' pool: a booster, a network and a linear model, each fitted once a fold."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from kfc_dask.arrays.execute import Configured, active_client, one_thread
from kfc_dask.arrays.labels import decode
from kfc_dask.arrays.layers import OPAQUE
from kfc_dask.arrays.plan import Workers
from kfc_dask.arrays.ranking import Ranking
from kfc_dask.arrays.rows import Rows
from kfc_dask.arrays.sampling import Subset, shuffled_ranks
from kfc_dask.fitting.data import Part
from kfc_dask.fitting.member_folds import FOLDS, MemberFolds
from kfc_dask.fitting.recipe import Recipe
from kfc_dask.pool.bagging import UNSEEN, Bagged, EstimatorModel, in_form, out_of_fold_columns
from kfc_dask.pool.booster import Booster, fit_booster
from kfc_dask.pool.in_place import fit_in_place, learning_in_place
from kfc_dask.pool.members import Pool
from kfc_dask.pool.network import fit_network
from kfc_dask.pool.specs import last_step, row_budgets
from kfc_dask.pool.training import Sample, fit_all, fit_one, joined, warn_of_unweighted
from kfc_dask.schema.dense import DenseEncoding

_STOPPING_ROWS = 50_000
_BOOSTERS = ("lightgbm", "xgboost", "catboost", "sklearn.ensemble._hist_gradient_boosting")


def _sampled(
    X: np.ndarray,
    y: np.ndarray,
    ranks: np.ndarray,
    weights: Any,
    folds: np.ndarray,
    below: int,
    firsts: np.ndarray,
) -> Sample:
    wanted = (folds != UNSEEN) & (ranks < below) | np.isin(ranks, firsts)
    return Sample(X, y, ranks, weights, folds)[wanted]


@dataclass(frozen=True, eq=False)
class _FoldFit:
    """Fits models on the sample without one fold, which stops their training instead.

    In time order they get the earlier folds alone, and the first fold's get all rows.
    """

    coder: DenseEncoding
    fold: int
    ordered: bool
    classes: np.ndarray | None
    seed: int

    def _trained(self, folds: np.ndarray) -> np.ndarray:
        if not self.ordered:
            return (folds != self.fold) & (folds != UNSEEN)
        return folds < (self.fold or FOLDS + 1)

    def _parts(self, form: str, sample: Sample) -> tuple[Any, Any, int]:
        stop = np.flatnonzero(sample.folds == (self.fold or FOLDS * self.ordered))
        stop = stop[np.argsort(sample.ranks[stop])[:_STOPPING_ROWS]]
        trained = np.flatnonzero(self._trained(sample.folds))
        if not (len(stop) and len(trained)):
            raise ValueError("A fold has no row in the members' sample: raise max_train_rows.")
        train, held_out = (
            (in_form(self.coder, form, sample.X[rows]), sample.y[rows])
            + (() if sample.weights is None else (sample.weights[rows],))
            for rows in (trained, stop)
        )
        return train, held_out, 0 if self.classes is None else len(self.classes)

    def booster(self, threads: int, rounds: int | None, sample: Sample) -> tuple[Any, int]:
        train, stop, classes = self._parts("coded", sample)
        how = np.flatnonzero(self.coder.sizes).tolist(), self.seed, threads
        return fit_booster(train, rounds or stop, classes, *how), len(train[1])

    def network(self, steps: int, sample: Sample) -> tuple[Any, int]:
        with one_thread():
            train, stop, classes = self._parts("dense", sample)
            return fit_network(train, stop, classes, steps, self.seed), len(train[1])

    def estimator(self, name: str, estimator: Any, form: str, budget: int, sample: Sample) -> Any:
        sample = sample[self._trained(sample.folds)]
        y = sample.y if self.classes is None else self.classes[sample.y.astype(np.intp)]
        sample = replace(sample, X=in_form(self.coder, form, sample.X), y=y)
        fitted, seen = fit_one(name, estimator, budget, sample)
        return EstimatorModel(name, fitted, self.classes), seen

    def in_place(self, name: str, estimator: Any, form: str, budget: int, part: Part) -> Any:
        assert part.folds is not None
        part = part.subset(Subset.where(part.folds.map(self._trained, like=np.empty(0, bool))))
        shaped = partial(in_form, self.coder, form)
        X, y = part.X.map(shaped, like=shaped(part.X.like)), part.y
        y = y if self.classes is None else y.map(decode, self.classes, like=self.classes[:0])
        fitted, seen = fit_in_place(name, estimator, budget, X, y, part.weights, self.seed)
        return EstimatorModel(name, fitted, self.classes), seen


def _network_steps(rounds: float, rows: int) -> int:
    """In proportion to the booster's work: a table that needs many trees is a hard one."""
    return int(np.clip(rounds * rows / 4000, 400, 12_000))


def _boosted(fits: list[_FoldFit], sample: Any, n_jobs: int | None) -> list[tuple[Any, int]]:
    # Cores beyond one a fold go to the booster's threads. A cluster's are not ours to take.
    cores = 1 if active_client() else n_jobs if n_jobs and n_jobs > 0 else Workers.current().cores
    stopped = fits[-FOLDS:]
    found = fit_all(
        [(partial(f.booster, max(cores // FOLDS, 1), None), sample) for f in stopped], n_jobs
    )
    if len(fits) == FOLDS:
        return found
    # No later rows can stop the model of all rows. It gets the most rounds that any period took.
    trees = max(booster.tree_count for booster, _ in found)
    classes = found[0][0].classes
    rounds = trees // (classes if classes > 2 else 1)
    return fit_all([(partial(fits[0].booster, cores, rounds), sample)], n_jobs) + found


def _form_for(estimator: Any) -> str:
    alone = last_step(estimator) is estimator
    return "frame" if alone and type(estimator).__module__.startswith(_BOOSTERS) else "dense"


def fit_bagged_pool(
    recipe: Recipe,
    with_own: bool,
    coder: DenseEncoding,
    part: Part,
    y: Rows,
    classes: np.ndarray | None,
    keep_unseen: bool,
) -> tuple[Pool, Rows]:
    """The pool, and each row's fold. ``with_own`` puts the booster and the network first."""
    X, seed, ordered, n_jobs = part.X, recipe.seed, recipe.ordered, recipe.pool.n_jobs
    ranking = Ranking.of(X, part.groups, ordered, seed, "training")
    ranks = shuffled_ranks(X, seed, "training") if ordered or ranking.grouped else ranking.ranks
    folds = MemberFolds.planned(y, ranks, ranking, classes is not None, keep_unseen)
    estimators = recipe.pool.estimators(seed)
    if part.weights is not None:
        warn_of_unweighted(estimators)
    own = dict.fromkeys(("lightgbm", "neural_network") if with_own else ())
    width = max(X.width, len(coder.names))
    budgets = row_budgets(own | estimators, recipe.pool.max_train_rows, len(X), width)
    in_place = learning_in_place(estimators, recipe.pool.max_train_rows, lazy=not X.eager)
    most = max((budget for name, budget in budgets.items() if name not in in_place), default=0)
    below = most if ordered else folds.unseen - (-most * FOLDS // (FOLDS - 1))
    columns = y, ranks, part.weights, folds.rows
    sample = joined(X.map(_sampled, *columns, below, folds.firsts, like=OPAQUE), keep=True)
    fits = [_FoldFit(coder, fold, ordered, classes, seed + fold) for fold in range(FOLDS + ordered)]
    members: dict[str, Bagged] = {}
    seen: dict[str, int] = {}

    def bag(name: str, form: str, found: list[tuple[Any, int]]) -> None:
        models, rows = zip(*found, strict=True)
        members[name], seen[name] = Bagged(list(models), coder, form, classes, ordered), max(rows)

    plans: dict[str, Any] = {}
    if with_own:
        bag("lightgbm", "coded", _boosted(fits, sample, n_jobs))
        steps = _network_steps(boosting_rounds(members), seen["lightgbm"])
        plans["neural_network"] = "dense", _FoldFit.network, (steps,)
    for name, estimator in estimators.items():
        form = _form_for(estimator)
        given = name, estimator, form, budgets[name]
        if name in in_place:
            rows = replace(part, y=y, folds=folds.rows)
            bag(name, form, [fit.in_place(*given, rows) for fit in fits])
        else:
            plans[name] = form, _FoldFit.estimator, given
    tasks = [partial(method, fit, *how) for _, method, how in plans.values() for fit in fits]
    found = iter(fit_all([(task, sample) for task in tasks], n_jobs))
    for name, (form, _, _) in plans.items():
        bag(name, form, [next(found) for _ in fits])
    return Pool({name: members[name] for name in budgets}, seen, classes), folds.rows


def boosting_rounds(members: dict[str, Any]) -> float:
    """The booster's mean number of trees, or 0 if the pool has none of ours."""
    models = members["lightgbm"].models if "lightgbm" in members else []
    return float(np.mean([m.tree_count for m in models if isinstance(m, Booster)] or 0))


def bagged_predictions(pool: Pool, X: Rows, folds: Rows) -> Rows:
    like = np.empty((0, len(pool.labels)))
    return pool.spread(X).map(
        Configured(out_of_fold_columns), folds, pool.shared, like=like, label="predictions"
    )
