"""Moving blocks between rows and lanes. Past the last row, the spare lanes repeat it."""

from typing import Any

from convlib.kernels.floats import load_lanes, store_first, to_half
from convlib.kernels.jit import step
from convlib.kernels.lanes import (
    LANES,
    after,
    everywhere,
    greater,
    integer_array,
    integers,
    magnitude,
    to_bits,
    transpose,
)

# The bits of 2^30. No F16 scale reaches that far, and a sum that overflowed could pass for a block of zeros.
TOO_LARGE = 0x4E800000
# The least value that rounds to infinity in F16.
HALF_LIMIT = 65520.0


@step
def put_half(out: Any, at: int, value: Any) -> bool:
    """Store a value as F16, and tell whether it fits."""
    half = to_half(value)
    out[at], out[at + 1] = half, half >> 8
    return everywhere(magnitude(value) < HALF_LIMIT)


@step
def put_fields(out: Any, codes: Any, count: int, shift: int, width: int) -> None:
    """Fill `count` bytes with `width` bits of each code, from bit `shift` up. A byte's codes are `count` apart."""
    for index in range(count):
        byte = integers(0)
        for field in range(8 // width):
            byte |= (codes[index + field * count] >> shift & (1 << width) - 1) << field * width
        out[index] = byte


@step
def load_block(values: Any, row: int, column: int, size: int, x: Any) -> bool:
    """Read a block of each row from `row` on, and tell whether all values are finite and of a size to encode."""
    largest = integers(0)
    for start in range(0, size, LANES):
        for lane in range(LANES):
            run = x[start + lane] = load_lanes(values, (min(row + lane, len(values) - 1), column + start))
            largest = greater(to_bits(run) & 0x7FFFFFFF, largest)
        transpose(after(x, start))
    return everywhere(largest < TOO_LARGE)


@step
def store_block(out: Any, size: int, blocks: Any, row: int, block: int) -> None:
    """Write the low bytes of `out` as one block of each row from `row` on. `blocks` holds them in pairs."""
    pairs, count = integer_array(LANES), min(size // 2, LANES)
    for run in range(0, size // 2, LANES):
        # The last run overlaps the one before it, so that every store has the same, constant length.
        start = min(run, size // 2 - count)
        for index in range(count):
            pairs[index] = out[2 * (start + index)] & 255 | out[2 * (start + index) + 1] << 8
        transpose(pairs)
        for lane in range(LANES):
            store_first(blocks, (min(row + lane, len(blocks) - 1), block * size // 2 + start), pairs[lane], count)
