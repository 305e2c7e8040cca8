"""Functions recorded by the tracer and replayed as lazy tensors give MLX's own bytes, in any tiling."""

import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import msgspec
import numpy as np
import pytest

from convlib.tensor.base import cut
from convlib.tensor.stored import constant
from convlib.tensor.tiling import boxes
from convlib.tensor.whole import Whole
from convlib.tracer import Refusal
from convlib.tracer.graph import record
from convlib.tracer.replaying import Operation, replay
from tests.support.models import BF16, random_weights

SHAPES = {"a": (6, 4, 8), "b": (6, 4, 8), "row": (8,)}
TILED = {
    "itself": lambda a, b, row: a,
    "stack": lambda a, b, row: mx.stack([a, b, a], axis=1),
    "experts": lambda a, b, row: mx.stack([b, a, b]),
    "fuse": lambda a, b, row: mx.concatenate([a, b[..., :3]], axis=-1),
    "split": lambda a, b, row: mx.split(a, [1, 3], axis=-2)[1],
    "interleaved": lambda a, b, row: a[1:, ::2, 1::3],
    "index": lambda a, b, row: a[-2],
    "two indexes": lambda a, b, row: a[3, :, 5],
    "transpose": lambda a, b, row: a.moveaxis(2, 0),
    "regroup": lambda a, b, row: a.flatten(0, 1).reshape(3, 2, 32).swapaxes(0, 1).reshape(24, 8),
    "repeat": lambda a, b, row: mx.repeat(a, 2, axis=1),
    "norm offset": lambda a, b, row: row + 1.0,
    "scale": lambda a, b, row: -(a * row - b) / 0.3,
    "wider": lambda a, b, row: (a.astype(mx.float32) * 1.7).astype(mx.float16),
    "view": lambda a, b, row: a.view(mx.uint32),
    "pad": lambda a, b, row: mx.pad(a, [(0, 2), (0, 0), (1, 3)], constant_values=2),
    "filled": lambda a, b, row: mx.ones((3, 5), mx.bfloat16),
    "constant": lambda a, b, row: mx.array([1.5, -2.0]),
}
WHOLE = {
    "exp": lambda a, b, row: -mx.exp(row.astype(mx.float32)),
    "normalize": lambda a, b, row: b / mx.linalg.norm(b, axis=-1, keepdims=True),
    "product": lambda a, b, row: (b @ a.swapaxes(1, 2)).T,
    "reverse": lambda a, b, row: a[::-1],
    "take": lambda a, b, row: a[mx.array([4, 0, 2])],
    "integers": lambda a, b, row: (row * 100).astype(mx.int32) + 1,
    "no source": lambda a, b, row: mx.arange(5),
}


def replayed(functions, weights, folder):
    def function(arrays):
        return {name: each(**arrays) for name, each in functions.items()}

    arrays = {
        name: mx.array(weight.astype(np.float32)).astype(TYPES[weight.dtype.type]) for name, weight in weights.items()
    }
    recorded = record(function, {name: mx.zeros_like(arrays[name]) for name in sorted(arrays)}, folder)
    operations = msgspec.json.decode(json.dumps(recorded["operations"]), type=list[Operation])
    tensors = replay(operations, recorded["outputs"], [constant(weights[name]) for name in sorted(weights)])
    return tensors, function(arrays), recorded["unused"]


TYPES = {BF16: mx.bfloat16, np.float16: mx.float16, np.float32: mx.float32}


@pytest.fixture(autouse=True)
def on_cpu():
    with mx.stream(mx.cpu):
        yield


@pytest.mark.parametrize(("dtype", "hard"), [(BF16, WHOLE), (np.float16, {}), (np.float32, {})])
def test_every_primitive_gives_the_bytes_of_mlx(tmp_path, dtype, hard):
    tensors, expected, _ = replayed(TILED | hard, random_weights(SHAPES, dtype), tmp_path)
    assert {name for name, tensor in tensors.items() if isinstance(tensor, Whole)} == set(hard)
    for name, tensor in tensors.items():
        values = tensor.numpy()
        assert values.shape == expected[name].shape, name
        assert values.tobytes() == bytes(mx.contiguous(expected[name]).view(mx.uint8)), name
        for box in list(boxes(tensor.shape, 40))[-1 if name in WHOLE else 0 :]:
            assert tensor.numpy(box).tobytes() == cut(values, box).tobytes(), name


def test_a_whole_tensor_takes_only_its_own_sources_and_weighs_them(tmp_path):
    tensors, _, idle = replayed({name: WHOLE[name] for name in ("exp", "normalize")}, random_weights(SHAPES), tmp_path)
    assert [source.shape for source in tensors["exp"].inputs] == [(8,)]
    assert idle == ["a"]
    assert tensors["normalize"].working_bytes(((0, 1), (0, 1), (0, 8))) > 2 * tensors["normalize"].nbytes


def test_a_whole_tensor_keeps_its_formula_between_traces_and_runs_on_any_thread(tmp_path):
    weights = random_weights(SHAPES)
    first, second = (replayed(functions, weights, tmp_path)[0] for functions in (WHOLE, TILED | WHOLE))
    assert len({tensor.formula for tensor in first.values()}) == len(WHOLE)
    assert all(tensor.formula == second[name].formula for name, tensor in first.items())
    with ThreadPoolExecutor(3) as pool:
        results = pool.map(lambda tensor: pickle.loads(pickle.dumps(tensor)).numpy().tobytes(), first.values())
    assert list(results) == [second[name].numpy().tobytes() for name in first]


def test_a_weight_left_random_is_refused(tmp_path):
    with pytest.raises(Refusal, match="nothing for head, which would be left random"):
        replayed(
            {"head": lambda a, b, row: mx.random.normal((3,), key=mx.random.key(0))}, random_weights(SHAPES), tmp_path
        )
