"""Where a model lies, as users name it: a path or a Hub id."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from convlib.model import Model
from convlib.sources.checkpoint import Reading
from convlib.sources.folder import list_local
from convlib.sources.listing import Listing

HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@([\w./-]+))?(?::([\w./-]+))?", re.ASCII)


@dataclass(frozen=True)
class Location:
    """Either `path`, or `repository` with an optional revision and subfolder: `owner/name@revision:subfolder`.

    Like `path`, the subfolder may be one file.
    """

    path: Path | None = None
    repository: str | None = None
    revision: str | None = None
    subfolder: str | None = None

    @classmethod
    def parse(cls, text: str, base: Path) -> Self:
        """A path that exists wins over a Hub id. Relative paths start at `base`."""
        path = Path(os.path.abspath(base / os.path.expanduser(text)))
        match = HUB_ID.fullmatch(text)
        if match and not path.exists() and not match[1].endswith((".safetensors", ".gguf")):
            return cls(None, *match.groups())
        return cls(path)

    def __str__(self) -> str:
        suffix = (f"@{self.revision}" if self.revision else "") + (f":{self.subfolder}" if self.subfolder else "")
        return str(self.path) if self.path else f"{self.repository}{suffix}"


def open_model(location: Location, *, stream: bool = False) -> Model:
    """The model as stored, from headers alone."""
    return Reading(list_location(location, stream=stream)).read("model")


def open_adapter(location: Location) -> Model:
    """The adapter as stored, from headers alone. Its config is that of a config.json in its folder, if there is one."""
    return Reading(list_location(location)).read("adapter")


def list_location(location: Location, *, stream: bool = False) -> Listing:
    if location.path:
        return list_local(location.path)
    from convlib.sources.hub import list_hub

    return list_hub(str(location.repository), location.revision, location.subfolder, stream)
