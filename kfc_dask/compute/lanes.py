"""A SIMD value for Numba: one number for each query of a tile.

Compiled code writes its formulas on ``Lanes`` with ordinary operators, and LLVM maps them to the
CPU's vector registers, so speed never depends on what the auto-vectoriser accepts. Each primitive
below is a NumPy function that states the meaning, decorated with the instructions it compiles to.
Scalars broadcast.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model

# What Numba compiles for, which NUMBA_CPU_NAME and its like can make differ from this machine.
_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
# Four vector registers: enough independent work to hide the latency of a polynomial, and few
# enough that a formula's values all stay in registers.
TILE_BYTES = 4 * (64 if "+avx512f" in _FEATURES.split(",") else 32)

# A tree's node has this many children on every CPU, and they too are held in lanes.
CHILDREN = 16

Lanes: TypeAlias = Any
Emitter: TypeAlias = Callable[..., ir.Value]


class LanesType(types.Type):
    def __init__(self, dtype: types.Float, count: int | None = None) -> None:
        self.dtype = dtype
        self.count = count or TILE_BYTES * 8 // dtype.bitwidth
        super().__init__(name=f"Lanes({dtype}, {self.count})")


@register_model(LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: LanesType) -> None:
        element = manager.lookup(lanes.dtype).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(element, lanes.count))


def broadcast(builder: ir.IRBuilder, scalar: ir.Value, count: int) -> ir.Value:
    vector = ir.Constant(ir.VectorType(scalar.type, count), ir.Undefined)
    first = builder.insert_element(vector, scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, vector, ir.VectorType(ir.IntType(32), count)([0] * count))


def call_llvm(builder: ir.IRBuilder, name: str, *vectors: ir.Value) -> ir.Value:
    kind = vectors[0].type
    function = cgutils.get_or_insert_function(
        builder.module,
        ir.FunctionType(kind, [kind] * len(vectors)),
        f"llvm.{name}.v{kind.count}{kind.element.intrinsic_name}",
    )
    return builder.call(function, vectors)


def lanewise(emit: Emitter, returns: types.Type | None = None) -> Callable[..., Any]:
    """Make the decorated function compile to ``emit(builder, *vectors)`` on lanes."""

    def lanes_among(arguments: tuple[types.Type, ...]) -> Any:
        return next((kind for kind in arguments if isinstance(kind, LanesType)), None)

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        lanes = lanes_among(signature.args)
        vectors = [
            value
            if kind == lanes
            else broadcast(builder, context.cast(builder, value, kind, lanes.dtype), lanes.count)
            for kind, value in zip(signature.args, values, strict=True)
        ]
        return emit(builder, *vectors)

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        class Typing(AbstractTemplate):
            key = function

            def generic(self, arguments: tuple[types.Type, ...], keywords: Any) -> Any:
                lanes = lanes_among(arguments)
                return None if lanes is None else (returns or lanes)(*arguments)

        infer_global(function, types.Function(Typing))
        if function.__module__ == "_operator":
            for pair in (LanesType,) * 2, (LanesType, types.Number), (types.Number, LanesType):
                lower_builtin(function, *pair)(lower)
        else:
            lower_builtin(function, types.VarArg(types.Any))(lower)
        return function

    return register


lanewise(ir.IRBuilder.fadd)(operator.add)
lanewise(ir.IRBuilder.fsub)(operator.sub)
lanewise(ir.IRBuilder.fmul)(operator.mul)
lanewise(ir.IRBuilder.fdiv)(operator.truediv)


@lanewise(lambda builder, like, value: value)
def filled(like: Lanes, value: float) -> Lanes:
    return np.full_like(like, value)


@lanewise(lambda builder, *abc: call_llvm(builder, "fmuladd", *abc))
def multiply_add(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    return a * b + c


@lanewise(lambda builder, a: call_llvm(builder, "sqrt", a))
def sqrt(a: Lanes) -> Lanes:
    return np.sqrt(a)


def _estimate_inverse_roots(builder: ir.IRBuilder, a: ir.Value) -> ir.Value:
    """To 14 bits, a register at a time."""
    register = ir.VectorType(a.type.element, 8)
    mask = ir.IntType(8)
    index = ir.IntType(32)
    kind = ir.FunctionType(register, [register, register, mask])
    estimate = cgutils.get_or_insert_function(
        builder.module, kind, "llvm.x86.avx512.rsqrt14.pd.512"
    )

    eights = (ir.VectorType(index, 8)(list(range(at, at + 8))) for at in range(0, a.type.count, 8))
    parts = [builder.shuffle_vector(a, a, chosen) for chosen in eights]
    return _joined(builder, [builder.call(estimate, [part, part, mask(255)]) for part in parts])


def _emit_quick_sqrt(builder: ir.IRBuilder, a: ir.Value) -> ir.Value:
    if TILE_BYTES < 256 or a.type.element != ir.DoubleType():
        return call_llvm(builder, "sqrt", a)
    # AVX-512's own root can take longer than all else in a pair. Each step doubles the good bits.
    half = a.type([0.5] * a.type.count)
    inverse = _estimate_inverse_roots(builder, a)
    root, halved = builder.fmul(a, inverse), builder.fmul(half, inverse)
    for _ in range(2):
        error = call_llvm(builder, "fmuladd", builder.fneg(root), halved, half)
        root, halved = (call_llvm(builder, "fmuladd", each, error, each) for each in (root, halved))
    return root


@lanewise(_emit_quick_sqrt)
def quick_sqrt(a: Lanes) -> Lanes:
    """Of positive, normal numbers, to within a few of the last bits."""
    return np.sqrt(a)


@lanewise(lambda builder, a: call_llvm(builder, "fabs", a))
def absolute(a: Lanes) -> Lanes:
    return np.abs(a)


def _emit_minimum(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


@lanewise(_emit_minimum)
def minimum(a: Lanes, b: Lanes) -> Lanes:
    """The smaller value; ``b`` where ``a`` is NaN."""
    return np.where(a < b, a, b)


@lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))
def maximum(a: Lanes, b: Lanes) -> Lanes:
    """The larger value; ``b`` where ``a`` is NaN."""
    return np.where(a > b, a, b)


@lanewise(lambda builder, a, b, yes, no: builder.select(builder.fcmp_ordered("<", a, b), yes, no))
def where_less(a: Lanes, b: Lanes, yes: Lanes, no: Lanes) -> Lanes:
    return np.where(a < b, yes, no)


@lanewise(lambda builder, a, b, yes, no: builder.select(builder.fcmp_ordered("==", a, b), yes, no))
def where_equal(a: Lanes, b: Lanes, yes: Lanes, no: Lanes) -> Lanes:
    return np.where(a == b, yes, no)


def _emit_any_less(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    flags = builder.bitcast(builder.fcmp_ordered("<", a, b), ir.IntType(a.type.count))
    return builder.icmp_unsigned("!=", flags, flags.type(0))


@lanewise(_emit_any_less, returns=types.boolean)
def any_less(a: Lanes, b: Lanes) -> bool:
    return bool(np.any(a < b))


def _emit_less_bits(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    flags = builder.bitcast(builder.fcmp_ordered("<", a, b), ir.IntType(a.type.count))
    return builder.zext(flags, ir.IntType(64))


@lanewise(_emit_less_bits, returns=types.int64)
def less_bits(a: Lanes, b: Lanes) -> int:
    """A bit for each lane, set where a < b."""
    return int(np.less(a, b) @ 2 ** np.arange(len(a)))


def _across(combine: Emitter) -> Emitter:
    def emit(builder: ir.IRBuilder, a: ir.Value) -> ir.Value:
        while half := a.type.count // 2:
            places = ir.VectorType(ir.IntType(32), half)
            halves = (places(list(range(start, start + half))) for start in (0, half))
            a = combine(builder, *(builder.shuffle_vector(a, a, each) for each in halves))
        return builder.fpext(builder.extract_element(a, ir.IntType(32)(0)), ir.DoubleType())

    return emit


@lanewise(_across(ir.IRBuilder.fadd), returns=types.float64)
def lanes_sum(a: Lanes) -> float:
    return float(np.sum(a))


@lanewise(_across(_emit_minimum), returns=types.float64)
def lanes_minimum(a: Lanes) -> float:
    return float(np.min(a))


def _line_pointer(
    context: Any, builder: ir.IRBuilder, signature: Any, values: Any, lanes: LanesType
) -> ir.Value:
    tile = context.make_array(signature.args[0])(context, builder, values[0])
    vector = context.get_value_type(lanes)
    return builder.gep(builder.bitcast(tile.data, vector.as_pointer()), [values[1]])


def _lower_load(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
    pointer = _line_pointer(context, builder, signature, values, signature.return_type)
    return builder.load(pointer, align=4)


@intrinsic
def load(typing: Any, tile: Any, line: Any) -> Any:
    """``tile[line]`` of a C-contiguous (lines, lanes) array."""
    return LanesType(tile.dtype)(tile, types.intp), _lower_load


def families_a_tile(itemsize: int) -> int:
    """How many nodes' children fill the lanes of a tile."""
    return TILE_BYTES // (CHILDREN * itemsize)


class PlacesType(types.Type):
    """The line numbers of several nodes. Adding a number moves all of them on."""

    def __init__(self, count: int) -> None:
        self.count = count
        super().__init__(name=f"Places({count})")


@register_model(PlacesType)
class _PlacesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, places: PlacesType) -> None:
        super().__init__(manager, places, ir.ArrayType(ir.IntType(64), places.count))


@infer_global(operator.add)
class _PlacesPlusLines(AbstractTemplate):
    def generic(self, arguments: tuple[types.Type, ...], keywords: Any) -> Any:
        return arguments[0](arguments[0], types.intp) if type(arguments[0]) is PlacesType else None


@lower_builtin(operator.add, PlacesType, types.Integer)
def _lower_moved(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
    lines = cgutils.unpack_tuple(builder, values[0])
    return cgutils.pack_array(builder, [builder.add(line, values[1]) for line in lines])


@intrinsic
def places(typing: Any, table: Any, listed: Any, tile: Any, stride: Any) -> Any:
    """``stride`` times each of those ``listed`` numbers that make up this tile."""
    kind = PlacesType(families_a_tile(table.dtype.bitwidth // 8))

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        numbers = context.make_array(signature.args[1])(context, builder, values[1]).data
        first = builder.gep(numbers, [builder.mul(values[2], values[2].type(kind.count))])
        found = (builder.load(cgutils.gep(builder, first, j)) for j in range(kind.count))
        return cgutils.pack_array(builder, [builder.mul(each, values[3]) for each in found])

    return kind(table, listed, types.intp, types.intp), lower


def _joined(builder: ir.IRBuilder, parts: list[ir.Value]) -> ir.Value:
    while len(parts) > 1:
        count = 2 * parts[0].type.count
        both = ir.VectorType(ir.IntType(32), count)(list(range(count)))
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [builder.shuffle_vector(one, other, both) for one, other in pairs]
    return parts[0]


@intrinsic
def load_children(typing: Any, table: Any, line: Any) -> Any:
    """``table[line]`` of a C-contiguous (lines, ``CHILDREN``) array, or its ``places`` in a row."""
    one = LanesType(table.dtype, CHILDREN)
    if not isinstance(line, PlacesType):
        return one(table, types.intp), _lower_load

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        load_one = partial(_lower_load, context, builder, one(table, types.intp))
        lines = cgutils.unpack_tuple(builder, values[1])
        return _joined(builder, [load_one([values[0], each]) for each in lines])

    return LanesType(table.dtype)(table, line), lower


@intrinsic
def store(typing: Any, tile: Any, line: Any, lanes: Any) -> Any:
    """``tile[line] = lanes``."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        pointer = _line_pointer(context, builder, signature, values, signature.args[2])
        builder.store(values[2], pointer, align=4)

    return types.void(tile, types.intp, LanesType(tile.dtype, lanes.count)), lower
