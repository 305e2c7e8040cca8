"""Making a loader read a config as transformers does, and naming what no spelling can mend.

A config that the loader reads rightly as it is comes back unchanged, but for `with_classic_rope`.
"""

import json
import math
from collections.abc import Callable

from convlib.model.config import TIED, Config, setting, with_classic_rope
from convlib.tasks.targets.mlx.quirks import ASSUMED, DEFAULTS, DIFFERENT, SYNONYMS
from convlib.tasks.targets.mlx.reading import Reading
from convlib.tasks.targets.mlx.rope import kind_of, respell_rope
from convlib.tasks.targets.mlx.windows import FULL, SLIDING, respell_layers


def respell(config: Config, loader: str) -> Reading:
    reading = Reading.of(with_classic_rope(config), loader)
    _fill_defaults(reading)
    _add_synonyms(reading)
    _check_assumptions(reading)
    reading.faults += reading.rows(DIFFERENT)
    respell_rope(reading)
    respell_layers(reading)
    for mend in reading.rows(MENDS):
        mend(reading)
    return reading


def _fill_defaults(reading: Reading) -> None:
    for row in reading.rows(DEFAULTS):
        for path, value in row.items():
            level, key = reading.place(path)
            level.setdefault(key, value)


def _add_synonyms(reading: Reading) -> None:
    for row in reading.rows(SYNONYMS):
        for loaders_key, path, otherwise in row:
            if loaders_key not in reading.text:
                reading.state(loaders_key, reading.get(path), otherwise)
    # transformers 5 renames the count of experts in every Qwen, and will in those to come.
    text = reading.text
    if str(text.get("model_type")).startswith("qwen") and "num_local_experts" in text and "num_experts" not in text:
        reading.config["num_experts"] = text["num_experts"] = text["num_local_experts"]


def _check_assumptions(reading: Reading) -> None:
    for row in reading.rows(ASSUMED):
        for path, assumed in row.items():
            value = reading.get(path)
            if value is not None and value not in assumed:
                key = path.removeprefix("top.").replace("vision.", "vision_config.")
                reading.faults.append(
                    f"is right only for {key} = {json.dumps(assumed[0])}, not {json.dumps(value):.60}"
                )


def _head_dim(reading: Reading) -> None:
    heads = setting(reading.text, "num_attention_heads", int, 0)
    if heads and reading.text.get("head_dim") is None:
        reading.state("head_dim", setting(reading.text, "hidden_size", int) // heads)


def _heads_fill_the_width(reading: Reading) -> None:
    head = setting(reading.text, "head_dim", int, 0)
    heads = setting(reading.text, "num_attention_heads", int, 0)
    width = setting(reading.text, "hidden_size", int, 0)
    if head and head * heads != width:
        reading.faults.append("is right only for head_dim = hidden_size / num_attention_heads")


def _dbrx_base(reading: Reading) -> None:
    """transformers 5 saves its default of 10,000 beside the published base, which it does not read."""
    theta = setting(reading.text, "rope_theta", float, 10000.0)
    if theta != 10000.0:
        setting(reading.text, "attn_config", dict, {})["rope_theta"] = theta


def _cohere_routing(reading: Reading) -> None:
    """transformers takes the softmax of the chosen experts alone, whatever norm_topk_prob says."""
    if reading.text.get("expert_selection_fn") == "softmax":
        reading.state("norm_topk_prob", True, True)


def _rotary_dim(reading: Reading) -> None:
    text = reading.text
    if "partial_rotary_factor" in text or (reading.architecture == "minimax_m2" and "rotary_dim" not in text):
        width = setting(text, "head_dim", int, 128)
        reading.state("rotary_dim", int(width * setting(text, "partial_rotary_factor", float, 1.0)))


def _mamba_width(reading: Reading) -> None:
    text = reading.text
    text.setdefault("intermediate_size", setting(text, "expand", int, 2) * setting(text, "hidden_size", int))


def _exaone_sparse_layers(reading: Reading) -> None:
    if kinds := setting(reading.text, "mlp_layer_types", list, []):
        reading.state("is_moe_layer", [kind != "dense" for kind in kinds])


def _exaone_pattern(reading: Reading) -> None:
    text = reading.text
    kinds = setting(text, "layer_types", list, [])
    if not kinds or not text.get("sliding_window"):
        return
    letters = "".join("L" if kind == SLIDING else "G" for kind in kinds)
    stated = text.get("sliding_window_pattern")
    if not isinstance(stated, str) or not (stated * len(kinds)).startswith(letters):
        text["sliding_window_pattern"] = letters


def _granite_layers(reading: Reading) -> None:
    text = reading.text
    older = {"linear_attention": "mamba", FULL: "attention"}
    reading.state("layer_types", [older.get(str(kind), kind) for kind in setting(text, "layer_types", list)])
    if text.get("position_embedding_type") != "rope":
        text["position_embedding_type"] = "nope"


def _gemma_4_full_attention(reading: Reading) -> None:
    """transformers 5 saves the shape of the layers of full attention under each one's number."""
    for shape in setting(reading.text, "per_layer_config", dict, {}).values():
        if isinstance(shape, dict):
            reading.state("global_head_dim", shape.get("head_dim"), 512)
            reading.state("num_global_key_value_heads", shape.get("num_key_value_heads"))


def _sliding_rope(reading: Reading) -> None:
    """The loader has one base for OLMo 3, and scales neither its sliding layers nor Gemma 3's."""
    parameters = setting(reading.text, "rope_parameters", dict, {})
    sliding = setting(parameters, SLIDING, dict, {})
    if kind_of(sliding) != "default":
        reading.faults.append(f"ignores rope_parameters of the type {kind_of(sliding)} for {SLIDING}")
    if reading.architecture == "olmo3" and sliding.get("rope_theta") not in (None, reading.text.get("rope_theta")):
        reading.faults.append(f"ignores a rope_theta for {SLIDING} that differs from that for {FULL}")


def _muse_glimmer_bases(reading: Reading) -> None:
    """To transformers, layer_rope_theta says only which layers have rope."""
    theta = reading.text.get("rope_theta")
    if theta and (bases := setting(reading.text, "layer_rope_theta", list, [])):
        reading.state("layer_rope_theta", [theta if base else base for base in bases])


def _falcon_multipliers(reading: Reading) -> None:
    """mlx-lm folds attention_in_multiplier into q and k but not v, and key_multiplier into nothing."""
    keys = ("attention_in_multiplier", "attention_out_multiplier", "key_multiplier")
    inward, outward, key = (setting(reading.text, each, float, 1.0) for each in keys)
    if key > 0:
        for name, value in zip(keys, (inward * math.sqrt(key), outward * inward, 1.0), strict=True):
            reading.state(name, value)


def _qwen_vision_type(reading: Reading) -> None:
    vision, key = reading.place("vision.model_type")
    if vision.get(key) == f"{reading.architecture}_vision":
        vision[key] = reading.architecture


def _text_at_the_top(reading: Reading) -> None:
    """The loader reads the language model's settings from the top level, where transformers 4 saved them."""
    own = ("model_type", "architectures", "dtype", "torch_dtype", "_name_or_path", "rope_parameters")
    if reading.text is reading.config or "rms_norm_eps" in reading.config:
        return
    tied = reading.config.get(TIED) or reading.text.get(TIED, False)
    reading.config |= {key: value for key, value in reading.text.items() if key not in own}
    reading.config[TIED] = tied


MENDS: dict[str, Callable[[Reading], None]] = {
    "exaone4 exaone_moe falcon_h1 glm4_moe glm4v_moe glm_ocr qwen3_moe": _head_dim,
    "minimax_m2 minimax_m3_vl": _rotary_dim,
    "exaone": _heads_fill_the_width,
    "cohere2_moe": _cohere_routing,
    "dbrx": _dbrx_base,
    "mamba2": _mamba_width,
    "exaone_moe": _exaone_sparse_layers,
    "exaone4": _exaone_pattern,
    "granitemoehybrid": _granite_layers,
    "lm:gemma4 lm:gemma4_text lm:gemma4_unified": _gemma_4_full_attention,
    "gemma3 gemma3_text olmo3": _sliding_rope,
    "muse_glimmer": _muse_glimmer_bases,
    "falcon_h1": _falcon_multipliers,
    "vlm:qwen2_vl vlm:qwen2_5_vl vlm:qwen3_vl vlm:qwen3_vl_moe": _qwen_vision_type,
    "vlm:qwen2_vl vlm:qwen2_5_vl": _text_at_the_top,
}
