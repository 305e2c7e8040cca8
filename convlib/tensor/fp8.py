"""FP8 weights times their scales."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from convlib.errors import BadValues
from convlib.kernels.native import native
from convlib.tensor.base import Box, Needs, Tensor, Tile, extent
from convlib.tensor.dtypes import LONG_NAMES
from convlib.tensor.layout import broadcast, reinterpret

# Bits of mantissa, the exponent's bias, and the greatest code that is finite.
FORMATS = {"F8_E4M3": (3, 7, 0x7E), "F8_E5M2": (2, 15, 0x7B)}


@dataclass(frozen=True, eq=False, repr=False)
class ScaledFp8(Tensor):
    """Each code times its block's scale in F32, rounded once. The last blocks of a matrix may be smaller."""

    codes: Tensor
    scales: Tensor
    block: tuple[int, int]

    def needs(self, box: Box) -> Needs:
        blocks = ((low // side, -(-high // side)) for (low, high), side in zip(box[-2:], self.block, strict=True))
        return [(self.codes, box), (self.scales, (*box[:-2], *blocks))]

    def working_bytes(self, box: Box) -> int:
        return super().working_bytes(box) + 4 * math.prod(extent(self.needs(box)[1][1]))

    def compute(self, box: Box, inputs: Sequence[Any], tile: Tile) -> np.ndarray:
        scale_codes = native("convlib.kernels.fp8:scaler", *FORMATS[self.codes.dtype])
        codes, scales = tile.contiguous(inputs[0]).view(np.uint8), np.array(inputs[1], np.float32, order="C")
        values = tile.empty(extent(box), self.dtype)
        starts = box[-2][0] % self.block[0], box[-1][0] % self.block[1]
        for index in np.ndindex(values.shape[:-2]):
            if not scale_codes(codes[index], scales[index], values[index], *self.block, *starts):
                raise BadValues(
                    f"holds NaN, infinity or a value too large for {LONG_NAMES[self.dtype]} once its FP8 scales "
                    "are applied. Convert the original weights"
                )
        return values


def scaled_fp8(codes: Tensor, scales: Tensor, block: tuple[int, int], dtype: str) -> Tensor:
    """`scales` has as many axes as `codes`. In U8 they are exponents."""
    scales = reinterpret(scales, "F8_E8M0") if scales.dtype == "U8" else scales
    return ScaledFp8(codes.shape, dtype, codes, broadcast(scales, (*codes.shape[:-2], *scales.shape[-2:])), block)
