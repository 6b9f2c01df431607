"""Kernels: the weight K(u) of a row at scaled distance u."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from kfc_dask.components.registry import build, positive
from kfc_dask.compute.kernels import CODES, FAMILIES, Profile
from kfc_dask.state import stored


@stored("family", "p", "function")
@dataclass(frozen=True)
class Kernel:
    """A compiled family with its parameter, or ``"own"`` with the user's ``function(u)``."""

    family: str
    p: float = 1.0
    function: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        known = list(FAMILIES) if self.function is None else ["own"]
        if self.family not in known:
            raise ValueError(f"Unknown kernel family {self.family!r}. Known: {', '.join(known)}.")

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "code" in state:  # format 1 stored the family's number
            state["family"] = [*FAMILIES, "own"][state.pop("code")]
        vars(self).update(state)

    @property
    def code(self) -> int:
        return CODES[self.family] if self.function is None else -1

    @property
    def profile(self) -> Profile:
        if self.function is not None:
            raise ValueError("A kernel given as a function cannot run in the compiled routines.")
        return Profile.of(self.family, self.p)

    @property
    def is_compact(self) -> bool:
        return self.function is None and self.profile.is_compact

    @property
    def has_gradient(self) -> bool:
        return self.function is None and self.profile.has_gradient

    def log2(self, u: np.ndarray) -> np.ndarray:
        if self.function is None and self.profile.decays:
            return self.profile.formula(u) * -np.log2(np.e)
        with np.errstate(divide="ignore"):
            return np.log2(self(u))

    def __call__(self, u: np.ndarray) -> np.ndarray:
        if self.function is None:
            values = self.profile.formula(u)
            return np.exp(-values) if self.profile.decays else values
        weights = np.asarray(self.function(u), np.float64)
        if weights.shape != u.shape or not ((weights >= 0) & (weights < np.inf)).all():
            raise ValueError(
                "The kernel must return one finite weight, zero or more, for each distance."
            )
        return weights


def _exponential(exponent: float = 1) -> Kernel:
    return Kernel("exponential", positive("exponent", exponent))


def _reverse_cosh(exponent: float = 1) -> Kernel:
    return Kernel("reverse_cosh", positive("exponent", exponent))


def _cobra(threshold: float = 0.5) -> Kernel:
    return Kernel("step", positive("threshold", threshold))


KERNELS: dict[str, Callable[..., Kernel]] = {
    "rbf": lambda: Kernel("exponential"),
    "radial": lambda: Kernel("exponential"),
    "gaussian": lambda: Kernel("exponential"),
    "exponential": _exponential,
    "cauchy": lambda: Kernel("cauchy"),
    "reverse_cosh": _reverse_cosh,
    "epanechnikov": lambda: Kernel("polynomial", 1.0),
    "triangular": lambda: Kernel("polynomial", 1.0),
    "biweight": lambda: Kernel("polynomial", 2.0),
    "triweight": lambda: Kernel("polynomial", 3.0),
    "cobra": _cobra,
    "naive": lambda: Kernel("step", 1.0),
}


def resolve_kernel(spec: Any, params: Mapping[str, Any] | None = None) -> Kernel:
    if isinstance(spec, Kernel) and not params:
        return spec
    if callable(spec):
        return Kernel("own", function=partial(spec, **params) if params else spec)
    return build("kernel", KERNELS, spec, params)
