"""The fit of the COBRA estimators: split the rows, fit the pool, and then the smoother."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from kfc_dask.arrays.inputs import column_names
from kfc_dask.arrays.numbers import column_labels
from kfc_dask.fitting.data import Tables
from kfc_dask.fitting.pools import computed_once, fitted_pool, pool_and_predictions
from kfc_dask.fitting.probes import refit_probes
from kfc_dask.fitting.recipe import Material, Recipe
from kfc_dask.fitting.smoother_fit import Calibrating, fit_smoother
from kfc_dask.fitting.split import Split, split_rows
from kfc_dask.fitting.targets import Targets
from kfc_dask.store.scratch import Scratch
from kfc_dask.tuning.folds import assign_folds


def _split(tables: Tables, recipe: Recipe) -> Split:
    most, folds = recipe.max_calibration_rows, recipe.cross_fit
    return split_rows(tables, recipe.seed, most=most, cross_fit=folds)


def fit_smoothing(recipe: Recipe, tables: Tables) -> dict[str, Any]:
    """The fitted attributes: ``model_``, and the views of the data."""
    seed, pooled = recipe.seed, tables.whole.P is None
    if pooled:
        recipe.pool.estimators(seed)  # checks them before the data is read
    with Scratch(recipe.store) as scratch:
        many_passes = recipe.cross_fit or recipe.metric != "fixed"
        used = computed_once(tables, scratch) if many_passes else tables
        split = _split(used, recipe)
        part = split.calibration
        if not recipe.is_fixed and recipe.cv is None and len(part.X) < recipe.n_cv:
            raise ValueError(
                f"Too few rows for the folds: n_samples={len(part.X)} calibration rows, and "
                f"n_cv={recipe.n_cv}. Give more rows, fewer folds, or a single bandwidth."
            )
        targets = Targets.of(used, recipe.classifier, recipe.numeric)
        classes, y = targets.classes, targets.coded(part.y)
        if recipe.loss.name == "hinge" and classes is not None and len(classes) > 2:
            raise ValueError(f"The hinge loss is for two classes, and y has {len(classes)}.")
        folds = assign_folds(y, recipe.cv, recipe.n_cv, seed, recipe.classifier)

        how = scratch, recipe.cross_fit, recipe.chunks.query
        pool, P = pool_and_predictions(recipe.pool, split, classes, seed, *how)
        given = "X" if tables.as_predictions else "pred_features"
        labels = pool.labels if pool else column_labels(P, given)
        embedding = recipe.fit_embedding(Material(used, targets, P, labels))
        for space in filter(None, (embedding.inputs, embedding.predictions)):
            recipe.weighting.distance.check_width(len(space.labels))
        data = Calibrating(part, P, y, folds, classes, pool)
        model, learned = fit_smoother(recipe, data, embedding, scratch)
        if recipe.cross_fit and split.training and not recipe.classifier:
            fit, embedding = partial(fitted_pool, recipe.pool, None, seed), model.smoother.embedding
            probes = refit_probes(data, split.training, fit, recipe.cross_fit, embedding, seed)
            model = model.with_probes(probes)

    # Without a tuning pass over the pairs, intervals wait for their first use.
    smoother, scores = model.smoother, model.tuning.search.scores if model.tuning else [np.nan]
    if not (recipe.classifier or learned or np.isnan(scores).all()):
        smoother.conformal.get(lambda: smoother.conformalise(recipe.chunks.calibration))
    model = replace(
        model,
        numeric=recipe.numeric,
        needs_P=not (pool or tables.as_predictions),
        P_names=column_names(P) if embedding.inputs else None,
        lazy_views=tables.is_lazy,
    )
    # The views are of the user's own data, not of the copy that was kept for the fit.
    views = (split if used is tables else _split(tables, recipe)).views(tables)
    return dict(zip(("model_", "X_k_", "y_k_", "X_l_"), (model, *views), strict=True))
