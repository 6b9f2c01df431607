"""Fitting base estimators, in parallel, each on a uniform sample within its row budget."""

import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import joblib
import numpy as np
from sklearn.base import clone, is_classifier
from sklearn.dummy import DummyClassifier

from kfc_dask.blocked.execute import active_client, compute
from kfc_dask.blocked.graph import Lazy, call, share
from kfc_dask.blocked.rows import Block, Rows, concatenate, take
from kfc_dask.blocked.sampling import shuffled_ranks
from kfc_dask.blocked.specs import last_step
from kfc_dask.blocked.threads import one_thread

logger = logging.getLogger("kfc_dask")
# libsvm and liblinear seed one generator a process, so two fits at once would not repeat.
_GLOBAL_GENERATOR = threading.Lock()

Sample = tuple[Block, np.ndarray, np.ndarray]  # X, y, and each row's rank in a shuffle


def classifies(estimator: Any) -> bool:
    return hasattr(estimator, "__sklearn_tags__") and is_classifier(estimator)


def lowest_ranks(labels: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """The lowest rank of each distinct label, as indices."""
    codes = np.unique(labels, return_inverse=True)[1]
    lowest = np.full(codes.max(initial=-1) + 1, np.iinfo(np.int64).max)
    np.minimum.at(lowest, codes, ranks)
    return np.flatnonzero(ranks == lowest[codes])


def candidates(X: Block, y: np.ndarray, ranks: np.ndarray, below: int, classes: bool) -> Sample:
    """The rows of a block that a sample may need."""
    wanted = ranks < below
    if classes:
        wanted[lowest_ranks(y, ranks)] = True
    return take(X, wanted), y[wanted], ranks[wanted]


def join(*samples: Sample) -> Sample:
    X, y, ranks = (concatenate(*parts) for parts in zip(*samples, strict=True))
    return X, y, ranks


def fit_one(name: str, estimator: Any, sample: Sample, budget: int) -> tuple[Any, int]:
    """Fit on the ``budget`` lowest ranks, in their input order, and say how many that was."""
    X, y, ranks = sample
    classifier = classifies(estimator)
    if budget < len(y):
        firsts = lowest_ranks(y, ranks) if classifier else np.empty(0, np.intp)
        priority = ranks.copy()
        priority[firsts] = -1
        chosen = np.sort(np.argsort(priority)[: max(budget, len(firsts))])
        X, y = take(X, chosen), y[chosen]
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
            estimator.fit(X, y)
    except Exception as error:
        error.add_note(f"Raised while fitting the base estimator {name!r} on {len(y):,} rows.")
        raise
    return estimator, len(y)


def fit_all(
    fits: Sequence[tuple[str, Any, Lazy, int]],
    n_jobs: int | None,
    local: bool,
    fit: Callable[..., tuple[Any, int]] = fit_one,
) -> list[tuple[Any, int]]:
    """Run ``fit`` for each (name, estimator, shared sample, budget)."""
    if active_client() is not None:
        return compute([call(fit, *each) for each in fits], "fitting base estimators")
    samples = compute([sample for _, _, sample, _ in fits], "sampling", here=local)
    return joblib.Parallel(n_jobs=-1 if n_jobs is None else n_jobs, prefer="threads")(
        joblib.delayed(fit)(name, estimator, sample, budget)
        for (name, estimator, _, budget), sample in zip(fits, samples, strict=True)
    )


def fit_pool(
    estimators: Mapping[str, Any],
    budgets: Mapping[str, int],
    X: Rows,
    y: Rows,
    seed: int,
    n_jobs: int | None,
) -> tuple[dict[str, Any], dict[str, int]]:
    """The fitted estimators and the rows that each saw. A budget of zero leaves one as it is."""
    fitted, seen = dict(estimators), dict(budgets)
    names = [name for name in estimators if budgets[name]]
    if not names:
        return fitted, seen
    for name in names:
        if budgets[name] < len(X):
            logger.info("Fitting %s on %d of %d rows (max_train_rows)", name, budgets[name], len(X))
    classes = any(map(classifies, estimators.values()))
    ranks = shuffled_ranks(X, seed, "training")
    parts = X.map(candidates, y, ranks, max(budgets.values()), classes)
    sample = share(call(join, *(share(part, "sample") for part in parts.blocks())), "samples")
    fits = [(name, estimators[name], sample, budgets[name]) for name in names]
    for name, result in zip(names, fit_all(fits, n_jobs, parts.local), strict=True):
        fitted[name], seen[name] = result
    return fitted, seen
