"""What single architectures need beyond small sizes: settings that published configs have and the defaults lack."""

from typing import Any

from benchmarks.sweep.sizes import SMALL

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
MROPE = {"rope_type": "default", "type": "default", "rope_theta": 10000.0, "mrope_section": [4, 6, 6]}
SPARSE_AFTER_ONE = ["dense", "sparse", "sparse", "sparse"]
UNTIED: dict[str, Any] = {"tie_word_embeddings": False, "text_config": {"tie_word_embeddings": False}}
LFM2 = {
    "layer_types": ["conv", "full_attention", "conv", "conv"],
    "full_attn_idxs": [1],
    "block_dim": 128,
    "block_auto_adjust_ff_dim": False,
}
QWEN_3_5 = {"text_config": {"rope_parameters": MROPE | {"partial_rotary_factor": 1.0}}}
GLM_VISION = {"eos_token_id": [1], "text_config": {"head_dim": 32, "rope_parameters": MROPE}}
GEMMA_4 = {"global_head_dim": 64}
GEMMA_4_MEDIA = {"vocab_size": 320, "text_config": GEMMA_4}
WIDTHS = {
    key: SMALL[key]
    for key in ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
}
NO_POOLING = {"vision_config": {"vision_use_head": False}}


def qwen_vl(architecture: str) -> dict[str, Any]:
    return {
        **WIDTHS,
        "vocab_size": 320,
        "tie_word_embeddings": False,
        "text_config": {"tie_word_embeddings": False, "rope_parameters": MROPE},
        "vision_config": {"model_type": architecture, "deepstack_visual_indexes": [1], "fullatt_block_indexes": [1]},
    }


TWEAKS: dict[str, dict[str, Any]] = {
    **{name: qwen_vl(name) for name in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")},
    "baichuan_m1": {"sliding_window_layers": [1], "conv_window": 2},
    "dbrx": {
        "attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 128},
    },
    "deepseek_v2": {"rope_parameters": YARN, "num_key_value_heads": 4},
    "deepseek_v32": {"mlp_layer_types": SPARSE_AFTER_ONE},
    "exaone4": {"sliding_window_pattern": "LLLG"},
    "exaone_moe": {"is_moe_layer": [False, True, True, True], "mlp_layer_types": SPARSE_AFTER_ONE},
    "falcon_h1": {"head_dim": 32, "embedding_multiplier": 5.7, "lm_head_multiplier": 0.04},
    "gemma3": {"vocab_size": 320, "vision_config": {"vision_use_head": False, "image_size": 256}},
    "gemma4": GEMMA_4_MEDIA | {"vision_config": {"model_type": "gemma4_vision", **WIDTHS, "head_dim": 32}},
    "gemma4_text": GEMMA_4,
    "gemma4_unified": GEMMA_4_MEDIA,
    "glm4v": GLM_VISION,
    "glm4v_moe": GLM_VISION,
    "glm5_next": {"text_config": {"num_key_value_heads": 4}},
    "glm_moe_dsa": {"mlp_layer_types": SPARSE_AFTER_ONE},
    "glm_ocr": GLM_VISION,
    "gpt_bigcode": {"n_inner": 192, "num_key_value_heads": 1},
    "gpt_neox": {"intermediate_size": 512, "rotary_pct": 0.25, "rotary_emb_base": 10000},
    "granitemoehybrid": {"layer_types": ["mamba", "attention", "mamba", "mamba"]},
    "hrm_text": {"num_key_value_heads": 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": {
        "linear_attn_config": {
            "kda_layers": [1, 2, 3],
            "full_attn_layers": [4],
            "head_dim": 32,
            "num_heads": 4,
            "short_conv_kernel_size": 4,
        },
    },
    "lfm2": LFM2,
    "lfm2_moe": LFM2,
    "lfm2_vl": NO_POOLING | {"text_config": LFM2},
    "llama4": {"text_config": {"num_experts_per_tok": 1, "moe_layers": [0, 1, 2, 3]}},
    "longcat_flash": {"qk_head_dim": 96},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"hybrid_layer_pattern": [0, 1, 1, 1], "moe_layer_freq": [0, 1, 1, 1]},
    "minicpm3": {
        "v_head_dim": 32,
        "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [1.0] * 16},
    },
    "minicpm_ocr": UNTIED,
    "mistral3": UNTIED,
    "paligemma": NO_POOLING,
    "phi4_siglip": {"tie_word_embeddings": False},
    "phimoe": {"attention_bias": True, "lm_head_bias": True},
    "qwen3_5": QWEN_3_5,
    "qwen3_5_moe": QWEN_3_5,
    "qwen3_5_text": QWEN_3_5["text_config"],
    "qwen4_exp": {
        "text_config": {
            **QWEN_3_5["text_config"],
            "indexer_n_heads": 4,
            "indexer_kv_heads": 1,
            "indexer_head_dim": 32,
            "indexer_budget": 16,
            "indexer_compress_ratio": 4,
            "hc_lowrank": 64,
            "eos_token_id": 1,
            "ple_layer_ids": [1],
            "ple_embed_dim": 640,
            "heads_per_ngram": 2,
            "ngram_vocab_size_base": 500,
            "split_ngram_parts": 2,
            "output_gate_type": "sigmoid",
        },
        "vision_config": {"model_type": "qwen4_exp"},
    },
    "recurrent_gemma": {"num_key_value_heads": 1},
}

NESTED_ONLY = dict.fromkeys((*WIDTHS, "vocab_size"), ...)
HALF_ROTARY = {"rope_parameters": {"partial_rotary_factor": 0.5, "mrope_section": [2, 3, 3]}}
SIX_LAYERS = {"num_hidden_layers": 6, "layer_types": ...}
# With few heads, the indexer scores many positions as 0, and each side breaks the ties in its own way.
MANY_INDEX_HEADS = {"index_n_heads": 64}
# On top of those, what a forward pass needs, and without the keys that transformers 5 does not save.
TO_RUN: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"), NESTED_ONLY),
    **dict.fromkeys(("deepseek_v32", "glm_moe_dsa"), MANY_INDEX_HEADS),
    "aya_vision": {"alignment_intermediate_size": 128},
    "bailing_hybrid": {"num_experts": 16},
    "falcon_h1": {"mamba_rms_norm": True},
    "gemma3": {"text_config": SIX_LAYERS},
    "gemma3_text": SIX_LAYERS,
    "gemma4_unified": {"vision_config": {"patch_size": 4, "mm_embed_dim": 128, "output_proj_dims": 128}},
    "gpt_oss": {"rope_parameters": {"truncate": True}},
    "idefics2": {"perceiver_config": {"resampler_n_latents": 8}},
    "llama4": {"vision_config": {"intermediate_size": 512}},
    "minicpm3": {"tie_word_embeddings": False},
    "mistral_large4": {"text_config": MANY_INDEX_HEADS, "vision_config": {"hidden_act": "silu"}},
    "muse_glimmer": {"out_hidden_size": 512, "projector_hidden_size": 128},
    "glm": {"partial_rotary_factor": 1.0, "rope_parameters": {"partial_rotary_factor": 1.0}},
    "glm4v": {"text_config": HALF_ROTARY},
    "glm4v_moe": {"text_config": HALF_ROTARY},
    "granitemoehybrid": {"position_embedding_type": "rope"},
    "hrm_text": {"num_layers_per_stack": 2, "num_hidden_layers": 16},
    "jamba": {"num_experts": 1, "num_experts_per_tok": 1},
    "minimax_m3_vl": {"text_config": {"rope_parameters": {"partial_rotary_factor": 0.5}}},
    "mistral3": {"vision_config": {"hidden_act": "silu"}},
    "mistral4": {"head_dim": 96, "qk_head_dim": 96, "rope_parameters": {"partial_rotary_factor": 1 / 3}},
    "mllama": {"text_config": {"cross_attention_layers": [1]}},
    "paddleocr_vl": {"text_config": {"rope_parameters": MROPE}},
}
