"""Muse Glimmer, MetaEncoder's architecture, at any size: its config and its tensors' shapes."""

from collections.abc import Mapping
from typing import Any

Shapes = dict[str, tuple[int, ...]]

# mlx-vlm's defaults, which are MetaEncoder's.
TEXT = {
    "vocab_size": 202048,
    "hidden_size": 6656,
    "intermediate_size": 19968,
    "num_attention_heads": 32,
    "num_key_value_heads": 2,
    "head_dim": 128,
}
VISION = {
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_attention_heads": 16,
    "patch_size": 14,
    "patch_temporal": 2,
    "merge_size": 2,
    "pos_emb_height": 32,
    "pos_emb_width": 32,
}


def config(
    text_layers: int = 52,
    vision_layers: int = 50,
    text: Mapping[str, int] | None = None,
    vision: Mapping[str, int] | None = None,
    projector: int = 4096,
) -> dict[str, Any]:
    """`text` and `vision` replace widths."""
    text = {**TEXT, **(text or {}), "num_hidden_layers": text_layers}
    vision = {**VISION, **(vision or {}), "num_hidden_layers": vision_layers}
    return {
        "architectures": ["MuseGlimmerForConditionalGeneration"],
        "model_type": "muse_glimmer",
        "dtype": "bfloat16",
        "out_hidden_size": vision["hidden_size"] * vision["merge_size"] ** 2,
        "projector_hidden_size": projector,
        "text_config": {"model_type": "muse_glimmer_text", "tie_word_embeddings": False, **text},
        "vision_config": {"model_type": "muse_glimmer_vision", **vision},
    }


def shapes(config: Mapping[str, Any]) -> Shapes:
    """Under Hugging Face's names."""
    text, projector = config["text_config"], config["projector_hidden_size"]
    return {
        **{f"model.language_model.{name}.weight": shape for name, shape in _text_shapes(text).items()},
        "lm_head.weight": (text["vocab_size"], text["hidden_size"]),
        **{f"model.vision_tower.{name}": shape for name, shape in _vision_shapes(config["vision_config"]).items()},
        "model.vision_adapter.fc1.weight": (projector, config["out_hidden_size"]),
        "model.vision_adapter.fc2.weight": (projector, projector),
        "model.vision_projection.weight": (text["hidden_size"], projector),
    }


def _text_shapes(text: Mapping[str, int]) -> Shapes:
    hidden, inner = text["hidden_size"], text["intermediate_size"]
    queries, keys = (text[heads] * text["head_dim"] for heads in ("num_attention_heads", "num_key_value_heads"))
    norms = ("input", "post_attention", "pre_feedforward", "post_feedforward")
    layer: Shapes = {
        **{f"{norm}_layernorm": (hidden,) for norm in norms},
        **{f"self_attn.{name}_proj": (queries, hidden) for name in ("q", "gate")},
        **{f"self_attn.{name}_proj": (keys, hidden) for name in ("k", "v")},
        "self_attn.o_proj": (hidden, queries),
        **{f"mlp.{name}_proj": (inner, hidden) for name in ("gate", "up")},
        "mlp.down_proj": (hidden, inner),
    }
    layers = {f"layers.{n}.{name}": shape for n in range(text["num_hidden_layers"]) for name, shape in layer.items()}
    return {"embed_tokens": (text["vocab_size"], hidden), **layers, "norm": (hidden,)}


def _vision_shapes(vision: Mapping[str, int]) -> Shapes:
    hidden, inner = vision["hidden_size"], vision["intermediate_size"]
    layer: Shapes = {
        **dict.fromkeys(("norm1", "norm2"), (hidden,)),
        **{f"attn.{name}": (hidden, hidden) for name in ("q_proj", "k_proj", "v_proj", "proj")},
        "mlp.fc1": (inner, hidden),
        "mlp.fc2": (hidden, inner),
    }
    layers = {f"layers.{n}.{name}": shape for n in range(vision["num_hidden_layers"]) for name, shape in layer.items()}
    biased: Shapes = {"ln_pre": (hidden,), **layers, "ln_post": (hidden,)}
    patch = 3 * vision["patch_temporal"] * vision["patch_size"] ** 2
    return {
        "patch_embedder.patch_embedding.weight": (hidden, patch),
        "patch_embedder.position_embedding_table.weight": (vision["pos_emb_height"] * vision["pos_emb_width"], hidden),
        **{f"{name}.weight": shape for name, shape in biased.items()},
        **{f"{name}.bias": shape[:1] for name, shape in biased.items()},
    }
