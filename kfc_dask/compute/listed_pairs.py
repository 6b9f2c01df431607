"""The sums of a metric's gradient, over listed pairs: ``own[i]`` with each of ``others[i]``."""

import numpy as np

from kfc_dask.compute.jit import compiled


@compiled
def pair_distances(points: np.ndarray, own: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The Euclidean distance of each pair."""
    distances = np.empty(others.shape)
    for i in range(len(own)):
        query = points[own[i]]
        for k in range(others.shape[1]):
            row, total = points[others[i, k]], 0.0
            for m in range(len(query)):
                total += (query[m] - row[m]) ** 2
            distances[i, k] = np.sqrt(total)
    return distances


@compiled
def pair_sums(weights: np.ndarray, others: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each i, the sum over k of ``weights[i, k] * values[others[i, k]]``."""
    totals = np.zeros((len(others), values.shape[1]))
    for i in range(len(others)):
        for k in range(others.shape[1]):
            for v in range(values.shape[1]):
                totals[i, v] += weights[i, k] * values[others[i, k], v]
    return totals


@compiled
def pair_products(left: np.ndarray, others: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each pair, the dot product of ``left[i]`` and ``values[others[i, k]]``."""
    products = np.zeros(others.shape)
    for i in range(len(others)):
        for k in range(others.shape[1]):
            for v in range(values.shape[1]):
                products[i, k] += left[i, v] * values[others[i, k], v]
    return products


@compiled
def _add_forces(
    points: np.ndarray,
    own: np.ndarray,
    others: np.ndarray,
    strengths: np.ndarray,
    pulled: np.ndarray,
    forces: np.ndarray,
) -> None:
    for i in range(len(own)):
        query = points[own[i]]
        for k in range(others.shape[1]):
            if strengths[i, k] != 0.0:
                row, pushed = points[others[i, k]], forces[others[i, k]]
                for m in range(len(query)):
                    force = strengths[i, k] * (query[m] - row[m])
                    pulled[m] += force
                    pushed[m] -= force
        for m in range(len(query)):
            forces[own[i], m] += pulled[m]
            pulled[m] = 0.0


def pair_forces(
    points: np.ndarray, own: np.ndarray, others: np.ndarray, strengths: np.ndarray
) -> np.ndarray:
    """The gradient, by every point, of half the sum of strength x squared distance."""
    forces = np.zeros(points.shape, points.dtype)
    _add_forces(points, own, others, strengths, np.zeros(points.shape[1], points.dtype), forces)
    return forces
