"""Distances between rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from kfc_dask.components.registry import build, positive
from kfc_dask.compute import distances as codes
from kfc_dask.compute.distances import Metric, distance_matrix


@dataclass(frozen=True)
class Distance:
    """A compiled distance, or the user's ``function(A, B)`` that returns a (len A, len B) array."""

    code: int
    p: float = 0.0
    function: Callable[..., Any] | None = None

    def matrix(self, A: np.ndarray, B: np.ndarray) -> np.ndarray:
        """The distance from every row of ``A`` to every row of ``B``."""
        A, B = np.asarray(A, np.float64), np.asarray(B, np.float64)
        if A.ndim != 2 or B.shape[1:] != A.shape[1:] or not A.shape[1]:
            raise ValueError(f"Need two tables of equal width, got shapes {A.shape} and {B.shape}.")
        if self.function is None:
            return distance_matrix(Metric(self.code, self.p, A.shape[1]), A, B)
        distances = np.asarray(self.function(A, B), np.float64)
        if distances.shape != (len(A), len(B)):
            raise ValueError(
                f"The distance returned shape {distances.shape} for {len(A)} and {len(B)} rows: "
                "it must return one number for each pair."
            )
        # A dot-product formula can round to just below zero.
        if not (distances > -1e-9).all():
            raise ValueError("The distance returned NaN or a negative number.")
        return np.maximum(distances, 0.0)


def _minkowski(p: float = 3) -> Distance:
    simpler = {1.0: codes.MANHATTAN, 2.0: codes.EUCLIDEAN, np.inf: codes.CHEBYSHEV}
    if p in simpler:
        return Distance(simpler[p])
    return Distance(codes.MINKOWSKI, positive("p", p))


DISTANCES: dict[str, Callable[..., Distance]] = {
    "euclidean": lambda: Distance(codes.EUCLIDEAN),
    "l2": lambda: Distance(codes.EUCLIDEAN),
    "sqeuclidean": lambda: Distance(codes.SQEUCLIDEAN),
    "manhattan": lambda: Distance(codes.MANHATTAN),
    "l1": lambda: Distance(codes.MANHATTAN),
    "minkowski": _minkowski,
    "lp": _minkowski,
    "chebyshev": lambda: Distance(codes.CHEBYSHEV),
    "cosine": lambda: Distance(codes.COSINE),
    "hamming": lambda: Distance(codes.HAMMING),
}


def resolve_distance(spec: Any, params: Mapping[str, Any] | None = None) -> Distance:
    if isinstance(spec, Distance) and not params:
        return spec
    function = getattr(spec, "matrix", spec)
    if callable(function):
        return Distance(codes.LOOKUP, function=partial(function, **params) if params else function)
    return build("distance", DISTANCES, spec, params)
