import json
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from convlib.errors import ConvlibError
from convlib.passes.decode import unpack
from convlib.reports.inspect import read_contents
from convlib.reports.inspect.screen import screen
from convlib.sources.location import Location, open_model
from convlib.tensor.encoding import moves
from convlib.tensor.mlx_encoding import mlx_encoding
from tests.support.gpt_oss import make_gpt_oss
from tests.support.models import BF16, make_llama, save_checkpoint
from tests.support.oracles import need_module
from tests.support.quantized import E4M3, FOREIGN, FP8_CONFIG, make_fp8_llama, mlx_module, same_bits, unpacked

AFFINE = [("affine", bits, group) for bits in (2, 3, 4, 5, 6, 8) for group in (32, 64, 128)]
SCHEMES = [*AFFINE, ("mxfp4", 4, 32), ("nvfp4", 4, 16), ("mxfp8", 8, 32)]
Q4 = {"quantization": {"bits": 4, "group_size": 64}}


def refusal(folder, tensors, config):
    with pytest.raises(ConvlibError) as caught:
        unpacked(save_checkpoint(folder, tensors, config))
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_a_plain_model_is_untouched_and_loads_no_kernel(tmp_path):
    make_llama(tmp_path)
    model = open_model(Location(tmp_path))
    assert unpack(model) is model
    script = (
        "import sys, convlib.sources.quantized; print({'numba', 'llvmlite', 'mlx', 'ml_dtypes'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_ordinary_tensors_with_suggestive_names_are_plain(tmp_path):
    tensors = {"head.scales": np.ones(5, "f4"), "mask_blocks": np.ones((4, 4), "u1"), "ids.weight": np.ones(3, "i4")}
    (tmp_path / "quantization.json").write_text('{"bits": 4}')
    assert unpacked(save_checkpoint(tmp_path, tensors, {"quantization_config": None})).packed is None


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_every_mlx_mode_and_width_decodes_as_mlx_does(tmp_path, dtype):
    tensors, expected, settings = {}, {}, {"bits": 4, "group_size": 32, "mode": "mxfp4"}
    for mode, bits, group in SCHEMES:
        name = f"{mode}_{bits}_{group}"
        stored, expected[f"{name}.weight"] = mlx_module(name, (2, 6, 384), mode, bits, group, dtype)
        tensors |= stored
        # An entry without a mode is affine, and mxfp4 is left to the top level.
        if mode != "mxfp4":
            settings[name] = {"bits": bits, "group_size": group, **({} if mode == "affine" else {"mode": mode})}
    config = {"quantization": settings, "text_config": {"quantization_config": settings, "hidden_size": 384}}
    model = unpacked(save_checkpoint(tmp_path, tensors, config, shards=7))
    assert model.tensors.keys() == expected.keys()
    assert [name for name, values in expected.items() if not same_bits(model.tensors[name].numpy(), values)] == []
    assert model.config == {"text_config": {"hidden_size": 384}}
    assert "precision was already lost" in model.notes[0]
    assert model.packed.config == config


def test_settings_may_be_in_quantization_json_saved_on_windows(tmp_path):
    tensors, values = mlx_module("proj", (6, 256), bits=8, group_size=32)
    save_checkpoint(tmp_path, tensors)
    (tmp_path / "quantization.json").write_bytes(b'\xef\xbb\xbf{\r\n"bits": 8,\r\n"group_size": 32}\r\n')
    model = unpacked(tmp_path)
    assert same_bits(model.tensors["proj.weight"].numpy(), values)
    assert not model.files


def test_a_module_that_the_config_misses_is_read_from_its_shapes(tmp_path):
    gate, values = mlx_module("gate", (6, 384), bits=8)
    tensors = mlx_module("proj", (10, 384))[0] | gate
    model = unpacked(save_checkpoint(tmp_path / "clear", tensors, {**Q4, "hidden_size": 384}))
    assert same_bits(model.tensors["gate.weight"].numpy(), values)
    assert "8-bit in groups of 64 or affine 4-bit in groups of 128" in refusal(tmp_path / "unclear", tensors, Q4)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({}, "gives it no bits and group_size"),
        ({"quantization": {"bits": 8, "group_size": 64}}, "says MLX affine, 8-bit"),
        ({"quantization": {"bits": "four", "group_size": [64], "mode": 7}}, "config.json says"),
        ({"quantization": {"bits": 4, "group_size": 32, "mode": "mxfp4"}}, "says MLX mxfp4"),
        ({"quantization": {"bits": 4, "group_size": 64, "proj": False}}, "gives it no bits"),
        ({"quantization": {"bits": 4, "group_size": 64, "proj": {"bits": 6}}}, "says MLX affine, 6-bit"),
        ({"quantization_config": FP8_CONFIG}, "proj is stored as MLX"),
    ],
)
def test_a_config_that_contradicts_mlx_tensors_is_refused(tmp_path, config, words):
    assert words in refusal(tmp_path, mlx_module("proj", (6, 256))[0], {**config, "hidden_size": 256})


@pytest.mark.parametrize(
    ("absent", "words"),
    [("scales", "proj.scales is missing"), ("biases", "proj.biases is missing"), ("weight", "scales in proj.")],
)
def test_an_mlx_module_needs_all_its_parts(tmp_path, absent, words):
    tensors = mlx_module("proj", (6, 256))[0] | mlx_module("whole", (6, 256))[0]
    del tensors[f"proj.{absent}"]
    assert words in refusal(tmp_path, tensors, Q4)


def test_a_scale_that_would_not_be_applied_is_refused(tmp_path):
    tensors = mlx_module("experts", (2, 6, 64), "nvfp4", 4, 16)[0] | {"experts.global_scale": np.ones(2, "f4")}
    assert "MLX nvfp4 with a global_scale" in refusal(tmp_path / "a", tensors, {"quantization": {"mode": "nvfp4"}})
    tensors = {"proj.weight": np.ones((4, 6), BF16), "proj.weight_scale_inv": np.ones((1, 1), "f4")}
    assert "proj.weight_scale_inv" in refusal(tmp_path / "b", tensors, {})


def test_hugging_face_mxfp4_decodes_as_transformers_does(tmp_path):
    torch, mxfp4 = need_module("torch"), need_module("transformers.integrations.mxfp4")
    stored = make_gpt_oss(tmp_path)
    model = unpacked(tmp_path)
    assert not [name for name in model.tensors if name.endswith(("_blocks", "_scales"))]
    assert "quantization_config" not in model.config
    for name in ("model.layers.0.mlp.experts.gate_up_proj", "model.layers.1.mlp.experts.down_proj"):
        parts = (torch.from_numpy(stored[f"{name}_{part}"]) for part in ("blocks", "scales"))
        expected = mxfp4.convert_moe_packed_tensors(*parts).view(torch.uint16).numpy().view(BF16)
        assert same_bits(model.tensors[name].numpy(), expected)


def test_deepseeks_mxfp4_decodes_as_the_same_codes_in_blocks(tmp_path):
    random = np.random.default_rng(0)
    codes, scales = random.integers(0, 256, (6, 3, 16), "u1"), random.integers(120, 130, (6, 3), "u1")
    in_rows = {"w1.weight": codes.reshape(6, 48).view("i1"), "w1.scale": scales}
    save_checkpoint(tmp_path, in_rows | {"w2_blocks": codes, "w2_scales": scales}, {})
    tensors = unpacked(tmp_path).tensors
    assert tensors.keys() == {"w1.weight", "w2"}
    assert same_bits(tensors["w1.weight"].numpy(), tensors["w2"].numpy())


def test_mxfp4_blocks_need_their_scales(tmp_path):
    blocks = {"experts.down_proj_blocks": np.zeros((2, 6, 3, 16), "u1")}
    assert "experts.down_proj_scales is missing" in refusal(tmp_path / "a", blocks, {})
    assert "U8[2, 6, 4]" in refusal(
        tmp_path / "b", blocks | {"experts.down_proj_scales": np.zeros((2, 6, 4), "u1")}, {}
    )


def test_fp8_scales_in_another_shard_apply_to_ragged_blocks(tmp_path):
    expected = make_fp8_llama(tmp_path, hidden_size=130, intermediate_size=300)
    files = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert files["model.layers.0.mlp.up_proj.weight"] != files["model.layers.0.mlp.up_proj.weight_scale_inv"]
    model = unpacked(tmp_path)
    assert model.tensors.keys() == expected.keys()
    assert all(same_bits(model.tensors[name].numpy(), values) for name, values in expected.items())
    assert "quantization_config" not in model.config


@pytest.mark.parametrize(
    ("weight", "shape", "scale", "grid", "scale_type", "settings"),
    [
        ("proj.weight", (256, 384), "proj.weight_scale_inv", (2, 3), "f4", FP8_CONFIG),
        ("proj.weight", (256, 384), "proj.weight_scale_inv", (2, 3), "f4", None),
        (
            "proj.weight",
            (96, 144),
            "proj.weight_scale_inv",
            (2, 3),
            BF16,
            {**FP8_CONFIG, "weight_block_size": [48, 48]},
        ),
        ("proj.weight", (256, 384), "proj.scale", (2, 3), "u1", FP8_CONFIG),
        ("proj.weight", (6, 96), "proj.weight_scale_inv", (6, 3), "u1", {"quant_method": "mxfp8"}),
        ("proj.weight", (6, 50), "proj.weight_scale", (), "f4", {"quant_method": "fp8"}),
        ("proj.weight", (6, 50), "proj.weight_scale", (6, 1), BF16, {"quant_method": "compressed-tensors"}),
        ("proj.weight", (6, 50), "proj.weight_scale", (6, 1), "f4", {"quant_method": "fbgemm_fp8"}),
        ("experts.up_proj", (3, 256, 128), "experts.up_proj_scale_inv", (3, 2, 1), "f4", FP8_CONFIG),
        ("experts.up_proj", (3, 6, 50), "experts.up_proj_scale", (3, 1, 50), "f4", None),
    ],
)
def test_fp8_decodes_as_transformers_does(tmp_path, weight, shape, scale, grid, scale_type, settings):
    torch, fp8 = need_module("torch"), need_module("transformers.integrations.finegrained_fp8")
    random = np.random.default_rng(0)
    codes = (random.standard_normal(shape) * 60).astype(E4M3)
    scales = np.asarray(random.uniform(*((115, 125) if scale_type == "u1" else (0.01, 0.1)), grid)).astype(scale_type)
    tensors = {weight: codes, scale: scales, "proj.input_scale": np.ones((), "f4")}
    model = unpacked(save_checkpoint(tmp_path, tensors, {"quantization_config": settings}))
    given = torch.from_numpy(scales if scale_type == "u1" else scales.astype("f4"))
    expected = fp8.Fp8Dequantize(None)._dequantize_one(torch.from_numpy(codes.astype("f4")), given, torch.bfloat16)
    assert list(model.tensors) == [weight]
    assert same_bits(model.tensors[weight].numpy(), expected.view(torch.uint16).numpy().view(BF16))
    assert "proj.input_scale" in model.notes[-1]
    assert moves(model.tensors[weight], mlx_encoding("mxfp8")) == (shape == (6, 96))


def test_fp8_takes_the_type_of_the_models_other_weights(tmp_path):
    codes = np.arange(-3, 3, dtype="f4").reshape(2, 3).astype(ml_dtypes.float8_e5m2)
    tensors = {"proj.weight": codes, "proj.weight_scale": np.array([2, 3], "f4"), "attn.q_scale": np.ones(3, "f2")}
    model = unpacked(save_checkpoint(tmp_path, tensors | {"attn.k_scale": np.ones((), "f4")}))
    assert model.tensors.keys() == {"proj.weight", "attn.q_scale"}
    values = model.tensors["proj.weight"].numpy()
    assert same_bits(values, np.array([[-6, -4, -2], [0, 3, 6]], "f2"))


@pytest.mark.parametrize(
    ("others", "settings", "words"),
    [
        ({}, FP8_CONFIG, "its scales (proj.weight_scale_inv) are in none of the files"),
        ({}, None, "its scales (proj.weight_scale_inv) are in none of the files"),
        ({"weight_scale_inv": (1, 2)}, FP8_CONFIG, "128 x 128 blocks of config.json"),
        ({"weight_scale": (2,)}, None, "does not fit"),
        ({"weight_scale": (), "weight_scale_inv": ()}, None, "scales in both"),
        ({"weight_scale": (), "weight_zero_point": ()}, None, "with a weight_zero_point"),
        (
            {"weight_scale": ()},
            {"quant_method": "compressed-tensors", "transform_config": {"a": 1}},
            "transform_config",
        ),
        ({"weight_scale": ()}, {"quant_method": "quark"}, "quantized as quark"),
    ],
)
def test_fp8_that_cannot_be_scaled_rightly_is_refused(tmp_path, others, settings, words):
    tensors = {f"proj.{name}": np.ones(shape, "f4") for name, shape in others.items()}
    tensors["proj.weight"] = np.ones((130, 130), E4M3)
    assert words in refusal(tmp_path, tensors, {"quantization_config": settings})


@pytest.mark.parametrize("declared", [True, False])
@pytest.mark.parametrize("name", FOREIGN)
def test_other_formats_are_refused_by_name(tmp_path, name, declared):
    settings, tensors, _ = FOREIGN[name]
    assert f"quantized as {name}," in refusal(tmp_path, tensors, {"quantization_config": settings} if declared else {})


def test_a_declaration_without_packed_weights_is_refused(tmp_path):
    tensors = {"proj.weight": np.ones((4, 6), BF16)}
    assert "no weight is packed" in refusal(tmp_path / "a", tensors, {"quantization_config": FP8_CONFIG})
    assert "quantized as BitNet" in refusal(
        tmp_path / "b", tensors, {"quantization_config": {"quant_method": "bitnet"}}
    )


SOUND = [
    (mlx_module("proj", (2, 64))[0], Q4["quantization"]),
    (mlx_module("proj", (2, 64), "mxfp4", 4, 32)[0], {"mode": "mxfp4"}),
    ({"up_blocks": np.ones((2, 3, 1, 16), "u1"), "up_scales": np.ones((2, 3, 1), "u1")}, {"quant_method": "mxfp4"}),
    ({"proj.weight": np.ones((2, 64), E4M3), "proj.weight_scale_inv": np.ones((2, 2), "u1")}, {"quant_method": "fp8"}),
    *((tensors, settings) for settings, tensors, _ in FOREIGN.values()),
]
KEYS = ["bits", "group_size", "mode", "proj", "quant_method", "weight_block_size", "config_groups"]
VALUES = [None, True, 0, -1, 4, 4.0, "4", "fp8", "awq", [], [0, 0], [1, 32], {}, {"bits": {}}, {"a": {"weights": None}}]
SHAPES = st.lists(st.sampled_from([0, 1, 2, 3, 8, 64]), max_size=3)


@hypothesis_settings(max_examples=200)
@given(st.data(), st.sampled_from(SOUND), st.dictionaries(st.sampled_from(KEYS), st.sampled_from(VALUES), max_size=2))
def test_any_damage_gives_values_or_one_line_and_inspect_agrees(tmp_path_factory, data, sound, changes):
    tensors = dict(sound[0])
    for name in data.draw(st.sets(st.sampled_from(sorted(tensors)), max_size=2)):
        dtype = data.draw(st.sampled_from([tensors[name].dtype, "u1", "u4", "f4", E4M3]))
        tensors[name] = np.ones(data.draw(SHAPES | st.just(tensors[name].shape)), dtype)
    folder = save_checkpoint(tmp_path_factory.mktemp("damaged"), tensors, {"quantization_config": sound[1] | changes})
    contents = read_contents(Location(folder))
    try:
        model = unpacked(folder)
    except ConvlibError as error:
        assert "\n" not in str(error)
        assert "PROBLEM" in screen(contents) or "does not decode" in screen(contents)
    else:
        assert sum(tensor.numpy().size for tensor in model.tensors.values()) == contents.parameters
