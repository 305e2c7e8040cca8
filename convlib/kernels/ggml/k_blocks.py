"""The K types: 256 values to a block, in groups whose scales are small multiples of the block's F16 scale.

A kernel takes rows of floats, fills rows of blocks, and tells whether every value could be encoded.
"""

from typing import Any

from convlib.kernels.floats import from_half, to_half
from convlib.kernels.ggml.blocks import load_block, put_fields, put_half, store_block
from convlib.kernels.ggml.search import (
    NEGLIGIBLE,
    THOROUGH,
    UNBOUNDED,
    add_squares,
    fit_factors,
    fit_line,
    fit_scale,
    nearest,
    peak_of,
    round_factors,
    weigh,
)
from convlib.kernels.jit import step
from convlib.kernels.lanes import (
    LANES,
    after,
    float_array,
    floats,
    integer_array,
    lesser,
    magnitude,
    negate,
    square_root,
    to_float,
    truncate,
    where,
)


@step
def _round_again(x: Any, size: int, scale: Any, shift: Any, zero: int, top: int, codes: Any) -> None:
    """Take a group's codes from its scale as stored. Where that is 0, the search's codes stay."""
    for index in range(size):
        code = truncate(nearest((x[index] + shift) / scale, -zero, top - zero)) + zero
        codes[index] = where(scale != 0, code, codes[index])


@step
def _fit_plain(x: Any, bits: int, codes: Any, factors: Any) -> tuple[Any, Any]:
    """Fill the codes, 8 factors of the block's scale and 8 of its shift. Returns that scale and shift."""
    weights, scales, shifts = float_array(32), float_array(8), float_array(8)
    trials = (-1.0, 0.1, 21) if bits == 4 else (-0.5, 0.1, 16)
    for group in range(8):
        values = after(x, 32 * group)
        typical = square_root(add_squares(floats(0), values, 32) / 32)
        for index in range(32):
            weights[index] = typical + magnitude(values[index])
        scales[group], offset = fit_line(values, weights, (1 << bits) - 1, trials, after(codes, 32 * group))
        shifts[group] = negate(offset)
    return round_factors(scales, factors), round_factors(shifts, after(factors, 8))


@step
def _fit_important(x: Any, importance: Any, column: int, bits: int, codes: Any, factors: Any) -> tuple[Any, Any]:
    """As `_fit_plain`, under an importance matrix."""
    weights, scales, shifts, totals = float_array(32), float_array(8), float_array(8), float_array(8)
    variance = 2 * add_squares(floats(0), x, 256) / 256
    for group in range(8):
        values = after(x, 32 * group)
        weigh(values, importance, column + 32 * group, variance, weights)
        for index in range(32):
            totals[group] += weights[index]
        scales[group], offset = fit_line(values, weights, (1 << bits) - 1, THOROUGH, after(codes, 32 * group))
        shifts[group] = negate(offset)
    scale, shift = fit_factors(scales, totals, factors), fit_factors(shifts, totals, after(factors, 8))
    if bits == 5:
        # ggml clamps a factor that wrapped for Q5_K alone.
        for index in range(16):
            factors[index] = lesser(factors[index], 63)
    return scale, shift


@step
def _put_factors(out: Any, factors: Any) -> None:
    """Pack 16 factors of 6 bits into 12 bytes, and leave in `factors` what a reader would find there."""
    for index in range(4):
        out[8 + index] = factors[4 + index] & 15 | (factors[12 + index] & 15) << 4
        for half in range(2):
            whole, split = 8 * half + index, 8 * half + 4 + index
            byte = out[4 * half + index] = factors[whole] | factors[split] >> 4 << 6 & 255
            factors[whole], factors[split] = byte & 63, factors[split] & 15 | byte >> 6 << 4


def shifted_encoder(bits: int) -> Any:
    """The kernel of Q4_K or Q5_K: 8 groups of 32, each with x = scale * a * code - shift * b.

    A block is the scale, the shift, each a and b, the fifth bits if there are any, then the nibbles.
    """
    nibbles = 16 + 32 * (bits - 4)
    size, top = nibbles + 128, (1 << bits) - 1

    @step
    def encode(values: Any, importance: Any, blocks: Any) -> bool:
        x, codes, factors, out = float_array(256), integer_array(256), integer_array(16), integer_array(size)
        for row in range(0, len(values), LANES):
            for block in range(values.shape[1] // 256):
                if not load_block(values, row, 256 * block, 256, x):
                    return False
                if importance is None:
                    scale, shift = _fit_plain(x, bits, codes, factors)
                else:
                    scale, shift = _fit_important(x, importance, 256 * block, bits, codes, factors)
                if not (put_half(out, 0, scale) and put_half(out, 2, shift)):
                    return False
                _put_factors(after(out, 4), factors)
                scale, shift = from_half(to_half(scale)), from_half(to_half(shift))
                for group in range(8):
                    a, b, at = to_float(factors[group]), to_float(factors[8 + group]), 32 * group
                    _round_again(after(x, at), 32, scale * a, shift * b, 0, top, after(codes, at))
                if bits == 5:
                    put_fields(after(out, 16), codes, 32, 4, 1)
                for pair in range(4):
                    put_fields(after(out, nibbles + 32 * pair), after(codes, 64 * pair), 32, 0, 4)
                store_block(out, size, blocks, row, block)
        return True

    return encode


@step
def _fit_q6_groups(x: Any, importance: Any, column: int, codes: Any, scales: Any) -> None:
    weights = float_array(16)
    for group in range(16):
        values = after(x, 16 * group)
        for index in range(16):
            if importance is None:
                weights[index] = values[index] * values[index]
            else:
                weights[index] = floats(importance[column + 16 * group + index])
        scales[group] = fit_scale(values, weights, 16, 32, after(codes, 16 * group))


@step
def encode_q6_k(values: Any, importance: Any, blocks: Any) -> bool:
    """16 groups of 16, each with x = scale * a * (code - 32). A block is nibbles, top bits, each a, then the scale."""
    x, scales, codes, out = float_array(256), float_array(16), integer_array(256), integer_array(210)
    for row in range(0, len(values), LANES):
        for block in range(values.shape[1] // 256):
            if not load_block(values, row, 256 * block, 256, x):
                return False
            _fit_q6_groups(x, importance, 256 * block, codes, scales)
            peak = peak_of(scales, 16)
            empty = magnitude(peak) < NEGLIGIBLE
            gain = -128 / peak
            scale = where(empty, 0, 1 / gain)
            if not put_half(out, 208, scale):
                return False
            scale = from_half(to_half(scale))
            for group in range(16):
                a, at = nearest(gain * scales[group], -UNBOUNDED, 127), 16 * group
                out[192 + group] = truncate(a)
                _round_again(after(x, at), 16, scale * a, floats(0), 32, 63, after(codes, at))
            for half in range(2):
                put_fields(after(out, 64 * half), after(codes, 128 * half), 64, 0, 4)
                put_fields(after(out, 128 + 32 * half), after(codes, 128 * half), 32, 4, 2)
            for index in range(208):
                out[index] = where(empty, 0, out[index])
            store_block(out, 210, blocks, row, block)
    return True
