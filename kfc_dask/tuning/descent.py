"""Descent on the logarithms of the scales."""

from collections.abc import Callable

import numpy as np

from kfc_dask.components.optimizers import Optimizer
from kfc_dask.tuning.search import Search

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
    gradients, tried, scores = [gradient], [scales], [score]
    while len(tried) < max_steps:
        direction = optimizer.direction(gradients)
        length = np.linalg.norm(direction)
        if not 0 < length < np.inf:
            break
        tried.append(scales * np.exp(step * direction / length))
        new_score, gradient = evaluate(tried[-1])
        scores.append(new_score)
        if new_score < score - _NO_GAIN * abs(score):
            scales, score, step = tried[-1], new_score, min(2 * step, _LONGEST_STEP)
            gradients.append(gradient)
        else:
            gradients, step = gradients[-1:], step / 3  # momentum may be what overshot
            if step < optimizer.tol:
                break
    return Search("grad", np.array(tried), np.array(scores), len(tried))
