"""From torch's operators to convlib's operations. What has none becomes a program for torch.

The converter widens every weight to F32 before it moves any of it. Here a widening waits until arithmetic needs it,
so a weight that is only moved keeps its stored type, and with that its codes if it was quantized.
"""

import math
from base64 import b64encode
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from convlib.tracer.llama_cpp import Untraceable
from convlib.tracer.llama_cpp.recording import Node, from_raw, raw
from convlib.tracer.replaying import Operation

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
RESHAPES = ("view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze", "clone", "alias", "detach")
ARITHMETIC = {"add": "add", "sub": "subtract", "mul": "multiply", "div": "divide", "neg": "negative"}
FILLED = {"zeros_like": 0, "new_zeros": 0, "empty_like": 0, "new_empty": 0, "ones_like": 1, "new_ones": 1}
# Each run of an index is a read of its own for every tile.
MOST_RUNS = 256


class Lowered(NamedTuple):
    place: int
    """Of the operation or source."""
    dtype: torch.dtype
    """The node's own, or a narrower float that holds its values exactly."""
    shape: tuple[int, ...]


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Lowering:
    def __init__(self, computed: Callable[[Node], int]) -> None:
        """`computed` numbers the source that stands for a node which only torch can compute."""
        self.operations: list[Operation] = []
        self._computed = computed
        self._done: dict[Node, Lowered] = {}

    def lower(self, node: Node) -> Lowered:
        if node not in self._done:
            rule = rule_for(node)
            self._done[node] = rule(self, node) if rule else Lowered(~self._computed(node), node.dtype, node.shape)
        return self._done[node]

    def exactly(self, node: Node) -> Lowered:
        return self.cast(self.lower(node), node.dtype)

    def cast(self, value: Lowered, dtype: torch.dtype) -> Lowered:
        return value if value.dtype == dtype else self.add("cast", value.shape, [value], dtype=dtype)

    def add(
        self, name: str, shape: Sequence[int], inputs: Sequence[Lowered], *arguments: Any, dtype: Any = None
    ) -> Lowered:
        dtype = dtype or inputs[0].dtype
        places = tuple(value.place for value in inputs)
        self.operations.append(Operation(name, type_name(dtype), tuple(shape), places, list(arguments)))
        return Lowered(len(self.operations) - 1, dtype, tuple(shape))

    def constant(self, tensor: torch.Tensor) -> Lowered:
        return self.add("constant", tensor.shape, [], b64encode(raw(tensor)).decode(), dtype=tensor.dtype)

    def reshape(self, value: Lowered, shape: Sequence[int]) -> Lowered:
        return value if value.shape == tuple(shape) else self.add("reshape", shape, [value])

    def broadcast(self, value: Lowered, shape: Sequence[int]) -> Lowered:
        return self.add("broadcast", shape, [value], list(shape))

    def slice(self, value: Lowered, axis: int, kept: range) -> Lowered:
        starts, strides, shape = [0] * len(value.shape), [1] * len(value.shape), list(value.shape)
        starts[axis], strides[axis], shape[axis] = kept.start, kept.step, len(kept)
        return self.add("slice", shape, [value], starts, strides, shape)

    def concatenate(self, parts: Sequence[Lowered], axis: int, node: Node) -> Lowered:
        parts = [part for part in parts if math.prod(part.shape)] or parts
        if len({part.dtype for part in parts}) > 1:
            parts = [self.cast(part, node.dtype) for part in parts]
        return self.add("concatenate", node.shape, parts, axis)


Rule = Callable[[Lowering, Node], Lowered]


def rule_for(node: Node) -> Rule | None:
    """How convlib computes the node to the same bytes as torch, if it can."""
    name, _, overload = node.operator.partition(".")
    if name == "lost":
        raise Untraceable(node.args[0])
    if node.operator == "view.dtype":
        return _reinterpreted
    if name in RESHAPES:
        return _reshaped
    if name in FILLED:
        return _filled
    if name in MOVES:
        return MOVES[name]
    only_floats = all(each.dtype in FLOATS for each in (node, *node.inputs))
    if name in ("cat", "stack") and (only_floats or all(part.dtype == node.dtype for part in node.inputs)):
        return _joined
    if name in ("_to_copy", "copy") and (only_floats or node.inputs[-1].dtype == node.dtype):
        return _converted
    if name in ARITHMETIC and "mode" not in overload and only_floats and _rounds_alike(node):
        return _arithmetic
    if name in ("slice_scatter", "select_scatter") and _scattered_range(node)[1].step == 1:
        return _scattered
    if name == "constant_pad_nd" and min(node.args[1]) >= 0:
        return _padded
    if name in ("index", "index_select") and _index_runs(node):
        return _indexed
    return None


def _source(lowering: Lowering, node: Node) -> Lowered:
    return Lowered(~node.args[0], node.dtype, node.shape)


def _constant(lowering: Lowering, node: Node) -> Lowered:
    return lowering.constant(from_raw(node.args[0], node.dtype, node.shape))


def _reinterpreted(lowering: Lowering, node: Node) -> Lowered:
    return lowering.add("view", node.shape, [lowering.exactly(node.args[0])], dtype=node.dtype)


def _reshaped(lowering: Lowering, node: Node) -> Lowered:
    return lowering.reshape(lowering.lower(node.args[0]), node.shape)


def _filled(lowering: Lowering, node: Node) -> Lowered:
    value = torch.tensor(FILLED[node.operator.partition(".")[0]], dtype=node.dtype)
    return lowering.broadcast(lowering.constant(value), node.shape)


def _expanded(lowering: Lowering, node: Node) -> Lowered:
    return lowering.broadcast(lowering.lower(node.args[0]), node.shape)


def _repeated(lowering: Lowering, node: Node) -> Lowered:
    tensor, counts = node.args
    lengths = [1] * (len(counts) - len(tensor.shape)) + list(tensor.shape)
    once = lowering.reshape(lowering.lower(tensor), [size for length in lengths for size in (1, length)])
    often = lowering.broadcast(once, [size for pair in zip(counts, lengths, strict=True) for size in pair])
    return lowering.reshape(often, node.shape)


def _transposed(lowering: Lowering, node: Node) -> Lowered:
    tensor, *which = node.args
    axes = list(range(len(node.shape)))
    if node.operator.startswith("permute"):
        axes = which[0]
    elif axes:
        first, second = which or (0, -1)
        axes[first], axes[second] = axes[second], axes[first]
    return lowering.add("transpose", node.shape, [lowering.lower(tensor)], axes)


def _range(
    operator: str, shape: Sequence[int], dim: int = 0, start: Any = None, end: int | None = None, step: int = 1
) -> tuple[int, range]:
    """The axis, and the part of it that the arguments of `slice` or `select` stand for."""
    if operator.startswith("select"):
        start %= shape[dim]
        end = start + 1
    return dim % len(shape), range(shape[dim])[start:end:step]


def _sliced(lowering: Lowering, node: Node) -> Lowered:
    tensor, *where = node.args
    axis, kept = _range(node.operator, tensor.shape, *where, **node.kwargs)
    return lowering.reshape(lowering.slice(lowering.lower(tensor), axis, kept), node.shape)


def _scattered_range(node: Node) -> tuple[int, range]:
    return _range(node.operator, node.shape, *node.args[2:], **node.kwargs)


def _scattered(lowering: Lowering, node: Node) -> Lowered:
    base, value = map(lowering.lower, node.args[:2])
    axis, replaced = _scattered_range(node)
    before = lowering.slice(base, axis, range(replaced.start))
    after = lowering.slice(base, axis, range(replaced.start + len(replaced), node.shape[axis]))
    value = lowering.reshape(value, (*node.shape[:axis], len(replaced), *node.shape[axis + 1 :]))
    return lowering.concatenate([before, value, after], axis, node)


def _joined(lowering: Lowering, node: Node) -> Lowered:
    axis = (node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", 0)) % len(node.shape)
    parts = [lowering.lower(part) for part in node.args[0]]
    if node.operator.startswith("stack"):
        parts = [lowering.reshape(part, (*part.shape[:axis], 1, *part.shape[axis:])) for part in parts]
    return lowering.concatenate(parts, axis, node)


def _converted(lowering: Lowering, node: Node) -> Lowered:
    value = lowering.lower(node.inputs[-1])
    if node.dtype != torch.float32:
        value = lowering.cast(value, node.dtype)
    return value if value.shape == node.shape else lowering.broadcast(value, node.shape)


def _rounds_alike(node: Node) -> bool:
    """In 16 bits, torch rounds a second operand first for some operators and not for others."""
    if node.kwargs.get("alpha", 1) != 1 or len(node.args) > 2 or not isinstance(node.args[0], Node):
        return False
    if node.dtype == torch.float32:
        return True
    numbers = [value for value in node.args if not isinstance(value, Node)]
    are_exact = all(torch.tensor(number, dtype=node.dtype).item() == number for number in numbers)
    is_scaling = node.operator.startswith(("mul", "div"))
    return (are_exact or is_scaling) and all(each.dtype == node.dtype for each in node.inputs)


def _arithmetic(lowering: Lowering, node: Node) -> Lowered:
    first = lowering.cast(lowering.lower(node.args[0]), node.dtype)
    others = [
        lowering.lower(value) if isinstance(value, Node) else lowering.constant(torch.tensor(float(value)))
        for value in node.args[1:]
    ]
    return lowering.add("arithmetic", node.shape, [first, *others], ARITHMETIC[node.operator.partition(".")[0]])


def _padded(lowering: Lowering, node: Node) -> Lowered:
    tensor, widths, *given = node.args
    filling = given[0] if given else 0
    value = lowering.exactly(tensor) if filling else lowering.lower(tensor)
    axes = [len(node.shape) - 1 - index for index in range(len(widths) // 2)]
    inputs = [value, lowering.constant(torch.tensor(filling, dtype=value.dtype))]
    return lowering.add("pad", node.shape, inputs, axes, widths[::2], widths[1::2])


def _index_runs(node: Node) -> tuple[int, list[range]] | None:
    """The axis and the ranges that one constant list of indexes picks, if they are few."""
    if node.operator.startswith("index_select"):
        tensor, axis, index = node.args
    else:
        tensor, (*skipped, index) = node.args
        axis = len(skipped)
        if any(skipped):
            return None
    if index is None or index.operator != "constant" or len(index.shape) != 1 or not index.shape[0]:
        return None
    picked = (from_raw(index.args[0], index.dtype, index.shape) % tensor.shape[axis]).tolist()
    cuts = [0, *(at for at in range(1, len(picked)) if picked[at] != picked[at - 1] + 1), len(picked)]
    runs = [range(picked[start], picked[stop - 1] + 1) for start, stop in pairwise(cuts)]
    return (axis % len(tensor.shape), runs) if len(runs) <= MOST_RUNS or axis == 0 else None


def _indexed(lowering: Lowering, node: Node) -> Lowered:
    found = _index_runs(node)
    assert found
    axis, runs = found
    value = lowering.lower(node.args[0])
    return lowering.concatenate([lowering.slice(value, axis, run) for run in runs], axis, node)


def _mxfp4(lowering: Lowering, node: Node) -> Lowered:
    return lowering.add("mxfp4", node.shape, [lowering.lower(part) for part in node.args])


MOVES: dict[str, Rule] = {
    "source": _source,
    "constant": _constant,
    "mxfp4": _mxfp4,
    "expand": _expanded,
    "repeat": _repeated,
    "permute": _transposed,
    "transpose": _transposed,
    "t": _transposed,
    "slice": _sliced,
    "select": _sliced,
}
