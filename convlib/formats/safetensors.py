"""The safetensors layout. A header is validated once, and trusted afterwards."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from convlib.artifact import Slot
from convlib.errors import ConvlibError
from convlib.files import SourceFile
from convlib.tensor.base import Tensor
from convlib.tensor.dtypes import ITEM_SIZES
from convlib.tensor.stored import Stored

MAX_HEADER = 100_000_000
MAX_AXES = 32
LFS_POINTER = b"version "


class Incomplete(ConvlibError):
    """The file is shorter than it should be, as during a download."""


@dataclass(frozen=True)
class Header:
    tensors: dict[str, Stored]
    """In the order of their bytes."""
    metadata: dict[str, str]


def read_header(file: SourceFile) -> Header:
    return parse_header(file, header_text(file))


def header_text(file: SourceFile) -> bytes:
    if file.size < 8:
        raise Incomplete(f"{file.name} has only {file.size} bytes, too few for safetensors. Download it again.")
    prefix = file.read(0, 8)
    if prefix == LFS_POINTER:
        raise Incomplete(f"{file.name} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    if prefix.startswith(b"GGUF"):
        raise ConvlibError(f"{file.name} is GGUF, which is not read as a source. Give the model's safetensors.")
    length = int.from_bytes(prefix, "little")
    if length > MAX_HEADER:
        raise ConvlibError(f"{file.name} is not safetensors: its header would take {length:,} bytes, over 100 MB.")
    if 8 + length > file.size:
        raise Incomplete(f"{file.name} ends inside its header. Download it again.")
    return file.read(8, length)


def parse_header(file: SourceFile, text: bytes) -> Header:
    """The header whose JSON is `text`."""

    def without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        entries = dict(pairs)
        if len(entries) < len(pairs):
            seen: set[str] = set()
            repeated = next(name for name, _ in pairs if name in seen or seen.add(name))  # type: ignore[func-returns-value]
            raise ConvlibError(f"{file.name} lists {repeated!r} twice. Save or download it again.")
        return entries

    try:
        # Python's parser alone sees repeated names, but it lets NaN and half a surrogate pair through.
        msgspec.json.decode(text, type=msgspec.Raw)
        entries = json.loads(text.decode(), object_pairs_hook=without_duplicates)
    except (ValueError, RecursionError):
        entries = None
    if not isinstance(entries, dict):
        raise ConvlibError(f"{file.name} is not safetensors: its header is not a JSON object. Download it again.")
    metadata = entries.pop("__metadata__", None)
    metadata = {} if metadata is None else metadata
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise ConvlibError(f"{file.name} has a __metadata__ entry that is not an object of strings. Save it again.")
    start = 8 + len(text)
    tensors = [_stored(file, start, name, entry) for name, entry in entries.items()]
    tensors.sort(key=lambda tensor: (tensor.offset, tensor.nbytes))
    _check_ranges(file, start, tensors)
    return Header({tensor.name: tensor for tensor in tensors}, metadata)


def _stored(file: SourceFile, start: int, name: str, entry: Any) -> Stored:
    try:
        dtype, shape, (first, last) = entry["dtype"], entry["shape"], entry["data_offsets"]
        well_formed = isinstance(dtype, str) and isinstance(shape, list)
        well_formed = well_formed and all(type(n) is int and 0 <= n < 1 << 64 for n in (*shape, first, last))
    except (KeyError, TypeError, ValueError):
        well_formed = False
    if not name.isprintable():
        raise ConvlibError(f"{file.name} has a tensor whose name cannot be printed: {name!r}. Save it again.")
    if not well_formed:
        raise ConvlibError(f"{file.name} has a malformed entry for {name!r}. Download it again.")
    if dtype not in ITEM_SIZES:
        raise ConvlibError(f"{name} in {file.name} has the type {dtype!r}, which convlib does not read.")
    # NumPy's limits, which hold even for an empty tensor.
    if len(shape) > MAX_AXES or math.prod(filter(None, shape)) >= 1 << 60:
        raise ConvlibError(f"{name} in {file.name} has a shape that is too large. Download it again.")
    if last - first != math.prod(shape) * ITEM_SIZES[dtype]:
        raise ConvlibError(f"{name} in {file.name} has {last - first:,} bytes, which does not fit {dtype}{shape}.")
    return Stored(tuple(shape), dtype, file, start + first, name)


def _check_ranges(file: SourceFile, end: int, tensors: list[Stored]) -> None:
    for tensor in tensors:
        if tensor.offset != end:
            fault = "overlaps the tensor before it" if tensor.offset < end else "starts after a gap, out of range"
            raise ConvlibError(f"{tensor.name} in {file.name} {fault}. Download the file again.")
        end += tensor.nbytes
    if end > file.size:
        cut_off = next(tensor.name for tensor in tensors if tensor.offset + tensor.nbytes > file.size)
        missing = f"{end - file.size:,} byte{'s' * (end - file.size > 1)}"
        raise Incomplete(
            f"{file.name} is {missing} shorter than its header says, from {cut_off} on. Download it again."
        )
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
