"""The safetensors layout. A header is validated once, and trusted afterwards."""

import json
import math
import re
from collections import Counter
from collections.abc import Mapping
from functools import lru_cache
from operator import itemgetter
from typing import Annotated, Any

import msgspec

from convlib.artifact import Slot
from convlib.errors import ConvlibError
from convlib.files import SourceFile
from convlib.tensor.base import Shape, Tensor
from convlib.tensor.dtypes import ITEM_SIZES
from convlib.tensor.stored import Stored

MAX_HEADER = 100_000_000
MAX_TENSORS = 500_000
MAX_AXES = 32
LFS_POINTER = b"version "


class Incomplete(ConvlibError):
    """The file is shorter than it should be, as during a download."""

    path: str | None = None
    """The file within its folder, where that is known."""


class Header(msgspec.Struct, frozen=True):
    tensors: dict[str, Stored]
    """In the order of their bytes."""
    metadata: dict[str, str]


class CutShort(Incomplete):
    """The header is whole, and the tensors are not."""

    header: Header


Count = Annotated[int, msgspec.Meta(ge=0)]
Placed = tuple[int, int, Stored]
"""A tensor after its offset and its size in bytes."""


class _Entry(msgspec.Struct, gc=False):
    dtype: str
    shape: tuple[Count, ...]
    data_offsets: tuple[Count, Count]


_ENTRY = msgspec.json.Decoder(_Entry)


def read_header(file: SourceFile) -> Header:
    return parse_header(file, header_text(file))


def header_text(file: SourceFile) -> bytes:
    if file.size < 8:
        raise Incomplete(f"{file.name} has only {file.size} bytes, too few for safetensors. Download it again.")
    prefix = file.read(0, 8)
    if prefix == LFS_POINTER:
        raise Incomplete(f"{file.name} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    if prefix.startswith(b"GGUF"):
        raise ConvlibError(f"{file.name} is GGUF, not safetensors. Give the safetensors that it was made from.")
    length = int.from_bytes(prefix, "little")
    if length > MAX_HEADER:
        raise ConvlibError(f"{file.name} is not safetensors: its header would take {length:,} bytes, over 100 MB.")
    if 8 + length > file.size:
        raise Incomplete(f"{file.name} ends inside its header. Download it again.")
    return file.read(8, length)


def parse_header(file: SourceFile, text: bytes) -> Header:
    """The header whose JSON is `text`."""
    # Counting bounds the memory before any is spent. A matrix takes five commas, and the rest is for metadata.
    listed = text.count(b'"data_offsets"')
    if listed > MAX_TENSORS or text.count(b",") > 5 * listed + 2 * MAX_TENSORS:
        raise ConvlibError(f"{file.name} has more in its header than the limit of {MAX_TENSORS:,} tensors.")
    try:
        # The decoder does not look at the text that it skips.
        if not text.isascii():
            text.decode()
        entries = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
    except (ValueError, RecursionError):
        raise ConvlibError(
            f"{file.name} is not safetensors: its header is not a JSON object. Download it again."
        ) from None
    try:
        metadata = msgspec.json.decode(entries.pop("__metadata__", b"null"), type=dict[str, str] | None)
    except ValueError:
        raise ConvlibError(
            f"{file.name} has a __metadata__ entry that is not an object of strings. Save it again."
        ) from None
    if listed > len(entries):
        _check_no_repeats(file, text)
    start = 8 + len(text)
    placed = sorted((_placed(file, start, name, entry) for name, entry in entries.items()), key=itemgetter(0, 1))
    header = Header({tensor.name: tensor for _, _, tensor in placed}, metadata or {})
    _check_ranges(file, start, placed, header)
    return header


def _check_no_repeats(file: SourceFile, text: bytes) -> None:
    """The decoder lets the last of two names win."""
    for name, count in Counter(re.findall(rb'"([^"]*)"\s*:\s*\{', text)).most_common(1):
        if count > 1:
            raise ConvlibError(f"{file.name} lists {name.decode()!r} twice. Save or download it again.")


def _placed(file: SourceFile, start: int, name: str, text: msgspec.Raw) -> Placed:
    if not name.isprintable():
        raise ConvlibError(f"{file.name} has a tensor whose name cannot be printed: {name!r}. Save it again.")
    try:
        entry = _ENTRY.decode(text)
    except ValueError:
        raise ConvlibError(f"{file.name} has a malformed entry for {name!r}. Download it again.") from None
    if entry.dtype not in ITEM_SIZES:
        raise ConvlibError(f"{name} in {file.name} has the type {entry.dtype!r}, which convlib does not read.")
    layout = _layout(entry.dtype, entry.shape) if len(entry.shape) <= MAX_AXES else None
    if not layout:
        raise ConvlibError(f"{name} in {file.name} has a shape that is too large. Download it again.")
    (dtype, shape, size), (first, last) = layout, entry.data_offsets
    if last - first != size:
        raise ConvlibError(f"{name} in {file.name} has {last - first:,} bytes, which does not fit {dtype}{[*shape]}.")
    return start + first, size, Stored(shape, dtype, file, start + first, name)


@lru_cache(1024)
def _layout(dtype: str, shape: Shape) -> tuple[str, Shape, int] | None:
    """The type, shape and bytes, as objects that equal tensors share. None past NumPy's limit, even if it is empty."""
    if math.prod(filter(None, shape)) >= 1 << 60:
        return None
    return dtype, shape, math.prod(shape) * ITEM_SIZES[dtype]


def _check_ranges(file: SourceFile, end: int, placed: list[Placed], header: Header) -> None:
    for offset, size, tensor in placed:
        if offset != end:
            fault = "overlaps the tensor before it" if offset < end else "starts after a gap, out of range"
            raise ConvlibError(f"{tensor.name} in {file.name} {fault}. Download the file again.")
        end += size
    if end > file.size:
        cut_off = next(tensor.name for offset, size, tensor in placed if offset + size > file.size)
        missing = "1 byte" if end - file.size == 1 else f"{end - file.size:,} bytes"
        error = CutShort(
            f"{file.name} is {missing} shorter than its header says, from {cut_off} on. Download it again."
        )
        error.header = header
        raise error
    if end < file.size:
        raise ConvlibError(f"{file.name} is {file.size - end:,} bytes longer than its header says. Download it again.")


def file_parts(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> list[bytes | Slot]:
    """One file's header and tensors. Wider types go first, which aligns every tensor without padding."""
    names = sorted(tensors, key=lambda name: -ITEM_SIZES[tensors[name].dtype])
    entries: dict[str, Any] = {"__metadata__": dict(metadata)}
    offset = 0
    for name in names:
        tensor = tensors[name]
        entries[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [offset, offset + tensor.nbytes]}
        offset += tensor.nbytes
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return [len(text).to_bytes(8, "little") + text, *(Slot(name, tensors[name]) for name in names)]
