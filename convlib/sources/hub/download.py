"""Downloading whole files. A file gets its name only once it has the digest that the Hub lists.

hf_hub_download is not used: it checks no digest, starts again after a kill, and leaves the dead part behind.
"""

import contextlib
import hashlib
import os
from collections import deque
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from threading import Event, Lock, Thread
from typing import Any, BinaryIO

from huggingface_hub.utils import WeakFileLock

from convlib.errors import Cancelled, ConvlibError
from convlib.sources.hub.connections import BLOCK, result, settle, submit
from convlib.sources.hub.repository import Remote, new_hasher, partial_path
from convlib.sources.hub.transport import fetch_into

WINDOW = 8
"""How many blocks of a file are in memory at once."""

_lock = Lock()
_running: dict[tuple[Path, Event], Future[None]] = {}
# Set when the last file in line has asked for its last block. Shards come one by one, so the first is converted early.
_line: deque[Event] = deque(maxlen=1)


def start_download(remote: Remote, destination: Path, cancelled: Event, in_line: bool) -> Future[None]:
    """Start downloading in the background, unless that is under way."""
    with _lock:
        future = _running.get((destination, cancelled))
        if future is None:
            future = _running[destination, cancelled] = Future()
            all_asked, turn = Event(), _line[0] if in_line and _line else None
            _line.extend([all_asked] * in_line)
            job = partial(_download, remote, destination, cancelled, turn, all_asked)
            Thread(target=settle, args=(future, job), name="convlib download", daemon=True).start()
        return future


def link_into_snapshot(remote: Remote) -> None:
    """Let other programs find the blob. Nothing of ours depends on it, and some file systems have no links."""
    with contextlib.suppress(OSError):
        remote.pointer.parent.mkdir(parents=True, exist_ok=True)
        remote.pointer.symlink_to(os.path.relpath(remote.blob, remote.pointer.parent))


def _download(remote: Remote, destination: Path, cancelled: Event, turn: Event | None, all_asked: Event) -> None:
    try:
        if turn:
            turn.wait()
        if cancelled.is_set():
            raise Cancelled
        folder, in_hub_cache = remote.repository.folder, destination == remote.blob
        # The lock that huggingface_hub takes, so that a running `hf download` is waited for.
        locks = folder.parent / ".locks" / folder.name if in_hub_cache else destination.parent
        for needed in (locks, destination.parent):
            needed.mkdir(parents=True, exist_ok=True)
        with WeakFileLock(locks / f"{remote.digest}.lock"):
            # The second try is for a damaged part left by an earlier run, or one bad reply.
            if not destination.exists() and not any(_complete(remote, destination, cancelled, all_asked) for _ in "12"):
                raise ConvlibError(f"{remote} arrived twice with the wrong digest. Check your proxy or HF_ENDPOINT.")
        if in_hub_cache:
            link_into_snapshot(remote)
    except OSError as error:
        raise ConvlibError(
            f"{remote} cannot be saved in {destination.parent}: {error.strerror}. "
            "Make room, set HF_HUB_CACHE to another folder, or set `stream`."
        ) from None
    finally:
        all_asked.set()
        with _lock:
            del _running[destination, cancelled]


def _complete(remote: Remote, destination: Path, cancelled: Event, all_asked: Event) -> bool:
    """Add the rest to the partial file, and keep it if its digest is right."""
    part = partial_path(destination)
    part.touch()
    with part.open("r+b") as file:
        hasher = hashlib.file_digest(file, lambda: new_hasher(remote))
        _append_rest(remote, file, hasher, cancelled, all_asked)
        file.flush()
        os.fsync(file.fileno())
    if hasher.hexdigest() != remote.digest:
        part.unlink()
        return False
    part.rename(destination)
    return True


def _append_rest(remote: Remote, file: BinaryIO, hasher: Any, cancelled: Event, all_asked: Event) -> None:
    """Blocks are fetched side by side and written in order, so whatever a kill leaves is a start to build on."""
    window: deque[tuple[memoryview, Future[None]]] = deque()

    def write_first() -> memoryview:
        block, arrival = window.popleft()
        result(arrival, cancelled)
        hasher.update(block)
        file.write(block)
        return block

    try:
        for offset in range(file.tell(), remote.size, BLOCK):
            size = min(BLOCK, remote.size - offset)
            block = write_first()[:size] if len(window) == WINDOW else memoryview(bytearray(size))
            window.append((block, submit(partial(fetch_into, remote, offset, block))))
        all_asked.set()
        while window:
            write_first()
    finally:
        for _, arrival in window:
            arrival.cancel()
