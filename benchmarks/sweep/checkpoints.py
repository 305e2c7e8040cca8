"""A tiny checkpoint of any architecture, with random weights."""

import dataclasses
import inspect
import json
import re
import shutil
from importlib import import_module
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from benchmarks.sweep.compare import load_strictly
from benchmarks.sweep.sizes import SMALL, USUAL, overlaid, shrunk
from benchmarks.sweep.tweaks import TWEAKS
from convlib.model.config import with_classic_rope
from tests.support.gpt_oss import make_gpt_oss

MOST_PARAMETERS = 40_000_000
# For the other fields that MLX's config classes require.
PLAUSIBLE = {int: 2, float: 0.5, bool: False, str: "silu"}
FUSED = re.compile(r"experts\.(gate_up|down)_proj$")
STACKED = re.compile(r"(.*)\.switch_mlp\.(\w+_proj\.weight)")


def known_to_transformers(architecture: str) -> bool:
    return architecture in import_module("transformers").CONFIG_MAPPING


def saved_by_transformers(architecture: str, loader: str, folder: Path) -> None:
    """transformers builds the model and saves it, in the first of its layouts that the loader takes."""
    if architecture == "gpt_oss":
        # It is published in MXFP4, which transformers writes only on a GPU.
        make_gpt_oss(folder)
        return None
    model, faults = _torch_model(architecture), []
    published = {"save_original_format": True}
    for part, keys in ((model, published), (model, {"save_original_format": False}), (model.base_model, published)):
        shutil.rmtree(folder, ignore_errors=True)
        part.save_pretrained(folder, **keys)
        config = with_classic_rope(json.loads((folder / "config.json").read_text()))
        config = overlaid(config, TWEAKS.get(architecture, {}))
        for restore in (None, _as_published):
            try:
                if restore:
                    restore(folder / "model.safetensors")
                return _save_with_required(config, model.config, loader, folder)
            except (ValueError, KeyError) as error:
                faults.append(error)
    raise faults[0]


def auto_class(config: Any) -> Any:
    from transformers import AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText

    heads = (AutoModelForImageTextToText, AutoModelForCausalLM)
    return next((head for head in heads if type(config) in head._model_mapping), AutoModel)


def _torch_model(architecture: str) -> Any:
    import torch
    from transformers import AutoConfig

    default = AutoConfig.for_model(architecture)
    config = type(default).from_dict(overlaid(shrunk(default.to_dict()), TWEAKS.get(architecture, {})))
    with torch.device("meta"):
        model = auto_class(config).from_config(config, dtype=torch.bfloat16)
    check_size(sum(parameter.numel() for parameter in model.parameters()))
    model.to_empty(device="cpu").tie_weights()
    torch.manual_seed(0)
    for tensor in model.state_dict().values():
        tensor.normal_(std=0.05) if tensor.is_floating_point() else tensor.zero_()
    model.can_generate = lambda: False
    return model


def _as_published(file: Path) -> None:
    """What transformers 5 no longer writes: a level in the names of CLIP towers, and fused experts as [in, out]."""
    weights: Any = mx.load(str(file))
    mx.eval(weights)
    weights |= {name: array.swapaxes(1, 2) for name, array in weights.items() if FUSED.search(name)}
    restored = {name.replace("vision_tower.", "vision_tower.vision_model."): array for name, array in weights.items()}
    mx.save_safetensors(str(file), restored, {"format": "pt"})


def _save_with_required(config: dict[str, Any], known: Any, loader: str, folder: Path) -> None:
    """Add the keys that the loader misses: published configs have many that transformers 5 renames or derives."""
    for _ in range(4):
        _write_config(folder, config)
        try:
            load_strictly(loader, folder)
            return
        except TypeError as error:
            if "required positional" not in str(error):
                raise
            for key in re.findall(r"'(\w+)'", str(error)):
                value = getattr(known.get_text_config(), key, getattr(known, key, SMALL.get(key, USUAL.get(key))))
                for level in (config, config.get("text_config", {}), config.get("vision_config", {})):
                    level.setdefault(key, value)
    load_strictly(loader, folder)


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
        nested = {
            key: _small_fields(part) | {"model_type": getattr(part, "model_type", architecture)}
            for key, part in parts.items()
            if part and key in fields
        }
        config = overlaid(fields | nested | {"model_type": architecture}, TWEAKS.get(architecture, {}))
        settings = package.ModelConfig.from_dict(json.loads(json.dumps(config)))
        update = import_module("mlx_vlm.utils").update_module_configs
        model = package.Model(update(settings, package, config, ["text", "vision", "perceiver", "projector", "audio"]))
    parameters = dict(tree_flatten(model.parameters()))
    check_size(sum(array.size for array in parameters.values()))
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
    result: dict[str, mx.array] = {}
    for name, array in weights.items():
        if match := STACKED.fullmatch(name):
            result |= {f"{match[1]}.experts.{number}.{match[2]}": array[number] for number in range(len(array))}
        else:
            result[name] = array
    return result


def _mlx_lm_classes(config: dict[str, Any]) -> tuple[Any, Any]:
    return import_module("mlx_lm.utils")._get_classes(config)


def _required(config_class: Any) -> dict[str, Any]:
    fields = inspect.signature(config_class).parameters
    return {
        name: SMALL.get(name, USUAL.get(name, PLAUSIBLE.get(field.annotation)))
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


def check_size(parameters: int) -> None:
    if parameters > MOST_PARAMETERS:
        raise ValueError(f"the smallest config found has {parameters:,} parameters")


def _write_config(folder: Path, config: dict[str, Any]) -> None:
    (folder / "config.json").write_text(json.dumps(config, indent=1))
