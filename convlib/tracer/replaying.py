"""The operations that every tracer records, and turning them into lazy tensors."""

from base64 import b64decode
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from convlib.tensor.base import Tensor
from convlib.tensor.cast import cast
from convlib.tensor.dtypes import SHORT_NAMES
from convlib.tensor.elementwise import arithmetic
from convlib.tensor.encoding import decode, encode
from convlib.tensor.ggml_encoding import GgmlEncoding
from convlib.tensor.layout import broadcast, concatenate, reinterpret, reshape, slice_axis, transpose
from convlib.tensor.mlx_encoding import mlx_encoding
from convlib.tensor.stored import Constant
from convlib.tensor.whole import Whole


class Operation(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    inputs: tuple[int, ...]
    """The index of an earlier operation, or `~n` for the nth source."""
    arguments: list[Any]


def replay(operations: Sequence[Operation], outputs: Mapping[str, int], sources: Sequence[Tensor]) -> dict[str, Tensor]:
    results: list[Tensor] = []

    def at(index: int) -> Tensor:
        return results[index] if index >= 0 else sources[~index]

    for operation in operations:
        tensor = _apply(operation, [at(index) for index in operation.inputs])
        assert (tensor.shape, tensor.dtype) == (operation.shape, SHORT_NAMES[operation.dtype]), operation
        results.append(tensor)
    return {name: at(index) for name, index in outputs.items()}


def _apply(operation: Operation, inputs: list[Tensor]) -> Tensor:
    dtype = SHORT_NAMES[operation.dtype]
    call: list[Any] = [operation.name, *operation.arguments]
    match call:
        case "constant", data:
            return Constant(operation.shape, dtype, b64decode(data))
        case ["reshape"]:
            return reshape(inputs[0], operation.shape)
        case "broadcast", _:
            return broadcast(inputs[0], operation.shape)
        case "transpose", axes:
            return transpose(inputs[0], axes)
        case "concatenate", axis:
            return concatenate(inputs, axis)
        case "slice", starts, strides, lengths:
            return _sliced(inputs[0], starts, strides, lengths)
        case "pad", axes, before, after:
            return _padded(inputs[0], inputs[1], axes, before, after)
        case "arithmetic", kind:
            return arithmetic(kind, *inputs)
        case ["cast"]:
            return cast(inputs[0], dtype)
        case ["view"]:
            return reinterpret(inputs[0], dtype)
        case ["mxfp4"]:
            return _ggml_mxfp4(*inputs)
        case "whole", program, digest, elements:
            return Whole(operation.shape, dtype, tuple(inputs), program, digest, elements)
    raise AssertionError(operation)


def _ggml_mxfp4(codes: Tensor, scales: Tensor) -> Tensor:
    """ggml's blocks with the same codes as Hugging Face's, which are MLX's too."""
    values = decode([reinterpret(codes, "U32"), scales], mlx_encoding("mxfp4"), 2 * codes.shape[-1], "BF16")
    (blocks,) = encode(values, GgmlEncoding("MXFP4"))
    return blocks


def _sliced(tensor: Tensor, *bounds: Any) -> Tensor:
    for axis, (start, stride, length) in enumerate(zip(*bounds, strict=True)):
        tensor = slice_axis(tensor, axis, start, start + length * stride, stride)
    return tensor


def _padded(tensor: Tensor, value: Tensor, *widths: Any) -> Tensor:
    for axis, before, after in zip(*widths, strict=True):
        outer, inner = tensor.shape[:axis], tensor.shape[axis:][1:]
        low, high = ([broadcast(value, (*outer, width, *inner))] if width else [] for width in (before, after))
        tensor = concatenate([*low, tensor, *high], axis)
    return tensor
