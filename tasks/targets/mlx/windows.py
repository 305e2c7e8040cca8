"""Sliding windows and types of layer, which some loaders ignore and others read under older keys."""

from typing import Any

from convlib.model.config import setting
from convlib.tasks.targets.mlx.quirks import IGNORES_WINDOW, QWEN_3_5
from convlib.tasks.targets.mlx.reading import Reading
from convlib.tasks.targets.mlx.rope import ropes

FULL, SLIDING = "full_attention", "sliding_attention"
# These loaders take every Nth layer for one of full attention: the key for N, and its default.
PERIODS = {
    "gemma3 gemma3_text": ("sliding_window_pattern", 6),
    "aya_vision cohere2": ("sliding_window_pattern", 4),
    f"qwen3_next {QWEN_3_5}": ("full_attention_interval", 4),
}
# Language models whose window is in force only with `use_sliding_window`.
SWITCHED = ("qwen", "smollm3")


def respell_layers(reading: Reading) -> None:
    kinds = setting(reading.text, "layer_types", list, [])
    for names, (key, default) in PERIODS.items():
        if kinds and reading.is_among(names):
            _state_period(reading, kinds, key, default)
    if reading.architecture == "llama4":
        _check_layers_without_rope(reading)
    if reading.architecture == "flint":
        _state_layers_without_rope(reading, kinds)
    if reading.is_among(IGNORES_WINDOW) and (window := _window_in_force(reading, kinds)):
        _cap_context(reading, window)


def _state_period(reading: Reading, kinds: list[Any], key: str, default: int) -> None:
    is_full = [kind not in (SLIDING, "linear_attention") for kind in kinds]
    period = is_full.index(True) + 1 if any(is_full) else max(default, len(kinds) + 1)
    if is_full == [(layer + 1) % period == 0 for layer in range(len(kinds))]:
        reading.state(key, period, default)
    else:
        reading.faults.append(f"follows layer_types only if every Nth layer has {FULL}")


def _check_layers_without_rope(reading: Reading) -> None:
    has_rope = setting(reading.text, "no_rope_layers", list, [])
    if any(bool(each) == (layer % 4 == 3) for layer, each in enumerate(has_rope)):
        reading.faults.append("ignores no_rope_layers, and leaves rope out of every fourth layer")


def _state_layers_without_rope(reading: Reading, kinds: list[Any]) -> None:
    if not kinds:
        reading.faults.append("has another default for layer_types, which config.json leaves out")
    elif "no_rope_layer_indices" not in reading.text:
        reading.state("no_rope_layer_indices", [layer for layer, kind in enumerate(kinds) if kind == FULL], [])


def _window_in_force(reading: Reading, kinds: list[Any]) -> int | None:
    """The window that transformers applies to some layer, and the loader to none."""
    text = reading.text
    family = str(text.get("model_type", reading.architecture))
    # Llama has no window, whatever the config says. mlx-lm's Mistral follows one that layer_types spells out.
    if family == "llama" or (family == "mistral" and kinds and reading.loader == "mlx-lm"):
        return None
    if family.startswith(SWITCHED) and not text.get("use_sliding_window"):
        return None
    if family in ("qwen2", "qwen3", "dots1") and not kinds:
        layers = setting(text, "num_hidden_layers", int, 0)
        if setting(text, "max_window_layers", int, 0) >= layers:
            return None
    if kinds and SLIDING not in kinds and family != "ministral3":
        return None
    return setting(text, "sliding_window", int, 0)


def _cap_context(reading: Reading, window: int) -> None:
    if setting(reading.text, "max_position_embeddings", int, window + 1) <= window:
        return
    # LongRoPE's magnitude depends on the length that the config declares.
    if any("long_factor" in rope for rope in ropes(reading.text)):
        reading.faults.append(f"ignores sliding_window = {window}")
        return
    reading.text["max_position_embeddings"] = window
    reading.notes.append(
        f"config.json declares a context of {window:,} tokens, since {reading.loader} ignores the sliding window of "
        f"{reading.architecture}. Up to that length it makes no difference."
    )
