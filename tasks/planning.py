"""From a variant to its Plan: open the source, decode it, merge the adapters, and ask the target."""

import contextlib
import json
import os
from dataclasses import replace
from pathlib import Path

from convlib.artifact import Plan, json_bytes
from convlib.engine import guards, provenance
from convlib.engine.receipts import STATE
from convlib.errors import ConvlibError
from convlib.model import Model, Origin
from convlib.passes.decode import unpack
from convlib.passes.tying import settle_tying
from convlib.sources.location import Location, open_model
from convlib.steps.awaiting import guessed, settled
from convlib.tasks.keys import Settings, declared, written_keys
from convlib.tasks.plugins import installed
from convlib.tasks.recipes import Recipe, Variant, given
from convlib.tasks.target import Target

LOCAL_RECIPE = f"{STATE}/recipe.json"


class Planner:
    """Variants with the same source and adapters get the same Model, so they can share its reads."""

    def __init__(self, *, waits: bool = False, guess: Model | None = None) -> None:
        """Only a build waits for its source. `guess` stands in for a source that is still arriving."""
        self._waits, self._guess = waits, guess
        self._models: dict[object, Model] = {}

    def plan(self, variant: Variant) -> tuple[Model, Plan]:
        guards.check_apart(variant.folder, [place.path for place in _locations(variant) if place.path])
        model = self.model(variant.settings, variant.target)
        stored = [model, *model.adapters]
        files = [file for each in stored for file in (*each.weight_files, *each.files.values())]
        guards.check_apart(variant.folder, [file.local_path for file in files if file.local_path])
        return model, settled(variant.target.plan(model, variant.options))

    def model(self, settings: Settings, target: Target) -> Model:
        merges = target.merges_adapters
        key = (settings.source, settings.revision, settings.adapters, settings.wait, settings.stream, type(target))
        if key not in self._models:
            wait = settings.wait and self._waits
            model = self._guess or open_model(settings.source, wait=wait, stream=settings.stream)
            as_stored = getattr(model, "gguf", None) and target.takes_gguf and not settings.adapters
            model = model if as_stored else unpack(model)
            if merges and not as_stored:
                model = guessed(settle_tying(model)) if self._guess else settled(settle_tying(model))
            if settings.revision and not model.origin.revision:
                model = replace(model, origin=replace(model.origin, revision=settings.revision))
            if not merges:
                model = replace(model, adapters=tuple(open_model(adapter) for adapter in settings.adapters))
            elif settings.adapters:
                from convlib.passes.adapters import merge_adapters

                model = merge_adapters(model, [open_model(adapter) for adapter in settings.adapters])
            self._models[key] = model
        return self._models[key]


def _locations(variant: Variant) -> list[Location]:
    own = [getattr(variant.options, name, None) for name in declared(variant.target.options)]
    return [variant.settings.source, *variant.settings.adapters, *(each for each in own if isinstance(each, Location))]


def public_recipe(variant: Variant, model: Model) -> provenance.Recipe:
    """What conversion.json says of the recipe."""
    source, *adapters = (
        provenance.Source(each.origin.name, each.origin.revision, each.origin.on_hub)
        for each in (model, *model.adapters)
    )
    keys = written_keys(variant.options, lambda path: path.name)
    return provenance.Recipe(variant.target_name, source, tuple(adapters), keys)


def save_local_recipe(variant: Variant, model: Model) -> None:
    """Note where the source lay, for `verify`. Paths are relative, so they survive a move of the whole project."""

    def relative(path: Path) -> str:
        return os.path.relpath(path.resolve(), variant.folder.resolve())

    settings = written_keys(variant.settings, relative)
    keys = {name: settings[name] for name in ("source", "adapters") if name in settings}
    if variant.settings.source.repository:
        keys["source"] = str(replace(variant.settings.source, revision=model.origin.revision))
    text, path = json_bytes(keys | written_keys(variant.options, relative)), variant.folder / LOCAL_RECIPE
    with contextlib.suppress(OSError):
        if not path.is_file() or path.read_bytes() != text:
            path.write_bytes(text)


def replan(output: Path, source: str | None = None) -> tuple[Model, Plan] | None:
    """The Model and the Plan that made a folder, or None if its source is not on this machine.

    A folder may come from anyone, so it cannot start a download or name a file of code to run.
    """
    recipe = provenance.read_provenance(output).recipe
    if recipe.target not in installed():
        if source:
            raise ConvlibError(f"The target {recipe.target} is not installed, so the source cannot be compared.")
        return None
    names = {"source": _hub_id(recipe.source), "adapters": [_hub_id(adapter) for adapter in recipe.adapters]}
    keys = given(recipe.keys | names, Path.cwd())
    with contextlib.suppress(OSError, ValueError, AttributeError):
        keys = given(json.loads((output / LOCAL_RECIPE).read_bytes()), output.resolve())
    keys |= given(
        {"target": recipe.target, "output": output.absolute(), **({"source": source} if source else {})}, Path.cwd()
    )
    try:
        variant = Recipe("verify", keys, output).variants()[0]
        model = Planner().model(variant.settings, variant.target)
    except ConvlibError:
        if source:
            raise
        return None
    if not source and not all(file.at_hand for file in model.weight_files):
        return None
    # Outputs name their source, which may have been renamed since.
    model = replace(model, origin=Origin(recipe.source.name, recipe.source.revision, recipe.source.on_hub))
    return model, settled(variant.target.plan(model, variant.options))


def _hub_id(source: provenance.Source) -> str:
    return f"{source.name}@{source.revision}" if source.on_hub and source.revision else source.name
