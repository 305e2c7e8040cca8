"""Which variants a name such as `smollm`, `smollm-4bit` or `smollm-*` stands for."""

from collections.abc import Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from convlib.errors import ConvlibError, unknown
from convlib.tasks.keys import Given, Key, declared
from convlib.tasks.recipes import RECIPES, Recipe, Variant

RUN_KEYS = ("memory", "jobs", "scheduler", "check_disk")


class Catalogue:
    """Only recipes that a name could mean are read, so a fault in one holds up no other."""

    def __init__(self, recipes: Mapping[str, Recipe], overrides: Mapping[str, Given]) -> None:
        self.recipes = recipes
        self._overrides = overrides
        self._variants: dict[str, list[Variant]] = {}

    def variants(self, recipe: str) -> list[Variant]:
        if recipe not in self._variants:
            try:
                self._variants[recipe] = self.recipes[recipe].overridden(self._overrides).variants()
            except ConvlibError as error:
                raise ConvlibError(f"In the recipe {recipe}: {error}") from None
        return self._variants[recipe]

    def candidate_makers(self, path: Path) -> list[Variant]:
        """The variants whose outputs may hold a path. Of the overrides, only those that shape the run apply."""
        overrides = {key: value for key, value in self._overrides.items() if key in RUN_KEYS}
        plain = Catalogue(self.recipes, overrides)
        names = [name for name, recipe in self.recipes.items() if recipe.may_make(path.resolve())]
        return [variant for name in names for variant in plain.variants(name)]

    def select(self, name: str) -> list[Variant]:
        if not self.recipes:
            raise ConvlibError(f"{RECIPES} has no recipe yet. Add a [name] table with a `source`.")
        if name in self.recipes:
            return self.variants(name)
        if "*" in name:
            start = name.partition("*")[0]
            candidates = [recipe for recipe in self.recipes if recipe.startswith(start) or start.startswith(recipe)]
            found = [each for recipe in candidates for each in self.variants(recipe) if fnmatchcase(each.name, name)]
            if found:
                return found
        # The longest name first: `smollm-gguf-q8_0` is no variant of `smollm`.
        for recipe in sorted(
            (recipe for recipe in self.recipes if name.startswith(f"{recipe}-")), key=len, reverse=True
        ):
            if found := [each for each in self.variants(recipe) if each.name.lower() == name.lower()]:
                return found
        raise unknown("recipe or variant", name, self._names())

    def _names(self) -> list[str]:
        names = list(self.recipes)
        for recipe in self.recipes:
            with suppress(ConvlibError):
                names += [variant.name for variant in self.variants(recipe)]
        return names


def recipe_keys(recipes: Mapping[str, Recipe]) -> dict[str, Key]:
    """The keys of every target that the recipes use."""
    keys: dict[str, Key] = {}
    for recipe in recipes.values():
        with suppress(ConvlibError):
            keys |= declared(recipe.target()[1].options)
    return keys
