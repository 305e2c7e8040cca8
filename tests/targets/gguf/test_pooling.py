"""Embedding models: llama.cpp gives the vector that sentence-transformers would, or the model is refused."""

import json

import numpy as np
import pytest

from convlib.errors import ConvlibError
from convlib.tasks import convert
from tests.support.llama_cpp import embedding, only_file
from tests.support.models import llama_config, llama_shapes, random_weights, save_checkpoint
from tests.support.oracles import need_transformers
from tests.support.vocabularies import save_byte_level

TEXT = "The other dogs say it"


def save_embedder(folder, pooling, last_module="Normalize", **changes):
    """A backbone with no head, whose config says that it is not tied."""
    config = llama_config(vocab_size=500, **changes)
    weights = random_weights(llama_shapes(config))
    del weights["lm_head.weight"]
    save_checkpoint(folder, {name.removeprefix("model."): weight for name, weight in weights.items()}, config)
    kinds = {"": "Transformer", "1_Pooling": "Pooling", f"2_{last_module}": last_module}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in kinds.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    for path in list(kinds)[1:]:
        (folder / path).mkdir()
        (folder / path / "config.json").write_text(json.dumps(pooling if path == "1_Pooling" else {}))
    return save_byte_level(folder)


@pytest.mark.parametrize(
    ("architecture", "pooling", "rows"),
    [
        ("LlamaModel", {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False}, slice(None)),
        ("LlamaForCausalLM", {"pooling_mode": "lasttoken", "include_prompt": False}, slice(-1, None)),
        ("LlamaModel", {"pooling_mode": ["cls"]}, slice(1)),
    ],
)
def test_an_untied_model_without_a_head_gives_transformers_vector(tmp_path, architecture, pooling, rows):
    transformers = need_transformers()
    import torch

    ids = save_embedder(tmp_path / "source", pooling, architectures=[architecture]).encode(TEXT).ids
    model = transformers.AutoModel.from_pretrained(tmp_path / "source", dtype="float32")
    expected = model(torch.tensor([ids])).last_hidden_state[0, rows].mean(0).detach().numpy()
    (result,) = convert(tmp_path / "source", "gguf", quant="F32", output=tmp_path / "out")
    np.testing.assert_allclose(
        embedding(only_file(result.output), TEXT, tmp_path), expected / np.linalg.norm(expected), atol=1e-5
    )


@pytest.mark.parametrize(
    ("pooling", "last_module", "message"),
    [
        ({"pooling_mode": "mean"}, "Dense", "lists a 'Dense' module"),
        ({"pooling_mode_weightedmean_tokens": True}, "Normalize", "pools by .'weightedmean_tokens'"),
        ({"pooling_mode": ["mean", "cls"]}, "Normalize", "pools by .'mean', 'cls'"),
        ({"pooling_mode": "mean", "include_prompt": False}, "Normalize", "leaves the prompt out"),
    ],
)
def test_refuses_what_would_give_other_vectors(tmp_path, pooling, last_module, message):
    save_embedder(tmp_path / "source", pooling, last_module)
    with pytest.raises(ConvlibError, match=message):
        convert(tmp_path / "source", "gguf", output=tmp_path / "out")


def test_refuses_a_model_that_lowers_the_case_of_its_texts(tmp_path):
    save_embedder(tmp_path / "source", {"pooling_mode": "mean"})
    (tmp_path / "source/sentence_bert_config.json").write_text('{"do_lower_case": true}')
    with pytest.raises(ConvlibError, match="do_lower_case"):
        convert(tmp_path / "source", "gguf", output=tmp_path / "out")
