import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from convlib.formats.shards import cut_shards
from convlib.tensor.cast import cast
from convlib.tensor.encoding import decode, encode, moves, stored_encoding
from convlib.tensor.ggml_encoding import GgmlEncoding
from convlib.tensor.layout import concatenate, reshape, slice_axis, stack, transpose
from convlib.tensor.mlx_encoding import mlx_encoding
from convlib.tensor.stored import constant
from tests.support.models import BF16
from tests.support.oracles import need_module
from tests.support.quantized import same_bits

Q4, MXFP4 = mlx_encoding(), mlx_encoding("mxfp4")


def packed(encoding, shape=(4, 6, 128), seed=0):
    """Arbitrary codes, which no quantizer would choose again, with their arrays."""
    random, arrays = np.random.default_rng(seed), []
    for length, dtype in encoding.parts(shape[-1], "BF16"):
        part = (*shape[:-1], length)
        if dtype == "BF16":
            arrays.append(random.standard_normal(part).astype(BF16))
        else:
            arrays.append(
                random.integers(0, 1 << 32, part, "u4") if dtype == "U32" else random.integers(110, 125, part, "u1")
            )
    return decode([constant(array) for array in arrays], encoding, shape[-1], "BF16"), arrays


def swapped(tensor):
    return transpose(tensor, (0, 2, 1))


# Each is given with what it does to a packed array.
ROW_WISE = [
    (lambda t: t, lambda a: a),
    (lambda t: slice_axis(t, 1, 1, None, 2), lambda a: a[:, 1::2]),
    (lambda t: swapped(slice_axis(swapped(t), 2, 1, 6, 3)), lambda a: a[:, 1:6:3]),
    (lambda t: transpose(t, (1, 0, 2)), lambda a: a.swapaxes(0, 1)),
    (lambda t: transpose(transpose(t, (2, 0, 1)), (2, 1, 0)), lambda a: a.swapaxes(0, 1)),
    (lambda t: reshape(t, (3, 8, -1)), lambda a: a.reshape(3, 8, -1)),
    (lambda t: transpose(reshape(swapped(t), (4, -1, 2, 3)), (0, 2, 3, 1)), lambda a: a.reshape(4, 2, 3, -1)),
    (lambda t: stack([t, t]), lambda a: np.stack([a, a])),
    (lambda t: swapped(concatenate([swapped(t), swapped(slice_axis(t, 1, 4))], 2)), lambda a: np.hstack([a, a[:, 4:]])),
    (lambda t: cast(cast(t, "F32"), "BF16"), lambda a: a),
]


@pytest.mark.parametrize("encoding", [Q4, mlx_encoding(bits=3, group_size=32), MXFP4, mlx_encoding("nvfp4")], ids=str)
@pytest.mark.parametrize(("operation", "on_arrays"), ROW_WISE)
def test_codes_follow_operations_on_whole_rows(encoding, operation, on_arrays):
    tensor, arrays = packed(encoding)
    parts = encode(operation(tensor), encoding)
    assert stored_encoding(operation(tensor)) == encoding
    assert all(same_bits(part.numpy(), on_arrays(array)) for part, array in zip(parts, arrays, strict=True))
    assert same_bits(decode(parts, encoding, 128, "BF16").numpy(), operation(tensor).numpy())


@pytest.mark.parametrize(
    "operation",
    [
        swapped,
        lambda t: slice_axis(t, 2, 0, 64),
        lambda t: reshape(t, (128, 256)),
        lambda t: reshape(swapped(t), (128, 2, 128)),
        lambda t: concatenate([t, t], 2),
        lambda t: concatenate([t, swapped(t)]),
        lambda t: concatenate([t, packed(mlx_encoding(bits=8), t.shape)[0]]),
        lambda t: concatenate([t, constant(t.numpy())]),
    ],
)
def test_anything_else_is_quantized_from_its_values(operation):
    tensor = operation(packed(Q4, (2, 128, 128))[0])
    assert not moves(tensor, Q4)
    pairs = zip(encode(tensor, Q4), encode(constant(tensor.numpy()), Q4), strict=True)
    assert all(same_bits(ours.numpy(), plain.numpy()) for ours, plain in pairs)


def test_only_the_same_encoding_takes_the_codes():
    tensor, (codes, scales, _) = packed(Q4)
    assert moves(tensor, mlx_encoding(fit="search"))
    assert not any(moves(tensor, other) for other in (mlx_encoding(group_size=32), MXFP4, GgmlEncoding("MXFP4")))
    parts = encode(cast(tensor, "F32"), Q4)
    assert same_bits(parts[0].numpy(), codes)
    assert same_bits(parts[1].numpy(), scales.astype("f4"))


def test_mxfp4_moves_into_ggmls_blocks():
    gguf = need_module("gguf")
    tensor = swapped(slice_axis(swapped(packed(MXFP4)[0]), 2, 1, None, 2))
    (blocks,) = encode(tensor, GgmlEncoding("MXFP4"))
    assert np.array_equal(gguf.dequantize(blocks.numpy(), gguf.GGMLQuantizationType.MXFP4), tensor.numpy().astype("f4"))


@given(
    st.sampled_from([mlx_encoding(bits=5), mlx_encoding("mxfp8")]), st.sets(st.integers(0, 832), min_size=2, max_size=2)
)
def test_a_range_of_columns_decodes_as_in_the_whole_row(encoding, ends):
    tensor, (low, high) = packed(encoding, (3, 832))[0], sorted(ends)
    assert same_bits(tensor.numpy(((1, 3), (low, high))), tensor.numpy()[1:3, low:high])


@given(st.integers(1_000, 20_000))
def test_shards_hold_the_same_weights_whether_moved_quantized_or_plain(limit):
    weights = {f"layers.{layer}.proj": packed(Q4, (6 + layer, 128))[0] for layer in range(12)}

    def shards(encoding):
        tensors = {f"{name}.norm": constant(np.ones(128, BF16)) for name in weights}
        for name, weight in weights.items():
            parts = (
                zip(encoding.part_names, encode(weight, encoding), strict=True) if encoding else [("weight", weight)]
            )
            tensors |= {f"{name}.{part}": tensor for part, tensor in sorted(parts, key=lambda item: item[0])}
        return [
            {name.replace("scales", "weight").replace("biases", "weight") for name in s}
            for s in cut_shards(tensors, limit)
        ]

    assert len(shards(None)) > 1
    assert shards(None) == shards(Q4) == shards(mlx_encoding(bits=8)) == shards(MXFP4)
