"""A folder on the Hugging Face Hub, listed at one commit. Planning reads its headers, and downloads no weights."""

import posixpath
from collections.abc import Sequence
from functools import partial

from convlib.cache import recall, remember
from convlib.errors import ConvlibError, unknown
from convlib.formats.safetensors import Header, header_text, parse_header, read_header
from convlib.model import Origin
from convlib.sources.hub.file import HubFile, hub_file
from convlib.sources.hub.listing import list_repository
from convlib.sources.hub.repository import Repository
from convlib.sources.listing import Listing, stays_inside


def list_hub(name: str, revision: str | None, subfolder: str | None, stream: bool) -> Listing:
    """The subfolder may also name one file, whose folder is then listed."""
    revision = revision or "main"
    if not stays_inside(revision):
        raise ConvlibError(f"{revision!r} is not a revision. Give a branch, a tag or a commit of {name}.")
    tree = list_repository(Repository.named(name, revision))
    remotes = {remote.path: remote for remote in tree.files}
    part = (subfolder or "").strip("/")
    folder, named = posixpath.split(part) if part in remotes else (part, "")
    prefix = f"{folder}/" if folder else ""
    within = {path.removeprefix(prefix): remote for path, remote in remotes.items() if path.startswith(prefix)}
    if part and not within:
        raise unknown(f"folder or file of {name}", part, sorted({*remotes, *map(posixpath.dirname, remotes)} - {""}))
    files = {path: hub_file(remote, path, stream) for path, remote in within.items()}
    origin = Origin(f"{name}:{part}" if part else name, tree.commit, on_hub=True)
    return Listing(origin, files, named or None, tree.notes, _read_headers)


def _read_headers(files: Sequence[HubFile]) -> list[Header]:
    headers = {file: _known_header(file) for file in files}
    if missing := [file for file, header in headers.items() if not header]:
        from convlib.sources.hub.connections import run_all

        for file, text in zip(missing, run_all([partial(header_text, file) for file in missing]), strict=True):
            headers[file] = parse_header(file, text)
            remember("hub-header", file.identity, text)
    return [header for header in headers.values() if header]


def _known_header(file: HubFile) -> Header | None:
    if text := recall("hub-header", file.identity):
        return parse_header(file, text)
    try:
        return read_header(file) if file.at_hand else None
    except ConvlibError:
        file.suspect()
        return None
