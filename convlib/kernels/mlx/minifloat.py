"""mxfp4, mxfp8 and nvfp4, equal to MLX on CPU: a weight is a 4-bit or 8-bit float, times its group's 8-bit scale.

One exception: where a group is so small that its scale falls under 2^-127, MLX's scale byte wraps round, and the
group decodes to infinity or NaN. Here the scale stops at 2^-127.
"""

from math import inf, nan
from typing import Any

from convlib.kernels.floats import rounded, store, store_first
from convlib.kernels.jit import step
from convlib.kernels.lanes import (
    LANES,
    float_array,
    from_bits,
    greater,
    integers,
    lesser,
    magnitude,
    negate,
    to_bits,
    to_float,
    where,
)
from convlib.kernels.mlx.groups import BATCH, FINE, NOT_FINITE, lane, read_batch
from convlib.kernels.mlx.packing import load_codes, store_codes

# Bits, bits of mantissa, the least normal exponent with F32's bias, and the greatest value.
E2M1 = (4, 1, 127, 6)
E4M3 = (8, 3, 121, 448)
NV_GROUP = 16
"""nvfp4's group size. Its scales are E4M3; the others' are powers of two."""

_LEAST_POWER = 2.0**-127


@step
def _nearest_code(value: Any, form: Any) -> Any:
    """The code of the value's magnitude, ties to even. Too large a one gets the greatest code."""
    _, mantissa_bits, least_exponent, greatest = form
    size = lesser(magnitude(value), greatest)
    exponent = greater(to_bits(size) >> 23, least_exponent)
    # Beside this power of two, the last bit of an F32 is worth the last bit of the code.
    ballast = exponent + (23 - mantissa_bits) << 23
    return to_bits(size + from_bits(ballast)) - ballast + (exponent - least_exponent << mantissa_bits)


@step
def _code_value(code: Any, form: Any) -> Any:
    bits, mantissa_bits, least_exponent, greatest = form
    size = code & (1 << bits - 1) - 1
    normal = from_bits((size << 23 - mantissa_bits) + (least_exponent - 1 << 23))
    subnormal = to_float(size) * from_bits(integers(least_exponent - mantissa_bits << 23))
    value = where(size < 1 << mantissa_bits, subnormal, where(normal > greatest, nan, normal))
    return from_bits(to_bits(value) | code - size << 32 - bits)


@step
def _scale_value(byte: Any, size: int) -> Any:
    if size == NV_GROUP:
        return _code_value(byte, E4M3)
    return where(byte < 255, greater(from_bits(byte << 23), _LEAST_POWER), nan)


@step
def _fit_scale(target: Any, size: int) -> tuple[Any, Any]:
    """The scale's byte, and what to divide the weights by."""
    if size == NV_GROUP:
        byte = _nearest_code(target, E4M3)
        return byte, where(byte != 0, _scale_value(byte, size), inf)
    # The least power of two that reaches the target.
    byte = where(target > _LEAST_POWER, to_bits(target) + 0x7FFFFF >> 23, 0)
    return byte, where(target != 0, _scale_value(byte, size), 1)


@step
def encode(values: Any, codes: Any, scales: Any, size: int, bits: int) -> int:
    weights = float_array(BATCH)
    runs = size // LANES
    for first in range(0, len(scales), LANES):
        count = min(LANES, len(scales) - first)
        low, high, finite = read_batch(values, first * size, count, size, weights)
        if not finite:
            return NOT_FINITE
        # MLX divides in the type of the weights.
        target = rounded(magnitude(greater(high, negate(low))) / (E2M1[3] if bits == 4 else E4M3[3]), values)
        byte, divisor = _fit_scale(target, size)
        store_first(scales, first, byte, count)
        for group in range(count):
            for run in range(group * runs, (group + 1) * runs):
                value, index = weights[run] / lane(divisor, group), first * size + run * LANES
                if bits == 8:
                    store_codes(codes, index, 8, _nearest_code(value, E4M3) | to_bits(value) >> 31 << 7)
                else:
                    # MLX's quotient has the type of the weights, and loses its sign if it underflows.
                    value = rounded(value, values)
                    store_codes(codes, index, 4, _nearest_code(value, E2M1) | where(value < 0, integers(8), 0))
    return FINE


@step
def decode(values: Any, codes: Any, scales: Any, size: int, bits: int) -> None:
    scale_values = float_array(256)
    for byte in range(256):
        scale_values[byte] = rounded(_scale_value(integers(byte), size), values)
    for group in range(len(scales)):
        scale = scale_values[scales[group]]
        for index in range(group * size, (group + 1) * size, LANES):
            if bits == 8:
                store(values, index, _code_value(load_codes(codes, index, 8), E4M3) * scale)
            else:
                store(values, index, _code_value(load_codes(codes, index, 4), E2M1) * scale)
