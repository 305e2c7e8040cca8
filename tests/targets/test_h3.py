import json
import math

import mlx.core as mx
import numpy as np
import pytest

from benchmarks import h3
from convlib import ConvlibError, Linear, WeightStore
from convlib.tasks import convert
from tests.support.models import differing, load_weights, random_weights, save_checkpoint
from tests.support.runtime import HEADS, h3_model, make_h3

QKVS = [f"{block}.attn.qkv_proj" for block in ("blocks.0", "blocks.1", "token_refiner.blocks.0")]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("h3")
    make_h3(folder)
    return folder


def build(source, output, **keys):
    convert(source, target="h3", output=output, **keys)
    return output


def inputs(columns):
    return mx.random.normal((3, columns), key=mx.random.key(1)).astype(mx.bfloat16)


def grouped(array):
    """Row by row, with no reshaping."""
    heads, size = HEADS
    return array[[(head * 3 + part) * size + i for part in range(3) for head in range(heads) for i in range(size)]]


def test_the_generated_model_has_the_published_size():
    shapes = h3.shapes(h3.config())
    size = sum(math.prod(shape) * (4 if h3.dtype(name) == "F32" else 2) for name, shape in shapes.items())
    assert (len(shapes), round(size / 2**30)) == (535, 62)


@pytest.mark.parametrize("bits", [None, 4, 8])
def test_linear_gives_the_same_from_the_output_as_from_the_source_quantized_at_load(source, tmp_path, bits):
    ours, theirs = WeightStore(build(source, tmp_path / "out", bits=bits)), WeightStore(source)
    matrices = {name[:-7]: spec["shape"][1] for name, spec in theirs.headers.items() if len(spec["shape"]) == 2}
    for module, columns in matrices.items():
        heads, divides = HEADS if module in QKVS else None, columns % 64 == 0
        at_load = Linear.load(theirs, module, bits=bits if divides else None, grouped_heads=heads)
        converted = Linear.load(ours, module, grouped_heads=heads)
        assert mx.array_equal(converted(inputs(columns)), at_load(inputs(columns))), module
        assert (converted.scales is not None) == bool(bits and divides and h3.dtype(module) == "BF16"), module
    moved = {name for name in theirs.index if name.removesuffix("weight") + "scales" in ours or "qkv_proj.bias" in name}
    untouched = {name: theirs.get(name) for name in theirs.index if not bits or name not in moved}
    assert differing({name: ours.get(name) for name in untouched}, untouched) == []


@pytest.mark.parametrize("keys", [{}, {"bits": 8}, {"bits": 8, "rules": "blocks.1.attn=keep"}], ids=str)
def test_q_k_and_v_match_each_heads_own_rows_of_the_interleaved_weights(source, tmp_path, keys):
    (heads, size), weights, x = HEADS, h3_model()[1], inputs(128)
    store = WeightStore(build(source, tmp_path / "out", **keys))
    for module in QKVS:
        bias = weights.get(f"{module}.bias", np.zeros(1)).astype(float)
        interleaved = np.array(x.astype(mx.float32)) @ weights[f"{module}.weight"].astype(float).T + bias
        results = mx.split(Linear.load(store, module, grouped_heads=HEADS)(x).astype(mx.float32), 3, axis=-1)
        for part, result in enumerate(results):
            for head in range(heads):
                expected = interleaved[:, (3 * head + part) * size :][:, :size]
                np.testing.assert_allclose(result[:, head * size :][:, :size], expected, atol=0.06)


def test_variants_settings_and_notes(source, tmp_path):
    results = convert(source, target="h3", output=tmp_path / "{variant}", bits=[4, 8], dtype="float16")
    for result, bits in zip(results, (4, 8), strict=True):
        settings = json.loads((result.output / "quantization.json").read_text())
        assert settings == {"bits": bits, "group_size": 64, "mode": "affine"}
        assert json.loads((result.output / "conversion.json").read_text())["source_qkv_layout"] == "interleaved"
        assert any("condition_proj" in note for note in result.notes)
        types = {name: array.dtype for name, array in load_weights(result.output).items()}
        assert (types["time_embedder.proj_in.weight"], types[f"{QKVS[0]}.scales"]) == (mx.float32, mx.float16)


@pytest.mark.parametrize("bits", [None, 4])
def test_a_grouped_source_gives_the_same_model_and_its_output_is_not_moved_again(source, tmp_path, bits):
    config, weights = h3_model()
    weights = {name: grouped(array) if "qkv_proj" in name else array for name, array in weights.items()}
    repack = save_checkpoint(tmp_path / "repack", weights, config)
    expected = load_weights(build(source, tmp_path / "expected", bits=bits))
    first = build(repack, tmp_path / "first", bits=bits, qkv_layout="grouped")
    assert differing(load_weights(first), expected) == []
    assert json.loads((first / "conversion.json").read_text())["source_qkv_layout"] == "grouped"
    assert differing(load_weights(build(first, tmp_path / "again", bits=bits, qkv_layout="grouped")), expected) == []


def test_a_file_named_as_comfyuis_needs_its_layout_stated(tmp_path):
    config, weights = h3_model()
    file = save_checkpoint(tmp_path / "repack", weights, config) / "model.safetensors"
    with pytest.raises(ConvlibError, match="is a repack"):
        build(file.rename(file.with_name("minimax_h3_fl2va_bf16.safetensors")), tmp_path / "out", bits=8)


def test_one_shard_is_converted_alone(tmp_path):
    config, weights = h3_model()
    shard = save_checkpoint(tmp_path / "whole", weights, config, shards=2) / "model-00002-of-00002.safetensors"
    assert load_weights(build(shard, tmp_path / "out")).keys() == mx.load(str(shard)).keys()


@pytest.mark.parametrize("route", ["ours", "another converter's"])
@pytest.mark.parametrize("bits", [None, 6])
def test_quantized_output_is_never_regrouped_twice(source, tmp_path, route, bits):
    first = build(source, tmp_path / "first", bits=8, rules="token_refiner=keep")
    if route == "another converter's":
        (first / "config.json").write_text(json.dumps(h3_model()[0]))
    again = WeightStore(build(first, tmp_path / "again", bits=bits))
    for module in QKVS:
        ours, theirs = (Linear.load(store, module, grouped_heads=HEADS) for store in (again, WeightStore(source)))
        assert mx.abs(ours(inputs(128)) - theirs(inputs(128))).max() < 0.1


def test_only_the_tensors_present_are_converted(tmp_path):
    config, weights = h3_model()
    part = save_checkpoint(tmp_path / "part", {name: weights[name] for name in weights if "0.mlp.fc2" in name}, config)
    names = set(load_weights(build(part, tmp_path / "out", bits=4)))
    modules = ("blocks.0.mlp.fc2", "token_refiner.blocks.0.mlp.fc2")
    assert names == {f"{module}.{name}" for module in modules for name in ("weight", "scales", "biases")}


@pytest.mark.parametrize(
    ("changes", "extra", "keys", "message"),
    [
        ({"num_attention_heads": 8}, {}, {}, "3 x 8 heads of 16"),
        ({"attention_head_dim": None}, {}, {}, "has no attention_head_dim"),
        ({"attention_head_dim": "16"}, {}, {}, "must be a whole number"),
        ({}, {"adaln_t_table": (4, 4)}, {}, "Set qkv_layout"),
        ({}, {"transformer_blocks.0.attn.to_q.weight": (4, 4)}, {}, "diffusers"),
        ({}, {}, {"mode": "mxfp4"}, "affine weights only"),
        ({}, {}, {"bits": 4, "rules": "fc1=8"}, "can only keep"),
        ({}, {}, {"bits": 4, "imatrix": "imatrix.gguf"}, "not H3"),
    ],
)
def test_refusals(tmp_path, changes, extra, keys, message):
    config, weights = h3_model()
    save_checkpoint(tmp_path / "source", weights | random_weights(extra), config | changes)
    with pytest.raises(ConvlibError, match=message):
        build(tmp_path / "source", tmp_path / "out", **keys)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("keys", [{"bits": 4}, {"dtype": "bfloat16"}], ids=str)
def test_keys_that_would_change_nothing_in_an_f32_source_are_refused(source, tmp_path, keys):
    with pytest.raises(ConvlibError, match="no BF16 or F16 tensor"):
        build(build(source, tmp_path / "wide", dtype="float32"), tmp_path / "out", **keys)


def test_an_adapter_is_merged_before_regrouping_and_refused_after_it(source, tmp_path):
    pair = random_weights({"A": (2, 128), "B": (192, 2)}, np.float32, seed=3)
    adapter = save_checkpoint(tmp_path / "lora", {f"base_model.model.{QKVS[0]}.lora_{n}.weight": pair[n] for n in "AB"})
    (adapter / "model.safetensors").rename(adapter / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 40, "target_modules": ["qkv_proj"]}
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
    output = build(source, tmp_path / "out", bits=8, adapters=[adapter])
    stored = load_weights(output)
    decoded = mx.dequantize(*(stored[f"{QKVS[0]}.{name}"] for name in ("weight", "scales", "biases")), bits=8)
    merged = h3_model()[1][f"{QKVS[0]}.weight"].astype(float) + 20 * pair["B"] @ pair["A"]
    np.testing.assert_allclose(np.array(decoded.astype(mx.float32)), grouped(merged), atol=0.01)
    with pytest.raises(ConvlibError, match="adapters do not fit"):
        build(output, tmp_path / "again", adapters=[adapter])
