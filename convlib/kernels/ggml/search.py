"""The searches for the scale that gives a group of values the least weighted squared error.

The order of every operation is ggml's, since another order changes a few blocks in a hundred.
"""

from typing import Any

from convlib.kernels.jit import step
from convlib.kernels.lanes import (
    float_array,
    floats,
    from_bits,
    greater,
    lesser,
    magnitude,
    round_even,
    square_root,
    to_bits,
    to_float,
    truncate,
    where,
)

# A group whose values are all smaller is stored as zeros.
NEGLIGIBLE = 1e-15
# Adding 1.5 * 2^23 leaves no bits for a fraction. That rounds whatever lies within 2^22 of zero.
ROUNDER, UNBOUNDED = 3 << 22, 1 << 22
MANTISSA, TWO_TO_23 = 0x007FFFFF, 0x4B000000
# The trials of `fit_line` under an importance matrix.
THOROUGH = (-0.9, 0.05, 37)


@step
def nearest(value: Any, lowest: int, highest: int) -> Any:
    """Round to a whole number, ties to even, and clamp.

    Like ggml, this reads the mantissa of a sum. So NaN gives 0, and values past 2^22 wrap as they do there.
    """
    shifted = from_bits(to_bits(value + ROUNDER) & MANTISSA | TWO_TO_23)
    return lesser(greater(shifted, ROUNDER + lowest), ROUNDER + highest) - ROUNDER


@step
def peak_of(x: Any, size: int) -> Any:
    """The first value of the largest magnitude, with its sign."""
    peak, largest = floats(0), floats(0)
    for index in range(size):
        peak = where(magnitude(x[index]) > largest, x[index], peak)
        largest = greater(magnitude(x[index]), largest)
    return peak


@step
def range_of(x: Any, size: int) -> tuple[Any, Any]:
    low, high = x[0], x[0]
    for index in range(size):
        low, high = lesser(x[index], low), greater(x[index], high)
    return low, high


@step
def add_squares(total: Any, x: Any, size: int) -> Any:
    for index in range(size):
        total += x[index] * x[index]
    return total


@step
def weigh(x: Any, importance: Any, column: int, variance: Any, weights: Any) -> None:
    """The weights of 32 values: their columns' importance, and more for the larger values."""
    for index in range(32):
        weights[index] = importance[column + index] * square_root(variance + x[index] * x[index])


@step
def _moments(x: Any, weights: Any, size: int, gain: Any, zero: int) -> tuple[Any, Any]:
    """With codes l = gain * x: the weighted sums of x * l and of l * l."""
    sum_xl, sum_ll = floats(0), floats(0)
    for index in range(size):
        # The gain comes from the peak, so no product is large, and plain rounding agrees with `nearest`.
        code = lesser(greater(round_even(gain * x[index]), -zero), zero - 1)
        sum_xl += weights[index] * x[index] * code
        sum_ll += weights[index] * code * code
    return sum_xl, sum_ll


@step
def fit_scale(x: Any, weights: Any, size: int, zero: int, codes: Any) -> Any:
    """Fit x = scale * (code - zero), with codes below twice `zero`. Fills the codes and returns the scale."""
    peak = peak_of(x, size)
    best_gain = -zero / peak
    sum_xl, sum_ll = _moments(x, weights, size, best_gain, zero)
    scale = where(sum_ll != 0, sum_xl / sum_ll, 0)
    best = scale * sum_xl
    for trial in range(-9, 10):
        if trial == 0:
            continue
        gain = (-zero - 0.1 * floats(trial)) / peak
        sum_xl, sum_ll = _moments(x, weights, size, gain, zero)
        better = (sum_ll > 0) & (sum_xl * sum_xl > best * sum_ll)
        best_gain = where(better, gain, best_gain)
        scale = where(better, sum_xl / sum_ll, scale)
        best = where(better, scale * sum_xl, best)
    empty = magnitude(peak) < NEGLIGIBLE
    for index in range(size):
        codes[index] = where(empty, 0, truncate(nearest(best_gain * x[index], -zero, zero - 1)) + zero)
    return where(empty, 0, scale)


@step
def _line_error(x: Any, weights: Any, levels: Any, scale: Any, offset: Any) -> Any:
    error = floats(0)
    for index in range(32):
        miss = scale * levels[index] + offset - x[index]
        error += weights[index] * (miss * miss)
    return error


@step
def fit_line(x: Any, weights: Any, top: int, trials: tuple[float, float, int], codes: Any) -> tuple[Any, Any]:
    """Fit 32 values as x = scale * code + offset, with codes up to `top` and no offset above 0.

    Each trial spreads the values over a little more or less than `top` codes, and takes the least-squares line.
    `trials` gives the first excess, its increase and the count. Fills the codes, and returns scale and offset.
    """
    levels = float_array(32)
    low, high = range_of(x, 32)
    offset = where(low > 0, 0, low)
    # A flat group has an infinite gain, which gives the scale 0 and the codes 0. No trial improves on that.
    best_gain, best_origin = top / (high - offset), offset
    scale = 1 / best_gain
    sum_w, sum_x = floats(-0.0), floats(-0.0)
    for index in range(32):
        sum_w += weights[index]
        sum_x += weights[index] * x[index]
        levels[index] = nearest(best_gain * (x[index] - offset), 0, top)
    least = _line_error(x, weights, levels, scale, offset)

    first, increase, count = trials
    for trial in range(count):
        gain = (first + increase * floats(trial) + top) / (high - offset)
        sum_l, sum_ll, sum_xl = floats(0), floats(0), floats(0)
        for index in range(32):
            level = levels[index] = nearest(gain * (x[index] - offset), 0, top)
            weighted = weights[index] * level
            sum_l += weighted
            sum_ll += weighted * level
            sum_xl += weighted * x[index]
        determinant = sum_w * sum_ll - sum_l * sum_l
        intercept = (sum_ll * sum_x - sum_l * sum_xl) / determinant
        slope = where(intercept > 0, sum_xl, sum_w * sum_xl - sum_x * sum_l) / where(intercept > 0, sum_ll, determinant)
        intercept = where(intercept > 0, 0, intercept)
        error = _line_error(x, weights, levels, slope, intercept)
        better = (determinant > 0) & (error < least)
        best_gain, best_origin = where(better, gain, best_gain), where(better, offset, best_origin)
        least = where(better, error, least)
        # The next trial starts from this offset, so trials cannot run side by side.
        scale, offset = where(better, slope, scale), where(better, intercept, offset)

    for index in range(32):
        codes[index] = truncate(nearest(best_gain * (x[index] - best_origin), 0, top))
    return scale, offset


@step
def round_factors(x: Any, codes: Any) -> Any:
    """Fit 8 values as x = scale * code, with the largest at code 63. Fills the codes and returns the scale."""
    largest = greater(range_of(x, 8)[1], 0)
    gain = where(largest > 0, 63 / largest, 0)
    for index in range(8):
        codes[index] = lesser(truncate(nearest(gain * x[index], -UNBOUNDED, UNBOUNDED)) & 255, 63)
    return largest / 63


@step
def _as_byte(level: Any) -> Any:
    # ggml keeps these codes in unsigned bytes, where a negative one wraps.
    return to_float(truncate(level) & 255)


@step
def fit_factors(x: Any, weights: Any, codes: Any) -> Any:
    """As `round_factors`, with a search for the least weighted error."""
    largest = range_of(x, 8)[1]
    best_gain, least = 63 / largest, floats(0)
    for index in range(8):
        miss = x[index] - 1 / best_gain * _as_byte(nearest(best_gain * x[index], -UNBOUNDED, UNBOUNDED))
        least += weights[index] * miss * miss
    for trial in (-4, -3, -2, -1, 1, 2, 3, 4):
        gain, error = (0.1 * floats(trial) + 63) / largest, floats(0)
        for index in range(8):
            miss = x[index] - 1 / gain * nearest(gain * x[index], -UNBOUNDED, 63)
            error += weights[index] * miss * miss
        best_gain, least = where(error < least, gain, best_gain), lesser(error, least)

    levels, sum_xl, sum_ll = float_array(8), floats(0), floats(0)
    for index in range(8):
        level = nearest(best_gain * x[index], -UNBOUNDED, 63)
        levels[index] = _as_byte(level)
        sum_xl += weights[index] * x[index] * level
        sum_ll += weights[index] * level * level
    # Round each value again, against the fit of the other seven. Lanes that have settled stay as they are.
    for _ in range(5):
        for index in range(8):
            value, weight, old = x[index], weights[index], levels[index]
            rest_xl, rest_ll = sum_xl - weight * value * old, sum_ll - weight * old * old
            new = nearest(value * rest_ll / rest_xl, -UNBOUNDED, 63)
            new_xl, new_ll = rest_xl + weight * value * new, rest_ll + weight * new * new
            closer = new_xl * new_xl * sum_ll > sum_xl * sum_xl * new_ll
            better = (rest_xl > 0) & (rest_ll > 0) & (new != old) & closer
            levels[index] = where(better, _as_byte(new), old)
            sum_xl, sum_ll = where(better, new_xl, sum_xl), where(better, new_ll, sum_ll)

    empty = largest < NEGLIGIBLE
    for index in range(8):
        codes[index] = where(empty, 0, truncate(levels[index]))
    return where(empty, 0, where(sum_ll > 0, sum_xl / sum_ll, 0))
