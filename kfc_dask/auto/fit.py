"""The fit of the Auto estimators: code the table, bag a pool, stack it, and correct locally."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.frozen import FrozenEstimator

from kfc_dask.arrays.ranking import Ranking
from kfc_dask.arrays.rows import Rows
from kfc_dask.arrays.sampling import Subset, sample_of
from kfc_dask.auto.bagged_pool import bagged_predictions, boosting_rounds, fit_bagged_pool
from kfc_dask.components.losses import Loss
from kfc_dask.fitting.data import Tables
from kfc_dask.fitting.diagnosis import warn_of_duplicates
from kfc_dask.fitting.gaps import members_gaps_filled
from kfc_dask.fitting.learned import Learned
from kfc_dask.fitting.pools import computed_once
from kfc_dask.fitting.recipe import Recipe
from kfc_dask.fitting.refit_gain import bagging_comparison
from kfc_dask.fitting.smoother_fit import Calibrating, fit_smoother
from kfc_dask.fitting.targets import Targets
from kfc_dask.io.store.scratch import Scratch
from kfc_dask.model.model import Model
from kfc_dask.schema.dense import DenseEncoding
from kfc_dask.schema.schema import Schema
from kfc_dask.smoother.embedding import CodedSpace, Embedding, Space
from kfc_dask.tuning.folds import dealt_folds

_CLOCK_ROWS = 2000


def _effort(boosting_rounds: float) -> int:
    """The metric's rounds for each start. A table that needs many trees gets more."""
    return 2 if not boosting_rounds else int(np.clip(round(boosting_rounds / 500), 1, 3))


def _summary(learned: Learned, model: Model, name: str) -> pd.DataFrame:
    """The held-out rows' loss by each member, the stack and the whole model."""
    assert model.pool is not None
    held, members = learned.held, list(model.pool.members)
    P = held.points[:, learned.embedding.split :]
    guesses = np.stack([*np.hsplit(P, len(members)), *learned.guesses], axis=1)
    index = pd.Index([*members, "stack", name], name="model")
    counts = held.weights / held.weights.sum()
    if model.classes is None:
        squared, absolute = (
            Loss(n).totals(held.target, guesses[..., 0], counts) for n in ("mse", "mae")
        )
        return pd.DataFrame({"rmse": np.sqrt(squared), "mae": absolute}, index)
    losses = {
        n: Loss(n).totals(held.target, guesses, counts) for n in ("brier", "log_loss", "zero_one")
    }
    return pd.DataFrame(losses, index).rename(columns={"zero_one": "error_rate"})


def _time_columns(coder: DenseEncoding, X: Rows, seed: int) -> list[int]:
    """The dense columns that rise with rows in time order."""
    sample = pd.DataFrame(sample_of(X, _CLOCK_ROWS, seed, "preprocessing").gather("sampling"))
    with np.errstate(all="ignore"):
        ranks = sample[coder.numbers[:, 0].astype(np.intp)].rank()
        return np.flatnonzero(ranks.corrwith(sample.index.to_series()) > 0.99).tolist()


def fit_auto(
    recipe: Recipe, with_own: bool, name: str, columns: Any, tables: Tables
) -> dict[str, Any]:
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
        whole, classes = used.whole, targets.classes
        schema = tables.schema or Schema.fitted(
            whole.X, columns=columns, ordered=recipe.ordered, seed=seed, y=whole.y
        )
        training, *given = (
            replace(part, X=scratch.keep(schema.apply(part.X, part.numbers), "coding the table"))
            for part in used.parts.values()
        )
        coder = DenseEncoding.of_table(training.X, schema.features, seed)
        how = coder, training, targets.coded(training.y), classes
        pool, member_folds = fit_bagged_pool(recipe, with_own, *how, keep_unseen=not given)
        if given:
            (part,) = given
            P = pool.predict(part.X, numbers=part.numbers)
        else:
            part = replace(training, folds=member_folds)
            if recipe.ordered:  # no member is older than the first period
                part = part.subset(Subset.where(member_folds.map(np.greater, 0)))
            P = bagged_predictions(pool, part.X, part.folds or member_folds)

        y, imputer = targets.coded(part.y), None
        folds = dealt_folds(Ranking.of(y, part.groups, recipe.ordered, seed, "folds"), recipe.n_cv)
        data = Calibrating(part, P, y, folds, classes, pool)
        if recipe.imputes:
            data, _, imputer = members_gaps_filled(data, recipe, scratch)
        labels = [f"the column {name!r}" for name in coder.names]
        time_columns = _time_columns(coder, training.X, seed) if recipe.ordered else []
        plain = Embedding(
            Space(pool.labels), CodedSpace(labels, coder=coder, time_columns=time_columns)
        )
        effort = _effort(boosting_rounds(pool.members))
        model, learned = fit_smoother(recipe, data, plain, scratch, effort)
        assert learned is not None
        if part.groups is None and not recipe.ordered:
            warn_of_duplicates(part.X, y)
        if not (given or recipe.ordered or imputer):
            model = model.with_refit_comparison(
                bagging_comparison(data, member_folds, model.smoother.embedding)
            )
    bookkeeping = data.bookkeeping(tables.bookkeeping)
    model = replace(model, imputer=imputer, bookkeeping=bookkeeping, lazy_views=tables.is_lazy)
    return {
        "model_": replace(model, interval_method="quantile"),
        "input_schema_": schema,
        "stack_": learned.stack,
        "summary_": _summary(learned, model, name).reset_index(),
    }
