"""A tiny Muse Glimmer with every side file that MetaEncoder has."""

from benchmarks import muse_glimmer
from tests.support.models import random_weights, save_checkpoint, save_tokenizer

TEXT = {"vocab_size": 320, "hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 8, "head_dim": 32}
VISION = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "pos_emb_height": 4,
    "pos_emb_width": 4,
}
SIDE_FILES = {
    "processor_config.json": "{}",
    "generation_config.json": '{"eos_token_id": 1}',
    "chat_template.jinja": "{{ messages[0].content }}\r\n",
    "LICENSE": "Licence\n",
    "NOTICE": "Notice\n",
    "USAGE_POLICY.md": "# Policy\n",
}


def make_muse_glimmer(folder, seed=0, shards=2):
    """Write the model, and return its weights."""
    config = muse_glimmer.config(2, 2, TEXT, VISION, projector=192)
    weights = random_weights(muse_glimmer.shapes(config), seed=seed)
    save_checkpoint(folder, weights, config, shards)
    save_tokenizer(folder, TEXT["vocab_size"])
    for name, text in SIDE_FILES.items():
        (folder / name).write_bytes(text.encode())
    return weights
