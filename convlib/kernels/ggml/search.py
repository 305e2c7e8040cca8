"""The searches for the scale that gives a group of values the least weighted squared error.

The order of every operation is ggml's, since another order changes a few blocks in a hundred.
"""

from typing import Any

from convlib.kernels.ggml.tuning import rolled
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
    where,
)

# A group whose values are all smaller is stored as zeros.
NEGLIGIBLE = 1e-15
# Adding 1.5 * 2^23 leaves no bits for a fraction. That rounds whatever lies within 2^22 of zero.
ROUNDER, UNBOUNDED = 3 << 22, 1 << 22
MANTISSA, TWO_TO_23 = 0x007FFFFF, 0x4B000000


@step
def nearest(value: Any, lowest: int, highest: int) -> Any:
    """Round to a whole number, ties to even, and clamp.

    Like ggml, this reads the mantissa of a sum. So NaN gives 0, and values past 2^22 wrap as they do there.
    """
    shifted = from_bits(to_bits(value + ROUNDER) & MANTISSA | TWO_TO_23)
    return lesser(greater(shifted, ROUNDER + lowest), ROUNDER + highest) - ROUNDER


@step
def nearest_code(value: Any, lowest: int, highest: int) -> Any:
    """As `nearest`, but an integer that counts from `lowest`."""
    code = (to_bits(value + ROUNDER) & MANTISSA) - (UNBOUNDED + lowest)
    return lesser(greater(code, 0), highest - lowest)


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
def sum_of(x: Any, size: int) -> Any:
    total = floats(0)
    for index in range(size):
        total += x[index]
    return total


@step
def weigh(x: Any, size: int, importance: Any, column: int, variance: Any, weights: Any) -> None:
    """The weights of values: their columns' importance, and more for the larger values."""
    for index in range(size):
        weights[index] = importance[column + index] * square_root(variance + x[index] * x[index])


@step
def weigh_by_squares(x: Any, size: int, weights: Any) -> None:
    for index in range(size):
        weights[index] = x[index] * x[index]


@step
def at_most(value: Any, limit: int) -> Any:
    """`lesser`, for a positive limit. Floats sort as their bits do, and more of the CPU's units compare integers."""
    return from_bits(lesser(to_bits(value), to_bits(floats(limit))))


@step
def level_of(value: Any, zero: int) -> Any:
    """`nearest`, for a value that was scaled by its group's peak. None is large, so plain rounding agrees."""
    return at_most(greater(round_even(value), -zero), zero - 1)


@step
def _moments(x: Any, weights: Any, weighted: Any, size: int, gain: Any, zero: int) -> tuple[Any, Any]:
    """With levels l = gain * x: the weighted sums of x * l and of l * l."""
    sum_xl, sum_ll = floats(0), floats(0)
    for index in range(size):
        level = level_of(gain * x[index], zero)
        sum_xl += weighted[index] * level
        sum_ll += weights[index] * level * level
    return sum_xl, sum_ll


@step
def fit_scale(x: Any, weights: Any, size: int, zero: int, codes: Any) -> Any:
    """Fit x = scale * (code - zero), with codes below twice `zero`. Fills the codes and returns the scale."""
    peak, weighted = peak_of(x, size), float_array(32)
    for index in range(size):
        weighted[index] = weights[index] * x[index]
    # All the sums come first, so that none waits for a division or a comparison.
    gains, sums_xl, sums_ll = float_array(19), float_array(19), float_array(19)
    for trial in range(19):
        gains[trial] = (-zero - 0.1 * floats(trial - 9)) / peak
    for trial in range(rolled(19)):
        sums_xl[trial], sums_ll[trial] = _moments(x, weights, weighted, size, gains[trial], zero)
    best_gain, scale = gains[9], where(sums_ll[9] != 0, sums_xl[9] / sums_ll[9], 0)
    best = scale * sums_xl[9]
    for trial in range(rolled(19)):
        if trial == 9:
            continue
        gain, sum_xl, sum_ll = gains[trial], sums_xl[trial], sums_ll[trial]
        better = (sum_ll > 0) & (sum_xl * sum_xl > best * sum_ll)
        best_gain = where(better, gain, best_gain)
        scale = where(better, sum_xl / sum_ll, scale)
        best = where(better, scale * sum_xl, best)
    empty = magnitude(peak) < NEGLIGIBLE
    for index in range(size):
        codes[index] = where(empty, 0, nearest_code(best_gain * x[index], -zero, zero - 1))
    return where(empty, 0, scale)
