"""A light LoRA on a BF16 base is rounded once, by the output's encoding. Float64 and PEFT's logits are the judges."""

import gguf
import mlx.core as mx
import numpy as np
import pytest

from convlib.errors import BadValues
from convlib.tasks import convert
from convlib.tensor.cast import cast, round_to
from convlib.tensor.elementwise import add
from convlib.tensor.encoding import encode
from convlib.tensor.layout import reshape, slice_axis, stack, transpose
from convlib.tensor.merge import merge
from convlib.tensor.mlx_encoding import mlx_encoding
from convlib.tensor.stored import constant
from tests.support.adapters import load_pretrained, logits, lora_pairs, pretend_to_train, save_adapter
from tests.support.llama_cpp import only_file
from tests.support.mlx_weights import to_mlx
from tests.support.models import BF16, load_weights, make_llama

MODULE = "model.layers.1.mlp.down_proj"
NAME = f"{MODULE}.weight"
LIGHT = 0.005


def wide(array):
    return np.array(array.astype(mx.float32)).astype(np.float64)


@pytest.fixture(scope="module")
def two_adapters(tmp_path_factory):
    """The keys of a build, and the merged weight."""
    folder = tmp_path_factory.mktemp("light")
    weight = make_llama(folder / "base")[NAME]
    exact, adapters = weight.astype(np.float64), []
    for seed in (1, 2):
        a, b = (pairs := lora_pairs({NAME: weight.shape}, seed=seed, size=LIGHT)).values()
        exact += 3 * b.astype(np.float64) @ a
        adapters.append(save_adapter(folder / f"adapter{seed}", pairs))
    return {"source": folder / "base", "adapters": adapters}, exact


@pytest.mark.parametrize("target", ["safetensors", "mlx"])
@pytest.mark.parametrize("dtype", [None, "float16", "float32"])
def test_floats(two_adapters, tmp_path, target, dtype):
    keys, exact = two_adapters
    convert(target=target, output=tmp_path, **keys, **({"dtype": dtype} if dtype else {}))
    found = load_weights(tmp_path)[NAME]
    assert found.dtype == getattr(mx, dtype or "bfloat16")
    if dtype == "float32":
        np.testing.assert_allclose(wide(found), exact, rtol=2.0**-22, atol=1e-9)
    else:
        # F32's own rounding tips a rare value over.
        assert np.mean(wide(found) != exact.astype(dtype or BF16)) < 0.001


def test_ggml_codes_are_those_of_the_exact_weights(two_adapters, tmp_path):
    keys, exact = two_adapters
    convert(target="gguf", quant="Q8_0", output=tmp_path, **keys)
    (found,) = (t.data for t in gguf.GGUFReader(only_file(tmp_path)).tensors if t.name == "blk.1.ffn_down.weight")
    once, twice = (
        gguf.quantize(values.astype(np.float32), gguf.GGMLQuantizationType.Q8_0)
        for values in (exact, exact.astype(BF16))
    )
    assert np.mean(found != once) < 0.001 and np.mean(twice != once) > 0.02


@pytest.mark.parametrize(
    "keys", [{"bits": 8}, {"bits": 4}, {"bits": 8, "dtype": "float16"}, {"bits": 8, "fit": "search"}], ids=str
)
def test_mlx_keeps_16_bit_scales_and_takes_the_nearest_code(two_adapters, tmp_path, keys):
    inputs, exact = two_adapters
    convert(output=tmp_path, **inputs, **keys)
    codes, scales, biases = (load_weights(tmp_path)[f"{MODULE}.{part}"] for part in ("weight", "scales", "biases"))
    assert scales.dtype == biases.dtype == getattr(mx, keys.get("dtype", "bfloat16"))
    found = wide(mx.dequantize(codes, mx.ones(scales.shape), mx.zeros(scales.shape), bits=keys["bits"]))
    scale, bias = (np.repeat(wide(part), 64, axis=1) for part in (scales, biases))
    nearest = np.clip(np.rint((exact - bias) / scale), 0, 2 ** keys["bits"] - 1)
    assert np.mean(found != nearest) < 0.001

    def error(parts):
        return np.linalg.norm(wide(mx.dequantize(parts[0], *map(_float32, parts[1:]), bits=keys["bits"])) - exact)

    rounded_first = mx.quantize(to_mlx(exact.astype(BF16)), bits=keys["bits"])
    assert error([codes, scales, biases]) < error(rounded_first)


def _float32(array):
    return array.astype(mx.float32)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_dora": True, "target_modules": ["q_proj", "embed_tokens"]},
        {"modules_to_save": ["lm_head", "norm"], "trainable_token_indices": [17, 5, 6]},
    ],
    ids=str,
)
def test_float32_gives_pefts_logits(tmp_path, options):
    make_llama(tmp_path / "base")
    model = load_pretrained(tmp_path / "base")
    before = logits(model)
    options = {"target_modules": ["q_proj", "down_proj"], **options}
    expected = logits(pretend_to_train(model, tmp_path / "adapter", size=3e-4, **options))
    convert(tmp_path / "base", "safetensors", dtype="float32", adapters=tmp_path / "adapter", output=tmp_path / "out")
    error = np.linalg.norm(logits(load_pretrained(tmp_path / "out")) - expected)
    assert error < 0.002 * np.linalg.norm(expected - before)


def test_a_float32_base_that_is_cast_on_its_way_to_an_encoding():
    weight, left, right, exact = operands(np.float32)
    narrowed = cast(merge(*map(constant, (weight, left, right)), 1), "BF16")
    assert narrowed.numpy().dtype == BF16
    np.testing.assert_allclose(cast(narrowed, "F32").numpy(), exact, atol=1e-6)


def operands(dtype=BF16):
    random = np.random.default_rng(0)
    weight, left, right = (random.standard_normal(shape, np.float32) for shape in ((6, 64), (6, 2), (2, 64)))
    weight, left = weight.astype(dtype), left * np.float32(1e-3)
    return weight, left, right, weight.astype(np.float64) + left.astype(np.float64) @ right


def test_layouts_and_arithmetic_see_through_and_round_to_does_not():
    weight, left, right, exact = operands()
    merged = merge(*map(constant, (weight, left, right)), 1)
    moved = reshape(slice_axis(transpose(stack([merged, constant(weight)]), (0, 2, 1)), 1, 0, None, 2), (-1, 6))
    expected = np.stack([exact, weight]).transpose(0, 2, 1)[:, ::2].reshape(-1, 6)
    assert add(moved, 1.0).dtype == "BF16"
    np.testing.assert_allclose(cast(add(moved, 1.0), "F32").numpy(), expected + 1, atol=1e-6)
    np.testing.assert_array_equal(cast(round_to(moved, "BF16"), "F32").numpy(), expected.astype(BF16))


@pytest.mark.parametrize("fit", ["range", "search"])
def test_a_bias_too_large_for_its_type_is_an_error(fit):
    weight, left, right = np.full((1, 64), 6e4, np.float16), np.ones((1, 1)), np.linspace(1e4, 2e4, 64)[None]
    merged = merge(constant(weight), constant(left.astype(np.float32)), constant(right.astype(np.float32)), 1)
    with pytest.raises(BadValues, match="for a scale of its type"):
        encode(merged, mlx_encoding(fit=fit))[0].numpy()
