"""Encoding ggml's codebook types, IQ1 to IQ3. The bytes are not ggml's, and have less weighted error than those."""

import numpy as np

from convlib.kernels.codebooks.layouts import layout
from convlib.kernels.codebooks.tables import read_grid
from convlib.kernels.codebooks.types import CODEBOOKS
from convlib.kernels.native import native

VERSION = 1
"""Raised whenever the bytes change, so that older outputs are built again."""

_NO_IMPORTANCE = np.empty(0, np.float32)


def encode_codebook(type: str, values: np.ndarray, importance: np.ndarray | None, blocks: np.ndarray) -> bool:
    """Fill rows of blocks from rows of floats, and tell whether all values were finite and all scales fit F16."""
    book = CODEBOOKS[type]
    kernel = native("convlib.kernels.codebooks.encoder:encoder", book.width)
    importance = _NO_IMPORTANCE if importance is None else importance
    return bool(kernel(values, importance, blocks.view(np.uint16), layout(type), *read_grid(type), *book))
