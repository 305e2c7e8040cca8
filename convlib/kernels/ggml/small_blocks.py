"""The types with 32 values to a block and one F16 scale: Q8_0, Q4_0, Q5_0, Q4_1 and Q5_1.

A kernel takes rows of floats as bytes, fills rows of blocks, and tells whether every value could be encoded.
"""

from functools import cache
from typing import Any

from convlib.kernels.ggml.blocks import load_block, put_fields, put_half, store_block
from convlib.kernels.ggml.search import THOROUGH, add_squares, fit_line, fit_scale, peak_of, range_of, weigh
from convlib.kernels.jit import kernel, step
from convlib.kernels.lanes import (
    LANES,
    after,
    float_array,
    floats,
    integer_array,
    lesser,
    magnitude,
    round_away,
    truncate,
    where,
)

INFINITY = float("inf")


@step
def _gain(scale: Any, bias: float) -> tuple[Any, Any]:
    """What to multiply values by and add, to get codes. Where 1 / scale overflows, ggml's codes are all 0."""
    usable = magnitude(1 / scale) < INFINITY
    return where(usable, 1 / scale, 0), where(usable, bias, where(scale != 0, 0, floats(bias)))


@step
def _round_to_peak(x: Any, zero: int, codes: Any) -> Any:
    scale = peak_of(x, 32) / -zero
    gain, bias = _gain(scale, zero + 0.5)
    for index in range(32):
        codes[index] = lesser(truncate(x[index] * gain + bias), 2 * zero - 1)
    return scale


@step
def _round_to_range(x: Any, top: int, codes: Any) -> tuple[Any, Any]:
    low, high = range_of(x, 32)
    scale = (high - low) / top
    gain, bias = _gain(scale, 0.5)
    for index in range(32):
        codes[index] = lesser(truncate((x[index] - low) * gain + bias), top)
    return scale, low


@step
def _row_variance(values: Any, source_type: int, row: int, columns: int, x: Any) -> Any:
    total = floats(0)
    for column in range(0, columns, 32):
        load_block(values, source_type, row, column, 32, x)
        total = add_squares(total, x, 32)
    return total / columns


@step
def _put_codes(out: Any, codes: Any, bits: int) -> None:
    """The fifth bits in order, if there are any, then the nibbles."""
    fifth_bytes = 4 * (bits - 4)
    for byte in range(fifth_bytes):
        put_fields(after(out, byte), after(codes, 8 * byte), 1, 4, 1)
    put_fields(after(out, fifth_bytes), codes, 16, 0, 4)


@kernel
def encode_q8_0(values: Any, source_type: int, importance: None, blocks: Any) -> bool:
    x, out = float_array(32), integer_array(64)
    for row in range(0, len(values), LANES):
        for block in range(blocks.shape[1] // 34):
            sound = load_block(values, source_type, row, 32 * block, 32, x)
            scale = magnitude(peak_of(x, 32)) / 127
            if not (sound and put_half(out, 0, scale)):
                return False
            gain, _ = _gain(scale, 0.0)
            for index in range(32):
                out[2 + index] = truncate(round_away(x[index] * gain))
            store_block(out, 34, blocks, row, block)
    return True


@cache
def nibble_encoder(bits: int, has_offset: bool) -> Any:
    """The kernel of Q4_0 or Q5_0, or with an offset, of Q4_1 or Q5_1."""
    top, zero = (1 << bits) - 1, 1 << bits - 1
    header = 4 if has_offset else 2
    size = header + 4 * bits

    @kernel
    def encode(values: Any, source_type: int, importance: Any, blocks: Any) -> bool:
        x, weights, codes, out = float_array(32), float_array(32), integer_array(32), integer_array(64)
        count = blocks.shape[1] // size
        for row in range(0, len(values), LANES):
            if importance is not None:
                variance = _row_variance(values, source_type, row, 32 * count, x)
            for block in range(count):
                if not load_block(values, source_type, row, 32 * block, 32, x):
                    return False
                if importance is not None:
                    weigh(x, importance, 32 * block, variance, weights)
                if not has_offset:
                    scale = (
                        _round_to_peak(x, zero, codes) if importance is None else fit_scale(x, weights, 32, zero, codes)
                    )
                else:
                    if importance is None:
                        scale, offset = _round_to_range(x, top, codes)
                    else:
                        scale, offset = fit_line(x, weights, top, THOROUGH, codes)
                    if not put_half(out, 2, offset):
                        return False
                if not put_half(out, 0, scale):
                    return False
                _put_codes(after(out, header), codes, bits)
                store_block(out, size, blocks, row, block)
        return True

    return encode
