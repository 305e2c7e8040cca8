"""What a model's config and side files say of its quantization."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from convlib.model import Model
from convlib.model.config import TEXT_CONFIGS, Config
from convlib.sources.kinds import QUANTIZATION

KEYS = ("quantization", "quantization_config", "compression_config")


@dataclass(frozen=True)
class Declared:
    method: str | None = None
    """transformers' `quant_method`, or `mlx`. None if nothing is declared."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    file: str = "config.json"


def declared(model: Model) -> Declared:
    """MLX's key wins, as in its loaders: their converters can leave the source's own key behind."""
    levels = [model.config, *(model.config[key] for key in TEXT_CONFIGS if isinstance(model.config.get(key), dict))]
    for settings in (level.get(key) for key in KEYS for level in levels):
        if settings and isinstance(settings, dict):
            return Declared(_method(settings), settings)
    for file, method in zip(QUANTIZATION, ("mlx", "gptq", "modelopt"), strict=True):
        if file in model.files:
            return Declared(method, model.files[file].read_json(), file)
    return Declared()


def _method(settings: Config) -> str:
    if method := settings.get("quant_method"):
        return str(method).lower()
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    return "modelopt" if "quant_algo" in settings else "mlx"


def undeclared(config: Config) -> dict[str, Any]:
    """The config without its quantization keys, in nested configs too."""
    return {
        key: undeclared(value) if key.endswith("_config") and isinstance(value, dict) else value
        for key, value in config.items()
        if key not in (*KEYS, "quantize_activations")
    }
