"""The one fit of the smoothing estimators: split, pool, embed, calibrate, tune."""

from dataclasses import replace
from typing import Any

import numpy as np

from kfc_dask.arrays.inputs import column_names
from kfc_dask.arrays.numbers import column_labels
from kfc_dask.engines.patterns import patterns_if_repeating
from kfc_dask.fitting.calibrating import calibration_rows, kept, summarise
from kfc_dask.fitting.data import Tables
from kfc_dask.fitting.pools import computed_once, pool_and_predictions
from kfc_dask.fitting.recipe import Material, Recipe
from kfc_dask.fitting.searching import tune
from kfc_dask.fitting.split import Split, split_rows
from kfc_dask.fitting.targets import Targets
from kfc_dask.model.calibration import CalibrationSet
from kfc_dask.model.model import Model
from kfc_dask.model.smoother import Smoother
from kfc_dask.store.records import StoredRecords
from kfc_dask.store.scratch import Scratch
from kfc_dask.tuning.folds import assign_folds
from kfc_dask.tuning.validation import HoldOut

# Their median is a point amid the data, even if one of them is wild.
_ANCHOR_ROWS = 101


def _split(tables: Tables, recipe: Recipe) -> Split:
    most, folds = recipe.max_calibration_rows, recipe.cross_fit
    return split_rows(tables, recipe.seed, most=most, cross_fit=folds)


def fit_smoothing(recipe: Recipe, tables: Tables) -> dict[str, Any]:
    """The fitted attributes: ``model_``, and the views of the data."""
    seed, pooled = recipe.seed, tables.whole.P is None
    if pooled:
        recipe.pool.estimators(seed)  # checks them before the data is read
    with Scratch(recipe.store) as scratch:
        used = computed_once(tables, scratch) if recipe.cross_fit and pooled else tables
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
        points = embedding.transform(part.X, P)
        rows = kept(calibration_rows(points, y, folds, part.numbers), recipe.store, "calibrating")
        scratch.last_as_long_as(rows)

    first = rows.window(0, min(len(rows), _ANCHOR_ROWS)).gather("calibrating")
    anchor = np.median(first.points, axis=0), float(np.median(first.target))
    aggregator = recipe.aggregator.anchored(*anchor, embedding.split)
    aggregator = aggregator if classes is None else aggregator.for_classes(len(classes))
    statistics, checksums = summarise(rows, aggregator, embedding, classes is None)
    smoother = Smoother(
        embedding,
        CalibrationSet((rows,)),
        replace(recipe.weighting, split=embedding.split),
        aggregator.learn(statistics.sum(axis=0)),
        HoldOut(seed, statistics, recipe.max_validation_rows),
    )
    if recipe.classifier:
        smoother = replace(smoother, engine=patterns_if_repeating(rows))
    smoother, tuning = tune(smoother, recipe)
    # A fixed bandwidth promises a fit without a pass over the pairs: then intervals wait for a use.
    if not recipe.classifier and not np.isnan(tuning.search.scores).all():
        smoother.conformal.get(lambda: smoother.conformalise(recipe.chunks.calibration))

    model = Model(
        pool,
        embedding.predictions,
        smoother,
        [*smoother.weighting.scales, *checksums],
        classes,
        tuning,
        numeric=recipe.numeric,
        needs_P=not (pool or tables.as_predictions),
        P_names=column_names(P) if embedding.inputs else None,
        lazy_views=tables.is_lazy,
        store_path=rows.source.where.url if isinstance(rows.source, StoredRecords) else None,
    )
    # The views are of the user's own data, not of the copy that was kept for the fit.
    views = (split if used is tables else _split(tables, recipe)).views(tables)
    return dict(zip(("model_", "X_k_", "y_k_", "X_l_"), (model, *views), strict=True))
