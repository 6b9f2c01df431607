"""Exponentials, logarithms and powers on lanes, since libm works on one number at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir
from numpy.polynomial import Chebyshev, Polynomial

from kfc_dask.compute.jit import inlined_for
from kfc_dask.compute.lanes import Lanes, call_llvm, lanewise, where_less

LOG2_E = float(np.log2(np.e))


@dataclass(frozen=True)
class _Format:
    bits: int
    mantissa: int
    bias: int
    exp_degree: int
    log_degree: int
    negligible: float
    """log2 of a weight that cannot matter beside 1, and whose products are not yet denormal."""


# The degrees give relative errors of 2e-14 and 2e-7.
_FORMATS = {"f64": _Format(64, 52, 1023, 9, 6, -200.0), "f32": _Format(32, 23, 127, 5, 3, -60.0)}


class _Emit:
    """Shorthand for instructions on vectors of one type."""

    def __init__(self, builder: ir.IRBuilder, like: ir.Value) -> None:
        self.builder = builder
        self.floats = like.type
        self.format = _FORMATS[like.type.element.intrinsic_name]
        self.integers = ir.VectorType(ir.IntType(self.format.bits), like.type.count)

    def number(self, value: float) -> ir.Value:
        return self.floats([self.floats.element(float(value))] * self.floats.count)

    def integer(self, value: int) -> ir.Value:
        return self.integers([self.integers.element(value)] * self.floats.count)

    def bits(self, value: ir.Value) -> ir.Value:
        return self.builder.bitcast(value, self.integers)

    def clamp(self, x: ir.Value, comparison: str, bound: float) -> ir.Value:
        limit = self.number(bound)
        return self.builder.select(self.builder.fcmp_ordered(comparison, x, limit), x, limit)

    def polynomial(self, coefficients: np.ndarray, x: ir.Value) -> ir.Value:
        result = self.number(coefficients[-1])
        for coefficient in coefficients[-2::-1]:
            result = call_llvm(self.builder, "fmuladd", result, x, self.number(coefficient))
        return result


def _interpolate(function: Callable[..., Any], degree: int, low: float, high: float) -> np.ndarray:
    return Chebyshev.interpolate(function, degree, [low, high]).convert(kind=Polynomial).coef


def _exp2_in_range(emit: _Emit, x: ir.Value) -> ir.Value:
    builder, form = emit.builder, emit.format
    # Adding 1.5 * 2^mantissa rounds x to an integer and leaves that in the lowest bits.
    rounder = emit.number(1.5 * 2.0**form.mantissa)
    rounded = builder.fadd(x, rounder)
    fraction = builder.fsub(x, builder.fsub(rounded, rounder))
    coefficients = _interpolate(np.exp2, form.exp_degree, -0.5, 0.5)
    coefficients[0] = 1.0  # so that a distance of zero weighs exactly one
    exponent = builder.shl(emit.bits(rounded), emit.integer(form.mantissa))
    scaled = builder.add(emit.bits(emit.polynomial(coefficients, fraction)), exponent)
    return builder.bitcast(scaled, emit.floats)


def _emit_exp2(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    emit = _Emit(builder, x)
    limit = emit.format.bias - 2
    return _exp2_in_range(emit, emit.clamp(emit.clamp(x, ">", -limit), "<", limit))


def _emit_weight_exp2(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    emit = _Emit(builder, x)
    return _exp2_in_range(emit, emit.clamp(x, ">", emit.format.negligible))


def _emit_log2(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    emit = _Emit(builder, x)
    form, one = emit.format, emit.number(1.0)
    # x = 2^exponent * m with m in [sqrt(1/2), sqrt(2)); log m = 2 artanh((m - 1) / (m + 1)).
    above = builder.sub(emit.bits(x), emit.bits(emit.number(0.5**0.5)))
    exponent = builder.ashr(above, emit.integer(form.mantissa))
    m = builder.sub(emit.bits(x), builder.shl(exponent, emit.integer(form.mantissa)))
    m = builder.bitcast(m, emit.floats)
    s = builder.fdiv(builder.fsub(m, one), builder.fadd(m, one))
    series = _interpolate(
        lambda z: 2 * LOG2_E * np.arctanh(np.sqrt(z)) / np.sqrt(z), form.log_degree, 0.0, 0.0295
    )
    ratio = emit.polynomial(series, builder.fmul(s, s))
    return call_llvm(builder, "fmuladd", ratio, s, builder.sitofp(exponent, emit.floats))


def _emit_leading_bits(builder: ir.IRBuilder, x: ir.Value, step: ir.Value) -> ir.Value:
    emit = _Emit(builder, x)
    keep = emit.bits(builder.fsub(step, emit.number(2.0)))  # -(2 - step): ones down to `step`
    keep = builder.or_(keep, emit.integer(-1 << emit.format.mantissa))
    return builder.bitcast(builder.and_(emit.bits(x), keep), emit.floats)


@lanewise(_emit_exp2)
def exp2(x: Lanes) -> Lanes:
    """2^x, held within the normal numbers."""
    return np.exp2(x)


@lanewise(_emit_weight_exp2)
def weight_exp2(x: Lanes) -> Lanes:
    """2^x for x that cannot overflow. Tiny results are raised to a floor, as denormals are slow."""
    return np.exp2(x)


@lanewise(_emit_log2)
def log2(x: Lanes) -> Lanes:
    return np.log2(x)


@lanewise(_emit_leading_bits)
def round_down(x: Lanes, step: float) -> Lanes:
    """Positive x with its mantissa cut to a multiple of ``step``, a power of two."""
    unit = step * np.exp2(np.floor(np.log2(x)))
    return np.floor(x / unit) * unit


def power(x: Lanes, exponent: float) -> Lanes:
    """x^exponent for x >= 0."""
    return x**exponent


@inlined_for(power)
def _power(x: Lanes, exponent: float) -> Lanes:
    if exponent == 1.0:
        return x
    if exponent == 2.0:
        return x * x
    if exponent == 3.0:
        return x * x * x
    scaled = log2(x) * exponent
    return where_less(0.0, x, where_less(scaled, -1020.0, 0.0, exp2(scaled)), 0.0)
