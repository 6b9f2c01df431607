"""Grid searches for the two scales of MixCOBRA: alpha on the inputs, beta on the predictions."""

import math
from functools import partial
from itertools import product

import numpy as np

from kfc_dask.tuning.scoring import Scorer
from kfc_dask.tuning.search import Search, placed_range, resolution, search_range

# How much a typical distance between inputs counts, beside a typical one between predictions.
_RATIOS = (0.0, 1 / 64, 1 / 16, 1 / 4, 1.0, 4.0, 16.0, math.inf)
_AXES = ((1.0, 0.0), (0.0, 1.0))


def search_plane(
    scorer: Scorer, alphas: np.ndarray | None, betas: np.ndarray | None, max_steps: int
) -> Search:
    if alphas is None and betas is None:
        return _along_rays(scorer, max_steps)
    if alphas is None or betas is None:
        return _beside_a_list(scorer, [alphas, betas], max_steps)
    candidates = np.array(list(product(alphas, betas)))
    return Search("grid", candidates, scorer.at(candidates))


def _beside_a_list(scorer: Scorer, lists: list[np.ndarray | None], max_steps: int) -> Search:
    """One scale has candidates, and the data places the other's."""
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
    return _in_order(np.concatenate(tried), np.concatenate(scores), steps)


def _along_rays(scorer: Scorer, max_steps: int) -> Search:
    """Along a ray of fixed alpha / beta there is one distance, whose bins score every bandwidth."""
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
    return _in_order(candidates, np.concatenate([ray.scores for ray in rays.values()]), steps)


def _in_order(candidates: np.ndarray, scores: np.ndarray, steps: int) -> Search:
    order = np.lexsort(candidates.T[::-1])
    return Search("grid", candidates[order], scores[order], steps)
