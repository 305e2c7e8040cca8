"""Recipes that read what another recipe, or a task of the user's, makes. The edges are found from paths alone."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import msgspec

from convlib.errors import ConvlibError
from convlib.sources.location import Location
from convlib.tasks.keys import Keys
from convlib.tasks.recipes import Variant, inputs_of
from convlib.tasks.selection import Catalogue


class Chains:
    def __init__(self, catalogue: Catalogue, targets: Mapping[Path, str] | None = None) -> None:
        """`targets` names the user's task that makes each path."""
        self.variants: dict[Variant, list[str]] = {}
        """All that are to be built, each with the tasks that make its inputs."""
        self._catalogue = catalogue
        self.targets = targets or {}
        self._by_name: dict[str, Variant] = {}

    def add(self, variants: Iterable[Variant]) -> None:
        """Add variants, and those that they read."""
        new = [variant for variant in dict.fromkeys(variants) if variant.name not in self._by_name]
        self._by_name |= {variant.name: variant for variant in new}
        for variant in new:
            local = self._with_local_inputs(variant)
            makers = [name for path in local.input_paths for name in self.makers(path)]
            own_name = f"convert:{variant.name}"
            self.variants[local] = [name for name in dict.fromkeys(makers) if name != own_name]

    def makers(self, path: Path) -> list[str]:
        """The tasks that make a path. A variant among them is added."""
        tasks = [task for target, task in self.targets.items() if _overlap(path, target)]
        return tasks + [f"convert:{variant.name}" for variant in self.recipe_makers(path)]

    def recipe_makers(self, path: Path) -> list[Variant]:
        makers = self._variants_around(path)
        for maker in makers:
            if self._by_name.get(maker.name, maker).folder != maker.folder:
                raise ConvlibError(
                    f"{path} is read as the output of {maker.name}, which is sent elsewhere. Build them one at a time."
                )
        self.add(makers)
        return makers

    def check_no_cycle(self, others: Mapping[str, Sequence[str]]) -> None:
        """`others` has what each of the user's tasks depends on."""
        needs = {f"convert:{variant.name}": makers for variant, makers in self.variants.items()}
        try:
            TopologicalSorter({**others, **needs}).prepare()
        except CycleError as error:
            cycle = " needs ".join(reversed(error.args[1]))
            raise ConvlibError(f"These tasks form a cycle: {cycle}. Give one of them another source.") from None

    def _variants_around(self, path: Path) -> list[Variant]:
        def around(variants: Iterable[Variant]) -> list[Variant]:
            return [variant for variant in variants if path.resolve().is_relative_to(variant.folder.resolve())]

        found = around(self._by_name.values()) or around(self._catalogue.candidate_makers(path))
        # A recipe's output may lie inside another's.
        return sorted(found, key=lambda variant: len(variant.folder.parts))[-1:]

    def _with_local_inputs(self, variant: Variant) -> Variant:
        """`out/base` looks like a Hub id until it has been built."""

        def localised(key: str, value: object) -> object:
            if isinstance(value, tuple):
                return tuple(localised(key, item) for item in value)
            if isinstance(value, Location) and value.repository:
                path = Path(os.path.abspath(variant.bases[key] / str(value)))
                if self._variants_around(path) or any(_overlap(path, target) for target in self.targets):
                    return Location(path)
            return value

        settings, options = _changed(variant.settings, localised), _changed(variant.options, localised)
        return replace(variant, settings=settings, options=options)


def _changed(keys: Keys, change: Callable[[str, object], object]) -> Keys:
    values = inputs_of(keys)
    changed = {key: new for key, value in values.items() if (new := change(key, value)) != value}
    return msgspec.structs.replace(keys, **changed) if changed else keys


def _overlap(path: Path, target: Path) -> bool:
    """A task may name a model's folder as its target, or one of the files in it."""
    return path.is_relative_to(target) or target.parent == path
