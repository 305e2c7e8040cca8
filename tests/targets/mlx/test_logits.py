"""The sweep of logits for the twenty most used architectures, with the moves that each kind of respelling answers."""

import re

import pytest

from tests.support.oracles import need_module, need_transformers

TEXT = (
    *("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "qwen3_next", "gemma2", "gemma3_text", "phi3"),
    *("gpt_oss", "deepseek_v3", "glm4_moe", "smollm3"),
)
VISION = ("gemma3", "gemma4", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "muse_glimmer")
MOVES = re.compile(
    r"(text_config\.)?(rms_norm_eps|hidden_act(ivation)?|sliding_window|layer_types, alternating|n_group"
    r"|norm_topk_prob|final_logit_softcapping|query_pre_attn_scalar left out"
    r"|rope( of full_attention)?: (theta|yarn, attention_factor|yarn, no original length))"
)


@pytest.fixture
def compare(tmp_path):
    need_transformers()
    need_module("mlx_vlm")
    from benchmarks.sweep import logits

    return lambda architecture, loader, chosen: logits.compare(architecture, loader, tmp_path, chosen)


@pytest.mark.parametrize("architecture", [*TEXT, *VISION])
def test_the_logits_are_those_of_transformers(compare, architecture):
    found = compare(architecture, "mlx-vlm" if architecture in VISION else "mlx-lm", MOVES.fullmatch)
    assert (found.untried, found.differs, found.needless) == ("", {}, {})
    agreeing = {name.removeprefix("text_config.") for name in found.agrees}
    assert agreeing >= {"defaults", "rms_norm_eps", "all together"}
    assert ("an image" in agreeing) == (architecture in VISION)


def test_yarn_agrees_only_because_it_is_respelt(compare, monkeypatch):
    respelt = {"rope: yarn, attention_factor", "rope: yarn, mscale", "rope: yarn, no original length"}
    assert set(compare("llama", "mlx-lm", respelt.__contains__).agrees) >= respelt
    monkeypatch.setattr("convlib.tasks.targets.mlx.respelling.respell_rope", lambda _: None)
    assert compare("llama", "mlx-lm", respelt.__contains__).differs.keys() >= respelt


def test_falcon_h1_keeps_the_multipliers_that_mlx_lm_would_lose(compare):
    multipliers = {"key_multiplier", "attention_in_multiplier"}
    found = compare("falcon_h1", "mlx-lm", multipliers.__contains__)
    assert set(found.agrees) >= {*multipliers, "all together"}
