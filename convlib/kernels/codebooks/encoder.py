"""The kernel: it takes rows of floats, fills rows of blocks, and tells whether every value could be encoded."""

from typing import Any

from convlib.kernels.blocks import HALF_LIMIT, load_block, store_block
from convlib.kernels.codebooks.groups import choose_factor
from convlib.kernels.codebooks.layouts import BLOCK, ENTRIES, FACTORS, SCALE, SIGNS, WORDS
from convlib.kernels.codebooks.scales import LEAST_HALF, search_scale
from convlib.kernels.codebooks.surveys import survey_grid, survey_thresholds
from convlib.kernels.codebooks.tables import Grid
from convlib.kernels.codebooks.types import Codebook
from convlib.kernels.codebooks.weighing import normalize, take_signs, weigh_by_importance, weigh_by_size
from convlib.kernels.floats import to_half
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
    where,
)

_MOST_GROUPS, _MOST_BYTES = 16, 110
_GRID_FIELDS = len(Grid._fields)


@step
def _search_block(x: Any, weights: Any, peak: Any, book: Codebook, grid: Grid, words: Any) -> Any:
    """Fill the words of the entries and factors, and return the block's scale."""
    wanted, squares, largest = float_array(_MOST_GROUPS), float_array(_MOST_GROUPS), floats(0)
    for group, at in enumerate(range(0, BLOCK, book.group)):
        if book.shift:
            wanted[group], squares[group] = survey_thresholds(after(x, at), after(weights, at), book)
        else:
            wanted[group], squares[group] = survey_grid(after(x, at), after(weights, at), book, grid)
        largest = greater(wanted[group], largest)
    scale = search_scale(wanted, squares, largest, peak, book)
    block_cross, block_square = floats(0), floats(0)
    for group, at in enumerate(range(0, BLOCK, book.group)):
        values, entries = after(x, at), after(words, ENTRIES + at // book.width)
        factor, cross, square = choose_factor(values, after(weights, at), wanted[group], scale, book, grid, entries)
        words[FACTORS + group] = factor
        block_cross += cross
        block_square += square
    # ggml raises some types' scales beyond the least error. With these entries, that made both test models worse.
    fitted = greater(block_cross / block_square, 0) * peak
    # Where even the least F16 scale is too large for every group, zeros are nearer.
    return where(largest * peak < LEAST_HALF, 0, fitted)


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
    """The kernel of all types whose points have this width. Its last arguments are a Grid's and a Codebook's.

    An empty `importance` stands for none. Only the width is compiled in, so seven types cost two compilations.
    """

    @step
    def encode(values: Any, importance: Any, blocks: Any, layout: Any, *fields: Any) -> bool:
        grid, book_fields = Grid(*fields[:_GRID_FIELDS]), fields[_GRID_FIELDS:]
        # The constant takes the place of the first field, so that loops over a point are unrolled.
        book = Codebook(width, *book_fields[1:])
        x, weights = float_array(BLOCK), float_array(BLOCK)
        words, out = integer_array(WORDS), integer_array(_MOST_BYTES)
        for row in range(0, len(values), LANES):
            for block in range(values.shape[1] // BLOCK):
                if not load_block(values, row, BLOCK * block, BLOCK, x):
                    return False
                peak, mean_square = normalize(x)
                if len(importance):
                    weigh_by_importance(x, importance, BLOCK * block, book.floor * mean_square, weights)
                else:
                    weigh_by_size(x, book.plain_floor * mean_square, weights)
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
