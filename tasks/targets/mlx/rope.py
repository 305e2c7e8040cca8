"""Spelling rope scaling so that MLX's rope classes compute what transformers does."""

import math
from typing import Any

from convlib.errors import ConvlibError
from convlib.model.config import setting
from convlib.tasks.targets.mlx.quirks import (
    MAY_BE_UNTRUNCATED,
    NEEDS_ROPE_STATED,
    QWEN_3_5_KIN,
    READS_ROPE_PARAMETERS,
    ROPE_KINDS,
)
from convlib.tasks.targets.mlx.reading import Reading

Rope = dict[str, Any]

TRAINED_LENGTH = "original_max_position_embeddings"
LOADERS_TRAINED_LENGTH = {"yarn": 4096, "llama3": 8192}
SCALED = ("linear", "dynamic", "llama3", "yarn", "longrope")


def kind_of(rope: Rope) -> str:
    return str(rope.get("rope_type") or rope.get("type") or "default")


def ropes(text: dict[str, Any]) -> list[Rope]:
    """Every dictionary of rope settings, under either spelling and for each type of layer."""
    outer = [text[key] for key in ("rope_scaling", "rope_parameters") if isinstance(text.get(key), dict)]
    inner = [each for rope in outer for each in rope.values() if isinstance(each, dict)]
    return [*outer, *inner]


def respell_rope(reading: Reading) -> None:
    if reading.is_among(NEEDS_ROPE_STATED) and not (ropes(reading.text) or "rope_theta" in reading.text):
        reading.faults.append("has other defaults for rope_parameters, which config.json leaves out")
    if reading.is_among(READS_ROPE_PARAMETERS):
        _state_as_parameters(reading)
    is_untruncated = setting(reading.text, "rope_scaling", dict, {}).get("truncate") is False
    if is_untruncated and not reading.is_among(MAY_BE_UNTRUNCATED):
        reading.faults.append("ignores YaRN's truncate = false")
    followed = reading.rows(ROPE_KINDS)
    for rope in ropes(reading.text):
        kind = kind_of(rope)
        if kind in SCALED and any(kind not in kinds for kinds in followed):
            reading.faults.append(f"ignores rope_scaling of the type {kind}")
            continue
        if kind in LOADERS_TRAINED_LENGTH:
            _state_trained_length(reading.text, rope, LOADERS_TRAINED_LENGTH[kind])
        if kind == "yarn":
            _respell_yarn(reading, rope)
        if kind == "longrope":
            _check_longrope(reading, rope)


def _state_as_parameters(reading: Reading) -> None:
    """As in transformers, a `rope_scaling` that was added by hand wins."""
    text = reading.text
    parameters, scaling = (setting(text, key, dict, {}) for key in ("rope_parameters", "rope_scaling"))
    kind = kind_of(scaling)
    lacks_theta = reading.is_among(QWEN_3_5_KIN) and "rope_theta" in text and not parameters
    if lacks_theta or (kind in SCALED and kind != kind_of(parameters)):
        beside = {key: text[key] for key in ("rope_theta", "partial_rotary_factor") if key in text}
        text["rope_parameters"] = beside | parameters | scaling | {"type": kind, "rope_type": kind}


def _state_trained_length(text: dict[str, Any], rope: Rope, loaders_default: int) -> None:
    """transformers prefers the one beside the rope settings, and falls back on the whole context."""
    length = text.get(TRAINED_LENGTH) or rope.get(TRAINED_LENGTH) or text.get("max_position_embeddings")
    if length and rope.get(TRAINED_LENGTH, loaders_default) != length:
        rope[TRAINED_LENGTH] = length


def _respell_yarn(reading: Reading, rope: Rope) -> None:
    for key in ("beta_fast", "beta_slow", "mscale", "mscale_all_dim"):
        if key in rope and rope[key] is None:
            del rope[key]
    slope = 0.1 * math.log(max(setting(rope, "factor", float, 1.0), 1.0))
    mscale, all_dim = setting(rope, "mscale", float, 1.0), setting(rope, "mscale_all_dim", float, 0.0)
    if all_dim < 0:
        raise ConvlibError(f"mscale_all_dim in config.json must be at least 0, not {all_dim}.")
    loaders = (1 + slope * mscale) / (1 + slope * all_dim)
    # transformers heeds mscale and mscale_all_dim only as a pair. Models with code of their own follow DeepSeek's, as
    # MLX does.
    is_heeded = (rope.get("mscale") and all_dim) or "auto_map" in reading.config
    wanted = setting(rope, "attention_factor", float, loaders if is_heeded else 1 + slope)
    is_fixed = not slope or reading.architecture == "mistral_large4"
    if math.isclose(1.0 if is_fixed else loaders, wanted, rel_tol=1e-4):
        return
    if not is_fixed:
        rope["attention_factor"] = wanted
        rope["mscale"] = (wanted * (1 + slope * all_dim) - 1) / slope
    else:
        reading.faults.append(f"ignores YaRN's attention_factor, which is {wanted:.4g} here")


def _check_longrope(reading: Reading, rope: Rope) -> None:
    """MLX derives the attention factor from the two lengths alone."""
    trained = setting(reading.text, TRAINED_LENGTH, int, setting(rope, TRAINED_LENGTH, int, 0))
    if trained < 2:
        return

    def magnitude(factor: float) -> float:
        return math.sqrt(1 + math.log(max(factor, 1)) / math.log(trained))

    ratio = setting(reading.text, "max_position_embeddings", int, trained) / trained
    wanted = setting(rope, "attention_factor", float, magnitude(setting(rope, "factor", float, ratio)))
    if not math.isclose(magnitude(ratio), wanted, rel_tol=1e-3):
        key = "attention_factor" if rope.get("attention_factor") else "factor"
        reading.faults.append(f"ignores LongRoPE's {key} = {rope[key]}")
