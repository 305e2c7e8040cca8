"""MiniMax H3's transformer: its config, and the name, shape and type of each tensor."""

import math
from typing import Any

F32_MODULES = (
    "video_patch_proj",
    "audio_patch_proj",
    "time_embedder",
    "final_layer.video_out",
    "final_layer.audio_out",
)


def config(**changes: Any) -> dict[str, Any]:
    """The published sizes. Each of the 50 blocks takes 1.3 GB, and each of the 2 refiner blocks 0.8 GB."""
    return {
        "num_attention_heads": 56,
        "attention_head_dim": 128,
        "hidden_size": 5376,
        "num_layers": 50,
        "token_refiner_num_layers": 2,
        "ffn_hidden_size": 14336,
        "latents_dim": 24,
        "audio_latents_dim": 32,
        "patch_size": [1, 2, 2],
        "text_dim": 5120,
        "timestep_input_dim": 256,
        "time_embed_hidden_size": 5376,
        "time_embed_dim": 2688,
        "rope_inv_freq_len": 16,
        **changes,
    }


def shapes(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    hidden, inner, time = config["hidden_size"], config["ffn_hidden_size"], config["time_embed_dim"]
    head, patch = config["attention_head_dim"], config["latents_dim"] * math.prod(config["patch_size"])
    attention = config["num_attention_heads"] * head
    block = {
        "norm1": (hidden,),
        "attn.qkv_proj": (3 * attention, hidden),
        "attn.q_norm": (head,),
        "attn.k_norm": (head,),
        "attn.out_proj": (hidden, attention),
        "norm2": (hidden,),
        "mlp.fc1": (2 * inner, hidden),
        "mlp.fc2": (hidden, inner),
    }
    blocks = [f"blocks.{number}" for number in range(config["num_layers"])]
    refiners = [f"token_refiner.blocks.{number}" for number in range(config["token_refiner_num_layers"])]
    biased = {
        "video_patch_proj": (hidden, patch),
        "audio_patch_proj": (hidden, config["audio_latents_dim"]),
        "condition_proj": (hidden, config["text_dim"]),
        "time_embedder.proj_in": (config["time_embed_hidden_size"], config["timestep_input_dim"]),
        "time_embedder.proj_out": (time, config["time_embed_hidden_size"]),
        **{f"{name}.adaln_proj.linear": (18 * hidden, time) for name in blocks},
        "final_layer.adaln_proj.linear": (2 * hidden, time),
        "final_layer.video_out": (patch, hidden),
        "final_layer.audio_out": (config["audio_latents_dim"], hidden),
    }
    plain = {f"{prefix}.{name}": shape for prefix in blocks + refiners for name, shape in block.items()}
    plain |= {"token_refiner.final_norm": (hidden,), "final_layer.norm": (hidden,)}
    return {
        **{f"{name}.weight": shape for name, shape in (plain | biased).items()},
        **{f"{name}.bias": shape[:1] for name, shape in biased.items()},
        "rope.inv_freq": (config["rope_inv_freq_len"],),
    }


def dtype(name: str) -> str:
    return "F32" if name.startswith((*F32_MODULES, "rope.")) else "BF16"
