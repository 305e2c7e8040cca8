"""Each feature of PEFT: transformers gives the same logits from our output as PEFT does from the unmerged model."""

import json
import warnings

import numpy as np
import pytest
from safetensors.numpy import load_file

from convlib.tasks import convert
from tests.support.adapters import load_pretrained, logits, pretend_to_train, save_adapter
from tests.support.models import make_llama
from tests.support.oracles import need_hub_model, need_module, need_transformers

LINEAR = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 8}
SMALL |= {"num_key_value_heads": 2, "head_dim": 8, "vocab_size": 320, "pad_token_id": 0, "initializer_range": 0.1}
SMALL |= {"bos_token_id": 1, "eos_token_id": 2}


def check(tmp_path, adapted, *adapters, source=None):
    """Returns the output's config."""
    source, output = source or tmp_path / "base", tmp_path / "out"
    convert(source, "safetensors", output=output, adapters=list(adapters or [tmp_path / "adapter"]))
    expected = logits(adapted)
    np.testing.assert_allclose(logits(load_pretrained(output)), expected, atol=2e-5 * np.abs(expected).max())
    assert np.abs(logits(load_pretrained(source)) - expected[..., :320]).max() > 0.01
    return json.loads((output / "config.json").read_text())


def llama(tmp_path, **changes):
    make_llama(tmp_path / "base", np.float32, **changes)
    return load_pretrained(tmp_path / "base")


def generated(tmp_path, kind, save=None, **settings):
    torch, transformers = need_module("torch"), need_transformers()
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **settings)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "base", **(save or {}))
    return load_pretrained(tmp_path / "base")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_rslora": True},
        # The first match wins, and a pattern covers whole parts of the path: `proj` matches nothing.
        {"rank_pattern": {"layers.0.*q_proj": 2, "proj": 9, "q_proj": 7}, "alpha_pattern": {"(k|v)_proj": 3.5}},
        {"use_rslora": True, "rank_pattern": {"^model.layers.1.mlp.up_proj": 8}},
        {"use_dora": True},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"target_modules": ["embed_tokens", "v_proj"], "use_dora": True},
        {"modules_to_save": ["lm_head", "input_layernorm"]},
        {"trainable_token_indices": [17, 5, 6, 7, 319]},
        {"trainable_token_indices": {"embed_tokens": [3], "lm_head": [0, 1]}},
        {"init_lora_weights": "gaussian", "layers_to_transform": [1]},
        {"init_lora_weights": "orthogonal", "size": 0.01},
        {"target_modules": [], "target_parameters": ["up_proj.weight"], "rank_pattern": {"up_proj.weight": 2}},
    ],
    ids=str,
)
def test_options(tmp_path, options):
    check(tmp_path, pretend_to_train(llama(tmp_path), tmp_path / "adapter", **{"target_modules": LINEAR, **options}))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_factors_of_16_bits(tmp_path, dtype):
    dtype = getattr(need_module("torch"), dtype)
    check(tmp_path, pretend_to_train(llama(tmp_path), tmp_path / "adapter", dtype=dtype, target_modules=LINEAR))


@pytest.mark.parametrize("options", [{"bias": "all"}, {"bias": "lora_only"}, {"lora_bias": True}], ids=str)
def test_biases(tmp_path, options):
    model = generated(tmp_path, "qwen2", **SMALL)
    check(tmp_path, pretend_to_train(model, tmp_path / "adapter", target_modules=["q_proj", "v_proj"], **options))


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["c_attn", "c_proj"]},
        {"target_modules": ["attn.c_proj"]},
        {"target_modules": ["attn.c_proj", "lm_head"]},
        {"target_modules": ["c_attn", "c_proj"], "use_dora": True},
    ],
    ids=str,
)
def test_fan_in_fan_out(tmp_path, options):
    model = generated(tmp_path, "gpt2", n_embd=32, n_layer=2, n_head=4, vocab_size=320, initializer_range=0.1)
    check(tmp_path, pretend_to_train(model, tmp_path / "adapter", fan_in_fan_out=True, **options))


@pytest.mark.parametrize(
    ("options", "tied"),
    [
        ({}, True),
        ({"modules_to_save": ["lm_head"]}, False),
        ({"modules_to_save": ["embed_tokens"]}, False),
        ({"modules_to_save": ["embed_tokens", "lm_head"]}, False),
        ({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
        ({"target_modules": ["embed_tokens"]}, False),
        ({"target_modules": ["lm_head"]}, False),
        ({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, True),
        ({"trainable_token_indices": [17, 99]}, True),
    ],
    ids=str,
)
def test_tying_follows(tmp_path, options, tied):
    model = llama(tmp_path, tie_word_embeddings=True)
    adapted = pretend_to_train(model, tmp_path / "adapter", **{"target_modules": ["q_proj"], **options})
    assert check(tmp_path, adapted)["tie_word_embeddings"] is tied


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["lm_head"]},
        {"target_modules": ["embed_tokens", "lm_head"]},
    ],
    ids=str,
)
def test_grown_vocabulary(tmp_path, options, tied):
    model = llama(tmp_path, tie_word_embeddings=tied)
    model.resize_token_embeddings(325, mean_resizing=False)
    adapted = pretend_to_train(model, tmp_path / "adapter", **{"target_modules": ["q_proj"], **options})
    assert check(tmp_path, adapted)["vocab_size"] == 325


def test_keys_of_a_bare_backbone(tmp_path):
    model = llama(tmp_path)
    pretend_to_train(model.model, tmp_path / "adapter", target_modules=LINEAR)
    check(tmp_path, model)


def test_multimodal_keys_and_nested_config(tmp_path):
    transformers = need_transformers()
    vision = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=SMALL, vision_config=vision | {"image_size": 28, "patch_size": 14}, mm_tokens_per_image=4
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "base")
    model = load_pretrained(tmp_path / "base")
    model.resize_token_embeddings(325, mean_resizing=False)
    options = {"target_modules": ["q_proj", "patch_embedding"], "modules_to_save": ["embed_tokens", "lm_head"]}
    adapted = pretend_to_train(model, tmp_path / "adapter", **options)
    text = check(tmp_path, adapted)["text_config"]
    assert (text["vocab_size"], text["tie_word_embeddings"]) == (325, False)
    ours, theirs = load_pretrained(tmp_path / "out").state_dict(), adapted.merge_and_unload().state_dict()
    seeing = [name for name in ours if "vision_tower" in name]
    assert any("patch_embedding" in name for name in seeing)
    for name in seeing:
        np.testing.assert_allclose(ours[name], theirs[name], atol=1e-6)


BOTH = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


@pytest.mark.parametrize(
    ("kind", "settings", "parameters"),
    [
        ("mixtral", {"num_local_experts": 3}, [*BOTH, "mlp.gate.weight"]),
        ("qwen3_moe", {"num_experts": 3, "moe_intermediate_size": 16}, BOTH),
        ("qwen3_moe", {"num_experts": 3, "moe_intermediate_size": 24}, BOTH[1:]),
        ("qwen3_moe", {"num_experts": 3, "moe_intermediate_size": 32, "save": {"save_original_format": False}}, BOTH),
        ("gpt_oss", {"num_local_experts": 3, "intermediate_size": 32}, BOTH),
        ("gpt_oss", {"num_local_experts": 3, "intermediate_size": 32}, BOTH[1:]),
    ],
)
def test_experts(tmp_path, kind, settings, parameters):
    model = generated(tmp_path, kind, **SMALL | settings, num_experts_per_tok=2)
    options = {"target_modules": ["q_proj"], "target_parameters": parameters, "rank_pattern": {"down_proj": 2}}
    check(tmp_path, pretend_to_train(model, tmp_path / "adapter", **options))


GROUPED = "grouped_by_expert"
OLD_UNSLOTH = {"auto_mapping": {"unsloth_fixed": True}}
RECORD = {"lora_A_layout": GROUPED, "parameters": {"down_proj": {"lora_B_layout": GROUPED, "num_experts": 3}}}


@pytest.mark.parametrize(
    ("kind", "marks", "regrouped", "axes"),
    [
        ("qwen3_moe", OLD_UNSLOTH, "experts", (-1,)),
        ("gpt_oss", OLD_UNSLOTH, "experts", (-1,)),
        ("qwen3_moe", {"lora_B_layout": GROUPED}, "experts", (-1,)),
        ("qwen3_moe", {}, "experts", (3, 4)),
        ("qwen3_moe", OLD_UNSLOTH | {"lora_B_layout": "rank_major"}, "nothing", ()),
        ("gpt_oss", {"unsloth_fused_expert_lora": RECORD, "lora_B_layout": "rank_major"}, "experts.lora_B", (-1,)),
    ],
)
def test_unsloths_experts(tmp_path, kind, marks, regrouped, axes):
    """Unsloth read column e * rank + r of B as expert e's, where PEFT reads column r * experts + e."""
    settings = {"num_local_experts": 3} if kind == "gpt_oss" else {"num_experts": 3, "moe_intermediate_size": 24}
    model = generated(tmp_path, kind, **SMALL | settings, num_experts_per_tok=2)
    adapted = pretend_to_train(model, tmp_path / "adapter", target_modules=["q_proj"], target_parameters=BOTH)
    tensors = load_file(tmp_path / "adapter/adapter_model.safetensors")
    for key, b in tensors.items():
        if "lora_B" in key and regrouped in key:
            tensors[key] = b[:, [r * 3 + e for e in range(3) for r in range(4)]].reshape(len(b), *axes).copy()
    config = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    check(tmp_path, adapted, save_adapter(tmp_path / "unsloth", tensors, **config | marks))


def test_a_config_beside_the_adapter_gives_its_rope(tmp_path):
    llama(tmp_path)
    rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 300.0}
    config = need_transformers().AutoConfig.from_pretrained(tmp_path / "base")
    config.update({"rope_parameters": rope, "rms_norm_eps": 0.01, "use_cache": False})
    model = need_transformers().AutoModelForCausalLM.from_pretrained(tmp_path / "base", config=config)
    adapted = pretend_to_train(model, tmp_path / "adapter", target_modules=LINEAR)
    config.save_pretrained(tmp_path / "adapter")
    assert check(tmp_path, adapted).get("use_cache", True)


def test_adapters_merge_in_order(tmp_path):
    first = pretend_to_train(llama(tmp_path), tmp_path / "first", target_modules=LINEAR).merge_and_unload()
    # DoRA rescales what came before, so the order matters.
    second = pretend_to_train(first, tmp_path / "second", target_modules=LINEAR, use_dora=True)
    check(tmp_path, second, tmp_path / "first", tmp_path / "second")


def test_smollm2(tmp_path):
    source = need_hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    model = load_pretrained(source)
    before = logits(model)
    options = {"target_modules": LINEAR, "use_rslora": True, "modules_to_save": ["lm_head"], "size": 0.01}
    adapted = pretend_to_train(model, tmp_path / "adapter", **options)
    expected = logits(adapted)
    with warnings.catch_warnings(action="ignore"):
        model = adapted.merge_and_unload()
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().float()
    rounded, weights = logits(model), {name: value.bfloat16() for name, value in model.state_dict().items()}
    del model, adapted
    convert(source, "safetensors", output=tmp_path / "out", adapters=[tmp_path / "adapter"])
    ours = load_pretrained(tmp_path / "out")
    assert sum(int((value != weights[name]).sum()) for name, value in ours.state_dict().items()) < 1000
    # Rounding the merged weights to BF16 moves the logits, by as much for PEFT's own merge as for ours.
    error, pefts_error, change = (np.linalg.norm(found - expected) for found in (logits(ours), rounded, before))
    assert error < 1.01 * pefts_error and error < 0.1 * change
