"""Choosing among meta learners by cross-validation on the predictions."""

import numpy as np

from kfc_dask.fitting.data import Part, Tables
from kfc_dask.fitting.pools import pool_and_predictions
from kfc_dask.fitting.recipe import PoolRecipe
from kfc_dask.fitting.split import split_rows
from kfc_dask.model.rules import MetaLearner
from kfc_dask.pool.members import Pool
from kfc_dask.store.scratch import Scratch
from kfc_dask.tuning.search import winner


def _squared_errors(guesses: np.ndarray, y: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    errors = (guesses - y[:, None]) ** 2
    return errors.sum(axis=0) if weights is None else weights @ errors


def best_meta_learner(
    recipe: PoolRecipe, part: Part, folds: int, seed: int, scratch: Scratch
) -> MetaLearner:
    """The candidate of least out-of-fold squared error, fitted on all of ``part``."""
    split = split_rows(Tables(part), seed, cross_fit=folds)
    pool, guesses = pool_and_predictions(recipe, split, None, seed, scratch, folds)
    assert pool is not None
    errors = np.sum(guesses.survey(_squared_errors, part.y, part.weights, stage="scoring"), axis=0)
    name = list(pool.members)[winner(errors)]
    return MetaLearner(Pool({name: pool.members[name]}, {name: pool.train_rows[name]}))
