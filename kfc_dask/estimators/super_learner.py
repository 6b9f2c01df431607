"""The super learner: a meta learner on the base learners' out-of-fold predictions."""

from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any, Self

import dask.array as da
import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils import check_scalar

from kfc_dask.arrays.numbers import column_labels, finite_rows
from kfc_dask.arrays.sampling import draw_seed
from kfc_dask.estimators.base import Estimator, Fitter, keep_arguments
from kfc_dask.estimators.gradient import DEFAULT_POOL
from kfc_dask.fitting.data import FitData, Tables
from kfc_dask.fitting.pools import (
    best_meta_learner,
    computed_once,
    pool_and_predictions,
    split_rows,
)
from kfc_dask.fitting.recipe import PoolRecipe
from kfc_dask.fitting.targets import Targets
from kfc_dask.io.store.scratch import Scratch
from kfc_dask.model.model import Combiner, Model
from kfc_dask.model.rules import MetaLearner, WeightedSum, convex_weights
from kfc_dask.smoother.embedding import Space
from kfc_dask.state import stored


@stored()
class SuperLearner(RegressorMixin, Estimator):
    """Combine base learners by a meta learner that is fitted on their out-of-fold predictions.

    Parameters
    ----------
    base_learners : list, optional
        As ``GradientCOBRA``'s ``estimators``, with the same default.
    base_params : dict, optional
        Parameters by learner name.
    meta_learners : list, optional
        Regressors of which the best by cross-validation combines the predictions. By default they
        get the non-negative weights that sum to one and have the least squared error.
    n_fold : int, default=10
        The folds of the out-of-fold predictions, and of the choice among meta learners.
    max_train_rows, store, n_jobs, random_state, verbose
        As for ``GradientCOBRA``; ``store`` holds working files during the fit alone.

    Attributes
    ----------
    weights_ : ndarray of shape (learners,)
        With the default meta learner.
    meta_learner_ : estimator
        With ``meta_learners``: the one that was chosen, fitted.
    estimators_ : list
        The base learners, fitted on all rows. Absent after a fit with ``as_predictions``.

    Examples
    --------
    >>> P = [[1, 5], [2, 0], [3, 9], [4, 1]]
    >>> SuperLearner().fit(P, [1, 2, 3, 4], as_predictions=True).weights_.round(2).tolist()
    [1.0, 0.0]
    """

    passes_X_on = True

    def __init__(
        self,
        base_learners: Any = None,
        *,
        base_params: dict[str, Any] | None = None,
        meta_learners: Any = None,
        n_fold: int = 10,
        max_train_rows: Any = "auto",
        store: Any = None,
        n_jobs: int | None = None,
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        keep_arguments(self, locals())

    def fit(
        self,
        X: Any,
        y: Any,
        *,
        as_predictions: bool = False,
        sample_weight: Any = None,
        groups: Any = None,
        checkpoint: Any = None,
    ) -> Self:
        """Cross-fit the base learners, and fit the meta learner on their predictions.

        Parameters
        ----------
        X : array-like, Dask collection or Zarr array of shape (rows, features)
        y : array-like, Dask collection or Zarr array of shape (rows,)
        as_predictions : bool, default=False
            ``X`` holds out-of-fold predictions, here and in ``predict``; no base learner is fitted.
        sample_weight, groups, checkpoint : optional
            As for ``GradientCOBRA.fit``.

        Returns
        -------
        self
        """
        data = FitData(
            X,
            y,
            as_predictions=as_predictions,
            sample_weight=sample_weight,
            groups=groups,
            checkpoint=checkpoint,
        )
        return self.fit_data(data)

    def fitter(self) -> Fitter:
        check_scalar(self.n_fold, "n_fold", Integral, min_val=2)
        specs = DEFAULT_POOL if self.base_learners is None else self.base_learners
        base = PoolRecipe(specs, self.base_params, "regressor", self.max_train_rows, self.n_jobs)
        meta = PoolRecipe(self.meta_learners, None, "regressor")
        seed = draw_seed(self.random_state)
        for recipe in [base] if self.meta_learners is None else [base, meta]:
            recipe.estimators(seed)  # checks the names and parameters
        return partial(self._fit_model, base, meta, seed)

    def _fit_model(self, base: PoolRecipe, meta: PoolRecipe, seed: int, tables: Tables) -> Any:
        folds = None if tables.as_predictions else self.n_fold
        with Scratch(self.store) as scratch:
            tables = computed_once(tables, scratch)
            y = Targets.of(tables, classifier=False).coded(tables.whole.y)
            split = split_rows(tables, seed, cross_fit=folds)
            pool, P = pool_and_predictions(
                base, split, classes=None, seed=seed, scratch=scratch, cross_fit=folds
            )
            labels = pool.labels if pool else column_labels(P, "X")
            P = finite_rows(P, labels)
            rule: Combiner
            if self.meta_learners is None:
                rule = WeightedSum(convex_weights(P, y, tables.whole.weights))
            else:
                part = replace(tables.whole, X=P, y=y, P=None)
                rule = best_meta_learner(meta, part, self.n_fold, seed, scratch)
            return {"model_": Model(pool, Space(labels), rule)}

    def shown_attributes(self) -> dict[str, Any]:
        rule, pool = self.model_.combiner, self.model_.pool
        shown = {"meta_learner_": rule.estimator} if isinstance(rule, MetaLearner) else {}
        shown |= {"weights_": rule.weights} if isinstance(rule, WeightedSum) else {}
        if pool:
            shown |= {"estimators_": list(pool.members.values()), "train_rows_": pool.train_rows}
        return shown

    def predict(self, X: Any) -> np.ndarray | da.Array:
        """The meta learner's combination of the base learners; lazy for Dask and Zarr input."""
        return self.answer(Model.predict, X)

    def prediction_space(self, X: Any) -> np.ndarray | da.Array:
        """The base learners' predictions, of shape (queries, learners)."""
        return self.answer(Model.prediction_space, X)
