"""A model in a local folder, or in one file."""

import re
from pathlib import Path

from convlib.errors import ConvlibError
from convlib.files import LocalFile, SourceFile
from convlib.model import Model, Origin
from convlib.sources.checkpoint import PICKLES, SIDE_FOLDERS, is_side_file, read_checkpoint, read_index


def list_folder(folder: Path) -> dict[str, SourceFile]:
    """The files that a checkpoint can use, by relative path. Links are followed, as the Hub's cache needs."""
    paths = [*folder.iterdir(), *(path for side in SIDE_FOLDERS for path in folder.glob(f"{side}/*"))]
    names = [path.relative_to(folder).as_posix() for path in paths if not path.name.startswith(".")]
    listing: dict[str, SourceFile] = {
        name: LocalFile.open(folder / name) for name in names if (folder / name).is_file()
    }
    for name in set(read_index(listing).values()) - listing.keys():
        if (folder / name).is_file():
            listing[name] = LocalFile.open(folder / name)
    return listing


def origin_of(path: Path) -> Origin:
    """A snapshot in the Hub's cache is named after its repository."""
    if match := re.search(r"/models--([^/]+)--([^/]+)/snapshots/([0-9a-f]{40})$", path.as_posix()):
        return Origin(f"{match[1]}/{match[2]}", match[3], on_hub=True)
    return Origin(path.name)


def read_local(path: Path) -> Model:
    """One file takes its config and side files from its folder."""
    if path.is_dir():
        return read_checkpoint(origin_of(path), list_folder(path))
    if not path.is_file():
        raise ConvlibError(f"{path} does not exist.")
    beside = {
        name: file for name, file in list_folder(path.parent).items() if is_side_file(name) or name == "config.json"
    }
    name = path.name if path.suffix in PICKLES else "model.safetensors"
    return read_checkpoint(Origin(path.name), {**beside, name: LocalFile.open(path)})
