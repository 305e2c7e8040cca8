"""Pinning a revision to a commit, and listing the commit's files. A commit never changes, so it is listed once."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from convlib.cache import recall, remember
from convlib.errors import ConvlibError
from convlib.sources.checkpoint import stays_inside
from convlib.sources.hub.refusals import Unreachable, refusal
from convlib.sources.hub.repository import Remote, Repository, offline

COMMIT = re.compile("[0-9a-f]{40}")
DIGEST = re.compile("[0-9a-f]{40}|[0-9a-f]{64}")
Entry = tuple[str, int, str]
"""Path, size and digest."""


@dataclass(frozen=True)
class Listing:
    commit: str
    files: list[Remote]
    notes: tuple[str, ...]


def list_repository(repository: Repository, revision: str) -> Listing:
    """The Hub's word if it can be had, else what it said last, else what is in its cache."""
    pinned = COMMIT.fullmatch(revision)
    commit = revision if pinned else _last_commit(repository, revision)
    notes: tuple[str, ...] = ()
    try:
        if not pinned:
            commit = _ask_commit(repository, revision, patient=not commit)
        entries = _remembered_entries(repository, commit) or _ask_entries(repository, commit)
    except Unreachable as cause:
        known = _remembered_entries(repository, commit)
        entries = known or (_cached_entries(repository, commit) if commit else [])
        if not entries:
            raise ConvlibError(
                f"{repository.name} is not a folder or file here, nor in the Hub's cache, and {cause}. "
                "Check the spelling, or go online."
            ) from None
        extent = "" if known else ", with only the files that are in the Hub's cache"
        notes = (f"{cause}, so {repository.name} is taken at {commit[:12]}{extent}.",)
    return Listing(commit, [Remote(repository, commit, *entry) for entry in entries], notes)


def _last_commit(repository: Repository, revision: str) -> str:
    reference = repository.folder / "refs" / revision
    last = recall("hub-commit", (repository.endpoint, repository.name, revision))
    commit = (last or (reference.read_bytes() if reference.is_file() else b"")).decode(errors="replace").strip()
    return commit if COMMIT.fullmatch(commit) else ""


def _ask_commit(repository: Repository, revision: str, patient: bool) -> str:
    page = next(_pages(repository, "revision", revision, "expand=sha", patient))
    commit = str(page.get("sha") if isinstance(page, dict) else "")
    if not COMMIT.fullmatch(commit):
        raise Unreachable(f"{repository.endpoint} does not answer as the Hub does")
    remember("hub-commit", (repository.endpoint, repository.name, revision), commit.encode())
    return commit


def _remembered_entries(repository: Repository, commit: str) -> list[Entry]:
    return json.loads(recall("hub-listing", (repository.endpoint, repository.name, commit)) or "[]")


def _ask_entries(repository: Repository, commit: str) -> list[Entry]:
    pages = list(_pages(repository, "tree", commit, "recursive=true", patient=True))
    try:
        files = (item for page in pages for item in page if item["type"] == "file")
        entries = [(str(file["path"]), int(file["size"]), str((file.get("lfs") or file)["oid"])) for file in files]
    except (KeyError, TypeError, ValueError):
        raise Unreachable(f"{repository.endpoint} does not answer as the Hub does") from None
    for path, size, digest in entries:
        # A gated repository is listed for anyone, with its digests starred out.
        if digest.startswith("*"):
            raise refusal(repository, commit, 403, "GatedRepo")
        if size < 0 or not DIGEST.fullmatch(digest) or not stays_inside(path):
            raise ConvlibError(
                f"The listing of {repository.name} has a malformed entry for {path!r}. Check HF_ENDPOINT."
            )
    remember("hub-listing", (repository.endpoint, repository.name, commit), json.dumps(entries).encode())
    return entries


def _pages(repository: Repository, route: str, revision: str, query: str, patient: bool) -> Iterator[Any]:
    if offline():
        raise Unreachable("HF_HUB_OFFLINE is set")
    from convlib.sources.hub.transport import get_pages

    return get_pages(repository, f"{repository.api_url(route, revision)}?{query}", revision, patient)


def _cached_entries(repository: Repository, commit: str) -> list[Entry]:
    """A snapshot's files are links to blobs that are named by their digests."""
    snapshot = repository.snapshot(commit)
    links = (path for path in snapshot.rglob("*") if path.is_symlink() and path.is_file())
    found = ((link, os.path.basename(link.readlink())) for link in links)
    return [
        (link.relative_to(snapshot).as_posix(), link.stat().st_size, digest)
        for link, digest in found
        if DIGEST.fullmatch(digest)
    ]
