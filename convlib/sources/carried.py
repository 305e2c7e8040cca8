"""The files that go with a model: its tokenizer, processor, modules, code, card and licences."""

from collections.abc import Mapping
from typing import Any

from convlib.sources import kinds
from convlib.sources.checking import checked
from convlib.sources.custom_code import code_files, file_of_class, named_code
from convlib.sources.kinds import FileKind
from convlib.sources.listing import Listing
from convlib.sources.modules import module_folders, part_files, read_modules

# mlx-embeddings reads this one even without a modules.json.
POOLING = "1_Pooling"
SETTINGS_WITH_CODE = ("tokenizer_config.json", "processor_config.json", "preprocessor_config.json")


def files_by_name(listing: Listing) -> dict[str, FileKind]:
    """Those that their names alone give away."""
    found = {name: kind for name in _names(listing, "") if (kind := kinds.carried_kind(name))}
    # Mistral's own layout has this in place of a config, and mlx-vlm reads it with Mistral's tokenizer.
    if listing.find("params.json") and (not listing.find(kinds.CONFIG) or "tekken.json" in found):
        found["params.json"] = kinds.SETTINGS
    if listing.named:
        # The folder may be Downloads, whose README is about something else.
        found = {name: kind for name, kind in found.items() if kind is not kinds.MODEL_CARD}
    for folder, (kind, endings) in kinds.OTHER_FOLDERS.items():
        found |= {f"{folder}/{name}": kind for name in _names(listing, folder) if name.endswith(endings)}
    for folder in kinds.TOKENIZER_FOLDERS.intersection(listing.folders):
        found |= part_files(folder, _names(listing, folder))
    return found


def files_by_reference(listing: Listing, config: Mapping[str, Any]) -> dict[str, FileKind]:
    """Those that other files name."""
    found: dict[str, FileKind] = {}
    for folder in (POOLING, *module_folders(listing)):
        found |= part_files(folder, _names(listing, folder))
    roots = ["custom_generate/generate.py", *(file_of_class(module["type"]) for module in read_modules(listing))]
    settings = [config]
    # A tokenizer's settings can be long, and most folders have no code for them to name.
    if any(path.endswith(".py") for path in listing.top):
        paths = [path for path in listing.top if path.endswith(SETTINGS_WITH_CODE) and kinds.carried_kind(path)]
        settings += [checked(listing, path, kinds.TOKENIZER_SETTINGS).read_json() for path in paths]
    return code_files(listing, [*roots, *named_code(settings)]) | found


def output_paths(found: Mapping[str, FileKind]) -> dict[str, str]:
    """Each file's path in an output. Macs and exFAT cannot hold two names that differ only in case."""
    first = {path.casefold(): path for path in sorted(found, reverse=True)}
    return {path: kinds.CARD if path.casefold() == kinds.CARD.casefold() else path for path in sorted(first.values())}


def _names(listing: Listing, folder: str) -> list[str]:
    """A file that is still being downloaded counts under the name that it will have."""
    names = (path.rpartition("/")[2] for path in listing.under(folder))
    return list(dict.fromkeys(name.rpartition(".")[0] if name.endswith(kinds.IN_PROGRESS) else name for name in names))
