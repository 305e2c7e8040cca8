"""Recognising MLX's quantized modules: U32 codes in `weight`, beside `scales` and, when affine, `biases`.

Shapes give only the product of bits and group size. That settles the modes with U8 scales; affine needs the config.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from convlib.model import Model
from convlib.model.config import text_config
from convlib.sources.quantized.declared import Declared
from convlib.sources.quantized.schemes import MLX, PackedWeight, Scheme, Tensors, describe
from convlib.tensor.dtypes import FLOATS

FLOAT_MODES = [Scheme(MLX, "mxfp4", 4, 32), Scheme(MLX, "nvfp4", 4, 16), Scheme(MLX, "mxfp8", 8, 32)]
# The commonest first, as the guess for a model that says nothing.
AFFINE = [Scheme(MLX, "affine", bits, group) for group in (64, 32, 128) for bits in (4, 8, 6, 5, 3, 2)]
DEFAULTS = {scheme.mode: scheme for scheme in (AFFINE[0], *FLOAT_MODES)}
# transformers' methods whose checkpoints may be in MLX's layout, with no settings of their own.
IMPLIED = {"mxfp4": {"mode": "mxfp4"}, "mxfp8": {"mode": "mxfp8"}}


def mlx_weights(model: Model, stated: Declared) -> Iterator[PackedWeight]:
    tensors = model.tensors
    names = [name for name, tensor in tensors.items() if tensor.dtype == "U32" and f".{name}".endswith(".weight")]
    fitting = {name: _fitting(tensors, name.removesuffix("weight")) for name in names}
    if not fitting:
        return
    settings = stated.settings if stated.method == "mlx" else IMPLIED.get(str(stated.method), {})
    default = _scheme(settings) if settings else None
    # A default that describes no module is a wrong config. One that misses a few leaves them to their shapes.
    default_is_sound = any(default in schemes for schemes in fitting.values())
    widths = _widths(model)
    for name, schemes in fitting.items():
        prefix = name.removesuffix("weight")
        parts = tuple(prefix + part for part in ("weight", "scales", "biases") if prefix + part in tensors)
        entry = settings.get(prefix[:-1], True)
        said = default if entry is True else _scheme(entry) if isinstance(entry, dict) else None
        plausible = [scheme for scheme in schemes if _columns(tensors, name, scheme) in widths] or schemes
        problem = None
        if not schemes:
            scheme, problem = said or AFFINE[0], _misfit(tensors, prefix, parts, said)
        elif said in schemes:
            scheme = said
        else:
            scheme = plausible[0]
            certain = len(schemes) == 1 if not settings else len(plausible) == 1 and default_is_sound
            if entry is not True or not certain:
                problem = _contradiction(prefix[:-1], plausible, said, stated.file)
        yield PackedWeight(name, scheme, _shape(tensors, name, scheme), parts, problem=problem)


def _scheme(settings: Mapping[str, Any]) -> Scheme:
    """An entry with no mode is affine, whatever the top level's mode."""
    mode = str(settings.get("mode") or "affine")
    default = DEFAULTS.get(mode, AFFINE[0])
    bits, group_size = settings.get("bits") or default.bits, settings.get("group_size") or default.group_size
    return Scheme(MLX, mode, _count(bits), _count(group_size))


def _count(value: Any) -> int | None:
    return value if type(value) is int and value > 0 else None


def _fitting(tensors: Tensors, prefix: str) -> list[Scheme]:
    """Every scheme that would give the module's shapes and types."""
    codes, scales, biases = (tensors.get(prefix + part) for part in ("weight", "scales", "biases"))
    if not codes or not scales or len(codes.shape) < 2 or codes.shape[:-1] != scales.shape[:-1]:
        return []
    if biases:
        schemes = AFFINE if describe(biases) == describe(scales) and scales.dtype in FLOATS else []
    else:
        schemes = FLOAT_MODES if scales.dtype == "U8" else []
    return [s for s in schemes if (s.bits or 0) * (s.group_size or 0) * scales.shape[-1] == 32 * codes.shape[-1]]


def _columns(tensors: Tensors, name: str, scheme: Scheme) -> int:
    return (tensors[name].shape or (1,))[-1] * 32 // (scheme.bits or 32)


def _shape(tensors: Tensors, name: str, scheme: Scheme) -> tuple[int, ...]:
    return (*tensors[name].shape[:-1], _columns(tensors, name, scheme))


def _widths(model: Model) -> set[int]:
    """The lengths that a row is likely to have: what some other tensor puts out, or a size in the config."""
    outputs = {tensor.shape[-2:][0] for tensor in model.tensors.values() if tensor.shape}
    return outputs | {value for key, value in text_config(model.config).items() if "_size" in key and _count(value)}


def _misfit(tensors: Tensors, prefix: str, parts: tuple[str, ...], said: Scheme | None) -> str:
    scales = tensors.get(f"{prefix}scales")
    if not scales or (scales.dtype in FLOATS and f"{prefix}biases" not in tensors):
        absent = prefix + ("biases" if scales else "scales")
        return f"{prefix}weight holds MLX codes, but {absent} is missing. Download the whole model again."
    found = ", ".join(f"{name.removeprefix(prefix)} {describe(tensors[name])}" for name in parts)
    claim = f" (declared as {said})" if said else ""
    return f"{prefix[:-1]} has {found}, which fit no MLX mode that convlib reads{claim}. Use the original weights."


def _contradiction(module: str, schemes: list[Scheme], said: Scheme | None, file: str) -> str:
    found = " or ".join(f"{scheme.mode} {scheme.bits}-bit in groups of {scheme.group_size}" for scheme in schemes)
    claim = f"says {said}" if said else "gives it no bits and group_size"
    return f"{module} is stored as MLX {found}, but {file} {claim}. Use the {file} that came with the weights."
