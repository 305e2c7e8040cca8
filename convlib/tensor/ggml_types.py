"""ggml's tensor types, with one row for each. Their numbers and block sizes are gguf-py's."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np

from convlib.cache import remembered
from convlib.kernels.native import native
from convlib.tensor import codebook_encoding

Encoder = Callable[[np.ndarray, np.ndarray | None, np.ndarray], int]
"""Takes rows of floats and their columns' importance, fills rows of blocks, and tells whether every value fitted."""
Importance = Literal["ignored", "used", "needed"]


@dataclass(frozen=True)
class GgmlType:
    name: str
    encoder: Encoder | None = None
    """None for plain numbers, and for a type that is only read."""
    importance: Importance = "ignored"
    """What an imatrix is to the encoder."""
    fallback: str | None = None
    """For rows that do not divide into its blocks: a type with blocks of 32 that is no less precise."""
    version: int = 1
    """Raise it when the encoder's bytes change, so that earlier outputs are rebuilt."""

    @property
    def id(self) -> int:
        return _layouts()[self.name][0]

    @property
    def block_size(self) -> int:
        """How many weights of a row share a block."""
        return _layouts()[self.name][1]

    @property
    def block_bytes(self) -> int:
        return _layouts()[self.name][2]

    def row_bytes(self, columns: int) -> int:
        return columns // self.block_size * self.block_bytes


def _kernel(name: str, *constants: int) -> Encoder:
    return native(f"convlib.kernels.ggml.{name}", *constants)


def _codebook(name: str, importance: Importance) -> GgmlType:
    encoder = partial(codebook_encoding.encode_codebook, name)
    return GgmlType(name, encoder, importance, "IQ4_NL", codebook_encoding.VERSION)


# Q8_1 and Q8_K are left out. They hold activations, and no file has them.
_ROWS = (
    *map(GgmlType, ("F32", "F16", "BF16", "F64", "I8", "I16", "I32", "I64")),
    GgmlType("Q8_0", _kernel("small_blocks:encode_q8_0")),
    GgmlType("Q5_1", _kernel("small_blocks:nibble_encoder", 5, True), "used"),
    GgmlType("Q5_0", _kernel("small_blocks:nibble_encoder", 5, False), "used"),
    GgmlType("Q4_1", _kernel("small_blocks:nibble_encoder", 4, True), "used"),
    GgmlType("Q4_0", _kernel("small_blocks:nibble_encoder", 4, False), "used"),
    GgmlType("Q6_K", _kernel("k_centred:encode_q6_k"), "used", "Q8_0"),
    GgmlType("Q5_K", _kernel("k_shifted:nibble_encoder", 5), "used", "Q5_1"),
    GgmlType("Q4_K", _kernel("k_shifted:nibble_encoder", 4), "used", "Q5_0"),
    GgmlType("Q3_K", _kernel("k_centred:encode_q3_k"), "used", "Q4_0"),
    GgmlType("Q2_K", _kernel("k_shifted:encode_q2_k"), "used", "Q4_0"),
    GgmlType("IQ4_NL", _kernel("uneven:encode_iq4_nl"), "used"),
    GgmlType("IQ4_XS", _kernel("uneven:encode_iq4_xs"), "used", "IQ4_NL"),
    _codebook("IQ3_S", "used"),
    _codebook("IQ3_XXS", "needed"),
    _codebook("IQ2_S", "needed"),
    _codebook("IQ2_XS", "needed"),
    _codebook("IQ2_XXS", "needed"),
    _codebook("IQ1_M", "needed"),
    _codebook("IQ1_S", "needed"),
    GgmlType("TQ2_0", _kernel("signs:encode_tq2_0"), fallback="Q4_0"),
    GgmlType("TQ1_0", _kernel("signs:encode_tq1_0"), fallback="Q4_0"),
    GgmlType("Q1_0", _kernel("signs:encode_q1_0"), fallback="Q4_0"),
    GgmlType("MXFP4", _kernel("mxfp4:encode_mxfp4")),
    GgmlType("NVFP4"),
)
TYPES = {row.name: row for row in _ROWS}


@cache
def _layouts() -> dict[str, tuple[int, int, int]]:
    """Each type's number, and the weights and bytes in its block. Importing gguf-py would slow a run with no work."""
    spec: Any = find_spec("gguf")
    installed = Path(spec.origin).stat()
    stored = remembered("ggml-types", (spec.origin, installed.st_mtime_ns), _ask_gguf_py)
    return msgspec.json.decode(stored, type=dict[str, tuple[int, int, int]])


def _ask_gguf_py() -> bytes:
    import gguf

    return msgspec.json.encode({kind.name: (kind.value, *sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items()})
