"""Making sure that a file which the model needs is whole, and small enough to parse, before anything relies on it."""

import json
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from typing import Any

import msgspec

from convlib.cache import remembered
from convlib.errors import ConvlibError
from convlib.files import SourceFile
from convlib.formats.safetensors import Incomplete, read_header
from convlib.sources.edited import EditedFile
from convlib.sources.kinds import DATA, IN_PROGRESS, INDEX, MIB, SETTINGS, TEMPLATE, VOCABULARY, FileKind
from convlib.sources.listing import DeadLink, Listing

LFS_POINTER = b"version https://git-lfs"
LARGEST_POINTER = 1024
# An empty list takes thirty times its text in memory.
MOST_BRACKETS = 300_000
BYTE_ORDER_MARKS = (BOM_UTF8, BOM_UTF16_LE, BOM_UTF16_BE)
WHOLE, MARKED = b"whole", b"marked"


def is_expected(listing: Listing, path: str) -> bool:
    """Whether the file is there, or a download of it has begun."""
    return any(listing.find(path + ending) for ending in ("", *IN_PROGRESS))


def arrived(listing: Listing, path: str) -> SourceFile:
    """The file, if it is there and no download is writing it."""
    file = listing.find(path)
    if isinstance(file, DeadLink):
        raise file.fault
    # aria2 gives the file its full size at once. The others give it its name last.
    markers = (".aria2",) if file else IN_PROGRESS
    if marker := next((path + ending for ending in markers if listing.find(path + ending)), None):
        raise Incomplete(f"{path} is still being downloaded, as {marker} shows. Finish the download, or set `wait`.")
    if not file:
        raise Incomplete(f"{listing.origin.name} lacks {path}. Download it, or set `wait` if it is on its way.")
    return file


def checked(listing: Listing, path: str, kind: FileKind) -> SourceFile:
    """The file, in UTF-8 with no byte order mark. Loaders fail on one, or put it into every prompt."""
    try:
        return _checked(arrived(listing, path), path, kind)
    except Incomplete as error:
        error.path = path
        raise


def read_settings(listing: Listing, path: str) -> dict[str, Any]:
    return checked(listing, path, SETTINGS).read_json()


def _checked(file: SourceFile, path: str, kind: FileKind) -> SourceFile:
    if kind.limit and file.size > kind.limit:
        raise ConvlibError(
            f"{path} has {file.size:,} bytes, over the limit of {kind.limit // MIB} MiB for a model's {kind.name}. "
            "Replace it with the model's own, or take it out of the folder."
        )
    if file.size <= LARGEST_POINTER or path.endswith((".json", ".jinja", ".safetensors")):
        key = (file.identity, path)
        verdict = remembered("whole-file", key, lambda: _verdict(file, kind)) if file.identity else _verdict(file, kind)
        if verdict == MARKED:
            return _unmarked(file)
    return file


def _verdict(file: SourceFile, kind: FileKind) -> bytes:
    start = file.read(0, min(file.size, len(LFS_POINTER)))
    if start == LFS_POINTER:
        raise Incomplete(f"{file.name} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    if not start and kind is VOCABULARY:
        raise Incomplete(f"{file.name} is empty. Download or save it again.")
    is_json = file.name.endswith(".json") and kind is not DATA
    marked = (is_json or kind is TEMPLATE) and start.startswith(BYTE_ORDER_MARKS)
    if marked:
        file = _unmarked(file)
    if is_json:
        _check_json(file, kind)
    elif kind is TEMPLATE:
        file.read_text()
    elif file.name.endswith(".safetensors"):
        read_header(file)
    return MARKED if marked else WHOLE


def _unmarked(file: SourceFile) -> SourceFile:
    content = file.read()
    try:
        return EditedFile(file.name, content.decode(json.detect_encoding(content)).encode())
    except UnicodeError as error:
        raise ConvlibError(f"{file.name} is not UTF-8 text ({error}). Save it as UTF-8.") from None


def _check_json(file: SourceFile, kind: FileKind) -> None:
    """A file that was cut short must not be copied into an output."""
    text, is_large = file.read(), kind in (VOCABULARY, INDEX)
    if not is_large and text.count(b"[") + text.count(b"{") > MOST_BRACKETS:
        raise ConvlibError(f"{file.name} has more than {MOST_BRACKETS:,} lists and objects, which is the limit.")
    try:
        if is_large:
            # This builds no objects, which would take long.
            msgspec.json.decode(text, type=msgspec.Raw)
        else:
            # Only Python's parser takes the Infinity that some configs hold.
            json.loads(text.decode())
    except (ValueError, RecursionError) as error:
        raise Incomplete(f"{file.name} is not valid JSON: {error}. Mend it, or download it again.") from None
