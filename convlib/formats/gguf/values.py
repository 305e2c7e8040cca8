"""Typed metadata values. Each is held as its bytes in the file, so a vocabulary is cheap to keep, cache and write."""

import struct
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from convlib.errors import ConvlibError

# In the order of their ids.
KINDS = ("u8", "i8", "u16", "i16", "u32", "i32", "f32", "bool", "string", "array", "u64", "i64", "f64")
STRUCT_CODES = {kind: code for kind, code in zip(KINDS, "BbHhIif?  Qqd", strict=True) if code != " "}
LENGTH = struct.Struct("<Q")
ARRAY_HEAD = struct.Struct("<IQ")
STRINGS_AT_ONCE = 2_000


class Value(NamedTuple):
    kind: str
    """One of KINDS. Loaders insist on the exact one."""
    data: bytes

    @property
    def items(self) -> tuple[str, int]:
        """An array's kind of item and its length."""
        number, length = ARRAY_HEAD.unpack_from(self.data)
        return KINDS[number], length

    def decode(self) -> Any:
        """The number, bool, str or list. Bytes that are not UTF-8 are replaced."""
        if self.kind == "string":
            return self.data[LENGTH.size :].decode(errors="replace")
        if self.kind != "array":
            return struct.unpack("<" + STRUCT_CODES[self.kind], self.data)[0]
        (kind, length), at = self.items, ARRAY_HEAD.size
        if kind != "string":
            return list(struct.unpack_from(f"<{length}{STRUCT_CODES[kind]}", self.data, at))
        texts = []
        for _ in range(length):
            start = at + LENGTH.size
            at = start + LENGTH.unpack_from(self.data, at)[0]
            texts.append(self.data[start:at].decode(errors="replace"))
        return texts


Metadata = Mapping[str, Value]


def scalar(kind: str, number: float) -> Value:
    return Value(kind, _packed(kind, [number]))


def u32(number: int) -> Value:
    return scalar("u32", number)


def u64(number: int) -> Value:
    return scalar("u64", number)


def f32(number: float) -> Value:
    return scalar("f32", number)


def shortest(number: float) -> float:
    """The number of fewest digits with the same F32 value, which is most likely the one that was typed."""
    return float(str(np.float32(number)))


def boolean(flag: bool) -> Value:
    return scalar("bool", flag)


def string(text: str) -> Value:
    # A folder's name may hold bytes that are not UTF-8.
    encoded = text.encode(errors="replace")
    return Value("string", LENGTH.pack(len(encoded)) + encoded)


def array(kind: str, numbers: Sequence[float]) -> Value:
    return Value("array", ARRAY_HEAD.pack(KINDS.index(kind), len(numbers)) + _packed(kind, numbers))


def strings(texts: Iterable[str]) -> Value:
    """An array of strings. Given a generator, it holds only a batch of them at a time."""
    runs, length, encoded = [], 0, map(str.encode, texts)
    while batch := list(islice(encoded, STRINGS_AT_ONCE)):
        runs.append(b"".join(chain.from_iterable(zip(map(LENGTH.pack, map(len, batch)), batch, strict=True))))
        length += len(batch)
    return Value("array", b"".join((ARRAY_HEAD.pack(KINDS.index("string"), length), *runs)))


def _packed(kind: str, numbers: Sequence[float]) -> bytes:
    try:
        return struct.pack(f"<{len(numbers)}{STRUCT_CODES[kind]}", *numbers)
    except (struct.error, OverflowError):
        raise ConvlibError(f"GGUF cannot hold {list(numbers)!r:.60} as {kind}. Check the model's settings.") from None
