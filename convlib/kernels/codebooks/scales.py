"""Choosing the F16 scale that a block's groups search with."""

from math import inf
from typing import Any

from convlib.kernels.codebooks.groups import nearest_factors
from convlib.kernels.codebooks.layouts import BLOCK
from convlib.kernels.codebooks.types import Codebook
from convlib.kernels.floats import from_half, to_half
from convlib.kernels.jit import step
from convlib.kernels.lanes import floats, greater, lesser, where

LEAST_HALF = 2.0**-24
_GREATEST_HALF = 65504.0
# Of the scale that just reaches the largest group. The small ones give that group up for the sake of the others.
_SHARES = (1.0, 1.15, 1.07, 1.03, 0.97, 0.93, 0.85, 0.7, 0.5, 0.3, 0.15)


@step
def search_scale(wanted: Any, squares: Any, largest: Any, peak: Any, book: Codebook) -> Any:
    """The scale whose multiples miss the groups' wanted scales at the least cost. All are divided by `peak`."""
    reaching = largest * peak / (2 * book.top_factor + 1)
    least, best = floats(inf), floats(0)
    for share in _SHARES:
        # The scales of tiny weights are subnormal in F16, where rounding moves them far.
        stored = from_half(to_half(lesser(greater(reaching * share, LEAST_HALF), _GREATEST_HALF)))
        # Beside a vanishing peak, the quotient would overflow the sums.
        scale, cost = lesser(stored / peak, 1e6), floats(0)
        for group in range(BLOCK // book.group):
            miss = scale * (2 * nearest_factors(wanted[group], scale, 1, book) + 1) - wanted[group]
            cost += squares[group] * miss * miss
        best = where(cost < least, scale, best)
        least = lesser(cost, least)
    return best
