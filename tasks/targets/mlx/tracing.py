"""Asking the tracer's child process about a checkpoint, once for each config, set of headers and installed upstream."""

import json
from collections.abc import Mapping, Sequence
from importlib import import_module
from importlib.util import find_spec
from threading import Thread
from typing import Any

import msgspec
from msgspec import Struct
from xxhash import xxh3_128_hexdigest

from convlib.errors import ConvlibError, some
from convlib.model.config import Config, setting, text_config
from convlib.model.names import expert_stacks
from convlib.tensor.base import Shape, Tensor
from convlib.tensor.dtypes import LONG_NAMES
from convlib.tensor.layout import stack
from convlib.tracer.children import ChildFailed, ChildTimedOut, recall_reply, remember_reply, run_child
from convlib.tracer.replaying import Operation

PACKAGES = {"mlx-lm": "mlx_lm", "mlx-vlm": "mlx_vlm"}
INSTALL_VLM = "Run `pip install '.[vlm]'` in convlib's folder, or `pip install 'mlx-vlm<0.9'`"
OTHER_MEDIA = ("vision_config", "audio_config")
TIME_LIMIT = 300


class Trace(Struct, frozen=True):
    operations: list[Operation]
    outputs: dict[str, int]
    """The operation or source that gives each of the loaded model's parameters."""
    unused: list[str]
    """The sources that the loader drops."""
    advice: dict[str, bool | dict[str, Any]]
    """For each module that can be quantized."""
    wants_settings: bool
    """The advice depends on the bits, group size and mode that are asked for."""
    unusual: list[str]
    """Modules that quantize themselves into something other than codes, scales and biases."""
    uncast: list[str]
    """Parameters that keep their type under `dtype`."""
    dtype: str
    """What the converter would cast to, if it is the name of a float type."""
    mlx: str
    stacks: list[tuple[str, str, int]] = []
    """The experts that are one source, named `BEFORE*AFTER`: the text around their number, and how many there are."""


class _Reply(Struct):
    loader: str = ""
    trace: Trace | None = None
    refusal: str = ""
    files: list[str] = []
    """The code that the child ran."""


def first_loader(config: Config) -> str:
    """The one that is asked first, unless the user names one."""
    return "mlx-vlm" if any(config.get(key) for key in OTHER_MEDIA) else "mlx-lm"


def trace(
    config: Config,
    tensors: Mapping[str, Tensor],
    loader: str | None,
    preset: str | None = None,
    settings: Mapping[str, Any] | None = None,
) -> tuple[str, Trace]:
    """The loader that took the checkpoint, and what it did."""
    _check(config, tensors)
    architecture, installed = setting(config, "model_type", str), _installed()
    wanted = [loader] if loader else list(dict.fromkeys([first_loader(config), "mlx-lm", "mlx-vlm"]))
    text_alone = "" if loader else ", or set loader = mlx-lm to convert its language model alone"
    if wanted[0] == "mlx-vlm" and "mlx-vlm" not in installed:
        raise ConvlibError(f"{architecture} needs mlx-vlm. {INSTALL_VLM}{text_alone}.")
    loaders = [name for name in wanted if name in installed]
    request = _request(tensors, config=config, loaders=loaders, preset=preset, settings=settings)
    key = (xxh3_128_hexdigest(request), installed)
    reply = recall_reply(key, _Reply)
    if reply is None:
        text = _run_child(request, architecture)
        reply = msgspec.json.decode(text, type=_Reply)
        # Refusals are not remembered: installing a package can mend one.
        if reply.trace:
            remember_reply(key, text, reply.files)
    if reply.refusal:
        raise ConvlibError(f"{reply.loader} cannot load this {architecture}: {reply.refusal}.")
    if not reply.trace:
        remedy = "Check model_type in config.json" if loaders == wanted else f"mlx-vlm may. {INSTALL_VLM}"
        knows = f"Neither {' nor '.join(loaders)} knows" if len(loaders) > 1 else f"{some(loaders)} does not know"
        raise ConvlibError(f"{knows} the architecture {architecture!r}. {remedy}.")
    return reply.loader, reply.trace


def _request(tensors: Mapping[str, Tensor], **rest: Any) -> bytes:
    """Each source's shape and type is the number of one of a few kinds. Experts that are alike are one source."""
    sources = {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
    stacks = []
    for (before, after), members in expert_stacks(tensors).items():
        (shape, dtype), *others = {sources[name] for name in members}
        if not others:
            stacks.append((before, after, len(members)))
            sources[f"{before}*{after}"] = (len(members), *shape), dtype
            for name in members:
                del sources[name]
    kinds: dict[tuple[Shape, str], int] = {}
    numbers = {name: kinds.setdefault(sources[name], len(kinds)) for name in sorted(sources)}
    described = [(shape, LONG_NAMES[dtype]) for shape, dtype in kinds]
    return json.dumps({**rest, "kinds": described, "tensors": numbers, "stacks": sorted(stacks)}).encode()


def in_traced_order(tensors: Mapping[str, Tensor], stacks: Sequence[tuple[str, str, int]]) -> list[Tensor]:
    """The sources as the trace has them."""
    sources = dict(tensors)
    for before, after, count in stacks:
        sources[f"{before}*{after}"] = stack([sources.pop(f"{before}{number}{after}") for number in range(count)])
    return [sources[name] for name in sorted(sources)]


def _check(config: Config, tensors: Mapping[str, Tensor]) -> None:
    if config.get("model_file"):
        raise ConvlibError("config.json names a model_file, and convlib runs no code from a source. Remove the key.")
    if unreadable := [name for name, tensor in tensors.items() if tensor.dtype.startswith(("F8", "F64"))]:
        kind = LONG_NAMES[tensors[unreadable[0]].dtype]
        raise ConvlibError(f"MLX loads no {kind} weights: {some(unreadable)}. Use a BF16, F16 or F32 checkpoint.")
    layers = text_config(config).get("num_hidden_layers")
    if isinstance(layers, int) and layers > len(tensors):
        raise ConvlibError(f"config.json has {layers:,} layers for {len(tensors):,} tensors. Use the model's own.")


def _installed() -> dict[str, str]:
    """Where each package lies, so that environments which share a cache keep their traces apart."""
    specs = {name: find_spec(module) for name, module in {**PACKAGES, "tracer": "convlib.tracer"}.items()}
    return {name: spec.origin for name, spec in specs.items() if spec and spec.origin}


def _run_child(request: bytes, architecture: str) -> bytes:
    # The kernels' loader takes 30 ms to import, and this process would only be waiting.
    Thread(target=import_module, args=["llvmlite.binding"]).start()
    try:
        return run_child("convlib.tracer", request, TIME_LIMIT)
    except ChildTimedOut:
        raise ConvlibError(f"Building an empty {architecture} took {TIME_LIMIT} s. Check its config.json.") from None
    except ChildFailed as reason:
        raise ConvlibError(
            f"MLX stopped while planning {architecture} ({reason}). Check that `import mlx.nn` works."
        ) from None
