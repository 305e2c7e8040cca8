"""A file's copy in the Hub's cache, and whether it holds the bytes that the Hub lists.

SHA-256 is slower than converting, so a copy is hashed only on suspicion: when convlib has just downloaded it, when it
has changed since it was linked into a snapshot, and in `verify`. The verdict is kept until the file's stamp moves.
"""

import hashlib
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event, Lock

from convlib.cache import recall, remember
from convlib.errors import Cancelled, ConvlibError
from convlib.files import LocalFile
from convlib.sources.hub.repository import Remote

BETWEEN_STOPS = 64 << 20

_locks: dict[Path, Lock] = {}


def has_digest(remote: Remote, copy: LocalFile, cancelled: Event) -> bool:
    if copy.size != remote.size:
        return False
    hasher = hashlib.sha256() if len(remote.digest) == 64 else hashlib.sha1(b"blob %d\0" % remote.size)
    for start in range(0, copy.size, BETWEEN_STOPS):
        if cancelled.is_set():
            raise Cancelled
        copy.hash_range(hasher, start, min(start + BETWEEN_STOPS, copy.size))
    return hasher.hexdigest() == remote.digest


@dataclass(eq=False)
class Blob:
    remote: Remote
    disposable: bool = False
    """Whether the copy cannot be a user's edit, as when this run downloaded it."""
    notes: list[str] = field(default_factory=list)
    _verdict: bytes | None = None
    """What `_record` last wrote, in case convlib's cache cannot keep it."""

    @property
    def path(self) -> Path | None:
        return next((path for path in (self.remote.blob, self.remote.pointer) if path.is_file()), None)

    @property
    def fault(self) -> str:
        return f"{self.remote} was edited or damaged in the Hub's cache"

    def open(self) -> LocalFile | None:
        path = self.path
        return LocalFile.open(path) if path else None

    def is_sound(self, copy: LocalFile) -> bool | None:
        """None if only hashing can tell."""
        if copy.size != self.remote.size:
            return False
        if verdict := self._verdict or recall("hub-verdict", self.remote.blob):
            return {_verdict(copy, True): True, _verdict(copy, False): False}.get(verdict)
        return self._is_as_linked(copy) or None

    def check(self, copy: LocalFile, cancelled: Event) -> bool:
        sound = has_digest(self.remote, copy, cancelled)
        self._record(_verdict(copy, sound))
        return sound

    def suspect(self) -> None:
        self._record(b"unknown")

    def download(self, cancelled: Event, *, replace: bool = False) -> None:
        from convlib.sources.hub.download import download

        # First, so that a kill between the download and its check leaves no copy that looks sound.
        self.suspect()
        with self._saving():
            download(self.remote, cancelled, replace=replace)
        self.disposable = True

    def make_sound(self, cancelled: Event) -> None:
        """Leave a copy with the listed digest, or raise."""
        # Two recipes may each have a Blob of one file.
        with _locks.setdefault(self.remote.blob, Lock()):
            if not self.path:
                self.download(cancelled)
            copy = self.open()
            if copy and self.check(copy, cancelled):
                return
            if copy and not self.disposable:
                self._keep(copy.path)
            self.download(cancelled, replace=True)
            copy = self.open()
            if copy and self.check(copy, cancelled):
                return
            for path in (self.remote.blob, self.remote.pointer):
                path.unlink(missing_ok=True)
        raise ConvlibError(f"{self.remote} arrived with the wrong digest. Check your proxy or HF_ENDPOINT.")

    def _keep(self, path: Path) -> None:
        if not self.remote.repository.online:
            raise ConvlibError(f"{self.fault}. Run again when the Hub can be reached, or give the snapshot's folder.")
        kept = self.remote.repository.folder / "replaced" / str(path.stat().st_mtime_ns) / self.remote.path
        with self._saving():
            kept.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, kept)
        self.notes.append(f"{self.fault}, so it was fetched again. The old bytes are in {kept}, which you may delete.")

    def _is_as_linked(self, copy: LocalFile) -> bool:
        """huggingface_hub makes the link last, and any later write moves the blob's ctime."""
        target = copy.path.resolve()
        links = (snapshot / self.remote.path for snapshot in self.remote.repository.folder.glob("snapshots/*"))
        linked = [link.lstat().st_ctime_ns for link in links if link.is_symlink() and link.resolve() == target]
        return bool(linked) and target.stat().st_ctime_ns <= min(linked)

    def _record(self, verdict: bytes) -> None:
        self._verdict = verdict
        remember("hub-verdict", self.remote.blob, verdict)

    @contextmanager
    def _saving(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ConvlibError(
                f"{self.remote} cannot be saved in {self.remote.repository.folder}: {error.strerror}. "
                "Make room, set HF_HUB_CACHE to another folder, or set `stream`."
            ) from None


def _verdict(copy: LocalFile, sound: bool) -> bytes:
    return repr((copy.seen, sound)).encode()
