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
    integers,
    lesser,
    round_even,
    truncate,
    where,
)

MOST_POINTS = 8
# Room for the entries of 4 factors, and of both shifts.
_FOUND, _BY_SHIFT = 4 * MOST_POINTS, 2 * MOST_POINTS


@step
def fit_points(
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
def _no_trial() -> tuple[Any, Any, Any, Any]:
    return floats(inf), integers(0), floats(0), floats(0)


@step
def _better_trial(best: Any, trial: int, scale: Any, cross: Any, square: Any) -> tuple[Any, Any, Any, Any]:
    """The error, number and sums of the best trial so far."""
    error = scale * square - 2 * cross
    won = error < best[0]
    return lesser(error, best[0]), where(won, trial, best[1]), where(won, cross, best[2]), where(won, square, best[3])


@step
def _winning_entry(found: Any, point: int, trials: int, winner: Any) -> Any:
    """Each trial keeps its own entries: overwriting some lanes takes masked stores, which are slow on AMD."""
    entry = found[point]
    for trial in range(1, trials):
        entry = where(winner == trial, found[trial * MOST_POINTS + point], entry)
    return entry


@step
def _fit_group(x: Any, weights: Any, scale: Any, book: Codebook, grid: Grid, found: Any, entries: Any) -> Any:
    """Fill a group's entries, each span with its better shift, and return their sums. `found` is scratch."""
    count, directions = book.span // book.width, 2 if book.shift else 1
    group_cross, group_square = floats(0), floats(0)
    for start in range(0, book.group, book.span):
        values, its_weights, best = after(x, start), after(weights, start), _no_trial()
        for down in range(directions):
            shift, room = -book.shift if down else book.shift, after(found, down * MOST_POINTS)
            cross, square = fit_points(values, its_weights, count, book.width, scale, shift, grid, CANDIDATES, room)
            best = _better_trial(best, down, scale, cross, square)
        _, winner, cross, square = best
        for point in range(count):
            entry = _winning_entry(found, point, directions, winner)
            entries[start // book.width + point] = entry | winner << SHIFT_BIT
        group_cross += cross
        group_square += square
    return group_cross, group_square


@step
def nearest_factors(wanted: Any, scale: Any, count: int, book: Codebook) -> Any:
    """The first of the `count` factors that bring a block's scale nearest to the one that a group wants."""
    first = round_even((wanted / scale - count) * 0.5)
    return lesser(greater(first, 0), book.top_factor + 1 - count)


@step
def choose_factor(
    x: Any, weights: Any, wanted: Any, scale: Any, book: Codebook, grid: Grid, entries: Any
) -> tuple[Any, Any, Any]:
    """Search at each of the nearest factors, and fill the entries of the best.

    Returns that factor, and the group's sums with the factor counted in its levels.
    """
    found, by_shift = integer_array(_FOUND), integer_array(_BY_SHIFT)
    first, best = nearest_factors(wanted, scale, book.factor_trials, book), _no_trial()
    for trial in range(book.factor_trials):
        multiple, room = 2 * (first + trial) + 1, after(found, trial * MOST_POINTS)
        cross, square = _fit_group(x, weights, scale * multiple, book, grid, by_shift, room)
        best = _better_trial(best, trial, scale, cross * multiple, square * multiple * multiple)
    _, winner, cross, square = best
    for point in range(book.group // book.width):
        entries[point] = _winning_entry(found, point, book.factor_trials, winner)
    return truncate(first) + winner, cross, square
