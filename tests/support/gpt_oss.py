"""A tiny gpt-oss in Hugging Face's MXFP4."""

import numpy as np

from benchmarks import gpt_oss
from tests.support.models import random_weights, save_checkpoint, save_tokenizer

TINY = {
    "num_hidden_layers": 2,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 320,
}


def make_gpt_oss(folder, seed=0, shards=2, **changes):
    """Write the model with its tokenizer, and return its tensors."""
    config = gpt_oss.config(**TINY | changes)
    shapes, random = gpt_oss.shapes(config), np.random.default_rng(seed)
    tensors = random_weights(shapes, seed=seed)
    for name, shape in shapes.items():
        if gpt_oss.dtype(name) == "U8":
            tensors[name] = random.integers(*((0, 256) if name.endswith("_blocks") else (118, 123)), shape, np.uint8)
    save_checkpoint(folder, tensors, config, shards)
    save_tokenizer(folder, config["vocab_size"])
    return tensors
