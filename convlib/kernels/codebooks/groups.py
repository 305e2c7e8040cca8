"""Choosing the entries and the factor of a group.

Entries are judged by two weighted sums: `cross`, of value * level, and `square`, of level * level. At a scale s,
their error is `s * (s * square - 2 * cross)` and a constant. That is least where s is `cross / square`.
"""

from math import inf
from typing import Any

from convlib.kernels.codebooks.layouts import SHIFT_BIT
from convlib.kernels.codebooks.points import add_moments, nearest_entry
from convlib.kernels.codebooks.tables import CANDIDATES, Grid
from convlib.kernels.codebooks.types import Codebook
from convlib.kernels.jit import step
from convlib.kernels.lanes import (
    after,
    floats,
    greater,
    integer_array,
    lesser,
    magnitude,
    round_even,
    square_root,
    truncate,
    where,
)

_SURVEY_CANDIDATES = 4
_MOST_POINTS = 8


@step
def _keep(better: Any, found: Any, count: int, entries: Any) -> None:
    for point in range(count):
        entries[point] = where(better, found[point], entries[point])


@step
def _fit_points(
    x: Any, weights: Any, count: int, width: int, scale: Any, shift: float, grid: Grid, tried: int, entries: Any
) -> tuple[Any, Any]:
    """Fill the entries of some points at one scale and shift, and return their sums."""
    gain, offset = 1 / (scale * grid.step), -(grid.lowest + shift) / grid.step
    sums = floats(0), floats(0)
    for point in range(count):
        values, its_weights = after(x, point * width), after(weights, point * width)
        entries[point] = nearest_entry(values, its_weights, width, gain, offset, grid, tried)
        sums = add_moments(values, its_weights, width, entries[point], shift, grid, sums)
    return sums


@step
def _fit_group(x: Any, weights: Any, scale: Any, book: Codebook, grid: Grid, entries: Any) -> tuple[Any, Any]:
    """Fill a group's entries at one scale, each span with its better shift, and return their sums."""
    found, count = integer_array(_MOST_POINTS), book.span // book.width
    group_cross, group_square = floats(0), floats(0)
    for start in range(0, book.group, book.span):
        values, its_weights = after(x, start), after(weights, start)
        least, span_cross, span_square = floats(inf), floats(0), floats(0)
        for down in range(2 if book.shift else 1):
            shift = -book.shift if down else book.shift
            cross, square = _fit_points(values, its_weights, count, book.width, scale, shift, grid, CANDIDATES, found)
            for point in range(count):
                found[point] |= down << SHIFT_BIT
            error = scale * square - 2 * cross
            better, least = error < least, lesser(error, least)
            span_cross, span_square = where(better, cross, span_cross), where(better, square, span_square)
            _keep(better, found, count, after(entries, start // book.width))
        group_cross += span_cross
        group_square += span_square
    return group_cross, group_square


@step
def _likely_scales(x: Any, weights: Any, book: Codebook, grid: Grid) -> tuple[Any, Any]:
    """A range around two guesses: one matches the grid's mean square, and one reaches the largest value."""
    peak, total, energy = floats(0), floats(0), floats(0)
    for index in range(book.group):
        # The root keeps a few heavy values from deciding alone.
        weight = square_root(weights[index])
        peak = greater(magnitude(x[index]), peak)
        total += weight
        energy += weight * x[index] * x[index]
    by_mean = square_root(energy / total) / grid.typical
    # Three levels serve best when the largest value lies well beyond them.
    by_peak = peak * ((0.65 if book.shift else 1.0) / grid.highest)
    return 0.8 * lesser(by_mean, by_peak), 1.35 * greater(by_mean, by_peak)


@step
def survey_scale(x: Any, weights: Any, book: Codebook, grid: Grid) -> Any:
    """The scale that a group would take if it were free, from a rough search without shifts."""
    entries, count = integer_array(_MOST_POINTS), book.group // book.width
    low, high = _likely_scales(x, weights, book, grid)
    # Trials are evenly spaced in the root of the scale.
    first = square_root(low)
    stride = (square_root(high) - first) / book.survey_trials
    most, best = floats(0), floats(0)
    for trial in range(book.survey_trials):
        root = first + stride * (trial + 0.5)
        cross, square = _fit_points(x, weights, count, book.width, root * root, 0.0, grid, _SURVEY_CANDIDATES, entries)
        scale = greater(cross / square, 0)
        explained = scale * cross
        best = where(explained > most, scale, best)
        most = greater(explained, most)
    return best


@step
def choose_factor(
    x: Any, weights: Any, wanted: Any, scale: Any, book: Codebook, grid: Grid, entries: Any
) -> tuple[Any, Any, Any]:
    """Try the factors that bring the block's scale nearest to the wanted one, and fill the entries of the best.

    Returns that factor, and the group's sums with the factor counted in its levels.
    """
    found = integer_array(_MOST_POINTS)
    first = round_even((wanted / scale - book.factor_trials) * 0.5)
    first = lesser(greater(first, 0), book.top_factor + 1 - book.factor_trials)
    least, best, best_cross, best_square = floats(inf), floats(0), floats(0), floats(0)
    for trial in range(book.factor_trials):
        factor = first + trial
        multiple = 2 * factor + 1
        cross, square = _fit_group(x, weights, scale * multiple, book, grid, found)
        cross, square = cross * multiple, square * multiple * multiple
        error = scale * square - 2 * cross
        better, least = error < least, lesser(error, least)
        best = where(better, factor, best)
        best_cross, best_square = where(better, cross, best_cross), where(better, square, best_square)
        _keep(better, found, book.group // book.width, entries)
    return truncate(best), best_cross, best_square
