"""A file on the Hub. It is read from this machine if a sound copy is here, and by ranges if not.

What fetches is imported late, since a build with nothing to do never needs it.
"""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from threading import Event, Lock
from typing import Any

from xxhash import xxh3_64_hexdigest

from convlib.cache import cache_folder, recall, remember
from convlib.errors import ConvlibError
from convlib.files import LocalFile, SourceFile
from convlib.sources.hub.blob import Blob, has_digest
from convlib.sources.hub.repository import WEIGHTS, Remote
from convlib.sources.hub.steps import Check, Download

# Tokenizers reach half of this.
LARGEST_SIDE_FILE = 64 << 20
NEVER = Event()

_fetching_side_file = Lock()


def hub_file(remote: Remote, name: str, stream: bool) -> "HubFile":
    is_small = remote.size <= LARGEST_SIDE_FILE and not name.lower().endswith(WEIGHTS)
    return (SideFile if is_small else HubFile)(remote, name, stream)


@dataclass(eq=False)
class HubFile(SourceFile):
    remote: Remote
    name: str
    stream: bool
    _local: LocalFile | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        self.blob, self.size = Blob(self.remote), self.remote.size
        # Whatever was made from a copy that proved damaged has the bare digest in its receipt, and so looks stale.
        self.identity = self.remote.digest + (recall("hub-damage", self.remote.digest) or b"").decode()

    def __getstate__(self) -> dict[str, Any]:
        # Another machine has to look for its own copy.
        return {**vars(self), "_local": None, "blob": Blob(self.remote), "producer": None}

    @property
    def local_path(self) -> Path | None:
        return self.blob.path

    @property
    def at_hand(self) -> bool:
        return self._find() is not None

    @cached_property
    def producer(self) -> Check | None:
        if self.stream:
            return Check(self.blob, None) if self.blob.path else None
        return Check(self.blob, Download(self.blob))

    @property
    def listed_sha256(self) -> str | None:
        return self.remote.digest if len(self.remote.digest) == 64 else None

    def reserve(self, offset: int, size: int, scratch: Path, cancelled: Event) -> AbstractContextManager[object]:
        if not size or self.at_hand:
            return nullcontext()
        from convlib.sources.hub.spool import SPOOL

        return SPOOL.reserve(self.remote, offset, size, scratch, cancelled)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.read_runs([offset], buffer)

    def read_runs(self, offsets: list[int], buffer: memoryview) -> None:
        if local := self._find() or self._find_unchecked():
            local.read_runs(offsets, buffer)
            return
        from convlib.sources.hub.spool import SPOOL
        from convlib.sources.hub.transport import fetch_runs

        length = len(buffer) // len(offsets)
        runs = [(offset, buffer[index * length : (index + 1) * length]) for index, offset in enumerate(offsets)]
        fetch_runs(self.remote, [run for run in runs if not SPOOL.read_into(self.remote, *run)])

    def check_unchanged(self) -> None:
        if self._local:
            self._local.check_unchanged()

    def check_content(self) -> None:
        copy = self.blob.open()
        if copy and not self.blob.check(copy, NEVER):
            self._local = None
            remember("hub-damage", self.remote.digest, f"-{xxh3_64_hexdigest(repr(copy.seen).encode())}".encode())
            raise ConvlibError(
                f"{self.blob.fault}. Run the build again, which fetches it anew. "
                f"A streamed build leaves {copy.path} for you to delete."
            )

    def suspect(self) -> None:
        """Use the copy on this machine no more until it has been hashed."""
        self._local = None
        self.blob.suspect()

    def _find(self) -> LocalFile | None:
        if not self._local and (copy := self.blob.open()) and self.blob.is_sound(copy):
            self._local = copy
        return self._local

    def _find_unchecked(self) -> LocalFile | None:
        """Without the Hub, planning has to take its header from a copy that its Check has yet to hash."""
        copy = None if self.remote.repository.online else self.blob.open()
        return copy if copy and self.blob.is_sound(copy) is None else None


class SideFile(HubFile):
    """A config or tokenizer. Its first read fetches all of it, which is kept so that planning works offline."""

    producer = None

    @property
    def at_hand(self) -> bool:
        return True

    def reserve(self, offset: int, size: int, scratch: Path, cancelled: Event) -> AbstractContextManager[object]:
        # A read would fetch it too, but could not be stopped.
        return nullcontext(self._find(cancelled))

    def check_unchanged(self) -> None:
        pass

    def _find(self, cancelled: Event = NEVER) -> LocalFile | None:
        with _fetching_side_file:
            self._local = self._local or self._open(cancelled)
        return self._local

    def _open(self, cancelled: Event) -> LocalFile | None:
        if copy := self.blob.open():
            # People do edit configs in the cache, so this one is theirs to replace.
            if not has_digest(self.remote, copy, NEVER):
                raise ConvlibError(
                    f"{self.blob.fault}. Delete {copy.path} to fetch it again, "
                    "or give the snapshot's folder as the source to convert it as it is."
                )
            return copy
        # A streamed build leaves the Hub's cache alone, and keeps a small one of its own.
        repository = self.remote.repository
        own_folder = cache_folder() / "hub" / repository.folder.name
        own = Blob(replace(self.remote, repository=replace(repository, folder=own_folder)), disposable=True)
        blob = own if self.stream or own.path else self.blob
        blob.make_sound(cancelled)
        return blob.open()
