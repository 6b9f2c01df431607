"""Bregman divergences: the measures by which k-means can cluster with plain means as centroids."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import kl_div, rel_entr

from kfc_dask.components.registry import look_up
from kfc_dask.state import stored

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
