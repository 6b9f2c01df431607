"""Fitting the pool, and getting its predictions for rows that it has not seen."""

from dataclasses import replace
from functools import partial

import numpy as np

from kfc_dask.arrays.plan import ChunkSetting
from kfc_dask.arrays.rows import Rows
from kfc_dask.arrays.sampling import Subset
from kfc_dask.fitting.data import Part, Tables
from kfc_dask.fitting.recipe import PoolRecipe
from kfc_dask.fitting.split import Split
from kfc_dask.pool.cross_fitting import out_of_fold
from kfc_dask.pool.members import Pool
from kfc_dask.pool.training import fit_pool
from kfc_dask.pool.weights import warn_of_unweighted
from kfc_dask.store.scratch import Scratch


def computed_once(tables: Tables, scratch: Scratch) -> Tables:
    """The same data, with a costly X kept for a fit that makes many passes over it."""
    if not tables.costly:
        return tables
    X, y = (scratch.keep(rows, "reading the data") for rows in (tables.whole.X, tables.whole.y))
    P = X if tables.as_predictions else tables.whole.P
    given = {name: getattr(tables.whole, name) for name in ("weights", "groups")}
    more = {name: rows and scratch.keep(rows, "reading the data") for name, rows in given.items()}
    return replace(tables, whole=replace(tables.whole, X=X, y=y, P=P, **more))


def fitted_pool(recipe: PoolRecipe, classes: np.ndarray | None, seed: int, part: Part) -> Pool:
    estimators = recipe.estimators(seed)
    how = seed, recipe.n_jobs, part.weights
    pool = fit_pool(estimators, recipe.max_train_rows, part.X, part.y, *how)
    return replace(pool, classes=classes if recipe.soft else None)


def pool_and_predictions(
    recipe: PoolRecipe,
    split: Split,
    classes: np.ndarray | None,
    seed: int,
    scratch: Scratch,
    cross_fit: int | None = None,
    chunk: ChunkSetting = "auto",
    ordered: bool = False,
) -> tuple[Pool | None, Rows]:
    """The pool, and P for the calibration part: as given, out of fold, or else still lazy."""
    training, calibration = split
    if training is None:
        assert calibration.P is not None
        return None, calibration.P
    fitted = partial(fitted_pool, recipe, classes, seed)
    if training.weights is not None:
        warn_of_unweighted(recipe.estimators(seed))

    def fitted_without(fold: int) -> Pool:
        assert training.folds is not None
        others = training.folds.map(np.less if ordered else np.not_equal, fold)
        return fitted(training.subset(Subset.where(others)))

    if cross_fit is None or calibration.folds is None:
        pool = fitted(training)
        return pool, pool.predict(calibration.X, chunk, numbers=calibration.numbers)
    rows = calibration.X, calibration.numbers, calibration.folds
    P = out_of_fold(*rows, cross_fit + ordered, fitted_without, scratch)
    return fitted(training), P
