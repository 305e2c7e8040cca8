"""Pinning a revision to a commit, and listing the commit's files. A commit never changes, so it is listed once."""

import json
import re
from dataclasses import dataclass, replace

from convlib.cache import recall, remember
from convlib.errors import ConvlibError
from convlib.sources.hub.refusals import Unavailable, refusal, unreachable
from convlib.sources.hub.repository import WEIGHTS, Remote, Repository
from convlib.sources.listing import stays_inside

COMMIT = re.compile("[0-9a-f]{40}")
DIGEST = re.compile("[0-9a-f]{40}|[0-9a-f]{64}")
ListedFile = tuple[str, int, str]
"""Path, size and digest."""


@dataclass(frozen=True)
class Tree:
    commit: str
    files: list[Remote]
    notes: tuple[str, ...]


def list_repository(repository: Repository) -> Tree:
    """The Hub's word if it can be had, else what it said last, else what is in its cache."""
    pinned = COMMIT.fullmatch(repository.revision)
    commit = repository.revision if pinned else _last_commit(repository)
    entries = _remembered_entries(repository, commit)
    notes: tuple[str, ...] = ()
    try:
        if not pinned or not entries:
            # A busy Hub is waited for only if there is nothing to fall back on.
            commit, entries = _ask(repository, patient=not entries and not _cached_entries(repository, commit))
    except Unavailable as error:
        extent = "" if entries else ", with only the files that are in the Hub's cache"
        entries = entries or _cached_entries(repository, commit)
        if not entries:
            raise
        notes = (f"{error.cause}, so {repository} is taken at {commit[:12]}{extent}.",)
        repository = replace(repository, online=False)
    return Tree(commit, [Remote(repository, commit, *entry) for entry in entries], notes)


def _last_commit(repository: Repository) -> str:
    last = recall("hub-commit", (repository.endpoint, repository.name, repository.revision))
    if not last and repository.reference.is_file():
        last = repository.reference.read_bytes()
    commit = (last or b"").decode(errors="replace").strip()
    return commit if COMMIT.fullmatch(commit) else ""


def _remembered_entries(repository: Repository, commit: str) -> list[ListedFile]:
    return json.loads(recall("hub-listing", (repository.endpoint, repository.name, commit)) or "[]")


def _ask(repository: Repository, patient: bool) -> tuple[str, list[ListedFile]]:
    """The commit that the revision names now, and its files."""
    if not repository.online:
        raise unreachable(repository, "HF_HUB_OFFLINE is set")
    from convlib.sources.hub.client import ask_commit, ask_files

    commit = ask_commit(repository, patient)
    if not COMMIT.fullmatch(commit):
        raise unreachable(repository, f"{repository.endpoint} does not answer as the Hub does")
    entries = _remembered_entries(repository, commit)
    if not entries:
        entries = ask_files(repository, commit)
        for path, size, digest in entries:
            # A gated repository is listed for anyone, with its digests starred out.
            if digest.startswith("*"):
                raise refusal(repository, 403, "GatedRepo")
            if size < 0 or not DIGEST.fullmatch(digest) or not stays_inside(path):
                raise ConvlibError(f"The listing of {repository} has a malformed entry, {path!r}. Check HF_ENDPOINT.")
        remember("hub-listing", (repository.endpoint, repository.name, commit), json.dumps(entries).encode())
    remember("hub-commit", (repository.endpoint, repository.name, repository.revision), commit.encode())
    return commit, entries


def _cached_entries(repository: Repository, commit: str) -> list[ListedFile]:
    """A snapshot's files are links to blobs that are named by their digests."""
    snapshot = repository.snapshot(commit)
    links = [path for path in snapshot.rglob("*") if path.is_symlink() and path.is_file()] if commit else []
    # A gated model's card is open to all, and a snapshot of it alone would hide why the weights are not there.
    if not any(link.suffix in WEIGHTS for link in links):
        return []
    entries = [(link.relative_to(snapshot).as_posix(), link.stat().st_size, link.readlink().name) for link in links]
    return [(path, size, digest) for path, size, digest in entries if DIGEST.fullmatch(digest)]
