"""Conformal sets of classes: those whose probability is no lower than held-out true classes'."""

from functools import partial
from typing import Any

import numpy as np

from kfc_dask.arrays.blocks import Records
from kfc_dask.arrays.plan import ChunkSetting
from kfc_dask.arrays.rows import Rows
from kfc_dask.arrays.sampling import Subset, shuffled_ranks
from kfc_dask.components.aggregators import Aggregator
from kfc_dask.components.ranked import Ranked, TooFewRows
from kfc_dask.components.weighting import Weighting
from kfc_dask.compute.sums import Sums
from kfc_dask.engines.base import BlockSums, Summands, answers_of
from kfc_dask.io.store.scratch import hold
from kfc_dask.smoother.smoother import HELD_OUT_ROWS, Smoother
from kfc_dask.tuning.validation import Validation

_FEWEST_A_CLASS = 200


def _class_counts(block: Records, classes: int) -> np.ndarray:
    return np.bincount(block.target.astype(np.intp), minlength=classes)


def _is_drawn(block: Records, ranks: np.ndarray, limits: np.ndarray) -> np.ndarray:
    return ranks < limits[block.target.astype(np.intp)]


def _sample_of_each_class(smoother: Smoother, classes: int) -> Rows:
    """About as many rows of each, since a uniform sample has too few of a rare one."""
    rows, holdout = smoother.calibration.rows, smoother.holdout
    rows = rows.window(holdout.splits.first_scored_row, len(rows))
    counts = np.sum(rows.per_block(_class_counts, classes, stage="sampling"), axis=0)
    wanted = max((holdout.most or HELD_OUT_ROWS) / classes, _FEWEST_A_CLASS)
    ranks = shuffled_ranks(rows, holdout.seed, "folds")
    limits = len(rows) * wanted / np.maximum(counts, 1)
    return hold(Subset.where(rows.map(_is_drawn, ranks, limits)).of(rows), "sampling")


def _sums(
    held: Records, block: Records, summands: Summands, engine: BlockSums, w: Weighting
) -> Sums:
    return engine(held, block, w, summands)


def _doubts(sums: Sums, held: Records, aggregator: Aggregator) -> np.ndarray:
    own = answers_of(sums, held, aggregator)[np.arange(len(held)), held.target.astype(np.intp)]
    return np.column_stack([-own, held.weight, held.target])


def ranked_doubts(
    doubts: np.ndarray, weights: np.ndarray, codes: np.ndarray, classes: int | None
) -> list[Ranked]:
    """Held-out rows' negated probabilities of their own class: for each of ``classes``, or all."""
    parts: list[Any] = [codes == code for code in range(classes)] if classes else [slice(None)]
    return [Ranked.of(doubts[part], weights[part]) for part in parts]


def _ranked(
    smoother: Smoother, class_weights: np.ndarray, per_class: bool, chunk: ChunkSetting
) -> list[Ranked]:
    rows, classes = smoother.calibration.rows, len(class_weights)
    summation = smoother.engine.summation(rows, len(rows))
    if per_class:
        smoother.check_held_out()
        sample = _sample_of_each_class(smoother, classes)
        summands = smoother.holdout.summands(smoother.aggregator)
        validation = Validation(sample, summation, summands, chunk, whole_folds=True)
    else:
        validation = smoother.held_out(summation, chunk, whole_folds=True)
    sums = validation.reduce(_sums, summation.block_sums, smoother.weighting)
    doubts, weights, codes = np.concatenate(
        validation.results(sums, _doubts, stage="calibrating sets")
    ).T
    weights = weights / class_weights[codes.astype(np.intp)]
    return ranked_doubts(doubts, weights, codes, classes if per_class else None)


def doubts_of(
    smoother: Smoother, class_weights: np.ndarray, per_class: bool, chunk: ChunkSetting
) -> list[Ranked]:
    """Found at their first use, and then kept with the smoother."""
    kept = smoother.sets_by_class if per_class else smoother.sets
    return kept.get(partial(_ranked, smoother, class_weights, per_class, chunk))


def least_probabilities(doubts: list[Ranked], coverage: float, per_class: bool) -> np.ndarray:
    """The probability from which a class is in the set: one for all classes, or one for each."""

    def bound(ranked: Ranked) -> float:
        try:
            return ranked.bound(coverage)
        except TooFewRows:
            if not per_class:
                raise
            return 0.0  # only a class that is in every set is sure to be covered

    # Probabilities that differ by rounding alone are a tie.
    return -1e-12 - np.array(list(map(bound, doubts)))


def sets_of(shares: np.ndarray, least: np.ndarray) -> np.ndarray:
    """The classes that reach their ``least`` probability, or the likeliest where none does."""
    sets = shares >= least
    empty = np.flatnonzero(~sets.any(axis=1))
    sets[empty, shares[empty].argmax(axis=1)] = True
    return sets
