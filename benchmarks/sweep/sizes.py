"""Small values for the sizes in a config, under their many spellings."""

from typing import Any

LAYERS = 4
_SPELLINGS = {
    1: "n_group topk_group n_groups mamba_n_groups n_shared_experts num_shared_experts first_k_dense_replace "
    "num_dense_layers pad_token_id bos_token_id eos_token_id",
    2: "o_groups "
    "num_key_value_heads num_kv_heads kv_n_heads num_experts_per_tok num_experts_per_token moe_topk moe_top_k moe_k "
    "top_k_experts linear_num_key_heads num_global_key_value_heads swa_num_key_value_heads num_attention_groups",
    4: "num_attention_heads num_heads n_head n_heads attention_heads num_experts num_local_experts n_routed_experts "
    "moe_num_experts linear_num_value_heads linear_num_heads index_n_heads swa_num_attention_heads "
    "encoder_attention_heads decoder_attention_heads zero_expert_num",
    8: "mamba_num_heads mamba_n_heads",
    16: "state_size ssm_state_size mamba_d_state rotary_dim",
    32: "head_dim attention_head_dim qk_rope_head_dim mamba_head_dim mamba_d_head linear_key_head_dim "
    "linear_value_head_dim linear_head_dim swa_head_dim",
    64: "qk_nope_head_dim v_head_dim kv_lora_rank q_lora_rank o_lora_rank index_head_dim global_head_dim "
    "hidden_size_per_layer_input moe_intermediate_size expert_ffn_hidden_size moe_ffn_hidden_size laurel_rank "
    "moe_latent_size "
    "shared_expert_intermediate_size moe_shared_expert_intermediate_size share_expert_dim shared_intermediate_size",
    128: "hidden_size n_embd d_model embed_dim out_hidden_size projection_dim projector_hidden_size lru_width "
    "model_dim text_hidden_size output_dim vision_output_dim projector_input_dim projector_output_dim hidden_dim",
    192: "intermediate_size ffn_hidden_size n_inner intermediate_size_mlp dense_intermediate_size ffn_dim "
    "encoder_ffn_dim decoder_ffn_dim prefix_dense_intermediate_size block_ff_dim",
    256: "mamba_d_ssm",
    320: "vocab_size vocab_size_per_layer_input",
    512: "max_position_embeddings n_positions n_ctx",
}
SMALL = {key: value for value, keys in _SPELLINGS.items() for key in keys.split()}
DEPTHS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "depth", "encoder_layers", "decoder_layers")
SMALL |= dict.fromkeys(DEPTHS, LAYERS)
NEVER_NULL = ("head_dim", "num_key_value_heads", "n_shared_experts", "n_routed_experts", "num_experts_per_tok")
# For keys that a loader requires and transformers' defaults leave out.
USUAL = {
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "moe_layer_freq": 1,
    "rope_theta": 10000.0,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
}


def shrunk(config: dict[str, Any]) -> dict[str, Any]:
    """The config with small sizes, and its lists of one entry for each layer cut to match."""
    depths = {config[key] for key in DEPTHS if isinstance(config.get(key), int) and config[key] > LAYERS}
    result = {}
    for key, value in config.items():
        if key == "per_layer_config":
            continue  # transformers derives it from the layer types.
        if isinstance(value, dict):
            value = shrunk(value)
        elif key in SMALL and ((type(value) is int and value > 0) or (value is None and key in NEVER_NULL)):
            value = SMALL[key]
        elif isinstance(value, list | tuple) and len(value) in depths:
            value = [*value[: LAYERS - 1], next((kind for kind in value if kind not in value[: LAYERS - 1]), value[-1])]
            value = [SMALL[key]] * LAYERS if key in SMALL else value
        result[key] = value
    return result


def overlaid(config: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Nested configs are merged, and `...` removes a key."""
    result = dict(config)
    for key, value in changes.items():
        nested = isinstance(value, dict) and isinstance(config.get(key), dict)
        result[key] = overlaid(config[key], value) if nested else value
    return {key: value for key, value in result.items() if value is not ...}
