"""A GGUF taken to safetensors and MLX, against the model that it was made from."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from convlib.errors import ConvlibError
from convlib.formats.gguf import array, boolean, f32, string, u32
from convlib.tasks import convert
from tests.support.adapters import lora_pairs, save_adapter
from tests.support.gguf_sources import WIDE, decoded, edited, header_of, llama_gguf, restored_logits, to_gguf
from tests.support.gpt_oss import make_gpt_oss
from tests.support.llama_cpp import read_gguf
from tests.support.models import differing, llama_config, llama_shapes, load_weights, save_tokenizer
from tests.support.oracles import need_transformers

ORIGINAL = "original_max_position_embeddings"
TOKENS = tuple(np.random.default_rng(0).integers(8, 300, 40).tolist())
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 128}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL: 64}
GEMMA = {"num_hidden_layers": 4, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 3e4},
    "sliding_attention": {"rope_theta": 300.0},
}


def longrope(pairs):
    factors = {"long_factor": np.linspace(1, 9, pairs).tolist(), "short_factor": np.linspace(1, 2, pairs).tolist()}
    return {"rope_type": "longrope", **factors, ORIGINAL: 32}


CASES = {
    "llama": ("llama", {"rope_parameters": LLAMA3, "head_dim": 64, "attention_bias": True, "mlp_bias": True}),
    "llama, odd bands": ("llama", {"rope_parameters": LLAMA3 | {"high_freq_factor": 7.0}, "rms_norm_eps": 0.01}),
    "mistral": ("mistral", {"sliding_window": None, "rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "mixtral": ("mixtral", {"num_experts_per_tok": 3}),
    "qwen2": ("qwen2", {"rope_parameters": YARN, "tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"rope_parameters": YARN | {"attention_factor": 1.4}, "head_dim": 64}),
    "qwen3moe": ("qwen3_moe", {"norm_topk_prob": True}),
    "gemma3": ("gemma3_text", GEMMA | {"query_pre_attn_scalar": 20, "rope_parameters": GEMMA_ROPES}),
    "phi3": ("phi3", {"rope_parameters": longrope(12) | {"partial_rotary_factor": 0.75}, ORIGINAL: 32}),
    "gpt-oss": ("gpt_oss", {"sliding_window": 8, "rope_parameters": YARN | {"truncate": True}}),
}


def mlx_logits(folder):
    import mlx.core as mx
    from mlx_lm.utils import load_model

    return np.array(load_model(folder)[0](mx.array([TOKENS])).astype(mx.float32))


def distance(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return llama_gguf(tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize("case", CASES)
def test_each_architecture_gives_the_originals_logits(tmp_path, case):
    need_transformers()
    from benchmarks.sweep.reference import Reference, tiny_config

    original = Reference(tiny_config(*CASES[case]))
    original.save(tmp_path / "original")
    save_tokenizer(tmp_path / "original")
    path, expected = to_gguf(tmp_path / "original", tmp_path / "gguf"), original.logits(np.array([TOKENS]))

    convert(path, "safetensors", output=tmp_path / "safetensors")
    assert distance(restored_logits(tmp_path / "safetensors", TOKENS), expected) < 1e-4
    convert(path, "mlx", output=tmp_path / "mlx")
    assert distance(mlx_logits(tmp_path / "mlx"), expected) < 1e-3

    # An adapter on every plain projection goes back into llama.cpp's layout.
    shapes = {name: shape for name, shape in original.shapes()[1] if len(shape) == 2}
    merging = {"adapters": [save_adapter(tmp_path / "adapter", lora_pairs(shapes))]}
    ours = to_gguf(path, tmp_path / "ours", **merging)
    assert read_gguf(ours) == read_gguf(to_gguf(tmp_path / "original", tmp_path / "theirs", **merging))


def test_a_bfloat16_model_comes_back_bit_for_bit(llama, tmp_path):
    convert(llama, "safetensors", output=tmp_path, dtype="bfloat16")
    assert differing(load_weights(tmp_path), load_weights(llama.parents[1] / "Tiny")) == []
    config = json.loads((tmp_path / "config.json").read_text())
    assert llama_config(**WIDE).items() <= config.items()


def test_mxfp4_codes_reach_mlx_as_they_do_from_the_original(tmp_path):
    make_gpt_oss(tmp_path / "original")
    for name, source in (
        ("ours", to_gguf(tmp_path / "original", tmp_path / "gguf")),
        ("theirs", tmp_path / "original"),
    ):
        convert(source, "mlx", output=tmp_path / name, bits=4)
    ours = load_weights(tmp_path / "ours")
    assert "model.layers.0.mlp.experts.up_proj.scales" in ours
    assert differing(ours, load_weights(tmp_path / "theirs")) == []


def test_quantized_weights_are_decoded_exactly_and_mlx_gets_16_bit_scales(tmp_path):
    path = llama_gguf(tmp_path, "Q4_K_M")
    (result,) = convert(path, "safetensors", output=tmp_path / "safetensors")
    weights, expected = load_file(tmp_path / "safetensors/model.safetensors"), decoded(path)
    assert np.array_equal(weights["model.layers.1.mlp.down_proj.weight"], expected["blk.1.ffn_down.weight"])
    assert np.array_equal(weights["lm_head.weight"], expected["output.weight"])
    assert any("already quantized" in note for note in result.notes)

    convert(path, "mlx", output=tmp_path / "mlx", bits=8)
    assert "bfloat16" in str(load_weights(tmp_path / "mlx")["lm_head.scales"].dtype)
    assert distance(mlx_logits(tmp_path / "mlx"), restored_logits(tmp_path / "safetensors", TOKENS)) < 0.06


@pytest.mark.parametrize("target", ["safetensors", "mlx"])
def test_an_adapter_merges_as_into_the_original(llama, tmp_path, target):
    adapter = save_adapter(tmp_path / "adapter", lora_pairs(llama_shapes(llama_config(**WIDE))))
    for name, source in (("ours", llama), ("theirs", llama.parents[1] / "Tiny")):
        convert(source, target, output=tmp_path / name, adapters=[adapter], dtype="float32")
    assert differing(load_weights(tmp_path / "ours"), load_weights(tmp_path / "theirs")) == []


def test_sampling_templates_and_pooling_come_back(llama, tmp_path):
    keys = {
        "general.sampling.temp": f32(0.6),
        "general.sampling.penalty_repeat": f32(1.05),
        "tokenizer.chat_template": string("{{ messages[0].content }}"),
        "tokenizer.chat_template.tool_use": string("tools"),
        "tokenizer.chat_template.../../escape": string("x"),
        "llama.pooling_type": u32(3),
    }
    convert(edited(llama, tmp_path / "x.gguf", keys), "safetensors", output=tmp_path / "out")
    transformers = need_transformers()
    generation = transformers.GenerationConfig.from_pretrained(tmp_path / "out")
    assert (generation.temperature, generation.repetition_penalty, generation.do_sample) == (0.6, 1.05, True)
    templates = transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template
    assert templates == {"default": "{{ messages[0].content }}", "tool_use": "tools"}
    assert header_of(to_gguf(tmp_path / "out", tmp_path / "again")).get("llama.pooling_type") == 3


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"general.architecture": string("mamba")}, {}, "is a 'mamba' model"),
        ({"llama.logit_scale": f32(2)}, {}, "sets llama.logit_scale"),
        ({"llama.attention.causal": boolean(False)}, {}, "sets llama.attention.causal"),
        ({"llama.rope.dimension_count": u32(32)}, {}, "sets llama.rope.dimension_count"),
        ({"llama.rope.scaling.attn_factor": f32(2)}, {}, "sets llama.rope.scaling.attn_factor"),
        ({"llama.attention.head_count": array("i32", [8, 4])}, {}, r"head_count = \[8, 4\]"),
        ({"llama.block_count": u32(4_000_000_000)}, {}, "4,000,000,000 layers"),
        ({"llama.context_length": None}, {}, "lacks the key llama.context_length"),
        ({"tokenizer.ggml.pre": string("bloom")}, {}, "tokenizer.ggml.pre = 'bloom'"),
        ({"tokenizer.ggml.model": string("t5")}, {}, "tokenizer.ggml.model = 't5'"),
        ({"tokenizer.ggml.merges": None}, {}, "no array tokenizer.ggml.merges"),
        ({}, {"blk.0.ffn_up.scale": np.ones(1, np.float32)}, "holds blk.0.ffn_up.scale"),
        ({}, {"blk.1.attn_v.weight": None}, "lacks blk.1.attn_v.weight"),
        ({}, {"output_norm.weight": np.ones(3, np.float32)}, r"output_norm.weight of shape \[3\]"),
        ({}, {"rope_freqs.weight": np.zeros(32, np.float32)}, "rope_freqs.weight that is not made of positive"),
    ],
)
def test_what_cannot_be_restored_is_refused_by_name(llama, tmp_path, keys, tensors, message):
    path = edited(llama, tmp_path / "odd.gguf", keys, tensors)
    for target in ("safetensors", "mlx"):
        with pytest.raises(ConvlibError, match=f"odd.gguf .*{message}"):
            convert(path, target, output=tmp_path / "out")
