"""A tiny checkpoint of any architecture, with random weights."""

import dataclasses
import inspect
import json
import re
from importlib import import_module
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from benchmarks.sweep.sizes import SMALL, overlaid, shrunk
from benchmarks.sweep.tweaks import TWEAKS

MOST_PARAMETERS = 40_000_000
# For the fields that MLX's config classes require and transformers' defaults leave out.
PLAUSIBLE = {int: 2, float: 0.5, bool: False, str: "silu"}
STACKED = re.compile(r"(.*)\.switch_mlp\.(\w+_proj\.weight)")


def saved_by_transformers(architecture: str, folder: Path) -> None:
    """transformers builds the model and saves it, so names and layouts are those of published checkpoints."""
    import torch
    from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText

    default = AutoConfig.for_model(architecture)
    settings = overlaid(shrunk(json.loads(default.to_json_string(use_diff=False))), TWEAKS.get(architecture, {}))
    config = type(default).from_dict(settings)
    heads = (AutoModelForImageTextToText, AutoModelForCausalLM)
    auto = next((head for head in heads if type(config) in head._model_mapping), AutoModel)
    with torch.device("meta"):
        model = auto.from_config(config, dtype=torch.bfloat16)
    _check_size(sum(parameter.numel() for parameter in model.parameters()))
    model.to_empty(device="cpu").tie_weights()
    torch.manual_seed(0)
    for tensor in model.state_dict().values():
        tensor.normal_(std=0.05) if tensor.is_floating_point() else tensor.zero_()
    model.generation_config = None
    model.can_generate = lambda: False
    model.save_pretrained(folder)
    # Published configs predate transformers 5, and MLX's classes require the spellings of their day.
    saved = json.loads((folder / "config.json").read_text())
    _write_config(folder, _with_required(saved, config, architecture))


def _with_required(saved: dict[str, Any], config: Any, architecture: str) -> dict[str, Any]:
    from convlib.sources.config import with_classic_rope

    saved = overlaid(with_classic_rope(saved), {k: v for k, v in TWEAKS.get(architecture, {}).items() if v is not ...})
    try:
        arguments = _mlx_lm_classes(saved)[1]
    except ValueError:
        return saved
    return {key: getattr(config, key, value) for key, value in _required(arguments).items()} | saved


def saved_from_mlx(architecture: str, loader: str, folder: Path) -> None:
    """For what transformers cannot build: MLX's own parameters, with the experts unstacked if it stacks them."""
    if loader == "mlx-lm":
        config: dict[str, Any] = {"model_type": architecture}
        model_class, arguments = _mlx_lm_classes(config)
        config = overlaid(_small_fields(arguments) | config, TWEAKS.get(architecture, {}))
        model = model_class(arguments.from_dict(json.loads(json.dumps(config))))
    else:
        package = import_module(f"mlx_vlm.models.{architecture}")
        parts = {f"{part.lower()}_config": getattr(package, f"{part}Config", None) for part in ("Text", "Vision")}
        fields = _small_fields(package.ModelConfig)
        nested = {key: _small_fields(part) for key, part in parts.items() if part and key in fields}
        config = overlaid(fields | nested | {"model_type": architecture}, TWEAKS.get(architecture, {}))
        settings = package.ModelConfig.from_dict(json.loads(json.dumps(config)))
        update = import_module("mlx_vlm.utils").update_module_configs
        model = package.Model(update(settings, package, config, ["text", "vision", "perceiver", "projector", "audio"]))
    parameters = dict(tree_flatten(model.parameters()))
    _check_size(sum(array.size for array in parameters.values()))
    mx.random.seed(0)
    weights = {
        name: (mx.random.normal(array.shape) / 20).astype(mx.bfloat16) if array.dtype == mx.float32 else array
        for name, array in parameters.items()
    }
    if hasattr(model, "sanitize") and model.sanitize(_unstacked(weights)).keys() == weights.keys():
        weights = _unstacked(weights)
    folder.mkdir(parents=True, exist_ok=True)
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "pt"})
    _write_config(folder, config)


def _unstacked(weights: dict[str, mx.array]) -> dict[str, mx.array]:
    result = {}
    for name, array in weights.items():
        match = STACKED.fullmatch(name)
        result |= {f"{match[1]}.experts.{n}.{match[2]}": each for n, each in enumerate(array)} if match else {name: array}
    return result


def _mlx_lm_classes(config: dict[str, Any]) -> tuple[Any, Any]:
    return import_module("mlx_lm.utils")._get_classes(config)


def _required(config_class: Any) -> dict[str, Any]:
    fields = inspect.signature(config_class).parameters
    return {
        name: SMALL.get(name, PLAUSIBLE.get(field.annotation))
        for name, field in fields.items()
        if field.default is field.empty
    }


def _small_fields(config_class: Any) -> dict[str, Any]:
    defaults = {}
    for field in dataclasses.fields(config_class):
        value = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        if value is not dataclasses.MISSING:
            defaults[field.name] = dataclasses.asdict(value) if dataclasses.is_dataclass(value) else value  # type: ignore[arg-type]
    return shrunk(defaults) | _required(config_class)


def _check_size(parameters: int) -> None:
    if parameters > MOST_PARAMETERS:
        raise ValueError(f"the smallest config found has {parameters:,} parameters")


def _write_config(folder: Path, config: dict[str, Any]) -> None:
    (folder / "config.json").write_text(json.dumps(config, indent=1))
