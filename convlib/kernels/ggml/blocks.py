"""Moving blocks between rows of bytes and lanes. Past the last row, the spare lanes repeat it."""

from typing import Any

from convlib.kernels.jit import step
from convlib.kernels.lanes import (
    LANES,
    after,
    everywhere,
    from_bits,
    greater,
    integer_array,
    integers,
    magnitude,
    read_words,
    to_bits,
    to_float,
    transpose,
    where,
    write_bytes,
)

BF16, F16, F32 = range(3)
SOURCE_TYPES = {"BF16": BF16, "F16": F16, "F32": F32}

# The bits of 2^30. No F16 scale reaches that far, and a sum that overflowed could pass for a block of zeros.
TOO_LARGE = 0x4E800000
HALF_LIMIT = 65520.0
# F32's exponent bias less F16's, and the lowest exponent of a normal F16, both in F32's exponent field.
REBIAS = 112 << 23
LOWEST_NORMAL = 113 << 23
EXPONENT = 0xFF << 23


@step
def from_half(half: Any) -> Any:
    """The value of the low 16 bits as F16. Infinity and NaN become infinity."""
    unsigned = half & 0x7FFF
    normal = where(unsigned < 0x7C00, (unsigned << 13) + REBIAS, EXPONENT)
    subnormal = to_bits(to_float(unsigned) * 2.0**-24)
    return from_bits(where(unsigned < 0x400, subnormal, normal) | (half & 0x8000) << 16)


@step
def to_half(value: Any) -> Any:
    """The bits of the nearest F16, for a value within its range."""
    exponent = greater(to_bits(value) & EXPONENT, LOWEST_NORMAL)
    # Adding a number 2^13 times larger makes the hardware round away the 13 bits that F16 lacks.
    ballast = exponent + (13 << 23)
    mantissa = to_bits(magnitude(value) + from_bits(ballast)) - ballast
    return ((exponent - LOWEST_NORMAL) >> 13) + mantissa | to_bits(value) >> 16 & 0x8000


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
def load_block(values: Any, source_type: int, row: int, column: int, size: int, x: Any) -> bool:
    """Read a block of each row from `row` on, and tell whether all values are finite and of a size to encode."""
    words = integer_array(LANES)
    width = 4 if source_type == F32 else 2
    for start in range(0, size, 4 * LANES // width):
        for lane in range(LANES):
            words[lane] = read_words(values, min(row + lane, len(values) - 1), (column + start) * width)
        transpose(words)
        _widen(words, source_type, after(x, start))
    largest = integers(0)
    for index in range(size):
        largest = greater(to_bits(x[index]) & 0x7FFFFFFF, largest)
    return everywhere(largest < TOO_LARGE)


@step
def _widen(words: Any, source_type: int, x: Any) -> None:
    if source_type == BF16:
        for index in range(LANES):
            x[2 * index], x[2 * index + 1] = from_bits(words[index] << 16), from_bits(words[index] & ~0xFFFF)
    elif source_type == F16:
        for index in range(LANES):
            x[2 * index], x[2 * index + 1] = from_half(words[index]), from_half(words[index] >> 16)
    else:
        for index in range(LANES):
            x[index] = from_bits(words[index])


@step
def store_block(out: Any, size: int, blocks: Any, row: int, block: int) -> None:
    """Write the low bytes of `out` as one block of each row from `row` on. Its length is a multiple of 64."""
    words = integer_array(LANES)
    for start in range(0, size, 4 * LANES):
        for index in range(LANES):
            four = after(out, start + 4 * index)
            words[index] = four[0] & 255 | (four[1] & 255) << 8 | (four[2] & 255) << 16 | four[3] << 24
        transpose(words)
        for lane in range(LANES):
            at = min(row + lane, len(blocks) - 1)
            write_bytes(blocks, at, block * size + start, after(words, lane), min(size - start, 4 * LANES))
