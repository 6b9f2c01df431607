"""Fitting base estimators, in parallel, each on a uniform sample within its row budget."""

import logging
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import dask
import joblib
import numpy as np
from dask.sizeof import sizeof
from sklearn import config_context
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.dummy import DummyClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import has_fit_parameter

from kfc_dask.arrays.blocks import Block, concatenate, for_estimators, take
from kfc_dask.arrays.execute import Configured, active_client, compute, one_thread
from kfc_dask.arrays.layers import OPAQUE
from kfc_dask.arrays.numbers import RAW_TABLE_ADVICE, has_text_or_missing_values
from kfc_dask.arrays.progress import Steps
from kfc_dask.arrays.rows import Rows
from kfc_dask.arrays.sampling import lowest_ranks, shuffled_ranks
from kfc_dask.io.store.checkpoints import Stage
from kfc_dask.pool.in_place import fit_in_place, learning_in_place
from kfc_dask.pool.members import Pool
from kfc_dask.pool.specs import classifies, last_step, row_budgets


@dataclass(frozen=True, eq=False)
class Sample:
    """Rows with their ``ranks`` in a shuffle, and their weights and folds where they have any."""

    X: Block
    y: np.ndarray
    ranks: np.ndarray
    weights: Any = None
    folds: Any = None

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: np.ndarray) -> "Sample":
        return Sample(**{n: take(part, rows) for n, part in vars(self).items() if part is not None})

    def __sizeof__(self) -> int:
        return sum(map(sizeof, vars(self).values()))

    def candidates(self, below: int, classes: bool) -> "Sample":
        """The rows that a smaller sample may need: the lowest ranks, and each class's first."""
        wanted = self.ranks < below
        if classes:
            wanted[lowest_ranks(self.y, self.ranks)] = True
        return self[wanted]


def _join(*samples: Sample) -> Sample:
    names = [name for name, part in vars(samples[0]).items() if part is not None]
    return Sample(**{name: concatenate(*(vars(each)[name] for each in samples)) for name in names})


def joined(parts: Rows, keep: bool = False) -> Any:
    """One sample from each block's part of it. It is delayed unless it can be had at once.

    With ``keep`` the parts are computed once, however many fits follow.
    """
    if parts.eager and active_client() is None:
        return _join(*parts.blocks("sampling"))
    parts = parts.scheduled().persisted() if keep else parts
    return dask.delayed(_join)(*parts.array().to_delayed(optimize_graph=False))


def weight_keyword(estimator: Any) -> str | None:
    """The argument of ``fit`` by which weights reach the model inside, if there is one."""
    if isinstance(estimator, Pipeline):
        name, step = estimator.steps[-1]
        inner = weight_keyword(step)
        return inner and f"{name}__{inner}"
    if isinstance(estimator, TransformedTargetRegressor):
        return weight_keyword(estimator.regressor) if estimator.regressor else "sample_weight"
    if isinstance(estimator, GridSearchCV | RandomizedSearchCV):
        return weight_keyword(estimator.estimator)
    return "sample_weight" if has_fit_parameter(estimator, "sample_weight") else None


def fit_weighted(estimator: Any, X: Any, y: np.ndarray, weights: np.ndarray | None) -> None:
    """Fit with the weights, if there are any and the estimator takes them."""
    if weights is None or (keyword := weight_keyword(estimator)) is None:
        estimator.fit(X, y)
        return
    # With routing on, each step of a pipeline would have to ask for the weights first.
    with config_context(enable_metadata_routing=False):
        estimator.fit(X, y, **{keyword: np.array(weights)})


def warn_of_unweighted(estimators: Mapping[str, Any]) -> None:
    names = [
        repr(name)
        for name, estimator in estimators.items()
        if not isinstance(estimator, FrozenEstimator) and weight_keyword(estimator) is None
    ]
    if names:
        warnings.warn(
            f"These base estimators take no sample_weight, and are fitted without the weights: "
            f"{', '.join(names)}.",
            stacklevel=2,
        )


Fit: TypeAlias = tuple[Callable[[Any], Any], Any]

logger = logging.getLogger("kfc_dask")
# libsvm and liblinear seed one generator a process, so two fits at once would not repeat.
_GLOBAL_GENERATOR = threading.Lock()


def _candidates(
    X: Block, y: np.ndarray, ranks: np.ndarray, weights: Any, below: int, classes: bool
) -> Sample:
    return Sample(X, y, ranks, weights).candidates(below, classes)


def fit_one(name: str, estimator: Any, budget: int, sample: Sample) -> tuple[Any, int]:
    """A copy of the estimator fitted on the ``budget`` rows of lowest rank, and their number.

    A classifier also gets a row of every class. The rows keep their input order.
    """
    X, y, ranks, weights = sample.X, sample.y, sample.ranks, sample.weights
    classifier = classifies(estimator)
    if budget < len(y):
        firsts = lowest_ranks(y, ranks) if classifier else np.empty(0, np.intp)
        priority = ranks.copy()
        priority[firsts] = -1
        chosen = np.sort(np.argsort(priority)[: max(budget, len(firsts))])
        X = take(X, chosen)
        y = y[chosen]
        weights = None if weights is None else weights[chosen]
    # Workers hand tasks of one sample the same arrays, and some estimators write to theirs.
    elif getattr(last_step(estimator), "copy_X", True) is False:
        X = X.copy()
    estimator = clone(estimator, safe=False)
    if classifier and (y == y[0]).all():
        estimator = DummyClassifier()  # most classifiers refuse a single class
    final = last_step(estimator)
    seeds_globally = (
        type(final).__module__.startswith("sklearn.svm")
        or getattr(final, "solver", None) == "liblinear"
    )
    try:
        with one_thread(), _GLOBAL_GENERATOR if seeds_globally else nullcontext():
            fit_weighted(estimator, for_estimators(X), y, weights)
    except Exception as error:
        error.add_note(f"Raised while fitting the base estimator {name!r} on {len(y):,} rows.")
        if isinstance(error, ValueError | TypeError) and has_text_or_missing_values(X):
            error.add_note(RAW_TABLE_ADVICE)
        raise
    return estimator, len(y)


def _run_all(fits: Sequence[Fit], n_jobs: int | None, in_this_process: bool) -> list[Any]:
    fits = [(Configured(fit), sample) for fit, sample in fits]
    functions, samples = zip(*fits, strict=True)
    if active_client() is not None and not in_this_process:
        return compute(
            [dask.delayed(fit)(sample) for fit, sample in fits], "fitting base estimators"
        )
    ready = compute(samples, "sampling") if dask.is_dask_collection(samples[0]) else samples
    parallel = joblib.Parallel(
        -1 if n_jobs is None else n_jobs, prefer="threads", return_as="generator"
    )
    fitted = []
    with Steps("fitting base estimators", len(fits)) as progress:
        for result in parallel(joblib.delayed(f)(s) for f, s in zip(functions, ready, strict=True)):
            fitted.append(result)
            progress.advance()
    return fitted


def fit_all(fits: Sequence[Fit], n_jobs: int | None, *, in_this_process: bool = False) -> list[Any]:
    """Run each function on its sample from ``joined``: on the cluster, or else in threads."""
    stages = [Stage.next("member") for _ in fits]
    found = [stage.found() for stage in stages]
    left = [
        (partial(stage.run, fit) if stage.file else fit, sample)
        for (fit, sample), stage, done in zip(fits, stages, found, strict=True)
        if not done
    ]
    fitted = iter(_run_all(left, n_jobs, in_this_process) if left else ())
    return [done[0] if done else next(fitted) for done in found]


def fit_pool(
    estimators: Mapping[str, Any],
    max_train_rows: Any,
    X: Rows,
    y: Rows,
    seed: int,
    n_jobs: int | None = None,
    weights: Rows | None = None,
) -> Pool:
    """Fit each estimator within its row budget. A budget of zero leaves one as it is."""
    fitted = dict(estimators)
    seen = row_budgets(estimators, max_train_rows, len(X), X.cells)
    budgets = {name: budget for name, budget in seen.items() if budget}
    for name, budget in budgets.items():
        if budget < len(X):
            logger.info("Fitting %s on %d of %d rows (max_train_rows)", name, budget, len(X))
    in_place = learning_in_place(estimators, max_train_rows, lazy=not X.eager)
    for name in [name for name in budgets if name in in_place]:
        budget = budgets.pop(name)
        fitted[name], seen[name] = fit_in_place(name, estimators[name], budget, X, y, weights, seed)
    if not budgets:
        return Pool(fitted, seen)
    classes = any(map(classifies, estimators.values()))
    ranks = shuffled_ranks(X, seed, "training")
    sample = joined(
        X.map(_candidates, y, ranks, weights, max(budgets.values()), classes, like=OPAQUE)
    )
    fits = [(partial(fit_one, n, estimators[n], budget), sample) for n, budget in budgets.items()]
    for name, result in zip(budgets, fit_all(fits, n_jobs), strict=True):
        fitted[name], seen[name] = result
    return Pool(fitted, seen)
