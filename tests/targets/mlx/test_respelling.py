"""What respelling leaves alone, what it refuses, and what becomes of the tensors that a loader drops."""

import json

import pytest

from benchmarks import muse_glimmer
from convlib import ConvlibError
from convlib.model.config import with_classic_rope
from convlib.tasks import convert
from convlib.tasks.targets.mlx.respelling import respell
from convlib.tasks.targets.mlx.tracing import first_loader
from tests.support.models import llama_config, llama_shapes, load_weights, random_weights, save_checkpoint
from tests.support.oracles import need_module, need_transformers

TRAINED = "original_max_position_embeddings"
SLIDING, FULL = "sliding_attention", "full_attention"
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, TRAINED: 8192}
LONGROPE = {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48}
DEEPSEEK = {"type": "yarn", "factor": 40, "beta_fast": 32, "beta_slow": 1, TRAINED: 4096}
GPT_OSS = {"rope_type": "yarn", "factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0, "truncate": False, TRAINED: 4096}
OLMO_3 = {"rope_type": "yarn", "factor": 8.0, "attention_factor": 1.2079441541679836, TRAINED: 8192}
MINISTRAL = {"rope_type": "yarn", "type": "yarn", "factor": 16.0, "mscale": 1.0, "mscale_all_dim": 1.0, TRAINED: 16384}
QWEN = {"rope_theta": 1e6, "use_sliding_window": False, "max_window_layers": 21, "num_hidden_layers": 28}
GEMMA = {"hidden_activation": "gelu_pytorch_tanh", "query_pre_attn_scalar": 256}
SIGLIP = {"model_type": "siglip_vision_model", "patch_size": 14}


def text_model(model_type, context=32768, **keys):
    return {"model_type": model_type, "max_position_embeddings": context, "hidden_act": "silu", **keys}


def gemma(model_type, **keys):
    return {"model_type": model_type, **GEMMA, **keys}


def with_vision(model_type, text, vision, **keys):
    return {"model_type": model_type, "text_config": text, "vision_config": vision, **keys}


# The keys of published configs that respelling looks at.
PUBLISHED = {
    "Llama 3.1": text_model("llama", 131072, rope_theta=5e5, rope_scaling=LLAMA_3),
    "SmolLM2": text_model("llama", 8192, rope_theta=1e5, rope_scaling=None, rope_interleaved=False),
    "SmolLM3": text_model("smollm3", rope_theta=5e6, use_sliding_window=False, layer_types=[FULL] * 36),
    "Mistral 7B v0.3": text_model("mistral", rope_theta=1e6, sliding_window=None),
    "Ministral 8B": text_model("mistral", sliding_window=32768, layer_types=[FULL, SLIDING, SLIDING, SLIDING] * 9),
    "Mixtral": text_model("mixtral", rope_theta=1e6, sliding_window=None),
    "Qwen2.5": text_model("qwen2", sliding_window=4096, **QWEN),
    "Qwen2.5 with YaRN": text_model("qwen2", rope_scaling={"type": "yarn", "factor": 4.0, TRAINED: 32768}, **QWEN),
    "Qwen3": text_model("qwen3", sliding_window=None, head_dim=128, **QWEN),
    "Qwen3 MoE": text_model("qwen3_moe", sliding_window=None, head_dim=128, num_experts=128, **QWEN),
    "Qwen2.5-VL": text_model(
        "qwen2_5_vl",
        128000,
        sliding_window=32768,
        rope_scaling={"type": "mrope", "mrope_section": [16, 24, 24]},
        vision_config={"hidden_act": "silu"},
        **QWEN,
    ),
    "Qwen3.5": with_vision(
        "qwen3_5",
        text_model(
            "qwen3_5_text",
            full_attention_interval=4,
            layer_types=["linear_attention", "linear_attention", "linear_attention", FULL] * 8,
            rope_parameters={"rope_type": "default", "rope_theta": 1e7, "mrope_section": [11, 11, 10]},
        ),
        {"model_type": "qwen3_5", "hidden_act": "gelu_pytorch_tanh", "patch_size": 16},
    ),
    "Gemma": {"model_type": "gemma", "hidden_act": "gelu", "rope_scaling": None},
    "Gemma 3 270M": gemma("gemma3_text", sliding_window=512, layer_types=([SLIDING] * 5 + [FULL]) * 3),
    "Gemma 3 12B": with_vision(
        "gemma3",
        gemma("gemma3_text", sliding_window=1024, rope_theta=1e6, rope_scaling={"rope_type": "linear", "factor": 8.0}),
        SIGLIP,
        mm_tokens_per_image=256,
    ),
    "Gemma 4": with_vision(
        "gemma4",
        gemma(
            "gemma4_text",
            final_logit_softcapping=30.0,
            num_kv_shared_layers=20,
            use_double_wide_mlp=True,
            use_bidirectional_attention="vision",
            rope_parameters={
                FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
                SLIDING: {"rope_type": "default", "rope_theta": 1e4},
            },
        ),
        {"hidden_activation": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6},
    ),
    "Phi-3.5": text_model("phi3", 131072, sliding_window=262144, rope_scaling=LONGROPE, **{TRAINED: 4096}),
    "Phi-4": text_model("phi3", 16384, sliding_window=None, rope_scaling=None, **{TRAINED: 16384}),
    "gpt-oss": text_model("gpt_oss", 131072, rope_scaling=GPT_OSS, swiglu_limit=7.0, layer_types=[SLIDING, FULL] * 12),
    "DeepSeek-V2-Lite": text_model(
        "deepseek_v2", norm_topk_prob=False, rope_scaling=DEEPSEEK | {"mscale": 0.707, "mscale_all_dim": 0.707}
    ),
    "DeepSeek-V3": text_model(
        "deepseek_v3", routed_scaling_factor=2.5, rope_scaling=DEEPSEEK | {"mscale": 1.0, "mscale_all_dim": 1.0}
    ),
    "GLM-4.5": text_model("glm4_moe", head_dim=128, partial_rotary_factor=0.5, rope_scaling=None),
    "GLM-4-0414": text_model("glm4", head_dim=128, partial_rotary_factor=0.5),
    "OLMo 3": text_model("olmo3", rope_theta=5e5, rope_scaling=OLMO_3, layer_types=[SLIDING] * 3 + [FULL]),
    "Ministral 3": with_vision(
        "mistral3",
        text_model("ministral3", sliding_window=None, rope_parameters=MINISTRAL | {"rope_theta": 1e6}),
        {"model_type": "pixtral", "hidden_act": "silu"},
        projector_hidden_act="gelu",
    ),
    "Muse Glimmer": muse_glimmer.config(),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_configs_stay_as_they_are(name):
    config = PUBLISHED[name]
    reading = respell(config, first_loader(config))
    assert (reading.faults, reading.notes) == ([], [])
    assert json.dumps(reading.config) == json.dumps(with_classic_rope(config))


@pytest.mark.parametrize(
    ("config", "window"),
    [
        pytest.param(text_model("mistral", sliding_window=4096), 4096, id="Mistral 7B v0.1"),
        pytest.param(gemma("gemma2", sliding_window=4096, max_position_embeddings=8192), 4096, id="Gemma 2"),
        pytest.param(text_model("phi3", 4096, sliding_window=2047), 2047, id="Phi-3 mini"),
    ],
)
def test_an_ignored_window_caps_the_context(config, window):
    reading = respell(config, "mlx-lm")
    assert reading.config == config | {"max_position_embeddings": window} and not reading.faults
    assert f"{window:,} tokens" in reading.notes[0]


def test_an_unknown_architecture_and_an_unknown_key_are_left_alone():
    for config in (text_model("llama9", hidden_act="relu", sliding_window=8), text_model("llama", novelty=3)):
        reading = respell(config, "mlx-lm")
        assert (reading.config, reading.faults, reading.notes) == (config, [], [])


@pytest.mark.parametrize("keys", [{}, {"attention_factor": 1.4, TRAINED: 64}, {"mscale": 2.5, TRAINED: 64}], ids=str)
def test_transformers_reads_respelt_yarn_as_before(keys):
    def frequencies_and_factor(config):
        settings = need_transformers().AutoConfig.for_model(**json.loads(json.dumps(config)))
        frequencies, factor = need_module("transformers.modeling_rope_utils").ROPE_INIT_FUNCTIONS["yarn"](settings)
        return [*frequencies.tolist(), factor]

    config = llama_config(rope_scaling={"rope_type": "yarn", "factor": 4.0, **keys}, max_position_embeddings=512)
    respelt = respell(config, "mlx-lm").config
    assert respelt != config and respell(respelt, "mlx-lm").config == respelt
    assert frequencies_and_factor(respelt) == pytest.approx(frequencies_and_factor(config))


def source_of(folder, config, extra=None):
    return save_checkpoint(folder / "source", random_weights(llama_shapes(config) | (extra or {})), config)


def test_a_misread_key_is_refused_unless_accepted(tmp_path):
    source = source_of(tmp_path, llama_config(hidden_act="relu"))
    with pytest.raises(ConvlibError, match=r'mlx-lm is right only for hidden_act = "silu", not "relu".* inexact'):
        convert(source, output=tmp_path / "out")
    assert not list(tmp_path.glob("out/**/*safetensors*"))
    (result,) = convert(source, output=tmp_path / "out", inexact=True)
    assert "hidden_act" in result.notes[0] and "inexact = true" in (result.output / "README.md").read_text()


@pytest.mark.parametrize(
    "keys",
    [
        {"rope_scaling": {"rope_type": "yarn", "factor": "4"}},
        {"rope_scaling": {"rope_type": "yarn", "factor": 4, "attention_factor": float("nan")}},
        {"rope_scaling": {"rope_type": "yarn", "factor": 4, "mscale_all_dim": -1}},
        {"layer_types": FULL},
        {"model_type": "mistral", "sliding_window": [8]},
    ],
    ids=str,
)
def test_a_malformed_setting_is_named(keys):
    with pytest.raises(ConvlibError, match=r"in config\.json must be"):
        respell(llama_config(**keys), "mlx-lm")


def test_a_dropped_routing_bias_is_refused(tmp_path):
    need_transformers()
    from benchmarks.sweep.reference import Reference, tiny_config

    Reference(tiny_config("ernie4_5_moe")).save(tmp_path / "source")
    with pytest.raises(ConvlibError, match=r"drops .*e_score_correction_bias.*, which transformers uses"):
        convert(tmp_path / "source", output=tmp_path / "out")


def test_vision_is_dropped_only_at_the_users_word(tmp_path):
    text = llama_config(
        model_type="qwen2", head_dim=128 // llama_config()["num_attention_heads"], tie_word_embeddings=True
    )
    shapes = {name: shape for name, shape in llama_shapes(text).items() if name != "lm_head.weight"}
    biased = [name for name in shapes if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight"))]
    shapes |= {name.replace("weight", "bias"): shapes[name][:1] for name in biased}
    # With no vision_config, mlx-lm is asked first.
    config = text | {"model_type": "qwen2_vl"}
    source = save_checkpoint(tmp_path / "source", random_weights(shapes | {"visual.merger.weight": (4, 4)}), config)
    with pytest.raises(ConvlibError, match=r"drops visual\.merger\.weight\. Set loader = mlx-lm"):
        convert(source, output=tmp_path / "out")
    convert(source, output=tmp_path / "out", loader="mlx-lm")
    assert len(load_weights(tmp_path / "out")) == len(shapes)


def test_a_loader_that_differs_whatever_the_config_says_is_a_fault():
    assert "cross-attention" in respell({"model_type": "mllama"}, "mlx-vlm").faults[0]
