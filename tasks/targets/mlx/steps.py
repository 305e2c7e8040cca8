"""Turning the steps of a trace into lazy tensors."""

from base64 import b64decode
from collections.abc import Mapping, Sequence
from typing import Any

from convlib.tasks.targets.mlx.tracing import Step
from convlib.tensor.base import Tensor
from convlib.tensor.cast import cast
from convlib.tensor.dtypes import SHORT_NAMES
from convlib.tensor.elementwise import arithmetic
from convlib.tensor.layout import broadcast, concatenate, reinterpret, reshape, slice_axis, transpose
from convlib.tensor.stored import Constant
from convlib.tensor.whole import Whole


def replay(
    steps: Sequence[Step | None], outputs: Mapping[str, int], sources: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    results: dict[int, Tensor] = {}
    for index, step in enumerate(steps):
        if step:
            tensor = results[index] = _apply(step, [results[earlier] for earlier in step.inputs], sources)
            assert (tensor.shape, tensor.dtype) == (step.shape, SHORT_NAMES[step.dtype]), step
    return {name: results[index] for name, index in outputs.items()}


def unused(steps: Sequence[Step | None], outputs: Mapping[str, int]) -> list[str]:
    """The sources that no output is computed from."""
    needed = set(outputs.values())
    for index in reversed(range(len(steps))):
        if index in needed and (step := steps[index]):
            needed.update(step.inputs)
    sources = ((index, step) for index, step in enumerate(steps) if step and step.operation == "source")
    return [step.arguments[0] for index, step in sources if index not in needed]


def _apply(step: Step, inputs: list[Tensor], sources: Mapping[str, Tensor]) -> Tensor:
    dtype = SHORT_NAMES[step.dtype]
    call: list[Any] = [step.operation, *step.arguments]
    match call:
        case "source", name:
            return sources[name]
        case "constant", data:
            return Constant(step.shape, dtype, b64decode(data))
        case ["reshape"]:
            return reshape(inputs[0], step.shape)
        case "broadcast", _:
            return broadcast(inputs[0], step.shape)
        case "transpose", axes:
            return transpose(inputs[0], axes)
        case "concatenate", axis:
            return concatenate(inputs, axis)
        case "slice", starts, strides, lengths:
            return _sliced(inputs[0], starts, strides, lengths)
        case "pad", axes, before, after:
            return _padded(inputs[0], inputs[1], axes, before, after)
        case "arithmetic", operation:
            return arithmetic(operation, *inputs)
        case ["cast"]:
            return cast(inputs[0], dtype)
        case ["view"]:
            return reinterpret(inputs[0], dtype)
        case "whole", program, digest, elements:
            return Whole(step.shape, dtype, tuple(inputs), program, digest, elements)
    raise AssertionError(step)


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
