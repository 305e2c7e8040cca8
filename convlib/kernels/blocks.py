"""Moving ggml's blocks between rows and lanes. Past the last row, the spare lanes repeat it."""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from convlib.kernels.floats import address, load_lanes, to_half
from convlib.kernels.jit import step
from convlib.kernels.lanes import (
    LANES,
    after,
    everywhere,
    float_array,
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


@intrinsic
def _store_bytes(typing: Any, array: Any, index: Any, offset: Any, source: Any, count: Any) -> Any:
    """Copy bytes from an array of lanes to `offset` bytes past an element."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        target = cgutils.pointer_add(builder, address(context, builder, signature, values), values[2])
        cgutils.raw_memcpy(builder, target, values[3], values[4], 1)

    return types.none(array, index, types.intp, source, types.intp), lower


@step
def store_block(out: Any, size: int, blocks: Any, row: int, block: int) -> None:
    """Write the low bytes of `out` as one block of each row from `row` on."""
    words, count = integer_array(LANES), min(size, 4 * LANES)
    for run in range(0, size, 4 * LANES):
        # The last run overlaps the one before it, so that every store has the same, constant length.
        start = min(run, size - count)
        for index in range((count + 3) // 4):
            word = integers(0)
            for byte in range(min(4, count - 4 * index)):
                word |= (out[start + 4 * index + byte] & 255) << 8 * byte
            words[index] = word
        transpose(words)
        for lane in range(LANES):
            last = min(row + lane, len(blocks) - 1)
            _store_bytes(blocks, (last, 0), block * size + start, after(words, lane), count)


def block_encoder(block_size: int, block_bytes: int, encode_block: Any) -> Any:
    """The kernel that takes rows of floats, fills rows of blocks, and tells whether every value could be encoded.

    `encode_block(x, importance, column, out)` fills the bytes of one block, and tells whether its scales fit.
    """

    @step
    def encode(values: Any, importance: Any, blocks: Any) -> bool:
        x, out = float_array(block_size), integer_array(block_bytes)
        for row in range(0, len(values), LANES):
            for block in range(values.shape[1] // block_size):
                column = block * block_size
                if not (load_block(values, row, column, block_size, x) and encode_block(x, importance, column, out)):
                    return False
                store_block(out, block_bytes, blocks, row, block)
        return True

    return encode
