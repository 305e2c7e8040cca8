"""Files that weights are read from. A read gives the bytes that were planned from, or fails."""

import json
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Any, Self

from xxhash import xxh3_64_hexdigest, xxh3_128

from convlib.errors import ConvlibError

if TYPE_CHECKING:
    from convlib.steps import Step

# A file this young could change again without moving its timestamps, on file systems with coarse clocks.
SETTLE_NS = 2_000_000_000
CHUNK = 1 << 20


class Touched(ConvlibError):
    """Only a file's ctime has moved, as when Finder sets an attribute. Digests tell whether its bytes did."""


class SourceFile(ABC):
    """A read-only run of bytes. Implementations hold no open handle, so they pickle and never run out of them."""

    name: str
    """What messages call the file."""
    size: int
    identity: str | None
    """Equal identities mean equal bytes. None when nothing short of reading can tell."""

    @abstractmethod
    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fill the whole buffer."""

    def read_runs(self, offsets: list[int], buffer: memoryview) -> None:
        """Fill equal parts of the buffer, one from each offset."""
        length = len(buffer) // len(offsets)
        for index, offset in enumerate(offsets):
            self.read_into(offset, buffer[index * length : (index + 1) * length])

    @property
    def local_path(self) -> Path | None:
        """Where the file lies on this machine, if it does."""
        return None

    @property
    def address(self) -> Hashable:
        """Equal for the SourceFiles of one run that read the same bytes."""
        return self

    @property
    def at_hand(self) -> bool:
        """Whether it can be read now, and again, without a download or another Step."""
        return True

    @property
    def producer(self) -> "Step | None":
        """The Step that makes the file, always the same object. Whatever reads the file waits for it."""
        return None

    @property
    def listed_sha256(self) -> str | None:
        """The SHA-256 that its host states, if it states one."""
        return None

    def reserve(self, offset: int, size: int, scratch: Path, cancelled: Event) -> AbstractContextManager[object]:
        """Announce reads within a range. A remote file fetches it once, and buffers it in `scratch` until the exit."""
        return nullcontext()

    def read_ahead(self, offset: int, size: int) -> None:  # noqa: B027
        """Start bringing a range from the disk, without waiting for it."""

    def check_unchanged(self) -> None:  # noqa: B027
        """Raise if the file is no longer the one that was planned from, or Touched if it may not be."""

    def check_content(self) -> None:  # noqa: B027
        """For `verify`: raise if the bytes at hand are not those that the host lists, and have them fetched again."""

    def read(self, offset: int = 0, size: int | None = None) -> bytes:
        buffer = bytearray(self.size - offset if size is None else size)
        self.read_into(offset, memoryview(buffer))
        return bytes(buffer)

    def read_text(self) -> str:
        try:
            return self.read().decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise ConvlibError(f"{self.name} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from None

    def read_json(self) -> dict[str, Any]:
        try:
            value = json.loads(self.read())
        except (ValueError, RecursionError) as error:
            raise ConvlibError(f"{self.name} is not valid JSON: {error}.") from None
        if not isinstance(value, dict):
            raise ConvlibError(f"{self.name} must hold a JSON object.")
        return value

    def content_key(self) -> str:
        """Equal for equal bytes, so that what is derived from a small file can be cached."""
        return self.identity or self.hash_range(xxh3_128(), 0, self.size).hexdigest()

    def hash_range(self, hasher: Any, start: int, stop: int) -> Any:
        """Feed a range to a hasher, and return the hasher."""
        buffer = memoryview(bytearray(min(CHUNK, stop - start)))
        for offset in range(start, stop, CHUNK):
            chunk = buffer[: stop - offset]
            self.read_into(offset, chunk)
            hasher.update(chunk)
        return hasher


def stamp(status: os.stat_result) -> tuple[int, ...]:
    """What moves when a file changes. With ctime and inode, `cp -p` cannot hide a change."""
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


@dataclass(eq=False)
class LocalFile(SourceFile):
    path: Path
    name: str
    size: int
    identity: str | None
    seen: tuple[int, ...]
    _planned_from: dict[tuple[int, int], str] = field(default_factory=dict, repr=False)
    """The digest of each range that `read` gave, such as a header."""

    @classmethod
    def open(cls, path: Path) -> Self:
        status = path.stat()
        settled = time.time_ns() - status.st_ctime_ns > SETTLE_NS
        identity = xxh3_64_hexdigest(repr((str(path), stamp(status))).encode()) if settled else None
        return cls(path, path.name, status.st_size, identity, stamp(status))

    @property
    def local_path(self) -> Path:
        return self.path

    @property
    def address(self) -> Hashable:
        return self.path, self.seen

    def read(self, offset: int = 0, size: int | None = None) -> bytes:
        data = super().read(offset, size)
        self._planned_from.setdefault((offset, len(data)), xxh3_64_hexdigest(data))
        return data

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.read_runs([offset], buffer)

    def read_runs(self, offsets: list[int], buffer: memoryview) -> None:
        length = len(buffer) // len(offsets)
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            for index, offset in enumerate(offsets):
                rest = buffer[index * length : (index + 1) * length]
                while rest:
                    count = os.preadv(descriptor, [rest], offset)
                    if not count:
                        raise self._changed()
                    rest, offset = rest[count:], offset + count
            if not self._is_as_seen(os.fstat(descriptor)):
                raise self._changed()
        finally:
            os.close(descriptor)

    def read_ahead(self, offset: int, size: int) -> None:
        # Linux forgets that reads are in order when the file is closed between them.
        if hasattr(os, "posix_fadvise"):
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_WILLNEED)
            finally:
                os.close(descriptor)

    def check_unchanged(self) -> None:
        if not self.path.exists() or not self._is_as_seen(status := self.path.stat()):
            raise self._changed()
        if stamp(status) == self.seen:
            return
        for (offset, size), digest in list(self._planned_from.items()):
            if xxh3_64_hexdigest(self.read(offset, size)) != digest:
                raise self._changed()
        raise Touched(*self._changed().args)

    def _is_as_seen(self, status: os.stat_result) -> bool:
        """But for ctime, which moves for many reasons."""
        size, mtime, _, inode = self.seen
        return (status.st_size, status.st_mtime_ns, status.st_ino) == (size, mtime, inode)

    def _changed(self) -> ConvlibError:
        return ConvlibError(f"{self.path} changed while it was being read. Run again once it is complete.")
