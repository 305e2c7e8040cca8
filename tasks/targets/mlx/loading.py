"""A checkpoint as mlx-lm or mlx-vlm holds it after loading: its names, shapes and choice of what to quantize."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from convlib.errors import ConvlibError
from convlib.model.config import Config
from convlib.passes.quantize.mlx import Advice, Quantization, settings_of
from convlib.tasks.targets.mlx.tracing import in_traced_order, trace
from convlib.tensor.base import Tensor
from convlib.tensor.cast import cast_floats
from convlib.tensor.dtypes import FLOATS, SHORT_NAMES
from convlib.tensor.mlx_encoding import MlxEncoding, mlx_encoding
from convlib.tracer.replaying import replay


@dataclass(frozen=True)
class Loaded:
    loader: str
    tensors: dict[str, Tensor]
    """Cast as the loader's converter would cast them."""
    modules: dict[str, Advice]
    """Each module that can be quantized."""
    unusual: list[str]
    """Modules that quantize themselves in a way that convlib does not follow."""
    unused: list[str]
    """The source's tensors that the loader drops."""
    mlx_version: str


def load(
    config: Config,
    tensors: Mapping[str, Tensor],
    loader: str | None = None,
    *,
    dtype: str | None = None,
    encoding: MlxEncoding | None = None,
    preset: str | None = None,
) -> Loaded:
    """Refuses tensors that are missing, extra or misshapen. The advice is for the `encoding` that will be asked for."""
    asked = settings_of(encoding or mlx_encoding())
    chosen, traced = trace(config, tensors, loader, preset)
    if traced.wants_settings:
        chosen, traced = trace(config, tensors, loader, preset, asked)
    loaded = replay(traced.operations, traced.outputs, in_traced_order(tensors, traced.stacks))
    target = SHORT_NAMES.get(dtype or traced.dtype, "")
    if target in FLOATS:
        kept = set(traced.uncast)
        loaded |= cast_floats({name: tensor for name, tensor in loaded.items() if name not in kept}, target)
    modules: dict[str, Advice] = {}
    for path, advice in traced.advice.items():
        weight = loaded[f"{path}.weight"]
        if weight.dtype not in FLOATS:
            raise ConvlibError(
                f"{path}.weight is {weight.dtype}, where {chosen} needs floats. Use an unquantized source."
            )
        if preset and isinstance(advice, dict):
            advice = advice | {"group_size": asked["group_size"]}
        modules[path] = _advised(advice, weight.shape[-1], asked)
    return Loaded(chosen, loaded, modules, traced.unusual, traced.unused, traced.mlx)


def _advised(advice: bool | dict[str, Any], columns: int, asked: Quantization) -> Advice:
    if isinstance(advice, bool):
        return advice
    if "fallback_group_size" in advice:
        settings = {**asked, **advice}
        fallback = settings.pop("fallback_group_size")
        if columns % settings["group_size"] and fallback and columns % fallback == 0:
            settings["group_size"] = fallback
        return settings
    # Upstream hears no advice on rows that the group asked for does not divide, and leaves them unquantized.
    return True if columns % asked["group_size"] else advice
