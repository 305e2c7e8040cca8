"""A rough search for the scale that each group would take if it were free.

A survey returns that scale, and the `square` of groups.py, which tells how fast the error grows away from it.
"""

from typing import Any

from convlib.kernels.codebooks.groups import MOST_POINTS, fit_points
from convlib.kernels.codebooks.tables import Grid
from convlib.kernels.codebooks.types import Codebook
from convlib.kernels.jit import step
from convlib.kernels.lanes import floats, greater, integer_array, lesser, magnitude, negate, square_root, where

_ROUGH_CANDIDATES = 4


@step
def _better_fit(best: Any, cross: Any, square: Any) -> tuple[Any, Any]:
    """The scale and square of whichever levels explain more of a group, each at its own best scale."""
    scale = greater(cross / square, 0)
    won = scale * cross > best[0] * best[0] * best[1]
    return where(won, scale, best[0]), where(won, square, best[1])


@step
def _trial_between(low: Any, high: Any, trial: int, trials: int) -> Any:
    """Trials are evenly spaced in the fourth root, which is near enough to the logarithm."""
    first, last = square_root(square_root(low)), square_root(square_root(high))
    root = first + (last - first) * ((trial + 0.5) / trials)
    return (root * root) * (root * root)


@step
def survey_grid(x: Any, weights: Any, book: Codebook, grid: Grid) -> tuple[Any, Any]:
    """Search around two guesses: one matches the grid's mean square, and one reaches the largest value."""
    peak, total, energy = floats(0), floats(0), floats(0)
    for index in range(book.group):
        # The root keeps a few heavy values from deciding alone.
        weight = square_root(weights[index])
        peak = greater(magnitude(x[index]), peak)
        total += weight
        energy += weight * x[index] * x[index]
    by_mean, by_peak = square_root(energy / total) / grid.typical, peak / grid.highest
    low, high = 0.8 * lesser(by_mean, by_peak), 1.35 * greater(by_mean, by_peak)
    entries, count = integer_array(MOST_POINTS), book.group // book.width
    best = floats(0), floats(0)
    for trial in range(book.survey_trials):
        scale = _trial_between(low, high, trial, book.survey_trials)
        cross, square = fit_points(x, weights, count, book.width, scale, 0.0, grid, _ROUGH_CANDIDATES, entries)
        best = _better_fit(best, cross, square)
    return best


@step
def survey_thresholds(x: Any, weights: Any, book: Codebook) -> tuple[Any, Any]:
    """For IQ1, as if its grid held every point: values beyond a threshold take -1 or 1, and the others 0."""
    peak, total, signed, size = floats(0), floats(0), floats(0), floats(0)
    for index in range(book.group):
        peak = greater(magnitude(x[index]), peak)
        total += weights[index]
        signed += weights[index] * x[index]
        size += weights[index] * magnitude(x[index])
    best = floats(0), floats(0)
    for trial in range(book.survey_trials):
        threshold = _trial_between(0.5 * size / total, 0.7 * peak, trial, book.survey_trials)
        # Besides the cross sum, the weights of the values that take 1 and of those that take -1.
        cross, above, below = floats(0), floats(0), floats(0)
        for index in range(book.group):
            high = where(x[index] > threshold, weights[index], 0)
            low = where(negate(x[index]) > threshold, weights[index], 0)
            cross += (high - low) * x[index]
            above += high
            below += low
        for shift in (book.shift, -book.shift):
            square = above * (1 + 2 * shift) + below * (1 - 2 * shift) + total * (shift * shift)
            best = _better_fit(best, cross + signed * shift, square)
    return best
