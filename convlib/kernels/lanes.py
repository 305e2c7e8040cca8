"""A Numba type for 16 values that are computed side by side.

It is a plain LLVM vector, which becomes NEON, AVX2 or AVX-512 registers. Lanes hold float32, int32 or truth values.
A number beside them is spread over all lanes and takes their type, so nothing is ever widened to float64.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model

LANES = 16


class Lanes(types.Type):
    def __init__(self, element: Any, llvm_element: ir.Type) -> None:
        super().__init__(f"Lanes({element})")
        self.element = element
        self.llvm = ir.VectorType(llvm_element, LANES)


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, lanes.llvm)


_INT32 = ir.IntType(32)
FLOATS = Lanes(types.float32, ir.FloatType())
INTEGERS = Lanes(types.int32, _INT32)
TRUTHS = Lanes(types.boolean, ir.IntType(1))


def _shuffled(builder: Any, first: Any, second: Any, picks: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(INTEGERS.llvm, picks))


def _spread(context: Any, builder: Any, value: Any, given: Any, lanes: Lanes) -> Any:
    if isinstance(given, Lanes):
        return value
    number = context.cast(builder, value, given, lanes.element)
    first = builder.insert_element(ir.Constant(lanes.llvm, None), number, _INT32(0))
    return _shuffled(builder, first, first, [0] * LANES)


def _common(operands: tuple[Any, ...]) -> Lanes | None:
    kinds = {operand for operand in operands if isinstance(operand, Lanes)}
    return kinds.pop() if len(kinds) == 1 else None


def _define(functions: list[Any], emitters: dict[Lanes, Callable[..., Any]], result: Lanes | None = None) -> None:
    """Teach Numba a Python operator of two operands, with the instruction for each kind of lanes."""

    class Typing(AbstractTemplate):
        def generic(self, operands: tuple[Any, ...], keywords: Any) -> Any:
            lanes = _common(operands)
            return (result or lanes)(*operands) if lanes in emitters else None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lanes: Any = _common(signature.args)
        pairs = zip(values, signature.args, strict=True)
        return emitters[lanes](builder, *(_spread(context, builder, *pair, lanes) for pair in pairs))

    for function in functions:
        infer_global(function)(type("LanesTyping", (Typing,), {"key": function}))
        lower_builtin(function, Lanes, types.Any)(lower)
        lower_builtin(function, types.Number, Lanes)(lower)


def _define_comparison(function: Any, symbol: str) -> None:
    # As in C, NaN is unequal to everything, and fails every other comparison.
    compare = ir.IRBuilder.fcmp_unordered if symbol == "!=" else ir.IRBuilder.fcmp_ordered
    emitters: dict[Lanes, Callable[..., Any]] = {
        FLOATS: lambda builder, left, right: compare(builder, symbol, left, right),
        INTEGERS: lambda builder, left, right: builder.icmp_signed(symbol, left, right),
    }
    _define([function], emitters, TRUTHS)


_define([operator.add, operator.iadd], {FLOATS: ir.IRBuilder.fadd, INTEGERS: ir.IRBuilder.add})
_define([operator.sub], {FLOATS: ir.IRBuilder.fsub, INTEGERS: ir.IRBuilder.sub})
_define([operator.mul], {FLOATS: ir.IRBuilder.fmul, INTEGERS: ir.IRBuilder.mul})
_define([operator.truediv], {FLOATS: ir.IRBuilder.fdiv})
_define([operator.and_, operator.iand], {INTEGERS: ir.IRBuilder.and_, TRUTHS: ir.IRBuilder.and_})
_define([operator.or_, operator.ior], {INTEGERS: ir.IRBuilder.or_, TRUTHS: ir.IRBuilder.or_})
_define([operator.xor], {INTEGERS: ir.IRBuilder.xor})
_define([operator.lshift], {INTEGERS: ir.IRBuilder.shl})
_define([operator.rshift], {INTEGERS: ir.IRBuilder.lshr})
_define_comparison(operator.lt, "<")
_define_comparison(operator.gt, ">")
_define_comparison(operator.eq, "==")
_define_comparison(operator.ne, "!=")


def _conversion(source: Lanes, result: Any, emit: Callable[[Any, Any], Any]) -> Any:
    """A function of one operand, which may be a number."""

    def convert(typing: Any, operand: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return emit(builder, _spread(context, builder, values[0], operand, source))

        return (result(operand), lower) if _common((operand, source)) else None

    return intrinsic(convert)


def _llvm_function(name: str) -> Any:
    def emit(builder: Any, value: Any) -> Any:
        signature = ir.FunctionType(value.type, [value.type])
        function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.v{LANES}f32")
        return builder.call(function, [value])

    return _conversion(FLOATS, FLOATS, emit)


def _all_true(builder: Any, truths: Any) -> Any:
    mask = ir.IntType(LANES)
    return builder.icmp_signed("==", builder.bitcast(truths, mask), mask(-1))


floats = _conversion(FLOATS, FLOATS, lambda builder, value: value)
integers = _conversion(INTEGERS, INTEGERS, lambda builder, value: value)
to_float = _conversion(INTEGERS, FLOATS, lambda builder, value: builder.sitofp(value, FLOATS.llvm))
truncate = _conversion(FLOATS, INTEGERS, lambda builder, value: builder.fptosi(value, INTEGERS.llvm))
to_bits = _conversion(FLOATS, INTEGERS, lambda builder, value: builder.bitcast(value, INTEGERS.llvm))
from_bits = _conversion(INTEGERS, FLOATS, lambda builder, value: builder.bitcast(value, FLOATS.llvm))
negate = _conversion(FLOATS, FLOATS, ir.IRBuilder.fneg)
everywhere = _conversion(TRUTHS, types.boolean, _all_true)
magnitude = _llvm_function("fabs")
square_root = _llvm_function("sqrt")
round_even = _llvm_function("rint")
round_away = _llvm_function("round")


@intrinsic
def where(typing: Any, condition: Any, chosen: Any, otherwise: Any) -> Any:
    lanes: Any = _common((chosen, otherwise))

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values[1:], (chosen, otherwise), strict=True)
        return builder.select(values[0], *(_spread(context, builder, *pair, lanes) for pair in pairs))

    return (lanes(TRUTHS, chosen, otherwise), lower) if lanes else None


def _extreme(symbol: str) -> Any:
    """The first operand where it compares so with the second, else the second."""

    def choose(typing: Any, first: Any, second: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            left, right = values[0], _spread(context, builder, values[1], second, first)
            compare = builder.fcmp_ordered if first == FLOATS else builder.icmp_signed
            return builder.select(compare(symbol, left, right), left, right)

        return first(first, second), lower

    return intrinsic(choose)


lesser = _extreme("<")
greater = _extreme(">")


def _stack_array(lanes: Lanes) -> Any:
    """A zeroed array of lanes on the stack. Its length is a constant, and its indices are not checked."""

    def allocate(typing: Any, length: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            start = cgutils.alloca_once(builder, lanes.llvm, size=length.literal_value)
            cgutils.memset(builder, start, cgutils.intp_t(length.literal_value * LANES * 4), 0)
            return start

        return (types.CPointer(lanes)(length), lower) if isinstance(length, types.IntegerLiteral) else None

    return intrinsic(prefer_literal=True)(allocate)


float_array = _stack_array(FLOATS)
integer_array = _stack_array(INTEGERS)


@intrinsic
def after(typing: Any, array: Any, count: Any) -> Any:
    """`array[count:]`, for an array of lanes."""
    return array(array, types.intp), lambda context, builder, signature, values: builder.gep(values[0], values[1:])


@intrinsic
def transpose(typing: Any, square: Any) -> Any:
    """Swap index and lane in the first 16 entries of an array."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        places = [builder.gep(values[0], [_INT32(index)]) for index in range(LANES)]
        rows = [builder.load(place) for place in places]
        # Swap the corners of ever smaller squares. The large ones are whole registers on narrow machines.
        for side in (8, 4, 2, 1):
            upper = [LANES + lane - side if lane & side else lane for lane in range(LANES)]
            lower = [pick + side for pick in upper]
            for top in (index for index in range(LANES) if not index & side):
                pair = rows[top], rows[top + side]
                rows[top], rows[top + side] = _shuffled(builder, *pair, upper), _shuffled(builder, *pair, lower)
        for row, place in zip(rows, places, strict=True):
            builder.store(row, place)

    return types.none(square), lower


@intrinsic
def multiply_add(typing: Any, left: Any, right: Any, addend: Any) -> Any:
    """`left * right + addend` with one rounding, on every machine."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.FunctionType(FLOATS.llvm, [FLOATS.llvm] * 3)
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.fma.v{LANES}f32"), values)

    return FLOATS(FLOATS, FLOATS, FLOATS), lower
