"""A config that transformers 5 has saved gets back what the converter reads."""

import pytest

from convlib.tracer.llama_cpp.configs import as_published, has_draft_layers, without_draft_layers

HALF = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5}}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"model_type": "gpt_neox", **HALF}, {"rotary_pct": 0.5, "rope_theta": 100.0}),
        ({"model_type": "minimax_m2", "head_dim": 64, **HALF}, {"rotary_dim": 32}),
        ({"model_type": "gpt2", "n_positions": 512, "n_ctx": 128}, {"n_ctx": 128}),
        ({"model_type": "kimi_linear", "mlp_layer_types": ["dense", "sparse", "dense"]}, {"first_k_dense_replace": 1}),
    ],
)
def test_older_keys_are_derived_in_a_wrapper_too(config, expected):
    wrapper = as_published({"model_type": "wrapper", "text_config": config, "vision_config": None})
    assert "vision_config" not in wrapper
    for result in (as_published(config), wrapper["text_config"]):
        assert {key: result[key] for key in expected} == expected


def test_layers_for_multi_token_prediction_count_only_if_they_are_stored():
    config = {"text_config": {"num_hidden_layers": 2, "num_nextn_predict_layers": 1}}
    names = ["model.layers.1.norm.weight", "model.visual.blocks.7.norm.weight"]
    assert not has_draft_layers(config, names)
    assert has_draft_layers(config, [*names, "model.layers.2.enorm.weight"])
    assert has_draft_layers(config, [*names, "mtp.fc.weight"])
    assert without_draft_layers(config)["text_config"]["num_nextn_predict_layers"] == 0
