"""What the gguf target refuses, how it lays out files, and what it builds again."""

import subprocess
import sys

import numpy as np
import pytest

from convlib.errors import ConvlibError
from convlib.sources.folder import read_local
from convlib.tasks import convert
from convlib.tasks.targets.gguf import Gguf
from tests.support.adapters import lora_pairs, save_adapter
from tests.support.builds import computed, contents
from tests.support.llama_cpp import last_logits, only_file, read_gguf, values
from tests.support.models import llama_config, llama_shapes, make_llama, random_weights, save_checkpoint
from tests.support.vocabularies import edit_json


@pytest.fixture
def source(tmp_path):
    make_llama(tmp_path / "tiny")
    return tmp_path / "tiny"


def build(source, output="out", **keys):
    (result,) = convert(source, "gguf", output=source.parent / output, **keys)
    return result


def plan(source):
    return Gguf().plan(read_local(source), Gguf.options())


def with_weights(source, change):
    save_checkpoint(source, change(random_weights(llama_shapes(llama_config()))))


def without(name):
    return lambda weights: {key: weight for key, weight in weights.items() if key != name}


def test_names_files_and_variants(source, tmp_path):
    assert only_file(build(source).output).name == "tiny-BF16.gguf"
    results = convert(source, "gguf", quant=["q4_k_m", "Q8_0"], output=tmp_path / "{variant}")
    files = [only_file(result.output) for result in results]
    assert files == [tmp_path / "q4_k_m/tiny-Q4_K_M.gguf", tmp_path / "q8_0/tiny-Q8_0.gguf"]
    assert results[0].usage == f"llama-cli -m {files[0]}"
    assert any("Q5_0 in place of Q4_K" in note for note in results[0].notes)


def test_one_piece_for_each_layer(source):
    (file,) = plan(source).artifacts
    assert list(dict.fromkeys(slot.piece for slot in file.slots)) == ["token_embd", "blk.0", "blk.1", "output"]


@pytest.mark.parametrize("shard_size", [None, "300K"])
def test_a_changed_template_encodes_nothing_and_a_changed_rule_one_tensor(source, shard_size):
    keys = {"quant": "Q4_0", **({"shard_size": shard_size} if shard_size else {})}
    build(source, **keys)
    (source / "chat_template.jinja").write_text("a template long enough to move every tensor after the header")
    with computed() as names:
        result = build(source, **keys)
    assert names == []
    assert sum(path.endswith(".gguf") for path in result.built) == 1

    keys["rules"] = "layers.1.self_attn.v_proj=Q8_0"
    with computed() as names:
        result = build(source, **keys)
    assert names == ["blk.1.attn_v.weight"]
    assert sum(path.endswith(".gguf") for path in result.built) == 1
    assert contents(result.output) == contents(build(source, "clean", **keys).output)


def test_a_changed_adapter_layer_encodes_one_tensor(source, tmp_path):
    pairs = lora_pairs({f"model.layers.{number}.self_attn.q_proj.weight": (256, 128) for number in (0, 1)})
    keys = {"quant": "Q8_0", "adapters": tmp_path / "adapter"}
    save_adapter(tmp_path / "adapter", pairs)
    build(source, **keys)
    save_adapter(tmp_path / "adapter", {name: it * (2 if ".1." in name else 1) for name, it in pairs.items()})
    with computed() as names:
        result = build(source, **keys)
    assert names == ["blk.1.attn_q.weight"]
    convert(source, "safetensors", adapters=tmp_path / "adapter", dtype="float32", output=tmp_path / "merged")
    merged = build(tmp_path / "merged", "clean", quant="Q8_0")
    assert read_gguf(only_file(result.output))[1] == read_gguf(only_file(merged.output))[1]


def test_llama_cpp_reads_splits_as_the_one_file(source, tmp_path):
    whole = only_file(build(source, "whole", quant="F32", shard_size="1G").output)
    result = build(source, quant="F32", shard_size="300K")
    splits = sorted(result.output.glob("*.gguf"))
    assert len(splits) > 5 and max(path.stat().st_size for path in splits) <= 300 << 10
    assert result.usage.endswith(f"tiny-F32-00001-of-{len(splits):05d}.gguf")
    assert np.array_equal(last_logits(splits[0], "the dog", tmp_path)[1], last_logits(whole, "the dog", tmp_path)[1])
    assert only_file(build(source, quant="F32").output).read_bytes() == whole.read_bytes()


def test_both_spellings_of_rope_give_one_file(source):
    scaling = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 128}
    edit_json(source / "config.json", rope_theta=500000, rope_scaling=scaling)
    classic = only_file(build(source, "classic").output)
    edit_json(source / "config.json", rope_theta=None, rope_scaling=None, rope_parameters=scaling | {"rope_theta": 5e5})
    assert only_file(build(source).output).read_bytes() == classic.read_bytes()
    assert (values(classic)["llama.rope.freq_base"], values(classic)["llama.rope.scaling.factor"]) == (5e5, 4)


@pytest.mark.parametrize("tied", [None, True])
def test_a_stored_head_is_kept(source, tied):
    edit_json(source / "config.json", tie_word_embeddings=tied)
    assert "output.weight" in [slot.name for slot in plan(source).artifacts[0].slots]


def test_a_bare_backbone_and_stored_frequencies(source):
    expected = read_gguf(only_file(build(source, "full").output))[1]
    extra = {"layers.0.self_attn.rotary_emb.inv_freq": np.ones(16, np.float32)}
    with_weights(source, lambda weights: {name.removeprefix("model."): it for name, it in weights.items()} | extra)
    assert read_gguf(only_file(build(source).output))[1] == expected


@pytest.mark.parametrize(("window", "context"), [(100, 100), (None, 512), (600, 512)])
def test_declares_no_more_context_than_a_window_that_llama_cpp_ignores(source, window, context):
    edit_json(source / "config.json", model_type="mistral", sliding_window=window)
    result = build(source)
    assert values(only_file(result.output))["llama.context_length"] == context
    assert any("a context of 100 tokens" in note for note in result.notes) == (window == 100)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (without("model.layers.1.mlp.up_proj.weight"), "lack model.layers.1.mlp.up_proj.weight"),
        (without("model.embed_tokens.weight"), "lack model.embed_tokens.weight"),
        (without("lm_head.weight"), "lack lm_head.weight"),
        (lambda weights: weights | {"score.weight": np.ones((2, 128), np.float32)}, "no place for score.weight"),
        (lambda weights: weights | {"model.norm.weight": np.ones(128, np.int32)}, "model.norm.weight is I32"),
    ],
)
def test_every_tensor_is_accounted_for(source, change, message):
    with_weights(source, change)
    with pytest.raises(ConvlibError, match=message):
        plan(source)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"model_type": "mamba"},
            "'mamba' needs llama.cpp's converter. Run `pip install .* and `convlib setup llama.cpp`",
        ),
        ({"model_type": None}, "has no model_type"),
        ({"num_hidden_layers": 1}, "no place for model.layers.1."),
        ({"num_hidden_layers": 2_000_000_000}, "lack model.layers.2."),
        ({"num_key_value_heads": 4}, r"k_proj.weight has the shape \[64, 128\], but config.json implies \[128, 128\]"),
        ({"num_key_value_heads": 3}, "multiple of the second"),
        ({"num_attention_heads": 0}, "num_attention_heads in config.json must be a positive"),
        ({"hidden_size": "128"}, "hidden_size in config.json must be a whole number"),
        ({"vocab_size": 300}, "embed_tokens.weight has the shape"),
        ({"rope_theta": -1}, "rope_theta in config.json must be a positive"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ({"attention_bias": True}, "lack model.layers.0.self_attn.q_proj.bias"),
        ({"model_type": "qwen3_moe"}, "norm_topk_prob = False"),
        ({"rope_scaling": {"type": "mystery"}}, "rope type 'mystery'"),
        ({"rope_scaling": {"type": "linear"}}, "has no factor"),
        ({"rope_scaling": {"type": "longrope", "long_factor": [1, 2]}}, "must have 16 numbers"),
    ],
)
def test_refuses_a_config_that_does_not_fit(source, changes, message):
    edit_json(source / "config.json", **changes)
    with pytest.raises(ConvlibError, match=message):
        plan(source)


def test_a_second_plan_imports_nothing_slow(source):
    plan(source)
    script = (
        "import sys, pathlib; from convlib.sources.folder import read_local;"
        "from convlib.tasks.targets.gguf import Gguf;"
        "Gguf().plan(read_local(pathlib.Path(sys.argv[1])), Gguf.options(quant=('Q4_K_M',)));"
        "print(*{'gguf', 'numba', 'sentencepiece', 'tokenizers', 'torch', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, source], text=True).strip() == ""
