"""The codebook types have their own bytes, so ggml's encoder is the bar to clear, and ggml's decoder reads both."""

import ml_dtypes  # noqa: F401 (teaches NumPy to read BF16)
import numpy as np
import pytest
from safetensors import safe_open
from xxhash import xxh3_64_hexdigest

from convlib.kernels.codebooks.types import CODEBOOKS
from convlib.tensor.codebook_encoding import VERSION, encode_codebook
from convlib.tensor.dtypes import numpy_dtype
from tests.support.codebooks import empty_blocks, encoded, weighted_errors
from tests.support.libggml import ggml_decode, ggml_encode
from tests.support.oracles import need_hub_model

pytestmark = pytest.mark.parametrize("type", CODEBOOKS)

NEED_IMPORTANCE = ("IQ2_XS", "IQ2_XXS", "IQ1_S")
SHAPE = (16, 1024)


def normal(random):
    return random.normal(0, 0.02, SHAPE)


def every(stride, factor):
    """A row of ones, but for a factor in some columns."""
    return np.where(np.arange(SHAPE[1]) % stride, 1, factor)


TENSORS = {
    "normal": normal,
    "uniform": lambda random: random.uniform(-1, 1, SHAPE),
    "heavy tails": lambda random: random.standard_t(2, SHAPE) * 0.02,
    "outlier columns": lambda random: normal(random) * every(97, 30),
    "uneven groups": lambda random: normal(random) * random.lognormal(0, 1, (16, 32)).repeat(32, axis=1),
    "positive": lambda random: normal(random) + 0.06,
    "sparse": lambda random: normal(random) * (random.random(SHAPE) < 0.2),
    "4-bit": lambda random: np.clip(np.rint(normal(random) * 130), -8, 7) * random.uniform(0.01, 0.03, (16, 1)),
    "large": lambda random: normal(random) * 1e6,
    "subnormal scales": lambda random: normal(random) * 1e-3,
}
# On these, both encoders may well be exact, or both may give zeros.
PLAIN_TENSORS = {
    "zero": lambda random: np.zeros(SHAPE),
    "one": lambda random: np.ones(SHAPE),
    "constant rows": lambda random: np.ones(SHAPE) * random.normal(0, 0.02, (16, 1)),
    "below the least scale": lambda random: normal(random) * 1e-6,
    "vanishing": lambda random: normal(random) * 1e-38,
}
IMPORTANCES = {
    "none": lambda random, values: None,
    "even": lambda random, values: np.ones(SHAPE[1]),
    "skewed": lambda random, values: random.lognormal(0, 3, SHAPE[1]),
    "spikes": lambda random, values: every(61, 1e4),
    "dead columns": lambda random, values: random.lognormal(0, 1, SHAPE[1]) * (random.random(SHAPE[1]) < 0.7),
    "on small columns": lambda random, values: 1 / (np.square(values).mean(axis=0) + 0.01 * values.var() + 1e-20),
}

# If these change, raise VERSION, so that outputs are built again.
DIGESTS = {
    1: {
        "IQ3_S": "54a0f7c477e04c51",
        "IQ3_XXS": "9eb1871f2a5ea277",
        "IQ2_S": "09de372a2b9a1564",
        "IQ2_XS": "3edbd4e6ee79ce2a",
        "IQ2_XXS": "7738e2e634881fd4",
        "IQ1_M": "89e01057151b5b47",
        "IQ1_S": "1f1362aa973a5ef0",
    }
}


def errors(values, type, importance):
    """Ours, then ggml's."""
    both = encoded(values, type, importance), ggml_encode(values, type, importance)
    return [weighted_errors(ggml_decode(blocks, type), values, type, importance) for blocks in both]


def generated(tensors, type):
    random = np.random.default_rng(0)
    for tensor_name, make_values in tensors.items():
        for importance_name, make_importance in IMPORTANCES.items():
            values = make_values(random).astype(np.float32)
            importance = make_importance(random, values)
            if importance is not None:
                yield (tensor_name, importance_name), values, importance.astype(np.float32)
            elif type not in NEED_IMPORTANCE:
                yield (tensor_name, importance_name), values, None


def sample(rows=37):
    """Values that BF16 and F16 both hold, and an importance. NumPy keeps the stream of RandomState as it is."""
    random = np.random.RandomState(0)
    values = random.randint(-31, 32, (4, rows, 512)).sum(axis=0) * 0.5 ** random.randint(8, 11, 512)
    return values.astype(np.float32), random.randint(0, 40, 512).astype(np.float32) ** 2


def test_generated_tensors_have_less_error_than_ggmls(type):
    for name, values, importance in generated(TENSORS, type):
        ours, theirs = errors(values, type, importance)
        assert (ours < theirs).all(), (name, ours / theirs)


def test_constant_and_vanishing_tensors_have_no_more_error_than_ggmls(type):
    for name, values, importance in generated(PLAIN_TENSORS, type):
        ours, theirs = errors(values, type, importance)
        assert (ours <= theirs).all(), (name, ours, theirs)


def test_real_weights_have_less_error_than_ggmls(type):
    with safe_open(need_hub_model("HuggingFaceTB/SmolLM2-135M-Instruct") / "model.safetensors", "np") as file:
        for layer in 0, 14, 29:
            for name, norm in ("self_attn.k_proj", "input"), ("mlp.up_proj", "post_attention"):
                # Four rows of 576 fill nine blocks. The norm before a weight tells how large its inputs are.
                values = file.get_tensor(f"model.layers.{layer}.{name}.weight")[:64].astype(np.float32).reshape(16, -1)
                gains = file.get_tensor(f"model.layers.{layer}.{norm}_layernorm.weight").astype(np.float32)
                ours, theirs = errors(values, type, np.tile(np.square(gains), 4))
                assert (ours < 0.99 * theirs).all(), (layer, name, ours / theirs)


def test_bytes_change_only_with_the_version(type):
    values, importance = sample()
    blocks = encoded(values, type).tobytes() + encoded(values, type, importance).tobytes()
    assert xxh3_64_hexdigest(blocks) == DIGESTS[VERSION][type]


def test_any_tiling_gives_the_same_bytes(type):
    values, importance = sample()
    whole = encoded(values, type, importance)
    by_rows = [encoded(part, type, importance) for part in np.split(values, [1, 4, 21])]
    by_columns = [encoded(values[:, at : at + 256].copy(), type, importance[at : at + 256]) for at in (0, 256)]
    assert np.array_equal(np.vstack(by_rows), whole)
    assert np.array_equal(np.hstack(by_columns), whole)


@pytest.mark.parametrize("dtype", ["BF16", "F16"])
def test_every_float_type_gives_the_same_bytes(type, dtype):
    values, importance = sample()
    narrow = values.astype(numpy_dtype(dtype))
    assert np.array_equal(encoded(narrow, type, importance), encoded(values, type, importance))


@pytest.mark.parametrize("factor", [2.0**-80, 2.0**100])
def test_the_unit_of_importance_does_not_matter(type, factor):
    values, importance = sample()
    assert np.array_equal(encoded(values, type, importance * np.float32(factor)), encoded(values, type, importance))


def test_columns_without_any_importance_are_still_encoded_well(type):
    values, _ = sample()
    even, none = (ggml_decode(encoded(values, type, np.full(512, each, np.float32)), type) for each in (1, 0))
    assert np.square(none - values).sum() < 1.01 * np.square(even - values).sum()


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e8, -3e38])
def test_a_value_that_no_scale_reaches_is_reported(type, value):
    values, importance = sample()
    values[-1, -1] = value
    assert not encode_codebook(type, values, importance, empty_blocks(values.shape, type))
