"""Muse Glimmer, MetaEncoder's architecture, at any size: its config, its tensors' shapes, and a checkpoint of zeros.

`python -m benchmarks.muse_glimmer FOLDER` writes the full model as sparse files, which take no disk.
"""

import json
import math
import sys
from collections.abc import Mapping
from pathlib import Path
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
SPARSE_SHARD_BYTES = 5 << 30


def muse_glimmer(
    text_layers: int = 52,
    vision_layers: int = 50,
    text: Mapping[str, int] | None = None,
    vision: Mapping[str, int] | None = None,
    projector: int = 4096,
) -> tuple[dict[str, Any], Shapes]:
    """The config, and each tensor's shape under Hugging Face's names. `text` and `vision` replace widths."""
    text = {**TEXT, **(text or {}), "num_hidden_layers": text_layers}
    vision = {**VISION, **(vision or {}), "num_hidden_layers": vision_layers}
    merged = vision["hidden_size"] * vision["merge_size"] ** 2
    config = {
        "architectures": ["MuseGlimmerForConditionalGeneration"],
        "model_type": "muse_glimmer",
        "dtype": "bfloat16",
        "out_hidden_size": merged,
        "projector_hidden_size": projector,
        "text_config": {"model_type": "muse_glimmer_text", "tie_word_embeddings": False, **text},
        "vision_config": {"model_type": "muse_glimmer_vision", **vision},
    }
    return config, {
        **{f"model.language_model.{name}.weight": shape for name, shape in _text_shapes(text).items()},
        "lm_head.weight": (text["vocab_size"], text["hidden_size"]),
        **{f"model.vision_tower.{name}": shape for name, shape in _vision_shapes(vision).items()},
        "model.vision_adapter.fc1.weight": (projector, merged),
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


def save_sparse(folder: Path, config: Mapping[str, Any], shapes: Shapes) -> Path:
    """An indexed BF16 checkpoint whose weights are holes in its files."""
    headers: list[dict[str, Any]] = []
    sizes: list[int] = []
    for name, shape in shapes.items():
        size = 2 * math.prod(shape)
        if not sizes or sizes[-1] + size > SPARSE_SHARD_BYTES:
            headers.append({})
            sizes.append(0)
        headers[-1][name] = {"dtype": "BF16", "shape": shape, "data_offsets": [sizes[-1], sizes[-1] + size]}
        sizes[-1] += size
    folder.mkdir(parents=True, exist_ok=True)
    weight_map = {}
    for number, (header, size) in enumerate(zip(headers, sizes, strict=True), 1):
        path, text = f"model-{number:05d}-of-{len(headers):05d}.safetensors", json.dumps(header).encode()
        with (folder / path).open("wb") as file:
            file.truncate(file.write(len(text).to_bytes(8, "little") + text) + size)
        weight_map |= dict.fromkeys(header, path)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


if __name__ == "__main__":
    save_sparse(Path(sys.argv[1]), *muse_glimmer())
