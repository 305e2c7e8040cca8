"""The mlx target against mlx_lm.convert, and on the configs that people bring."""

import json

import mlx.core as mx
import numpy as np
import pytest

from benchmarks.sweep.compare import convert_upstream, differences, load_strictly
from convlib import ConvlibError
from convlib.tasks import convert
from tests.support.models import llama_config, llama_shapes, load_weights, make_llama, random_weights, save_checkpoint
from tests.support.oracles import need_module, need_transformers


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"dtype": "float32"},
        {"bits": 4},
        {"bits": 3, "group_size": 32, "dtype": "float16"},
        {"bits": 6, "group_size": 128},
        *({"mode": mode} for mode in ("affine", "mxfp4", "nvfp4", "mxfp8")),
        *({"preset": f"mixed_{bits}", "group_size": 64} for bits in ("2_6", "3_4", "3_6")),
        {"preset": "mixed_4_6", "group_size": 32},
    ],
    ids=str,
)
def test_equals_mlx_lm_convert(llama, tmp_path, keys):
    convert(llama, output=tmp_path / "ours", **keys)
    convert_upstream("mlx-lm", llama, tmp_path / "theirs", **keys)
    assert differences(tmp_path / "ours", tmp_path / "theirs") == []
    assert config_of(tmp_path / "ours").get("quantization_config") == config_of(tmp_path / "theirs").get("quantization")
    index = "model.safetensors.index.json"
    ours, theirs = (json.loads((tmp_path / each / index).read_text()) for each in ("ours", "theirs"))
    assert ours == theirs


@pytest.mark.parametrize(("dtype", "stated"), [(np.float16, "float16"), (np.float32, None), (np.float32, "bfloat16")])
def test_other_source_types_are_cast_as_the_config_says(tmp_path, dtype, stated):
    config = llama_config(torch_dtype=stated)
    source = save_checkpoint(tmp_path / "source", random_weights(llama_shapes(config), dtype), config)
    convert(source, output=tmp_path / "ours", bits=8)
    convert_upstream("mlx-lm", source, tmp_path / "theirs", bits=8)
    assert differences(tmp_path / "ours", tmp_path / "theirs") == []


def test_a_cast_survives_a_second_conversion(llama, tmp_path):
    convert(llama, output=tmp_path / "half", dtype="float16")
    convert(tmp_path / "half", output=tmp_path / "again")
    assert {array.dtype for array in load_weights(tmp_path / "again").values()} == {mx.float16}


@pytest.mark.parametrize(
    ("keys", "names"),
    [({"bits": [4, 8]}, ["4bit", "8bit"]), ({"mode": "MXFP4"}, ["mxfp4"]), ({"preset": "mixed_3_6"}, ["mixed_3_6"])],
)
def test_variant_names(llama, tmp_path, keys, names):
    assert [result.output.name for result in convert(llama, output=tmp_path / "{variant}", **keys)] == names


def test_rows_that_the_group_does_not_divide_are_listed_and_kept(llama, tmp_path):
    (result,) = convert(llama, output=tmp_path / "out", bits=4, group_size=128)
    (note,) = result.notes
    assert "rows of 192" in note and "model.layers.0.mlp.down_proj" in note and "3 more" in note
    assert load_weights(tmp_path / "out")["model.layers.0.mlp.down_proj.weight"].dtype == mx.bfloat16


def test_rope_parameters_and_an_unstated_head_give_the_logits_of_transformers(tmp_path):
    torch, transformers = need_module("torch"), need_transformers()
    rope = {"rope_type": "linear", "rope_theta": 300.0, "factor": 4.0}
    config = llama_config(rope_parameters=rope)
    del config["rope_theta"], config["tie_word_embeddings"]
    weights = {name: weight * 3 for name, weight in random_weights(llama_shapes(config), np.float32).items()}
    source = save_checkpoint(tmp_path / "source", weights, config)
    convert(source, output=tmp_path / "out")
    tokens = np.random.default_rng(0).integers(0, 320, (1, 400))
    expected = transformers.AutoModelForCausalLM.from_pretrained(source)(torch.tensor(tokens)).logits[0, -8:].detach()
    logits = load_strictly("mlx-lm", tmp_path / "out")[0](mx.array(tokens))[0, -8:]
    np.testing.assert_allclose(np.array(logits), expected.numpy(), atol=0.05)


def test_tensors_that_the_loader_drops_are_named(tmp_path):
    config = llama_config()
    weights = random_weights(llama_shapes(config))
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].copy()
    source = save_checkpoint(tmp_path / "source", weights, config | {"tie_word_embeddings": True})
    (result,) = convert(source, output=tmp_path / "out")
    assert result.notes == ["Left out, since mlx-lm does not load them: lm_head.weight."]


def test_small_shards_load(llama, tmp_path):
    convert(llama, output=tmp_path / "out", bits=4, shard_size="400K")
    convert_upstream("mlx-lm", llama, tmp_path / "theirs", bits=4)
    sizes = [file.stat().st_size for file in (tmp_path / "out").glob("*.safetensors")]
    assert len(sizes) > 4 and max(sizes) <= 400 << 10
    assert differences(tmp_path / "out", tmp_path / "theirs") == []


def test_weights_that_are_not_ours_are_never_overwritten_or_joined(llama, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "other.safetensors").write_bytes(b"theirs")
    with pytest.raises(ConvlibError, match=r"other\.safetensors"):
        convert(llama, output=tmp_path / "out", bits=4)
    assert (tmp_path / "out" / "other.safetensors").read_bytes() == b"theirs"


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_card_holds_source_licence_and_recipe(tmp_path, newline):
    source = tmp_path / "a `<b>` model"
    make_llama(source)
    card = "\ufeff---\nlicense: other\nlicense_name: 'own: v1'\nlanguage:\n- en\n- fr\ntags:\n- x\n---\nThe text.\n"
    (source / "README.md").write_bytes(card.replace("\n", newline).encode())
    (source / "LICENSE").write_text("Terms")
    convert(source, output=tmp_path / "out", bits=4, rules=["lm_head=8"])
    written = need_module("huggingface_hub").ModelCard.load(tmp_path / "out" / "README.md")
    assert written.data.to_dict() == {
        "library_name": "mlx",
        "tags": ["mlx"],
        "license": "other",
        "license_name": "own: v1",
        "language": ["en", "fr"],
    }
    assert "- Source: `` a `<b>` model ``" in written.text and "`LICENSE`" in written.text
    assert "bits = 4" in written.text and 'rules = ["lm_head=8"]' in written.text
    assert str(tmp_path) not in written.text
