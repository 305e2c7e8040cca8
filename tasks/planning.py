"""From a variant to its Plan: open the source, decode it, merge the adapters, and ask the target."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from convlib.artifact import Plan
from convlib.engine import guards, provenance
from convlib.engine.memory import needs_cap
from convlib.model import Model
from convlib.passes.decode import unpack
from convlib.passes.tokenizer import check_tokenizer
from convlib.passes.tying import settle_tying
from convlib.sources.listing import legible
from convlib.sources.location import open_adapter, open_model
from convlib.steps import Awaiting, after
from convlib.tasks.keys import Settings, written_keys
from convlib.tasks.recipes import Variant

PendingModel = Model | Awaiting[Model]


class Planned(NamedTuple):
    model: Model
    plan: Plan

    @property
    def source_paths(self) -> list[Path]:
        stored = (self.model, *self.model.adapters)
        files = (file for each in stored for file in (*each.weight_files, *each.files.values()))
        return [file.local_path for file in files if file.local_path]


class Planner:
    """Variants with the same source and adapters get the same Model, so they can share its reads."""

    def __init__(self, *, waits: bool = False) -> None:
        """Only a build waits for its source."""
        self._waits = waits
        self._models: dict[Hashable, PendingModel] = {}

    def plan(self, variant: Variant) -> Planned | Awaiting[Planned]:
        return after(self.model(variant), partial(_planned, variant))

    def model(self, variant: Variant) -> PendingModel:
        settings, target = variant.settings, variant.target
        source = (settings.source, settings.revision, settings.wait, settings.stream)

        def prepared(stored: Model) -> PendingModel:
            if stored.gguf and target.takes_gguf and not settings.adapters:
                return stored
            key = (id(stored), settings.adapters, target.merges_adapters)
            return self._once(key, partial(_prepared, stored, settings, target.merges_adapters))

        return after(self._once(source, partial(self._open, settings)), prepared)

    def _open(self, settings: Settings) -> PendingModel:
        def with_revision(model: Model) -> Model:
            return replace(model, origin=replace(model.origin, revision=model.origin.revision or settings.revision))

        if settings.wait and settings.source.path and self._waits:
            from convlib.sources.waiting import await_model

            return after(await_model(settings.source.path), with_revision)
        return with_revision(open_model(settings.source, stream=settings.stream))

    def _once(self, key: Hashable, make: Callable[[], PendingModel]) -> PendingModel:
        if key not in self._models:
            self._models[key] = _shared(make())
        return self._models[key]


def _shared(model: PendingModel) -> PendingModel:
    """The same, but every variant that goes on from it gets one and the same Model."""
    if not isinstance(model, Awaiting):
        return model

    def guess() -> PendingModel | None:
        likely = model.guess()
        return likely and _shared(likely)

    return Awaiting(model.steps, cache(lambda: _shared(model.then())), cache(guess))


def _prepared(stored: Model, settings: Settings, merges: bool) -> PendingModel:
    model = unpack(stored)
    check_tokenizer(model.files, "Use the tokenizer of the model that this was trained from.")
    adapters = tuple(open_adapter(adapter) for adapter in settings.adapters)
    if not merges:
        return replace(model, adapters=adapters)
    if not adapters:
        return settle_tying(model)
    from convlib.passes.adapters import merge_adapters

    return after(settle_tying(model), lambda settled: merge_adapters(settled, adapters))


def _planned(variant: Variant, model: Model) -> Planned | Awaiting[Planned]:
    def with_checks(plan: Plan) -> Planned:
        if model.adapters and variant.target.merges_adapters:
            from convlib.passes.adapters.survival import survival_steps

            checks = survival_steps(model, plan, variant.settings.accept_adapter_loss)
            plan = replace(plan, steps=[*checks, *plan.steps])
        planned = Planned(model, plan)
        guards.check_apart(
            variant.folder, [] if plan.may_join_source else [*variant.input_paths, *planned.source_paths]
        )
        return planned

    # Nobody asked for the default cap, so planning may pass it.
    if "memory" in variant.bases:
        needed = variant.target.planning_memory(model, variant.options)
        if needed > variant.settings.memory:
            raise needs_cap(f"Planning {variant.name} needs more memory", needed)
    return after(variant.target.plan(model, variant.options), with_checks)


def public_recipe(variant: Variant, model: Model) -> provenance.Recipe:
    """What conversion.json says of the recipe."""
    origins = (each.origin for each in (model, *model.adapters))
    source, *adapters = (provenance.Source(origin.name, origin.revision, origin.on_hub) for origin in origins)
    keys = written_keys(variant.options, lambda path: legible(path.name))
    return provenance.Recipe(variant.target_name, source, tuple(adapters), keys)
