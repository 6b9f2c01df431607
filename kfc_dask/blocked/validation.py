"""The validation rows of tuning, each paired with the calibration rows of the other folds."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from kfc_dask.blocked.calibration import COUNT, FOLD, Calibration, Operands, hold, rows_of
from kfc_dask.blocked.execute import active_client, compute, keep
from kfc_dask.blocked.folds import fold_ranks
from kfc_dask.blocked.graph import Lazy, share
from kfc_dask.blocked.inputs import from_memory
from kfc_dask.blocked.patterns import count_patterns
from kfc_dask.blocked.plan import ChunkSetting, Workers, Workload, choose_chunks
from kfc_dask.blocked.rows import Rows
from kfc_dask.blocked.sampling import Subset
from kfc_dask.components.aggregators import Aggregator

# A validation row has bins and a result for each candidate: some 12 kB for each value.
_ROWS_X_VALUES = 2048
_SMALL_PAIRS = 1_000_000


@dataclass(frozen=True)
class HeldOut:
    """A block of one fold's counted validation rows. ``weight`` is a row's share of the score."""

    rows: Lazy
    operands: Operands
    weight: float


def validation_rows(rows: Rows, seed: int, most: int | None) -> Rows:
    if most is None or most >= len(rows):
        return rows
    sample = Subset.ranked(fold_ranks(rows, seed), 0, most).of(rows)
    return rows_of(hold(sample, 8 * most * rows.width, "sampling"))


def _in_fold(block: np.ndarray, fold: int) -> np.ndarray:
    return block[:, FOLD] == fold


def _counted_once(block: np.ndarray) -> np.ndarray:
    return np.column_stack([block[:, :COUNT], np.ones(len(block))])


def _rows_counted(block: np.ndarray) -> float:
    return float(block[:, COUNT].sum())


class Validation:
    """Blocks of validation rows, and the calibration parts that they are scored against.

    Each fold gets an aggregator that has learned from the other folds alone.
    """

    def __init__(
        self,
        sample: Rows,
        calibration: Calibration,
        aggregator: Aggregator,
        statistics: np.ndarray,
        calibration_chunk: ChunkSetting,
        whole_folds: bool = False,
    ) -> None:
        patterns = count_patterns(sample) if calibration.counted and not whole_folds else None
        sample = sample.map(_counted_once) if patterns is None else from_memory(patterns)
        self.sample, self.calibration, size = sample, calibration, len(calibration.rows)
        self.here = (
            sample.local
            and calibration.rows.local
            and calibration_chunk == "auto"
            and len(sample) * size <= _SMALL_PAIRS
        )
        workers = Workers(1) if self.here else Workers.current()
        most = max(_ROWS_X_VALUES // aggregator.width, 32)
        work = Workload(len(sample), size, calibration.width, aggregator.width)
        chunk = (
            calibration.chunk or choose_chunks(work, most, calibration_chunk, workers).calibration
        )
        self.parts = calibration.parts(chunk)
        # A user's loss may not be a mean, so its blocks must not vary with the workers. Trees make
        # their summaries once a block.
        if whole_folds or calibration.chunk:
            most = _ROWS_X_VALUES
        elif not self.here:
            tasks = math.ceil(4 * workers.cores / len(self.parts))
            most = min(most, max(math.ceil(len(sample) / tasks), 128))

        folds = [Subset.where(sample.map(_in_fold, f)).of(sample) for f in range(len(statistics))]
        scored, total = sum(map(bool, folds)), statistics.sum(axis=0)
        self.folds = len(statistics)
        self.blocks: list[HeldOut] = []
        for fold, rows in enumerate(folds):
            if len(rows):
                operands = calibration.operands(aggregator.learn(total - statistics[fold]), fold)
                count = len(rows) if patterns is None else _rows_counted(rows.gather())
                self.blocks += [
                    HeldOut(share(block, "validation"), operands, 1 / (count * scored))
                    for block in rows.recut(len(rows)).limit(most).blocks()
                ]
        if sample.local:  # so that a cluster gets each block once, and not the table it is from
            keep([block.rows for block in self.blocks], here=True)
        if active_client() is not None and not self.here:
            keep([*calibration.shipped(self.parts), *(block.rows for block in self.blocks)])

    def mean(self, totals: Callable[[HeldOut], Lazy]) -> Any:
        """The mean over folds of the mean over rows, from each block's total."""
        results = compute([totals(block) for block in self.blocks], "tuning", here=self.here)
        return sum(map(operator.mul, results, (block.weight for block in self.blocks)))
