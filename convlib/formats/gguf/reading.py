"""Reading any GGUF file's header. It is validated once, as strictly as ggml does, and trusted afterwards."""

import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from convlib.cache import remembered
from convlib.errors import ConvlibError
from convlib.files import SourceFile
from convlib.formats.gguf.tensors import ALIGNMENT, ALIGNMENT_KEY, MAX_AXES, TYPES, GgufTensor
from convlib.formats.gguf.values import KINDS, LENGTH, STRUCT_CODES, Value
from convlib.formats.safetensors import LFS_POINTER, Incomplete
from convlib.tensor.stored import Stored

MAGIC = b"GGUF"
# The largest real headers take a quarter of this. A header is held several times over while a build is planned.
MAX_HEADER = 64 << 20
MAX_ENTRIES = 200_000
MAX_ITEMS = 4_000_000
FIRST_READ = 1 << 16
INTEGERS = tuple(kind for kind in KINDS if kind[0] in "ui")
TYPE_NAMES = {kind.id: name for name, kind in TYPES.items()}


@dataclass(frozen=True)
class Header:
    version: int
    metadata: dict[str, Value]
    tensors: dict[str, GgufTensor]
    """In the order of their bytes. The `data` of each is Stored."""

    def get(self, key: str, default: Any = None) -> Any:
        """A decoded value."""
        return self.metadata[key].decode() if key in self.metadata else default

    def number(self, key: str, default: int) -> int:
        return self._scalar(key, INTEGERS, "a whole number", default)

    def real(self, key: str, default: float) -> float:
        return self._scalar(key, ("f32", "f64"), "a float", default)

    def text(self, key: str, default: str) -> str:
        return self._scalar(key, ("string",), "text", default)

    def _scalar(self, key: str, kinds: tuple[str, ...], expected: str, default: Any) -> Any:
        if key in self.metadata and self.metadata[key].kind not in kinds:
            raise ConvlibError(f"The GGUF key {key} is of the type {self.metadata[key].kind}, and must be {expected}.")
        return self.get(key, default)


class _Contents(NamedTuple):
    """What a header says, in a form that can be cached."""

    version: int
    metadata: dict[str, Value]
    entries: dict[str, tuple[int, ...]]
    """Each tensor's lengths, type and offset."""
    size: int


def read_header(file: SourceFile) -> Header:
    return _header(file, _parse(file))


def cached_header(file: SourceFile) -> Header:
    """A vocabulary takes a tenth of a second to step through, and a file on the Hub may be out of reach."""
    if file.identity is None:
        return read_header(file)
    cached = remembered("gguf-header", file.identity, lambda: msgspec.msgpack.encode(_parse(file)))
    return _header(file, msgspec.msgpack.decode(cached, type=_Contents))


def _parse(file: SourceFile) -> _Contents:
    cursor = _Cursor(file)
    if cursor.take(len(MAGIC)) != MAGIC:
        if cursor.buffer.startswith(LFS_POINTER):
            raise Incomplete(f"{file.name} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
        raise ConvlibError(f"{file.name} is not GGUF: it does not start with those four letters.")
    version, tensor_count, key_count = cursor.numbers("IQQ")
    if version not in (2, 3):
        kind = "big-endian GGUF" if version in (2 << 24, 3 << 24) else f"GGUF version {version}"
        raise ConvlibError(f"{file.name} is {kind}. Only little-endian versions 2 and 3 are read.")
    if max(tensor_count, key_count) > MAX_ENTRIES:
        raise cursor.damaged(f"lists {tensor_count:,} tensors and {key_count:,} keys, over {MAX_ENTRIES:,}")
    metadata: dict[str, Value] = {}
    for _ in range(key_count):
        key = cursor.new_name(metadata)
        metadata[key] = cursor.value(key)
    entries: dict[str, tuple[int, ...]] = {}
    for _ in range(tensor_count):
        name = cursor.new_name(entries)
        (axes,) = cursor.numbers("I")
        if axes > MAX_AXES:
            raise cursor.damaged(f"gives {name} {axes:,} axes, over {MAX_AXES}")
        entries[name] = cursor.numbers(f"{axes}QIQ")
    return _Contents(version, metadata, entries, cursor.at)


class _Cursor:
    """A place in a header whose length is unknown until all of it has been read."""

    def __init__(self, file: SourceFile) -> None:
        self.file = file
        self.buffer = bytearray()
        self.at = 0
        self.items = 0

    def damaged(self, fault: str) -> ConvlibError:
        return _damaged(self.file, fault)

    def reach(self, stop: int) -> None:
        held = len(self.buffer)
        if stop > MAX_HEADER:
            raise self.damaged(f"claims a header of {stop:,} bytes or more, over {MAX_HEADER >> 20} MiB")
        if stop > self.file.size:
            raise Incomplete(f"{self.file.name} ends inside its header. Download it again.")
        if stop > held:
            wanted = min(max(stop, 2 * held, FIRST_READ), self.file.size, MAX_HEADER)
            self.buffer += self.file.read(held, wanted - held)

    def take(self, size: int) -> bytes:
        self.reach(self.at + size)
        self.at += size
        return bytes(memoryview(self.buffer)[self.at - size : self.at])

    def numbers(self, codes: str) -> tuple[int, ...]:
        return struct.unpack("<" + codes, self.take(struct.calcsize("<" + codes)))

    def new_name(self, seen: dict[str, Any]) -> str:
        name = self.take(*self.numbers("Q")).decode(errors="surrogateescape")
        if not name or not name.isprintable():
            raise self.damaged(f"has the malformed name {name!r:.60}")
        if name in seen:
            raise self.damaged(f"lists {name} twice")
        return name

    def kind(self, key: str, known: tuple[str, ...]) -> str:
        (number,) = self.numbers("I")
        if number >= len(KINDS) or KINDS[number] not in known:
            raise self.damaged(f"gives {key} the value type {number}, which ggml does not read there")
        return KINDS[number]

    def value(self, key: str) -> Value:
        kind = item = self.kind(key, KINDS)
        start, length = self.at, 1
        if kind == "array":
            item, (length,) = self.kind(key, ("string", *STRUCT_CODES)), self.numbers("Q")
        self.items += length
        if self.items > MAX_ITEMS:
            raise self.damaged(f"lists {self.items:,} values, over {MAX_ITEMS:,}")
        if item == "string":
            self.skip_strings(length)
        else:
            self.at += length * struct.calcsize("<" + STRUCT_CODES[item])
        size, self.at = self.at - start, start
        return Value(kind, self.take(size))

    def skip_strings(self, count: int) -> None:
        at, buffer, unpack = self.at, self.buffer, LENGTH.unpack_from
        for _ in range(count):
            if at + 8 > len(buffer):
                self.reach(at + 8)
            at += 8 + unpack(buffer, at)[0]
        self.at = at


def _damaged(file: SourceFile, fault: str) -> ConvlibError:
    return ConvlibError(f"{file.name} {fault}. Download it again.")


def _alignment(file: SourceFile, metadata: dict[str, Value]) -> int:
    value = metadata.get(ALIGNMENT_KEY)
    if value is None:
        return ALIGNMENT
    if value.kind != "u32" or value.decode().bit_count() != 1:
        raise _damaged(file, f"has a {ALIGNMENT_KEY} that is not a u32 power of two")
    return value.decode()


def _header(file: SourceFile, contents: _Contents) -> Header:
    alignment, tensors = _alignment(file, contents.metadata), {}
    start = end = contents.size + -contents.size % alignment
    for name, (*lengths, number, offset) in contents.entries.items():
        if number not in TYPE_NAMES:
            raise ConvlibError(f"{name} in {file.name} has the ggml type {number}, which convlib does not know.")
        type_name, shape = TYPE_NAMES[number], tuple(reversed(lengths))
        kind, columns = TYPES[type_name], lengths[0] if lengths else 1
        if columns % kind.block_size:
            raise _damaged(file, f"gives {name} rows of {columns:,}, which are not whole blocks of {type_name}")
        end += -end % alignment
        if start + offset != end:
            raise _damaged(file, f"puts {name} at offset {offset:,}, where {end - start:,} is due")
        if kind.block_size == 1:
            data = Stored(shape, type_name, file, end, name)
        else:
            data = Stored((*shape[:-1], kind.row_bytes(columns)), "U8", file, end, name)
        end += data.nbytes
        if end > file.size:
            raise Incomplete(f"{file.name} is shorter than its header says, from {name} on. Download it again.")
        tensors[name] = GgufTensor(type_name, shape, data)
    return Header(contents.version, contents.metadata, tensors)
