import numpy as np
import pytest

from convlib.model import Model, Origin
from convlib.passes.tying import settle_tying
from convlib.steps import settled
from convlib.tensor.stored import constant


@pytest.mark.parametrize(
    ("config", "names", "expected"),
    [
        ({}, ["lm_head.weight"], {"tie_word_embeddings": False}),
        ({}, ["model.embed_tokens.weight"], {}),
        ({"text_config": {"tie_word_embeddings": True}}, ["language_model.lm_head.weight"], {}),
    ],
)
def test_a_stored_head_is_untied_where_the_config_is_silent(config, names, expected):
    config = config | {"model_type": "llama"}
    model = Model(Origin("model"), config, dict.fromkeys(names, constant(np.ones((3, 2), np.float32))), {})
    assert settled(settle_tying(model)).config == config | expected
