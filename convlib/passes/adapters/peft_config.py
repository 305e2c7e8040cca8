"""PEFT's adapter_config.json. An option that is set and not known here is refused, since it may change the result."""

import math
import re
from dataclasses import dataclass
from typing import Any, Self

from convlib.errors import ConvlibError
from convlib.model.config import Config, setting

FILE = "adapter_config.json"
APPLIED = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "use_dora", "fan_in_fan_out"),
    *("init_lora_weights", "modules_to_save", "target_parameters", "trainable_token_indices", "ensure_weight_tying"),
}
# These steer training alone, or choose which tensors the adapter holds.
WITHOUT_EFFECT = {
    *("auto_mapping", "base_model_name_or_path", "revision", "task_type", "inference_mode", "peft_version"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias", "lora_bias"),
    *("lora_dropout", "megatron_core", "qalora_group_size", "runtime_config", "eva_config", "loftq_config"),
}
# The other ways to start subtract something from the base weights first.
KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")

Patterns = tuple[tuple[re.Pattern[str], float], ...]


@dataclass(frozen=True)
class PeftConfig:
    values: Config
    ranks: Patterns
    alphas: Patterns

    @classmethod
    def read(cls, values: Config) -> Self:
        if str(values["peft_type"]).upper() != "LORA":
            raise ConvlibError(f"peft_type {values['peft_type']!r} is not supported, only LORA. Merge it with PEFT.")
        if (start := values.get("init_lora_weights")) not in KEEP_THE_BASE:
            raise ConvlibError(
                f"init_lora_weights {start!r} changes the base weights, so adding this adapter to them would be wrong. "
                "Merge it with PEFT, or save it with path_initial_model_for_weight_conversion."
            )
        for key, value in values.items():
            if value not in (None, False, [], {}) and key not in APPLIED and key not in WITHOUT_EFFECT:
                raise ConvlibError(f"The option {key} in {FILE} is not supported. Merge this adapter with PEFT.")
        return cls(values, _patterns(values, "rank_pattern"), _patterns(values, "alpha_pattern"))

    def flag(self, key: str) -> bool:
        return setting(self.values, key, bool, False, FILE)

    def rank(self, module: str) -> int:
        return int(_first(self.ranks, module, setting(self.values, "r", int, file=FILE)))

    def scale(self, module: str) -> float:
        alpha = _first(self.alphas, module, setting(self.values, "lora_alpha", float, file=FILE))
        return alpha / (math.sqrt(self.rank(module)) if self.flag("use_rslora") else self.rank(module))

    def targets_parameter(self, path: str) -> bool:
        return any(f".{path}".endswith(f".{end}") for end in setting(self.values, "target_parameters", list, [], FILE))

    def saves_a_copy(self, module: str) -> bool:
        return module.endswith(tuple(map(str, setting(self.values, "modules_to_save", list, [], FILE))))

    def token_indices(self, module: str, count: int) -> tuple[int, ...]:
        """The rows of a module that `trainable_token_indices` replaces."""
        indices: Any = self.values.get("trainable_token_indices")
        if isinstance(indices, dict):
            indices = next((value for key, value in indices.items() if module.endswith(key)), None)
        whole = isinstance(indices, list) and all(type(index) is int and index >= 0 for index in indices)
        if not whole or not len(indices) == len(set(indices)) == count > 0:
            raise ConvlibError(f"trainable_token_indices in {FILE} must list the {count} rows saved for {module}.")
        return tuple(indices)


def _patterns(values: Config, key: str) -> Patterns:
    table = setting(values, key, dict, {}, FILE)
    try:
        return tuple((re.compile(rf"(?:.*\.)?(?:{text})"), setting(table, text, float, file=FILE)) for text in table)
    except re.error as error:
        raise ConvlibError(f"{key} in {FILE} has a key that is not a regular expression: {error}.") from None


def _first(patterns: Patterns, module: str, default: float) -> float:
    return next((value for pattern, value in patterns if pattern.fullmatch(module)), default)
