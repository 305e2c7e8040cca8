"""Q2_K, Q4_K and Q5_K: 256 values to a block, in groups with x = scale * a * code - shift * b.

The scale and the shift are the block's, in F16. Each group has its own small factors a and b.
"""

from typing import Any

from convlib.kernels.blocks import block_encoder, put_fields, put_half
from convlib.kernels.floats import from_half, to_half
from convlib.kernels.ggml.lines import THOROUGH, absolute, fit_factors, line_fitter, round_factors, squared
from convlib.kernels.ggml.search import add_squares, nearest_code, sum_of, weigh
from convlib.kernels.ggml.tuning import rolled
from convlib.kernels.jit import step
from convlib.kernels.lanes import (
    after,
    float_array,
    floats,
    integer_array,
    lesser,
    magnitude,
    negate,
    square_root,
    to_float,
    where,
)

# So many values are searched together. With their weights and levels, they fill half of a first-level cache.
BATCH = 64


def _fitter(bits: int) -> Any:
    """The step that fills the codes, each a and then each b, and returns the block's scale and shift."""
    size, top_factor, plain_loss = (16, 15, absolute) if bits == 2 else (32, 63, squared)
    groups, top = 256 // size, (1 << bits) - 1
    plain_trials = (-1.0, 0.1, 21) if bits == 4 else (-0.5, 0.1, 16)
    fit_plain = line_fitter(size, BATCH // size, top, plain_trials, plain_loss)
    fit_important = line_fitter(size, BATCH // size, top, THOROUGH, squared)

    @step
    def weigh_plainly(x: Any, weights: Any) -> None:
        for at in range(0, BATCH, size):
            typical = floats(0) if bits == 2 else square_root(add_squares(floats(0), after(x, at), size) / size)
            for index in range(at, at + size):
                weights[index] = typical + magnitude(x[index])

    @step
    def fit(x: Any, importance: Any, column: int, codes: Any, factors: Any) -> tuple[Any, Any]:
        weights, totals = float_array(BATCH), float_array(groups)
        scales, shifts, shift_factors = float_array(groups), float_array(groups), after(factors, groups)
        variance = add_squares(floats(0), x, 256) / (256 if bits == 2 else 128)
        for at in range(0, rolled(256), BATCH):
            values, group = after(x, at), at // size
            if importance is None:
                weigh_plainly(values, weights)
                fit_plain(values, weights, after(codes, at), after(scales, group), after(shifts, group))
            else:
                weigh(values, BATCH, importance, column + at, variance, weights)
                for index in range(BATCH // size):
                    totals[group + index] = sum_of(after(weights, size * index), size)
                fit_important(values, weights, after(codes, at), after(scales, group), after(shifts, group))
        for group in range(groups):
            shifts[group] = negate(shifts[group])
        if importance is None:
            scale = round_factors(scales, groups, top_factor, factors)
            return scale, round_factors(shifts, groups, top_factor, shift_factors)
        scale = fit_factors(scales, totals, groups, top_factor, factors)
        return scale, fit_factors(shifts, totals, groups, top_factor, shift_factors)

    return fit


@step
def _round_again(x: Any, size: int, scale: Any, shift: Any, factors: Any, top: int, found: Any, codes: Any) -> None:
    """Take each group's codes from its scale as stored. Where that is 0, those that the search found stay."""
    groups, scale, shift = 256 // size, from_half(to_half(scale)), from_half(to_half(shift))
    for group in range(groups):
        unit, lift = scale * to_float(factors[group]), shift * to_float(factors[groups + group])
        for index in range(size * group, size * (group + 1)):
            codes[index] = where(unit != 0, nearest_code((x[index] + lift) / unit, 0, top), found[index])


@step
def _put_factors(out: Any, factors: Any) -> None:
    """Pack 16 factors of 6 bits into 12 bytes, and leave in `factors` what a reader would find there."""
    for index in range(4):
        out[8 + index] = factors[4 + index] & 15 | (factors[12 + index] & 15) << 4
        for half in range(2):
            whole, split = 8 * half + index, 8 * half + 4 + index
            byte = out[4 * half + index] = factors[whole] | factors[split] >> 4 << 6 & 255
            factors[whole], factors[split] = byte & 63, factors[split] & 15 | byte >> 6 << 4


def nibble_encoder(bits: int) -> Any:
    """Q4_K or Q5_K. A block is the scale, the shift, each a and b, any fifth bits, then the nibbles."""
    fit, nibbles = _fitter(bits), 16 + 32 * (bits - 4)

    @step
    def encode_block(x: Any, importance: Any, column: int, out: Any) -> bool:
        found, codes, factors = integer_array(256), integer_array(256), integer_array(16)
        scale, shift = fit(x, importance, column, found, factors)
        # A negative factor wraps. ggml clamps it, but for Q4_K under an imatrix.
        if bits == 5 or importance is None:
            for index in range(16):
                factors[index] = lesser(factors[index], 63)
        _put_factors(after(out, 4), factors)
        _round_again(x, 32, scale, shift, factors, (1 << bits) - 1, found, codes)
        if bits == 5:
            put_fields(after(out, 16), codes, 32, 4, 1)
        for pair in range(4):
            put_fields(after(out, nibbles + 32 * pair), after(codes, 64 * pair), 32, 0, 4)
        return put_half(out, 0, scale) and put_half(out, 2, shift)

    return block_encoder(256, nibbles + 128, encode_block)


_fit_q2 = _fitter(2)


@step
def _q2_block(x: Any, importance: Any, column: int, out: Any) -> bool:
    """A block is each a and b, the codes, the scale, then the shift."""
    found, codes, factors = integer_array(256), integer_array(256), integer_array(32)
    scale, shift = _fit_q2(x, importance, column, found, factors)
    for group in range(16):
        byte = out[group] = (factors[group] | factors[16 + group] << 4) & 255
        factors[group], factors[16 + group] = byte & 15, byte >> 4
    _round_again(x, 16, scale, shift, factors, 3, found, codes)
    for half in range(2):
        put_fields(after(out, 16 + 32 * half), after(codes, 128 * half), 32, 0, 2)
    return put_half(out, 80, scale) and put_half(out, 82, shift)


encode_q2_k = block_encoder(256, 84, _q2_block)
