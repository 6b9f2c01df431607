"""What a correction is, what its fit gets, and the simplest one: the level of the rows.

A calibration row is a ``Records`` row with the coded features as ``points``, the stack's held-out
scores as ``base``, and the members' held-out predictions as ``predictions``.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypeAlias

import numpy as np
from scipy.special import ndtr, stdtrit

from kfc_dask.arrays.blocks import Records
from kfc_dask.arrays.rows import Rows
from kfc_dask.arrays.sampling import Subset
from kfc_dask.auto.folds import FoldPlan
from kfc_dask.auto.settings import Settings
from kfc_dask.components.objectives import Objective
from kfc_dask.pool.bagging import CodedTable
from kfc_dask.smoother.queries import Queries
from kfc_dask.state import stored

# In time order, rows err together for a while. A gain is judged over this many stretches of them.
_STRETCHES = 8


@dataclass(frozen=True)
class Estimates:
    """The ``scores`` of some queries so far, which include the ``level``.

    ``evidence`` has a table from each correction, with a column for each of its neighbourhoods:
    the logarithm of one plus the weight of the rows that it found.
    """

    queries: Queries
    scores: Rows
    level: np.ndarray
    evidence: list[Rows] = field(default_factory=list)

    def after(self, results: Rows) -> "Estimates":
        """From a table of the new scores, and then the evidence."""
        outputs = len(self.level)
        scores, evidence = (
            results.map(_columns, part, like=results.like[:, part])
            for part in (slice(outputs), slice(outputs, None))
        )
        return replace(self, scores=scores, evidence=[*self.evidence, evidence])


def _columns(table: np.ndarray, part: slice) -> np.ndarray:
    return table[:, part]


@dataclass(frozen=True)
class RowChange:
    """The calibration rows that an update ``added`` and ``dropped``, and all that ``remain``.

    ``estimates`` are those of the added rows, by the earlier corrections after their own update.
    """

    added: Rows | None
    estimates: Estimates | None
    dropped: Rows | None
    remain: Rows
    store: Any


class Correction(Protocol):
    """A step from scores to better scores, by sums over the calibration rows."""

    def corrected(self, estimates: Estimates) -> Estimates: ...

    def updated(self, change: RowChange) -> "Correction | None":
        """None if it has no row left."""

    def described(self) -> list[dict[str, Any]]:
        """A row of ``neighborhoods_`` for each neighbourhood."""


@dataclass(frozen=True)
class Progress:
    """Where a fit stands: the tuning rows that still have held-out scores, with those scores.

    ``stages`` has their scores after each neighbourhood, by its line in ``summary()``.
    """

    rows: Records
    scores: np.ndarray
    evidence: np.ndarray
    stages: dict[str, np.ndarray] = field(default_factory=dict)

    def taken(self, rows: np.ndarray) -> "Progress":
        if len(rows) == len(self.rows) and (np.diff(rows) > 0).all():
            return self
        stages = {name: scores[rows] for name, scores in self.stages.items()}
        return Progress(self.rows.taken(rows), self.scores[rows], self.evidence[rows], stages)

    def after(self, stages: dict[str, np.ndarray], evidence: np.ndarray) -> "Progress":
        """With a correction whose last stage has the new scores."""
        *_, scores = stages.values()
        return Progress(
            self.rows, scores, np.hstack([self.evidence, evidence]), self.stages | stages
        )


@dataclass(frozen=True)
class CorrectionTask:
    """All calibration ``rows`` with their folds, of which those of ``tuning`` are in memory."""

    settings: Settings
    objective: Objective
    table: CodedTable
    plan: FoldPlan
    rows: Rows
    tuning: Subset
    member_columns: list[str]
    difficulty: float

    def losses(self, rows: Records, scores: np.ndarray) -> np.ndarray:
        return self.objective.losses(rows.target, self.objective.means(scores)) * rows.weights

    def accepted_share(
        self, rows: Records, before: np.ndarray, after: np.ndarray, *, standard_errors: float = 1.0
    ) -> float:
        """How much of a step these held-out rows take: none unless it gains so many errors."""
        if not len(rows):
            return 0.0
        start = self.losses(rows, before)
        gains = {s: start - self.losses(rows, before + s * (after - before)) for s in (1, 0.6, 0.3)}
        share = max(gains, key=lambda share: gains[share].sum())
        blocks = np.arange(len(rows)) * _STRETCHES // len(rows)
        if not self.plan.ordered:  # a group's rows are lucky together
            blocks = np.unique(rows.group, return_inverse=True)[1]
        totals = np.bincount(blocks, gains[share])
        # Few blocks know their own spread badly. Student's t keeps the chance of a lucky step.
        degrees = max(len(totals) - 1, 1)
        least_gain = stdtrit(degrees, ndtr(standard_errors)) * totals.std() / np.sqrt(degrees)
        return float(share) if totals.mean() > least_gain else 0.0


# Gives the corrections of one kind that held-out rows take, and the progress after them.
CorrectionFit: TypeAlias = Callable[[CorrectionTask, Progress], tuple[list[Correction], Progress]]


def _derivative_sums(rows: Records, objective: Objective) -> np.ndarray:
    """Of the gradients, the Hessians, the targets and the weights, for each output."""
    targets = objective.observed(rows.target)[:, -objective.outputs :]
    derivatives = objective.derivatives(rows.target, rows.base)
    return rows.weights @ np.array([*derivatives, targets, np.ones(targets.shape)])


@stored("objective", "sums", "at_fit")
@dataclass(frozen=True, eq=False)
class Level:
    """One shift for all queries, by the residuals of all the rows that count.

    It is zero after a fit. It lets an update count where no neighbourhood reaches the query, and
    the local corrections measure their rows' residuals from it.
    """

    objective: Objective
    sums: np.ndarray
    at_fit: np.ndarray

    @classmethod
    def of(cls, objective: Objective, rows: Rows) -> "Level":
        sums = cls._summed(objective, rows)
        return cls(objective, sums, objective.step(*sums[:2]))

    @staticmethod
    def _summed(objective: Objective, rows: Rows) -> np.ndarray:
        sums = rows.per_block(_derivative_sums, objective, stage="summarising")
        return sum(sums, np.tile([[0.0], [1e-300]], (2, objective.outputs)))

    @property
    def shift(self) -> np.ndarray:
        return self.objective.step(*self.sums[:2]) - self.at_fit

    @property
    def mean_target(self) -> float:
        return float(self.sums[2, 0] / self.sums[3, 0])

    def corrected(self, estimates: Estimates) -> Estimates:
        if not (shift := self.shift).any():
            return estimates
        return replace(estimates, scores=estimates.scores.map(np.add, shift), level=shift)

    def updated(self, change: RowChange) -> "Level":
        if change.dropped is not None:  # a difference of sums would keep a trace of dropped rows
            return replace(self, sums=self._summed(self.objective, change.remain))
        if change.added is None:
            return self
        return replace(self, sums=self.sums + self._summed(self.objective, change.added))

    def described(self) -> list[dict[str, Any]]:
        return []
