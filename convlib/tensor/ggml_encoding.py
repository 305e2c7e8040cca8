"""ggml's quantized types. A row is a run of blocks, each of which holds its own scales."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from convlib.errors import BadValues, ConvlibError
from convlib.tensor.dtypes import SHORT_NAMES
from convlib.tensor.encoding import Encoding

BLOCKS = {
    "Q8_0": (32, 34),
    "Q4_0": (32, 18),
    "Q4_1": (32, 20),
    "Q5_0": (32, 22),
    "Q5_1": (32, 24),
    "Q4_K": (256, 144),
    "Q5_K": (256, 176),
    "Q6_K": (256, 210),
    "MXFP4": (32, 17),
}
"""The values and the bytes in a block of each type."""


@dataclass(frozen=True)
class GgmlEncoding(Encoding):
    """One part, of bytes. They equal those of ggml's own encoders."""

    type: str

    @property
    def block_size(self) -> int:
        return BLOCKS[self.type][0]

    @property
    def block_bytes(self) -> int:
        return BLOCKS[self.type][1]

    @property
    def uses_importance(self) -> bool:
        return self.type not in ("Q8_0", "MXFP4")

    def parts(self, columns: int, dtype: str) -> Sequence[tuple[int, str]]:
        if columns % self.block_size:
            raise ConvlibError(
                f"Rows of {columns:,} weights do not divide into {self.type} blocks of {self.block_size}. "
                "Choose another type."
            )
        return [(columns // self.block_size * self.block_bytes, "U8")]

    def encode(self, values: np.ndarray, importance: np.ndarray | None, parts: Sequence[np.ndarray]) -> None:
        from convlib.kernels.ggml.blocks import SOURCE_TYPES

        source_type = SOURCE_TYPES[SHORT_NAMES[values.dtype.name]]
        weights = _read_only(importance) if importance is not None and self.uses_importance else None
        if self._kernel()(_read_only(values.view(np.uint8)), source_type, weights, parts[0]):
            return
        if np.isfinite(values).all():
            raise BadValues(f"holds a value too large for the F16 scales of {self.type}. Keep it as BF16 or F32")
        raise BadValues("holds NaN or infinity")

    def decode(self, parts: Sequence[np.ndarray], values: np.ndarray) -> None:
        import gguf

        values[...] = gguf.dequantize(parts[0], gguf.GGMLQuantizationType[self.type])

    def _kernel(self) -> Any:
        from convlib.kernels.ggml import k_blocks, small_blocks

        match self.type:
            case "Q8_0":
                return small_blocks.encode_q8_0
            case "Q4_0" | "Q4_1" | "Q5_0" | "Q5_1":
                return small_blocks.nibble_encoder(int(self.type[1]), has_offset=self.type.endswith("1"))
            case "Q4_K" | "Q5_K":
                return k_blocks.shifted_encoder(int(self.type[1]))
            case "Q6_K":
                return k_blocks.encode_q6_k
        raise BadValues("is not MXFP4 in the source, and only such weights can be written as MXFP4")


def _read_only(array: np.ndarray) -> np.ndarray:
    # Numba would compile a kernel once for arrays that can be written to, and again for those that cannot.
    view = array.view()
    view.flags.writeable = False
    return view
