"""llama.cpp's own encoders and decoders, called in libggml-base, and weights that are MXFP4 already."""

import ctypes
from functools import cache

import gguf
import numpy as np

from convlib.tensor.encoding import decode
from convlib.tensor.mlx_encoding import MlxEncoding
from convlib.tensor.stored import constant
from tests.support.oracles import need_llama


@cache
def _library():
    folder = need_llama("llama-quantize").parents[1] / "lib"
    path = next(path for path in folder.glob("libggml-base.*") if path.suffix in (".so", ".dylib"))
    return ctypes.CDLL(str(path))


@cache
def _quantize_chunk():
    function = _library().ggml_quantize_chunk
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


def ggml_decode(blocks, type):
    """The F32 values of a matrix of blocks."""
    values = np.empty(gguf.quant_shape_from_byte_shape(blocks.shape, gguf.GGMLQuantizationType[type]), np.float32)
    function = getattr(_library(), "dequantize_row_" + type.lower().replace("_k", "_K"))
    function.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64]
    function(blocks.ctypes.data, values.ctypes.data, values.size)
    return values


def random_mxfp4(shape, scales=range(110, 130)):
    """Weights as an MXFP4 source gives them, and their values by MLX."""
    import mlx.core as mx

    random, (*rows, columns) = np.random.default_rng(0), shape
    codes = random.integers(0, 1 << 32, (*rows, columns // 8), np.uint32)
    exponents = np.resize(np.array(scales, np.uint8), (*rows, columns // 32))
    values = mx.dequantize(mx.array(codes), mx.array(exponents), mode="mxfp4").astype(mx.float32)
    return decode([constant(codes), constant(exponents)], MlxEncoding("mxfp4", 4, 32), columns, "BF16"), np.array(
        values
    )
