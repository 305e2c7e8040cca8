"""Each architecture against convert_hf_to_gguf.py, llama-quantize, llama.cpp's own forward pass and transformers'."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer

from convlib.errors import ConvlibError
from convlib.formats.gguf import boolean, u32
from convlib.tasks import convert
from tests.support import llama_cpp
from tests.support.llama_cpp import only_file, read_gguf
from tests.support.oracles import need_hub_model, need_llama, need_llama_source, need_module
from tests.support.vocabularies import AWKWARD, PROSE, edit_json, save_byte_level, save_sentencepiece

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
ORIGINAL = "original_max_position_embeddings"
PROMPT = PROSE * 2 + "The"
SIZES = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": 500,
    "max_position_embeddings": 512,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL: 8192}
YARN = {"type": "yarn", "factor": 4.0, ORIGINAL: 128}
OPENAI_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "truncate": False,
    ORIGINAL: 4096,
}
GEMMA = {"num_hidden_layers": 6, "head_dim": 64, "query_pre_attn_scalar": 64, "sliding_window": 24}
GPT_OSS = {"head_dim": 64, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 24, "rope_scaling": YARN}
QWEN_MOE = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 96, "norm_topk_prob": True}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def longrope(pairs):
    factors = {"long_factor": np.linspace(1, 9, pairs).tolist(), "short_factor": np.linspace(1, 2, pairs).tolist()}
    return {"type": "longrope", **factors}


def case(model_type, tokenizer, quant=None, classic=False, fused=False, mxfp4=False, **settings):
    """`quant` marks those that upstream converts rightly. `classic` keeps config.json as given, defaults unsaid."""
    config = {"model_type": model_type, **SIZES, **settings}
    return {
        "config": config,
        "tokenizer": tokenizer,
        "quant": quant,
        "classic": classic,
        "fused": fused,
        "mxfp4": mxfp4,
    }


CASES = {
    "llama": case("llama", "llama-bpe", "Q4_K_M", head_dim=128, rope_theta=5e5, rope_scaling=LLAMA3),
    "mistral": case("mistral", "spm", "Q5_K_M", classic=True, rope_scaling={"type": "linear", "factor": 2}),
    "mixtral": case("mixtral", "spm", "Q4_K_M", classic=True, intermediate_size=256, num_local_experts=8),
    "qwen2": case("qwen2", "qwen2", "Q4_0", rope_theta=1e6, rope_scaling=YARN, tie_word_embeddings=True),
    "qwen3": case("qwen3", "qwen2", "Q6_K", classic=True),
    "qwen3moe": case("qwen3_moe", "qwen2", "Q4_K_M", **QWEN_MOE),
    "gemma3": case("gemma3_text", "gemma", "Q4_K_S", rope_scaling={"rope_type": "linear", "factor": 8.0}, **GEMMA),
    "phi3": case("phi3", "spm", "Q4_K_M", classic=True, rope_scaling=longrope(16), **{ORIGINAL: 64}),
    "gpt-oss": case("gpt_oss", "gpt-4o", "Q4_K_M", **GPT_OSS),
    "gpt-oss-mxfp4": case("gpt_oss", "gpt-4o", "MXFP4_MOE", classic=True, mxfp4=True, **GPT_OSS),
    "gpt-oss-unrounded": case("gpt_oss", "gpt-4o", "Q8_0", **GPT_OSS | {"rope_scaling": OPENAI_YARN}),
    "llama-biased": case("llama", "smollm", "Q8_0", attention_bias=True, mlp_bias=True, classic=True),
    "llama-short-original": case("llama", "llama-bpe", classic=True, rope_scaling={**LLAMA3, ORIGINAL: 64}),
    "llama-longrope": case("llama", "spm", rope_scaling={**longrope(16), ORIGINAL: 64}),
    "llama-dynamic": case("llama", "spm", rope_scaling={"type": "dynamic", "factor": 2.0}),
    "mixtral-fused": case("mixtral", "spm", fused=True, intermediate_size=96, num_local_experts=4),
    "qwen3-yarn-magnitude": case("qwen3", "qwen2", head_dim=32, rope_scaling={**YARN, "attention_factor": 1.4}),
    "qwen3moe-fused": case("qwen3_moe", "qwen2", fused=True, **QWEN_MOE),
    "gemma3-odd": case(
        "gemma3_text",
        "gemma",
        classic=True,
        **GEMMA | {"num_hidden_layers": 4, "sliding_window_pattern": 3, "query_pre_attn_scalar": 100},
        rope_local_base_freq=500.0,
        final_logit_softcapping=3.0,
    ),
    "gemma3-global": case("gemma3_text", "gemma", **GEMMA | {"num_hidden_layers": 2, "sliding_window_pattern": 1}),
    "gemma3-vision": {
        "config": {"model_type": "gemma3", "text_config": SIZES | GEMMA, "vision_config": VISION},
        "tokenizer": "gemma",
        "classic": True,
        "quant": None,
    },
    "phi4-mini": case("phi3", "gpt-4o", partial_rotary_factor=0.75, rope_scaling=longrope(12), **{ORIGINAL: 64}),
}
COMPARED = [name for name, case in CASES.items() if case["quant"]]


def save_tokenizer(folder, kind):
    if kind in ("spm", "gemma"):
        return save_sentencepiece(folder, adds_space=kind == "spm", markers=())
    return save_byte_level(folder, kind, "<|im_start|> $A" if kind == "llama-bpe" else "$A")


def run_upstream(jobs):
    script = Path(llama_cpp.__file__).with_name("gguf_upstream.py")
    done = subprocess.run([sys.executable, script], input=json.dumps(jobs), text=True, capture_output=True)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Holds NAME/ with a model, NAME.logits from transformers, and NAME.gguf from the converter."""
    need_llama("llama-quantize"), need_llama_source(), need_module("torch")
    root = tmp_path_factory.mktemp("upstream")
    (root / "smollm").symlink_to(need_hub_model(SMOLLM))
    ids = Tokenizer.from_file(str(root / "smollm/tokenizer.json")).encode(PROMPT).ids
    jobs = [{"folder": str(root / "smollm"), "output": str(root / "smollm.gguf"), "ids": ids}]
    for name, case in CASES.items():
        ids = save_tokenizer(root / name, case["tokenizer"]).encode(PROMPT).ids
        output = case["quant"] and str(root / f"{name}.gguf")
        jobs.append({**case, "folder": str(root / name), "ids": ids, "output": output, "splitting": case["tokenizer"]})
    run_upstream(jobs)
    return root


def read_by_the_loader(keys):
    """The keys that llama.cpp acts on, with its defaults filled in for those that a writer may leave out."""
    name = keys["general.architecture"].decode()
    spm = keys["tokenizer.ggml.model"].decode() == "llama"
    width = u32(keys[f"{name}.embedding_length"].decode() // keys[f"{name}.attention.head_count"].decode())
    defaults = {
        f"{name}.attention.key_length": width,
        f"{name}.attention.value_length": width,
        "tokenizer.ggml.add_space_prefix": boolean(spm),
        "tokenizer.ggml.add_bos_token": boolean(spm or keys["tokenizer.ggml.pre"].decode() in ("llama-bpe", "tekken")),
        "tokenizer.ggml.add_eos_token": boolean(False),
        "tokenizer.ggml.add_sep_token": boolean(False),
    }
    read = ("general.architecture", "general.type", "general.file_type", "general.quantization", "general.sampling.")
    return {key: value for key, value in (defaults | keys).items() if key.startswith((*read, name, "tokenizer."))}


def differing(ours, theirs):
    return sorted(key for key in ours.keys() | theirs.keys() if ours.get(key) != theirs.get(key))


def check_equals_upstream(root, name, quant, tmp_path):
    """Returns our quantized file."""
    llama_cpp.run("llama-quantize", root / f"{name}.gguf", tmp_path / "quantized.gguf", quant, 1)
    results = convert(root / name, "gguf", quant=["BF16", quant], output=tmp_path / "{variant}")
    for result, upstream in zip(results, (root / f"{name}.gguf", tmp_path / "quantized.gguf"), strict=True):
        (keys, tensors), (their_keys, their_tensors) = read_gguf(only_file(result.output)), read_gguf(upstream)
        assert differing(tensors, their_tensors) == []
        assert differing(read_by_the_loader(keys), read_by_the_loader(their_keys)) == []
    return only_file(results[1].output)


def check_logits(root, name, tmp_path, tolerance):
    (result,) = convert(root / name, "gguf", quant="F32", output=tmp_path / "f32")
    ids, logits = llama_cpp.last_logits(only_file(result.output), PROMPT, tmp_path)
    expected = np.fromfile(root / f"{name}.logits", np.float32)
    assert ids == Tokenizer.from_file(str(root / name / "tokenizer.json")).encode(PROMPT).ids
    assert np.abs(logits - expected).max() < tolerance * expected.std()


@pytest.mark.parametrize("name", COMPARED)
def test_equals_the_converter_then_llama_quantize_and_generates(root, name, tmp_path):
    ours = check_equals_upstream(root, name, CASES[name]["quant"], tmp_path)
    assert llama_cpp.generate(ours, "The other", 8).strip()


@pytest.mark.parametrize("name", CASES)
def test_logits_match_transformers_far_into_a_text(root, name, tmp_path):
    # llama.cpp looks GELU up in an F16 table, rounds the inputs of MXFP4 experts to 8 bits, and rounds YaRN's bounds.
    inexact = {"gemma": 5e-3, "mxfp4": 0.1, "unrounded": 0.1}
    check_logits(root, name, tmp_path, next((bound for word, bound in inexact.items() if word in name), 1e-4))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gemma3", {"layer_types": ["sliding_attention"] * 6}, "No layer of this model has full attention"),
        ("gemma3", {"layer_types": ["full_attention"] + ["sliding_attention"] * 5}, "not one repeating pattern"),
        ("gpt-oss", {"layer_types": ["full_attention"] * 2}, "do not alternate"),
        ("gpt-oss", {"swiglu_limit": 9.0}, "swiglu_limit = 9.0"),
        ("qwen2", {"rope_parameters": LLAMA3}, "rope type 'llama3' for a qwen2 model"),
    ],
)
def test_refuses_settings_that_llama_cpp_would_ignore(root, name, changes, message, tmp_path):
    source = shutil.copytree(root / name, tmp_path / name)
    edit_json(source / "config.json", **changes)
    with pytest.raises(ConvlibError, match=message):
        convert(source, "gguf", output=tmp_path / "out")


@pytest.mark.parametrize("name", ["mixtral", "gemma3", "gpt-oss"])
def test_a_model_that_went_through_mlx_gives_the_same_tensors(root, name, tmp_path):
    convert(root / name, "mlx", output=tmp_path / "mlx")
    results = [
        convert(source, "gguf", output=tmp_path / f"from-{source.name}")[0]
        for source in (root / name, tmp_path / "mlx")
    ]
    direct, by_way_of_mlx = (read_gguf(only_file(result.output))[1] for result in results)
    assert differing(by_way_of_mlx, direct) == []


def test_smollm_equals_upstream_and_answers(root, tmp_path):
    ours = check_equals_upstream(root, "smollm", "Q4_K_M", tmp_path)
    assert "Paris" in llama_cpp.generate(ours, "The capital of France is", 3)
    text = f"<|im_start|>user\n{AWKWARD}<|im_end|>\n"
    assert llama_cpp.tokenize(ours, text) == Tokenizer.from_file(str(root / "smollm/tokenizer.json")).encode(text).ids


def test_smollm_logits_match_transformers(root, tmp_path):
    check_logits(root, "smollm", tmp_path, 1e-4)
