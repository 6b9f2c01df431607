"""The validation rows of tuning, each paired with the calibration rows of the other folds."""

import math
import operator
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kfc_dask.arrays.blocks import Records
from kfc_dask.arrays.execute import active_client
from kfc_dask.arrays.inputs import from_memory
from kfc_dask.arrays.pairwise import pairwise_reduce
from kfc_dask.arrays.plan import ChunkSetting, Workers, Workload, choose_chunks
from kfc_dask.arrays.rows import Rows, chain
from kfc_dask.arrays.sampling import Subset, sample_of
from kfc_dask.components.aggregators import Aggregator
from kfc_dask.engines.base import Summands, Summation
from kfc_dask.engines.exact import count_patterns
from kfc_dask.io.store.scratch import hold
from kfc_dask.state import stored
from kfc_dask.tuning.folds import Folds, Splits

# A validation row has bins and a result for each candidate: some 12 kB for each value.
_ROWS_X_VALUES = 2048
_SMALL_PAIRS = 1_000_000
_SAMPLES_A_FOLD = 20
_TREE_BLOCK_ROWS = _ROWS_X_VALUES, 3 * _ROWS_X_VALUES


@dataclass(frozen=True, eq=False)
class FoldSummands:
    """What held-out rows sum: the folds that they may see, with an aggregator learned on those."""

    aggregator: Aggregator
    statistics: np.ndarray  # a row for each fold
    splits: Splits

    def __call__(self, held: Records) -> Summands:
        """The ``fold`` of held-out rows is the number of the split that scores them."""
        seen = self.splits.seen(int(held.fold[0]))
        # Added up, not taken from the total, where one fold's huge value would leave only noise.
        return Summands(self.aggregator.learn(self.statistics[seen].sum(axis=0)), seen)


@stored("better", "worse", "power")
@dataclass(frozen=True, eq=False)
class RefitComparison:
    """The same held-out rows, predicted by a better and by a worse pool.

    A query errs less than a calibration row did: by the ratio of these rows' errors, to ``power``.
    """

    better: Records
    worse: Records
    power: float = 1.0


@stored("seed", "statistics", "most", "splits", "comparison", "one_fold")
@dataclass(frozen=True, eq=False)
class HoldOut:
    """Which calibration rows are scored, and the aggregator's ``statistics`` of each fold.

    With ``one_fold`` they all come from the first fold.
    """

    seed: int
    statistics: np.ndarray
    most: int | None
    splits: Splits
    comparison: RefitComparison | None = None
    one_fold: bool = False

    @classmethod
    def of(cls, seed: int, statistics: np.ndarray, most: int | None, folds: Folds) -> "HoldOut":
        """Each fold that is scored costs a pass over all rows.

        Where folds are dealt row by row and each is far larger than the sample, one says as much.
        """
        are_alike = folds.units is None and not folds.own
        are_large = most is not None and folds.splits.counts.min() >= _SAMPLES_A_FOLD * most
        return cls(seed, statistics, most, folds.splits, one_fold=bool(are_alike and are_large))

    def sample(self, rows: Rows) -> Rows:
        """The rows to score: the first of the shuffle that made the folds, so all folds share."""
        if first := self.splits.first_scored_row:
            rows = rows.window(first, len(rows))
        if self.most is None or self.most >= len(rows):
            return rows
        if not self.one_fold:
            return hold(sample_of(rows, self.most, self.seed, "folds"), "sampling")
        drawn = sample_of(rows, self.most * len(self.splits.usable), self.seed, "folds")
        drawn = hold(drawn, "sampling")
        first_fold = self.splits.scored(self.splits.usable[0])
        return Subset.where(drawn.map(_in_folds, first_fold)).of(drawn)

    def summands(self, aggregator: Aggregator) -> FoldSummands:
        return FoldSummands(aggregator, self.statistics, self.splits)


def _fold_sums(
    held: Records, block: Records, summands: FoldSummands, function: Any, *others: Any
) -> Any:
    return function(held, block, summands(held), *others)


def _fold_results(
    sums: Any, held: Records, summands: FoldSummands, function: Any, *others: Any
) -> Any:
    return function(sums, held, summands(held).aggregator, *others)


def _in_folds(block: Records, wanted: np.ndarray) -> np.ndarray:
    return wanted[block.fold]


def _scored_by(block: Records, split: int) -> Records:
    return replace(block, fold=np.full(len(block), split, np.int32))


def _total_weight(block: Records) -> float:
    return float(block.weight.sum())


def _with_weights(block: Records) -> Records:
    return replace(block, weight=block.weights)


class Validation:
    """Validation rows in blocks of one fold each, and the calibration blocks to score them by."""

    def __init__(
        self,
        sample: Rows,
        summation: Summation,
        summands: FoldSummands,
        calibration_chunk: ChunkSetting,
        whole_folds: bool = False,
    ) -> None:
        patterns = count_patterns(sample) if summation.counted and not whole_folds else None
        sample = sample if patterns is None else from_memory(patterns)
        weighted = sample.like.weight is not None
        self.sample = sample = sample.map(_with_weights, like=_with_weights(sample.like))
        self.summation, self.summands, rows = summation, summands, summation.rows
        small = len(sample) * len(rows) <= _SMALL_PAIRS and calibration_chunk == "auto"
        eager = sample.eager and rows.eager and small

        workers = Workers(1) if eager else Workers.current()
        most = max(_ROWS_X_VALUES // summands.aggregator.width, 32)
        work = Workload(len(sample), len(rows), rows.width, summands.aggregator.width)
        chunk = summation.chunk or choose_chunks(work, most, calibration_chunk, workers).calibration
        self.calibration = summation.blocks(chunk)
        # A user's loss may not be a mean, so its blocks must not vary with the workers. Each block
        # reads and summarises a tree anew, so there one for each core is enough.
        if whole_folds:
            most = _ROWS_X_VALUES
        elif summation.chunk:
            most = int(np.clip(math.ceil(len(sample) / workers.cores), *_TREE_BLOCK_ROWS))
        elif not eager:
            tasks = math.ceil(4 * workers.cores / len(self.calibration.sizes))
            most = min(most, max(math.ceil(len(sample) / tasks), 128))

        folds, splits = [], summands.splits
        for split in splits.usable:
            if len(fold := Subset.where(sample.map(_in_folds, splits.scored(split))).of(sample)):
                folds.append(fold if splits.roles is None else fold.map(_scored_by, split))
        if not folds:
            raise ValueError("No validation row is in a test fold: raise max_validation_rows.")
        self.folds = len(splits.usable)
        self.shares: list[float] = []
        for i, fold in enumerate(folds):
            count = sum(fold.per_block(_total_weight, stage="tuning")) if weighted else len(fold)
            folds[i] = fold.recut(len(fold)).limit(most)
            self.shares += [1 / (count * len(folds))] * len(folds[i].sizes)
        self.held = chain(folds) if eager else chain(folds).scheduled()
        if not eager and active_client() is not None:  # every pass would send them again
            self.held = self.held.persisted()
            if rows.eager:
                self.calibration = self.calibration.scheduled().persisted()

    def parts(self, size: int) -> Iterator["Validation"]:
        """The held-out rows in parts of this size. A part gives ``results``, but no ``mean``."""
        for start in range(0, len(self.held), size):
            part = copy(self)
            part.held, part.shares = self.held.window(start, min(start + size, len(self.held))), []
            yield part

    def reduce(self, function: Callable[..., Any], *others: Any, merge: Any = operator.add) -> Rows:
        """``function(held-out rows, calibration block, summands, *others)``, merged over blocks."""
        arguments = self.summands, function, *others
        return pairwise_reduce(_fold_sums, self.held, self.calibration, *arguments, merge=merge)

    def results(self, sums: Rows, function: Callable[..., Any], *others: Any, stage: str) -> Any:
        """``function(sums, held-out rows, aggregator, *others)`` for each held-out block."""
        return sums.per_block(
            _fold_results, self.held, self.summands, function, *others, stage=stage
        )

    def mean(self, sums: Rows, totals: Callable[..., Any], *others: Any) -> Any:
        """The mean over folds of the mean over rows, from each block's ``totals``."""
        found = self.results(sums, totals, *others, stage="tuning")
        return sum(map(operator.mul, found, self.shares))
