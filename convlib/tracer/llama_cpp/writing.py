"""Taking from the converter's GGUF writer what it would write."""

from typing import Any, NamedTuple

import gguf
import numpy as np
import torch

from convlib.formats.gguf import array, strings
from convlib.tracer.llama_cpp import Untraceable
from convlib.tracer.llama_cpp.recording import Array, Node, node_of

FLOAT_TYPES = {"F32": np.float32, "F16": np.float16}


class Captured(NamedTuple):
    metadata: dict[str, tuple[int, bytes]]
    tensors: dict[str, tuple[str, tuple[int, ...], Node]]
    """Each one's ggml type, shape and values."""


def capture_files() -> list[Captured]:
    """The list grows by each file that the converter finishes."""
    files: list[Captured] = []

    def finish(writer: Any, **_: Any) -> None:
        metadata = {key: (int(entry.type), _packed(writer, entry)) for key, entry in writer.kv_data[0].items()}
        tensors = {
            name: (info.dtype.name, tuple(map(int, info.shape)), _node(info.tensor))
            for name, info in writer.tensors[0].items()
        }
        files.append(Captured(metadata, tensors))

    gguf.quants.quantize = _quantize  # type: ignore[assignment]
    writer: Any = gguf.GGUFWriter
    writer.write_header_to_file = writer.write_kv_data_to_file = lambda *_, **__: None
    writer.write_tensors_to_file = finish
    return files


def _quantize(data: Any, kind: Any) -> Array:
    """The shape and type of the result, still with the values from before: the parent encodes them."""
    node, shape = _node(data), tuple(data.shape)
    if kind.name in FLOAT_TYPES:
        return Array(node, shape, np.dtype(FLOAT_TYPES[kind.name]))
    if shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
        raise gguf.QuantError(f"rows of {shape[-1]} do not fit {kind.name}")
    return Array(node, gguf.quant_shape_to_byte_shape(shape, kind), np.dtype(np.uint8))


def _node(data: Any) -> Node:
    data = gguf.LazyNumpyTensor.to_eager(data)
    if isinstance(data, Array):
        return data.node
    if isinstance(data, np.ndarray | np.generic):
        return node_of(torch.tensor(np.array(data, order="C")))
    if chunks := getattr(data, "_chunks", None):
        # A table too large to join in memory, as functions that each give some of its rows.
        parts = [_node(chunk()) for chunk in chunks]
        shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
        return Node("cat.default", parts[0].dtype, shape, [parts], {})
    raise Untraceable(f"it writes a {type(data).__name__}")


def _packed(writer: Any, entry: Any) -> bytes:
    """The writer's own packing takes seconds for a vocabulary."""
    value = entry.value
    if isinstance(value, list) and value and entry.sub_type is None:
        kinds = set(map(type, value))
        if kinds == {str}:
            return strings(value).data
        if kinds == {float}:
            return array("f32", value).data
        if all(issubclass(kind, int) and kind is not bool for kind in kinds):
            return array("i32", value).data
    return bytes(writer._pack_val(value, entry.type, add_vtype=False, sub_type=entry.sub_type))
