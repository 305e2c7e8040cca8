"""Any chain of layout operations equals NumPy's, in any tiling."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from convlib.files import LocalFile
from convlib.tensor import layout, stored
from convlib.tensor.base import cut
from convlib.tensor.tiling import boxes


def _factors(draw, size):
    shape = []
    while size > 1 and len(shape) < 3:
        shape.append(draw(st.sampled_from([n for n in range(1, size + 1) if size % n == 0])))
        size //= shape[-1]
    return (*shape, size)


def _step(draw, tensor, array):
    axis = draw(st.integers(0, array.ndim - 1))
    match draw(st.sampled_from(["slice", "transpose", "reshape", "concatenate", "stack", "broadcast"])):
        case "slice":
            start, step = draw(st.integers(0, array.shape[axis] - 1)), draw(st.integers(1, 3))
            kept = range(start, array.shape[axis], step)
            return layout.slice_axis(tensor, axis, start, None, step), array.take(kept, axis)
        case "transpose":
            axes = draw(st.permutations(range(array.ndim)))
            return layout.transpose(tensor, axes), array.transpose(axes)
        case "reshape":
            shape = _factors(draw, array.size)
            return layout.reshape(tensor, shape), array.reshape(shape)
        case "concatenate":
            first = layout.slice_axis(tensor, axis, 0, 1)
            return layout.concatenate([first, tensor], axis), np.concatenate([array.take([0], axis), array], axis)
        case "stack":
            return layout.stack([tensor, tensor]), np.stack([array, array])
    return layout.broadcast(tensor, (2, *array.shape)), np.broadcast_to(array, (2, *array.shape))


@settings(max_examples=200)
@given(st.data(), st.lists(st.integers(1, 6), min_size=1, max_size=3), st.sampled_from([16, 64, 1 << 20]))
def test_chains_equal_numpy_in_any_tiling(tmp_path_factory, data, shape, span):
    array = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
    path = tmp_path_factory.getbasetemp() / "layout.bin"
    path.write_bytes(b"x" + array.tobytes())
    tensor = stored.Stored(array.shape, "I32", LocalFile.open(path), 1, "weight")
    for _ in range(data.draw(st.integers(1, 4))):
        tensor, array = _step(data.draw, tensor, array)
    with pytest.MonkeyPatch.context() as patch:
        # Small limits bring the strided reads into play.
        patch.setattr(stored, "SPAN_BYTES", span)
        patch.setattr(stored, "WORTH_SKIPPING", span // 2)
        tiles = list(boxes(tensor.shape, data.draw(st.integers(1, array.size))))
        assert b"".join(tensor.numpy(box).tobytes() for box in tiles) == array.tobytes()
        starts = [data.draw(st.integers(0, length - 1)) for length in array.shape]
        box = tuple((at, data.draw(st.integers(at + 1, n))) for at, n in zip(starts, array.shape, strict=True))
        assert np.array_equal(tensor.numpy(box), cut(array, box))


@pytest.mark.parametrize(("dtype", "kind"), [("U8", np.uint8), ("U64", np.uint64)])
def test_reinterpreting_keeps_the_bytes_in_any_tiling(dtype, kind):
    array = np.arange(24, dtype=np.uint32).reshape(3, 8) * 0x01020304
    tensor = layout.reinterpret(stored.constant(array), dtype)
    assert tensor.shape == array.view(kind).shape
    assert b"".join(tensor.numpy(box).tobytes() for box in boxes(tensor.shape, 2)) == array.tobytes()
