import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from convlib.errors import BadValues
from convlib.tensor.dtypes import numpy_dtype
from convlib.tensor.fp8 import scaled_fp8
from convlib.tensor.stored import constant
from tests.support.quantized import E4M3, same_bits


@pytest.mark.parametrize("kind", ["F8_E4M3", "F8_E5M2"])
@pytest.mark.parametrize("dtype", ["BF16", "F16", "F32"])
def test_every_code_has_its_value_or_is_refused(kind, dtype):
    codes = np.arange(256, dtype=np.uint8).view(numpy_dtype(kind))
    finite, scale = np.isfinite(codes.astype("f4")), np.full((1, 1), 0.37, "f4")

    def decoded(row):
        return scaled_fp8(constant(row[None]), constant(scale), (1, 256), dtype).numpy()

    assert same_bits(decoded(codes[finite]), (codes[finite].astype("f4") * scale).astype(numpy_dtype(dtype)))
    for code in codes[~finite]:
        for length in (1, 16):
            with pytest.raises(BadValues, match="NaN"):
                decoded(np.full(length, code))


def test_a_product_too_large_for_its_type_is_refused():
    with pytest.raises(BadValues, match="too large for float16"):
        scaled_fp8(constant(np.full((1, 16), 448, E4M3)), constant(np.full((1, 1), 200, "f4")), (1, 16), "F16").numpy()


@given(st.data(), st.integers(1, 20), st.integers(1, 70))
def test_any_box_of_any_blocks_has_the_same_values(data, height, width):
    random = np.random.default_rng(0)
    codes = (random.standard_normal((2, 37, 130)) * 60).astype(E4M3)
    scales = random.random((2, -(-37 // height), -(-130 // width)), np.float32)
    expected = codes.astype("f4") * scales.repeat(height, 1).repeat(width, 2)[:, :37, :130]
    ends = [sorted(data.draw(st.sets(st.integers(0, length), min_size=2, max_size=2))) for length in codes.shape]
    values = scaled_fp8(constant(codes), constant(scales), (height, width), "F32").numpy(tuple(map(tuple, ends)))
    assert same_bits(values, expected[tuple(slice(*pair) for pair in ends)])
