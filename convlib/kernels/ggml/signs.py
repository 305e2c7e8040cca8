"""The types for models that were trained to three values or two: TQ1_0, TQ2_0 and Q1_0. They search for nothing."""

from math import inf
from typing import Any

from convlib.kernels.blocks import block_encoder, put_fields, put_half
from convlib.kernels.ggml.search import peak_of
from convlib.kernels.jit import step
from convlib.kernels.lanes import after, floats, integer_array, integers, magnitude, to_float, truncate, where


@step
def _fit_trits(x: Any, trits: Any) -> Any:
    """Fit 256 values as x = scale * (trit - 1). Fills the trits and returns the scale."""
    scale = magnitude(peak_of(x, 256))
    gain = where(1 / scale < inf, 1 / scale, 0)
    for index in range(256):
        level = x[index] * gain
        trits[index] = where(magnitude(level) < 0.5, 1, where(level < 0, 0, integers(2)))
    return scale


@step
def _put_trits(out: Any, trits: Any, count: int, digits: int) -> None:
    """Fill `count` bytes, each with a fraction in base 3 that is rounded up. A byte's digits are `count` apart."""
    for index in range(count):
        number = integers(0)
        for digit in range(5):
            number = 3 * number
            if digit < digits:
                number += trits[index + digit * count]
        out[index] = truncate(to_float(256 * number + 242) / 243)


@step
def _tq1_block(x: Any, importance: None, column: int, out: Any) -> bool:
    trits = integer_array(256)
    scale = _fit_trits(x, trits)
    _put_trits(out, trits, 32, 5)
    _put_trits(after(out, 32), after(trits, 160), 16, 5)
    _put_trits(after(out, 48), after(trits, 240), 4, 4)
    return put_half(out, 52, scale)


@step
def _tq2_block(x: Any, importance: None, column: int, out: Any) -> bool:
    trits = integer_array(256)
    scale = _fit_trits(x, trits)
    for half in range(2):
        put_fields(after(out, 32 * half), after(trits, 128 * half), 32, 0, 2)
    return put_half(out, 64, scale)


@step
def _q1_block(x: Any, importance: None, column: int, out: Any) -> bool:
    """A block is the mean magnitude of 128 values, then a bit for each that is not negative."""
    signs, total = integer_array(128), floats(0)
    for index in range(128):
        total += magnitude(x[index])
        signs[index] = where(x[index] < 0, 0, integers(1))
    for byte in range(16):
        put_fields(after(out, 2 + byte), after(signs, 8 * byte), 1, 0, 1)
    return put_half(out, 0, total / 128)


encode_tq1_0 = block_encoder(256, 54, _tq1_block)
encode_tq2_0 = block_encoder(256, 66, _tq2_block)
encode_q1_0 = block_encoder(128, 18, _q1_block)
