"""The oracle is the installed MLX, so these also fail when a release changes its rounding."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from convlib.errors import BadValues, ConvlibError
from convlib.tensor.dtypes import FLOATS, numpy_dtype
from convlib.tensor.encoding import decode, encode
from convlib.tensor.mlx_encoding import MODES, MlxEncoding, mlx_encoding
from convlib.tensor.stored import constant
from tests.support.mlx_weights import assert_same_bits, hard_weights, many_hard_groups, mlx_parts, mlx_values, our_parts

EVERY = [MlxEncoding(mode, bits, size) for mode, (widths, sizes) in MODES.items() for bits in widths for size in sizes]
MINIFLOATS = [encoding for encoding in EVERY if encoding.mode != "affine"]
EACH_KERNEL = [mlx_encoding(), mlx_encoding(fit="search"), *MINIFLOATS]


def label(value):
    return f"{value.mode}-{value.bits}-{value.group_size}-{value.fit}" if isinstance(value, MlxEncoding) else None


def our_values(parts, encoding, dtype):
    return decode([*map(constant, parts)], encoding, parts[0].shape[-1] * 32 // encoding.bits, dtype).numpy()


def assert_encodes_as_mlx(weights, encoding):
    ours, theirs = our_parts(weights, encoding), mlx_parts(weights, encoding)
    assert [(part.dtype, part.shape) for part in ours] == [(part.dtype, part.shape) for part in theirs]
    groups = weights.astype(np.float64).reshape(-1, encoding.group_size)
    compared = np.ones(len(groups), bool)
    if encoding.mode.startswith("mx"):
        # MLX's scale byte wraps round for these. They have a test of their own.
        target = (np.abs(groups).max(axis=1) / {4: 6, 8: 448}[encoding.bits]).astype(np.float32).astype(weights.dtype)
        compared = (target == 0) | (target.astype(np.float64) > 2.0**-128)
    for our, their in zip(ours, theirs, strict=True):
        assert_same_bits(our.reshape(len(groups), -1)[compared], their.reshape(len(groups), -1)[compared])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("mode", MODES)
@given(data=st.data())
def test_encoding_equals_mlx(mode, dtype, data):
    encoding = data.draw(st.sampled_from([encoding for encoding in EVERY if encoding.mode == mode]))
    assert_encodes_as_mlx(data.draw(hard_weights(encoding.group_size, dtype)), encoding)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("encoding", EVERY, ids=label)
def test_thousands_of_hard_groups_equal_mlx(encoding, dtype):
    assert_encodes_as_mlx(many_hard_groups(encoding.group_size, dtype), encoding)


@pytest.mark.parametrize("dtype", ["BF16", "F16"])
@pytest.mark.parametrize("encoding", MINIFLOATS, ids=label)
def test_every_16_bit_value_as_a_groups_largest_equals_mlx(encoding, dtype):
    with np.errstate(invalid="ignore"):
        largest = np.arange(1 << 15, dtype=np.uint16).view(numpy_dtype(dtype)).astype(np.float32)
    largest = largest[np.isfinite(largest), None]
    weights = largest * np.random.default_rng(0).uniform(-1, 1, (len(largest), encoding.group_size))
    weights[:, :1] = largest
    assert_encodes_as_mlx(weights.astype(np.float32).astype(numpy_dtype(dtype)), encoding)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("encoding", EVERY, ids=label)
def test_decoding_any_codes_and_scales_equals_mlx(encoding, dtype):
    random = np.random.default_rng(1)
    layout = [(length, numpy_dtype(kind)) for length, kind in encoding.parts(384, dtype)]
    noise = [random.integers(0, 256, (203, length * kind.itemsize), np.uint8).view(kind) for length, kind in layout]
    real = mlx_parts(random.normal(size=(7, 384)).astype(numpy_dtype(dtype)), encoding)
    for parts in (noise, real):
        assert_same_bits(our_values(parts, encoding, dtype), mlx_values(parts, encoding, dtype))


def test_decoding_to_a_wider_type_rounds_as_mlx_does():
    encoding = mlx_encoding(bits=8)
    parts = mlx_parts(np.random.default_rng(2).normal(size=(5, 128)).astype(numpy_dtype("BF16")), encoding)
    assert_same_bits(our_values(parts, encoding, "F32"), mlx_values(parts, encoding, "F32"))


@pytest.mark.parametrize("dtype", ["BF16", "F32"])
@pytest.mark.parametrize("mode", ["mxfp4", "mxfp8"])
def test_a_vanishing_group_does_not_decode_to_infinity(mode, dtype):
    weights = np.repeat(2.0 ** np.arange(-133, -115)[:, None], 32, axis=1).astype(numpy_dtype(dtype))
    encoding = mlx_encoding(mode)
    decoded = mlx_values(our_parts(weights, encoding), encoding, dtype)
    assert np.abs(decoded.astype(np.float64) - weights.astype(np.float64)).max() <= 2.0**-125
    # Once this fails, MLX has mended its wrap, and the kernel should match it here too.
    assert not np.isfinite(mlx_values(mlx_parts(weights, encoding), encoding, dtype).astype(np.float32)).all()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("encoding", EACH_KERNEL, ids=label)
@given(place=st.integers(0, 19 * 64 - 1), value=st.sampled_from([np.nan, -np.nan, np.inf, -np.inf]))
def test_nan_or_infinity_anywhere_is_refused(encoding, dtype, place, value):
    weights = np.ones((19, 64), numpy_dtype(dtype))
    weights.flat[place] = value
    with pytest.raises(BadValues, match="NaN or infinity"):
        our_parts(weights, encoding)


@pytest.mark.parametrize("fit", ["range", "search"])
def test_a_scale_that_overflows_is_refused(fit):
    weights = np.resize([3e38, -3e38], (1, 64)).astype(numpy_dtype("BF16"))
    with pytest.raises(BadValues, match="too far apart"):
        our_parts(weights, mlx_encoding(fit=fit))


@pytest.mark.parametrize("encoding", EACH_KERNEL, ids=label)
def test_any_rows_give_the_same_bytes_and_nothing_is_written_past_them(encoding):
    weights = np.random.default_rng(3).normal(size=(23, 192)).astype(numpy_dtype("BF16"))
    importance = np.random.default_rng(4).lognormal(size=192).astype(np.float32)
    expected = our_parts(weights, encoding, importance)
    for start, stop in [(0, 0), (0, 1), (3, 10), (5, 22)]:
        parts = [np.full_like(part, 7) for part in expected]
        encoding.encode(weights[start:stop], importance, [part[start:stop] for part in parts])
        for part, whole in zip(parts, expected, strict=True):
            assert_same_bits(part[start:stop], whole[start:stop])
            assert (part[:start] == 7).all() and (part[stop:] == 7).all()


def test_parts_of_another_width_are_refused():
    codes, scales, biases = our_parts(np.ones((2, 128), np.float32), mlx_encoding(bits=4))
    with pytest.raises(BadValues, match="do not fit 8 bits"):
        mlx_encoding(bits=8).decode([codes, scales, biases], np.empty((2, 128), np.float32))


def test_defaults_are_mlxs():
    mx = pytest.importorskip("mlx.core")
    for mode in MODES:
        shapes = [part.shape for part in mx.quantize(mx.zeros((1, 128)), mode=mode)]
        assert [(1, length) for length, _ in mlx_encoding(mode).parts(128, "F32")] == shapes
        assert len(mlx_encoding(mode).part_names) == len(shapes)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"bits": 7}, "no bits = 7. Choose from: 2, 3, 4, 5, 6, 8"),
        ({"bits": 4.0}, "no bits = 4.0"),
        ({"group_size": 0}, "no group_size = 0"),
        ({"mode": "nvfp4", "group_size": 32}, "Choose from: 16"),
        ({"mode": "mxpf4"}, "Did you mean 'mxfp4'"),
        ({"mode": ["affine"]}, "Unknown mode"),
        ({"fit": "serch"}, "Did you mean 'search'"),
        ({"mode": "mxfp4", "fit": "search"}, "affine mode"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ConvlibError, match=message):
        mlx_encoding(**settings)


@pytest.mark.parametrize(
    ("weights", "message"), [(np.ones((2, 96), "f4"), "Rows of 96"), (np.ones((2, 64)), "float64")]
)
def test_weights_that_do_not_fit_are_refused(weights, message):
    with pytest.raises(ConvlibError, match=message):
        encode(constant(weights), mlx_encoding())
