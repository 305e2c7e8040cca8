"""Where each type keeps its fields. A block is its fields in order, from the lowest bit of its first byte."""

from functools import cache

import numpy as np

BLOCK = 256

# The search leaves its results in one array of words: an entry for each point, the signs of each 8 values,
# a factor for each group, and the block's F16 scale.
ENTRIES, SIGNS, FACTORS, SCALE, WORDS = 0, 64, 96, 112, 113
# An entry's word holds its digits, then its index in the grid, then whether an IQ1 point is shifted down.
INDEX_BIT, SHIFT_BIT = 16, 27

Field = tuple[int, int, int]
"""A word, the lowest bit that is taken from it, and how many bits are."""


def _fields(section: int, bits: int, low: int = 0) -> list[Field]:
    return [(word, low, bits) for word in range(section, WORDS)]


def _interleave(times: int, *runs: tuple[list[Field], int]) -> list[Field]:
    """Take the given number of fields from each list in turn."""
    return [field for turn in range(times) for fields, count in runs for field in fields[turn * count :][:count]]


@cache
def layout(type: str) -> np.ndarray:
    """A block's fields, one to a row."""
    scale = [(SCALE, 0, 16)]
    low_bytes = _fields(ENTRIES, 8, INDEX_BIT)
    shifts = _fields(ENTRIES, 1, SHIFT_BIT)
    # The eighth sign is the one that makes the number of negative values even.
    signs, seven_signs = _fields(SIGNS, 8), _fields(SIGNS, 7)
    factors, short_factors = _fields(FACTORS, 4), _fields(FACTORS, 3)

    def high_bits(bits: int) -> list[Field]:
        return _fields(ENTRIES, bits, INDEX_BIT + 8)

    scale_nibbles = [(SCALE, low, 4) for low in range(0, 16, 4)]
    sections = {
        "IQ3_S": [scale, low_bytes[:64], high_bits(1)[:64], signs[:32], factors[:8]],
        "IQ3_XXS": [scale, low_bytes[:64], _interleave(8, (seven_signs, 4), (factors, 1))],
        "IQ2_S": [scale, low_bytes[:32], signs[:32], high_bits(2)[:32], factors[:16]],
        "IQ2_XS": [scale, _interleave(32, (_fields(ENTRIES, 9, INDEX_BIT), 1), (seven_signs, 1)), factors[:16]],
        "IQ2_XXS": [scale, _interleave(8, (low_bytes, 4), (seven_signs, 4), (factors, 1))],
        "IQ1_M": [
            low_bytes[:32],
            _interleave(32, (high_bits(3), 1), (shifts, 1)),
            _interleave(4, (short_factors, 4), (scale_nibbles, 1)),
        ],
        "IQ1_S": [scale, low_bytes[:32], _interleave(8, (high_bits(3), 4), (short_factors, 1), (shifts[::4], 1))],
    }
    return np.concatenate(sections[type], dtype=np.int32)
