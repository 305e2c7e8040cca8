"""The bytes of every kernel, as recorded. An output is rebuilt only when its formula changes, so bytes must not
change without one: raise the `version` of the operation, encoding or ggml type.

Then record them again with `python -m tests.tensor.test_digests`.
"""

import hashlib
import json
import math
from pathlib import Path

import numpy as np
import pytest

from convlib.tensor.cast import cast
from convlib.tensor.dtypes import FLOATS, numpy_dtype
from convlib.tensor.elementwise import arithmetic
from convlib.tensor.encoding import decode, encode
from convlib.tensor.fp8 import FORMATS, scaled_fp8
from convlib.tensor.ggml_decoding import mxfp4_values
from convlib.tensor.ggml_encoding import GgmlEncoding
from convlib.tensor.ggml_types import TYPES
from convlib.tensor.layout import reinterpret, transpose
from convlib.tensor.merge import merge, merge_decomposed
from convlib.tensor.mlx_encoding import MODES, MlxEncoding
from convlib.tensor.stored import constant

RECORDS = Path(__file__).with_name("digests.json")
ROWS, COLUMNS = 128, 512


def noise(*shape):
    """Bytes that no release of NumPy can change."""
    return np.frombuffer(hashlib.shake_128(repr(shape).encode()).digest(math.prod(shape)), np.uint8).reshape(shape)


def weights(*shape, dtype="F32"):
    """Bell-shaped, with long tails, and computed exactly."""
    first, second, third, size = noise(4, *shape).astype(np.float64)
    return constant(((first + second + third - 382) * (size + 32) / 2**20).astype(numpy_dtype(dtype)))


def importance():
    return constant((noise(COLUMNS).astype(np.float32) + 1) ** 2)


def ggml_cases():
    for name, row in TYPES.items():
        # The codebook types have their records beside their own tests.
        if row.encoder and not name.startswith(("IQ1", "IQ2", "IQ3")):
            yield f"encode {name}", encode(weights(ROWS, COLUMNS), GgmlEncoding(name))
            if row.importance != "ignored":
                yield f"encode {name} by importance", encode(weights(ROWS, COLUMNS), GgmlEncoding(name), importance())
        if row.block_size > 1:
            # Small bytes keep every scale finite.
            blocks = constant(noise(ROWS, row.row_bytes(COLUMNS)) % 64)
            yield f"decode {name}", [decode([blocks], GgmlEncoding(name), COLUMNS, "F32")]
    moved = mxfp4_values(constant(noise(ROWS, TYPES["MXFP4"].row_bytes(COLUMNS)) % 128))
    yield "move MXFP4 to MLX", encode(moved, MlxEncoding("mxfp4", 4, 32))
    yield "move MXFP4 to ggml", encode(moved, GgmlEncoding("MXFP4"))


def mlx_cases():
    values = weights(ROWS, COLUMNS, dtype="BF16")
    for mode, (widths, sizes) in MODES.items():
        for bits in widths:
            encoding = MlxEncoding(mode, bits, sizes[0])
            parts = encode(values, encoding)
            yield f"encode {mode} {bits}", parts
            yield f"decode {mode} {bits}", [decode(parts, encoding, COLUMNS, "BF16")]
    yield "search affine", encode(values, MlxEncoding("affine", 4, 64, "search"))
    yield "search affine by importance", encode(values, MlxEncoding("affine", 3, 32, "search"), importance())


def float_cases():
    values, factors = weights(ROWS, COLUMNS, dtype="BF16"), (weights(ROWS, 8), weights(8, COLUMNS), 1.5)
    for dtype in FLOATS:
        yield f"merge into {dtype}", [merge(weights(ROWS, COLUMNS, dtype=dtype), *factors)]
    yield "merge DoRA", [merge_decomposed(values, *factors, weights(ROWS))]
    yield "merge DoRA by column", [merge_decomposed(values, *factors, weights(COLUMNS), importance())]
    for source, target in ("F32", "BF16"), ("F32", "F16"), ("BF16", "F16"), ("F16", "F32"):
        yield f"cast {source} to {target}", [cast(weights(ROWS, COLUMNS, dtype=source), target)]
    for dtype in FORMATS:
        codes = reinterpret(constant(noise(ROWS, COLUMNS) & 0xEF), dtype)
        yield f"scale {dtype}", [scaled_fp8(codes, weights(1, 4), (128, 128), "BF16")]
    yield "arithmetic", [arithmetic(operation, values, 0.3) for operation in ("add", "subtract", "multiply", "divide")]
    yield "transpose", [cast(transpose(values, (1, 0)), "F32")]


CASES = dict([*ggml_cases(), *mlx_cases(), *float_cases()])


def record(tensors):
    """Digests of the formulas and of the bytes."""
    formulas = "".join(tensor.formula for tensor in tensors).encode()
    data = b"".join(tensor.numpy().tobytes() for tensor in tensors)
    return " ".join(hashlib.sha256(each).hexdigest()[:16] for each in (formulas, data))


def check_version(name, recorded, found):
    same_formula = recorded.split()[:1] == found.split()[:1]
    assert found == recorded or not same_formula, f"The bytes of '{name}' changed. Raise its version."


@pytest.mark.parametrize("name", CASES)
def test_bytes_change_only_with_the_formula(name):
    recorded, found = json.loads(RECORDS.read_text()).get(name, ""), record(CASES[name])
    check_version(name, recorded, found)
    assert found == recorded, f"'{name}' has a new formula, which rebuilds outputs. If that is meant, record it."


if __name__ == "__main__":
    old, new = json.loads(RECORDS.read_text()), {name: record(tensors) for name, tensors in CASES.items()}
    for name, found in new.items():
        check_version(name, old.get(name, ""), found)
    RECORDS.write_text(json.dumps(new, indent=2) + "\n")
