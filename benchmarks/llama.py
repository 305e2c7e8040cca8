"""Llama-like models and their adapters: configs, and the name and shape of each tensor."""

from typing import Any

from benchmarks.checkpoints import Shapes


def config(**changes: Any) -> dict[str, Any]:
    """Eight layers at Llama-3-8B's widths, with SmolLM2's vocabulary: 4.3 GB."""
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "torch_dtype": "bfloat16",
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 8,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": 49152,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "tie_word_embeddings": False,
        **changes,
    }


def experts_config(**changes: Any) -> dict[str, Any]:
    """Three layers at Qwen3-30B-A3B's widths: 4.1 GB."""
    widths = {"hidden_size": 2048, "num_key_value_heads": 4, "num_hidden_layers": 3, "moe_intermediate_size": 768}
    routing = {"num_experts": 128, "num_experts_per_tok": 8, "decoder_sparse_step": 1, "norm_topk_prob": True}
    names = {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "mlp_only_layers": []}
    return config(**{**widths, **routing, **names, **changes})


def shapes(config: dict[str, Any]) -> Shapes:
    hidden, head = config["hidden_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    layer: dict[str, tuple[int, ...]] = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "post_attention_layernorm": (hidden,),
    }
    experts = config.get("num_experts", 0)
    if experts:
        layer |= {"self_attn.q_norm": (head,), "self_attn.k_norm": (head,), "mlp.gate": (experts, hidden)}
    inner = config["moe_intermediate_size" if experts else "intermediate_size"]
    for mlp in [f"mlp.experts.{number}" for number in range(experts)] or ["mlp"]:
        layer |= {f"{mlp}.{name}_proj": (inner, hidden) for name in ("gate", "up")} | {
            f"{mlp}.down_proj": (hidden, inner)
        }
    layers = range(config["num_hidden_layers"])
    return {
        "model.embed_tokens.weight": (config["vocab_size"], hidden),
        **{f"model.layers.{number}.{name}.weight": shape for number in layers for name, shape in layer.items()},
        "model.norm.weight": (hidden,),
        "lm_head.weight": (config["vocab_size"], hidden),
    }


def adapter_config(rank: int) -> dict[str, Any]:
    modules = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
    return {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": modules}


def adapter_shapes(base: Shapes, rank: int, prefix: str) -> Shapes:
    """A and B for every projection. `prefix` stands where the base's names have `model.`."""
    pairs: dict[str, tuple[int, ...]] = {}
    for name, shape in base.items():
        if name.endswith("_proj.weight"):
            module = prefix + name.removeprefix("model.").removesuffix(".weight")
            pairs |= {f"{module}.lora_A.weight": (rank, shape[1]), f"{module}.lora_B.weight": (shape[0], rank)}
    return pairs
