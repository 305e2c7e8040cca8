import json

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten

from convlib import ConvlibError, Linear, WeightStore
from convlib.tensor import base
from tests.support.models import BF16, differing, load_weights, random_weights, save_checkpoint

SHAPES = {"a.weight": (48, 128), "a.bias": (48,), "b.weight": (24, 128)}
X = mx.random.normal((2, 5, 128), key=mx.random.key(0)).astype(mx.bfloat16)


def parts(linear):
    return {"codes": linear.weight, "scales": linear.scales, "biases": linear.qbiases}


def wide(array):
    return np.array(array.astype(mx.float32), np.float64)


@pytest.fixture
def folder(tmp_path):
    return save_checkpoint(tmp_path, random_weights(SHAPES))


@pytest.mark.parametrize("bits", [None, 4])
def test_the_result_is_rounded_once_after_the_bias(folder, bits):
    linear = Linear.load(WeightStore(folder), "a", bits=bits)
    weight = linear.weight
    if bits:
        weight = mx.dequantize(weight, linear.scales.astype(mx.float32), linear.qbiases.astype(mx.float32), bits=bits)
    product = wide(X) @ wide(weight).T
    once = (product + wide(linear.bias)).astype(BF16)
    twice = (product.astype(BF16).astype(float) + wide(linear.bias)).astype(BF16)
    result = linear(X.astype(mx.float32))
    assert result.dtype == linear.dtype == mx.bfloat16
    assert np.mean(wide(result) != once) < 0.01 < 0.1 < np.mean(once != twice)


@pytest.mark.parametrize(("bits", "group_size"), [(4, 64), (8, 32), (3, 128)])
@pytest.mark.parametrize("route", ["read", "cached", "prefetched", "memmap"])
def test_quantizing_at_load_gives_the_bytes_of_mx_quantize(folder, bits, group_size, route, monkeypatch):
    monkeypatch.setattr(base, "TILE_ELEMENTS", 1000)
    store = WeightStore(folder, cache_gb=1, reader="memmap" if route == "memmap" else "mlx")
    {"cached": store.group, "prefetched": store.prefetch}.get(route, str)("a.")
    linear = Linear.load(store, "a", bits=bits, group_size=group_size)
    expected = mx.quantize(load_weights(folder)["a.weight"], bits=bits, group_size=group_size, stream=mx.cpu)
    assert differing(parts(linear), dict(zip(parts(linear), expected, strict=True))) == []
    assert linear.nbytes == sum(part.nbytes for part in expected) + 48 * 2
    assert Linear.load(store, "a", bits=bits, group_size=group_size).weight is linear.weight
    assert (store.loads, store.bytes_read) == (2, 48 * 129 * 2)


def test_f32_weights_are_left_alone_unless_the_store_casts_them(tmp_path):
    save_checkpoint(tmp_path, random_weights(SHAPES, np.float32))
    plain = Linear.load(WeightStore(tmp_path), "b", bits=4)
    assert (plain.scales, plain.dtype, plain.nbytes) == (None, mx.float32, 24 * 128 * 4)
    np.testing.assert_allclose(wide(plain(X)), wide(X) @ wide(plain.weight).T, atol=1e-5)
    halved = Linear.load(WeightStore(tmp_path, cast=mx.bfloat16), "b", bits=4)
    assert mx.array_equal(halved.weight, mx.quantize(plain.weight.astype(mx.bfloat16), bits=4, stream=mx.cpu)[0])


@pytest.mark.parametrize("file", ["quantization.json", "config.json"])
def test_stored_modules_follow_their_own_entries_as_mlx_does(tmp_path, file):
    mx.random.seed(0)
    own = {"three": {"bits": 3, "group_size": 64}, "nv": {"bits": 4, "group_size": 16, "mode": "nvfp4"}}
    settings = {"bits": 4, "group_size": 32, "mode": "mxfp4", **own}
    model = nn.Module()
    for name in ("usual", *own):
        model[name] = nn.Linear(128, 24, bias=name != "nv")
    model.set_dtype(mx.bfloat16)
    nn.quantize(model, 32, 4, mode="mxfp4", class_predicate=lambda path, _: own.get(path, path == "usual"))
    mx.save_safetensors(str(tmp_path / "model.safetensors"), dict(tree_flatten(model.parameters())))
    text = json.dumps(settings if file == "quantization.json" else {"quantization": settings}, indent=1)
    (tmp_path / file).write_text(text, "utf-8-sig", newline="\r\n")
    for name in ("usual", *own):
        linear = Linear.load(WeightStore(tmp_path / "model.safetensors"), name, bits=8)
        assert (linear.bits, linear.mode) == (model[name].bits, model[name].mode)
        assert linear(X).dtype == linear.dtype == mx.bfloat16
        np.testing.assert_allclose(wide(linear(X)), wide(model[name](X.astype(mx.float32))), atol=0.02)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (None, "neither quantization.json nor config.json"),
        ({"bits": 8, "group_size": 64}, "not stored as 8 bits in groups of 64"),
        ({"bits": "four", "group_size": 64}, "bits"),
        ({"bits": [4], "mode": ["affine"]}, "mode"),
    ],
)
def test_stored_modules_with_missing_or_wrong_settings_are_refused(tmp_path, settings, message):
    stored = dict(zip(("a.weight", "a.scales", "a.biases"), mx.quantize(X[0], bits=4), strict=True))
    mx.save_safetensors(str(tmp_path / "model.safetensors"), stored)
    if settings:
        (tmp_path / "quantization.json").write_text(json.dumps(settings))
    with pytest.raises(ConvlibError, match=message):
        Linear.load(WeightStore(tmp_path), "a")


def test_weights_that_cannot_be_loaded_as_asked_are_named(tmp_path):
    weights = random_weights({**SHAPES, "ragged.weight": (8, 96)}) | {"codes.weight": np.ones((4, 64), np.uint8)}
    weights["b.weight"][3, 3] = np.nan
    store = WeightStore(save_checkpoint(tmp_path, weights))
    for prefix, keys, message in [
        ("ragged", {"bits": 4}, "ragged.weight has rows of 96"),
        ("b", {"bits": 4}, "b.weight holds NaN"),
        ("a", {"grouped_heads": (4, 8)}, "a.weight has 48 rows, not 3 x 4 x 8"),
        ("codes", {}, "codes.weight is U8 with no codes.scales"),
    ]:
        with pytest.raises(ConvlibError, match=message):
            Linear.load(store, prefix, **keys)
