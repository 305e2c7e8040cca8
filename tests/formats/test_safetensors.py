"""The reader and the writer, against the safetensors library."""

import json
import math

import numpy as np
import pytest
import safetensors
from hypothesis import given, settings
from hypothesis import strategies as st

from convlib.artifact import Slot
from convlib.errors import ConvlibError
from convlib.files import SourceFile
from convlib.formats.safetensors import Incomplete, file_parts, read_header
from convlib.tensor.dtypes import ITEM_SIZES
from convlib.tensor.stored import Constant


class Bytes(SourceFile):
    def __init__(self, data):
        self.data, self.name, self.size, self.identity = data, "weights.safetensors", len(data), None

    def read_into(self, offset, buffer):
        buffer[:] = self.data[offset : offset + len(buffer)]


def pack(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(first, last, shape=None, dtype="U8"):
    return {"dtype": dtype, "shape": [last - first] if shape is None else shape, "data_offsets": [first, last]}


def ours(data):
    tensors = read_header(Bytes(data)).tensors
    return {name: (t.dtype, list(t.shape), t.numpy().tobytes()) for name, t in tensors.items()}


def theirs(data):
    return {name: (t["dtype"], t["shape"], bytes(t["data"])) for name, t in safetensors.deserialize(data)}


def assert_same_verdict(data):
    try:
        expected = theirs(data)
    except safetensors.SafetensorError:
        with pytest.raises(ConvlibError, match=r"weights\.safetensors") as caught:
            ours(data)
        assert str(caught.value).isprintable()
        return
    try:
        assert ours(data) == expected
    except ConvlibError as error:
        # Stricter on purpose: the library lets the last of two names win, and takes any name, type and rank.
        assert any(reason in str(error) for reason in ("twice", "cannot be printed", "does not read", "too large"))


@st.composite
def constants(draw):
    dtype, shape = draw(st.sampled_from(sorted(ITEM_SIZES))), tuple(draw(st.lists(st.integers(0, 3), max_size=3)))
    size = math.prod(shape) * ITEM_SIZES[dtype]
    return Constant(shape, dtype, np.random.default_rng(size).bytes(size))


def written(tensors, metadata=None):
    parts = file_parts(tensors, metadata or {"format": "pt"})
    return b"".join(part.tensor.data if isinstance(part, Slot) else part for part in parts)


models = st.dictionaries(st.text('ab.é"\\ 名', min_size=1, max_size=4), constants(), min_size=1, max_size=4)
numbers = st.integers(-1, 9) | st.sampled_from([2**32, 2**63, 2**64, 10**400, 1.0, True, float("nan")])
values = st.recursive(
    numbers | st.none() | st.sampled_from(["U8", "F32", "F4", "u8", "", "\ud800"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["a", "dtype", "shape"]), inner),
    max_leaves=4,
)


@given(models)
def test_the_library_reads_what_we_write_and_so_do_we(tensors):
    data = written(tensors)
    assert theirs(data) == ours(data) == {name: (t.dtype, list(t.shape), t.data) for name, t in tensors.items()}
    assert all(t.offset % ITEM_SIZES[t.dtype] == 0 for t in read_header(Bytes(data)).tensors.values())


@settings(max_examples=400)
@given(models, st.data())
def test_a_damaged_byte_gets_the_librarys_verdict(tensors, draw):
    data = bytearray(written(tensors))
    at = draw.draw(st.integers(0, 7 + int.from_bytes(data[:8], "little")))
    data[at] = draw.draw(st.sampled_from(b'0123456789-.e" ,:[]{}\\\0\n\xff') | st.integers(0, 255))
    assert_same_verdict(bytes(data))


@settings(max_examples=400)
@given(st.sampled_from(["a", "b", "__metadata__"]), st.sampled_from([None, "dtype", "shape", "data_offsets"]), values)
def test_a_wrong_value_gets_the_librarys_verdict(name, field, value):
    header = {"__metadata__": {}, "a": entry(0, 4), "b": entry(4, 4)}
    header[name] = header[name] | {field: value} if field else value
    assert_same_verdict(pack(header, b"1234"))


@pytest.mark.parametrize(
    "data",
    [
        pack({}),
        pack(b" {}\n"),
        pack(b"\xef\xbb\xbf{}"),
        pack(b"{}\0\0"),
        pack(b""),
        pack(b"[" * 100_000),
        pack({"__metadata__": None, "a": entry(0, 1)}, b"x"),
        pack({"__metadata__": {"step": 5}, "a": entry(0, 1)}, b"x"),
        pack({"__metadata__": [], "a": entry(0, 1)}, b"x"),
        pack({"a": entry(0, 1) | {"note": 1}}, b"x"),
        pack({"a": entry(0, 1) | {"note": float("nan")}}, b"x"),
        pack({"a": entry(0, 0, [0, 2**64])}),
        pack({"a": entry(0, 0, [2**62, 2**62, 0])}),
        pack({"a": entry(0, 0, [0, 2**62, 2**62])}),
        pack({"a": entry(0, 1, [1] * 100)}, b"x"),
        pack({"b": entry(1, 2), "empty": entry(1, 1), "a": entry(0, 1)}, b"xy"),
        pack({"a": entry(0, 2), "empty": entry(1, 1)}, b"xy"),
    ],
    ids=lambda data: repr(data[8:70]),
)
def test_an_odd_header_gets_the_librarys_verdict(data):
    assert_same_verdict(data)


def test_every_truncation_is_incomplete():
    data = pack({"a": entry(0, 4), "b": entry(4, 6)}, b"123456")
    for length in range(len(data)):
        with pytest.raises(Incomplete, match="Download it again"):
            ours(data[:length])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (pack(b'{"a":%s,"a":%s}' % ((json.dumps(entry(0, 1)).encode(),) * 2), b"x"), "lists 'a' twice"),
        (pack({"a": entry(0, 2), "b": entry(1, 3)}, b"xyz"), "b in weights.safetensors overlaps"),
        (pack({"a": entry(0, 1), "b": entry(900, 901)}, b"xy"), "b in weights.safetensors starts after a gap"),
        (pack({"a": entry(0, 1), "b": entry(1, 3)}, b"xy"), "1 byte shorter than its header says, from b on"),
        (pack({"a": entry(0, 1)}, b"xyz"), "2 bytes longer"),
        (pack({"a": entry(0, 3, [2], "F16")}, b"xyz"), "a in weights.safetensors has 3 bytes"),
        (pack({"a": entry(0, 1, [2], "F4")}, b"x"), "a in weights.safetensors has the type 'F4'"),
        (pack({"a\x1b[2J": entry(0, 1)}, b"x"), "cannot be printed"),
        ((100_000_001).to_bytes(8, "little") + b"{}", "over 100 MB"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 5\n", "git lfs pull"),
        (b"GGUF\3\0\0\0" + bytes(64), "is GGUF"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_fault_is_named(data, message):
    with pytest.raises(ConvlibError, match=message):
        ours(data)
