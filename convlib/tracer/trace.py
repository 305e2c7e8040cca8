"""Answering one request: run a loader on stand-ins for the weights, and record what it does to them."""

import json
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from convlib.tracer import Refusal
from convlib.tracer.compute import mlx_type
from convlib.tracer.graph import MLX_VERSION, Arrays, record
from convlib.tracer.imports import StandInUsed, imported_files
from convlib.tracer.loaders import LOADERS, Loader
from convlib.tracer.modules import check_fit, survey
from convlib.tracer.stacks import Stack, on_stacks


def answer(request: dict[str, Any]) -> dict[str, Any]:
    """The trace by the first of the request's loaders that knows the architecture, its refusal, or nothing."""
    _patch_mlx()
    for name in request["loaders"]:
        try:
            loader = LOADERS[name]()
            if _knows(loader, request["config"]):
                return {"loader": name, "trace": _trace(loader, request), "files": imported_files()}
        except Refusal as refusal:
            return {"loader": name, "refusal": str(refusal)}
        except StandInUsed as used:
            reason = f"its loader needs {used}, which convlib does not run. Convert it with {name}'s own converter"
            return {"loader": name, "refusal": reason}
        except (Exception, SystemExit) as error:
            reason = f"{type(error).__name__}: {' '.join(str(error).split()):.300}"
            return {"loader": name, "refusal": f"its loader fails ({reason}). Check config.json and the tensors' names"}
    return {}


def _knows(loader: Loader, config: dict[str, Any]) -> bool:
    try:
        loader.find(config)
    except ValueError:
        return False
    return True


def _patch_mlx() -> None:
    load_weights = nn.Module.load_weights

    def checked(model: nn.Module, weights: Any, strict: bool = True) -> nn.Module:
        if strict:
            check_fit(model, dict(weights))
        return load_weights(model, weights, strict)

    nn.Module.load_weights = checked  # type: ignore[assignment, method-assign]
    # Programs record their device, and the promised bytes are the CPU's.
    mx.set_default_device(mx.Device(mx.cpu))
    # Stand-ins cannot be evaluated, nor `contiguous` exported. Neither changes a value.
    vars(mx).update(eval=lambda *_: None, async_eval=lambda *_: None, contiguous=lambda array, *_, **__: array)


def _trace(loader: Loader, request: dict[str, Any]) -> dict[str, Any]:
    kinds = [mx.zeros(shape, mlx_type(dtype)) for shape, dtype in request["kinds"]]
    sources = {name: kinds[kind] for name, kind in request["tensors"].items()}
    stacks = [Stack(*each) for each in request["stacks"]]
    facts: dict[str, Any] = {"mlx": MLX_VERSION, "dtype": str(loader.stated_dtype(request["config"]))}
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "config.json").write_text(json.dumps(request["config"]))
        (folder / "model.safetensors").touch()

        def parameters(weights: Arrays) -> Arrays:
            vars(mx).update(load=lambda *_, **__: dict(weights))
            model = loader.load(folder)
            loaded = dict(tree_flatten(model.parameters()))
            casts = getattr(model, "cast_predicate", None)
            facts["uncast"] = [name for name in loaded if casts and not casts(name)]
            facts.update(survey(model, loader, request["preset"], request["settings"]))
            return loaded

        if stacks:
            with suppress(Exception):
                return _with_members(record(on_stacks(parameters, stacks), sources, folder), stacks) | facts
        for stack in stacks:
            sources |= dict.fromkeys(stack.members, sources.pop(stack.name)[0])
        return record(parameters, dict(sorted(sources.items())), folder) | facts


def _with_members(recorded: dict[str, Any], stacks: list[Stack]) -> dict[str, Any]:
    by_name = {stack.name: stack for stack in stacks}
    unused = [
        member for name in recorded["unused"] for member in (by_name[name].members if name in by_name else [name])
    ]
    return recorded | {"stacks": stacks, "unused": unused}
