"""A model on the Hugging Face Hub, planned from its headers at one commit. Planning downloads no weights."""

import contextlib
import posixpath
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from convlib.cache import recall, remember
from convlib.errors import ConvlibError, unknown
from convlib.formats.safetensors import Header, header_text, parse_header, read_header
from convlib.model import Model, Origin
from convlib.sources.checkpoint import one_file, read_checkpoint, stays_inside
from convlib.sources.hub.file import HubFile
from convlib.sources.hub.listing import Listing, list_repository
from convlib.sources.hub.repository import Repository


def read_hub(name: str, revision: str | None, subfolder: str | None, stream: bool) -> Model:
    repository, revision = Repository.named(name), revision or "main"
    if not stays_inside(revision):
        raise ConvlibError(f"{revision!r} is not a revision. Give a branch, a tag or a commit of {name}.")
    listing = list_repository(repository, revision)
    part = (subfolder or "").strip("/")
    paths = [remote.path for remote in listing.files]
    folder, file = part.rpartition("/")[::2] if part in paths else (part, "")
    prefix = folder and f"{folder}/"
    files = {
        path.removeprefix(prefix): HubFile(remote, path.removeprefix(prefix), stream)
        for path, remote in zip(paths, listing.files, strict=True)
        if path.startswith(prefix)
    }
    if part and not files:
        raise unknown(f"folder or file of {name}", part, sorted({*paths, *map(posixpath.dirname, paths)} - {""}))
    origin = Origin(f"{name}:{part}" if part else name, listing.commit, on_hub=True)
    model = read_checkpoint(origin, one_file(file, files) if file else files, _read_headers)
    if not stream:
        _name_snapshot(repository, revision, listing)
    return replace(model, notes=(*listing.notes, *model.notes))


def _read_headers(files: Sequence[HubFile]) -> list[Header]:
    headers = {file: _known_header(file) for file in files}
    if missing := [file for file, header in headers.items() if not header]:
        from convlib.sources.hub.connections import submit

        fetches = {file: submit(partial(header_text, file)) for file in missing}
        try:
            for file, fetch in fetches.items():
                headers[file] = parse_header(file, fetch.result())
                remember("hub-header", file.identity, fetch.result())
        finally:
            for fetch in fetches.values():
                fetch.cancel()
    return [header for header in headers.values() if header]


def _known_header(file: HubFile) -> Header | None:
    if text := recall("hub-header", file.identity):
        return parse_header(file, text)
    return read_header(file) if file.local_path else None


def _name_snapshot(repository: Repository, revision: str, listing: Listing) -> None:
    """Let other programs find the download offline. A name that is taken stays, as its snapshot may be fuller."""
    reference = repository.folder / "refs" / revision
    if revision != listing.commit and not reference.exists() and repository.snapshot(listing.commit).is_dir():
        with contextlib.suppress(OSError):
            reference.parent.mkdir(parents=True, exist_ok=True)
            reference.write_text(listing.commit)
