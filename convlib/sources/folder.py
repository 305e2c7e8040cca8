"""A model in a local folder, or in one file."""

import re
from codecs import BOM_UTF8
from dataclasses import dataclass, replace
from pathlib import Path

from convlib.errors import ConvlibError
from convlib.files import LocalFile, SourceFile
from convlib.model import Model, Origin
from convlib.sources.checkpoint import SIDE_FOLDERS, one_file, read_checkpoint, read_index


@dataclass(eq=False)
class WithoutBom(SourceFile):
    """A side file less the mark that some editors put first. Loaders fail on it, or put it into every prompt."""

    file: SourceFile

    def __post_init__(self) -> None:
        self.name, self.size = self.file.name, self.file.size - len(BOM_UTF8)
        self.identity = self.file.identity and f"{self.file.identity}-bom"

    @property
    def local_path(self) -> Path | None:
        return self.file.local_path

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.file.read_into(offset + len(BOM_UTF8), buffer)

    def check_unchanged(self) -> None:
        self.file.check_unchanged()


def read_local(path: Path) -> Model:
    model = read_checkpoint(origin_of(path), list_local(path))
    return replace(
        model, files={name: WithoutBom(file) if _has_bom(file) else file for name, file in model.files.items()}
    )


def _has_bom(file: SourceFile) -> bool:
    return file.name.endswith((".json", ".jinja")) and file.read(0, min(file.size, len(BOM_UTF8))) == BOM_UTF8


def list_local(path: Path) -> dict[str, LocalFile]:
    """The files that a checkpoint can use, by relative path. `path` is a folder or one file."""
    if path.is_file():
        return one_file(path.name, _list(path.parent) | {path.name: LocalFile.open(path)})
    if not path.is_dir():
        raise ConvlibError(f"{path} does not exist. Give a folder, a .safetensors file or a Hub id such as owner/name.")
    return list_folder(path)


def list_folder(folder: Path) -> dict[str, LocalFile]:
    listing = _list(folder)
    nested = set(read_index(listing).values()) - listing.keys()
    return listing | {name: LocalFile.open(folder / name) for name in nested if (folder / name).is_file()}


def origin_of(path: Path) -> Origin:
    """A snapshot in the Hub's cache is named after its repository."""
    if match := re.search(r"/models--([^/]+)--([^/]+)/snapshots/([0-9a-f]{40})$", path.as_posix()):
        return Origin(f"{match[1]}/{match[2]}", match[3], on_hub=True)
    return Origin(path.name)


def _list(folder: Path) -> dict[str, LocalFile]:
    """Links are followed, as the Hub's cache needs."""
    paths = [*folder.iterdir(), *(path for side in SIDE_FOLDERS for path in folder.glob(f"{side}/*"))]
    files = (path for path in paths if not path.name.startswith(".") and path.is_file())
    return {path.relative_to(folder).as_posix(): LocalFile.open(path) for path in files}
