"""Tiny H3 transformers and DFlash drafters, with the real ones' names and types."""

import numpy as np

from benchmarks import dflash, h3
from tests.support.models import BF16, random_weights, save_checkpoint

HEADS = (4, 16)
H3_SIZES = {
    "num_attention_heads": HEADS[0],
    "attention_head_dim": HEADS[1],
    "hidden_size": 128,
    "num_layers": 2,
    "token_refiner_num_layers": 1,
    "ffn_hidden_size": 192,
    "text_dim": 96,
    "timestep_input_dim": 64,
    "time_embed_hidden_size": 128,
    "time_embed_dim": 64,
}
DRAFTER_SIZES = {
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 96,
    "rope_theta": 500.0,
    "block_size": 6,
    "dflash_config": {"target_layer_ids": [1, 4, 7], "mask_token_id": 95},
}


def h3_model():
    """The config and weights. One QKV has a bias, which the published ones lack."""
    config = h3.config(**H3_SIZES)
    shapes = h3.shapes(config) | {"blocks.1.attn.qkv_proj.bias": (3 * HEADS[0] * HEADS[1],)}
    weights = random_weights(shapes, np.float32)
    return config, {name: array if h3.dtype(name) == "F32" else array.astype(BF16) for name, array in weights.items()}


def make_h3(folder):
    config, weights = h3_model()
    save_checkpoint(folder, weights, config, shards=2)
    return weights


def drafter_model():
    config = dflash.config(**DRAFTER_SIZES)
    return config, random_weights(dflash.shapes(config))


def make_drafter(folder):
    config, weights = drafter_model()
    save_checkpoint(folder, weights, config)
    return weights
