import json
import shlex
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten

from convlib import ConvlibError, load_mlx_dflash
from convlib.tasks import convert
from tests.support.models import differing, load_weights, random_weights, save_checkpoint
from tests.support.oracles import need_module
from tests.support.runtime import drafter_model, make_drafter


def build(source, output, **keys):
    return convert(source, target="dflash", output=output, **keys)[0]


def from_source(config, weights):
    """mlx-vlm's drafter, given the source's weights with no converter and no loader in between."""
    drafter = need_module("mlx_vlm.speculative.drafters.qwen3_dflash")
    model = drafter.Model(drafter.ModelConfig.from_dict(config))
    return model.load_weights([(n, mx.array(array.view(np.uint16)).view(mx.bfloat16)) for n, array in weights.items()])


def logits(model):
    mx.random.seed(0)
    embedding = nn.Embedding(96, 128)
    embedding.set_dtype(mx.bfloat16)
    model.bind(SimpleNamespace(embed_tokens=embedding))
    hidden = mx.random.normal((1, 9, 3 * 128)).astype(mx.bfloat16)
    return model(mx.array([[7, 95, 95, 95, 95, 95]]), hidden, model.make_cache())


@pytest.mark.parametrize(
    "keys", [{}, {"bits": 4}, {"mode": "mxfp4"}, {"bits": 4, "rules": "fc=8;o_proj=keep"}], ids=str
)
def test_mlx_vlm_loads_it_strictly_and_computes_what_the_sources_weights_do(tmp_path, keys):
    config, weights = drafter_model()
    expected = from_source(config, weights)
    output = build(save_checkpoint(tmp_path / "source", weights, config), tmp_path / "out", **keys).output
    if keys:
        special = {"fc": {"bits": 8, "group_size": 64}, "o_proj": False} if "rules" in keys else {}

        def choice(path, module):
            return isinstance(module, nn.Linear) and special.get(path.rpartition(".")[2], True)

        nn.quantize(expected, bits=4, mode=keys.get("mode", "affine"), class_predicate=choice)
    assert differing(load_weights(output), dict(tree_flatten(expected.parameters()))) == []
    model, loaded = load_mlx_dflash(output)
    assert model.config.block_size == loaded["block_size"] == 6
    assert mx.array_equal(logits(model), logits(expected))
    assert need_module("mlx_vlm.speculative.drafters").load_drafter(str(output))[1] == "dflash"
    names = {path.name for path in output.glob("[!.]*")}
    assert names == {"weights.safetensors", "config.json", "model_info.json", "conversion.json"}


@pytest.mark.parametrize("shard_size", [None, "200K"])
def test_shards_a_model_prefix_and_newer_config_spellings_give_the_same_drafter(tmp_path, shard_size):
    config, weights = drafter_model()
    expected = from_source(config, weights)
    nested = {key: config.pop(key) for key in ("block_size", "num_target_layers")}
    config["dflash_config"] = config["dflash_config"] | nested
    config["rope_parameters"] = {"rope_type": "default", "rope_theta": config.pop("rope_theta")}
    del config["head_dim"]
    save_checkpoint(tmp_path / "source", {f"model.{name}": array for name, array in weights.items()}, config, shards=3)
    output = build(tmp_path / "source", tmp_path / "out", shard_size=shard_size).output
    model, loaded = load_mlx_dflash(output)
    assert (model.config.block_size, loaded["rope_theta"], loaded["num_target_layers"]) == (6, 500, 36)
    assert load_weights(output).keys() == weights.keys()
    assert (len(list(output.glob("*.safetensors"))) > 1) == bool(shard_size)
    assert mx.array_equal(logits(model), logits(expected))


def test_unknown_tensors_pass_through_and_remote_code_is_not_run(tmp_path):
    config, weights = drafter_model()
    extra = random_weights({"candidate_selector.model.weight": (32, 128)})
    source = save_checkpoint(tmp_path / "source", weights | extra, config)
    (source / "dflash.py").write_text("raise SystemExit('remote code ran')")
    result = build(source, tmp_path / "out", bits=4)
    ours, theirs = ({name: load_weights(folder)[name] for name in extra} for folder in (result.output, source))
    assert differing(ours, theirs) == []
    assert any("candidate_selector" in note for note in result.notes)


@pytest.mark.parametrize(
    ("name", "card", "key", "expected"),
    [
        ("Qwen3-4B-DFlash-b16", None, None, "Qwen/Qwen3-4B"),
        ("LLaMA3.1-8B-Instruct-DFlash-UltraChat", None, None, "meta-llama/Llama-3.1-8B-Instruct"),
        ("Qwen3-32B-DFlash", None, None, "unknown"),
        ("Qwen3-4B-DFlash", "\ufeff---\r\nbase_model:\r\n- acme/Tuned-4B\r\n---\r\n", None, "acme/Tuned-4B"),
        ("drafter", "---\nbase_model: z-lab/X-DFlash\n---\nUse with the target model `acme/X`.", None, "acme/X"),
        ("drafter", "---\nbase_model: acme/X\n---", "my model; ls", "my model; ls"),
    ],
)
def test_the_target_model_comes_from_the_key_the_card_or_the_name(tmp_path, name, card, key, expected):
    make_drafter(tmp_path / name)
    if card:
        (tmp_path / name / "README.md").write_bytes(card.encode())
    result = build(tmp_path / name, tmp_path / "out", target_model=key)
    assert json.loads((result.output / "model_info.json").read_text()) == {
        "source_model": name,
        "target_model": expected,
    }
    assert shlex.split(result.usage)[2] == (expected if "/" in expected else "TARGET_MODEL")
    again = build(result.output, tmp_path / "again").output
    assert json.loads((again / "model_info.json").read_text())["target_model"] == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *(({key: None}, f"has no {key}") for key in ("block_size", "rope_theta", "model_type", "hidden_size")),
        ({"dflash_config": {"mask_token_id": 1}}, "has no target_layer_ids"),
        ({"dflash_config": {"target_layer_ids": [1, 2, 3]}}, "has no mask_token_id"),
        ({"dflash_config": {"target_layer_ids": [1], "mask_token_id": 1}}, r"fc.weight has the shape \[128, 384\]"),
        ({"dflash_config": []}, "must be an object"),
        ({"num_hidden_layers": 10**12}, "but the weights hold 2"),
    ],
    ids=str,
)
def test_no_setting_is_invented(tmp_path, changes, message):
    config, weights = drafter_model()
    with pytest.raises(ConvlibError, match=message):
        build(save_checkpoint(tmp_path / "source", weights, config | changes), tmp_path / "out")


def test_transposed_or_missing_weights_and_other_models_are_refused(tmp_path):
    config, weights = drafter_model()
    sources = {
        "has the shape": ({name: np.ascontiguousarray(array.T) for name, array in weights.items()}, config),
        "lacks norm.weight": ({name: array for name, array in weights.items() if name != "norm.weight"}, config),
        "not a DFlash drafter": (weights, {"model_type": "qwen3"}),
    }
    for message, source in sources.items():
        with pytest.raises(ConvlibError, match=message):
            build(save_checkpoint(tmp_path / "source", *source), tmp_path / "out")
    with pytest.raises(ConvlibError, match="Build it with the dflash target"):
        load_mlx_dflash(tmp_path / "source")
