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
from kfc_dask.fitting.calibrating import (
    Calibrating,
    fit_smoother,
    given_gaps_filled,
    members_gaps_filled,
)
from kfc_dask.fitting.data import Part, Tables
from kfc_dask.fitting.diagnosis import warn_of_duplicates
from kfc_dask.fitting.pools import (
    Split,
    computed_once,
    fitted_pool,
    pool_and_predictions,
    split_rows,
)
from kfc_dask.fitting.recipe import EmbeddingData, Recipe
from kfc_dask.fitting.refit_gain import refit_comparison
from kfc_dask.fitting.targets import Targets
from kfc_dask.io.store.checkpoints import staged
from kfc_dask.io.store.scratch import Scratch
from kfc_dask.model.model import Model
from kfc_dask.smoother.embedding import LabelSpace
from kfc_dask.tuning.folds import Folds, dealt_folds, splitter_folds


def fit_smoothing(recipe: Recipe, given: Tables) -> dict[str, Any]:
    """The fitted attributes: ``model_``, and the views ``X_k_``, ``y_k_`` and ``X_l_``."""
    if given.whole.P is None:
        recipe.pool.estimators(recipe.seed)  # checks them before the data is read
    given, imputer = given_gaps_filled(given, recipe)
    with Scratch(recipe.store) as scratch:
        many_passes = recipe.cross_fit or recipe.metric != "fixed"
        tables = computed_once(given, scratch) if many_passes else given

        # Some rows train the pool, and the others calibrate.
        split = _split(tables, recipe)
        targets = Targets.of(tables, recipe.classifier, recipe.numeric)
        data = _with_predictions(split, targets, recipe, scratch)
        P_names, predicted = column_names(data.P), None
        labels = _prediction_labels(data, given.as_predictions)
        if recipe.imputes and data.pool:
            data, predicted, imputer = members_gaps_filled(data, recipe, scratch)

        # The calibration rows become points, and the kernel on them is tuned.
        embedding = recipe.fit_embedding(
            EmbeddingData(tables, targets, data.P, labels, data.part.weights)
        )
        for space in filter(None, (embedding.inputs, embedding.predictions)):
            recipe.weighting.distance.check_width(len(space.labels))
        model, learned_metric = fit_smoother(recipe, data, embedding, scratch)

        if data.part.groups is None and not recipe.ordered:
            _look_for_duplicates(model, data, X_is_at_hand=tables is not given or not given.costly)
        if imputer is None:
            model = _with_refit_comparison(model, data, split.training, recipe)
    if not learned_metric:
        _calibrate_intervals(model, recipe)
    model = replace(
        model,
        numeric=recipe.numeric,
        needs_P=not (data.pool or given.as_predictions),
        P_names=P_names if embedding.inputs else None,
        lazy_views=given.is_lazy,
        imputer=imputer,
        bookkeeping=data.bookkeeping(given.bookkeeping),
    )
    # The views are of the user's own data, not of the copy that was kept for the fit.
    training, calibration = split if tables is given else _split(given, recipe)
    X_k, y_k, X_l = Split(
        None if _trains_nothing(given, recipe) else training,
        calibration.subset(predicted) if predicted else calibration,
    ).views(given)
    return {"model_": model, "X_k_": X_k, "y_k_": y_k, "X_l_": X_l}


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
    if _trains_nothing(tables, recipe):
        tables = replace(tables, calibration=tables.whole)
    return split_rows(
        tables,
        recipe.seed,
        most=recipe.max_calibration_rows,
        cross_fit=recipe.cross_fit,
        ordered=recipe.ordered,
    )


def _folds(part: Part, y: Rows, recipe: Recipe) -> Folds:
    """The tuning folds: the user's splitter, or else our own by rows, groups or periods."""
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


def _with_predictions(
    split: Split, targets: Targets, recipe: Recipe, scratch: Scratch
) -> Calibrating:
    """The calibration part with its folds, and the predictions of the pool that is fitted here."""
    part, classes = split.calibration, targets.classes
    if recipe.loss.name == "hinge" and classes is not None and len(classes) > 2:
        raise ValueError(f"The hinge loss is for two classes, and y has {len(classes)}.")
    y = targets.coded(part.y)
    folds = _folds(part, y, recipe)
    pool, P = pool_and_predictions(
        recipe.pool,
        split,
        classes,
        recipe.seed,
        scratch,
        cross_fit=recipe.cross_fit,
        chunk=recipe.chunks.query,
        ordered=recipe.ordered,
    )
    return Calibrating(part, P, y, folds, classes, pool)


def _prediction_labels(data: Calibrating, as_predictions: bool) -> list[str]:
    """What messages call each column of the predictions."""
    if data.pool:
        return data.pool.labels
    return column_labels(data.P, "X" if as_predictions else "pred_features")


def _with_refit_comparison(
    model: Model, data: Calibrating, training: Part | None, recipe: Recipe
) -> Model:
    """After cross-fitting, intervals allow for the final pool having seen more rows."""
    if not recipe.cross_fit or training is None or recipe.classifier or recipe.ordered:
        return model
    fit = partial(fitted_pool, recipe.pool, None, recipe.seed)
    return model.with_refit_comparison(
        refit_comparison(
            data, training, fit, recipe.cross_fit, model.smoother.embedding, recipe.seed
        )
    )


def _calibrate_intervals(model: Model, recipe: Recipe) -> None:
    """One more pass like tuning's. A fit that tuned nothing leaves it to the first interval."""
    tuned = model.tuning is not None and not np.isnan(model.tuning.search.scores).all()
    if tuned and not recipe.classifier:
        calibrate = staged("calibrating intervals")(model.smoother.conformalise)
        model.smoother.conformal.get(partial(calibrate, recipe.chunks.calibration))


def _look_for_duplicates(model: Model, data: Calibrating, X_is_at_hand: bool) -> None:
    """Search X, or the stored points if that would compute the user's graph again."""
    X, calibration = data.part.X, model.smoother.calibration
    is_table = isinstance(X.like, np.ndarray | pd.DataFrame) and X.like.ndim == 2
    if data.pool and X_is_at_hand and is_table:
        warn_of_duplicates(X, data.y)
    elif not isinstance(model.space, LabelSpace):
        warn_of_duplicates(calibration.points(), calibration.column("target"))
