"""The fit of the COBRA estimators: split the rows, fit the pool, and then the smoother."""

from dataclasses import replace
from functools import partial
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd
from sklearn.frozen import FrozenEstimator

from kfc_dask.arrays.inputs import column_names
from kfc_dask.arrays.numbers import column_labels
from kfc_dask.arrays.ranking import Ranking
from kfc_dask.arrays.rows import Rows
from kfc_dask.fitting.data import Part, Tables
from kfc_dask.fitting.diagnosis import warn_of_duplicates
from kfc_dask.fitting.gaps import given_gaps_filled, members_gaps_filled
from kfc_dask.fitting.pools import computed_once, fitted_pool, pool_and_predictions
from kfc_dask.fitting.recipe import EmbeddingData, Recipe
from kfc_dask.fitting.refit_gain import refit_comparison
from kfc_dask.fitting.smoother_fit import Calibrating, fit_smoother
from kfc_dask.fitting.split import Split, split_rows
from kfc_dask.fitting.targets import Targets
from kfc_dask.io.store.checkpoints import staged
from kfc_dask.io.store.scratch import Scratch
from kfc_dask.model.model import Model
from kfc_dask.smoother.embedding import LabelSpace
from kfc_dask.tuning.folds import Folds, dealt_folds, splitter_folds


def _trains_nothing(tables: Tables, recipe: Recipe) -> bool:
    """Whether ``split_ratio=0`` asks that all rows calibrate."""
    splits = not (tables.whole.P or tables.calibration or recipe.cross_fit)
    if not (splits and isinstance(tables.split_ratio, Real) and tables.split_ratio == 0):
        return False
    for name, estimator in recipe.pool.estimators(recipe.seed).items():
        if not isinstance(estimator, FrozenEstimator):
            raise ValueError(
                f"split_ratio=0 leaves no rows to train {name!r}: every base estimator must then "
                "be a FrozenEstimator."
            )
    return True


def _split(tables: Tables, recipe: Recipe) -> Split:
    most, folds = recipe.max_calibration_rows, recipe.cross_fit
    if _trains_nothing(tables, recipe):
        tables = replace(tables, calibration=tables.whole)
    return split_rows(tables, recipe.seed, most=most, cross_fit=folds, ordered=recipe.ordered)


def _folds(part: Part, y: Rows, recipe: Recipe) -> Folds:
    ranking = Ranking.of(y, part.groups, recipe.ordered, recipe.seed, "folds")
    if isinstance(recipe.cv, Integral) and (ranking.grouped or ranking.ordered):
        recipe = replace(recipe, cv=None, n_cv=int(recipe.cv))  # a number of our own folds
    if recipe.cv is not None:
        return splitter_folds(recipe.cv, y, part.groups, ranking, recipe.classifier)
    needed = recipe.n_cv + recipe.ordered
    if ranking.grouped and ranking.size < needed:
        raise ValueError(
            f"Too few groups for the folds: the calibration rows have {ranking.size}, and "
            f"n_cv={recipe.n_cv} needs {needed}. Give more groups or fewer folds."
        )
    if not recipe.is_fixed and len(y) < needed:
        raise ValueError(
            f"Too few rows for the folds: n_samples={len(y)} calibration rows, and "
            f"n_cv={recipe.n_cv}. Give more rows, fewer folds, or a single bandwidth."
        )
    return dealt_folds(ranking, recipe.n_cv)


def _look_for_duplicates(model: Model, data: Calibrating, X_is_at_hand: bool) -> None:
    """In X, unless that would compute the user's graph again: then in the stored points."""
    X, calibration = data.part.X, model.smoother.calibration
    is_table = isinstance(X.like, np.ndarray | pd.DataFrame) and X.like.ndim == 2
    if data.pool and X_is_at_hand and is_table:
        warn_of_duplicates(X, data.y)
    elif not isinstance(model.space, LabelSpace):
        warn_of_duplicates(calibration.points(), calibration.column("target"))


def fit_smoothing(recipe: Recipe, tables: Tables) -> dict[str, Any]:
    """The fitted attributes: ``model_``, and the views of the data."""
    seed, present = recipe.seed, None
    if tables.whole.P is None:
        recipe.pool.estimators(seed)  # checks them before the data is read
    tables, imputer = given_gaps_filled(tables, recipe)
    with Scratch(recipe.store) as scratch:
        many_passes = recipe.cross_fit or recipe.metric != "fixed"
        used = computed_once(tables, scratch) if many_passes else tables
        split = _split(used, recipe)
        part, targets = split.calibration, Targets.of(used, recipe.classifier, recipe.numeric)
        classes, y = targets.classes, targets.coded(part.y)
        if recipe.loss.name == "hinge" and classes is not None and len(classes) > 2:
            raise ValueError(f"The hinge loss is for two classes, and y has {len(classes)}.")
        folds = _folds(part, y, recipe)

        how = scratch, recipe.cross_fit, recipe.chunks.query, recipe.ordered
        pool, P = pool_and_predictions(recipe.pool, split, classes, seed, *how)
        data = Calibrating(part, P, y, folds, classes, pool)
        if recipe.imputes and pool:
            data, present, imputer = members_gaps_filled(data, recipe, scratch)
        given = "X" if tables.as_predictions else "pred_features"
        labels = pool.labels if pool else column_labels(P, given)
        embedding = recipe.fit_embedding(
            EmbeddingData(used, targets, data.P, labels, data.part.weights)
        )
        for space in filter(None, (embedding.inputs, embedding.predictions)):
            recipe.weighting.distance.check_width(len(space.labels))
        model, learned = fit_smoother(recipe, data, embedding, scratch)
        if part.groups is None and not recipe.ordered:
            _look_for_duplicates(model, data, used is not tables or not tables.costly)
        allows_for_refit = not (recipe.classifier or recipe.ordered or imputer)
        if recipe.cross_fit and split.training and allows_for_refit:
            fit, embedding = partial(fitted_pool, recipe.pool, None, seed), model.smoother.embedding
            comparison = refit_comparison(
                data, split.training, fit, recipe.cross_fit, embedding, seed
            )
            model = model.with_refit_comparison(comparison)

    # Without a tuning pass over the pairs, intervals wait for their first use.
    smoother, scores = model.smoother, model.tuning.search.scores if model.tuning else [np.nan]
    if not (recipe.classifier or learned or np.isnan(scores).all()):
        calibrate = staged("calibrating intervals")(smoother.conformalise)
        smoother.conformal.get(partial(calibrate, recipe.chunks.calibration))
    model = replace(
        model,
        numeric=recipe.numeric,
        needs_P=not (pool or tables.as_predictions),
        P_names=column_names(P) if embedding.inputs else None,
        lazy_views=tables.is_lazy,
        imputer=imputer,
        bookkeeping=data.bookkeeping(tables.bookkeeping),
    )
    # The views are of the user's own data, not of the copy that was kept for the fit.
    training, part = split if used is tables else _split(tables, recipe)
    training = None if _trains_nothing(tables, recipe) else training
    views = Split(training, part.subset(present) if present else part).views(tables)
    return dict(zip(("model_", "X_k_", "y_k_", "X_l_"), (model, *views), strict=True))
