"""IQ4_NL and IQ4_XS: groups of 32 with x = scale * level, where the 16 levels lie closer together near zero."""

from itertools import pairwise
from typing import Any

from gguf.quants import IQ4_NL

from convlib.kernels.blocks import block_encoder, put_fields, put_half
from convlib.kernels.ggml.search import NEGLIGIBLE, add_squares, nearest_code, peak_of, weigh, weigh_by_squares
from convlib.kernels.jit import step
from convlib.kernels.lanes import (
    after,
    float_array,
    floats,
    integer_array,
    magnitude,
    negate,
    to_float,
    truncate,
    where,
)

LEVELS = tuple(map(float, IQ4_NL.kvalues))
MIDPOINTS = tuple((below + above) / 2 for below, above in pairwise(LEVELS))


@step
def _level(value: Any) -> Any:
    level = floats(LEVELS[15])
    for index in range(14, -1, -1):
        level = where(value < MIDPOINTS[index], LEVELS[index], level)
    return level


@step
def _code(value: Any) -> Any:
    level = floats(15)
    for index in range(14, -1, -1):
        level = where(value < MIDPOINTS[index], index, level)
    return truncate(level)


@step
def _moments(x: Any, weights: Any, gain: Any) -> tuple[Any, Any]:
    """With the levels l nearest to gain * x: the weighted sums of x * l and of l * l."""
    sum_xl, sum_ll = floats(0), floats(0)
    for index in range(32):
        level = _level(gain * x[index])
        weighted = weights[index] * level
        sum_xl += weighted * x[index]
        sum_ll += weighted * level
    return sum_xl, sum_ll


@step
def _fit_group(x: Any, importance: Any, column: int, variance: Any) -> Any:
    """The scale with the least weighted error, among those that put the peak near either end of the levels."""
    weights, peak = float_array(32), peak_of(x, 32)
    if importance is None:
        weigh_by_squares(x, 32, weights)
    else:
        weigh(x, 32, importance, column, variance, weights)
    sum_xl, sum_ll = _moments(x, weights, 1 / (peak / -LEVELS[0]))
    scale = where(sum_ll > 0, sum_xl / sum_ll, 0)
    best = scale * sum_xl
    for trial in range(-7, 8):
        sum_xl, sum_ll = _moments(x, weights, (LEVELS[0] + trial) / peak)
        better = (sum_ll > 0) & (sum_xl * sum_xl > best * sum_ll)
        scale = where(better, sum_xl / sum_ll, scale)
        best = where(better, scale * sum_xl, best)
    return where(magnitude(peak) < NEGLIGIBLE, 0, scale)


@step
def _inverse(scale: Any) -> Any:
    return where(scale != 0, 1 / scale, 0)


@step
def _put_codes(out: Any, x: Any, scale: Any) -> None:
    codes, gain = integer_array(32), _inverse(scale)
    for index in range(32):
        codes[index] = _code(gain * x[index])
    put_fields(out, codes, 16, 0, 4)


@step
def _nl_block(x: Any, importance: Any, column: int, out: Any) -> bool:
    """A block is one group: its scale, then the nibbles."""
    scale = _fit_group(x, importance, column, add_squares(floats(0), x, 32) / 16)
    _put_codes(after(out, 2), x, scale)
    return put_half(out, 0, scale)


@step
def _xs_block(x: Any, importance: Any, column: int, out: Any) -> bool:
    """A block is a scale, the top bits and nibbles of 8 groups' factors of it, then the groups' nibbles."""
    scales, factors = float_array(8), integer_array(8)
    variance = add_squares(floats(0), x, 256) / 128
    for group in range(8):
        scales[group] = _fit_group(after(x, 32 * group), importance, column + 32 * group, variance)
    scale = negate(peak_of(scales, 8)) / 32
    for group in range(8):
        factors[group] = nearest_code(_inverse(scale) * scales[group], -32, 31)
        _put_codes(after(out, 8 + 16 * group), after(x, 32 * group), scale * to_float(factors[group] - 32))
    for byte in range(2):
        put_fields(after(out, 2 + byte), after(factors, 4 * byte), 1, 4, 2)
    for byte in range(4):
        put_fields(after(out, 4 + byte), after(factors, 2 * byte), 1, 0, 4)
    return put_half(out, 0, scale)


encode_iq4_nl = block_encoder(32, 18, _nl_block)
encode_iq4_xs = block_encoder(256, 136, _xs_block)
