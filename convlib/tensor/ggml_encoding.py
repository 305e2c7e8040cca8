"""ggml's quantized types. A row is a run of blocks, each of which holds its own scales."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from convlib.errors import BadValues, ConvlibError
from convlib.kernels.native import native
from convlib.tensor.base import Box, Needs, Tensor, Tile, extent
from convlib.tensor.dtypes import FLOATS, LONG_NAMES
from convlib.tensor.encoding import Encoding
from convlib.tensor.ggml_decoding import KERNEL_TYPES, decode_blocks
from convlib.tensor.ggml_types import TYPES
from convlib.tensor.layout import reinterpret
from convlib.tensor.mlx_encoding import MlxEncoding

_DECODED_AT_ONCE = 1 << 15
"""gguf-py makes many temporary arrays. For this many values they take under a megabyte, and stay in the CPU's cache."""


@dataclass(frozen=True)
class GgmlEncoding(Encoding):
    """One part, of bytes. But for the codebook types, they equal those of ggml's own encoders."""

    type: str

    @property
    def version(self) -> int:  # type: ignore[override]
        return TYPES[self.type].version

    @property
    def block_size(self) -> int:
        return TYPES[self.type].block_size

    @property
    def block_bytes(self) -> int:
        return TYPES[self.type].block_bytes

    @property
    def uses_importance(self) -> bool:
        return TYPES[self.type].importance != "ignored"

    def parts(self, columns: int, dtype: str) -> Sequence[tuple[int, str]]:
        if dtype not in FLOATS:
            raise ConvlibError(f"{LONG_NAMES[dtype]} weights cannot become {self.type}. Save the model as bfloat16.")
        if columns % self.block_size:
            raise ConvlibError(
                f"Rows of {columns:,} weights do not divide into {self.type} blocks of {self.block_size}. "
                "Choose another type."
            )
        return [(columns // self.block_size * self.block_bytes, "U8")]

    def encode(self, values: np.ndarray, importance: np.ndarray | None, parts: Sequence[np.ndarray]) -> None:
        encoder = TYPES[self.type].encoder
        if encoder is None:
            raise BadValues(f"is not {self.type} in the source, and convlib only moves such codes. Choose another type")
        # Kernels check no index.
        if importance is not None and importance.shape != values.shape[1:]:
            raise ValueError(f"{importance.size} importances do not fit rows of {values.shape[1]}")
        if encoder(values, importance if self.uses_importance else None, parts[0]):
            return
        if np.isfinite(values).all():
            raise BadValues(f"holds a value too large for the scales of {self.type}. Keep this weight unquantized")
        raise BadValues("holds NaN or infinity, which cannot be quantized. Check the source")

    def decode(self, parts: Sequence[np.ndarray], values: np.ndarray) -> None:
        blocks, weights = parts[0].reshape(-1, self.block_bytes), values.reshape(-1, self.block_size)
        if self.type in KERNEL_TYPES:
            decode_blocks(self.type, blocks, weights)
            return
        count = _DECODED_AT_ONCE // self.block_size
        for start in range(0, len(blocks), count):
            weights[start : start + count] = dequantize(self.type, blocks[start : start + count])

    def adopt(self, stored: Encoding, parts: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        if self.type != "MXFP4" or stored != MlxEncoding("mxfp4", 4, 32):
            return super().adopt(stored, parts)
        codes, scales = reinterpret(parts[0], "U8"), parts[1]
        return (Mxfp4Blocks((*scales.shape[:-1], scales.shape[-1] * self.block_bytes), "U8", codes, scales),)


def dequantize(type: str, blocks: np.ndarray) -> np.ndarray:
    """The F32 values of a matrix that has one block in each row, by gguf-py."""
    import gguf

    if type == "Q1_0":
        # gguf-py lacks this one: an F16 scale, then a sign for each weight.
        scales = blocks[:, :2].view(np.float16).astype(np.float32)
        return np.where(np.unpackbits(blocks[:, 2:], axis=1, bitorder="little"), scales, -scales)
    # As one row, since gguf-py takes 16 rows at a time.
    return gguf.dequantize(blocks.reshape(1, -1), gguf.GGMLQuantizationType[type]).reshape(len(blocks), -1)


@dataclass(frozen=True, eq=False, repr=False)
class Mxfp4Blocks(Tensor):
    """MXFP4 rows in ggml's layout, from the codes and scales that MLX and transformers keep apart."""

    codes: Tensor
    scales: Tensor

    def needs(self, box: Box) -> Needs:
        return [(part, (*box[:-1], (0, part.shape[-1]))) for part in (self.codes, self.scales)]

    def working_bytes(self, box: Box) -> int:
        # The rows, and a copy of the inputs if they are strided.
        return 2 * super().working_bytes((*box[:-1], (0, self.shape[-1])))

    def compute(self, box: Box, inputs: Sequence[Any], tile: Tile) -> np.ndarray:
        codes, scales = map(tile.contiguous, inputs)
        # The scale 255 is NaN in the source, and ggml would read it as a number.
        if scales.max(initial=0) == 255:
            raise BadValues("holds an MXFP4 scale that is NaN. Check the source")
        rows = tile.empty((*extent(box)[:-1], self.shape[-1]), "U8")
        native("convlib.kernels.ggml.mxfp4:repack")(codes.reshape(-1, 16), scales.reshape(-1), rows.reshape(-1, 17))
        return rows[..., slice(*box[-1])]
