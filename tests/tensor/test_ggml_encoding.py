import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from convlib.errors import BadValues, ConvlibError
from convlib.tensor.dtypes import FLOATS, numpy_dtype
from convlib.tensor.encoding import decode, encode
from convlib.tensor.ggml_encoding import GgmlEncoding
from convlib.tensor.ggml_types import TYPES as ROWS
from convlib.tensor.layout import slice_axis
from convlib.tensor.stored import constant
from convlib.tensor.tiling import boxes
from tests.support.libggml import ggml_decode, ggml_encode, random_mxfp4

# The codebook types are held to a bound on their error, in tests of their own.
TYPES = [type for type, row in ROWS.items() if row.encoder and not type.startswith(("IQ1", "IQ2", "IQ3"))]
KERNELS = [(type, False) for type in TYPES] + [(type, True) for type in TYPES if ROWS[type].importance != "ignored"]

# Ways to fill a run of values, before it is scaled.
PATTERNS = {
    "normal": lambda random, size: random.standard_normal(size),
    "zero": lambda random, size: np.zeros(size) * random.choice([-1, 1], size),
    "constant": lambda random, size: np.full(size, random.standard_normal()),
    "almost constant": lambda random, size: (
        random.choice([-1, 1]) + random.integers(0, 2, size) * 0.5 ** random.integers(6, 24)
    ),
    "positive": lambda random, size: random.random(size) + random.random(),
    "negative": lambda random, size: -random.random(size) - random.random(),
    "ties": lambda random, size: random.integers(-8, 9, size) / 8,
    "sparse": lambda random, size: random.standard_normal(size) * (random.random(size) < 0.05),
    "outliers": lambda random, size: random.standard_normal(size) * np.where(random.random(size) < 0.03, 1, 1e-3),
}
# From F32's subnormals, through ggml's thresholds and F16's subnormal scales, to the largest real weights.
EXPONENTS = [-146, -135, -126, -122, -100, -75, -50, -45, -40, -24, -18, -14, -10, -6, 0, 6, 12]


def awkward_matrix(random, shape, patterns, exponents, run):
    runs = [
        PATTERNS[random.choice(patterns)](random, run) * 2.0 ** random.choice(exponents)
        for _ in range(-(-shape[0] * shape[1] // run))
    ]
    return np.resize(np.concatenate(runs), shape)


def awkward_importance(random, columns, kind):
    return {
        "even": random.random(columns) + 0.1,
        "wide": 10.0 ** random.uniform(-12, 8, columns),
        "with zeros": random.random(columns) * (random.random(columns) < 0.1),
    }[kind].astype(np.float32)


def encoded(values, type, importance=None):
    return encode(constant(values), GgmlEncoding(type), None if importance is None else constant(importance))[0]


@pytest.mark.parametrize(("type", "guided"), KERNELS)
@given(
    seed=st.integers(0, 2**32),
    dtype=st.sampled_from(FLOATS),
    rows=st.integers(1, 40),
    blocks=st.integers(1, 3),
    patterns=st.lists(st.sampled_from(list(PATTERNS)), min_size=1, max_size=4),
    exponents=st.lists(st.sampled_from(EXPONENTS), min_size=1, max_size=3),
    run=st.sampled_from([16, 32, 256]),
    spread=st.sampled_from(["even", "wide", "with zeros"]),
)
def test_bytes_equal_libggml(type, guided, seed, dtype, rows, blocks, patterns, exponents, run, spread):
    random, columns = np.random.default_rng(seed), blocks * ROWS[type].block_size
    if type == "MXFP4":
        # Below its least scale, ggml's conversion of the exponent to a byte is undefined.
        exponents = [max(exponent, -100) for exponent in exponents]
    # Narrow values are widened here, since a kernel for each float type would take minutes to compile.
    values = awkward_matrix(random, (rows, columns), patterns, exponents, run).astype(numpy_dtype(dtype))
    values = values.astype(np.float32)
    importance = awkward_importance(random, columns, spread) if guided else None
    np.testing.assert_array_equal(encoded(values, type, importance).numpy(), ggml_encode(values, type, importance))


@pytest.mark.parametrize(("type", "guided"), KERNELS)
def test_a_thousand_blocks_of_likely_weights_equal_libggml(type, guided):
    # A sum in the wrong order changes only a few blocks in a hundred.
    random = np.random.default_rng(1)
    values = (random.standard_t(5, (100, 2560)) * 0.02).astype(np.float32)
    importance = random.lognormal(0, 2, 2560).astype(np.float32) if guided else None
    np.testing.assert_array_equal(encoded(values, type, importance).numpy(), ggml_encode(values, type, importance))


@pytest.mark.parametrize("dtype", ["BF16", "F16"])
def test_narrow_floats_are_read_as_they_are(dtype):
    values = awkward_matrix(np.random.default_rng(3), (19, 512), list(PATTERNS), EXPONENTS, 32)
    values = values.astype(numpy_dtype(dtype))
    for type in "Q8_0", "Q6_K":
        np.testing.assert_array_equal(encoded(values, type).numpy(), ggml_encode(values, type))


def test_mxfp4_scales_equal_libggml_around_each_power_of_two():
    peaks = np.outer(2.0 ** np.arange(-120, 29), 1 - np.arange(80) * 2.0**-24).astype(np.float32)
    values = peaks.reshape(-1, 1) * np.linspace(-1, 1, 32, dtype=np.float32)
    np.testing.assert_array_equal(encoded(values, "MXFP4").numpy(), ggml_encode(values, "MXFP4"))


@pytest.mark.parametrize("type", [type for type, row in ROWS.items() if row.block_size > 1])
def test_every_type_is_decoded_as_libggml_does(type):
    blocks = np.random.default_rng(4).integers(0, 64, (70, ROWS[type].row_bytes(512)), np.uint8)
    decoded = decode([constant(blocks)], GgmlEncoding(type), 512, "F32").numpy()
    np.testing.assert_array_equal(decoded, ggml_decode(blocks, type))


def test_every_finite_f16_is_read_and_written_as_libggml_does():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    halves = halves[np.isfinite(halves)]
    between = (halves[:-1].astype(np.float32) + halves[1:]) / 2
    # A constant block of Q4_1 stores its value as F16.
    for values in halves, between, np.nextafter(between, 0):
        blocks = np.repeat(values[:, None], 32, axis=1)
        np.testing.assert_array_equal(encoded(blocks, "Q4_1").numpy(), ggml_encode(blocks, "Q4_1"))


@pytest.mark.parametrize("type", ["Q4_0", "Q4_K", "Q6_K"])
@given(limit=st.integers(100, 20_000))
def test_any_tiling_gives_each_expert_its_own_importance(type, limit):
    random = np.random.default_rng(2)
    values, importance = random.standard_normal((3, 21, 512), np.float32), random.random((3, 512), np.float32)
    blocks = encoded(values, type, importance)
    tiled = b"".join(blocks.numpy(box).tobytes() for box in boxes(blocks.shape, limit))
    assert tiled == b"".join(
        ggml_encode(*expert).tobytes() for expert in zip(values, [type] * 3, importance, strict=True)
    )


@pytest.mark.parametrize(
    ("dtype", "type", "guided"),
    [("BF16", "Q8_0", False), ("F16", "Q8_0", False), *(("F32", *each) for each in KERNELS)],
)
def test_nan_and_infinity_are_refused_wherever_they_are(dtype, type, guided):
    for value, place in (np.nan, (0, 0)), (np.inf, (18, 511)), (-np.inf, (7, 257)):
        values = np.ones((19, 512), numpy_dtype(dtype))
        values[place] = value
        with pytest.raises(BadValues, match="NaN or infinity"):
            encoded(values, type, np.ones(512, np.float32) if guided else None).numpy()


@pytest.mark.parametrize(("type", "guided"), KERNELS)
def test_a_value_is_refused_or_survives_whatever_its_size(type, guided):
    importance, refused = np.ones(256, np.float32) if guided else None, 0
    for value in (sign * 2.0**exponent for sign in (1, -1) for exponent in range(10, 128)):
        values = np.full((1, 256), 0.5, np.float32)
        values[0, 100] = value
        try:
            blocks = encoded(values, type, importance).numpy()
        except BadValues as error:
            assert f"too large for the scales of {type}" in str(error)
            assert abs(value) > 65504
            refused += 1
        else:
            # Q1_0 gives a whole block the mean magnitude.
            expected = value / 128 if type == "Q1_0" else value
            assert ggml_decode(blocks, type)[0, 100] == pytest.approx(expected, rel=0.1)
    assert refused > 190


def test_rows_that_do_not_divide_are_refused_when_planning():
    with pytest.raises(ConvlibError, match="Rows of 576 weights do not divide into Q4_K blocks of 256"):
        encoded(np.zeros((2, 576), np.float32), "Q4_K")


@given(limit=st.integers(5, 600))
def test_mxfp4_codes_move_without_changing_a_value(limit):
    weights, values = random_mxfp4((3, 10, 96))
    # As gpt-oss keeps its up projection: in every second row.
    (blocks,) = encode(slice_axis(weights, 1, 1, step=2), GgmlEncoding("MXFP4"))
    tiled = np.concatenate([blocks.numpy(box).ravel() for box in boxes(blocks.shape, limit)]).reshape(blocks.shape)
    np.testing.assert_array_equal(gguf.dequantize(tiled, gguf.GGMLQuantizationType.MXFP4), values[:, 1::2])


def test_an_mxfp4_scale_of_nan_is_refused():
    weights, _ = random_mxfp4((2, 64), scales=[127, 255])
    with pytest.raises(BadValues, match="MXFP4 scale that is NaN"):
        encode(weights, GgmlEncoding("MXFP4"))[0].numpy()


def test_importance_of_the_wrong_length_never_reaches_a_kernel():
    with pytest.raises(ValueError, match="32 importances do not fit rows of 64"):
        encoded(np.ones((1, 64), np.float32), "Q4_0", np.ones(32, np.float32)).numpy()
