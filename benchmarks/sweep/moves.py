"""Ways to move a transformers config off its defaults, for any architecture. They know nothing of the consumer."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from benchmarks.sweep.sizes import LAYERS, SMALL

Config = dict[str, Any]

PROMPT_LENGTH = 48
WINDOW = 8
SHORTER, LONGER = 32, 64
"""Trained lengths that the prompt does and does not pass."""

# What only training, generation or the choice of kernel reads.
IDLE = re.compile(
    r"drop|init|loss|jitter|^_|^output_(att|hid|router)|return_dict|use_cache|is_encoder_decoder|summary_|kernels"
    r"|mambapy|associative|time_step_(min|max|floor|scale)|token_i|_id$|rescale_prenorm|^rope_theta|^partial_rotary"
)
ACTIVATION = re.compile(r"(^|_)act$|activation(_function)?$")
# Values for the keys whose type does not suggest one. The first that differs from the config's is taken.
VALUES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "logits_soft_cap"), (1.5,)),
    **dict.fromkeys(("clip_qkv", "swiglu_limit", "moe_router_logit_softcapping"), (0.7,)),
    **dict.fromkeys(("num_experts_per_tok", "moe_topk", "moe_k", "top_k_experts"), (3,)),
    **dict.fromkeys(("attention_chunk_size", "attention_window_size", "index_topk", "floor_scale"), (WINDOW,)),
    **dict.fromkeys(("query_pre_attn_scalar", "dim_model_base", "scale_emb"), (20,)),
    **dict.fromkeys(("first_k_dense_replace", "num_dense_layers", "decoder_sparse_step", "n_shared_experts"), (2,)),
    **dict.fromkeys(("n_groups", "mamba_n_groups", "num_kv_shared_layers"), (2,)),
    "head_dim": (64,),
    "num_key_value_heads": (1, 2),
    **dict.fromkeys(("q_lora_rank", "position_embedding_type"), (None,)),
    "mlp_only_layers": ([1],),
    "time_step_limit": ([0.1, 0.5],),
    "scoring_func": ("softmax", "sigmoid"),
    "expert_selection_fn": ("sigmoid", "softmax"),
    "shared_expert_combination_strategy": ("sum", "average"),
    "use_bidirectional_attention": (True,),
    "vision_feature_layer": (-2, -1),
}
FOR_EACH_LAYER = ("layer_types", "no_rope_layers", "mlp_layer_types", "layer_rope_theta")


@dataclass(frozen=True)
class Move:
    """Changes in the form that `overlaid` takes: nested configs are merged, and `...` removes a key."""

    changes: Config = field(default_factory=dict)
    """Made before transformers reads the config and saves it in its own spelling."""
    edits: Config = field(default_factory=dict)
    """Made to the saved file, as by hand or by an older transformers."""

    def under(self, *path: str) -> "Move":
        changes, edits = self.changes, self.edits
        for key in reversed(path):
            changes, edits = changes and {key: changes}, edits and {key: edits}
        return Move(changes, edits)


def moves(config: Config) -> dict[str, Move]:
    """By name, such as `hidden_act`, `rope: yarn` or `vision_config.layer_norm_eps`. Not all change the logits."""
    found = {key: Move({key: value}) for key, value in _single_values(config)}
    found |= {**dict(_windows(config)), **dict(_routing(config)), **dict(_ropes(config))}
    for key in ("text_config", "vision_config"):
        if isinstance(config.get(key), dict):
            found |= {f"{key}.{name}": move.under(key) for name, move in moves(config[key]).items()}
    # Each level has a say in tying, and transformers 5 saves both.
    if "text_config.tie_word_embeddings" in found and "tie_word_embeddings" in found:
        tied = found["tie_word_embeddings"].changes
        found["tie_word_embeddings at both levels"] = Move({**tied, "text_config": tied})
    return found


def omissions(config: Config) -> dict[str, Move]:
    """Each setting left out, so that each side takes its own default. Sizes stay, since the weights have them."""
    keys = [key for key in config if key not in SMALL and not IDLE.search(key) and key != "model_type"]
    found: dict[str, Move] = {}
    for key in keys:
        if key in ("text_config", "vision_config") and isinstance(config[key], dict):
            found |= {f"{key}.{name}": move.under(key) for name, move in omissions(config[key]).items()}
        elif not key.endswith("_config") and key not in ("architectures", "dtype", "transformers_version"):
            found[f"{key} left out"] = Move(edits={key: ...})
    return found


def _single_values(config: Config) -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if IDLE.search(key):
            continue
        if key in VALUES:
            yield key, next((other for other in VALUES[key] if other != value), value)
        elif isinstance(value, bool):
            yield key, not value
        elif isinstance(value, float):
            yield key, 0.05 if "eps" in key else value * 0.6 or 0.5
        elif isinstance(value, str) and ACTIVATION.search(key):
            yield key, "silu" if value == "relu" else "relu"
        elif key.endswith("_multipliers"):
            yield key, [0.5 + 0.2 * index for index in range(len(value))]


def _windows(config: Config) -> Iterator[tuple[str, Move]]:
    short: Config = {}
    if "sliding_window" in config:
        short = {"sliding_window": WINDOW}
        if "use_sliding_window" in config:
            yield "sliding_window, switched off", Move(edits=short)
            short = short | {"use_sliding_window": True, "max_window_layers": 2, "layer_types": ...}
        yield "sliding_window", Move(short)
    for key in FOR_EACH_LAYER:
        kinds = config.get(key)
        if not isinstance(kinds, list) or len(kinds) < LAYERS:
            continue
        # per_layer_config follows from the layer types.
        changes = {**short, "per_layer_config": ...}
        yield key, Move(changes | {key: [*kinds[1:], kinds[0]]})
        if short and key == "layer_types":
            alternating = ["sliding_attention", "full_attention"] * (len(kinds) // 2)
            yield "layer_types, alternating", Move(changes | {key: alternating})
    if short and "layer_types" in config:
        yield "sliding_window, layer_types left out", Move(short, {"layer_types": ...})


def _routing(config: Config) -> Iterator[tuple[str, Move]]:
    experts = next((key for key in ("n_routed_experts", "num_experts", "num_local_experts") if key in config), None)
    if experts and "n_group" in config:
        groups = {experts: 8, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
        method = {"topk_method": "group_limited_greedy"} if config.get("topk_method") == "greedy" else {}
        yield "n_group", Move(groups | method)


def _ropes(config: Config) -> Iterator[tuple[str, Move]]:
    parameters = config.get("rope_parameters") or {}
    by_layer = {kind: each for kind, each in parameters.items() if isinstance(each, dict)}
    for kind, each in by_layer.items():
        for name, move in _rope_kinds(config, each, kind):
            yield f"rope of {kind}: {name}", move
    if parameters and not by_layer:
        for name, move in _rope_kinds(config, parameters):
            yield f"rope: {name}", move
        by_hand = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
        if parameters.get("rope_type") == "default":
            kept = {key: value for key, value in parameters.items() if key not in ("rope_type", "type")}
            yield "rope: yarn, added by hand", Move(edits={"rope_scaling": kept | by_hand})
        classic = {"rope_parameters": ..., "rope_theta": 300.0}
        classic |= {key: parameters[key] for key in ("partial_rotary_factor",) if key in parameters}
        if parameters.keys() <= {"rope_type", *classic} and "patch_size" not in config:
            yield "rope: theta, as transformers 4 saves it", Move(edits=classic)
            yield "rope: yarn, as transformers 4 saves it", Move(edits=classic | {"rope_scaling": by_hand})


def _rope_kinds(config: Config, parameters: Config, *layer_type: str) -> Iterator[tuple[str, Move]]:
    def move(changes: Config, edits: Config | None = None, **beside: Any) -> Move:
        inner = Move(changes, edits or {}).under("rope_parameters", *layer_type)
        return Move(inner.changes | {key: value for key, value in beside.items() if key in config}, inner.edits)

    yield "theta", move({"rope_theta": 300.0})
    part = 0.25 if parameters.get("partial_rotary_factor") == 0.5 else 0.5
    yield "partial", move({"partial_rotary_factor": part}, partial_rotary_factor=part)
    if sections := parameters.get("mrope_section"):
        yield "mrope_section", move({"mrope_section": sections[::-1]})
    if "llama_4_scaling_beta" in parameters:
        yield "llama_4_scaling_beta", move({"original_max_position_embeddings": WINDOW})

    kept = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved", "llama_4_scaling_beta")
    plain = {key: ... for key in parameters if key not in kept}
    length = "original_max_position_embeddings"
    yarn = plain | {"rope_type": "yarn", "factor": 4.0, length: 128}
    yield "linear", move(plain | {"rope_type": "linear", "factor": 4.0})
    yield (
        "dynamic",
        move(plain | {"rope_type": "dynamic", "factor": 4.0}, max_position_embeddings=SHORTER, max_seq_len=SHORTER),
    )
    bands = {"low_freq_factor": 2.0, "high_freq_factor": 6.0}
    yield "llama3", move(yarn | bands | {"rope_type": "llama3"})
    yield "yarn", move(yarn)
    yield "yarn, betas", move(yarn | {"beta_fast": 4.0, "beta_slow": 0.25})
    yield "yarn, attention_factor", move(yarn | {"attention_factor": 1.4})
    yield "yarn, mscale", move(yarn | {"mscale": 2.5})
    yield "yarn, mscale_all_dim", move(yarn | {"mscale": 2.5, "mscale_all_dim": 0.7})
    yield "yarn, truncate", move(yarn | {"truncate": False})
    yield "yarn, no original length", move(yarn, {length: ...})

    width = config.get("qk_rope_head_dim") or config.get("head_dim") or SMALL["head_dim"]
    pairs = range(int(width * parameters.get("partial_rotary_factor", 1.0)) // 2)
    factors = {"short_factor": [1 + pair / 16 for pair in pairs], "long_factor": [1.0 + pair for pair in pairs]}
    longrope = plain | factors | {"rope_type": "longrope", length: SHORTER}
    yield "longrope", move(longrope, original_max_position_embeddings=SHORTER)
    yield (
        "longrope, attention_factor",
        move(longrope | {"attention_factor": 1.1}, original_max_position_embeddings=SHORTER),
    )
    yield "longrope, short prompt", move(longrope | {length: LONGER}, original_max_position_embeddings=LONGER)
