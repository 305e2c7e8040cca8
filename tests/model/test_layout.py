import numpy as np
import pytest

from convlib.model.layout import pair_halves, pair_neighbours
from convlib.tensor.stored import constant


@pytest.mark.parametrize("shape", [(12,), (12, 5)])
def test_rows_are_paired_for_llama_cpp_and_back(shape):
    rows = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    paired = pair_neighbours(constant(rows), head_dim=6)
    assert np.array_equal(paired.numpy(), rows[[0, 3, 1, 4, 2, 5, 6, 9, 7, 10, 8, 11]])
    assert np.array_equal(pair_halves(paired, head_dim=6).numpy(), rows)
