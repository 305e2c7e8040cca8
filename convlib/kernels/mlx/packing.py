"""MLX's code stream: each code's bits follow the last one's, least significant first.

Sixteen codes fill whole bytes at any width. The width is a run-time choice, so one compiled kernel serves them all.
"""

from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from convlib.kernels.lanes import INTEGERS, LANES

WIDTHS = (2, 3, 4, 5, 6, 8)

_BYTES = ir.VectorType(ir.IntType(8), LANES)


def _merges(bits: int) -> list[tuple[ir.VectorType, int, int]]:
    """Neighbours merge until they fill whole bytes. For each merge: its words, and a half's size and used bits."""
    merges, size = [], 8
    while bits % 8:
        merges.append((ir.VectorType(ir.IntType(2 * size), 4 * LANES // size), size, bits))
        size, bits = 2 * size, 2 * bits
    return merges


def _used_bytes(bits: int) -> list[int]:
    """Which of the 16 bytes hold codes after the merges."""
    word = 1 << len(_merges(bits))
    return [index for index in range(LANES) if index % word < word * bits // 8]


def _pick(builder: Any, vector: Any, picks: list[int]) -> Any:
    """Elements by index. One past the end is zero."""
    return builder.shuffle_vector(vector, vector.type(None), ir.VectorType(ir.IntType(32), len(picks))(picks))


def _each_width(context: Any, builder: Any, signature: Any, values: Any) -> Iterator[tuple[int, Any]]:
    """Branch on the width. In each branch, yields it and a pointer to the bytes of the 16 codes."""
    stream = context.make_array(signature.args[0])(context, builder, values[0])
    start, bits = builder.bitcast(stream.data, cgutils.voidptr_t), values[2]
    place = builder.gep(start, [builder.lshr(builder.mul(values[1], bits), bits.type(3))])
    done = builder.append_basic_block()
    switch = builder.switch(bits, done)
    for width in WIDTHS:
        builder.position_at_end(builder.append_basic_block())
        switch.add_case(width, builder.block)
        yield width, builder.bitcast(place, ir.VectorType(ir.IntType(8), 2 * width).as_pointer())
        builder.branch(done)
    builder.position_at_end(done)


@intrinsic
def store_codes(typing: Any, stream: Any, index: Any, bits: Any, codes: Any) -> Any:
    """Write the codes of 16 weights, from weight `index` on. Each is the low byte of its lane."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        for width, place in _each_width(context, builder, signature, values):
            packed = builder.trunc(values[3], _BYTES)
            for words, size, used in _merges(width):
                pairs = builder.bitcast(packed, words)
                upper = builder.shl(builder.lshr(pairs, words(size)), words(used))
                packed = builder.or_(builder.and_(pairs, words((1 << size) - 1)), upper)
            builder.store(_pick(builder, builder.bitcast(packed, _BYTES), _used_bytes(width)), place, align=1)

    return types.none(stream, types.intp, types.intp, INTEGERS), lower


@intrinsic
def load_codes(typing: Any, stream: Any, index: Any, bits: Any) -> Any:
    """The codes of 16 weights, from weight `index` on."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = cgutils.alloca_once(builder, INTEGERS.llvm)
        for width, place in _each_width(context, builder, signature, values):
            used_bytes = _used_bytes(width)
            spread = [used_bytes.index(index) if index in used_bytes else len(used_bytes) for index in range(LANES)]
            codes = _pick(builder, builder.load(place, align=1), spread)
            for words, size, used in reversed(_merges(width)):
                pairs = builder.bitcast(codes, words)
                upper = builder.shl(builder.lshr(pairs, words(used)), words(size))
                codes = builder.or_(builder.and_(pairs, words((1 << used) - 1)), upper)
            builder.store(builder.zext(builder.bitcast(codes, _BYTES), INTEGERS.llvm), result)
        return builder.load(result)

    return INTEGERS(stream, types.intp, types.intp), lower
