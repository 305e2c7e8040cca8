"""Recipes, and the output folders that each one stands for. Nothing here opens a source."""

import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from convlib.errors import ConvlibError, unknown
from convlib.files import LocalFile
from convlib.sources.location import Location
from convlib.tasks.keys import Given, Settings, declared, read_keys
from convlib.tasks.plugins import find_target
from convlib.tasks.target import Target

RECIPES = "recipes.toml"
MAX_RECIPES_BYTES = 1 << 20
NAME = re.compile(r"\w[\w.+-]*")


@dataclass(frozen=True, eq=False)
class Variant:
    """One output folder."""

    name: str
    settings: Settings
    target_name: str
    target: Target
    options: Any
    folder: Path


@dataclass(frozen=True)
class Recipe:
    name: str
    keys: Mapping[str, Given]
    base: Path
    """Outputs go to out/ in this folder, unless `output` is set."""

    def overridden(self, keys: Mapping[str, Given]) -> "Recipe":
        # A revision belongs to the source that it was written beside.
        kept = {name: value for name, value in self.keys.items() if name != "revision" or "source" not in keys}
        return replace(self, keys={**kept, **keys})

    def target(self) -> tuple[str, Target]:
        named = self.keys.get("target", Given("", self.base))
        return find_target(str(named.value or declared(Settings)["target"].default), named.base)

    def variants(self) -> list[Variant]:
        target_name, target = self.target()
        known = [*declared(Settings), *declared(target.options)]
        for key in self.keys:
            if key not in known:
                raise unknown(f"key for the {target_name} target:", key, known)
        settings = _at_revision(read_keys(Settings, self.keys))
        variants = []
        for label, options in target.variants(read_keys(target.options, self.keys)).items():
            words = [self.name, label] if self.name else [_stem(settings.source), label or target_name.split(":")[-1]]
            name = "-".join(filter(None, words))
            folder = (
                Path(str(settings.output).replace("{variant}", label)) if settings.output else self.base / "out" / name
            )
            variants.append(Variant(name, settings, target_name, target, options, folder))
        return variants


def _at_revision(settings: Settings) -> Settings:
    source = settings.source
    if not settings.revision or not source.repository:
        return settings
    if source.revision not in (None, settings.revision):
        raise ConvlibError(f"The source {source} and `revision` {settings.revision} disagree. Give one of them.")
    return msgspec.structs.replace(settings, source=replace(source, revision=settings.revision))


def _stem(source: Location) -> str:
    name = source.path.name.removesuffix(".safetensors") if source.path else str(source.repository).partition("/")[2]
    return re.sub(r"[^\w.+-]+", "-", name) or "model"


def given(keys: Mapping[str, Any], base: Path) -> dict[str, Given]:
    """Keys may be typed as their flags are, with dashes."""
    return {name.replace("-", "_"): Given(value, base) for name, value in keys.items()}


def read_recipes(path: Path) -> dict[str, Recipe]:
    if not path.is_file():
        raise ConvlibError(f"There is no {path.name} in {path.parent}. Write one, or use `convlib convert`.")
    file = LocalFile.open(path)
    if file.size > MAX_RECIPES_BYTES:
        raise ConvlibError(f"{path} has {file.size:,} bytes, and recipes may take 1 MiB.")
    try:
        tables = tomllib.loads(file.read_text())
    except (ValueError, RecursionError) as error:
        raise ConvlibError(f"{path} is not valid TOML: {error}.") from None
    for name, table in tables.items():
        if not isinstance(table, dict):
            raise ConvlibError(f"{path} has `{name}` outside any recipe. Put it under a [name] line.")
        if not NAME.fullmatch(name):
            raise ConvlibError(f"The recipe name {name!r} may hold only letters, digits and . _ + -")
        if table and "source" not in table and all(isinstance(value, dict) for value in table.values()):
            dotted = f"{name}.{next(iter(table))}"
            raise ConvlibError(f'In {path}, a recipe name with a dot needs quotes: write ["{dotted}"].')
    return {name: Recipe(name, given(table, path.parent), path.parent) for name, table in tables.items()}
