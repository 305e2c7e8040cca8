"""`weight + scale * (left @ right)`, four rows and one run of lanes at a time, with the sums held in registers.

Each sum starts at zero and takes its terms in order, by fused multiply-add. That is exactly specified, so a value
is the same on every machine and in every tile.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from convlib.kernels.floats import load, load_lanes, rounded, store
from convlib.kernels.jit import step
from convlib.kernels.lanes import FLOATS, LANES, everywhere, floats, greater, integers, magnitude, to_bits

INFINITY_BITS = 0x7F800000


@intrinsic
def _multiply_add(typing: Any, first: Any, second: Any, addend: Any) -> Any:
    """`first * second + addend` with one rounding, on floats or on lanes."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind, name = values[0].type, f"llvm.fma.v{LANES}f32" if first == FLOATS else "llvm.fma.f32"
        return builder.call(
            cgutils.get_or_insert_function(builder.module, ir.FunctionType(kind, [kind] * 3), name), values
        )

    return (first(first, first, first), lower) if first == second == addend in (FLOATS, types.float32) else None


@step
def _add(weight: Any, at: Any, change: Any, result: Any, largest: Any) -> Any:
    """Store a run of sums, and return the largest magnitudes so far. As integers, NaN is the largest of all."""
    total = load_lanes(weight, at) + change
    store(result, at, total)
    return greater(largest, to_bits(magnitude(rounded(total, result))))


@step
def _merge_strip(weight: Any, left: Any, panels: Any, scale: Any, result: Any, start: int, stop: int) -> bool:
    rows, rank = left.shape
    largest = integers(0)
    for row in range(0, rows, 4):
        # Past the end, the last row is done again.
        second, third, fourth = min(row + 1, rows - 1), min(row + 2, rows - 1), min(row + 3, rows - 1)
        for column in range(start, stop, LANES):
            a = b = c = d = floats(0)
            for term in range(rank):
                right = load_lanes(panels, (column - start) * rank + term * LANES)
                a = _multiply_add(floats(load(left, (row, term))), right, a)
                b = _multiply_add(floats(load(left, (second, term))), right, b)
                c = _multiply_add(floats(load(left, (third, term))), right, c)
                d = _multiply_add(floats(load(left, (fourth, term))), right, d)
            largest = _add(weight, (row, column), a * scale, result, largest)
            largest = _add(weight, (second, column), b * scale, result, largest)
            largest = _add(weight, (third, column), c * scale, result, largest)
            largest = _add(weight, (fourth, column), d * scale, result, largest)
    return everywhere(largest < INFINITY_BITS)


@step
def _merge_column(weight: Any, left: Any, right: Any, scale: Any, result: Any, column: int) -> bool:
    finite = True
    for row in range(left.shape[0]):
        product = np.float32(0)
        for term in range(left.shape[1]):
            product = _multiply_add(load(left, (row, term)), load(right, (term, column)), product)
        store(result, (row, column), load(weight, (row, column)) + product * scale)
        finite &= np.isfinite(load(result, (row, column)))
    return finite


@step
def merge(weight: Any, left: Any, right: Any, scale: float, panels: Any, result: Any) -> bool:
    """Whether every result is finite. `panels` is F32 scratch, with room for at least 16 columns of `right`."""
    rank, columns = right.shape
    whole, width = columns // LANES * LANES, len(panels) // rank // LANES * LANES
    finite = True
    for start in range(0, whole, width):
        stop = min(start + width, whole)
        # Laid out in the order of use, a strip of `right` stays in the cache while every row passes by it.
        for term in range(rank):
            for column in range(start, stop, LANES):
                store(panels, (column - start) * rank + term * LANES, load_lanes(right, (term, column)))
        finite &= _merge_strip(weight, left, panels, np.float32(scale), result, start, stop)
    for column in range(whole, columns):
        finite &= _merge_column(weight, left, right, np.float32(scale), result, column)
    return finite
