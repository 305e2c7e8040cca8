"""The files of a folder, here or on the Hub, before anything is known of what they are."""

import unicodedata
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from convlib.files import SourceFile
from convlib.formats.safetensors import Header, Incomplete, read_header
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
        return self.under("")

    @property
    def folders(self) -> list[str]:
        return sorted({path.partition("/")[0] for path in self.files if "/" in path and not is_hidden(path)})

    def find(self, path: str) -> SourceFile | None:
        return self.files.get(path)

    def under(self, folder: str) -> list[str]:
        """The files that lie directly in a subfolder."""
        return sorted(path for path in self.files if path.rpartition("/")[0] == folder and not is_hidden(path))

    def address(self, path: str) -> str:
        """What a user types to name one of its files or subfolders."""
        repository, _, part = self.origin.name.partition(":")
        folder = part.removesuffix(self.named or "").strip("/")
        return f"{repository}:{folder}/{path}" if folder else f"{repository}:{path}"


def stays_inside(path: str) -> bool:
    return "\0" not in path and not path.startswith("/") and ".." not in path.split("/")


def is_hidden(path: str) -> bool:
    """Such as .git, .env, and the ._ files that macOS puts beside every file on a foreign disk."""
    return path.startswith(".") or "/." in path


def legible(name: str) -> str:
    """A file's name may be in Latin-1 or hold control codes, and what convlib writes and prints is UTF-8 text."""
    return "".join("_" if unicodedata.category(letter) in ("Cc", "Cs") else letter for letter in name)


@dataclass(eq=False)
class DeadLink(SourceFile):
    """It stays in the listing, or a model would lose its tokenizer without a word."""

    name: str
    size: int = 0
    identity: None = None

    @property
    def fault(self) -> Incomplete:
        return Incomplete(f"{self.name} is a link to a file that is gone. Download it again, or copy with `cp -L`.")

    def read_into(self, offset: int, buffer: memoryview) -> None:
        raise self.fault
