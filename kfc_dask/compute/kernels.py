"""Kernel weights on lanes, kept relative to each query's nearest rows so that none underflows."""

from collections.abc import Callable

import numpy as np

from kfc_dask.compute.families import (
    CODES,
    EXPONENTIAL,
    FAMILIES,
    REVERSE_COSH,
    Formula,
    Profile,
    RbfProfile,
    Tail,
)
from kfc_dask.compute.jit import inlined, inlined_unless
from kfc_dask.compute.lane_math import LOG2_E, weight_exp2
from kfc_dask.compute.lanes import (
    Lanes,
    any_less,
    filled,
    load,
    maximum,
    minimum,
    multiply_add,
    store,
)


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
