import gguf
import numpy as np
import pytest

from convlib.tensor.encoding import encode
from convlib.tensor.ggml_decoding import KERNEL_TYPES, decode_blocks, mxfp4_values
from convlib.tensor.ggml_encoding import GgmlEncoding
from convlib.tensor.ggml_types import TYPES
from convlib.tensor.stored import constant


@pytest.mark.parametrize("type", KERNEL_TYPES)
def test_any_bytes_decode_as_gguf_py_decodes_them(type):
    blocks = np.random.default_rng(0).integers(0, 256, (500, TYPES[type].block_bytes), np.uint8)
    values = np.empty((500, TYPES[type].block_size), np.float32)
    decode_blocks(type, blocks, values)
    with np.errstate(invalid="ignore"):
        expected = gguf.dequantize(blocks, gguf.GGMLQuantizationType[type])
    known = ~np.isnan(expected)
    assert np.array_equal(known, ~np.isnan(values))
    assert values[known].tobytes() == expected[known].tobytes()


def test_mxfp4_gives_ggmls_values_in_any_box_and_moves_back_unchanged():
    random = np.random.default_rng(0)
    blocks = random.integers(0, 256, (3, 5, 20 * 17), np.uint8)
    blocks[..., ::17] = random.integers(100, 140, (3, 5, 20))
    values = mxfp4_values(constant(blocks))
    expected = gguf.dequantize(blocks, gguf.GGMLQuantizationType.MXFP4)
    assert np.array_equal(values.numpy().astype(np.float32), expected)
    assert np.array_equal(values.numpy(((1, 3), (2, 4), (300, 555))).astype(np.float32), expected[1:3, 2:4, 300:555])
    assert np.array_equal(encode(values, GgmlEncoding("MXFP4"))[0].numpy(), blocks)
