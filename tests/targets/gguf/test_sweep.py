"""Every architecture, with each setting moved or left out, gives transformers' logits in llama.cpp or is refused."""

import re

import pytest

from convlib.tasks.targets.gguf.architectures import ARCHITECTURES
from tests.support.oracles import need_transformers

OTHER_ROPES = "llama3|longrope|yarn, (betas|truncate)"
GEMMA = (
    f"{OTHER_ROPES}|yarn, (attention_factor|mscale_all_dim)|sliding_attention: (linear|dynamic|yarn)"
    "|attention_bias$|attn_logit_softcapping$|bidirectional_attention$|layer_types left out"
)
# Beside other activations, these alone may be refused.
REFUSED = {
    "qwen2": OTHER_ROPES,
    "qwen3": f"{OTHER_ROPES}|attention_bias$",
    "qwen3_moe": f"{OTHER_ROPES}|attention_bias$|decoder_sparse_step$|mlp_only_layers$|norm_topk_prob",
    "gemma3": GEMMA,
    "gemma3_text": GEMMA,
    "gpt_oss": "llama3|longrope|yarn, betas|attention_bias$|swiglu_(alpha|limit)$|^layer_types$",
}
# transformers takes no notice of these, at least in some architectures.
IDLE = re.compile(
    r"partial$|^use_sliding_window$|text_config\.(final_logit_softcapping|tie_word_embeddings)$|^hidden_act$"
    # All of Qwen's layers are of one type, so another order changes nothing.
    "|^layer_types$"
)
# Their layers are those of llama and gemma3_text, which meet every kind of rope.
FEWER_ROPES = ("mistral", "mixtral", "gemma3")


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_llama_cpp_agrees_with_transformers_or_the_model_is_refused(model_type, tmp_path):
    need_transformers()
    from benchmarks.gguf_sweep import sweep

    outcomes = sweep(model_type, tmp_path, "^(?!.*: (yarn,|longrope))" if model_type in FEWER_ROPES else "")
    assert {name: it.detail for name, it in outcomes.items() if it.verdict == "differs"} == {}
    expected = re.compile("hidden_act(ivation)?$|" + REFUSED.get(model_type, "^$"))
    assert {name for name, it in outcomes.items() if it.verdict == "refused" and not expected.search(name)} == set()
    assert {name for name, it in outcomes.items() if it.verdict == "idle" and not IDLE.search(name)} == set()
    assert sum(it.verdict == "agrees" for it in outcomes.values()) >= 15
