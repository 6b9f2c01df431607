"""Members that learn from the blocks where they lie, with no sample gathered for them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.dummy import DummyClassifier

from kfc_dask.arrays.rows import Rows
from kfc_dask.arrays.sampling import sample_of
from kfc_dask.pool.budgets import settings_by_name
from kfc_dask.pool.dask_boosters import is_dask_booster, trained_on_cluster
from kfc_dask.pool.specs import classifies
from kfc_dask.pool.streaming import can_stream, streamed
from kfc_dask.store.stages import staged


def learning_in_place(estimators: Mapping[str, Any], max_train_rows: Any, lazy: bool) -> set[str]:
    """Their names. Rows in memory are in one place already, and ``fit`` makes more of them."""
    given = settings_by_name(estimators, max_train_rows)
    return {
        name
        for name, estimator in estimators.items()
        if is_dask_booster(estimator) or (lazy and given[name] is None and can_stream(estimator))
    }


@staged("member in place")
def fit_in_place(
    name: str, estimator: Any, budget: int, X: Rows, y: Rows, weights: Rows | None, seed: int
) -> tuple[Any, int]:
    """The fitted member, and the rows that it saw."""
    X, y = (sample_of(rows, budget, seed, "training") for rows in (X, y))
    weights = weights and sample_of(weights, budget, seed, "training")
    estimator, classes = clone(estimator, safe=False), None
    if classifies(estimator):
        classes = np.unique(np.concatenate(y.survey(np.unique, stage="checking y")))
        if len(classes) == 1:
            return DummyClassifier().fit([[0]], classes), len(X)
    try:
        if is_dask_booster(estimator):
            return trained_on_cluster(estimator, X, y, weights), len(X)
        return streamed(estimator, X, y, weights, classes, seed), len(X)
    except Exception as error:
        error.add_note(f"Raised while fitting the base estimator {name!r} on {len(X):,} rows.")
        raise
