"""Planning a finished output again, from what its folder records, so that `verify` can compare the two."""

import json
from dataclasses import replace
from pathlib import Path

from convlib.engine import provenance
from convlib.errors import ConvlibError
from convlib.model import Model, Origin
from convlib.steps import settled
from convlib.steps.awaiting import guessed
from convlib.tasks.local_recipe import LOCAL_RECIPE, read_state
from convlib.tasks.planning import Planned, Planner
from convlib.tasks.plugins import installed
from convlib.tasks.recipes import Recipe, given
from convlib.tracer.checkouts import trusted_checkout


def replan(output: Path, source: str | None = None) -> Planned | None:
    """The Model and the Plan that made a folder, or None if its source is not on this machine.

    A folder may come from anyone, so it cannot start a download or name a file of code to run.
    """
    recipe = provenance.read_provenance(output).recipe
    if recipe.target not in installed():
        if source:
            raise ConvlibError(f"The target {recipe.target} is not installed, so the source cannot be compared.")
        return None
    if local := read_state(output, LOCAL_RECIPE):
        keys = given(local, output.resolve())
    else:
        names = {"source": _hub_id(recipe.source), "adapters": [_hub_id(adapter) for adapter in recipe.adapters]}
        keys = given(recipe.keys | names, Path.cwd())
    converter = _recorded_converter(output)
    keys.pop("converter", None)
    if converter:
        keys |= given({"converter": trusted_checkout(converter)}, Path.cwd())
    elif recipe.target == "gguf":
        # A converter that was installed since would add a projector.
        keys |= given({"mmproj": False}, Path.cwd())
    keys |= given({"target": recipe.target, "output": output.absolute(), "stream": True}, Path.cwd())
    keys |= given({"source": source} if source else {}, Path.cwd())
    try:
        variant = Recipe("verify", keys, output).variants()[0]
        pending = Planner().model(variant)
        likely = guessed(pending)
    except ConvlibError:
        if source:
            raise
        return None
    assert isinstance(likely, Model)
    _check_contents(likely)
    if not source and not all(file.at_hand for file in likely.weight_files):
        return None
    # Outputs name their source, which may have been renamed since.
    model = replace(settled(pending), origin=Origin(recipe.source.name, recipe.source.revision, recipe.source.on_hub))
    try:
        plan = settled(variant.target.plan(model, variant.options))
        if converter and plan.provenance.get("converter") != converter:
            raise ConvlibError(f"{output} was made by a llama.cpp converter that no build here has used.")
    except ConvlibError:
        if source or not converter:
            raise
        return None
    return Planned(model, plan)


def _recorded_converter(output: Path) -> str | None:
    """The digest of the code of llama.cpp's converter, if that was traced."""
    digest = json.loads((output / provenance.PROVENANCE).read_text("utf-8-sig")).get("converter")
    return digest if isinstance(digest, str) else None


def _check_contents(model: Model) -> None:
    """Look at every file before raising, so that one build mends them all."""
    faults = []
    for file in (file for stored in (model, *model.adapters) for file in stored.weight_files):
        try:
            file.check_content()
        except ConvlibError as fault:
            faults.append(fault)
    if faults:
        raise faults[0]


def _hub_id(source: provenance.Source) -> str:
    return f"{source.name}@{source.revision}" if source.on_hub and source.revision else source.name
