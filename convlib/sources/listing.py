"""The files of a folder, here or on the Hub, before anything is known of what they are."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from convlib.files import SourceFile
from convlib.formats.safetensors import Header, read_header
from convlib.model import Origin


def _read_in_turn(files: list[SourceFile]) -> Iterable[Header]:
    return map(read_header, files)


@dataclass(frozen=True)
class Listing:
    origin: Origin
    files: Mapping[str, SourceFile]
    """By relative path. Those in subfolders may be left for `find` and `under` to look up."""
    named: str | None = None
    """The one file that the user named, if they did not name the folder."""
    notes: tuple[str, ...] = ()
    read_headers: Callable[[list[Any]], Iterable[Header]] = _read_in_turn
    """The safetensors headers of these files, in order."""

    @property
    def top(self) -> list[str]:
        """The files that are in no subfolder."""
        return sorted(path for path in self.files if "/" not in path)

    @property
    def folders(self) -> list[str]:
        return sorted({path.partition("/")[0] for path in self.files if "/" in path})

    def find(self, path: str) -> SourceFile | None:
        return self.files.get(path)

    def under(self, folder: str) -> dict[str, SourceFile]:
        """The files that lie directly in a subfolder."""
        return {path: self.files[path] for path in sorted(self.files) if path.rpartition("/")[0] == folder}

    def address(self, path: str) -> str:
        """What a user types to name one of its files or subfolders."""
        repository, _, part = self.origin.name.partition(":")
        folder = part.removesuffix(self.named or "").strip("/")
        return f"{repository}:{folder}/{path}" if folder else f"{repository}:{path}"


def stays_inside(path: str) -> bool:
    return "\0" not in path and not path.startswith("/") and ".." not in path.split("/")
