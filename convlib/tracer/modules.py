"""Questions put to a loaded model: do the weights fit it, and what would it quantize?"""

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from convlib.errors import some
from convlib.tracer import Refusal
from convlib.tracer.loaders import Loader

PROBE = {"group_size": 32, "bits": 4, "mode": "affine"}


def check_fit(model: nn.Module, weights: Mapping[str, mx.array]) -> None:
    """MLX's own check stops at the first kind of fault."""
    expected = dict(tree_flatten(model.parameters()))
    faults = {
        "missing": [name for name in expected if name not in weights],
        "extra": [name for name in weights if name not in expected],
        "misshapen": [
            f"{name} ({list(array.shape)} for {list(expected[name].shape)})"
            for name, array in weights.items()
            if name in expected and array.shape != expected[name].shape
        ],
    }
    if listed := "; ".join(f"{len(names):,} {kind}: {some(names)}" for kind, names in faults.items() if names):
        raise Refusal(f"the tensors do not fit the config. {listed}. Check that both come from one complete checkpoint")


def survey(model: nn.Module, loader: Loader, preset: str | None, settings: dict[str, Any] | None) -> dict[str, Any]:
    """Each module's advice, and the modules that pack themselves in a way of their own."""
    try:
        predicate = loader.preset(preset, model) if preset else getattr(model, "quant_predicate", None)
    except (ValueError, AttributeError) as error:
        raise Refusal(f"the preset {preset} does not apply ({error}). Use rules") from None
    wants_settings = predicate is not None and "quantization" in inspect.signature(predicate).parameters
    if predicate and wants_settings:
        predicate = partial(predicate, quantization=settings)
    advice, unusual = {}, []
    usual: dict[type, bool] = {}
    leaves: Any = tree_flatten(model.leaf_modules(), is_leaf=nn.Module.is_module)
    for path, module in leaves:
        if hasattr(module, "to_quantized") and "weight" in module:
            advice[path] = not loader.skips(path) and (predicate is None or predicate(path, module) or False)
            if type(module) not in usual and module.weight.shape[-1] % PROBE["group_size"] == 0:
                usual[type(module)] = _packs_as_usual(module)
            if not usual.get(type(module), True):
                unusual.append(path)
    return {"advice": advice, "unusual": unusual, "wants_settings": wants_settings}


def _packs_as_usual(module: nn.Module) -> bool:
    """Whether quantizing swaps the weight for the results of `mx.quantize`, and changes nothing else."""
    expected = dict(tree_flatten(module.parameters()))
    quantize = mx.quantize

    def watched(weight: mx.array, *arguments: Any, **keywords: Any) -> Any:
        parts = quantize(weight, *arguments, **keywords)
        if weight is module.weight:
            expected.update(zip(("weight", "scales", "biases"), parts, strict=True))
        return parts

    mx.quantize = watched
    try:
        found = dict(tree_flatten(module.to_quantized(**PROBE).parameters()))
    except (TypeError, ValueError):
        return False
    finally:
        mx.quantize = quantize
    return "scales" in found and found.keys() == expected.keys() and all(found[k] is expected[k] for k in found)
