"""Listing a local folder. Links are followed, as the Hub's cache needs."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from convlib.errors import ConvlibError
from convlib.files import LocalFile, SourceFile
from convlib.model import Model, Origin
from convlib.sources.checkpoint import Reading
from convlib.sources.listing import DeadLink, Listing, is_hidden, legible
from convlib.sources.weights import INDEX_NAME

SNAPSHOT = re.compile(r"/models--([^/]+)--([^/]+)/snapshots/([0-9a-f]{40})$")


@dataclass(frozen=True, kw_only=True)
class LocalListing(Listing):
    """Only the subfolders that the model needs are entered, since another may hold a data set of a million files."""

    folder: Path
    subfolders: list[str]
    nested: dict[str, SourceFile | None] = field(default_factory=dict)
    """What was looked up in them so far."""

    @property
    def folders(self) -> list[str]:
        return self.subfolders

    def find(self, path: str) -> SourceFile | None:
        if path in self.files or "/" not in path:
            return self.files.get(path)
        if path not in self.nested:
            self.nested[path] = _open(self.folder, path) if path.partition("/")[0] in self.subfolders else None
        return self.nested[path]

    def under(self, folder: str) -> list[str]:
        paths = super().under(folder)
        if folder.partition("/")[0] in self.subfolders:
            with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                paths += [f"{folder}/{name}" for name in os.listdir(self.folder / folder)]
        return sorted({path for path in paths if not is_hidden(path) and self.find(path)})

    def address(self, path: str) -> str:
        return legible(str(self.folder / path))


def read_local(path: Path) -> Model:
    """The model or the adapter, whichever is there."""
    return Reading(list_local(path)).read("either")


def list_local(path: Path) -> LocalListing:
    """`path` is a folder, or one file in it."""
    is_folder = path.is_dir()
    if not is_folder and not _open(path.parent, path.name):
        raise ConvlibError(
            f"{legible(str(path))} does not exist. "
            "Give a folder, a .safetensors or .gguf file, or a Hub id such as owner/name."
        )
    folder, named = (path, None) if is_folder else (path.parent, path.name)
    names = sorted(name for name in os.listdir(folder) if not is_hidden(name))
    # On a Mac, the name that was typed may differ in case from the one that is listed.
    files = {name: file for name in filter(None, (*names, named)) if (file := _open(folder, name))}
    subfolders = [name for name in names if name not in files and os.path.isdir(folder / name)]
    origin = origin_of(folder if named and INDEX_NAME.fullmatch(named) else path)
    return LocalListing(origin, files, named, folder=folder, subfolders=subfolders)


def origin_of(path: Path) -> Origin:
    """A snapshot in the Hub's cache is named after its repository."""
    if match := SNAPSHOT.search(path.as_posix()):
        return Origin(legible(f"{match[1]}/{match[2]}"), match[3], on_hub=True)
    return Origin(legible(path.name))


def _open(folder: Path, path: str) -> SourceFile | None:
    """Nothing for a folder, a pipe, or a file that is not there."""
    whole = folder / path
    if os.path.isfile(whole):
        return replace(LocalFile.open(whole), name=legible(path))
    return DeadLink(legible(path)) if os.path.islink(whole) and not os.path.exists(whole) else None
