"""config.json, from a GGUF's keys. Where a key is absent, it says what llama.cpp assumes."""

import math
from collections.abc import Callable
from typing import Any

from convlib.model.config import TIED
from convlib.model.layout import Widths
from convlib.model.llama_cpp import GEMMA_PERIOD, gemma_query_scalar
from convlib.sources.gguf.rope import rope_config
from convlib.sources.gguf.unread import Unread

ConfigValues = dict[str, Any]

# Converters write these for any model, at values that change nothing.
NEUTRAL = {
    "attention.causal": True,
    "expert_count": 0,
    "expert_used_count": 0,
    "expert_group_count": 1,
    "expert_group_used_count": 1,
    "expert_shared_feed_forward_length": 0,
}
# The embedding gives the first, and these architectures have no such norm as the second is for.
IDLE_KEYS = ("vocab_size", "attention.layer_norm_epsilon")
MAX_LAYERS = 512


def restored_config(source: Unread) -> tuple[ConfigValues, Widths]:
    if source.architecture not in ARCHITECTURES:
        raise source.refusal(f"is a {source.architecture!r:.40} model, and none of {', '.join(ARCHITECTURES)}")
    widths, context = _widths(source), source.count("context_length")
    if (layers := source.count("block_count")) > MAX_LAYERS:
        raise source.refusal(f"has {layers:,} layers, over llama.cpp's {MAX_LAYERS}")
    if source.architecture == "phi3":
        rotated = source.count("rope.dimension_count", widths.head_dim)
    else:
        rotated = widths.head_dim
        source.assume("rope.dimension_count", rotated)
    config = {
        "hidden_size": widths.hidden,
        "intermediate_size": widths.inner,
        "num_hidden_layers": layers,
        "num_attention_heads": widths.heads,
        "num_key_value_heads": widths.kv_heads,
        "head_dim": widths.head_dim,
        "max_position_embeddings": context,
        "rms_norm_eps": source.real("attention.layer_norm_rms_epsilon"),
        TIED: "output.weight" not in source.tensors,
        **rope_config(source, rotated, context),
        **_partial_rotation(rotated, widths.head_dim),
    }
    own = ARCHITECTURES[source.architecture](source, config, widths)
    for key, value in NEUTRAL.items():
        source.assume(key, value)
    for key in IDLE_KEYS:
        source.keys.pop(key, None)
    return own | config, widths


def _widths(source: Unread) -> Widths:
    hidden, heads = source.count("embedding_length"), source.count("attention.head_count")
    head_dim = source.count("attention.key_length", hidden // heads)
    source.assume("attention.value_length", head_dim)
    if head_dim % 2 or not head_dim:
        raise source.refusal(f"has heads of width {head_dim}, which rope cannot pair")
    return Widths(
        hidden, source.count("feed_forward_length"), heads, source.count("attention.head_count_kv", heads), head_dim
    )


def _partial_rotation(rotated: int, head_dim: int) -> ConfigValues:
    share = rotated / head_dim
    # Loaders multiply it out and round down.
    exact = share if int(head_dim * share) == rotated else math.nextafter(share, 1)
    return {} if rotated == head_dim else {"partial_rotary_factor": exact}


def _named(model_type: str, class_name: str) -> ConfigValues:
    return {"architectures": [f"{class_name}ForCausalLM"], "model_type": model_type}


def _experts(source: Unread, key: str) -> ConfigValues:
    return {key: source.count("expert_count"), "num_experts_per_tok": source.count("expert_used_count")}


def _layer_types(config: ConfigValues, period: int) -> list[str]:
    numbers = range(1, config["num_hidden_layers"] + 1)
    return ["sliding_attention" if number % period else "full_attention" for number in numbers]


def _llama(source: Unread, config: ConfigValues, widths: Widths) -> ConfigValues:
    """Mistral is written as Llama, from which it differs only in a window that GGUF does not record."""
    if source.keys.get("expert_count"):
        return _named("mixtral", "Mixtral") | _experts(source, "num_local_experts") | {"sliding_window": None}
    biased = {name.split(".")[-2].partition("_")[0] for name in source.tensors if name.endswith(".bias")}
    return _named("llama", "Llama") | {"attention_bias": "attn" in biased, "mlp_bias": "ffn" in biased}


def _qwen2(source: Unread, config: ConfigValues, widths: Widths) -> ConfigValues:
    return _named("qwen2", "Qwen2")


def _qwen3(source: Unread, config: ConfigValues, widths: Widths) -> ConfigValues:
    return _named("qwen3", "Qwen3")


def _qwen3_moe(source: Unread, config: ConfigValues, widths: Widths) -> ConfigValues:
    experts = _experts(source, "num_experts")
    inner = source.count("expert_feed_forward_length", widths.inner // experts["num_experts_per_tok"])
    fixed = {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []}
    return _named("qwen3_moe", "Qwen3Moe") | experts | {"moe_intermediate_size": inner} | fixed


def _gemma3(source: Unread, config: ConfigValues, widths: Widths) -> ConfigValues:
    """A scale of queries other than llama.cpp's guess has gone into their norms, and stays there."""
    window = source.count("attention.sliding_window", 0)
    period = source.count("attention.sliding_window_pattern", GEMMA_PERIOD)
    period = period if window else 1
    return _named("gemma3_text", "Gemma3") | {
        "query_pre_attn_scalar": gemma_query_scalar(widths, config["num_hidden_layers"]),
        "sliding_window": window or config["max_position_embeddings"],
        "sliding_window_pattern": period,
        "layer_types": _layer_types(config, period),
        "rope_local_base_freq": source.real("rope.freq_base_swa", 1e4),
        "final_logit_softcapping": source.real("final_logit_softcapping", 0.0) or None,
    }


def _phi3(source: Unread, config: ConfigValues, widths: Widths) -> ConfigValues:
    return _named("phi3", "Phi3") | {"sliding_window": source.count("attention.sliding_window", 0) or None}


def _gpt_oss(source: Unread, config: ConfigValues, widths: Widths) -> ConfigValues:
    source.assume("attention.sliding_window_pattern", 2)
    source.assume("rope.freq_base_swa", config["rope_theta"])
    source.assume("expert_feed_forward_length", widths.inner)
    window = {"sliding_window": source.count("attention.sliding_window"), "layer_types": _layer_types(config, 2)}
    return _named("gpt_oss", "GptOss") | _experts(source, "num_local_experts") | window


ARCHITECTURES: dict[str, Callable[[Unread, ConfigValues, Widths], ConfigValues]] = {
    "llama": _llama,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen3moe": _qwen3_moe,
    "gemma3": _gemma3,
    "phi3": _phi3,
    "gpt-oss": _gpt_oss,
}
