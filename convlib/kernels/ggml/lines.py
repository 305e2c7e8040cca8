"""The searches of the types with an offset: a line through each group, then the groups' factors of a block's scales.

The order of every operation is ggml's.
"""

from math import inf
from typing import Any

from convlib.kernels.ggml.search import NEGLIGIBLE, UNBOUNDED, at_most, nearest, nearest_code, range_of
from convlib.kernels.ggml.tuning import rolled, update
from convlib.kernels.jit import step
from convlib.kernels.lanes import (
    after,
    everywhere,
    float_array,
    floats,
    from_bits,
    greater,
    lesser,
    magnitude,
    round_even,
    to_bits,
    to_float,
    truncate,
    where,
)

# The trials of `line_fitter` under an importance matrix.
THOROUGH = (-0.9, 0.05, 37)


@step
def squared(miss: Any) -> Any:
    return miss * miss


@step
def absolute(miss: Any) -> Any:
    return magnitude(miss)


@step
def _rounded(value: Any, lowest: int, highest: int) -> Any:
    """`nearest`, for a value that is in range."""
    return round_even(value)


@step
def _clamped(value: Any, lowest: int, highest: int) -> Any:
    """`nearest` from 0 up, for a value that does not wrap."""
    return at_most(from_bits(greater(to_bits(round_even(value)), 0)), highest)


@step
def _fill_gains(
    lows: Any, highs: Any, origins: Any, groups: int, spread: Any, top: int, gains: Any
) -> tuple[bool, bool]:
    """Put each group's highest value at the level `spread`. Tells if all levels are in range, and if any wraps."""
    lowest, reach = floats(0), floats(0)
    for group in range(rolled(groups)):
        gain = gains[group] = spread / (highs[group] - origins[group])
        level = gain * (lows[group] - origins[group])
        lowest = lesser(where(gain > 0, level, -1), lowest)
        reach += magnitude(level)
    return everywhere((lowest > -0.5) & (spread < top + 0.49)), not everywhere(reach < UNBOUNDED // 2)


@step
def _level_sums(
    x: Any, weights: Any, levels: Any, at: int, size: int, gain: Any, origin: Any, top: int, rounding: Any
) -> tuple[Any, Any, Any]:
    """Fill a group's levels l from gain * (x - origin). Returns the weighted sums of l, of l * l and of x * l."""
    sum_l, sum_ll, sum_xl = floats(0), floats(0), floats(0)
    for index in range(at, at + size):
        level = levels[index] = rounding(gain * (x[index] - origin), 0, top)
        weighted = weights[index] * level
        sum_l += weighted
        sum_ll += weighted * level
        sum_xl += weighted * x[index]
    return sum_l, sum_ll, sum_xl


@step
def _best_line(sum_w: Any, sum_x: Any, sum_l: Any, sum_ll: Any, sum_xl: Any) -> tuple[Any, Any, Any]:
    """The determinant, slope and intercept of least squares, with no intercept above 0."""
    determinant = sum_w * sum_ll - sum_l * sum_l
    intercept = (sum_ll * sum_x - sum_l * sum_xl) / determinant
    slope = where(intercept > 0, sum_xl, sum_w * sum_xl - sum_x * sum_l) / where(intercept > 0, sum_ll, determinant)
    return determinant, slope, where(intercept > 0, 0, intercept)


@step
def _line_error(x: Any, weights: Any, levels: Any, at: int, size: int, scale: Any, offset: Any, loss: Any) -> Any:
    error = floats(0)
    for index in range(at, at + size):
        error += weights[index] * loss(scale * levels[index] + offset - x[index])
    return error


def line_fitter(size: int, groups: int, top: int, trials: tuple[float, float, int], loss: Any) -> Any:
    """The step that fits groups of values as x = scale * code + offset, with codes up to `top` and no offset above 0.

    Each trial spreads a group over a little more or less than `top` codes, and takes the least-squares line.
    `trials` gives the first excess, its increase and the count. A trial starts from the best offset so far, and so
    waits for the one before it. Meanwhile the other groups have their turn.
    """
    first, increase, count = trials
    total = size * groups

    @step
    def fit_lines(x: Any, weights: Any, codes: Any, scales: Any, offsets: Any) -> None:
        levels, lows, highs = float_array(total), float_array(groups), float_array(groups)
        sums_w, sums_x, least = float_array(groups), float_array(groups), float_array(groups)
        gains, slopes, intercepts = float_array(groups), float_array(groups), float_array(groups)
        determinants, best_gains, best_origins = float_array(groups), float_array(groups), float_array(groups)
        for group in range(rolled(groups)):
            at = size * group
            low, high = range_of(after(x, at), size)
            offset = where(low > 0, 0, low)
            # A flat group has an infinite gain, which gives the scale 0 and the codes 0. No trial improves on that.
            gain = top / (high - offset)
            sum_w, sum_x = floats(-0.0), floats(-0.0)
            for index in range(at, at + size):
                sum_w += weights[index]
                sum_x += weights[index] * x[index]
                levels[index] = nearest(gain * (x[index] - offset), 0, top)
            least[group] = _line_error(x, weights, levels, at, size, 1 / gain, offset, loss)
            lows[group], highs[group], sums_w[group], sums_x[group] = low, high, sum_w, sum_x
            scales[group], offsets[group], best_gains[group], best_origins[group] = 1 / gain, offset, gain, offset

        for trial in range(rolled(count)):
            spread = first + increase * floats(trial) + top
            in_range, may_wrap = _fill_gains(lows, highs, offsets, groups, spread, top, gains)
            for group in range(rolled(groups)):
                at, gain, origin = size * group, gains[group], offsets[group]
                if may_wrap:
                    sums = _level_sums(x, weights, levels, at, size, gain, origin, top, nearest)
                elif in_range:
                    sums = _level_sums(x, weights, levels, at, size, gain, origin, top, _rounded)
                else:
                    sums = _level_sums(x, weights, levels, at, size, gain, origin, top, _clamped)
                determinants[group], slopes[group], intercepts[group] = _best_line(sums_w[group], sums_x[group], *sums)
            for group in range(rolled(groups)):
                error = _line_error(x, weights, levels, size * group, size, slopes[group], intercepts[group], loss)
                better = where(determinants[group] > 0, error, inf) < least[group]
                update(least, group, better, error)
                update(best_gains, group, better, gains[group])
                update(best_origins, group, better, offsets[group])
                update(scales, group, better, slopes[group])
                update(offsets, group, better, intercepts[group])

        for group in range(rolled(groups)):
            for index in range(size * group, size * (group + 1)):
                codes[index] = nearest_code(best_gains[group] * (x[index] - best_origins[group]), 0, top)

    return fit_lines


@step
def round_factors(x: Any, count: int, top: int, codes: Any) -> Any:
    """Fit up to 16 values as x = scale * code, the largest at `top`. Fills the codes and returns the scale."""
    largest = greater(range_of(x, count)[1], 0)
    gain = where(largest > 0, top / largest, 0)
    for index in range(count):
        codes[index] = truncate(nearest(gain * x[index], -UNBOUNDED, UNBOUNDED)) & 255
    return largest / top


@step
def _as_byte(level: Any) -> Any:
    # ggml keeps these codes in unsigned bytes, where a negative one wraps.
    return to_float(truncate(level) & 255)


@step
def fit_factors(x: Any, weights: Any, count: int, top: int, codes: Any) -> Any:
    """As `round_factors`, with a search for the least weighted error."""
    largest = range_of(x, count)[1]
    best_gain, least = top / largest, floats(0)
    for index in range(count):
        miss = x[index] - 1 / best_gain * _as_byte(nearest(best_gain * x[index], -UNBOUNDED, UNBOUNDED))
        least += weights[index] * miss * miss
    for trial in range(-4, rolled(5)):
        if trial == 0:
            continue
        gain, error = (0.1 * floats(trial) + top) / largest, floats(0)
        for index in range(count):
            miss = x[index] - 1 / gain * nearest(gain * x[index], -UNBOUNDED, top)
            error += weights[index] * miss * miss
        best_gain, least = where(error < least, gain, best_gain), lesser(error, least)

    levels, sum_xl, sum_ll = float_array(16), floats(0), floats(0)
    for index in range(count):
        level = nearest(best_gain * x[index], -UNBOUNDED, top)
        levels[index] = _as_byte(level)
        sum_xl += weights[index] * x[index] * level
        sum_ll += weights[index] * level * level
    # Round each value again, against the fit of the others. Lanes that have settled stay as they are.
    for _ in range(5):
        settled = True
        for index in range(rolled(count)):
            value, weight, old = x[index], weights[index], levels[index]
            rest_xl, rest_ll = sum_xl - weight * value * old, sum_ll - weight * old * old
            new = nearest(value * rest_ll / rest_xl, -UNBOUNDED, top)
            new_xl, new_ll = rest_xl + weight * value * new, rest_ll + weight * new * new
            closer = new_xl * new_xl * sum_ll > sum_xl * sum_xl * new_ll
            better = (rest_xl > 0) & (rest_ll > 0) & (new != old) & closer
            update(levels, index, better, _as_byte(new))
            sum_xl, sum_ll = where(better, new_xl, sum_xl), where(better, new_ll, sum_ll)
            settled &= everywhere(where(better, new, old) == old)
        if settled:
            break

    empty = largest < NEGLIGIBLE
    for index in range(count):
        codes[index] = where(empty, 0, truncate(levels[index]))
    return where(empty, 0, where(sum_ll > 0, sum_xl / sum_ll, 0))
