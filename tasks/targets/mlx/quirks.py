"""Where mlx-lm and mlx-vlm read a config otherwise than transformers, as `python -m benchmarks.sweep logits` found.

A row names the `model_type`s at the top of config.json that it holds for. `vlm:` or `lm:` in front limits one to a
loader, and `/mistral` behind that to a type of language model. A row's keys are the language model's, unless they start
with `vision.`, `top.` or `rope.`. What no row names is converted as it is.
"""

import math
from typing import Any

# Only mlx-vlm has these, and builds them on its Qwen3.5.
QWEN_3_5_KIN = (
    "qwen3_5_text qwen3_5_moe_text qwen4 qwen4_text qwen4_moe qwen4_moe_text qwen4_exp minicpm_ocr minicpmv4_6 "
    "minicpmv4_7"
)
QWEN_3_5 = f"qwen3_5 qwen3_5_moe {QWEN_3_5_KIN}"
GEMMA_4 = "gemma4 gemma4_text gemma4_unified"

# What transformers takes for a key that is left out, where the loader has another default or none.
DEFAULTS: dict[str, dict[str, Any]] = {
    "afmoe": {"route_scale": 1.0, "mup_enabled": False, "sliding_window": 1024},
    "apertus": {"mlp_bias": False, "post_norm": False, "qk_norm": True},
    "cohere": {"rope_theta": 500000.0},
    "cohere2 cohere2_moe exaone_moe falcon_h1 glm4_moe_lite glm_moe_dsa minicpm3 qwen2 qwen2_moe qwen3 starcoder2": {
        "rope_theta": 10000.0
    },
    "cohere2_moe": {"expert_selection_fn": "softmax"},
    "deepseek_v3 deepseek_v32": {"routed_scaling_factor": 2.5},
    "exaone4 glm4_moe llama4": {"rope_scaling": None},
    "falcon_h1": {
        **dict.fromkeys(("embedding_multiplier", "lm_head_multiplier", "ssm_in_multiplier", "ssm_out_multiplier"), 1.0),
        "mlp_multipliers": [1.0] * 2,
        "ssm_multipliers": [1.0] * 5,
        "mamba_norm_before_gate": True,
    },
    "gemma2": {"query_pre_attn_scalar": 256, "sliding_window": 4096},
    "gemma3 gemma3_text": {"sliding_window": 4096},
    GEMMA_4: {"final_logit_softcapping": None, "num_kv_shared_layers": 0, "use_double_wide_mlp": False},
    "glm phi": {"partial_rotary_factor": 0.5},
    "glm4v": {"partial_rotary_factor": 1.0},
    "glm4v_moe": {"use_qk_norm": False},
    "glm_moe_dsa": {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1},
    "aya_vision idefics2 idefics3 smolvlm llava_next llava_onevision": {"rope_theta": 10000.0},
    "idefics2 llava_next smolvlm": {"rms_norm_eps": 1e-6},
    "longcat_flash": {
        "attention_method": "MLA",
        "zero_expert_type": "identity",
        "mla_scale_q_lora": True,
        "mla_scale_kv_lora": True,
    },
    "minimax_m2": {"shared_intermediate_size": 0},
    "mistral": {"sliding_window": 4096},
    "nemotron_h": {"norm_topk_prob": True, "routed_scaling_factor": 1.0},
    "phimoe": {"rms_norm_eps": 1e-5, "rope_theta": 1000000.0},
    "qwen3_next qwen3_vl_moe": {"norm_topk_prob": True},
    "qwen4_exp": {"output_gate_type": "silu"},
    "smollm3": {"rope_theta": 2000000.0},
    "vlm:llama4": {"vision.vision_feature_layer": -1},
}

# The loader's name for a setting, then transformers' name, then what the loader takes without its own.
SYNONYMS: dict[str, list[tuple[str, str, Any]]] = {
    "exaone": [("num_layers", "num_hidden_layers", None), ("layer_norm_epsilon", "rms_norm_eps", None)],
    "gpt2": [("n_ctx", "n_positions", None)],
    "gpt_neox": [("rotary_emb_base", "rope.rope_theta", None), ("rotary_pct", "rope.partial_rotary_factor", None)],
    "kolibri1 mellum": [("num_experts", "num_local_experts", None)],
    "lfm2": [("block_dim", "hidden_size", None)],
    "vlm:gemma3": [
        ("rope_global_base_freq", "rope_theta", 1000000.0),
        ("mm_tokens_per_image", "top.mm_tokens_per_image", 256),
    ],
}

SILU = ("silu", "swish")
# MLX's models take one of these for another.
GELU = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_python")
TOWER_GELU = (*GELU, "quick_gelu")

# Some norms have an epsilon of their own in MLX. Between these two, that makes no difference to a trained model.
SMALL_EPSILON = (1e-5, 1e-6)
ALWAYS_SILU = (
    "afmoe cohere cohere2 cohere2_moe deepseek_v2 deepseek_v3 deepseek_v32 dots1 ernie4_5 ernie4_5_moe exaone exaone4 "
    "exaone_moe falcon_h1 falcon_mamba glm glm4 glm4_moe glm4_moe_lite glm4v glm4v_moe glm5_next glm_moe_dsa glm_ocr "
    "granite granite_docling granitemoe granitemoehybrid helium hrm_text hunyuan_v1_dense idefics2 idefics3 internlm3 "
    "jamba kolibri1 laguna llama llama4 llava llava_next llava_onevision longcat_flash mamba mamba2 mellum minicpm3 "
    "minimax_m2 ministral3 mistral mistral3 mistral4 mistral_large4 mixtral olmo2 olmo3 olmoe phi3 phimoe qwen2 "
    "qwen2_5_vl qwen2_moe qwen2_vl qwen3 qwen3_moe qwen3_next qwen3_vl qwen3_vl_moe seed_oss smollm3 smolvlm stablelm "
    f"aya_vision {QWEN_3_5}"
)
QWEN_VISION = "vlm:qwen2_vl vlm:qwen3_vl vlm:qwen3_vl_moe vlm:qwen3_5 vlm:qwen3_5_moe qwen4 qwen4_moe qwen4_exp"

# The loader ignores these keys. It is right for the values given, and where the key is left out.
ASSUMED: dict[str, dict[str, tuple[Any, ...]]] = {
    ALWAYS_SILU: {"hidden_act": SILU},
    "gemma gpt_neox phi starcoder2": {"hidden_act": GELU},
    f"gemma2 gemma3 gemma3_text {GEMMA_4}": {"hidden_activation": GELU},
    "gpt2 gpt_bigcode gptj": {"activation_function": GELU},
    "deepseek_v3 glm4_moe_lite": {"rope_interleave": (True,)},
    "falcon_h1": {"time_step_limit": ([0.0, math.inf], [0.0, {"__float__": "Infinity"}]), "mamba_n_groups": (1,)},
    "falcon_mamba mamba mamba2": {"layer_norm_epsilon": (1e-5,)},
    "flint": {"norm_topk_prob": (True,)},
    "gemma3_text": {"final_logit_softcapping": (None,), "use_bidirectional_attention": (False,)},
    "glm": {"partial_rotary_factor": (1.0,)},
    "glm4_moe_lite llama4 longcat_flash": {"rms_norm_eps": SMALL_EPSILON},
    "glm5_next": {"index_kpool_always_select_tail": (True,)},
    "gpt2 gpt_bigcode": {"scale_attn_weights": (True,), "scale_attn_by_inverse_layer_idx": (False,)},
    "gpt_bigcode": {"multi_query": (True,)},
    "gpt_oss": {"swiglu_limit": (7.0,), "swiglu_alpha": (1.702,)},
    "granitemoehybrid": {"mamba_n_groups": (1,)},
    "jamba": {"num_experts": (1,)},  # mlx-lm makes the experts' weights add up to 1, and Jamba does not.
    "llama4": {"num_experts_per_tok": (1,)},
    "mamba2": {"n_groups": (1,)},
    "minicpm3": {"tie_word_embeddings": (False,)},  # mlx-lm scales the logits only of a head of its own.
    "muse_glimmer": {"hidden_activation": SILU},
    "nemotron": {"hidden_act": ("relu2",)},
    "nemotron_h": {"mamba_hidden_act": SILU, "mlp_hidden_act": ("relu2",)},
    "olmoe": {"clip_qkv": (None,)},
    "phimoe": {"num_experts_per_tok": (2,)},
    "qwen2_moe": {"norm_topk_prob": (False,)},
    "aya_vision vlm:gemma3 idefics3 lfm2_vl vlm:llava llava_onevision vlm:minimax_m3_vl smolvlm": {
        "vision.hidden_act": TOWER_GELU
    },
    f"paligemma {QWEN_VISION}": {"vision.hidden_act": TOWER_GELU},
    "glm5_next glm_ocr vlm:qwen2_5_vl": {"vision.hidden_act": SILU},
    "vlm:muse_glimmer": {"top.projector_hidden_act": GELU, "vision.hidden_act": TOWER_GELU},
    "vlm:llava vlm:muse_glimmer paligemma": {"vision.layer_norm_eps": SMALL_EPSILON},
    "vlm:gemma4": {"vision.hidden_activation": GELU, "vision.rms_norm_eps": SMALL_EPSILON},
    # Pixtral's tower always has SiLU in mlx-vlm, but transformers saves its default of GELU.
    "vlm:mistral3 mistral_large4": {"vision.hidden_act": (*SILU, "gelu")},
    "lfm2_vl vlm:llava llava_onevision vlm:mistral3": {"top.projector_hidden_act": GELU},
    f"glm5_next vlm:qwen2_5_vl {QWEN_VISION}": {"vision.rope_theta": (10000.0,)},
}

# Whatever the config says, the loader's logits are a fifth or more away from transformers'.
DIFFERENT = {
    "vlm:glm4v vlm:glm4v_moe": "interpolates an image's positions in its own way",
    "vlm:idefics2 vlm:mistral_large4": "gives other logits for an image",
    "vlm:mllama": "does not skip cross-attention when there is no image",
}

UNSCALED = (
    "cohere cohere2 cohere2_moe dbrx ernie4_5 gemma gemma2 glm glm4 glm4_moe glm4v glm4v_moe glm_ocr gpt_neox helium "
    "hrm_text idefics2 idefics3 lfm2 lfm2_moe lfm2_vl minimax_m2 mixtral phi qwen2_moe qwen3_moe lm:qwen3_vl_moe "
    "smolvlm stablelm starcoder2 aya_vision paligemma granitemoehybrid"
)
# The kinds of rope scaling that the loader follows, where it passes over others in silence or gets them wrong.
ROPE_KINDS: dict[str, tuple[str, ...]] = {
    UNSCALED: (),
    "vlm:mistral3/mistral": ("linear",),
    f"deepseek_v2 mistral_large4 vlm:qwen3_5 vlm:qwen3_5_moe {QWEN_3_5_KIN}": ("yarn",),
    "gpt_oss vlm:llama4": ("linear", "llama3", "yarn"),
    "deepseek_v3 deepseek_v32 glm4_moe_lite glm_moe_dsa llama4 longcat_flash": ("linear", "dynamic", "llama3", "yarn"),
    "minicpm3": ("longrope",),
    "mellum": ("dynamic", "llama3", "yarn", "longrope"),
}

# YaRN's `truncate = false` is refused but for these. mlx-vlm's Qwen3.5 follows it, and transformers too ignores it
# where rope differs by layer. gpt-oss is published with it, and docs/architectures.md gives the error.
MAY_BE_UNTRUNCATED = f"vlm:qwen3_5 vlm:qwen3_5_moe {QWEN_3_5_KIN} gemma3 gemma3_text olmo3 gpt_oss"

# The loader reads `rope_parameters`, and not `rope_scaling`.
READS_ROPE_PARAMETERS = f"flint glm_moe_dsa minimax_m3_vl ministral3 mistral4 muse_glimmer {QWEN_3_5}"
# The loader has defaults of its own for a config that says nothing of rope.
NEEDS_ROPE_STATED = f"vlm:gemma4 gpt_oss laguna minimax_m3_vl vlm:mistral3 mistral4 {QWEN_3_5}"

# The loader lets every layer see the whole context, whatever `sliding_window` says.
IGNORES_WINDOW = (
    "dots1 gemma2 idefics2 llava llava_next llava_onevision ministral3 mistral mistral3 mixtral phi3 phimoe qwen2 "
    "qwen2_5_vl qwen2_moe qwen2_vl qwen3 qwen3_moe smollm3 starcoder2"
)
