"""The modules of a sentence-transformers model, each of which has a folder of its own."""

import posixpath
from dataclasses import replace
from typing import Any

import msgspec

from convlib.artifact import json_bytes
from convlib.errors import ConvlibError
from convlib.model.config import setting
from convlib.sources import kinds
from convlib.sources.checking import checked, read_settings
from convlib.sources.edited import EditedFile
from convlib.sources.kinds import MODULES, FileKind
from convlib.sources.listing import Listing, is_hidden, stays_inside

# The second is loaded only if the first is not there.
MODULE_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
# A Router lists the modules in its subfolders, as Asym did before it.
ROUTERS = {"Router": "router_config.json", "Asym": kinds.CONFIG}


def read_modules(listing: Listing) -> list[dict[str, Any]]:
    """The entries of modules.json. Each has a `type`, and a `path` that is empty for the folder itself."""
    if not listing.find(MODULES):
        return []
    try:
        modules = msgspec.json.decode(checked(listing, MODULES, kinds.SETTINGS).read(), type=list[dict[str, Any]])
    except msgspec.DecodeError:
        raise ConvlibError(f"{MODULES} must hold a list of modules. Save the model again.") from None
    return [module | {"type": str(module.get("type")), "path": _folder(module.get("path", ""))} for module in modules]


def module_folders(listing: Listing) -> list[str]:
    folders = []
    for module in read_modules(listing):
        folders.append(module["path"])
        routes = ROUTERS.get(module["type"].rpartition(".")[2])
        if routes and listing.find(path := posixpath.join(module["path"], routes)):
            names = setting(read_settings(listing, path), "types", dict, {}, path)
            folders += [_folder(posixpath.join(module["path"], name)) for name in names]
    return list(filter(None, folders))


def part_files(folder: str, names: list[str]) -> dict[str, FileKind]:
    """Of the names in the folder of a module or a second tokenizer, those that its loader reads."""
    weights = next((name for name in MODULE_WEIGHTS if name in names), None)
    found = {}
    for name in names:
        kind = kinds.carried_kind(name)
        if name in (weights, "idf.json"):
            kind = kinds.DATA
        elif not kind and name.endswith(kinds.CONFIG) and not kinds.is_private(name):
            kind = kinds.SETTINGS
        if kind:
            found[f"{folder}/{name}"] = kind
    return found


def inner_folder(listing: Listing) -> str | None:
    """Older versions put the transformer itself in a subfolder, such as 0_Transformer."""
    modules = read_modules(listing)
    folder = modules[0]["path"] if modules else ""
    holds_weights = folder and any(path.endswith((".safetensors", ".bin")) for path in listing.under(folder))
    return folder if holds_weights else None


def lifted(listing: Listing, folder: str) -> Listing:
    """The listing as it would be with the transformer at the top, which is where every target puts it."""
    paths = [*listing.under(folder), *listing.under(f"{folder}/additional_chat_templates")]
    inner = {path.removeprefix(f"{folder}/"): file for path in paths if (file := listing.find(path))}
    first, *others = read_modules(listing)
    modules = EditedFile(MODULES, json_bytes([first | {"path": ""}, *others]))
    return replace(listing, files={**listing.files, **inner, MODULES: modules})


def _folder(path: Any) -> str:
    if path in ("", ".", "./"):
        return ""
    if not isinstance(path, str) or not stays_inside(path) or is_hidden(posixpath.normpath(path)):
        raise ConvlibError(f"{MODULES} has a module in {path!r:.80}, outside the model's folder, which is not read.")
    return posixpath.normpath(path)
