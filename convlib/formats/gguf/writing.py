"""Laying out a GGUF file: the header, then each tensor, all padded to the alignment."""

import struct
from collections.abc import Callable, Mapping

from convlib.artifact import Slot
from convlib.errors import ConvlibError
from convlib.formats.gguf.reading import MAGIC
from convlib.formats.gguf.tensors import ALIGNMENT, ALIGNMENT_KEY, MAX_AXES, MAX_NAME_BYTES, TYPES, GgufTensor
from convlib.formats.gguf.values import KINDS, Metadata, string

VERSION = 3


def header_bytes(metadata: Metadata, tensors: Mapping[str, GgufTensor]) -> bytes:
    """The header without the padding after it. With no tensors, that is a whole file."""
    runs = [MAGIC, struct.pack("<IQQ", VERSION, len(tensors), len(metadata))]
    for key, value in metadata.items():
        runs += string(key).data, struct.pack("<I", KINDS.index(value.kind)), value.data
    offset, alignment = 0, _alignment(metadata)
    for name, tensor in tensors.items():
        axes = len(tensor.shape)
        if len(name.encode()) > MAX_NAME_BYTES or axes > MAX_AXES:
            raise ConvlibError(f"GGUF cannot hold {name}: it allows {MAX_NAME_BYTES}-byte names and {MAX_AXES} axes.")
        entry = struct.pack(f"<I{axes}QIQ", axes, *reversed(tensor.shape), TYPES[tensor.type].id, offset)
        runs += string(name).data, entry
        offset += tensor.data.nbytes + -tensor.data.nbytes % alignment
    return b"".join(runs)


def file_parts(
    metadata: Metadata, tensors: Mapping[str, GgufTensor], piece: Callable[[str], str] = lambda name: ""
) -> list[bytes | Slot]:
    """An Artifact's parts, with keys and tensors in the order given. `piece` labels a tensor's task by its name."""
    header, alignment = header_bytes(metadata, tensors), _alignment(metadata)
    parts: list[bytes | Slot] = [header + bytes(-len(header) % alignment)]
    for name, tensor in tensors.items():
        parts.append(Slot(name, tensor.data, piece(name)))
        if padding := -tensor.data.nbytes % alignment:
            parts.append(bytes(padding))
    return parts


def _alignment(metadata: Metadata) -> int:
    return metadata[ALIGNMENT_KEY].decode() if ALIGNMENT_KEY in metadata else ALIGNMENT
