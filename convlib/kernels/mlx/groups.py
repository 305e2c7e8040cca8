"""Batches of 16 groups. Weights lie along the lanes; what a group has only one of, such as its scale, has one lane."""

from math import inf
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from convlib.kernels.floats import load_lanes
from convlib.kernels.jit import step
from convlib.kernels.lanes import FLOATS, INTEGERS, LANES, after, everywhere, floats, greater, lesser, magnitude

LARGEST_GROUP = 128
FINE, NOT_FINITE, TOO_LARGE = range(3)
"""What an encoder returns."""

_TREE = 2 * LANES - 1
BATCH = LARGEST_GROUP + 2 * _TREE
"""The length of an array of lanes for `read_batch`: the weights, then room to find their extremes."""


@intrinsic
def lane(typing: Any, lanes: Any, index: Any) -> Any:
    return lanes.element(lanes, types.intp), lambda context, builder, signature, values: builder.extract_element(
        *values
    )


def _every_other(first: int) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.shuffle_vector(*values, ir.Constant(INTEGERS.llvm, list(range(first, 2 * LANES, 2))))

    return intrinsic(lambda typing, left, right: (FLOATS(FLOATS, FLOATS), lower))


_evens, _odds = _every_other(0), _every_other(1)


@step
def all_finite(values: Any) -> bool:
    return everywhere(magnitude(values) < inf)


@step
def read_batch(values: Any, start: int, count: int, size: int, weights: Any) -> tuple[Any, Any, bool]:
    """Widen `count` groups into `weights`. Returns the least and greatest of each, and whether all are finite."""
    lows, highs = after(weights, LARGEST_GROUP), after(weights, LARGEST_GROUP + _TREE)
    runs = size // LANES
    zeros = floats(0)
    for group in range(count):
        low, high, zero = floats(inf), floats(-inf), floats(0)
        for run in range(group * runs, (group + 1) * runs):
            weights[run] = x = load_lanes(values, start + run * LANES)
            # Comparisons skip NaN, but this product keeps it, and turns infinity into it.
            low, high, zero = lesser(x, low), greater(x, high), zero + x * 0
        lows[group], highs[group], zeros = low, high, zeros + zero
    # Halve the lanes of each group, pair by pair, until one entry holds a lane of them all.
    for pair in range(LANES - 1):
        left, right = lows[2 * pair], lows[2 * pair + 1]
        lows[LANES + pair] = lesser(_evens(left, right), _odds(left, right))
        left, right = highs[2 * pair], highs[2 * pair + 1]
        highs[LANES + pair] = greater(_evens(left, right), _odds(left, right))
    return lows[_TREE - 1], highs[_TREE - 1], all_finite(zeros)
