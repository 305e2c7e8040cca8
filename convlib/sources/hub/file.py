"""A file on the Hub. It is read from this machine if it is here, and by ranges if it is not.

What fetches is imported late, since a build with nothing to do never needs it.
"""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from threading import Event
from typing import Any

from convlib.cache import cache_folder
from convlib.errors import ConvlibError
from convlib.files import LocalFile, SourceFile
from convlib.sources.hub.repository import Remote, new_hasher, partial_path
from convlib.steps import Step

# Tokenizers reach half of this.
LARGEST_SIDE_FILE = 64 << 20
NEVER = Event()


@dataclass(eq=False)
class HubFile(SourceFile):
    remote: Remote
    name: str
    stream: bool
    _local: LocalFile | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        self.size, self.identity = self.remote.size, self.remote.digest

    def __getstate__(self) -> dict[str, Any]:
        # Another machine has to look for its own copy.
        return {**vars(self), "_local": None}

    @property
    def local_path(self) -> Path | None:
        return next((path for path in (self.remote.blob, self.remote.pointer) if path.is_file()), None)

    @property
    def at_hand(self) -> bool:
        return self._is_small or self._find() is not None

    @cached_property
    def producer(self) -> "Download | None":
        return Download(self) if self._is_kept and not self._is_small else None

    @property
    def listed_sha256(self) -> str | None:
        return self.remote.digest if len(self.remote.digest) == 64 else None

    def wait_until_ready(self, cancelled: Event) -> None:
        if self._is_kept and not self._find():
            from convlib.sources.hub.connections import result

            result(self._download(cancelled), cancelled)

    def reserve(
        self, offset: int, size: int, scratch: Path, cancelled: Event
    ) -> contextlib.AbstractContextManager[object]:
        if self._is_small or not size or self._find():
            return contextlib.nullcontext()
        from convlib.sources.hub.spool import SPOOL

        return SPOOL.reserve(self.remote, offset, size, scratch, cancelled)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.read_runs([offset], buffer)

    def read_runs(self, offsets: list[int], buffer: memoryview) -> None:
        if self._is_small:
            self.wait_until_ready(NEVER)
        if local := self._find():
            local.read_runs(offsets, buffer)
            return
        from convlib.sources.hub.spool import SPOOL
        from convlib.sources.hub.transport import fetch_into

        length = len(buffer) // len(offsets)
        for index, offset in enumerate(offsets):
            run = buffer[index * length : (index + 1) * length]
            if not SPOOL.read_into(self.remote, offset, run):
                fetch_into(self.remote, offset, run)

    def check_unchanged(self) -> None:
        if self._local and not self._is_small:
            self._local.check_unchanged()

    @property
    def _is_small(self) -> bool:
        """Configs and tokenizers are kept even when streaming, so that a finished build can be planned offline."""
        return self.size <= LARGEST_SIDE_FILE and not self.name.endswith((".safetensors", ".gguf"))

    @property
    def _is_kept(self) -> bool:
        return self._is_small or not self.stream

    @property
    def _own_copy(self) -> Path:
        return cache_folder() / "hub-file" / self.remote.digest

    def _download(self, cancelled: Event) -> Any:
        from convlib.sources.hub.download import start_download

        destination = self._own_copy if self.stream else self.remote.blob
        return start_download(self.remote, destination, cancelled, in_line=not self._is_small)

    def _find(self) -> LocalFile | None:
        if self._local:
            return self._local
        if path := self.local_path:
            self._local = self._checked(path)
            if not self._local:
                raise ConvlibError(
                    f"{self.remote} was edited or damaged in the Hub's cache. Delete {path} to fetch it again, "
                    "or give the snapshot's folder as the source to convert it as it is."
                )
        elif self._is_small and self._own_copy.is_file():
            self._local = self._checked(self._own_copy)
            if not self._local:
                self._own_copy.unlink(missing_ok=True)
        return self._local

    def _checked(self, path: Path) -> LocalFile | None:
        """People do edit configs in the cache. Weights were checked as they arrived, and take too long to hash."""
        local = LocalFile.open(path)
        if local.size != self.size:
            return None
        if self._is_small and local.hash_range(new_hasher(self.remote), 0, self.size).hexdigest() != self.identity:
            return None
        return local


@dataclass(frozen=True, eq=False)
class Download(Step):
    file: HubFile

    queue = "downloads"

    @property
    def name(self) -> str:
        return f"download:{self.file.name}"

    @property
    def disk_needed(self) -> Mapping[Path, int]:
        part = partial_path(self.file.remote.blob)
        return {part.parent: max(0, self.file.size - (part.stat().st_size if part.exists() else 0))}

    def reason(self) -> str:
        return "" if self.file.at_hand else "it is not in the Hub's cache"

    def run(self, cancelled: Event) -> None:
        self.file.wait_until_ready(cancelled)
