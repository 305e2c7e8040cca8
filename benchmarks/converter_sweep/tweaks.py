"""What single model types need before the converter and llama-quantize accept them."""

from typing import Any

from benchmarks.sweep import tweaks as mlx_sweep

Changes = dict[str, dict[str, Any]]

PREPROCESSOR = {
    "image_mean": [0.5, 0.4, 0.3],
    "image_std": [0.2, 0.3, 0.4],
    "size": {"longest_edge": 1024, "shortest_edge": 64, "height": 64, "width": 64},
    "min_pixels": 64,
    "max_pixels": 1024,
    "max_patches": 4,
    "resample": 3,
    "feature_size": 128,
}
SMALL_CODEBOOK = {"base_channels": 32, "channel_multiplier": [1, 1], "num_embeddings": 64}
PIXTRAL = {"model_type": "pixtral", "hidden_size": 256, "intermediate_size": 256, "head_dim": 32, "image_size": 64}
SECTIONS = {"rope_parameters": {"mrope_section": [4, 6, 6], "partial_rotary_factor": 1.0}}

TWEAKS: Changes = {
    "bamba": {"attn_layer_indices": [1]},
    "bitnet": {"tie_word_embeddings": True},
    "chameleon": {"vocabulary_map": {"<image>": 5}, "vq_config": SMALL_CODEBOOK, "num_key_value_heads": 8},
    "cohere2_vision": {"alignment_intermediate_size": 512, "vision_config": {"vision_use_head": False}},
    "eurobert": {"classifier_pooling": "mean"},
    "falcon": {"new_decoder_architecture": True},
    "falcon_mamba": {"intermediate_size": 512},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "gemma4_unified": {"vision_config": {"mm_embed_dim": 256, "output_proj_dims": 256}, "audio_config": {}},
    "glm5_next": {"vision_config": {"projection_intermediate_size": 256}},
    "janus": {"vq_config": SMALL_CODEBOOK},
    "llava": {"vision_config": PIXTRAL | {"num_attention_heads": 8, "num_hidden_layers": 4, "hidden_act": "silu"}},
    "mamba": {"intermediate_size": 512},
    "mamba2": {"num_heads": 16},
    "minicpmv4_6": {"text_config": SECTIONS},
    "minicpmv4_7": {"text_config": SECTIONS},
    "qwen4_exp_text": mlx_sweep.TWEAKS["qwen4_exp"]["text_config"],
    "mt5": {"num_decoder_layers": 2, "d_ff": 256},
    "t5": {"num_decoder_layers": 2, "decoder_start_token_id": 0, "d_ff": 256},
    "umt5": {"num_decoder_layers": 2, "d_ff": 256},
    "xlm-roberta": {"type_vocab_size": 1},
    "zaya": {"num_experts_per_tok": 1},
}
"""Settings of the model that transformers builds."""

EDITS: Changes = {
    "cohere2": {"rotary_pct": 1.0},
    "cohere2_vision": {"text_config": {"architectures": ["Cohere2ForCausalLM"], "rotary_pct": 1.0}},
    "deci": {"num_key_value_heads_per_layer": [2, 2]},
    "deepseek_v32": {"scoring_func": "sigmoid"},
    "deepseek_v4": {"num_hash_layers": 3, "compress_ratios": [128, 128, 128, 4]},
    "exaone_moe": {"scoring_func": "sigmoid"},
    "flint": {"no_rope_layer_indices": [1], "scoring_func": "sigmoid"},
    "glm5_next": {
        "text_config": {
            "linear_attn_config": {"num_heads": 8, "head_dim": 32, "short_conv_kernel_size": 4},
            "mla_use_nope": True,
            "first_k_dense_replace": 3,
            "scoring_func": "sigmoid",
        }
    },
    "gpt2": {"n_ctx": 512},
    "gpt_neox": {"rotary_pct": 0.25},
    "granite_speech": {"text_config": {"architectures": ["GraniteForCausalLM"]}},
    "granite_speech_plus": {"text_config": {"architectures": ["GraniteForCausalLM"]}},
    "idefics3": {"text_config": {"architectures": ["LlamaForCausalLM"]}},
    "kimi_linear": {"first_k_dense_replace": 1, "moe_router_activation_func": "sigmoid"},
    "lfm2_vl": {"text_config": {"architectures": ["Lfm2ForCausalLM"]}},
    "lfm3_vl": {"projector_layer_norm_eps": 1e-6, "downsample_factor": 2},
    "mimo_v2_flash": {
        "rope_parameters": {"partial_rotary_factor": 0.5},
        "swa_head_dim": 32,
        "swa_num_attention_heads": 8,
        "swa_num_key_value_heads": 4,
        "swa_v_head_dim": 64,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
    },
    "minicpm": {"scale_emb": 12, "scale_depth": 1.4, "dim_model_base": 256},
    "minimax_m2": {"rotary_dim": 16},
    "modernbert": {"layer_norm_eps": 1e-5},
    "nomic_bert": {
        **dict.fromkeys(("causal", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "prenorm"), False),
        "n_positions": 8192,
        "activation_function": "swiglu",
        "rotary_emb_fraction": 1.0,
        "rotary_emb_interleaved": False,
        "rotary_emb_scale_base": None,
    },
    "orion": {"rms_norm_eps": 1e-5},
    "paddleocr_vl": {"vision_config": {"architectures": ["PaddleOCRVisionModel"]}},
    "phimoe": {"original_max_position_embeddings": 512},
    "smolvlm": {"text_config": {"architectures": ["LlamaForCausalLM"]}},
}
"""Keys that published configs have, and that transformers does not save."""

SIGLIP = {"vision_tower.": "vision_tower.vision_model."}
RENAMINGS = {
    "bitnet": {"ffn_sub_norm": "ffn_layernorm", "attn_sub_norm": "inner_attn_ln"},
    "cohere2_vision": SIGLIP,
    "deepseek_v4": {"model.": "", "embed_tokens": "embed", "hc_head.hc_": "hc_head_", "attn.norm.": "attn.kv_norm."},
    "gemma3": SIGLIP,
    "hy_v4": {
        "hc_pre.hc_head.": "hc_head.",
        "hc_pre.hc_attn_layer.": "hc_attn_layer.hc_pre.",
        "hc_pre.hc_mlp_layer.": "hc_mlp_layer.hc_pre.",
        "mlp.linear_gate": "mlp.gate_proj",
        "experts.linear_gate": "experts.gate_proj",
    },
    "kimi_linear": {"layers.0.block_sparse_moe.": "layers.0.mlp."},
    "lfm2_vl": SIGLIP,
}
"""A part of the names that transformers saves, and what published checkpoints have in its place."""

RELATIVES = {
    "DeciLMForCausalLM": ("deci", "LlamaForCausalLM"),
    "DreamModel": ("Dream", "Qwen2ForCausalLM"),
    "LLaDAMoEModel": ("llada", "OlmoeForCausalLM"),
    "LlamaBidirectionalModel": ("llama_bidirec", "LlamaModel"),
    "MaincoderForCausalLM": ("maincoder", "Qwen3ForCausalLM"),
    "MiniCPMForCausalLM": ("minicpm", "LlamaForCausalLM"),
    "OrionForCausalLM": ("orion", "StableLmForCausalLM"),
    "PanguEmbeddedForCausalLM": ("PanguEmbedded", "LlamaForCausalLM"),
    "PhiMoEForCausalLM": ("phimoe", "PhimoeForCausalLM"),
    "RND1": ("rnd1", "Qwen3MoeForCausalLM"),
}
"""Classes that transformers lacks, with their model type and a class of transformers that names its weights alike."""
