"""The settings of a published checkpoint, from one that transformers 5 has loaded or saved again.

The converter is written for published configs. Without their keys it fails, or writes a file that cannot load.
"""

import re
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any

from convlib.model.config import TEXT_CONFIGS, Config, text_config, with_classic_rope, with_text_setting
from convlib.model.names import in_layer, in_other_tower

DRAFT_COUNTS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers")
DRAFT_NAME = re.compile("mtp|nextn")
TOWER_CONFIGS = ("vision_config", "audio_config")


def _rotary_share(config: Config) -> float:
    return config.get("partial_rotary_factor") or 1.0


def _dense_layers(config: Config) -> int:
    return len(list(takewhile("dense".__eq__, config["mlp_layer_types"])))


OLDER_KEYS: dict[str, dict[str, Callable[[Config], Any]]] = {
    "cohere2": {"rotary_pct": _rotary_share},
    "exaone_moe": {"scoring_func": lambda _: "sigmoid"},
    "gpt2": {"n_ctx": lambda config: config["n_positions"]},
    "gpt_neox": {"rotary_pct": _rotary_share},
    "kimi_linear": {"first_k_dense_replace": _dense_layers, "moe_router_activation_func": lambda _: "sigmoid"},
    "minimax_m2": {"rotary_dim": lambda config: int(config["head_dim"] * _rotary_share(config))},
    "modernbert": {"layer_norm_eps": lambda config: config["norm_eps"]},
}


def as_published(config: Config) -> dict[str, Any]:
    result = {key: value for key, value in with_classic_rope(config).items() if value or key not in TOWER_CONFIGS}
    for key in TEXT_CONFIGS:
        if isinstance(result.get(key), dict):
            result[key] = as_published(result[key])
    for key, derive in OLDER_KEYS.get(result.get("model_type", ""), {}).items():
        if result.get(key) is None:
            result[key] = derive(result)
    return result


def has_draft_layers(config: Config, names: Sequence[str]) -> bool:
    """The layers for multi-token prediction have names of their own, or follow the last layer."""
    if any(map(DRAFT_NAME.search, names)):
        return True
    count = text_config(config).get("num_hidden_layers")
    layers = (in_layer(name) for name in names if not in_other_tower(name))
    return isinstance(count, int) and any(layer and layer.number >= count for layer in layers)


def without_draft_layers(config: Config) -> dict[str, Any]:
    """transformers saves a model without them, but with their count."""
    for key in filter(text_config(config).get, DRAFT_COUNTS):
        config = with_text_setting(config, key, 0)
    return dict(config)
