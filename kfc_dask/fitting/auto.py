"""The fit of the Auto estimators: code the table, bag a pool, stack it, and correct locally."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.frozen import FrozenEstimator

from kfc_dask.components.losses import Loss
from kfc_dask.fitting.bagged_pool import bagged_predictions, boosting_rounds, fit_bagged_pool
from kfc_dask.fitting.data import Tables
from kfc_dask.fitting.learned import Learned
from kfc_dask.fitting.pools import computed_once
from kfc_dask.fitting.probes import bagging_probes
from kfc_dask.fitting.recipe import Recipe
from kfc_dask.fitting.smoother_fit import Calibrating, fit_smoother
from kfc_dask.fitting.targets import Targets
from kfc_dask.model.embedding import CodedSpace, Embedding, Space
from kfc_dask.model.model import Model
from kfc_dask.store.scratch import Scratch
from kfc_dask.tables.coding import TableCoder
from kfc_dask.tuning.folds import assign_folds


def _effort(boosting_rounds: float) -> int:
    """The metric's rounds for each start. A table that needs many trees gets more."""
    return 2 if not boosting_rounds else int(np.clip(round(boosting_rounds / 500), 1, 3))


def _summary(learned: Learned, model: Model, name: str) -> pd.DataFrame:
    """The held-out rows' loss by each member, the stack and the whole model."""
    assert model.pool is not None
    held, members = learned.held, list(model.pool.members)
    P = held.points[:, learned.embedding.split :]
    guesses = np.stack([*np.hsplit(P, len(members)), *learned.guesses], axis=1)
    index, counts = pd.Index([*members, "stack", name], name="model"), np.full(len(P), 1 / len(P))
    if model.classes is None:
        squared, absolute = (
            Loss(n).totals(held.target, guesses[..., 0], counts) for n in ("mse", "mae")
        )
        return pd.DataFrame({"rmse": np.sqrt(squared), "mae": absolute}, index)
    losses = {
        n: Loss(n).totals(held.target, guesses, counts) for n in ("brier", "log_loss", "zero_one")
    }
    return pd.DataFrame(losses, index).rename(columns={"zero_one": "error_rate"})


def fit_auto(recipe: Recipe, with_own: bool, name: str, tables: Tables) -> dict[str, Any]:
    """``with_own`` adds the booster and the network to the recipe's estimators."""
    seed, estimators = recipe.seed, recipe.pool.estimators(recipe.seed)
    if any(isinstance(each, FrozenEstimator) for each in estimators.values()):
        raise ValueError(
            "A frozen estimator cannot read the columns as they are prepared here. Use "
            "MixCOBRARegressor(aggregator='residual_mean', metric='auto') with it."
        )
    with Scratch(recipe.store) as scratch:
        used = computed_once(tables, scratch)
        targets = Targets.of(used, recipe.classifier)
        coder, classes = TableCoder.fitted(used.whole.X, seed), targets.classes
        training, *given = (
            replace(part, X=scratch.keep(coder.apply(part.X), "coding the table"))
            for part in used.parts.values()
        )
        part, limits = (*given, training)[0], (recipe.pool.max_train_rows, recipe.pool.n_jobs)
        arguments = coder, training, targets.coded(training.y), classes, *limits, seed
        pool, member_folds = fit_bagged_pool(
            estimators, with_own, *arguments, keep_unseen=not given
        )
        P = (
            pool.predict(part.X, numbers=part.numbers)
            if given
            else bagged_predictions(pool, part.X, member_folds)
        )

        y = targets.coded(part.y)
        data = Calibrating(
            part, P, y, assign_folds(y, None, recipe.n_cv, seed, False), classes, pool
        )
        labels = [f"the column {name!r}" for name in coder.dense_names]
        plain = Embedding(Space(pool.labels), CodedSpace(labels, coder=coder))
        model, learned = fit_smoother(
            recipe, data, plain, scratch, _effort(boosting_rounds(pool.members))
        )
        assert learned is not None
        if not given:
            model = model.with_probes(bagging_probes(data, member_folds, model.smoother.embedding))
    model = replace(model, coder=coder, lazy_views=tables.is_lazy)
    return {
        "model_": model,
        "stack_": learned.stack,
        "summary_": _summary(learned, model, name).reset_index(),
    }
