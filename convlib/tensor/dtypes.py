"""Element types, under their safetensors names."""

from functools import cache

import numpy as np

# Name: bytes, and the name in NumPy or ml_dtypes.
_DTYPES = {
    "BOOL": (1, "bool"),
    "U8": (1, "uint8"),
    "I8": (1, "int8"),
    "U16": (2, "uint16"),
    "I16": (2, "int16"),
    "U32": (4, "uint32"),
    "I32": (4, "int32"),
    "U64": (8, "uint64"),
    "I64": (8, "int64"),
    "F8_E4M3": (1, "float8_e4m3fn"),
    "F8_E5M2": (1, "float8_e5m2"),
    "F8_E8M0": (1, "float8_e8m0fnu"),
    "F16": (2, "float16"),
    "BF16": (2, "bfloat16"),
    "F32": (4, "float32"),
    "F64": (8, "float64"),
    "C64": (8, "complex64"),
}
ITEM_SIZES = {name: size for name, (size, _) in _DTYPES.items()}
LONG_NAMES = {name: long_name for name, (_, long_name) in _DTYPES.items()}
SHORT_NAMES = {long_name: name for name, long_name in LONG_NAMES.items()}
FLOATS = ("BF16", "F16", "F32")
"""The types that weights are computed in."""


@cache
def numpy_dtype(dtype: str) -> np.dtype:
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, LONG_NAMES[dtype], LONG_NAMES[dtype]))
