"""The types with 32 values to a block and one F16 scale: Q8_0, Q4_0, Q5_0, Q4_1 and Q5_1."""

from typing import Any

from convlib.kernels.blocks import block_encoder, load_block, put_fields, put_half, store_block
from convlib.kernels.ggml.lines import THOROUGH, line_fitter, squared
from convlib.kernels.ggml.search import add_squares, fit_scale, peak_of, range_of, weigh
from convlib.kernels.jit import step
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
def _fit_to_peak(x: Any, weights: Any, bits: int, codes: Any, out: Any) -> bool:
    """Fill the codes of x = scale * (code - zero) and store the scale, if it fits. With weights, it is searched for."""
    zero = 1 << bits - 1
    if weights is not None:
        return put_half(out, 0, fit_scale(x, weights, 32, zero, codes))
    scale = peak_of(x, 32) / -zero
    gain, bias = _gain(scale, zero + 0.5)
    for index in range(32):
        codes[index] = lesser(truncate(x[index] * gain + bias), 2 * zero - 1)
    return put_half(out, 0, scale)


def _range_fitter(bits: int) -> Any:
    top = (1 << bits) - 1
    fit_line = line_fitter(32, 1, top, THOROUGH, squared)

    @step
    def fit_to_range(x: Any, weights: Any, bits: int, codes: Any, out: Any) -> bool:
        """As `_fit_to_peak`, for x = scale * code + offset."""
        if weights is not None:
            line = float_array(2)
            fit_line(x, weights, codes, line, after(line, 1))
            scale, offset = line[0], line[1]
        else:
            offset, high = range_of(x, 32)
            scale = (high - offset) / top
            gain, bias = _gain(scale, 0.5)
            for index in range(32):
                codes[index] = lesser(truncate((x[index] - offset) * gain + bias), top)
        return put_half(out, 0, scale) and put_half(out, 2, offset)

    return fit_to_range


@step
def _row_variance(values: Any, row: int, x: Any) -> Any:
    total = floats(0)
    for column in range(0, values.shape[1], 32):
        load_block(values, row, column, 32, x)
        total = add_squares(total, x, 32)
    return total / values.shape[1]


@step
def _put_codes(out: Any, codes: Any, bits: int) -> None:
    """The fifth bits in order, if there are any, then the nibbles."""
    fifth_bytes = 4 * (bits - 4)
    for byte in range(fifth_bytes):
        put_fields(after(out, byte), after(codes, 8 * byte), 1, 4, 1)
    put_fields(after(out, fifth_bytes), codes, 16, 0, 4)


@step
def _q8_0_block(x: Any, importance: None, column: int, out: Any) -> bool:
    scale = magnitude(peak_of(x, 32)) / 127
    gain, _ = _gain(scale, 0.0)
    for index in range(32):
        out[2 + index] = truncate(round_away(x[index] * gain))
    return put_half(out, 0, scale)


encode_q8_0 = block_encoder(32, 34, _q8_0_block)


def nibble_encoder(bits: int, has_offset: bool) -> Any:
    """The kernel of Q4_0 or Q5_0, or with an offset, of Q4_1 or Q5_1."""
    fit, header = (_range_fitter(bits), 4) if has_offset else (_fit_to_peak, 2)
    size = header + 4 * bits

    @step
    def encode(values: Any, importance: Any, blocks: Any) -> bool:
        x, weights, codes, out = float_array(32), float_array(32), integer_array(32), integer_array(size)
        for row in range(0, len(values), LANES):
            if importance is not None:
                variance = _row_variance(values, row, x)
            for block in range(values.shape[1] // 32):
                if not load_block(values, row, 32 * block, 32, x):
                    return False
                if importance is not None:
                    weigh(x, 32, importance, 32 * block, variance, weights)
                if not fit(x, None if importance is None else weights, bits, codes, out):
                    return False
                _put_codes(after(out, header), codes, bits)
                store_block(out, size, blocks, row, block)
        return True

    return encode
