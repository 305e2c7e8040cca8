import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from convlib.errors import BadValues
from convlib.passes.adapters.dora import ColumnNorms
from convlib.tensor.base import cut
from convlib.tensor.cast import unrounded
from convlib.tensor.merge import merge, merge_decomposed
from convlib.tensor.stored import constant
from convlib.tensor.tiling import boxes
from tests.support.models import BF16

DTYPES = st.sampled_from([BF16, np.float16, np.float32])
SIZES = st.tuples(st.integers(1, 11), st.integers(1, 70), st.integers(1, 20))


def operands(rows, columns, rank, dtype, experts=()):
    random = np.random.default_rng([rows, columns, rank])
    shapes = (rows, columns), (rows, rank), (rank, columns)
    weight, left, right = (random.standard_normal((*experts, *shape), np.float32) for shape in shapes)
    return weight.astype(dtype), left, right


def in_order(weight, left, right, scale):
    """In float64 a product of two float32 is exact, so this is a fused multiply-add but for rare double roundings."""
    product = np.zeros(weight.shape, np.float32)
    for term in range(left.shape[-1]):
        product = (left[..., term, None].astype(np.float64) * right[..., None, term, :] + product).astype(np.float32)
    return (weight.astype(np.float32) + product * np.float32(scale)).astype(weight.dtype)


@given(SIZES, DTYPES, st.sampled_from([(), (3,)]))
def test_terms_are_added_in_order_and_rounded_once(sizes, dtype, experts):
    arrays = operands(*sizes, dtype, experts)
    assert merge(*map(constant, arrays), 0.3).numpy().tobytes() == in_order(*arrays, 0.3).tobytes()


@pytest.mark.parametrize(("columns", "rank"), [(2 * 2048 + 37, 16), (50, 2100)])
def test_a_right_factor_larger_than_the_scratch(columns, rank):
    arrays = operands(5, columns, rank, BF16)
    assert merge(*map(constant, arrays), 2).numpy().tobytes() == in_order(*arrays, 2).tobytes()


@given(SIZES, DTYPES, st.integers(1, 300), st.sampled_from([None, 0, 1]))
def test_any_tiling_gives_the_same_bytes(sizes, dtype, limit, axis):
    tensors = [*map(constant, operands(*sizes, dtype)), 0.3]
    if axis is None:
        merged = merge(*tensors)
    else:
        lengths = constant(np.linspace(1, 2, sizes[axis], dtype=np.float32))
        norms = ColumnNorms(unrounded(merge(*tensors)), "weight").output("norms") if axis else None
        merged = merge_decomposed(*tensors, lengths, norms)
    whole = merged.numpy()
    for box in boxes(merged.shape, limit):
        assert merged.numpy(box).tobytes() == cut(whole, box).tobytes()


@pytest.mark.parametrize("column", [3, 17])
@pytest.mark.parametrize(("dtype", "value"), [(np.float16, 1e6), (BF16, np.nan), (np.float32, -np.inf)])
def test_a_result_that_is_not_finite_is_an_error(dtype, value, column):
    weight, left, right = operands(6, 18, 2, dtype)
    right[1, column] = value
    with pytest.raises(BadValues, match="once its adapter is merged"):
        merge(*map(constant, (weight, left, right)), 1).numpy()
