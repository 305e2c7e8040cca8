"""The GGUF layout, version 3, little-endian."""

from convlib.formats.gguf.reading import MAGIC, Header, read_header
from convlib.formats.gguf.tensors import TYPES, GgmlType, GgufTensor, plain
from convlib.formats.gguf.values import Metadata, Value, array, boolean, f32, scalar, string, strings, u32, u64
from convlib.formats.gguf.writing import file_parts, header_bytes

__all__ = [
    "MAGIC",
    "TYPES",
    "GgmlType",
    "GgufTensor",
    "Header",
    "Metadata",
    "Value",
    "array",
    "boolean",
    "f32",
    "file_parts",
    "header_bytes",
    "plain",
    "read_header",
    "scalar",
    "string",
    "strings",
    "u32",
    "u64",
]
