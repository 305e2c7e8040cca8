import json

import mlx.core as mx
import numpy as np
import pytest

from convlib.errors import ConvlibError
from convlib.tasks import convert
from tests.support.adapters import load_pretrained, logits
from tests.support.models import differing, load_weights, make_llama, save_checkpoint


def test_resharding_changes_no_weight(tmp_path):
    make_llama(base := tmp_path / "base", shards=2)
    convert(base, "safetensors", shard_size="200K", output=(output := tmp_path / "out"))
    sizes = [path.stat().st_size for path in output.glob("*.safetensors")]
    assert len(sizes) > 3 and max(sizes) <= 200 << 10
    assert not differing(load_weights(output), load_weights(base))
    np.testing.assert_array_equal(logits(load_pretrained(output)), logits(load_pretrained(base)))
    assert (output / "tokenizer.json").read_bytes() == (base / "tokenizer.json").read_bytes()


def test_dtype_casts_floats_alone(tmp_path):
    weights = {"w": np.linspace(-3, 3, 35, dtype=np.float32).reshape(5, 7), "ids": np.arange(4)}
    base = save_checkpoint(tmp_path / "base", weights, {"dtype": "float32", "text_config": {"torch_dtype": "float32"}})
    convert(base, "safetensors", dtype="bfloat16", output=tmp_path / "out")
    expected = {"w": mx.array(weights["w"]).astype(mx.bfloat16), "ids": mx.array(weights["ids"])}
    assert not differing(load_weights(tmp_path / "out"), expected)
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert config == {"dtype": "bfloat16", "text_config": {"torch_dtype": "bfloat16"}}


def test_a_quantized_source_loads_in_transformers(tmp_path):
    make_llama(base := tmp_path / "base")
    convert(base, "mlx", bits=8, output=tmp_path / "packed")
    convert(tmp_path / "packed", "safetensors", output=tmp_path / "out")
    expected = logits(load_pretrained(base))
    assert 0 < np.linalg.norm(logits(load_pretrained(tmp_path / "out")) - expected) < 0.03 * np.linalg.norm(expected)


def test_a_foreign_shard_in_the_output_is_refused(tmp_path):
    make_llama(tmp_path / "base")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/model-00001-of-00002.safetensors").write_bytes(b"not ours")
    with pytest.raises(ConvlibError, match="model-00001-of-00002"):
        convert(tmp_path / "base", "safetensors", output=tmp_path / "out")
