"""MXFP4: 32 values to a block, each a float of 4 bits, and a power of two that scales them."""

from math import e, log2
from typing import Any

from convlib.kernels.blocks import block_encoder, put_fields
from convlib.kernels.ggml.search import MANTISSA, peak_of
from convlib.kernels.jit import step
from convlib.kernels.lanes import (
    after,
    from_bits,
    greater,
    integer_array,
    integers,
    magnitude,
    to_bits,
    to_float,
    where,
)

# Between the magnitudes 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)
LOG2_E = log2(e)
ONE_HALF = 0x3F000000


@step
def _exponent(largest: Any) -> Any:
    """The biased exponent of the scale that puts a magnitude between 4 and 8."""
    bits = to_bits(largest)
    # ggml floors a logarithm in F32, which just below a power of two has been rounded up to a whole number.
    ceiling, fraction = to_float((bits >> 23) - 126), from_bits(bits & MANTISSA | ONE_HALF)
    rounds_up = ceiling + (fraction - 1) * LOG2_E == ceiling
    return greater((bits >> 23) - where(rounds_up, 1, integers(2)), 0)


@step
def _mxfp4_block(x: Any, importance: None, column: int, out: Any) -> bool:
    codes, exponent = integer_array(32), _exponent(magnitude(peak_of(x, 32)))
    gain = from_bits(254 - exponent << 23)
    for index in range(32):
        size, code = magnitude(x[index]) * gain, integers(0)
        for midpoint in MIDPOINTS:
            code += where(size > midpoint, 1, integers(0))
        codes[index] = where((x[index] < 0) & (code > 0), code + 8, code)
    out[0] = exponent
    put_fields(after(out, 1), codes, 16, 0, 4)
    return True


encode_mxfp4 = block_encoder(32, 17, _mxfp4_block)


@step
def repack(codes: Any, scales: Any, blocks: Any) -> None:
    """Move codes from formats that pair neighbours in a byte. ggml puts the scale first, and pairs codes 16 apart."""
    for block in range(len(scales)):
        blocks[block, 0] = scales[block]
        for index in range(8):
            early, late = codes[block, index], codes[block, 8 + index]
            blocks[block, 1 + 2 * index] = early & 15 | late << 4
            blocks[block, 2 + 2 * index] = early >> 4 | late & 240
