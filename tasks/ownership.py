"""Whose build a folder holds. A build replaces only its own earlier self: the same recipe, or source and target."""

import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from convlib.cache import cache_folder
from convlib.engine.output import Output, same_bytes
from convlib.engine.provenance import Recipe, read_provenance
from convlib.errors import ConvlibError
from convlib.sources.location import HUB_ID, Location
from convlib.steps.computation import RESULTS
from convlib.tasks.local_recipe import LOCAL_RECIPE, read_state, relative_to_output, save_state
from convlib.tasks.recipes import Variant

OWNER = "owner.json"
Spellings = list[str]
"""The names of one thing. A path has two, so that either the output or the whole project may move."""


class Owner(Struct, frozen=True):
    target: str
    source: Spellings
    adapters: list[Spellings]
    recipe: Spellings = []
    """The recipe's file and name, if it has them."""
    variant: str = ""
    files: list[str] = []
    results: list[str] = []
    """What its Steps left in the cache."""
    others: list["Owner"] = []
    """The builds whose files stayed beside its own."""

    def __str__(self) -> str:
        merged = "".join(f" with {adapter[-1]}" for adapter in self.adapters)
        return f"the {self.target} build of {self.source[-1]}{merged}"


class Claim(Struct, frozen=True):
    """A variant's right to its folder."""

    variant: Variant
    ours: Owner
    earlier: Owner | None
    published: Recipe | None
    """What conversion.json says, if it is all that there is, as in a download."""

    def may_stay(self, path: str) -> bool:
        """Whether a file that holds a variant whole outlasts this build. A recipe drops only its own, renamed."""
        owner = self._owner_of(path)
        return not (owner and _same(owner.recipe, self.ours.recipe) and owner.variant == self.ours.variant)

    def check(self, output: Output) -> None:
        """Refuse to replace another model. A source that has only moved replaces nothing."""
        for path, old in output.outgoing.items():
            owner = self._owner_of(path)
            if owner and (old.holds_weights or old.receipt.last) and not _is_earlier_self(owner, self.ours):
                self._refuse(str(owner))
        if self.published and self.published != output.recipe and (output.outgoing or output.siblings):
            self._refuse_published(self.published)

    def check_built(self, output: Output) -> None:
        """conversion.json names no path, so a build that it describes is ours only if the weights come out the same."""
        if not self.published:
            return
        new = {file.path: file.receipt() for file in output.files}
        for path, old in output.outgoing.items():
            if old.holds_weights and not (path in new and same_bytes(old.receipt, new[path])):
                self._refuse_published(self.published)

    def save(self, output: Output, results: Sequence[str]) -> None:
        # Siblings in a download stay nobody's.
        nobody = Owner(self.ours.target, ["a model from elsewhere"], [])
        others = [replace(self._owner_of(path) or nobody, files=[path], others=[]) for path in sorted(output.siblings)]
        owner = replace(self.ours, files=[file.path for file in output.files], results=list(results), others=others)
        save_state(output.folder, OWNER, msgspec.to_builtins(owner))

    def _owner_of(self, path: str) -> Owner | None:
        others = self.earlier.others if self.earlier else ()
        return next((other for other in others if path in other.files), self.earlier)

    def _refuse_published(self, recipe: Recipe) -> None:
        self._refuse(f"another {recipe.target} build, of {recipe.source.name}")

    def _refuse(self, theirs: str) -> None:
        if not self.variant.settings.force:
            raise ConvlibError(
                f"{self.variant.folder} holds {theirs}, which {self.ours} would replace. "
                "Choose another output, or set `force` to replace it."
            )


def claim(variant: Variant) -> Claim:
    folder, settings = variant.folder, variant.settings
    recipe = _spellings(Location(variant.recipe_file), folder) if variant.recipe_file else []
    ours = Owner(
        variant.target_name,
        _spellings(settings.source, folder),
        [_spellings(adapter, folder) for adapter in settings.adapters],
        [f"{file}:{variant.recipe}" for file in recipe],
        variant.name,
    )
    earlier = read_owner(folder)
    return Claim(variant, ours, earlier, None if earlier else _published(folder))


def other_variants(variant: Variant) -> list[Path]:
    """The folders beside this one that hold other variants of the same source."""
    found = []
    for folder in variant.folders_like_it():
        owner = read_owner(folder)
        if owner and _same(owner.source, _spellings(variant.settings.source, folder)):
            found.append(folder)
    return found


def discard_results(folder: Path) -> None:
    """Remove from the cache what the Steps of the folder's build left there."""
    owner = read_owner(folder)
    for name in owner.results if owner else ():
        # The record may come from anyone.
        if re.fullmatch("[0-9a-f]{32}", name):
            (cache_folder() / RESULTS / name).unlink(missing_ok=True)


def read_owner(folder: Path) -> Owner | None:
    with contextlib.suppress(msgspec.ValidationError):
        owner = msgspec.convert(read_state(folder, OWNER), Owner)
        if all(each.source and all(each.adapters) for each in (owner, *owner.others)):
            return owner
    # Release 0.1.0 wrote no owner, but its two records together tell the source and the target.
    keys = read_state(folder, LOCAL_RECIPE)
    published = keys and _published(folder)
    if not keys or not published or not isinstance(keys.get("adapters", []), list):
        return None
    source, *adapters = (_recorded(str(name), folder) for name in (keys.get("source"), *keys.get("adapters", [])))
    return Owner(published.target, source, adapters)


def _published(folder: Path) -> Recipe | None:
    try:
        return read_provenance(folder).recipe
    except ConvlibError:
        return None


def _spellings(location: Location, folder: Path) -> Spellings:
    if location.path:
        return [relative_to_output(location.path, folder), str(location.path)]
    # Another revision is the same source, edited.
    name = str(Location(None, location.repository, None, location.subfolder))
    return [name.lower(), name]


def _recorded(name: str, folder: Path) -> Spellings:
    if match := HUB_ID.fullmatch(name):
        return _spellings(Location(None, *match.groups()), folder)
    return [name, os.path.normpath(folder.resolve() / name)]


def _same(first: Spellings, second: Spellings) -> bool:
    return not set(first).isdisjoint(second)


def _is_earlier_self(earlier: Owner, ours: Owner) -> bool:
    # Adding an adapter loses nothing that the same inputs cannot make again. Leaving one out gives another model.
    has_adapters = all(any(_same(adapter, other) for other in ours.adapters) for adapter in earlier.adapters)
    same_model = earlier.target == ours.target and _same(earlier.source, ours.source) and has_adapters
    return same_model or _same(earlier.recipe, ours.recipe)
