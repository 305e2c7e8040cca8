"""Q3_K and Q6_K: 256 values to a block, in groups of 16 with x = scale * a * (code - zero).

The scale is the block's, in F16. Each group has its own small factor a, with a sign.
"""

from typing import Any

from numba.cpython.unsafe.numbers import trailing_zeros

from convlib.kernels.blocks import block_encoder, put_fields, put_half
from convlib.kernels.floats import from_half, to_half
from convlib.kernels.ggml.search import (
    NEGLIGIBLE,
    UNBOUNDED,
    add_squares,
    fit_scale,
    level_of,
    nearest,
    nearest_code,
    peak_of,
    sum_of,
    weigh,
    weigh_by_squares,
)
from convlib.kernels.ggml.tuning import update
from convlib.kernels.jit import step
from convlib.kernels.lanes import (
    after,
    everywhere,
    float_array,
    floats,
    integer_array,
    magnitude,
    to_float,
    truncate,
    where,
)


@step
def _round_again(x: Any, scale: Any, factors: Any, zero: int, found: Any, codes: Any) -> None:
    """Take each group's codes from its scale as stored. Where that is 0, those that the search found stay."""
    scale = from_half(to_half(scale))
    for group in range(16):
        unit = scale * to_float(factors[group])
        for index in range(16 * group, 16 * group + 16):
            codes[index] = where(unit != 0, nearest_code(x[index] / unit, -zero, zero - 1), found[index])


@step
def _q6_block(x: Any, importance: Any, column: int, out: Any) -> bool:
    """A block is the nibbles, the top bits, each a, then the scale."""
    weights, scales, factors = float_array(16), float_array(16), after(out, 192)
    found, codes = integer_array(256), integer_array(256)
    for group in range(16):
        values = after(x, 16 * group)
        if importance is None:
            weigh_by_squares(values, 16, weights)
        else:
            for index in range(16):
                weights[index] = floats(importance[column + 16 * group + index])
        scales[group] = fit_scale(values, weights, 16, 32, after(found, 16 * group))
    peak = peak_of(scales, 16)
    empty = magnitude(peak) < NEGLIGIBLE
    gain = -128 / peak
    scale = where(empty, 0, 1 / gain)
    for group in range(16):
        factors[group] = truncate(nearest(gain * scales[group], -UNBOUNDED, 127))
    _round_again(x, scale, factors, 32, found, codes)
    for half in range(2):
        put_fields(after(out, 64 * half), after(codes, 128 * half), 64, 0, 4)
        put_fields(after(out, 128 + 32 * half), after(codes, 128 * half), 32, 4, 2)
    if not everywhere(magnitude(peak) > NEGLIGIBLE):
        for index in range(208):
            out[index] = where(empty, 0, out[index])
    return put_half(out, 208, scale)


@step
def _add_term(value: Any, level: Any, sign: int, sum_xl: Any, sum_ll: Any) -> tuple[Any, Any]:
    """A group's sums of x * l and of l * l, each weighted by x * x, with one value put in or taken out."""
    weight = value * value
    term_xl, term_ll = weight * value * level, weight * level * level
    return (sum_xl + term_xl, sum_ll + term_ll) if sign > 0 else (sum_xl - term_xl, sum_ll - term_ll)


@step
def _revise_level(value: Any, new: Any, levels: Any, index: int, sums_xl: Any, sums_ll: Any, group: int) -> None:
    """Take a new level where it brings the group's fit closer."""
    old, sum_xl, sum_ll = levels[index], sums_xl[group], sums_ll[group]
    new_xl, new_ll = _add_term(value, new, 1, *_add_term(value, old, -1, sum_xl, sum_ll))
    better = (new != old) & (new_ll > 0) & (new_xl * new_xl * sum_ll > sum_xl * sum_xl * new_ll)
    update(levels, index, better, new)
    update(sums_xl, group, better, new_xl)
    update(sums_ll, group, better, new_ll)


@step
def _settle_levels(x: Any, levels: Any, sums_xl: Any, sums_ll: Any) -> None:
    """Round each value again, against the fit of the rest of its group, up to five times over.

    A value waits for the one before it, so the groups take turns. Sets of groups are masks of 16 bits.
    """
    proposals = float_array(16)
    # A group that had no proposal in this half round or the last has settled.
    recent = earlier = 0xFFFF
    for half in range(10):
        unsettled, earlier, recent = recent | earlier, recent, 0
        for place in range(8 * (half % 2), 8 * (half % 2) + 8):
            waiting, proposing = unsettled, 0
            while waiting:
                group, waiting = trailing_zeros(waiting), waiting & waiting - 1
                value, old = x[16 * group + place], levels[16 * group + place]
                rest_xl, rest_ll = _add_term(value, old, -1, sums_xl[group], sums_ll[group])
                new = proposals[group] = where(rest_xl > 0, nearest(value * rest_ll / rest_xl, -4, 3), old)
                proposing |= (not everywhere(new == old)) << group
            recent |= proposing
            while proposing:
                group, proposing = trailing_zeros(proposing), proposing & proposing - 1
                index = 16 * group + place
                _revise_level(x[index], proposals[group], levels, index, sums_xl, sums_ll, group)


@step
def _fit_q3_plain(x: Any, codes: Any, factors: Any) -> Any:
    """Fill the codes and each a + 32, and return the block's scale."""
    levels, peaks, sums_xl, sums_ll = float_array(256), float_array(16), float_array(16), float_array(16)
    for group in range(16):
        peaks[group] = peak_of(after(x, 16 * group), 16)
        gain, sum_xl, sum_ll = -4 / peaks[group], floats(0), floats(0)
        for index in range(16 * group, 16 * group + 16):
            level = levels[index] = level_of(gain * x[index], 4)
            sum_xl, sum_ll = _add_term(x[index], level, 1, sum_xl, sum_ll)
        sums_xl[group], sums_ll[group] = sum_xl, sum_ll
    _settle_levels(x, levels, sums_xl, sums_ll)

    scales = float_array(16)
    for group in range(16):
        empty = magnitude(peaks[group]) < NEGLIGIBLE
        scales[group] = where(empty, 0, where(sums_ll[group] > 0, sums_xl[group] / sums_ll[group], 0))
        for index in range(16 * group, 16 * group + 16):
            codes[index] = where(empty, 0, truncate(levels[index]) + 4)
    peak = peak_of(scales, 16)
    gain = -32 / peak
    for group in range(16):
        factors[group] = where(peak != 0, nearest_code(gain * scales[group], -32, 31), 0)
    return where(peak != 0, 1 / gain, 0)


@step
def _fit_q3_important(x: Any, importance: Any, column: int, codes: Any, factors: Any) -> Any:
    """As `_fit_q3_plain`, under an importance matrix."""
    weights, scales, totals = float_array(16), float_array(16), float_array(16)
    variance = add_squares(floats(0), x, 256) / 128
    for group in range(16):
        values = after(x, 16 * group)
        weigh(values, 16, importance, column + 16 * group, variance, weights)
        totals[group] = sum_of(weights, 16)
        scales[group] = fit_scale(values, weights, 16, 4, after(codes, 16 * group))
    return fit_scale(scales, totals, 16, 32, factors)


@step
def _q3_block(x: Any, importance: Any, column: int, out: Any) -> bool:
    """A block is the top bits, the low bits, the nibbles and top bits of each a + 32, then the scale."""
    found, codes, factors = integer_array(256), integer_array(256), integer_array(16)
    if importance is None:
        scale = _fit_q3_plain(x, found, factors)
    else:
        scale = _fit_q3_important(x, importance, column, found, factors)
    put_fields(after(out, 96), factors, 8, 0, 4)
    put_fields(after(out, 104), factors, 4, 4, 2)
    for group in range(16):
        factors[group] = factors[group] - 32
    _round_again(x, scale, factors, 4, found, codes)
    put_fields(out, codes, 32, 2, 1)
    for half in range(2):
        put_fields(after(out, 32 + 32 * half), after(codes, 128 * half), 32, 0, 2)
    return put_half(out, 108, scale)


encode_q6_k = block_encoder(256, 210, _q6_block)
encode_q3_k = block_encoder(256, 110, _q3_block)
