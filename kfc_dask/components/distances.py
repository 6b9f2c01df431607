"""Distances between rows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from kfc_dask.components.registry import build, positive
from kfc_dask.compute import distances as codes
from kfc_dask.compute.distances import Metric, distance_matrix
from kfc_dask.state import stored

_CODES = {
    "euclidean": codes.EUCLIDEAN,
    "sqeuclidean": codes.SQEUCLIDEAN,
    "manhattan": codes.MANHATTAN,
    "chebyshev": codes.CHEBYSHEV,
    "minkowski": codes.MINKOWSKI,
    "cosine": codes.COSINE,
    "hamming": codes.HAMMING,
    "consensus": codes.CONSENSUS,
}


@stored("name", "p", "function")
@dataclass(frozen=True)
class Distance:
    """A compiled distance, or ``"own"`` with a ``function(A, B)`` of shape (len A, len B).

    ``p`` is Minkowski's exponent, or the consensus distance's k, where 0 means all columns.
    """

    name: str
    p: float = 0.0
    function: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        known = list(_CODES) if self.function is None else ["own"]
        if self.name not in known:
            raise ValueError(f"Unknown distance {self.name!r}. Known: {', '.join(known)}.")

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "code" in state:  # format 1 stored the distance's number
            state["name"] = {code: name for name, code in _CODES.items()}.get(
                state.pop("code"), "own"
            )
        vars(self).update(state)

    @property
    def code(self) -> int:
        return _CODES[self.name] if self.function is None else codes.LOOKUP

    def check_width(self, columns: int) -> None:
        """Raise if the distance is not defined on rows with this many columns."""
        if self.name == "consensus" and self.p > columns:
            raise ValueError(
                f"alpha of the consensus distance must be an integer from 1 to the number of "
                f"columns, {columns}, got {self.p:g}."
            )

    def metric(self, widths: Sequence[int], scales: Sequence[float] = (1.0,)) -> Metric:
        """The compiled form, for one space or for two side by side, each with its scale."""
        self.check_width(min(widths))
        all_columns_agree = self.name == "consensus" and not self.p
        code = codes.CHEBYSHEV if all_columns_agree else self.code
        return Metric(code, float(self.p), widths[0], *scales)

    def prepared(self, rows: np.ndarray) -> np.ndarray:
        """Rows as the compiled distance takes them: for the cosine, of length 1 unless zero."""
        if self.name != "cosine":
            return rows
        # Scaled by the largest entry first, so that the squares neither overflow nor vanish.
        largest = np.abs(rows).max(axis=1, keepdims=True)
        rows = rows / np.where(largest > 0, largest, 1.0)
        return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1.0)

    def matrix(self, A: np.ndarray, B: np.ndarray) -> np.ndarray:
        """The distance from every row of ``A`` to every row of ``B``."""
        A, B = np.asarray(A, np.float64), np.asarray(B, np.float64)
        if A.ndim != 2 or B.shape[1:] != A.shape[1:] or not A.shape[1]:
            raise ValueError(f"Need two tables of equal width, got shapes {A.shape} and {B.shape}.")
        if self.function is None:
            return distance_matrix(self.metric([A.shape[1]]), self.prepared(A), self.prepared(B))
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
    simpler = {1.0: "manhattan", 2.0: "euclidean", np.inf: "chebyshev"}
    if p in simpler:
        return Distance(simpler[p])
    return Distance("minkowski", positive("p", p))


def _consensus(alpha: Any = None) -> Distance:
    if alpha is None:
        return Distance("consensus")
    number = float(alpha) if isinstance(alpha, Real) and not isinstance(alpha, bool) else np.nan
    if not (number >= 1 and number.is_integer()):
        raise ValueError(
            "alpha of the consensus distance must be an integer from 1 to the number of "
            f"columns, got {alpha!r}."
        )
    return Distance("consensus", number)


DISTANCES: dict[str, Callable[..., Distance]] = {
    "euclidean": lambda: Distance("euclidean"),
    "l2": lambda: Distance("euclidean"),
    "sqeuclidean": lambda: Distance("sqeuclidean"),
    "manhattan": lambda: Distance("manhattan"),
    "l1": lambda: Distance("manhattan"),
    "minkowski": _minkowski,
    "lp": _minkowski,
    "chebyshev": lambda: Distance("chebyshev"),
    "cosine": lambda: Distance("cosine"),
    "hamming": lambda: Distance("hamming"),
    "consensus": _consensus,
}


def resolve_distance(spec: Any, params: Mapping[str, Any] | None = None) -> Distance:
    if isinstance(spec, Distance) and not params:
        return spec
    function = getattr(spec, "matrix", spec)
    if callable(function):
        return Distance("own", function=partial(function, **params) if params else function)
    return build("distance", DISTANCES, spec, params)
