"""Affine quantization with the stored scale and bias that give a group the least weighted squared error.

Each trial range assigns codes, and weighted least squares then moves its scale and bias. The best is refined, and kept
only if it beats MLX's own fit. A group has a lane to itself, so its result does not depend on its neighbours.
"""

from math import inf
from typing import Any

from convlib.kernels.floats import load_lanes, rounded, store_first
from convlib.kernels.jit import step
from convlib.kernels.lanes import (
    LANES,
    after,
    float_array,
    floats,
    greater,
    lesser,
    multiply_add,
    negate,
    round_even,
    square_root,
    transpose,
    where,
)
from convlib.kernels.mlx.affine import fit_for, write_codes
from convlib.kernels.mlx.groups import BATCH, FINE, LARGEST_GROUP, NOT_FINITE, TOO_LARGE, read_batch

REFINEMENTS = 2


@step
def _nearest(position: Any, top: int) -> Any:
    return round_even(lesser(greater(position, 0), top))


@step
def _guess_importance(x: Any, size: int, top: int, peak: Any, w: Any) -> None:
    """Favour the largest weights and those next to zero, both of which MLX's fit keeps nearly exact.

    Fitted with equal importance they get worse, and at 3 or 4 bits so does the model, though its weights are nearer.
    """
    unit = 1 / peak
    for index in range(size):
        square = (x[index] * unit) * (x[index] * unit)
        w[index] = 1 + 4 * square + 8 / (1 + square * (4 * top * top))


@step
def _read_importance(importance: Any, first: int, size: int, w: Any) -> None:
    for member in range(LANES):
        column = (first + member) * size % len(importance)
        for start in range(0, size, LANES):
            w[start + member] = load_lanes(importance, column + start)
    for start in range(0, size, LANES):
        transpose(after(w, start))


@step
def _standardise(x: Any, w: Any, size: int, low: Any, span: Any, u: Any) -> tuple[Any, Any]:
    """Make `w` sum to 1, and `u` the distances from the weighted mean, in spans. Returns that mean, and u's variance.

    On these terms no square overflows or vanishes, whatever the size of the weights.
    """
    total, mean, variance = floats(0), floats(0), floats(0)
    for index in range(size):
        total += w[index]
    share, unit = 1 / total, 1 / span
    for index in range(size):
        w[index] = where(total > 0, w[index] * share, 1 / size)
        mean = multiply_add(w[index], x[index] - low, mean)
    mean += low
    for index in range(size):
        u[index] = (x[index] - mean) * unit
        variance = multiply_add(w[index] * u[index], u[index], variance)
    return mean, variance


@step
def _improve(group: Any, scale: Any, bias: Any, stored: Any) -> tuple[Any, Any, Any]:
    """Assign codes, then fit a storable scale and bias to them. Returns their error with those codes, and them."""
    u, w, size, top, span, mean, variance = group
    gain, centre = span / scale, (mean - bias) / scale
    # In steps, and from the residuals: sums of the weights themselves would cancel to noise at 8 bits.
    sum_r, sum_rr, sum_ru = floats(0), floats(0), floats(0)
    for index in range(size):
        position = multiply_add(u[index], gain, centre)
        residual = position - _nearest(position, top)
        weighted = w[index] * residual
        sum_r += weighted
        sum_rr = multiply_add(weighted, residual, sum_rr)
        sum_ru = multiply_add(weighted, u[index], sum_ru)
    scatter = sum_rr - sum_r * sum_r
    covariance = sum_ru * gain - scatter
    code_variance = variance * gain * gain - 2 * covariance - scatter
    # Where nearly all the importance has one code, the slope is noise. And it may stretch the range by one step at
    # most, or a few important columns would be fitted exactly at any cost to the rest.
    slope = where(code_variance > 2.0**-10, covariance / code_variance, 0)
    new_scale = rounded(scale + scale * lesser(greater(slope, -1 / top), 1 / top), stored)
    best_bias = mean - new_scale * (centre - sum_r)
    new_bias = rounded(best_bias, stored)
    stretch, shift = (new_scale - scale) / scale, (new_bias - best_bias) / scale
    error = scatter + stretch * (stretch * code_variance - 2 * covariance) + shift * shift
    return error / (gain * gain), new_scale, new_bias


@step
def _search(group: Any, low: Any, high: Any, trials: Any, stored: Any) -> tuple[Any, Any]:
    top, span = group[3:5]
    spacing = span / top
    least, best_scale, best_bias = floats(inf), spacing, low
    for trial in range(len(trials) + REFINEMENTS):
        scale, bias = best_scale, best_bias
        if trial < len(trials):
            bias = rounded(low + spacing * trials[trial, 0], stored)
            scale = rounded((high - spacing * trials[trial, 1] - bias) / top, stored)
        error, scale, bias = _improve(group, scale, bias, stored)
        better = error < least
        least, best_scale, best_bias = (
            where(better, error, least),
            where(better, scale, best_scale),
            where(better, bias, best_bias),
        )
    return rounded(best_scale, stored), rounded(best_bias, stored)


@step
def _errors(x: Any, group: Any, scale: Any, bias: Any, stored: Any) -> tuple[Any, Any]:
    """The error of what would be written: as a quantized product computes it, and as `mx.dequantize` rounds it."""
    _, w, size, top, span, _, _ = group
    stored_scale, stored_bias, unit = rounded(scale, stored), rounded(bias, stored), 1 / span
    exact, coarse = floats(0), floats(0)
    for index in range(size):
        code = _nearest((x[index] - bias) / scale, top)
        residual = multiply_add(code, stored_scale, stored_bias - x[index]) * unit
        exact = multiply_add(w[index] * residual, residual, exact)
        residual = (rounded(rounded(code * stored_scale, stored) + stored_bias, stored) - x[index]) * unit
        coarse = multiply_add(w[index] * residual, residual, coarse)
    return exact, coarse


@step
def _surely_less(error: Any, other: Any) -> Any:
    """By more than the rounding of the sums, and of each residual in them, could account for."""
    return square_root(error) * (1 + 2.0**-15) + 2.0**-22 < square_root(other)


@step
def encode(
    values: Any, codes: Any, scales: Any, biases: Any, size: int, bits: int, importance: Any, trials: Any
) -> int:
    weights = float_array(BATCH)
    x, u, w = float_array(LARGEST_GROUP), float_array(LARGEST_GROUP), float_array(LARGEST_GROUP)
    top = (1 << bits) - 1
    for first in range(0, len(scales), LANES):
        count = min(LANES, len(scales) - first)
        low, high, finite = read_batch(values, first * size, count, size, weights)
        if not finite:
            return NOT_FINITE
        plain_scale, plain_bias, storable = fit_for(values, scales, low, high, top)
        if not storable:
            return TOO_LARGE
        for start in range(0, size, LANES):
            for member in range(LANES):
                x[start + member] = weights[(member * size + start) // LANES]
            transpose(after(x, start))
        if importance is None:
            _guess_importance(x, size, top, greater(high, negate(low)), w)
        else:
            _read_importance(importance, first, size, w)
        span = high - low
        mean, variance = _standardise(x, w, size, low, span, u)
        group = (u, w, size, top, span, mean, variance)
        scale, bias = _search(group, low, high, trials, scales)
        if importance is None:
            # The guess only steers the search. The result must win on plain error.
            for index in range(size):
                w[index] = floats(1 / size)
        exact, coarse = _errors(x, group, scale, bias, scales)
        plain_exact, plain_coarse = _errors(x, group, plain_scale, plain_bias, scales)
        # A constant group, or a scale that rounds to zero, gives NaN and so fails these tests.
        better = _surely_less(exact, plain_exact) & _surely_less(coarse, plain_coarse)
        scale, bias = where(better, scale, plain_scale), where(better, bias, plain_bias)
        write_codes(weights, scale, bias, codes, first * size, count, size, bits)
        store_first(scales, first, scale, count)
        store_first(biases, first, bias, count)
    return FINE
