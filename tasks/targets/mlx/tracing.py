"""Asking the tracer's child process about a checkpoint, once for each config, set of headers and installed upstream."""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from threading import Thread
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from convlib.cache import remembered
from convlib.errors import ConvlibError, some
from convlib.files import stamp
from convlib.model.config import Config, setting, text_config
from convlib.tensor.base import Tensor
from convlib.tensor.dtypes import LONG_NAMES

PACKAGES = {"mlx-lm": "mlx_lm", "mlx-vlm": "mlx_vlm"}
INSTALL_VLM = "Run `pip install '.[vlm]'` in convlib's folder, or `pip install 'mlx-vlm<0.9'`"
OTHER_MEDIA = ("vision_config", "audio_config")
TIME_LIMIT = 300


class Step(NamedTuple):
    operation: str
    dtype: str
    shape: tuple[int, ...]
    inputs: tuple[int, ...]
    arguments: list[Any]


class Trace(Struct, frozen=True):
    steps: list[Step | None]
    """None for what only a `whole` step uses."""
    outputs: dict[str, int]
    """The step of each of the loaded model's parameters."""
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


class _Reply(Struct):
    loader: str = ""
    trace: Trace | None = None
    refusal: str = ""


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
    multimodal = any(config.get(key) for key in OTHER_MEDIA)
    wanted = [loader] if loader else ["mlx-vlm", "mlx-lm"] if multimodal else ["mlx-lm", "mlx-vlm"]
    text_alone = "" if loader else ", or set loader = mlx-lm to convert its language model alone"
    if wanted[0] == "mlx-vlm" and "mlx-vlm" not in installed:
        raise ConvlibError(f"{architecture} needs mlx-vlm. {INSTALL_VLM}{text_alone}.")
    loaders = [name for name in wanted if name in installed]
    headers = {name: (tensor.shape, LONG_NAMES[tensor.dtype]) for name, tensor in sorted(tensors.items())}
    request = json.dumps(
        {"config": config, "tensors": headers, "loaders": loaders, "preset": preset, "settings": settings}
    )

    def ask() -> bytes:
        # Refusals are raised from here so as not to be remembered: installing a package can mend one.
        text = _run_child(request, architecture)
        reply = msgspec.json.decode(text, type=_Reply)
        if reply.refusal:
            raise ConvlibError(f"{reply.loader} cannot load this {architecture}: {reply.refusal}.")
        if not reply.trace:
            remedy = "Check model_type in config.json" if loaders == wanted else f"mlx-vlm may. {INSTALL_VLM}"
            knows = f"Neither {' nor '.join(loaders)} knows" if len(loaders) > 1 else f"{some(loaders)} does not know"
            raise ConvlibError(f"{knows} the architecture {architecture!r}. {remedy}.")
        return text

    reply = msgspec.json.decode(remembered("traces", (request, installed), ask), type=_Reply)
    assert reply.trace
    return reply.loader, reply.trace


def _check(config: Config, tensors: Mapping[str, Tensor]) -> None:
    if config.get("model_file"):
        raise ConvlibError("config.json names a model_file, and convlib runs no code from a source. Remove the key.")
    if unreadable := [name for name, tensor in tensors.items() if tensor.dtype.startswith(("F8", "F64"))]:
        kind = LONG_NAMES[tensors[unreadable[0]].dtype]
        raise ConvlibError(f"MLX loads no {kind} weights: {some(unreadable)}. Use a BF16, F16 or F32 checkpoint.")
    layers = text_config(config).get("num_hidden_layers")
    if isinstance(layers, int) and layers > len(tensors):
        raise ConvlibError(f"config.json has {layers:,} layers for {len(tensors):,} tensors. Use the model's own.")


def _installed() -> dict[str, Sequence[Any]]:
    """What moves when the code behind a trace is replaced. Reading versions would cost more than the whole look-up."""
    found: dict[str, Sequence[Any]] = {}
    for name, module in {**PACKAGES, "mlx": "mlx.core", "tracer": "convlib.tracer"}.items():
        if (spec := find_spec(module)) and spec.origin:
            files = sorted(Path(spec.origin).parent.glob("*.py")) if name == "tracer" else [spec.origin]
            found[name] = [stamp(os.stat(file)) for file in files]
    return found


def _run_child(request: str, architecture: str) -> bytes:
    import subprocess

    # The kernels' loader takes 30 ms to import, and this process would only be waiting.
    Thread(target=import_module, args=["llvmlite.binding"]).start()
    # -P keeps the working folder, which may be a model's with code in it, off the import path.
    command = [sys.executable, "-P", "-m", "convlib.tracer"]
    try:
        child = subprocess.run(command, input=request.encode(), capture_output=True, timeout=TIME_LIMIT)
    except subprocess.TimeoutExpired:
        raise ConvlibError(f"Building an empty {architecture} took {TIME_LIMIT} s. Check its config.json.") from None
    if child.returncode:
        reason = child.stderr.decode(errors="replace").strip().rpartition("\n")[2] or f"status {child.returncode}"
        raise ConvlibError(f"MLX stopped while planning {architecture} ({reason}). Check that `import mlx.nn` works.")
    return child.stdout
