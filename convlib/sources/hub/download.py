"""Whole files, fetched into the Hub's cache by hf_hub_download, which uses Xet where the Hub offers it."""

import os
import time
from contextlib import suppress
from functools import partial
from threading import Event, get_ident
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import WeakFileLock, tqdm

from convlib.errors import Cancelled
from convlib.sources.hub.client import AGENT, RETRIES, asking
from convlib.sources.hub.connections import result, submit
from convlib.sources.hub.repository import Remote, Repository

# By default Xet buffers up to a quarter of the machine's memory. This fits what the cap sets aside for reading ahead.
XET_BUFFERS = {
    "HF_XET_RECONSTRUCTION_DOWNLOAD_BUFFER_SIZE": "64mb",
    "HF_XET_RECONSTRUCTION_DOWNLOAD_BUFFER_PERFILE_SIZE": "64mb",
    "HF_XET_RECONSTRUCTION_DOWNLOAD_BUFFER_LIMIT": "128mb",
}


def download(remote: Remote, cancelled: Event, *, replace: bool) -> None:
    """The library checks no digest, so the caller must."""
    if os.environ.keys().isdisjoint([*XET_BUFFERS, "HF_XET_HIGH_PERFORMANCE", "HF_XET_HP"]):
        os.environ.update(XET_BUFFERS)
    _remove_dead_parts(remote.repository)
    started = Event()

    class Progress(tqdm):
        """It shows nothing. It is the library's only call back to us, so a transfer over HTTP is stopped here."""

        def __init__(self, **options: Any) -> None:
            super().__init__(**options | {"disable": True})
            self.thread = get_ident()
            started.set()
            self.update()

        def update(self, n: float | None = 1) -> None:
            # Xet reports from threads of its own, which take no exception.
            if cancelled.is_set() and get_ident() == self.thread:
                raise Cancelled

    try:
        result(submit(partial(_transfer, remote, replace, Progress)), cancelled)
    except (Cancelled, KeyboardInterrupt):
        # Until it has started, a partial file is that of another program, which the library is waiting for.
        if started.is_set():
            for part in remote.repository.partial_files(remote.digest):
                part.unlink(missing_ok=True)
            # What the library does on Ctrl-C, which only the main thread receives. It has no public name.
            from huggingface_hub.utils._xet import abort_xet_session

            abort_xet_session()
        raise
    _name_snapshot(remote.repository, remote.commit)


def _transfer(remote: Remote, replace: bool, progress: type[tqdm]) -> None:
    repository = remote.repository
    place = {"revision": remote.commit, "endpoint": repository.endpoint, "cache_dir": repository.folder.parent}
    options: dict[str, Any] = {**AGENT, **place, "force_download": replace, "tqdm_class": progress}
    with asking(remote):
        for attempt in range(RETRIES + 1):
            try:
                hf_hub_download(repository.name, remote.path, **options)
                return
            except HfHubHTTPError as error:
                # The library waits for a busy Hub, but gives up at the storage's first 5xx or expired signature.
                if repository.serves(str(error.response.url)) or attempt == RETRIES:
                    raise
            time.sleep(1 + attempt)


def _remove_dead_parts(repository: Repository) -> None:
    """A killed download leaves a file that the library never resumes or removes. A live one holds its lock."""
    locks = repository.folder.parent / ".locks" / repository.folder.name
    for part in repository.partial_files():
        with suppress(OSError), WeakFileLock(locks / f"{part.name.partition('.')[0]}.lock", timeout=0.1):
            part.unlink()


def _name_snapshot(repository: Repository, commit: str) -> None:
    """Let other programs find the download offline. A name that is taken stays, as its snapshot may be fuller."""
    if repository.revision != commit and not repository.reference.exists():
        with suppress(OSError):
            repository.reference.parent.mkdir(parents=True, exist_ok=True)
            repository.reference.write_text(commit)
