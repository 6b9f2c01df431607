"""Held-out rows' scores in order, whose quantiles make intervals and sets hold."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from kfc_dask.components.registry import positive
from kfc_dask.state import stored


class TooFewRows(ValueError):
    """The calibration rows cannot support what was asked."""


def check_coverage(coverage: Any) -> float:
    if positive("coverage", coverage) >= 1:
        raise ValueError(f"coverage must lie between 0 and 1, got {coverage!r}.")
    return float(coverage)


@stored("scores", "weights")
@dataclass(frozen=True, eq=False)
class Ranked:
    """Rising ``scores``, with their ``weights`` unless those are equal."""

    scores: np.ndarray
    weights: np.ndarray | None = None

    @classmethod
    def of(cls, scores: np.ndarray, weights: np.ndarray) -> Self:
        order = np.argsort(scores)
        return cls(scores[order], weights[order] if len(scores) and np.ptp(weights) else None)

    def bound(self, coverage: float, tails: int = 1, rows: str = "held-out rows") -> float:
        """The score that a new row stays within, where the misses are shared by some ``tails``."""
        count = len(self.scores)
        missed = (1 - check_coverage(coverage)) / tails
        place = math.ceil((count + 1) * (1 - missed) - 1e-9)
        if place > count:
            raise TooFewRows(
                f"{count:,} {rows} allow a coverage of at most "
                f"{max(1 - tails / (count + 1), 0):.5g}. A coverage of {coverage:.10g} needs "
                f"{math.ceil(1 / missed - 1 - 1e-6):,}."
            )
        if self.weights is not None:
            shares = np.cumsum(self.weights) / self.weights.sum()
            place = min(int(np.searchsorted(shares, place / count - 1e-12)) + 1, count)
        return float(self.scores[max(place, 1) - 1])
