import struct

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from convlib.errors import ConvlibError
from convlib.files import SourceFile
from convlib.formats.gguf import (
    GgufTensor,
    array,
    boolean,
    f32,
    file_parts,
    header_bytes,
    plain,
    read_header,
    scalar,
    string,
    strings,
    u32,
    u64,
)
from convlib.tensor.stored import constant

NORM = np.arange(5, dtype=np.float32)
BLOCKS = np.arange(2 * 3 * 34, dtype=np.uint8).reshape(2, 3, 34)
METADATA = {
    "general.architecture": string("llama"),
    "count": u32(7),
    "big": u64(1 << 40),
    "small": scalar("i8", -3),
    "real": f32(0.5),
    "flag": boolean(True),
    "tokens": strings(["a", "", "🦙 é"]),
    "types": array("i32", [1, -2]),
}
TENSORS = {"norm": plain(constant(NORM)), "experts": GgufTensor("Q8_0", (2, 3, 32), constant(BLOCKS))}


class InMemory(SourceFile):
    def __init__(self, data, size=None):
        self.name, self.identity, self.data, self.size = "model.gguf", None, bytes(data), size or len(data)

    def read_into(self, offset, buffer):
        assert offset + len(buffer) <= self.size
        buffer[:] = self.data[offset : offset + len(buffer)].ljust(len(buffer), b"\0")


def written(metadata=METADATA, tensors=TENSORS):
    return b"".join(
        it if isinstance(it, bytes) else it.tensor.numpy().tobytes() for it in file_parts(metadata, tensors)
    )


def written_by_gguf_py(path, alignment=None):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_uint32("count", 7)
    writer.add_uint64("big", 1 << 40)
    writer.add_int8("small", -3)
    writer.add_float32("real", 0.5)
    writer.add_bool("flag", True)
    writer.add_array("tokens", ["a", "", "🦙 é"])
    writer.add_array("types", [1, -2])
    if alignment:
        writer.add_custom_alignment(alignment)
    writer.add_tensor("norm", NORM)
    writer.add_tensor("experts", BLOCKS, raw_dtype=gguf.GGMLQuantizationType.Q8_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path.read_bytes()


@pytest.mark.parametrize("alignment", [None, 128])
def test_writes_the_bytes_of_gguf_py(tmp_path, alignment):
    metadata = METADATA | ({"general.alignment": u32(alignment)} if alignment else {})
    assert written(metadata) == written_by_gguf_py(tmp_path / "a.gguf", alignment)


@pytest.mark.parametrize("alignment", [None, 128])
def test_reads_what_gguf_py_wrote(tmp_path, alignment):
    header = read_header(InMemory(written_by_gguf_py(tmp_path / "a.gguf", alignment)))
    assert [header.get(key) for key in METADATA] == ["llama", 7, 1 << 40, -3, 0.5, True, ["a", "", "🦙 é"], [1, -2]]
    assert [(it.type, it.shape) for it in header.tensors.values()] == [("F32", (5,)), ("Q8_0", (2, 3, 32))]
    assert np.array_equal(header.tensors["norm"].data.numpy(), NORM)
    assert np.array_equal(header.tensors["experts"].data.numpy(), BLOCKS)


def test_reads_a_header_longer_than_its_first_read():
    tokens = [f"token {number}" for number in range(30_000)]
    assert read_header(InMemory(header_bytes({"tokens": strings(tokens)}, {}))).get("tokens") == tokens


def test_labels_pieces():
    assert [it.piece for it in file_parts({}, TENSORS, str.upper) if not isinstance(it, bytes)] == ["NORM", "EXPERTS"]


def test_refuses_what_gguf_cannot_hold():
    with pytest.raises(ConvlibError, match="63-byte names"):
        file_parts({}, {"n" * 64: TENSORS["norm"]})
    with pytest.raises(ConvlibError, match="as u32"):
        u32(-1)


def overwritten(after, skip, codes, *numbers):
    data = bytearray(written())
    struct.pack_into("<" + codes, data, data.index(after) + len(after) + skip, *numbers)
    return data


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (b"PK\3\4" + bytes(40), "is not GGUF"),
        (overwritten(b"GGUF", 0, "I", 1), "version 1"),
        (overwritten(b"GGUF", 0, "I", 3 << 24), "big-endian"),
        (overwritten(b"GGUF", 4, "Q", 1 << 60), "tensors and 8 keys"),
        (overwritten(b"count", 0, "I", 13), "count the value type 13"),
        (overwritten(b"tokens", 4, "I", 9), "tokens the value type 9"),
        (overwritten(b"tokens", 8, "Q", 1 << 60), "values, over"),
        (overwritten(b"tokens", 16, "Q", 1 << 63), "over 64 MiB"),
        (overwritten(b"types", 8, "Q", 1 << 60), "values, over"),
        (written().replace(b"small", b"count"), "lists count twice"),
        (written().replace(b"small", b"sm\nll"), "malformed name"),
        (written({"general.alignment": u32(32)}).replace(b"\4\0\0\0\x20", b"\4\0\0\0\0"), "power of two"),
        (overwritten(b"norm", 0, "I", 5), "5 axes"),
        (overwritten(b"norm", 12, "I", 99), "ggml type 99"),
        (overwritten(b"experts", 4, "Q", 33), "not whole blocks"),
        (overwritten(b"experts", 12, "Q", 1 << 62), "from experts on"),
        (overwritten(b"experts", 32, "Q", 0), "experts at offset 0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_names_each_fault(data, message):
    with pytest.raises(ConvlibError, match=message):
        read_header(InMemory(data))


def test_a_huge_count_in_a_huge_file_is_refused_unread():
    with pytest.raises(ConvlibError, match="values, over"):
        read_header(InMemory(overwritten(b"tokens", 8, "Q", 1 << 30), size=1 << 40))


def test_every_truncation_is_refused():
    data = written()
    padding = -BLOCKS.size % 32
    for length in range(len(data) - padding):
        with pytest.raises(ConvlibError, match=r"Download it again\.$"):
            read_header(InMemory(data[:length]))


@settings(max_examples=500)
@given(st.lists(st.tuples(st.integers(0, 400), st.binary(min_size=1, max_size=8)), min_size=1, max_size=3))
def test_damage_gives_one_line_or_a_readable_header(edits):
    data = bytearray(written())
    for at, new in edits:
        data[at : at + len(new)] = new
    try:
        header = read_header(InMemory(data))
    except ConvlibError as error:
        assert len(str(error).splitlines()) == 1
    else:
        for value in header.metadata.values():
            value.decode()
        assert all(it.data.offset + it.data.nbytes <= len(data) for it in header.tensors.values())
