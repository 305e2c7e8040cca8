"""Readying a block for the search: its size, the weight of each value, and its signs."""

from math import inf
from typing import Any

from convlib.kernels.codebooks.layouts import BLOCK
from convlib.kernels.jit import step
from convlib.kernels.lanes import floats, greater, integers, lesser, magnitude, negate, square_root, where

# Dividing by this does not overflow, and whatever is smaller is far below the least F16 scale.
_TINY = 1e-30
# The least share of the greatest importance. A column that calibration never reached is still encoded with care.
_LEAST_IMPORTANCE = 1e-12


@step
def normalize(x: Any) -> tuple[Any, Any]:
    """Divide a block by its peak, so that no sum overflows or vanishes. Returns the peak and the new mean square."""
    peak, total = floats(_TINY), floats(0)
    for index in range(BLOCK):
        peak = greater(magnitude(x[index]), peak)
    gain = 1 / peak
    for index in range(BLOCK):
        x[index] = x[index] * gain
        total += x[index] * x[index]
    # Only a block of zeros has a total below 1.
    return peak, greater(total, 1) / BLOCK


@step
def weigh_by_size(x: Any, floor: Any, weights: Any) -> None:
    """ggml adds a lower floor or none. This one brings the plain squared error down as well."""
    for index in range(BLOCK):
        weights[index] = x[index] * x[index] + floor


@step
def weigh_by_importance(x: Any, importance: Any, column: int, floor: Any, weights: Any) -> None:
    """ggml's own weights, in units of the block's greatest importance."""
    greatest = _TINY
    for index in range(BLOCK):
        greatest = max(greatest, importance[column + index])
    gain = 1 / greatest
    for index in range(BLOCK):
        share = max(_LEAST_IMPORTANCE, importance[column + index] * gain)
        weights[index] = square_root(x[index] * x[index] + floor) * share


@step
def take_signs(x: Any, weights: Any, mean_square: Any, parity: bool) -> Any:
    """Leave the magnitudes of 8 values, and return their signs as bits.

    Where parity demands it, the value that costs least gets the wrong sign, and is left negative.
    """
    signs, odd = integers(0), integers(0)
    for index in range(8):
        negative = where(x[index] < 0, integers(1), 0)
        signs |= negative << index
        odd = odd ^ negative
        x[index] = magnitude(x[index])
    if not parity:
        return signs
    # A wrong sign adds the value's square and twice its product with the lowest level, which is about this.
    twice_lowest = 0.5 * square_root(mean_square)
    least, wrong = floats(inf), integers(0)
    for index in range(8):
        cost = weights[index] * x[index] * (x[index] + twice_lowest)
        wrong = where(cost < least, odd << index, wrong)
        least = lesser(cost, least)
    for index in range(8):
        x[index] = where(wrong == 1 << index, negate(x[index]), x[index])
    return signs ^ wrong
