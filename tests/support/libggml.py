"""llama.cpp's own encoders, called in libggml-base."""

import ctypes
from functools import cache

import gguf
import numpy as np

from tests.support.oracles import need_llama


@cache
def _quantize_chunk():
    folder = need_llama("llama-quantize").parents[1] / "lib"
    path = next(path for path in folder.glob("libggml-base.*") if path.suffix in (".so", ".dylib"))
    function = ctypes.CDLL(str(path)).ggml_quantize_chunk
    function.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, *[ctypes.c_int64] * 3, ctypes.c_void_p]
    function.restype = ctypes.c_size_t
    return function


def ggml_encode(values, type, importance=None):
    """The blocks of a matrix, with one importance for each column if given."""
    number = gguf.GGMLQuantizationType[type]
    values = np.ascontiguousarray(values, np.float32)
    blocks = np.empty(gguf.quant_shape_to_byte_shape(values.shape, number), np.uint8)
    weights = None if importance is None else np.ascontiguousarray(importance, np.float32)
    pointers = values.ctypes.data, blocks.ctypes.data
    written = _quantize_chunk()(number, *pointers, 0, *values.shape, None if weights is None else weights.ctypes.data)
    assert written == blocks.nbytes
    return blocks
