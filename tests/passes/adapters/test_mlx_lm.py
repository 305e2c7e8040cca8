"""mlx-lm gives the same logits from our output as from its own unmerged adapter."""

import json

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten

from convlib.errors import ConvlibError
from convlib.tasks import convert
from tests.support.adapters import merged
from tests.support.models import llama_config, llama_shapes, make_llama, random_weights, save_checkpoint
from tests.support.oracles import need_transformers


def load(folder):
    from mlx_lm.utils import load_model

    return load_model(folder)[0]


def logits(model):
    return np.array(model(mx.array([[3, 17, 250, 5, 99, 6]])))


def pretend_to_train(base, folder, kind="lora", **parameters):
    """Save an adapter as mlx_lm.lora does, and return the model that mlx-lm loads from it."""
    from mlx_lm.tuner.utils import linear_to_lora_layers, load_adapters

    model, parameters = load(base), {"rank": 4, "scale": 3.0, "dropout": 0.0, **parameters}
    model.freeze()
    linear_to_lora_layers(model, 1, parameters, use_dora=kind == "dora")
    mx.random.seed(0)
    trained = {
        key: value + 0.05 * mx.random.normal(value.shape) for key, value in tree_flatten(model.trainable_parameters())
    }
    folder.mkdir()
    mx.save_safetensors(str(folder / "adapters.safetensors"), trained)
    config = {"fine_tune_type": kind, "num_layers": 1, "lora_parameters": parameters, "iters": 10}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return load_adapters(load(base), folder)


def check(tmp_path, base, **options):
    expected = logits(pretend_to_train(base, tmp_path / "adapter", **options))
    convert(base, "safetensors", output=tmp_path / "out", adapters=tmp_path / "adapter")
    np.testing.assert_allclose(logits(load(tmp_path / "out")), expected, atol=5e-5)
    assert np.abs(logits(load(base)) - expected).max() > 0.01


@pytest.mark.parametrize("kind", ["lora", "dora"])
@pytest.mark.parametrize("keys", [None, ["model.embed_tokens"]])
def test_linear_layers_and_a_tied_embedding(tmp_path, kind, keys):
    make_llama(tmp_path / "base", np.float32, tie_word_embeddings=True)
    check(tmp_path, tmp_path / "base", kind=kind, keys=keys)


@pytest.mark.parametrize("kind", ["lora", "dora"])
def test_a_square_layer_that_mlx_lm_transposes(tmp_path, kind):
    transformers = need_transformers()
    config = transformers.GPT2Config(n_embd=32, n_layer=1, n_head=4, n_ctx=1024, vocab_size=320, initializer_range=0.1)
    transformers.set_seed(0)
    transformers.GPT2Model(config).save_pretrained(tmp_path / "base")
    check(tmp_path, tmp_path / "base", kind=kind, keys=["attn.c_proj"])


@pytest.mark.parametrize("stacked", [False, True])
def test_experts(tmp_path, stacked):
    config = llama_config(model_type="mixtral", num_local_experts=3, num_experts_per_tok=2, head_dim=16)
    shapes = {name: shape for name, shape in llama_shapes(config).items() if ".mlp." not in name}
    for block in ("model.layers.0.block_sparse_moe", "model.layers.1.block_sparse_moe"):
        shapes[f"{block}.gate.weight"] = (3, 128)
        for name, shape in {"w1": (192, 128), "w2": (128, 192), "w3": (192, 128)}.items():
            shapes |= {f"{block}.experts.{expert}.{name}.weight": shape for expert in range(3)}
    base = save_checkpoint(tmp_path / "base", random_weights(shapes, np.float32), config)
    if stacked:
        weights = dict(tree_flatten(load(base).parameters()))
        mx.save_safetensors(str(base / "model.safetensors"), weights, {"format": "mlx"})
    check(tmp_path, base)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"fine_tune_type": "full"}, "fine_tune_type 'full' is not supported"),
        ({"fine_tune_type": "lora"}, r"\.m is no part of a lora adapter"),
        ({"lora_parameters": {"rank": 4, "alpha": 8}}, "has no scale"),
    ],
)
def test_refused_configs(tmp_path, changes, message):
    make_llama(tmp_path / "base")
    pretend_to_train(tmp_path / "base", tmp_path / "adapter", kind="dora")
    path = tmp_path / "adapter/adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(ConvlibError, match=message):
        merged(tmp_path / "base", tmp_path / "adapter")
