"""Each type's decoder fills a row of `values` from the bytes of one block. `halves` is the same bytes, as F16."""

from typing import Any

import numpy as np
from gguf.quants import IQ4_NL

from convlib.kernels.floats import load, load_bits, store
from convlib.kernels.jit import step
from convlib.kernels.lanes import LANES, integers, to_float, where

IQ4_LEVELS = np.array(IQ4_NL.kvalues, np.float32)
LANE_BITS = 1 << np.arange(LANES, dtype=np.int32)
RUNS = 256 // LANES
"""A K block is decoded in this many runs of lanes."""


@step
def _signed(byte: Any) -> Any:
    return (byte ^ 128) - 128


@step
def _q8_0(block: Any, halves: Any, values: Any) -> None:
    for start in range(0, 32, LANES):
        store(values, start, to_float(_signed(load_bits(block, 2 + start))) * load(halves, 0))


def _nibbles(bits: int, has_minimum: bool) -> Any:
    """Q4_0, Q4_1, Q5_0 and Q5_1. Fifth bits lie between the scales and the nibbles."""
    fifths = 4 if has_minimum else 2
    nibbles = fifths + (4 if bits == 5 else 0)

    @step
    def decode(block: Any, halves: Any, values: Any) -> None:
        for half in range(2):
            codes = load_bits(block, nibbles) >> 4 * half & 15
            if bits == 5:
                mask = block[fifths + 2 * half] | block[fifths + 2 * half + 1] << 8
                codes = where(integers(mask) & load_bits(LANE_BITS, 0) != 0, codes + 16, codes)
            if has_minimum:
                store(values, LANES * half, to_float(codes) * load(halves, 0) + load(halves, 1))
            else:
                store(values, LANES * half, to_float(codes - (1 << bits - 1)) * load(halves, 0))

    return decode


@step
def _two_bits(block: Any, start: int, run: int) -> Any:
    """From 64 bytes, each of which serves four weights that are 32 apart."""
    return load_bits(block, start + (run >> 3) * 32 + (run & 1) * LANES) >> (run & 6) & 3


@step
def _one_bit(block: Any, start: int, run: int) -> Any:
    """From 32 bytes, each of which serves eight weights that are 32 apart."""
    return load_bits(block, start + (run & 1) * LANES) >> (run >> 1) & 1


@step
def _q2_k(block: Any, halves: Any, values: Any) -> None:
    for run in range(RUNS):
        scale = load(halves, 40) * np.float32(block[run] & 15)
        minimum = load(halves, 41) * np.float32(block[run] >> 4)
        store(values, LANES * run, to_float(_two_bits(block, 16, run)) * scale - minimum)


@step
def _q3_k(block: Any, halves: Any, values: Any) -> None:
    for run in range(RUNS):
        low = block[96 + (run & 7)] >> (run >> 3) * 4 & 15
        high = block[104 + (run & 3)] >> (run >> 2) * 2 & 3
        scale = load(halves, 54) * np.float32(low + 16 * high - 32)
        codes = _two_bits(block, 32, run) | _one_bit(block, 0, run) << 2
        store(values, LANES * run, to_float(codes - 4) * scale)


@step
def _six_bits(block: Any, group: int, is_minimum: int) -> Any:
    """Q4_K and Q5_K pack eight scales and eight minimums into twelve bytes."""
    start = 4 + 4 * is_minimum
    if group < 4:
        return np.float32(block[start + group] & 63)
    return np.float32((block[8 + group] >> 4 * is_minimum & 15) + 16 * (block[start + group - 4] >> 6))


def _shifted(bits: int) -> Any:
    """Q4_K and Q5_K."""
    nibbles = 48 if bits == 5 else 16

    @step
    def decode(block: Any, halves: Any, values: Any) -> None:
        for group in range(8):
            scale = load(halves, 0) * _six_bits(block, group, 0)
            minimum = load(halves, 1) * _six_bits(block, group, 1)
            for run in range(2 * group, 2 * group + 2):
                codes = load_bits(block, nibbles + (run >> 2) * 32 + (run & 1) * LANES) >> (group & 1) * 4 & 15
                if bits == 5:
                    codes |= _one_bit(block, 16, run) << 4
                store(values, LANES * run, to_float(codes) * scale - minimum)

    return decode


@step
def _q6_k(block: Any, halves: Any, values: Any) -> None:
    for run in range(RUNS):
        low = load_bits(block, (run >> 3) * 64 + (run & 3) * LANES) >> (run & 4) & 15
        codes = low | _two_bits(block, 128, run) << 4
        scale = load(halves, 104) * np.float32(_signed(block[192 + run]))
        store(values, LANES * run, to_float(codes - 32) * scale)


@step
def _iq4_group(block: Any, nibbles: int, scale: Any, values: Any, start: int) -> None:
    for index in range(16):
        store(values, start + index, scale * IQ4_LEVELS[block[nibbles + index] & 15])
        store(values, start + 16 + index, scale * IQ4_LEVELS[block[nibbles + index] >> 4 & 15])


@step
def _iq4_nl(block: Any, halves: Any, values: Any) -> None:
    _iq4_group(block, 2, load(halves, 0), values, 0)


@step
def _iq4_xs(block: Any, halves: Any, values: Any) -> None:
    for group in range(8):
        low = block[4 + (group >> 1)] >> (group & 1) * 4 & 15
        high = block[2 + (group >> 2)] >> (group & 3) * 2 & 3
        _iq4_group(block, 8 + 16 * group, load(halves, 0) * np.float32(low + 16 * high - 32), values, 32 * group)


DECODERS = {
    "Q8_0": _q8_0,
    "Q4_0": _nibbles(4, False),
    "Q4_1": _nibbles(4, True),
    "Q5_0": _nibbles(5, False),
    "Q5_1": _nibbles(5, True),
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _shifted(4),
    "Q5_K": _shifted(5),
    "Q6_K": _q6_k,
    "IQ4_NL": _iq4_nl,
    "IQ4_XS": _iq4_xs,
}


def decoder(type: str) -> Any:
    """The kernel for one type. Its arrays have a row for each block."""
    decode_block = DECODERS[type]

    @step
    def decode(blocks: Any, halves: Any, values: Any) -> None:
        for index in range(len(blocks)):
            decode_block(blocks[index], halves[index], values[index])

    return decode
