"""Fitting the pool, and getting its predictions for rows that it has not seen."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from kfc_dask.arrays.blocks import spans_of
from kfc_dask.arrays.plan import ChunkSetting
from kfc_dask.arrays.rows import Rows, chain
from kfc_dask.arrays.sampling import Subset
from kfc_dask.fitting.data import Part, Tables
from kfc_dask.fitting.recipe import PoolRecipe
from kfc_dask.fitting.split import Split, split_rows
from kfc_dask.io.store.scratch import Scratch
from kfc_dask.model.rules import MetaLearner
from kfc_dask.pool.members import Pool
from kfc_dask.pool.training import fit_pool, warn_of_unweighted
from kfc_dask.tuning.search import winner


def _in_input_order(by_fold: np.ndarray, folds: np.ndarray) -> np.ndarray:
    P = np.empty_like(by_fold)
    P[np.argsort(folds, kind="stable")] = by_fold
    return P


def out_of_fold(
    X: Rows,
    numbers: Rows,
    folds: Rows,
    count: int,
    fit_without: Callable[[int], Pool],
    scratch: Scratch,
) -> Rows:
    """P for X, each fold's rows predicted by the pool that was fitted without it.

    One fold's pool exists at a time: five forests would not fit a small worker.
    """
    folds = folds.with_sizes(X.sizes)
    pieces: list[list[Rows]] = [[] for _ in X.sizes]
    for fold in range(count):
        inside = Subset.where(folds.map(np.equal, fold))
        if not sum(inside.counts):
            continue
        P = fit_without(fold).predict(inside.of(X), numbers=inside.of(numbers))
        P = scratch.keep_like(P, X, "predicting out of fold")
        for block, (start, stop) in zip(pieces, spans_of(inside.counts), strict=True):
            block += [P.window(start, stop)] if stop > start else []
    by_fold = chain([piece for block in pieces for piece in block]).with_sizes(X.sizes)
    return by_fold.map(_in_input_order, folds)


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
    """Fresh copies of the recipe's estimators, fitted on this part."""
    estimators = recipe.estimators(seed)
    pool = fit_pool(
        estimators,
        recipe.max_train_rows,
        part.X,
        part.y,
        seed,
        n_jobs=recipe.n_jobs,
        weights=part.weights,
    )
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
    """The fitted pool, and its predictions P for the calibration part.

    If the user gave P there is no pool. With ``cross_fit``, P is out of fold and already computed;
    without, it is still lazy.
    """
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
    # In time order there is one more period than folds.
    P = out_of_fold(
        calibration.X,
        calibration.numbers,
        calibration.folds,
        count=cross_fit + ordered,
        fit_without=fitted_without,
        scratch=scratch,
    )
    return fitted(training), P


def _squared_errors(
    predictions: np.ndarray, y: np.ndarray, weights: np.ndarray | None
) -> np.ndarray:
    errors = (predictions - y[:, None]) ** 2
    return errors.sum(axis=0) if weights is None else weights @ errors


def best_meta_learner(
    recipe: PoolRecipe, part: Part, folds: int, seed: int, scratch: Scratch
) -> MetaLearner:
    """The candidate of least out-of-fold squared error, fitted on all of ``part``."""
    split = split_rows(Tables(part), seed, cross_fit=folds)
    pool, predictions = pool_and_predictions(
        recipe, split, classes=None, seed=seed, scratch=scratch, cross_fit=folds
    )
    assert pool is not None
    errors = np.sum(
        predictions.per_block(_squared_errors, part.y, part.weights, stage="scoring"), axis=0
    )
    name = list(pool.members)[winner(errors)]
    return MetaLearner(Pool({name: pool.members[name]}, {name: pool.train_rows[name]}))
