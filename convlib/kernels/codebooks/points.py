"""The entry of a grid that is nearest to a point, under the point's weights."""

from math import inf
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from convlib.kernels.codebooks.layouts import INDEX_BIT
from convlib.kernels.codebooks.tables import CANDIDATES, Grid
from convlib.kernels.jit import step
from convlib.kernels.lanes import (
    INTEGERS,
    LANES,
    float_array,
    floats,
    greater,
    integer_array,
    integers,
    lesser,
    multiply_add,
    to_float,
    transpose,
    truncate,
    where,
)


@intrinsic
def _load_rows(typing: Any, table: Any, rows: Any, square: Any) -> Any:
    """Fill a square with the row of a table that each lane names. A row holds 16 words."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        data = context.make_array(table)(context, builder, values[0]).data
        first_row = builder.bitcast(data, INTEGERS.llvm.as_pointer())
        for lane in map(ir.IntType(32), range(LANES)):
            row = builder.zext(builder.extract_element(values[1], lane), ir.IntType(64))
            builder.store(builder.load(builder.gep(first_row, [row]), align=4), builder.gep(values[2], [lane]))

    return types.none(table, INTEGERS, square), lower


@step
def _digit_format(width: int) -> tuple[int, int]:
    """The bits that a digit takes in an entry's word, and the last digit."""
    return INDEX_BIT // width, 7 if width == 4 else 2


@step
def nearest_entry(x: Any, weights: Any, width: int, gain: Any, offset: float, grid: Grid, tried: int) -> Any:
    """The word of the best among the first `tried` candidates. `x * gain + offset` is a value counted in digits."""
    bits, last_digit = _digit_format(width)
    linear, quadratic, candidates = float_array(8), float_array(8), integer_array(CANDIDATES)
    cell = integers(0)
    for axis in range(width):
        target = multiply_add(x[axis], gain, floats(offset))
        # `greater` turns NaN into 0, so no input leads outside the table.
        cell = cell * (last_digit + 1) + truncate(lesser(greater(target + 0.5, 0), last_digit))
        # The error is weight * digit * (digit - 2 * target) and a constant. Digits are masked but not shifted down.
        unit = 1 / (1 << bits * axis)
        linear[axis] = weights[axis] * target * (-2 * unit)
        quadratic[axis] = weights[axis] * (unit * unit)
    _load_rows(grid.candidates, cell, candidates)
    transpose(candidates)
    least, best = floats(inf), candidates[0]
    for index in range(tried):
        error = floats(0)
        for axis in range(width):
            digit = to_float(candidates[index] & ((1 << bits) - 1) << bits * axis)
            error = multiply_add(multiply_add(quadratic[axis], digit, linear[axis]), digit, error)
        best = where(error < least, candidates[index], best)
        least = lesser(error, least)
    return best


@step
def add_moments(x: Any, weights: Any, width: int, entry: Any, shift: float, grid: Grid, sums: Any) -> tuple[Any, Any]:
    """Add a point to the weighted sums of value * level and of level * level."""
    bits, last_digit = _digit_format(width)
    cross, square = sums
    for axis in range(width):
        digit = entry >> bits * axis & (1 << bits) - 1
        level = multiply_add(to_float(digit), floats(grid.step), floats(grid.lowest + shift))
        level = where(digit == last_digit, floats(grid.highest + shift), level)
        weighted = weights[axis] * level
        cross = multiply_add(weighted, x[axis], cross)
        square = multiply_add(weighted, level, square)
    return cross, square
