"""The built-in kernel families: one entry each, with its formulas and its traits.

A formula takes the scaled distances ``u`` and the family's parameter ``p``. It is written with
operators and the lane functions, so the same text runs on NumPy arrays and in compiled loops.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple, TypeAlias

import numpy as np

from kfc_dask.compute.lane_math import LOG2_E, log2, power, weight_exp2
from kfc_dask.compute.lanes import Lanes, maximum, where_less

Formula: TypeAlias = Callable[[Lanes, float], Lanes]


class Tail(Enum):
    """How K(u) ends, which decides how it is summed and tuned."""

    EXPONENTIAL = "Far weights would underflow, so the formula gives -log K(u)."
    HEAVY = "K(u) falls like a power of u."
    CUT_OFF = "K(u) is zero from u = reach(p) on."


@dataclass(frozen=True)
class Family:
    """``elasticity`` is u K'(u) / K(u), or None for a step, which has no gradient to follow."""

    tail: Tail
    formula: Formula
    elasticity: Formula | None
    reach: Callable[[float], float] | None = None

    def __post_init__(self) -> None:
        if (self.tail is Tail.CUT_OFF) != (self.reach is not None):
            raise ValueError("A kernel with a cut-off needs a reach, and no other kernel has one.")
        if self.elasticity is None and (
            self.reach is None or np.ptp(self.formula(np.arange(8) / 8 * self.reach(1.0), 1.0))
        ):
            raise ValueError("Only a kernel that is constant up to a cut-off has no elasticity.")


def _log_cosh(u: Lanes, p: float) -> Lanes:
    tail = log2(1.0 + weight_exp2(u * (-2 * LOG2_E)))
    return (u + (tail - 1.0) * (1 / LOG2_E)) * p


def _cosh_elasticity(u: Lanes, p: float) -> Lanes:
    tail = weight_exp2(u * (-2 * LOG2_E))
    return u * (1.0 - tail) / (1.0 + tail) * -p


FAMILIES = {
    "exponential": Family(  # exp(-u^p)
        Tail.EXPONENTIAL,
        formula=lambda u, p: power(u, p),
        elasticity=lambda u, p: power(u, p) * -p,
    ),
    "reverse_cosh": Family(  # cosh(u)^-p
        Tail.EXPONENTIAL,
        formula=_log_cosh,
        elasticity=_cosh_elasticity,
    ),
    "cauchy": Family(
        Tail.HEAVY,
        formula=lambda u, p: 1.0 / (1.0 + u),
        elasticity=lambda u, p: u / (-1.0 - u),
    ),
    "polynomial": Family(
        Tail.CUT_OFF,
        formula=lambda u, p: power(maximum(1.0 - u, 0.0), p),
        elasticity=lambda u, p: where_less(u, 1.0, u / (1.0 - u) * -p, 0.0),
        reach=lambda p: 1.0,
    ),
    "step": Family(
        Tail.CUT_OFF,
        formula=lambda u, p: where_less(u, p, 1.0, 0.0),
        elasticity=None,
        reach=lambda p: p,
    ),
}
# Compiled code knows a family by its place in the table. The number says nothing about its traits.
CODES = {name: code for code, name in enumerate(FAMILIES)}
# The two families that have shortcuts of their own.
EXPONENTIAL, REVERSE_COSH = CODES["exponential"], CODES["reverse_cosh"]


class Profile(NamedTuple):
    """A kernel as compiled code takes it: its family's code and traits, and its parameter."""

    code: int
    p: float
    decays: bool
    """Whether the tail is exponential, so that sums carry a shift."""
    is_compact: bool
    has_gradient: bool
    reach: float
    """The cut-off of a compact kernel, and infinity for the others."""
    squared: bool = False

    @staticmethod
    def of(name: str, p: float) -> "Profile":
        family = FAMILIES[name]
        kind = RbfProfile if name == "exponential" and p == 1 else Profile
        return kind(
            CODES[name],
            float(p),
            decays=family.tail is Tail.EXPONENTIAL,
            is_compact=family.tail is Tail.CUT_OFF,
            has_gradient=family.elasticity is not None,
            reach=float(family.reach(p)) if family.reach else np.inf,
        )

    def elasticity(self, u: np.ndarray) -> np.ndarray:
        """u K'(u) / K(u) in NumPy, for a family that has a gradient."""
        elasticity = list(FAMILIES.values())[self.code].elasticity
        assert elasticity is not None
        with np.errstate(divide="ignore", invalid="ignore"):
            return elasticity(u, self.p)

    def formula(self, u: np.ndarray) -> np.ndarray:
        """The family's formula in NumPy: -log K(u) if it decays, and K(u) otherwise."""
        return list(FAMILIES.values())[self.code].formula(u, self.p)


class RbfProfile(Profile):
    """The default kernel, exp(-u). It compiles without the other families."""
