"""Multiplying FP8 codes by the scales of their blocks."""

from math import inf, nan
from typing import Any

import numpy as np

from convlib.kernels.floats import load_bits, rounded, store, store_first
from convlib.kernels.jit import step
from convlib.kernels.lanes import LANES, everywhere, floats, from_bits, integers, magnitude, to_bits, to_float, where


def scaler(mantissa_bits: int, bias: int, greatest_code: int) -> Any:
    """The kernel for one FP8 format."""
    least_value = 2.0 ** (1 - bias - mantissa_bits)

    @step
    def value_of(code: Any) -> Any:
        size = code & 0x7F
        normal = where(size > greatest_code, nan, from_bits((size << 23 - mantissa_bits) + (127 - bias << 23)))
        unsigned = where(size < 1 << mantissa_bits, to_float(size) * least_value, normal)
        return from_bits(to_bits(unsigned) | code - size << 24)

    @step
    def scale_codes(codes: Any, scales: Any, values: Any, height: int, width: int, top: int, left: int) -> bool:
        """Fill a matrix of values, and tell whether all are finite.

        Blocks are `height` by `width`, and the matrix starts at (`top`, `left`) of its first block.
        """
        rows, columns = codes.shape
        finite = floats(0) < inf
        for row in range(rows):
            for block in range(scales.shape[1]):
                scale = scales[np.uintp(top + row) // np.uintp(height), block]
                start, stop = max(block * width - left, 0), min((block + 1) * width - left, columns)
                ragged = stop - (stop - start & LANES - 1)
                for column in range(start, ragged, LANES):
                    value = value_of(load_bits(codes, (row, column))) * scale
                    finite &= magnitude(rounded(value, values)) < inf
                    store(values, (row, column), value)
                for column in range(ragged, stop):
                    value = value_of(integers(codes[row, column])) * scale
                    finite &= magnitude(rounded(value, values)) < inf
                    store_first(values, (row, column), value, 1)
        return everywhere(finite)

    return scale_codes
