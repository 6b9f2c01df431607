"""The built-in kernel families, and their weights on lanes.

A family is one entry, with its formulas and its traits. A formula takes the scaled distances ``u``
and the family's parameter ``p``. It is written with operators and the lane functions, so the same
text runs on NumPy arrays and in compiled loops. There, weights are kept relative to each query's
nearest rows, so that none underflows.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple, TypeAlias

import numpy as np

from kfc_dask.compute.jit import inlined, inlined_unless
from kfc_dask.compute.lane_math import LOG2_E, log2, power, weight_exp2
from kfc_dask.compute.lanes import (
    Lanes,
    any_less,
    filled,
    load,
    maximum,
    minimum,
    multiply_add,
    store,
    where_less,
)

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


def first_shift(profile: Profile, dtype: np.dtype) -> float:
    """The shift before any row is added. True sums are the stored ones times 2^-shift."""
    return float(np.finfo(dtype).max / 16) if profile.decays else 0.0


@inlined
def _no_formula(profile: Profile, u: Lanes) -> Lanes:
    return filled(u, np.nan)


def _branch(code: int, formula: Formula, otherwise: Callable[..., Lanes]) -> Callable[..., Lanes]:
    inlined(formula)

    def branch(profile: Profile, u: Lanes) -> Lanes:
        return formula(u, profile.p) if profile.code == code else otherwise(profile, u)

    return branch


def _dispatch(formulas: dict[str, Formula], rbf: Callable[..., Lanes]) -> Callable[..., Lanes]:
    """A compiled ``f(profile, u)``: an if/elif chain with one branch for each family's formula.

    The default kernel gets ``rbf`` instead of the chain.
    """
    chain: Callable[..., Lanes] = _no_formula
    *inner, outermost = reversed(formulas)
    for name in inner:
        chain = inlined(_branch(CODES[name], formulas[name], chain))
    return inlined_unless(RbfProfile, rbf)(_branch(CODES[outermost], formulas[outermost], chain))


_DECAYING = {n: f.formula for n, f in FAMILIES.items() if f.tail is Tail.EXPONENTIAL}
_OTHERS = {n: f.formula for n, f in FAMILIES.items() if n not in _DECAYING}
_ELASTICITIES = {n: f.elasticity for n, f in FAMILIES.items() if f.elasticity}
# -log K(u) for the kernels with an exponential tail, and K(u) for the others.
_decay = _dispatch(_DECAYING, rbf=lambda profile, u: u)
_weight = _dispatch(_OTHERS, rbf=_no_formula)
_elasticity = _dispatch(_ELASTICITIES, rbf=lambda profile, u: 0.0 - u)


@inlined
def halvings(profile: Profile, u: Lanes) -> Lanes:
    """-log2 K(u), for a kernel that decays."""
    return _decay(profile, u) * (2 * LOG2_E if profile.squared else LOG2_E)


@inlined
def weight_at(profile: Profile, u: Lanes, shift: Lanes) -> Lanes:
    """K(u) x 2^shift, up to 2^100."""
    if not profile.decays:
        weight = _weight(profile, u)
        return weight * weight if profile.squared else weight
    return weight_exp2(minimum(shift - halvings(profile, u), 100.0))


@inlined
def elasticity(profile: Profile, u: Lanes) -> Lanes:
    """u K'(u) / K(u), which is zero for a step."""
    return _elasticity(profile, u) if profile.has_gradient else filled(u, 0.0)


@inlined
def weigh_run(
    profile: Profile, run: np.ndarray, count: int, nearest: Lanes, shift: Lanes, totals: np.ndarray
) -> Lanes:
    """Replace each u of the run by K(u) x 2^shift, and give the shift.

    ``nearest`` is the smallest u. Where it is the nearest so far, the shift is lowered to it and
    ``totals`` is rescaled.
    """
    if not profile.decays:
        for i in range(count):
            weight = _weight(profile, load(run, i))
            store(run, i, weight * weight if profile.squared else weight)
        return shift
    # exp(-u) and 1 / cosh(u) skip the first loop: both start from exp(-u) itself.
    plain_cosh = profile.code == REVERSE_COSH and profile.p == 1.0 and not profile.squared
    if not (plain_cosh or (profile.code == EXPONENTIAL and profile.p == 1.0)):
        nearest = filled(nearest, np.inf)
        for i in range(count):
            decay = _decay(profile, load(run, i))
            store(run, i, decay)
            nearest = minimum(decay, nearest)
    rate = 2 * LOG2_E if profile.squared else LOG2_E
    lower = minimum(nearest * rate, shift)
    if any_less(lower, shift):
        factor = weight_exp2(lower - shift)
        for line in range(len(totals)):
            store(totals, line, load(totals, line) * factor)
    for i in range(count):
        # No fused multiply-add: the product must round as in ``lower``, so that the two cancel.
        store(run, i, weight_exp2(lower - load(run, i) * rate))
    if plain_cosh:  # 1 / cosh(u) = exp(-u) x 2 / (1 + exp(-2u)), which needs no logarithm
        unshift = weight_exp2(0.0 - lower)
        for i in range(count):
            weight = load(run, i)
            tail = maximum(weight * unshift, 1e-12)
            store(run, i, weight / multiply_add(tail, tail * 0.5, 0.5))
    return lower


@inlined
def add_run(totals: np.ndarray, line: int, weights: np.ndarray, values: np.ndarray) -> None:
    """Add the weighted sum of ``values`` to the lines of ``totals`` from ``line`` on."""
    for k in range(0, values.shape[1], 2):  # two independent sums let the CPU overlap them
        other = min(k + 1, values.shape[1] - 1)
        first, second = load(totals, line + k), load(totals, line + other)
        for i in range(len(values)):
            weight = load(weights, i)
            first = multiply_add(weight, values[i, k], first)
            second = multiply_add(weight, values[i, other], second)
        store(totals, line + k, first)
        store(totals, line + other, second)
