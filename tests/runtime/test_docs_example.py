import re
from pathlib import Path

import mlx.core as mx
import numpy as np

from tests.support.models import make_llama

PAGE = Path(__file__).parents[2] / "docs" / "runtime.md"
LAYERS, TOKENS = 24, [5, 300, 5]


def test_the_example_streams_a_model_within_its_cache(tmp_path):
    weights = make_llama(tmp_path, shards=2, num_hidden_layers=LAYERS, intermediate_size=256)
    example = {}
    exec(re.search(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1], example)
    layer_bytes = (3 * 256 + 1) * 128 * 2
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    result, store = example["stream"](tmp_path, TOKENS, LAYERS, cache_gb=2 * layer_bytes / 2**30)
    assert layer_bytes < store.cached_bytes <= 2 * layer_bytes
    assert mx.get_peak_memory() - before < 5 * layer_bytes
    assert store.bytes_read == LAYERS * layer_bytes + len(TOKENS) * 128 * 2

    x = weights["model.embed_tokens.weight"][TOKENS].astype(float)
    for number in range(LAYERS):
        names = ("post_attention_layernorm", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
        norm, gate, up, down = (weights[f"model.layers.{number}.{name}.weight"].astype(float).T for name in names)
        h = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * norm
        x = x + (h @ gate / (1 + np.exp(-h @ gate)) * (h @ up)) @ down
    assert np.linalg.norm(np.array(result.astype(mx.float32)) - x) < 0.15 * np.linalg.norm(x)
