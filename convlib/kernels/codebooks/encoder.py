"""The kernel: it takes rows of floats, fills rows of blocks, and tells whether every value could be encoded."""

from typing import Any

from convlib.kernels.codebooks.groups import choose_factor, survey_scale
from convlib.kernels.codebooks.layouts import BLOCK, ENTRIES, FACTORS, SCALE, SIGNS, WORDS
from convlib.kernels.codebooks.tables import Grid
from convlib.kernels.codebooks.types import Codebook
from convlib.kernels.codebooks.weighing import normalize, take_signs, weigh_by_importance, weigh_by_size
from convlib.kernels.floats import from_half, to_half
from convlib.kernels.ggml.blocks import HALF_LIMIT, load_block, store_block
from convlib.kernels.jit import step
from convlib.kernels.lanes import (
    LANES,
    after,
    everywhere,
    float_array,
    floats,
    greater,
    integer_array,
    integers,
    lesser,
    where,
)

_LEAST_HALF, _GREATEST_HALF = 2.0**-24, 65504.0
_MOST_GROUPS, _MOST_BYTES = 16, 110
_GRID_FIELDS = len(Grid._fields)


@step
def _search_scale(largest: Any, peak: Any, book: Codebook) -> Any:
    """The scale that the groups choose their factors for. It is one that F16 holds, which matters for tiny weights."""
    exact = largest * peak / (2 * book.top_factor + 1)
    # Subnormal scales round up, so that the largest group stays in reach.
    stored = from_half(to_half(lesser(exact + 0.75 * _LEAST_HALF, _GREATEST_HALF)))
    # Beside a vanishing peak, the quotient would overflow the sums.
    return lesser(stored / peak, 1e6)


@step
def _final_scale(x: Any, weights: Any, cross: Any, square: Any, peak: Any, book: Codebook) -> Any:
    """The scale with the least error shrinks a block by the share that it loses. Models do better with some back."""
    energy = floats(0)
    for index in range(BLOCK):
        energy += weights[index] * x[index] * x[index]
    fitted = greater(cross / square, 0)
    shrinkage = energy / (fitted * cross) - 1
    boost = lesser(0.8 * shrinkage, book.boost)
    scale = fitted * peak
    # Among the least F16 values, rounding would turn a boost into a leap.
    return where(scale > 16 * _LEAST_HALF, scale + scale * boost, scale)


@step
def _search_block(x: Any, weights: Any, peak: Any, book: Codebook, grid: Grid, words: Any) -> Any:
    """Fill the words of the entries and factors, and return the block's scale."""
    wanted, groups = float_array(_MOST_GROUPS), BLOCK // book.group
    largest = floats(0)
    for group in range(groups):
        at = group * book.group
        wanted[group] = survey_scale(after(x, at), after(weights, at), book, grid)
        largest = greater(wanted[group], largest)
    scale = _search_scale(largest, peak, book)
    block_cross, block_square = floats(0), floats(0)
    for group in range(groups):
        at = group * book.group
        values, entries = after(x, at), after(words, ENTRIES + at // book.width)
        factor, cross, square = choose_factor(values, after(weights, at), wanted[group], scale, book, grid, entries)
        words[FACTORS + group] = factor
        block_cross += cross
        block_square += square
    return _final_scale(x, weights, block_cross, block_square, peak, book)


@step
def _pack(words: Any, layout: Any, out: Any) -> int:
    """Write the fields of a layout as bytes, and return how many there are."""
    pending, pending_bits, size = integers(0), 0, 0
    for field in range(len(layout)):
        word, low, bits = layout[field, 0], layout[field, 1], layout[field, 2]
        pending |= (words[word] >> low & (1 << bits) - 1) << pending_bits
        pending_bits += bits
        while pending_bits >= 8:
            out[size] = pending
            pending = pending >> 8
            pending_bits -= 8
            size += 1
    return size


def encoder(width: int) -> Any:
    """The kernel of all types whose points have this width. It ends with the fields of a Grid and of a Codebook.

    An empty `importance` stands for none. Only the width is compiled in, so seven types cost two compilations.
    """

    @step
    def encode(values: Any, importance: Any, blocks: Any, layout: Any, *fields: Any) -> bool:
        grid, book = Grid(*fields[:_GRID_FIELDS]), Codebook(width, *fields[_GRID_FIELDS:][1:])
        x, weights = float_array(BLOCK), float_array(BLOCK)
        words, out = integer_array(WORDS), integer_array(_MOST_BYTES)
        for row in range(0, len(values), LANES):
            for block in range(values.shape[1] // BLOCK):
                if not load_block(values, row, BLOCK * block, BLOCK, x):
                    return False
                peak, mean_square = normalize(x)
                if len(importance):
                    weigh_by_importance(x, importance, BLOCK * block, mean_square, weights)
                else:
                    weigh_by_size(x, book.evenness * mean_square, weights)
                if not book.shift:
                    for at in range(0, BLOCK, 8):
                        words[SIGNS + at // 8] = take_signs(after(x, at), after(weights, at), mean_square, book.parity)
                scale = _search_block(x, weights, peak, book, grid, words)
                if not everywhere(scale < HALF_LIMIT):
                    return False
                words[SCALE] = to_half(scale)
                store_block(out, _pack(words, layout, out), blocks, row, block)
        return True

    return encode
