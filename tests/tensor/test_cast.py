from itertools import permutations

import numpy as np
import pytest

from convlib.errors import BadValues
from convlib.kernels.native import WORTH_A_KERNEL
from convlib.tensor.cast import cast
from convlib.tensor.dtypes import FLOATS, LONG_NAMES, numpy_dtype
from convlib.tensor.layout import transpose
from convlib.tensor.stored import constant
from tests.support.mlx_weights import assert_same_bits, from_mlx, to_mlx
from tests.support.oracles import need_module

SIZES = pytest.mark.parametrize("size", [999, WORTH_A_KERNEL + 7], ids=["numpy", "kernel"])


def every_kind_of_value(dtype):
    """All 16-bit values. For F32, also the ties between neighbours of either type, and what lies next to them."""
    if dtype != "F32":
        return np.tile(np.arange(1 << 16, dtype=np.uint16), 2).view(numpy_dtype(dtype))
    tops = np.arange(1 << 20, dtype=np.uint32) << 12
    return np.concatenate([tops - 1, tops, tops + 1]).view(np.float32)


@pytest.mark.parametrize(("source", "target"), list(permutations(FLOATS, 2)))
def test_a_cast_equals_mlxs(source, target):
    values = every_kind_of_value(source)
    expected = from_mlx(to_mlx(values).astype(getattr(need_module("mlx.core"), LONG_NAMES[target])))
    with np.errstate(invalid="ignore"):
        fits = ~(np.isinf(expected) & np.isfinite(values))
    values, expected = values[fits], expected[fits]
    assert len(values) >= WORTH_A_KERNEL
    assert_same_bits(cast(constant(values), target).numpy(), expected)
    few = slice(None, None, 101)
    assert_same_bits(cast(constant(values[few]), target).numpy(), expected[few])


@SIZES
@pytest.mark.parametrize("place", [0, 500, -1])
@pytest.mark.parametrize(
    ("source", "target", "value"), [("BF16", "F16", -65536), ("F32", "F16", 65520), ("F32", "BF16", 3.4e38)]
)
def test_overflow_is_refused(size, place, source, target, value):
    values = np.zeros(size, numpy_dtype(source))
    values[place] = value
    with pytest.raises(BadValues, match=f"too large for {LONG_NAMES[target]}"):
        cast(constant(values), target).numpy()


def test_any_box_of_a_strided_source_gives_the_same_bytes():
    values = np.random.default_rng(0).normal(size=(300, 260)).astype(np.float32)
    values[5, 7] = -np.nan
    tensor = cast(transpose(constant(values), (1, 0)), "BF16")
    assert_same_bits(tensor.numpy(), values.T.astype(numpy_dtype("BF16"), order="C"))
    assert tensor.numpy(((6, 9), (2, 13))).tobytes() == tensor.numpy()[6:9, 2:13].tobytes()
