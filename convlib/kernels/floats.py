"""Loading and storing BF16, F16 and F32, one value at a time or as lanes. Values are computed in F32.

Numba has no 16-bit floats, so an array's type tells its format: uint16 holds BF16, and int16 holds F16. `native`
passes arrays that way. Narrowing rounds to nearest, ties to even, and needs no half-precision instructions.
An index is a number, or a tuple for more axes. It is not checked, and lanes lie side by side in memory.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from convlib.kernels.lanes import FLOATS, INTEGERS, LANES

BF16, F16 = types.uint16, types.int16

_BITS, _REAL = ir.IntType(32), ir.FloatType()
_MAGNITUDE = 0x7FFFFFFF
_INFINITY = 0x7F800000
# In F32's exponent field: its bias less F16's, the least normal F16, and 2^16, which is past the greatest.
_HALF_REBIAS, _HALF_NORMAL, _HALF_PAST = 112 << 23, 113 << 23, 143 << 23


def _shaped(element: ir.Type, like: Any) -> ir.Type:
    return ir.VectorType(element, LANES) if isinstance(like.type, ir.VectorType) else element


def _widen(builder: Any, bits: Any, stored: Any) -> Any:
    """The F32 value of a stored format's bits, which fill the low end of 32."""
    number, real = bits.type, _shaped(_REAL, bits)
    if stored == BF16:
        bits = builder.shl(bits, number(16))
    elif stored == F16:
        size = builder.and_(bits, number(0x7FFF))
        rebias = builder.select(builder.icmp_signed("<", size, number(0x7C00)), number(_HALF_REBIAS), number(224 << 23))
        normal = builder.add(builder.shl(size, number(13)), rebias)
        subnormal = builder.bitcast(builder.fmul(builder.sitofp(size, real), real(2.0**-24)), number)
        unsigned = builder.select(builder.icmp_signed("<", size, number(0x400)), subnormal, normal)
        bits = builder.or_(unsigned, builder.shl(builder.xor(bits, size), number(16)))
    return builder.bitcast(bits, real)


def _narrow(builder: Any, value: Any, stored: Any) -> Any:
    """The inverse of `_widen`."""
    number, real = _shaped(_BITS, value), value.type
    bits = builder.bitcast(value, number)
    is_nan = builder.fcmp_unordered("uno", value, value)
    if stored == BF16:
        odd = builder.and_(builder.lshr(bits, number(16)), number(1))
        nearest = builder.add(builder.add(bits, number(0x7FFF)), odd)
        return builder.lshr(builder.select(is_nan, number(0x7FC00000), nearest), number(16))
    if stored == F16:
        size = builder.and_(bits, number(_MAGNITUDE))
        sign = builder.lshr(builder.xor(bits, size), number(16))
        size = builder.select(builder.icmp_signed("<", size, number(_HALF_PAST)), size, number(_HALF_PAST))
        exponent = builder.and_(size, number(_INFINITY))
        exponent = builder.select(
            builder.icmp_signed(">", exponent, number(_HALF_NORMAL)), exponent, number(_HALF_NORMAL)
        )
        # Adding a number 2^13 times larger has the hardware round away the 13 bits that F16 lacks.
        ballast = builder.add(exponent, number(13 << 23))
        total = builder.fadd(builder.bitcast(size, real), builder.bitcast(ballast, real))
        mantissa = builder.sub(builder.bitcast(total, number), ballast)
        half = builder.add(builder.lshr(builder.sub(exponent, number(_HALF_NORMAL)), number(13)), mantissa)
        return builder.or_(builder.select(is_nan, number(0x7E00), half), sign)
    return bits


def address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """For an intrinsic whose first operands are an array and an index: a pointer to that element."""
    kind, index_kind = signature.args[:2]
    if isinstance(index_kind, types.BaseTuple):
        given = list(zip(cgutils.unpack_tuple(builder, values[1]), index_kind, strict=True))
    else:
        given = [(values[1], index_kind)]
    indices = [context.cast(builder, index, its_kind, types.intp) for index, its_kind in given]
    return cgutils.get_item_pointer(
        context, builder, kind, context.make_array(kind)(context, builder, values[0]), indices
    )


def _loader(result: Any, widen: bool) -> Any:
    def load(typing: Any, array: Any, index: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            kind = ir.IntType(array.dtype.bitwidth)
            kind = kind if result == types.float32 else ir.VectorType(kind, LANES)
            raw = builder.load(
                builder.bitcast(address(context, builder, signature, values), kind.as_pointer()), align=1
            )
            bits = builder.zext(raw, _shaped(_BITS, raw))
            return _widen(builder, bits, array.dtype) if widen else bits

        return result(array, index), lower

    return intrinsic(load)


load = _loader(types.float32, widen=True)
load_lanes = _loader(FLOATS, widen=True)
load_bits = _loader(INTEGERS, widen=False)
"""Lanes of elements of up to 32 bits, as unsigned integers."""


@intrinsic
def gather_bits(typing: Any, array: Any, index: Any, stride: Any) -> Any:
    """`load_bits`, for elements that lie `stride` bytes apart."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        place, element = address(context, builder, signature, values), ir.IntType(array.dtype.bitwidth)
        lanes = ir.VectorType(element, LANES)(None)
        for lane in range(LANES):
            lanes = builder.insert_element(lanes, builder.load(place, align=1), _BITS(lane))
            place = cgutils.pointer_add(builder, place, values[2])
        return builder.zext(lanes, INTEGERS.llvm)

    return INTEGERS(array, index, types.intp), lower


def _raw(builder: Any, value: Any, stored: Any) -> Any:
    """A float in the stored format, or the low bits of integer lanes."""
    bits = value if value.type == INTEGERS.llvm else _narrow(builder, value, stored)
    return builder.trunc(bits, _shaped(ir.IntType(stored.bitwidth), bits))


def _operand(value: Any) -> Any:
    return value if value in (FLOATS, INTEGERS) else types.float32


@intrinsic
def store(typing: Any, array: Any, index: Any, value: Any) -> Any:
    """Write one float, lanes of floats, or the low bits of lanes of integers."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        raw = _raw(builder, values[2], array.dtype)
        builder.store(
            raw, builder.bitcast(address(context, builder, signature, values), raw.type.as_pointer()), align=1
        )

    return types.none(array, index, _operand(value)), lower


@intrinsic
def store_first(typing: Any, array: Any, index: Any, lanes: Any, count: Any) -> Any:
    """`store`, for the first few lanes."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        raw, target = _raw(builder, values[2], array.dtype), address(context, builder, signature, values)
        with builder.if_else(builder.icmp_signed("==", values[3], values[3].type(LANES)), likely=True) as (full, part):
            with full:
                builder.store(raw, builder.bitcast(target, raw.type.as_pointer()), align=1)
            with part:
                copy = cgutils.alloca_once_value(builder, raw)
                cgutils.raw_memcpy(builder, target, copy, values[3], array.dtype.bitwidth // 8)

    return types.none(array, index, lanes, types.intp), lower


@intrinsic
def to_half(typing: Any, lanes: Any) -> Any:
    """The bits of the nearest F16 values."""
    return INTEGERS(FLOATS), lambda context, builder, signature, values: _narrow(builder, values[0], F16)


@intrinsic
def from_half(typing: Any, lanes: Any) -> Any:
    """The values of F16 bits. The upper half of each lane is zero."""
    return FLOATS(INTEGERS), lambda context, builder, signature, values: _widen(builder, values[0], F16)


@intrinsic
def rounded(typing: Any, value: Any, array: Any) -> Any:
    """What a float, or lanes of them, would be after a store to the array."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _widen(builder, _narrow(builder, values[0], array.dtype), array.dtype)

    return _operand(value)(_operand(value), array), lower
