"""Splitting the rows, fitting the pool on some, and getting its predictions for the others."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils import check_scalar

from kfc_dask.arrays.blocks import spans_of
from kfc_dask.arrays.plan import ChunkSetting
from kfc_dask.arrays.ranking import Ranking
from kfc_dask.arrays.rows import Rows, chain
from kfc_dask.arrays.sampling import Subset, lowest_ranks, shuffled_ranks
from kfc_dask.fitting.data import Part, Tables, one_way
from kfc_dask.fitting.recipe import PoolRecipe
from kfc_dask.io.store.scratch import Scratch
from kfc_dask.model.rules import MetaLearner
from kfc_dask.pool.members import Pool
from kfc_dask.pool.training import fit_pool, warn_of_unweighted
from kfc_dask.tuning.search import winner

_NO_RANKS = np.empty(0, np.int64)


class Split(NamedTuple):
    """The rows that train the pool, if any do, and the rows that calibrate."""

    training: Part | None
    calibration: Part

    def views(self, tables: Tables) -> list[Any]:
        """X_k, y_k and X_l, in the form that the data came in."""
        training = [self.training.X, self.training.y] if self.training else [None, None]
        return [tables.view(rows) for rows in (*training, self.calibration.X)]


def _split_points(ranking: Ranking, split_ratio: float, overlap: float) -> tuple[int, int]:
    """Where in the shuffle the training part ends, and where the calibration part starts."""
    check_scalar(
        split_ratio, "split_ratio", Real, min_val=0, max_val=1, include_boundaries="neither"
    )
    rows, widest = ranking.size, 2 * min(split_ratio, 1 - split_ratio)
    check_scalar(overlap, "overlap", Real, min_val=0, max_val=widest + 1e-12)
    end = int(rows * (split_ratio + overlap / 2))
    start = int(rows * (split_ratio - overlap / 2))
    if not end or start >= rows:
        found = (
            f"groups to split: {rows}" if ranking.grouped else f"rows to split: n_samples={rows}"
        )
        raise ValueError(f"Too few {found} with split_ratio={split_ratio} leaves a part empty.")
    return end, start


def _first_and_last_rows(labels: np.ndarray, ranks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The label and rank of each class's first and last row in this block."""
    both = np.concatenate([lowest_ranks(labels, ranks), lowest_ranks(labels, -ranks)])
    return labels[both], ranks[both]


def _first_and_last_ranks(y: Rows, ranks: Rows) -> list[np.ndarray]:
    """The rank of each class's first row in the shuffle, and of its last."""
    found = y.per_block(_first_and_last_rows, ranks, stage="sampling")
    labels, places = (np.concatenate(part) for part in zip(*found, strict=True))
    return [places[lowest_ranks(labels, sign * places)] for sign in (1, -1)]


def _in_part(
    ranks: np.ndarray, low: int, high: int, always: np.ndarray, never: np.ndarray
) -> np.ndarray:
    """Whether each rank lies from low to high, with the exceptions ``always`` and ``never``."""
    inside = (ranks >= low) & (ranks < high)
    return inside & ~np.isin(ranks, never) | np.isin(ranks, always) if len(always) else inside


def _cross_fitted(whole: Part, folds: int, ordered: bool, seed: int) -> Split:
    """Every row trains and calibrates, but in time order the first period only trains."""
    # The shuffle of the tuning folds: a validation row and its neighbours then come from
    # different base models, as a query and its neighbours will.
    ranking = Ranking.of(whole.X, whole.groups, ordered, seed, "folds")
    ranking.require(folds, f"cross_fit={folds}")
    whole = replace(whole, folds=(numbers := ranking.folds(folds)))
    return Split(
        whole, whole.subset(Subset.where(numbers.map(np.greater, 0))) if ordered else whole
    )


def _capped(part: Part, most: int | None, seed: int) -> Part:
    """A uniform sample of at most ``most`` of the part's rows."""
    size = len(part.X)
    if size <= (most or size):
        return part
    return part.subset(
        Subset.ranked(shuffled_ranks(part.X, seed, "split"), size - (most or 0), size)
    )


def split_rows(
    tables: Tables,
    seed: int,
    *,
    most: int | None = None,
    cross_fit: int | None = None,
    every_class: bool = False,
    ordered: bool = False,
) -> Split:
    """Apply the fit mode, and sample the calibration part down to ``most`` rows.

    With ``every_class``, a class's first row in the shuffle trains and its last calibrates; a
    lone row does both. The same then holds for those rows' groups.
    """
    whole, given = tables.whole, "as_predictions" if tables.as_predictions else "pred_features"
    one_way(**{given: bool(whole.P)}, X_l=bool(tables.calibration), cross_fit=bool(cross_fit))
    if cross_fit is not None:
        training, calibration = _cross_fitted(whole, cross_fit, ordered, seed)
        return Split(training, _capped(calibration, most, seed))
    if whole.P or tables.calibration:
        return Split(None if whole.P else whole, _capped(tables.calibration or whole, most, seed))

    ranking = Ranking.of(whole.X, whole.groups, ordered, seed, "split")
    ranks, size, by_row = ranking.ranks, ranking.size, not (ordered or ranking.grouped)
    end, start = _split_points(ranking, tables.split_ratio, tables.overlap)
    firsts, lasts = _first_and_last_ranks(whole.y, ranks) if every_class else (_NO_RANKS, _NO_RANKS)
    training = whole.subset(Subset.where(ranks.map(_in_part, 0, end, firsts, lasts)))
    start = max(start, size - (most or size)) if by_row else start
    calibration = whole.subset(Subset.where(ranks.map(_in_part, start, size, lasts, firsts)))
    return Split(training, calibration if by_row else _capped(calibration, most, seed))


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
