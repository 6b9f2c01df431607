"""Kernel weights on lanes, kept relative to each query's nearest rows so that none underflows."""

from typing import NamedTuple

import numpy as np

from kfc_dask.compute.jit import inlined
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

# exp(-u^p), cosh(u)^-p, 1 / (1 + u), (1 - u)^p below 1, and 1 below p.
EXPONENTIAL, REVERSE_COSH, CAUCHY, POLYNOMIAL, STEP = range(5)

# A weight may grow to 2^_SLACK before the sums are rescaled: sorted rows would do so at every step.
_SLACK = 12.0


class Profile(NamedTuple):
    """A kernel's formula, its parameter, and whether the weights are squared."""

    code: int
    p: float
    squared: bool = False

    @property
    def decays(self) -> bool:
        """Whether the tail is exponential, so that sums carry a shift."""
        return self.code <= REVERSE_COSH


def first_shift(profile: Profile, dtype: np.dtype) -> float:
    """The shift of sums that no row has reached yet: true sums are 2^-shift times the stored."""
    return float(np.finfo(dtype).max / 16) if profile.decays else 0.0


@inlined
def weigh(profile: Profile, u: Lanes, shift: Lanes, totals: np.ndarray) -> tuple[Lanes, Lanes]:
    """K(u) x 2^shift, and the shift. A much nearer row lowers it and rescales ``totals``."""
    code, p = profile.code, profile.p
    if code > REVERSE_COSH:
        if code == CAUCHY:
            weight = 1.0 / (1.0 + u)
        elif code == POLYNOMIAL:
            weight = rest = maximum(1.0 - u, 0.0)
            for _ in range(1, int(p)):
                weight = weight * rest
        else:
            weight = where_less(u, p, 1.0, filled(u, 0.0))
        return (weight * weight if profile.squared else weight), shift

    rate = -2 * LOG2_E if profile.squared else -LOG2_E
    plain_cosh = code == REVERSE_COSH and p == 1.0 and not profile.squared
    if p == 1.0 and (code == EXPONENTIAL or plain_cosh):
        decay = u
    elif code == EXPONENTIAL:
        decay = power(u, p)
    else:
        decay = (u + (log2(1.0 + weight_exp2(u * (-2 * LOG2_E))) - 1.0) * (1 / LOG2_E)) * p
    exponent = multiply_add(decay, rate, shift)
    if any_less(_SLACK, exponent):
        lower = minimum(decay * -rate, shift)
        factor = weight_exp2(lower - shift)
        for line in range(len(totals)):
            store(totals, line, load(totals, line) * factor)
        # Capped, because the rounding of a huge shift alone can exceed the slack.
        shift, exponent = lower, minimum(multiply_add(decay, rate, lower), _SLACK)
    weight = weight_exp2(exponent)
    if plain_cosh:  # 1 / cosh(u) = exp(-u) x 2 / (1 + exp(-2u)), which needs no logarithm
        weight = weight / multiply_add(weight_exp2(u * (-2 * LOG2_E)), 0.5, 0.5)
    return weight, shift


@inlined
def add_row(totals: np.ndarray, line: int, weight: Lanes, values: np.ndarray, j: int) -> None:
    """Add ``weight`` x ``values[j]`` to the lines of ``totals`` from ``line`` on."""
    for k in range(values.shape[1]):
        store(totals, line + k, multiply_add(weight, values[j, k], load(totals, line + k)))
