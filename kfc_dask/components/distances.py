"""Distances between rows, and the Bregman divergences by which k-means can cluster them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any, Self

import numpy as np
from scipy.special import kl_div, rel_entr

from kfc_dask.components.registry import build, look_up, positive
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


_TINY, _EPSILON = 1e-300, float(np.finfo(np.float64).eps)
_DOMAINS = {
    "euclidean": "finite",
    "gkl": "zero or more",
    "is": "above zero",
    "logistic": "in [0, 1]",
}
# Rescaled columns keep this far from 0 and 1, where three of the divergences grow without bound.
_MARGIN = 0.05


@stored("name", "low", "high")
@dataclass(frozen=True, eq=False)
class Divergence:
    """d(x, c). With ``low`` and ``high``, each column's range is first mapped into the domain."""

    name: str
    low: np.ndarray | None = None
    high: np.ndarray | None = None

    @classmethod
    def named(cls, name: object) -> Self:
        look_up("divergence", _DOMAINS, name)
        return cls(str(name).lower())

    def rescaled(self, low: np.ndarray, high: np.ndarray) -> Self:
        return self if self.name == "euclidean" else replace(self, low=low, high=high)

    def clipped(self, X: np.ndarray) -> np.ndarray:
        return X if self.low is None else np.clip(X, self.low, self.high)

    def check_domain(self, low: np.ndarray, high: np.ndarray, labels: list[str]) -> None:
        """Raise if a column, given its least and greatest value, leaves the domain."""
        if self.name == "euclidean" or self.low is not None:
            return
        under = low <= 0 if self.name == "is" else low < 0
        for column in np.flatnonzero(under | (high > 1) * (self.name == "logistic")):
            raise ValueError(
                f"The divergence {self.name!r} needs values that are {_DOMAINS[self.name]}, but "
                f"{labels[column]} has {(low if under[column] else high)[column]:g}. Fit with "
                "rescale=True, or leave this divergence out."
            )

    def __call__(self, X: np.ndarray, centroids: np.ndarray) -> np.ndarray:
        """The divergence of rows from centroids, summed over the last axis."""
        x, c = self._mapped(X), self._inside(centroids)
        if self.name == "euclidean":
            summands = (x - c) ** 2
        elif self.name == "gkl":
            summands = kl_div(x, c)
        elif self.name == "is":
            summands = x / c - np.log(x / c) - 1
        else:
            summands = rel_entr(x, c) + rel_entr(1 - x, 1 - c)
        return summands.sum(axis=-1)

    def planes(self, centroids: np.ndarray, centre: np.ndarray) -> np.ndarray:
        """d(x, c) - d(x, centre), which is linear in x - centre: its slopes, then its offset."""
        slopes = (self._gradient(centre) - self._gradient(centroids)) * self._stretch
        return np.concatenate([slopes, self(centre, centroids)[..., None]], axis=-1)

    @property
    def _stretch(self) -> np.ndarray | float:
        if self.low is None or self.high is None:
            return 1.0
        return (1 - 2 * _MARGIN) / np.where(self.high > self.low, self.high - self.low, np.inf)

    def _mapped(self, X: np.ndarray) -> np.ndarray:
        if self.low is None:  # rounding can take a mean just past the edge
            return X if self.name == "euclidean" else np.clip(X, 0, self._top)
        return (X - self.low) * self._stretch + _MARGIN

    @property
    def _top(self) -> float:
        return 1.0 if self.name == "logistic" else np.inf

    def _inside(self, centroids: np.ndarray) -> np.ndarray:
        """The centroids mapped, and kept off the domain's edge, where they are infinitely far."""
        c = self._mapped(centroids)
        return c if self.name == "euclidean" else np.clip(c, _TINY, self._top - _EPSILON)

    def _gradient(self, centroids: np.ndarray) -> np.ndarray:
        c = self._inside(centroids)
        if self.name == "euclidean":
            return 2 * c
        if self.name == "is":
            return -1 / c
        return np.log(c) if self.name == "gkl" else np.log(c) - np.log1p(-c)
