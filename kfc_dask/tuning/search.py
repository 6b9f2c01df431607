"""Searches for a smoother's scales: on a grid, or by descent on their logarithms."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from kfc_dask.components.registry import build, look_up, positive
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
    """Score the log-spaced ``values``, and extend them while the best lies at an end.

    Then score ``refine`` more values around the best.
    """
    scores = score(values)
    steps = 1
    ratio = values[1] / values[0]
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
        values = np.append(values, more)
        scores = np.append(scores, score(more))
        order, steps = np.argsort(values), steps + 1
        values, scores = values[order], scores[order]
    return Search("grid", values[:, None], scores, steps)


def resolution(scorer: Scorer) -> tuple[int, int]:
    """How many candidates to try in each octave, and how many more around the best one."""
    if not scorer.candidates_are_free:
        return 1, 6
    # Where a pass takes seconds, a fine range at once is cheaper than a second pass.
    return (16, 0) if scorer.pairs > _LONG_PASS else (4, _REFINED_POINTS)


def search_bandwidth(scorer: Scorer, candidates: np.ndarray | None, max_steps: int) -> Search:
    """Score the user's candidates, or search a range that the data's distances suggest."""
    if candidates is not None:
        return Search("grid", candidates[:, None], scorer.along(candidates))
    per_octave, refined = resolution(scorer)
    placed = placed_range(scorer.pilot_distances(), per_octave)
    return search_range(scorer.along, placed, max_steps, refined)


# How much a typical distance between inputs counts, beside a typical one between predictions.
_RATIOS = (0.0, 1 / 64, 1 / 16, 1 / 4, 1.0, 4.0, 16.0, math.inf)
_AXES = ((1.0, 0.0), (0.0, 1.0))


def search_plane(
    scorer: Scorer, alphas: np.ndarray | None, betas: np.ndarray | None, max_steps: int
) -> Search:
    """Search MixCOBRA's two scales. One without a list of candidates is placed by the data."""
    if alphas is None and betas is None:
        return _search_rays(scorer, max_steps)
    if alphas is None or betas is None:
        return _search_one_free_scale(scorer, [alphas, betas], max_steps)
    candidates = np.array(list(product(alphas, betas)))
    return Search("grid", candidates, scorer.at(candidates))


def _search_one_free_scale(
    scorer: Scorer, lists: list[np.ndarray | None], max_steps: int
) -> Search:
    """Search the scale that has no candidates, against each candidate of the other."""
    free = 0 if lists[0] is None else 1
    tried, scores = [], []

    def best_over_the_list(values: np.ndarray) -> np.ndarray:
        pairs = np.array(list(product(*(values if given is None else given for given in lists))))
        tried.append(pairs)
        scores.append(scorer.at(pairs))
        table = scores[-1].reshape(-1, len(values)) if free else scores[-1].reshape(len(values), -1)
        return table.min(axis=1 - free)

    best_over_the_list(np.zeros(1))
    placed = placed_range(scorer.pilot_distances(_AXES[free]), 1)
    steps = search_range(best_over_the_list, placed, max_steps).steps
    return _sorted_search(np.concatenate(tried), np.concatenate(scores), steps)


def _search_rays(scorer: Scorer, max_steps: int) -> Search:
    """Search rays of fixed alpha / beta. On each, one pass scores every bandwidth."""
    pilots = [scorer.pilot_distances(axis) for axis in _AXES]
    typical = np.array([np.median(pilot) if len(pilot) else 1.0 for pilot in pilots])
    per_octave, refined = resolution(scorer)
    rays: dict[float, Search] = {}

    def search_ray(ratio: float, refine: int = 0) -> None:
        direction = tuple(np.array(_AXES[0] if ratio == math.inf else (ratio, 1.0)) / typical)
        placed = placed_range(scorer.pilot_distances(direction), per_octave)
        score = partial(scorer.along, direction=direction)
        found = search_range(score, placed, max_steps, refine)
        rays[ratio] = Search("grid", found.candidates * direction, found.scores)

    def best_ratio() -> float:
        lowest = {ratio: ray.scores[ray.best] for ratio, ray in sorted(rays.items())}
        enough = min(lowest.values()) + 1e-9 * abs(min(lowest.values()))
        return next(ratio for ratio, score in lowest.items() if score <= enough)

    # A constant space has no distances to weigh.
    for ratio in _RATIOS if all(map(len, pilots)) else [math.inf if len(pilots[0]) else 0.0]:
        search_ray(ratio)
    steps = 1
    for factor in (2.0, math.sqrt(2.0))[: max_steps - 1]:
        ratio = best_ratio()
        if 0 < ratio < math.inf:
            search_ray(ratio / factor)
            search_ray(ratio * factor)
            steps += 1
    if refined and steps < max_steps:
        search_ray(best_ratio(), refined)
        steps += 1
    candidates = np.concatenate([ray.candidates for ray in rays.values()])
    return _sorted_search(candidates, np.concatenate([ray.scores for ray in rays.values()]), steps)


def _sorted_search(candidates: np.ndarray, scores: np.ndarray, steps: int) -> Search:
    order = np.lexsort(candidates.T[::-1])
    return Search("grid", candidates[order], scores[order], steps)


@dataclass(frozen=True)
class Optimizer:
    """``memory`` is the decay of past gradients; ``scaling``, for Adam, that of their squares."""

    learning_rate: float
    tol: float
    memory: float = 0.0
    scaling: float | None = None

    def direction(self, gradients: list[np.ndarray]) -> np.ndarray:
        """Where to go after these gradients, oldest first."""
        past = np.array(gradients)
        ages = np.arange(len(past))[::-1]
        mean = np.average(past, axis=0, weights=self.memory**ages)
        if self.scaling is None:
            return -mean
        size = np.sqrt(np.average(past**2, axis=0, weights=self.scaling**ages))
        return -np.divide(mean, size, out=np.zeros_like(mean), where=size > 0)


def _decay(name: str, value: Any) -> float:
    if positive(name, value, or_zero=True) >= 1:
        raise ValueError(f"{name} must be below 1, got {value!r}.")
    return float(value)


def resolve_optimizer(
    name: Any, params: Mapping[str, Any] | None, method: Any, rate: float
) -> Optimizer | None:
    """The rule of a descent, or None for a grid search."""
    implied = look_up("opt_method", {"grid": "grid", "grad": "gd"}, method)
    positive("learning_rate", rate)

    def gd(learning_rate: float = rate, tol: float = 0.01) -> Optimizer:
        return Optimizer(positive("learning_rate", learning_rate), positive("tol", tol))

    def momentum(
        learning_rate: float = rate, tol: float = 0.01, momentum: float = 0.9
    ) -> Optimizer:
        plain = gd(learning_rate, tol)
        return Optimizer(plain.learning_rate, plain.tol, _decay("momentum", momentum))

    def adam(
        learning_rate: float = rate, tol: float = 0.01, beta1: float = 0.9, beta2: float = 0.999
    ) -> Optimizer:
        plain = gd(learning_rate, tol)
        decays = _decay("beta1", beta1), _decay("beta2", beta2)
        return Optimizer(plain.learning_rate, plain.tol, *decays)

    known: dict[str, Callable[..., Optimizer | None]] = {
        "grid": lambda: None,
        "gd": gd,
        "momentum": momentum,
        "adam": adam,
    }
    return build("optimizer", known | {"auto": known[implied]}, name, params)


_LONGEST_STEP = 2.0
_NO_GAIN = 1e-7


def descend(
    evaluate: Callable[[np.ndarray], tuple[float, np.ndarray]],
    start: np.ndarray,
    optimizer: Optimizer,
    max_steps: int,
) -> Search:
    """Minimise the score that ``evaluate(scales)`` gives with its gradient. Zero scales stay zero.

    A cross-validated score is so flat that its gradient says nothing of how far to go. The
    optimizer gives the direction; the step grows while it pays and shrinks when it does not.
    """
    scales, step = start, optimizer.learning_rate
    score, gradient = evaluate(scales)
    gradients = [gradient]
    tried = [scales]
    scores = [score]
    while len(tried) < max_steps:
        direction = optimizer.direction(gradients)
        length = np.linalg.norm(direction)
        if not 0 < length < np.inf:
            break
        tried.append(scales * np.exp(step * direction / length))
        new_score, gradient = evaluate(tried[-1])
        scores.append(new_score)
        if new_score < score - _NO_GAIN * abs(score):
            scales = tried[-1]
            score = new_score
            step = min(2 * step, _LONGEST_STEP)
            gradients.append(gradient)
        else:
            gradients, step = gradients[-1:], step / 3  # momentum may be what overshot
            if step < optimizer.tol:
                break
    return Search("grad", np.array(tried), np.array(scores), len(tried))
