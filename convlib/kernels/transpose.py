"""Copying a matrix whose columns lie together in memory to one whose rows do, a square at a time."""

from typing import Any

from convlib.kernels.floats import gather_bits, load_bits, store
from convlib.kernels.jit import step
from convlib.kernels.lanes import LANES, integer_array, transpose

# Squares side by side fill whole cache lines of the target before the copy moves down.
_STRIPE = 4 * LANES


@step
def copy_transposed(target: Any, source: Any) -> None:
    """Both hold unsigned integers of up to 32 bits, and are at least 16 each way."""
    rows, columns = source.shape
    square = integer_array(LANES)
    for stripe in range(0, columns, _STRIPE):
        for top in range(0, rows, LANES):
            for left in range(stripe, min(stripe + _STRIPE, columns), LANES):
                # A square at an edge moves back to overlap its neighbour.
                row, column = min(top, rows - LANES), min(left, columns - LANES)
                if source.strides[0] == source.itemsize:
                    for index in range(LANES):
                        square[index] = load_bits(source, (row, column + index))
                else:
                    for index in range(LANES):
                        square[index] = gather_bits(source, (row, column + index), source.strides[0])
                transpose(square)
                for index in range(LANES):
                    store(target, (row + index, column), square[index])
