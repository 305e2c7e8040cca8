"""A prompt with one small image, as the arrays that each family's processor would make of it."""

import inspect
from typing import Any

import numpy as np

from benchmarks.sweep.moves import PROMPT_LENGTH, Config

Inputs = dict[str, np.ndarray]

IMAGE_TOKEN, IMAGE_START = 310, 311
PATCHES = 4
"""Along the side of a square image."""
FIRST_POSITION = 4


def small_images(config: Config) -> Config:
    """The changes that fit an image into the tiny prompt and its tokens into the tiny vocabulary."""
    vision = config.get("vision_config") or {}
    if not isinstance(vision.get("patch_size"), int):
        return {}
    side = PATCHES * vision["patch_size"]
    wanted = {
        "image_token_id": IMAGE_TOKEN,
        "image_token_index": IMAGE_TOKEN,
        "vision_start_token_id": IMAGE_START,
        "image_start_token_id": IMAGE_START,
        "mm_tokens_per_image": PATCHES,
        "image_grid_pinpoints": [[side, side]],
    }
    changes: Config = {key: value for key, value in wanted.items() if key in config}
    return changes | ({"vision_config": {"image_size": side}} if "image_size" in vision else {})


def text_alone(model: Any, tokens: np.ndarray) -> Inputs:
    """PaliGemma's processor marks the whole prompt as the prefix, within which attention goes both ways."""
    prefix = {"token_type_ids": np.zeros_like(tokens)} if model.config.model_type == "paligemma" else {}
    return {"tokens": tokens, **prefix}


def with_image(model: Any, tokens: np.ndarray) -> Inputs:
    """The arguments of the forward pass of a transformers model. mlx-vlm's have the same names."""
    import torch

    owner = model.base_model if hasattr(model.base_model, "get_image_features") else model
    inputs = _pixels(model.config, inspect.signature(owner.get_image_features).parameters)
    with torch.no_grad():
        features = owner.get_image_features(**{name: torch.tensor(each) for name, each in inputs.items()})
    embedded = features.last_hidden_state if model.config.model_type == "llama4" else features.pooler_output
    count = sum(each.numel() for each in embedded) // model.get_input_embeddings().weight.shape[1]
    assert FIRST_POSITION + count < PROMPT_LENGTH
    tokens = tokens.copy()
    if model.config.model_type == "paligemma":
        tokens[0, :count] = IMAGE_TOKEN
    else:
        tokens[0, FIRST_POSITION - 1] = IMAGE_START
        tokens[0, FIRST_POSITION : FIRST_POSITION + count] = IMAGE_TOKEN
    accepted = inspect.signature(model.forward).parameters
    kinds = {name: (tokens == IMAGE_TOKEN).astype(int) for name in ("mm_token_type_ids", "token_type_ids")}
    return inputs | {name: each for name, each in kinds.items() if name in accepted} | text_alone(model, tokens)


def _pixels(config: Any, wanted: Any) -> Inputs:
    def values(*shape: int) -> np.ndarray:
        return np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)

    vision = config.vision_config
    patch = getattr(vision, "model_patch_size", vision.patch_size)
    side, patch_values = PATCHES * patch, 3 * patch * patch
    if "image_grid_thw" in wanted:
        frames = getattr(vision, "temporal_patch_size", None) or vision.patch_temporal
        return {"pixel_values": values(4 * 6, frames * patch_values), "image_grid_thw": np.array([[1, 4, 6]])}
    if "image_position_ids" in wanted:
        places = np.array([[(x, y) for y in range(3) for x in range(6)]])
        return {"pixel_values": values(1, 3 * 6, patch_values), "image_position_ids": places}
    if "spatial_shapes" in wanted:
        shapes = {"spatial_shapes": np.array([[4, 6]]), "pixel_attention_mask": np.ones((1, 4 * 6), int)}
        return {"pixel_values": values(1, 4 * 6, patch_values), **shapes}
    if "pixel_attention_mask" in wanted:
        return {"pixel_values": values(1, 1, 3, side, side), "pixel_attention_mask": np.ones((1, 1, side, side), bool)}
    if hasattr(config, "image_grid_pinpoints"):
        return {"pixel_values": values(1, 2, 3, side, side), "image_sizes": np.array([[side, side]])}
    sizes = {"image_sizes": np.array([[side, side]])} if vision.model_type == "pixtral" else {}
    return {"pixel_values": values(1, 3, side, side), **sizes}
