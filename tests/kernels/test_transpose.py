import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from convlib.tensor.base import copy_into
from convlib.tensor.dtypes import numpy_dtype


@pytest.mark.parametrize("dtype", ["U8", "BF16", "F32", "I64"])
@given(
    lengths=st.sampled_from([(1, 16, 4099), (3, 257, 130), (2, 17, 2100), (40, 50, 70), (1, 15, 5000), (1, 512, 256)]),
    axes=st.permutations(range(3)),
    steps=st.tuples(*[st.sampled_from([1, 1, 2, -1])] * 3),
    margin=st.sampled_from([0, 3]),
)
def test_a_strided_copy_equals_numpys_and_stays_in_its_target(dtype, lengths, axes, steps, margin):
    kind = numpy_dtype(dtype)
    shape = [length * abs(step) for length, step in zip(lengths, steps, strict=True)]
    stored = np.frombuffer(np.random.default_rng(0).bytes(np.prod(shape) * kind.itemsize), kind).reshape(shape)
    source = stored[tuple(slice(None, None, step) for step in steps)].transpose(axes)
    ours, expected = (np.zeros([length + margin for length in source.shape], kind) for _ in range(2))
    inside = tuple(slice(margin // 2, margin // 2 + length) for length in source.shape)
    copy_into(ours[inside], source)
    expected[inside] = source
    assert ours.tobytes() == expected.tobytes()
