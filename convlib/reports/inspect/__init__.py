"""`convlib inspect`: what a model, an adapter or a GGUF file holds, from its headers alone."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from convlib.errors import ConvlibError
from convlib.files import LocalFile, SourceFile
from convlib.reports.inspect.checkpoint import checkpoint_contents
from convlib.reports.inspect.contents import Contents
from convlib.reports.inspect.salvage import salvage
from convlib.reports.inspect.screen import screen
from convlib.sources.checkpoint import SHARD_NAME
from convlib.sources.location import Location, open_model


def inspect(location: Location, as_json: bool) -> int:
    """Print the report. The exit status is 1 for a broken model."""
    contents = read_contents(location)
    print(json.dumps(contents.as_json()) if as_json else screen(contents))
    return 1 if contents.problems else 0


def read_contents(location: Location) -> Contents:
    """Raises ConvlibError only where there is nothing to show."""
    name = location.path.name if location.path else (location.subfolder or "").rpartition("/")[2]
    if _is_gguf(location, name):
        return _gguf_contents(location, _listing(_parent(location)), name)
    one_file = bool(location.path and location.path.is_file())
    faults: list[str] = []
    try:
        model = open_model(location, stream=True)
    except ConvlibError as error:
        listing = _listing(_parent(location) if one_file else location)
        if not one_file and not _has(listing, ".safetensors") and _has(listing, ".gguf"):
            return _gguf_contents(location, listing, None)
        model, faults = salvage(listing, name if one_file else None, error)
    if one_file:
        return checkpoint_contents(str(location), model, {}, faults, is_shard=bool(SHARD_NAME.fullmatch(name)))
    if not faults:
        listing = _listing(replace(location, revision=model.origin.revision))
    return checkpoint_contents(str(location), model, listing, faults, is_shard=False)


def _is_gguf(location: Location, name: str) -> bool:
    # Ollama's blobs and importance matrices are GGUF under other names.
    if location.path and location.path.is_file() and not name.endswith(".gguf"):
        return (file := LocalFile.open(location.path)).read(0, min(4, file.size)) == b"GGUF"
    return name.endswith(".gguf") and not (location.path and location.path.is_dir())


def _gguf_contents(location: Location, listing: Mapping[str, SourceFile], name: str | None) -> Contents:
    from convlib.reports.inspect.gguf import gguf_contents

    if name and name not in listing:
        raise ConvlibError(f"{location} does not exist.")
    return gguf_contents(str(location), listing, name)


def _has(listing: Mapping[str, SourceFile], ending: str) -> bool:
    return any(name.endswith(ending) for name in listing)


def _parent(location: Location) -> Location:
    if location.path:
        return Location(location.path.parent)
    return replace(location, subfolder=(location.subfolder or "").rpartition("/")[0])


def _listing(location: Location) -> Mapping[str, SourceFile]:
    """The files at the top of a folder."""
    if location.path:
        paths: list[Path] = sorted(location.path.iterdir()) if location.path.is_dir() else []
        return {path.name: LocalFile.open(path) for path in paths if path.is_file() and path.name[0] != "."}
    from convlib.sources.hub.file import HubFile
    from convlib.sources.hub.listing import list_repository
    from convlib.sources.hub.repository import Repository

    remotes = list_repository(Repository.named(str(location.repository)), location.revision or "main").files
    placed = ((remote, *remote.path.rpartition("/")[::2]) for remote in remotes)
    folder = (location.subfolder or "").strip("/")
    return {name: HubFile(remote, name, True) for remote, place, name in placed if place == folder}
