"""Kernels: the weight K(u) of a row at scaled distance u."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from kfc_dask.components.registry import build, positive
from kfc_dask.compute.kernels import CAUCHY, EXPONENTIAL, POLYNOMIAL, REVERSE_COSH, STEP, Profile

_OWN = -1
# -log K(u), for the kernels whose weights would underflow.
_DECAYS: dict[int, Callable[[np.ndarray, float], np.ndarray]] = {
    EXPONENTIAL: lambda u, p: u**p,
    REVERSE_COSH: lambda u, p: p * (u + np.log1p(np.exp(-2 * u)) - np.log(2)),
}
_FORMULAS: dict[int, Callable[[np.ndarray, float], np.ndarray]] = {
    CAUCHY: lambda u, p: 1 / (1 + u),
    POLYNOMIAL: lambda u, p: np.maximum(1 - u, 0) ** p,
    STEP: lambda u, p: (u < p).astype(np.float64),
}


@dataclass(frozen=True)
class Kernel:
    """A compiled kernel, or the user's ``function(u)`` that maps an array to its weights."""

    code: int
    p: float = 1.0
    function: Callable[..., Any] | None = None

    @property
    def profile(self) -> Profile:
        return Profile(self.code, self.p)

    @property
    def is_compact(self) -> bool:
        return self.code in (POLYNOMIAL, STEP)

    @property
    def has_gradient(self) -> bool:
        return self.code not in (_OWN, STEP)

    def log2(self, u: np.ndarray) -> np.ndarray:
        if self.code in _DECAYS:
            return _DECAYS[self.code](u, self.p) * -np.log2(np.e)
        with np.errstate(divide="ignore"):
            return np.log2(self(u))

    def __call__(self, u: np.ndarray) -> np.ndarray:
        if self.code in _DECAYS:
            return np.exp(-_DECAYS[self.code](u, self.p))
        if self.function is None:
            return _FORMULAS[self.code](u, self.p)
        weights = np.asarray(self.function(u), np.float64)
        if weights.shape != u.shape or not ((weights >= 0) & (weights < np.inf)).all():
            raise ValueError(
                "The kernel must return one finite weight, zero or more, for each distance."
            )
        return weights


def _exponential(exponent: float = 1) -> Kernel:
    return Kernel(EXPONENTIAL, positive("exponent", exponent))


def _reverse_cosh(exponent: float = 1) -> Kernel:
    return Kernel(REVERSE_COSH, positive("exponent", exponent))


def _cobra(threshold: float = 0.5) -> Kernel:
    return Kernel(STEP, positive("threshold", threshold))


KERNELS: dict[str, Callable[..., Kernel]] = {
    "rbf": lambda: Kernel(EXPONENTIAL),
    "radial": lambda: Kernel(EXPONENTIAL),
    "gaussian": lambda: Kernel(EXPONENTIAL),
    "exponential": _exponential,
    "cauchy": lambda: Kernel(CAUCHY),
    "reverse_cosh": _reverse_cosh,
    "epanechnikov": lambda: Kernel(POLYNOMIAL, 1.0),
    "triangular": lambda: Kernel(POLYNOMIAL, 1.0),
    "biweight": lambda: Kernel(POLYNOMIAL, 2.0),
    "triweight": lambda: Kernel(POLYNOMIAL, 3.0),
    "cobra": _cobra,
    "naive": lambda: Kernel(STEP, 1.0),
}


def resolve_kernel(spec: Any, params: Mapping[str, Any] | None = None) -> Kernel:
    if isinstance(spec, Kernel) and not params:
        return spec
    if callable(spec):
        return Kernel(_OWN, function=partial(spec, **params) if params else spec)
    return build("kernel", KERNELS, spec, params)
