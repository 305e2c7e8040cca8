"""PEFT's adapter_config.json. As in PEFT, a key that is not known here is ignored."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Self

from convlib.errors import ConvlibError
from convlib.model.config import Config, setting
from convlib.passes.adapters.patterns import Patterns

FILE = "adapter_config.json"
# With any of these, the adapter is not a sum of the model's weights and B @ A.
UNMERGEABLE = {
    "alora_invocation_tokens": "applies the adapter only after those tokens",
    "arrow_config": "chooses among several adapters for each token",
    "kasa_config": "cuts the base weights down by an SVD",
    "layer_replication": "builds a model with other layers",
    "use_bdlora": "stores factors as diagonal blocks",
    "use_qalora": "pools the inputs of A",
}
# The other ways to start subtract something from the base weights first.
KEEP_THE_BASE = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
UNSLOTH_RECORD = "unsloth_fused_expert_lora"
GROUPED, INTERLEAVED = "grouped_by_expert", "rank_major"


@dataclass(frozen=True)
class PeftConfig:
    values: Config
    ranks: Patterns
    alphas: Patterns

    @classmethod
    def read(cls, values: Config, modules: Collection[str]) -> Self:
        """`modules` are the paths that ranks and scales will be asked for."""
        if str(values["peft_type"]).upper() != "LORA":
            raise ConvlibError(f"peft_type {values['peft_type']!r} is not supported, only LORA. Merge it with PEFT.")
        if str(start := values.get("init_lora_weights")).lower() not in KEEP_THE_BASE:
            raise ConvlibError(
                f"init_lora_weights {start!r} changes the base weights, so adding this adapter to them would be wrong. "
                "Merge it with PEFT, or save it with path_initial_model_for_weight_conversion."
            )
        for key, effect in UNMERGEABLE.items():
            if values.get(key):
                raise ConvlibError(f"{key} in {FILE} {effect}, so convlib cannot merge it. Use it through PEFT.")
        ranks, alphas = (Patterns.read(values, key, FILE, modules) for key in ("rank_pattern", "alpha_pattern"))
        return cls(values, ranks, alphas)

    def flag(self, key: str) -> bool:
        return setting(self.values, key, bool, False, FILE)

    def rank(self, module: str) -> int:
        return int(self.ranks.value(module, setting(self.values, "r", int, file=FILE)))

    def scale(self, module: str) -> float:
        alpha = self.alphas.value(module, setting(self.values, "lora_alpha", float, file=FILE))
        return alpha / (math.sqrt(self.rank(module)) if self.flag("use_rslora") else self.rank(module))

    def targets_parameter(self, path: str) -> bool:
        return any(f".{path}".endswith(f".{end}") for end in setting(self.values, "target_parameters", list, [], FILE))

    def groups_by_expert(self, parameter: str) -> bool:
        """Whether the columns of B run expert by expert, as Unsloth once trained them. PEFT interleaves the experts."""
        mapping = setting(self.values, "auto_mapping", dict, {}, FILE)
        record = setting(self.values, UNSLOTH_RECORD, dict, {}, FILE)
        own = setting(setting(record, "parameters", dict, {}, FILE), parameter, dict, {}, FILE)
        if record.get("lora_A_layout", GROUPED) != GROUPED:
            raise ConvlibError(f"lora_A_layout in {FILE} is not {GROUPED}. Merge this adapter with Unsloth.")
        layout = own.get("lora_B_layout") or record.get("lora_B_layout") or self.values.get("lora_B_layout")
        if layout is None:
            # Unsloth began to record the layout when it changed to PEFT's.
            return bool(mapping.get("unsloth_fixed"))
        if layout not in (GROUPED, INTERLEAVED):
            raise ConvlibError(
                f"lora_B_layout in {FILE} is {layout!r:.40}, not {GROUPED} or {INTERLEAVED}. "
                "Merge this adapter with Unsloth."
            )
        return layout == GROUPED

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
