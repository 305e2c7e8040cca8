"""Recipes, and the output folders that each one stands for. Nothing here opens a source."""

import glob
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from convlib.errors import ConvlibError, unknown
from convlib.files import LocalFile
from convlib.sources.location import Location
from convlib.tasks.keys import Given, Settings, declared, read_keys
from convlib.tasks.plugins import find_target
from convlib.tasks.target import Target

RECIPES = "recipes.toml"
MAX_RECIPES_BYTES = 1 << 20
# In bytes. It leaves room for the variant in the name of a folder.
LONGEST_STEM = 230
VARIANT = "{variant}"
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
    recipe: str
    """Empty on a command line, as `recipe_file` is None."""
    recipe_file: Path | None
    bases: Mapping[str, Path]
    """Where the relative paths of each key start."""
    family: Path
    """The folder, with {variant} where its variants' folders differ."""

    @property
    def input_paths(self) -> list[Path]:
        """The local files and folders that its keys name."""
        values = [*inputs_of(self.settings).values(), *inputs_of(self.options).values()]
        items = (item for value in values for item in (value if isinstance(value, tuple) else [value]))
        paths = (item.path if isinstance(item, Location) else item for item in items)
        return [path for path in paths if path]

    def folders_like_it(self) -> list[Path]:
        """Where its other variants would be, built earlier or not."""
        pattern = glob.escape(str(self.family)).replace(VARIANT, "*")
        found = map(Path, sorted(glob.glob(pattern)))
        return [folder for folder in found if folder != self.folder]


@dataclass(frozen=True)
class Recipe:
    name: str
    keys: Mapping[str, Given]
    base: Path
    """Outputs go to out/ in this folder, unless `output` is set."""
    file: Path | None = None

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
        stem = self.name or _stem(settings.source)
        family = settings.output or self.base / "out" / f"{stem}-{VARIANT}"
        bases = {key: given.base for key, given in self.keys.items()}
        variants = []
        for label, options in target.variants(read_keys(target.options, self.keys)).items():
            ending = label if label or self.name else target_name.split(":")[-1]
            name = f"{stem}-{ending}" if ending else stem
            folder = Path(str(family).replace(VARIANT, label)) if settings.output else self.base / "out" / name
            variants.append(
                Variant(name, settings, target_name, target, options, folder, self.name, self.file, bases, family)
            )
        return variants

    def may_make(self, path: Path) -> bool:
        """Whether a path may lie in one of its outputs. This needs no target, and so imports none."""
        typed = self.keys.get("output")
        if typed and typed.value and isinstance(typed.value, str):
            patterns = [glob.escape(str(declared(Settings)["output"].read(typed).resolve())).replace(VARIANT, "*")]
        else:
            folder = glob.escape(str((self.base / "out").resolve() / self.name))
            patterns = [folder, f"{folder}-*"]
        return any(fnmatch(str(each), pattern) for each in (path, *path.parents) for pattern in patterns)


def inputs_of(keys: Struct) -> dict[str, Any]:
    """The keys that name a file or a model to read."""
    known = declared(type(keys)).values()
    return {
        key.name: getattr(keys, key.name)
        for key in known
        if key.plain_kind in (Path, Location) and key.name != "output"
    }


def _at_revision(settings: Settings) -> Settings:
    source = settings.source
    if not settings.revision or not source.repository:
        return settings
    if source.revision not in (None, settings.revision):
        raise ConvlibError(f"The source {source} and `revision` {settings.revision} disagree. Give one of them.")
    return msgspec.structs.replace(settings, source=replace(source, revision=settings.revision))


def _stem(source: Location) -> str:
    name = source.path.name if source.path else str(source.repository).partition("/")[2]
    file = source.path.name if source.path else (source.subfolder or "").rpartition("/")[2]
    if file.endswith(".gguf"):
        from convlib.formats.gguf.names import model_name

        name = model_name(file)
    stem = re.sub(r"[^\w.+-]+", "-", name.removesuffix(".safetensors"))
    return stem.encode()[:LONGEST_STEM].decode(errors="ignore") or "model"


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
    return {name: Recipe(name, given(table, path.parent), path.parent, path) for name, table in tables.items()}
