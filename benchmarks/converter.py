"""A traced architecture against llama.cpp's two steps: a generated Qwen3.5 to Q4_K_M, as whole processes.

Run `python -m benchmarks.converter WORK` after `source .ci/oracles`. WORK needs 12 GB.
"""

import argparse
import json
import os
import random
import shutil
import sys
import time
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from benchmarks.checkpoints import Shapes, write_checkpoint
from benchmarks.inputs import SMOLLM
from benchmarks.timing import Command, Timing, read_all, time_commands
from convlib.files import SETTLE_NS

VOCABULARY = 248_320
SMALL = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 4}
EXPERTS = {
    "architectures": ["Qwen3_5MoeForCausalLM"],
    "model_type": "qwen3_5_moe_text",
    "num_hidden_layers": 48,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "shared_expert_intermediate_size": 768,
}


def config(**changes: Any) -> dict[str, Any]:
    """The text model of Qwen3.5-2B's size, with a layer for multi-token prediction: 3.9 GB."""
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]}
    settings: dict[str, Any] = {
        "architectures": ["Qwen3_5ForCausalLM"],
        "model_type": "qwen3_5_text",
        "dtype": "bfloat16",
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "mtp_num_hidden_layers": 1,
        "full_attention_interval": 4,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "vocab_size": VOCABULARY,
        "max_position_embeddings": 262_144,
        "rms_norm_eps": 1e-6,
        "rope_parameters": rope,
        "tie_word_embeddings": True,
    } | changes
    kinds = ["linear_attention", "linear_attention", "linear_attention", "full_attention"]
    return settings | {"layer_types": [kinds[number % 4] for number in range(settings["num_hidden_layers"])]}


def shapes(config: dict[str, Any]) -> Shapes:
    hidden = config["hidden_size"]
    layers = {f"model.layers.{number}": kind for number, kind in enumerate(config["layer_types"])}
    found = {"model.embed_tokens.weight": (config["vocab_size"], hidden), "mtp.fc.weight": (hidden, 2 * hidden)}
    norms = ("model.norm", "mtp.norm", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden")
    result: dict[str, tuple[int, ...]] = {**found, **{f"{norm}.weight": (hidden,) for norm in norms}}
    for prefix, kind in (layers | {"mtp.layers.0": "full_attention"}).items():
        mixer = _attention(config) if kind == "full_attention" else _delta_net(config)
        parts = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
        result |= {f"{prefix}.{name}": shape for name, shape in {**parts, **mixer, **_mlp(config)}.items()}
    return result


def _attention(config: dict[str, Any]) -> Shapes:
    hidden, head = config["hidden_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    return {
        "self_attn.q_proj.weight": (2 * queries, hidden),  # With the output's gate.
        "self_attn.k_proj.weight": (keys, hidden),
        "self_attn.v_proj.weight": (keys, hidden),
        "self_attn.o_proj.weight": (hidden, queries),
        "self_attn.q_norm.weight": (head,),
        "self_attn.k_norm.weight": (head,),
    }


def _delta_net(config: dict[str, Any]) -> Shapes:
    hidden, heads = config["hidden_size"], config["linear_num_value_heads"]
    values = heads * config["linear_value_head_dim"]
    mixed = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
    return {
        "linear_attn.in_proj_qkv.weight": (mixed, hidden),
        "linear_attn.in_proj_z.weight": (values, hidden),
        "linear_attn.in_proj_a.weight": (heads, hidden),
        "linear_attn.in_proj_b.weight": (heads, hidden),
        "linear_attn.conv1d.weight": (mixed, 1, config["linear_conv_kernel_dim"]),
        "linear_attn.A_log": (heads,),
        "linear_attn.dt_bias": (heads,),
        "linear_attn.norm.weight": (config["linear_value_head_dim"],),
        "linear_attn.out_proj.weight": (hidden, values),
    }


def _mlp(config: dict[str, Any]) -> Shapes:
    hidden, experts = config["hidden_size"], config.get("num_experts")
    result, widths = {}, {"mlp": config["intermediate_size"]}
    if experts:
        result = {"mlp.gate.weight": (experts, hidden), "mlp.shared_expert_gate.weight": (1, hidden)}
        widths = {f"mlp.experts.{number}": config["moe_intermediate_size"] for number in range(experts)}
        widths["mlp.shared_expert"] = config["shared_expert_intermediate_size"]
    for module, width in widths.items():
        result[f"{module}.gate_proj.weight"] = result[f"{module}.up_proj.weight"] = (width, hidden)
        result[f"{module}.down_proj.weight"] = (hidden, width)
    return result


def save_tokenizer(folder: Path) -> None:
    """SmolLM2's, which the converter recognises, grown to Qwen3.5's size by merges of two long words."""
    snapshot = Path(snapshot_download(SMOLLM, allow_patterns=["tokenizer*.json"]))
    tokenizer = json.loads((snapshot / "tokenizer.json").read_text())
    vocab, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    words = [token for token in vocab if token.isascii() and token.isalpha() and len(token) in (4, 5)]
    chooser = random.Random(0)
    while len(vocab) < VOCABULARY:
        first, second = chooser.sample(words, 2)
        if first + second not in vocab:
            vocab[first + second] = len(vocab)
            merges.append(f"{first} {second}")
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer, ensure_ascii=False, indent=2))
    settings = json.loads((snapshot / "tokenizer_config.json").read_text())
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def prepared(folder: Path, config: dict[str, Any], sparse: bool = False) -> Path:
    if not (folder / "tokenizer_config.json").exists():
        write_checkpoint(folder, config, shapes(config), sparse=sparse)
        save_tokenizer(folder)
        # A download is rarely seconds old, and convlib checks such a file twice.
        time.sleep(SETTLE_NS / 1e9)
    return folder


def measure(work: Path, converter: Path, small: bool) -> dict[str, Timing]:
    source = prepared(work / "qwen3.5-small", config(**SMALL)) if small else prepared(work / "qwen3.5", config())
    experts = prepared(work / "qwen3.5-30b", config(**EXPERTS), sparse=True)
    scratch, cache = work / "run", work / "cache"

    def ours(model: Path, *flags: str) -> Command:
        keys = ("--to", "gguf", "--quant", "Q4_K_M", "--converter", converter, "--output", "out")
        return [Path(sys.executable).with_name("convlib"), "convert", model, *keys, *flags]

    def timed(*commands: Command) -> Timing:
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        read_all(sorted(source.glob("*.safetensors")))
        return time_commands(commands, scratch, {"CONVLIB_CACHE": str(cache)})

    # Untimed, to compile the kernels. Nothing else outlasts it.
    timed(ours(source))
    for kind in cache.iterdir():
        if kind.name != "kernels":
            shutil.rmtree(kind)
    script = [
        sys.executable,
        converter / "convert_hf_to_gguf.py",
        source,
        "--outtype",
        "bf16",
        "--outfile",
        "wide.gguf",
    ]
    timings = {
        "convlib, with its first trace": timed(ours(source)),
        "convlib again, into an empty folder": timed(ours(source)),
        "The converter, then llama-quantize": timed(
            script, ["llama-quantize", "wide.gguf", "out.gguf", "Q4_K_M", os.cpu_count()]
        ),
        "Planning a 30B mixture of experts": timed(ours(experts, "--dry-run")),
    }
    shutil.rmtree(scratch)
    return timings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a folder for the inputs, which are kept")
    parser.add_argument("--small", action="store_true", help="a narrow model, to try the benchmark itself")
    flags = parser.parse_args()
    timings = measure(flags.work.absolute(), Path(os.environ["LLAMA_CPP_CONVERTER"]), flags.small)
    print("| Case | Seconds | Peak RSS, with children |\n|---|---|---|")
    for title, timing in timings.items():
        steps = " + ".join(f"{seconds:.1f}" for seconds in timing.steps)
        print(f"| {title} | {steps} | {timing.peak >> 20:,} MiB |")
    first, _, peer, _ = timings.values()
    print(f"\nWith its first trace, convlib is {peer.seconds / first.seconds:.1f} times as fast.")


if __name__ == "__main__":
    main()
