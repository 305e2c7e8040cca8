"""Reading ggml's blocks quickly. The values are ggml's, bit for bit."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from convlib.kernels.native import native
from convlib.tensor.base import Box, Needs, Tensor, Tile, extent
from convlib.tensor.encoding import decode
from convlib.tensor.ggml_types import TYPES
from convlib.tensor.layout import reinterpret, slice_axis
from convlib.tensor.mlx_encoding import mlx_encoding

KERNEL_TYPES = ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS")
"""The types that people quantize from. gguf-py decodes the rest."""


def decode_blocks(type: str, blocks: np.ndarray, values: np.ndarray) -> None:
    """For one of KERNEL_TYPES. Both arrays are in C order, with a row for each block."""
    native("convlib.kernels.ggml_decode.blocks:decoder", type)(blocks, blocks.view(np.float16), values)


@dataclass(frozen=True, eq=False, repr=False)
class Mxfp4Codes(Tensor):
    """The codes of ggml's MXFP4 rows, in the order of MLX and transformers."""

    blocks: Tensor

    def needs(self, box: Box) -> Needs:
        low, high = box[-1]
        return [(self.blocks, (*box[:-1], (low // 16 * 17, -(-high // 16) * 17)))]

    def working_bytes(self, box: Box) -> int:
        # The codes, and a copy of the blocks if they are strided.
        return 2 * super().working_bytes(self.needs(box)[0][1])

    def compute(self, box: Box, inputs: Sequence[Any], tile: Tile) -> np.ndarray:
        blocks, (low, high) = tile.contiguous(inputs[0]), box[-1]
        codes = tile.empty((*extent(box)[:-1], blocks.shape[-1] // 17 * 16), "U8")
        native("convlib.kernels.ggml_decode.mxfp4:unpack")(blocks.reshape(-1, 17), codes.reshape(-1, 16))
        return codes[..., low % 16 : low % 16 + high - low]


def mxfp4_values(blocks: Tensor) -> Tensor:
    """ggml's MXFP4 rows, in a form from which any target can take the codes. BF16 holds every value exactly."""
    scales = slice_axis(blocks, -1, 0, None, TYPES["MXFP4"].block_bytes)
    *rows, count = scales.shape
    codes = reinterpret(Mxfp4Codes((*rows, 16 * count), "U8", blocks), "U32")
    return decode([codes, scales], mlx_encoding("mxfp4"), 32 * count, "BF16")
