"""Grid searches for a bandwidth: among given candidates, or over a range that the data places."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kfc_dask.state import stored
from kfc_dask.tuning.scoring import Scorer

# Scores this close are a tie: which is lower would depend on the order of summation.
_TIE = 1e-11
_REFINED_POINTS = 16
_LONG_PASS = 1e9
_WIDENING_OCTAVES, _MOST_WIDENINGS = 6, 8


def tied(scores: np.ndarray) -> np.ndarray:
    """The scores, with those that differ from the lowest only by rounding made equal to it."""
    if np.isnan(scores).all():
        return scores
    lowest = np.nanmin(scores)
    return np.where(scores <= lowest + _TIE * abs(lowest), lowest, scores)


def winner(scores: np.ndarray) -> int:
    """The lowest score's place; among ties, the middle one."""
    if np.isnan(scores).all():
        raise ValueError("The loss is NaN for every candidate, so none can be chosen.")
    ties = np.flatnonzero(tied(scores) == np.nanmin(scores))
    return int(ties[len(ties) // 2])


@stored("method", "candidates", "scores", "steps")
@dataclass(frozen=True)
class Search:
    """What a search tried, one row of scales a candidate, and in how many steps."""

    method: str
    candidates: np.ndarray
    scores: np.ndarray
    steps: int = 1

    @classmethod
    def fixed(cls, *scales: float) -> "Search":
        return cls("fixed", np.array([scales]), np.array([np.nan]))

    @property
    def best(self) -> int:
        return 0 if self.method == "fixed" else winner(self.scores)


def placed_range(distances: np.ndarray, per_octave: int) -> np.ndarray:
    """Bandwidths from one that weighs most pairs alike to one that separates the very nearest."""
    near, far = np.quantile(distances, [0.002, 0.9]) if len(distances) else (1.0, 1.0)
    octaves = min(math.log2(far / near), 24) + 8
    # No power of two, so that no cut-off falls exactly on one of the data's distances.
    lowest = 0.23 / far
    return lowest * np.exp2(np.arange(math.ceil(octaves * per_octave + 0.5)) / per_octave)


def search_range(
    score: Callable[[np.ndarray], np.ndarray],
    values: np.ndarray,
    max_steps: int,
    refine: int = _REFINED_POINTS,
) -> Search:
    """Score a log range, widen it while an edge wins, and try ``refine`` values by the best."""
    scores, steps, ratio = score(values), 1, values[1] / values[0]
    outwards = ratio ** np.arange(1, round(_WIDENING_OCTAVES / math.log2(ratio)) + 1)
    refined = False
    while steps < max_steps and not refined:
        at = winner(scores)
        neighbour = {0: 1, len(values) - 1: -2}.get(at)
        improving = neighbour is not None and scores[at] < scores[neighbour] * (1 - 1e-7)
        if improving and steps <= _MOST_WIDENINGS:
            more = values[at] * (outwards if at else 1 / outwards)
        elif not refine:
            break
        else:
            offsets = (np.arange(refine) + 0.5) * 2 / refine - 1
            more, refined = values[at] * ratio**offsets, True
        values, scores = np.append(values, more), np.append(scores, score(more))
        order, steps = np.argsort(values), steps + 1
        values, scores = values[order], scores[order]
    return Search("grid", values[:, None], scores, steps)


def resolution(scorer: Scorer) -> tuple[int, int]:
    """Candidates an octave, and around the winner."""
    if not scorer.candidates_are_free:
        return 1, 6
    # Where a pass takes seconds, a fine range at once is cheaper than a second pass.
    return (16, 0) if scorer.pairs > _LONG_PASS else (4, _REFINED_POINTS)


def search_bandwidth(scorer: Scorer, candidates: np.ndarray | None, max_steps: int) -> Search:
    if candidates is not None:
        return Search("grid", candidates[:, None], scorer.along(candidates))
    per_octave, refined = resolution(scorer)
    placed = placed_range(scorer.pilot_distances(), per_octave)
    return search_range(scorer.along, placed, max_steps, refined)
