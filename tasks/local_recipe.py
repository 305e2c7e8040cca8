"""The record of where an output's inputs lay. It stays in `.convlib/`, since it holds local paths."""

import contextlib
import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from convlib.artifact import json_bytes
from convlib.engine.receipts import STATE
from convlib.model import Model
from convlib.tasks.keys import written_keys
from convlib.tasks.recipes import Variant

LOCAL_RECIPE = "recipe.json"


def save_local_recipe(variant: Variant, model: Model) -> None:
    """For `verify`. Paths are relative, so they survive a move of the whole project."""

    def relative(path: Path) -> str:
        return relative_to_output(path, variant.folder)

    settings = written_keys(variant.settings, relative)
    keys = {name: settings[name] for name in ("source", "adapters") if name in settings}
    if variant.settings.source.repository:
        keys["source"] = str(replace(variant.settings.source, revision=model.origin.revision))
    save_state(variant.folder, LOCAL_RECIPE, keys | written_keys(variant.options, relative))


def relative_to_output(path: Path, folder: Path) -> str:
    return os.path.relpath(path.resolve(), folder.resolve())


def save_state(folder: Path, name: str, value: dict[str, Any]) -> None:
    if read_state(folder, name) != value:
        draft = folder / STATE / f"draft-{name}"
        draft.write_bytes(json_bytes(value))
        draft.replace(folder / STATE / name)


def read_state(folder: Path, name: str) -> dict[str, Any] | None:
    with contextlib.suppress(OSError, ValueError, RecursionError):
        value = json.loads((folder / STATE / name).read_bytes())
        if isinstance(value, dict):
            return value
    return None
