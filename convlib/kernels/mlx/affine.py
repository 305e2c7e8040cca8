"""Affine quantization, equal to `mx.quantize` and `mx.dequantize` on CPU: a weight is scale * code + bias."""

from typing import Any

from convlib.kernels.floats import load, rounded, store, store_first
from convlib.kernels.jit import step
from convlib.kernels.lanes import (
    LANES,
    float_array,
    greater,
    lesser,
    magnitude,
    negate,
    round_even,
    to_bits,
    to_float,
    where,
)
from convlib.kernels.mlx.groups import BATCH, FINE, NOT_FINITE, TOO_LARGE, all_finite, lane, read_batch
from convlib.kernels.mlx.packing import load_codes, store_codes

LEAST_SCALE = 1e-7
# Added to a small number, it rounds that to an integer, ties to even, and leaves it in the low bits.
_ROUNDER = 2.0**23


@step
def fit_range(low: Any, high: Any, top: int) -> tuple[Any, Any]:
    """MLX's scale and bias: code 0 is the weight of greatest magnitude, and some code is zero."""
    from_low = magnitude(low) > magnitude(high)
    edge = where(from_low, low, high)
    spacing = greater((high - low) / top, LEAST_SCALE)
    scale = where(from_low, spacing, negate(spacing))
    steps = round_even(edge / scale)
    return where(steps != 0, edge / steps, scale), where(steps != 0, edge, 0)


@step
def fit_for(values: Any, scales: Any, low: Any, high: Any, top: int) -> tuple[Any, Any, bool]:
    """The scale and bias to choose codes by, and whether both are finite once they are stored.

    MLX chooses by them before they are rounded. It has no values of another type than their scales, so there no bytes
    are to be matched, and the codes are for what is stored.
    """
    scale, bias = fit_range(low, high, top)
    stored_scale, stored_bias = rounded(scale, scales), rounded(bias, scales)
    finite = all_finite(stored_scale) & all_finite(stored_bias)
    if values.dtype == scales.dtype:
        return scale, bias, finite
    return stored_scale, stored_bias, finite


@step
def write_codes(weights: Any, scale: Any, bias: Any, codes: Any, start: int, count: int, size: int, bits: int) -> None:
    """Store the nearest code to each weight of a batch."""
    runs, top = size // LANES, (1 << bits) - 1
    for group in range(count):
        its_scale, its_bias = lane(scale, group), lane(bias, group)
        for run in range(group * runs, (group + 1) * runs):
            position = lesser(greater((weights[run] - its_bias) / its_scale, 0), top)
            store_codes(codes, start + run * LANES, bits, to_bits(position + _ROUNDER))


@step
def encode(values: Any, codes: Any, scales: Any, biases: Any, size: int, bits: int) -> int:
    weights = float_array(BATCH)
    for first in range(0, len(scales), LANES):
        count = min(LANES, len(scales) - first)
        low, high, finite = read_batch(values, first * size, count, size, weights)
        if not finite:
            return NOT_FINITE
        scale, bias, storable = fit_for(values, scales, low, high, (1 << bits) - 1)
        if not storable:
            return TOO_LARGE
        write_codes(weights, scale, bias, codes, first * size, count, size, bits)
        store_first(scales, first, scale, count)
        store_first(biases, first, bias, count)
    return FINE


@step
def decode(values: Any, codes: Any, scales: Any, biases: Any, size: int, bits: int) -> None:
    for group in range(len(scales)):
        scale, bias = load(scales, group), load(biases, group)
        for index in range(group * size, (group + 1) * size, LANES):
            # MLX rounds the product, and then the sum, to the type of the scales.
            value = rounded(to_float(load_codes(codes, index, bits)) * scale, scales) + bias
            store(values, index, value if values.dtype == scales.dtype else rounded(value, scales))
