"""Recording a function of arrays as a list of operations. The one user of MLX's experimental export API.

An operation is [name, dtype, shape, inputs, arguments]. An input is the index of an earlier operation, or `~n` for the
nth source. An output that needs a primitive which convlib cannot tile becomes a single `whole` operation, with a
program for MLX that takes just its own sources.
"""

import hashlib
import math
import sys
from base64 import b64encode
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx

from convlib.tracer import Refusal

Arrays = Mapping[str, mx.array]
Function = Callable[[Arrays], Arrays]
Operation = tuple[str, Sequence[int], Sequence[Any]]

SOURCE: Operation = ("source", (), ())
MLX_VERSION: str = vars(mx)["__version__"]
FLOATS = ("bfloat16", "float16", "float32")
RESHAPES = ("Reshape", "Flatten", "Unflatten", "ExpandDims", "Squeeze", "Full", "Copy", "StopGradient")
ARITHMETIC = ("Add", "Subtract", "Multiply", "Divide", "Negative")
PLAIN = {"Broadcast": "broadcast", "Transpose": "transpose", "Concatenate": "concatenate", "Pad": "pad"}


class Node(NamedTuple):
    primitive: str
    dtype: str
    shape: tuple[int, ...]
    inputs: Sequence[int] = ()
    arguments: Sequence[Any] = ()
    part: int = 0
    """Which of the primitive's results this is."""


def record(function: Function, sources: Arrays, scratch: Path) -> dict[str, Any]:
    """The operations, the one that gives each output, and the sources that no output needs."""
    nodes, outputs = _export(function, sources)
    operations: list[Operation | None] = []
    for node in nodes:
        operations.append(_tiled(node, nodes) if all(operations[index] for index in node.inputs) else None)
    # Each program costs another run of the function, but the layers of a model share theirs.
    programs: dict[str, str] = {}
    for name, output in outputs.items():
        if operations[output]:
            continue
        ancestry = _ancestry(nodes, output)
        if any(nodes[index].primitive == "RandomBits" for index in ancestry):
            raise Refusal(f"the checkpoint has nothing for {name}, which would be left random. Use a complete one")
        inputs, digest = [index for index in ancestry if nodes[index].primitive == "Source"], _digest(nodes, ancestry)
        if digest not in programs:
            programs[digest] = _program(function, sources, [nodes[i].arguments[0] for i in inputs], name, scratch)
        elements = sum(math.prod(nodes[index].shape) for index in ancestry)
        operations[output] = "whole", inputs, [programs[digest], digest, elements]
    return _compacted(nodes, operations, outputs, list(sources))


def _compacted(
    nodes: Sequence[Node], operations: Sequence[Operation | None], outputs: Mapping[str, int], sources: Sequence[str]
) -> dict[str, Any]:
    """Only what the outputs need. The sources are the first nodes."""
    needed = bytearray(len(nodes))
    for index in outputs.values():
        needed[index] = True
    for index in reversed(range(len(sources), len(nodes))):
        if needed[index] and (operation := operations[index]):
            for earlier in operation[1]:
                needed[earlier] = True
    places: dict[int, int] = {}
    listed: list[list[Any]] = []
    for index in range(len(sources), len(nodes)):
        if needed[index] and (operation := operations[index]):
            name, inputs, arguments = operation
            places[index] = len(listed)
            listed.append(
                [name, nodes[index].dtype, nodes[index].shape, [places.get(i, ~i) for i in inputs], arguments]
            )
    return {
        "operations": listed,
        "outputs": {name: places.get(index, ~index) for name, index in outputs.items()},
        "unused": [name for index, name in enumerate(sources) if not needed[index]],
    }


def _type_name(dtype: mx.Dtype) -> str:
    return sys.intern(str(dtype).rpartition(".")[2])


def _export(function: Function, sources: Arrays) -> tuple[list[Node], dict[str, int]]:
    names: list[str] = []
    results: list[str] = []
    nodes: list[Node] = []
    position: dict[str, int] = {}
    shapes: dict[tuple[int, ...], tuple[int, ...]] = {}

    def flat(*arrays: mx.array) -> list[mx.array]:
        named = function(dict(zip(sources, arrays, strict=True)))
        names.extend(named)
        return list(named.values())

    def add(primitive: str, variable: str, shape: tuple[int, ...], dtype: mx.Dtype, *rest: Any) -> None:
        position[variable] = len(nodes)
        nodes.append(Node(sys.intern(primitive), _type_name(dtype), shapes.setdefault(shape, shape), *rest))

    # Events are used as they come, since those of 100,000 tensors would together break the memory cap.
    def hear(event: dict[str, Any]) -> None:
        if event["type"] == "inputs":
            for name, array in zip(sources, event["inputs"], strict=True):
                add("Source", *array, (), (name,))
        elif event["type"] == "constants":
            for variable, array in event["constants"]:
                data = b64encode(bytes(mx.array(array).reshape(-1).view(mx.uint8))).decode()
                add("Constant", variable, array.shape, array.dtype, (), (data, None if array.shape else array.item()))
        elif event["type"] == "primitive":
            inputs = tuple(position[variable] for variable, *_ in event["inputs"])
            for part, array in enumerate(event["outputs"]):
                add(event["name"], *array, inputs, () if event["name"] in RESHAPES else event["arguments"], part)
        elif event["type"] == "outputs":
            results.extend(variable for variable, *_ in event["outputs"])

    mx.export_function(hear, flat, *sources.values())
    return nodes, {name: position[variable] for name, variable in zip(names, results, strict=True)}


def _tiled(node: Node, nodes: Sequence[Node]) -> Operation | None:
    """The node in convlib's operations, if it has one."""
    primitive, inputs, arguments = node.primitive, node.inputs, node.arguments
    floating = all(each.dtype in FLOATS for each in (node, *(nodes[index] for index in inputs)))
    if primitive == "Source":
        return SOURCE
    if primitive == "Constant":
        return "constant", (), arguments[:1]
    if primitive in RESHAPES:
        return "reshape", inputs, ()
    if primitive in PLAIN:
        return PLAIN[primitive], inputs, arguments
    if primitive in ARITHMETIC and floating:
        return "arithmetic", inputs, [primitive.lower()]
    if primitive == "AsType" and floating:
        return "cast", inputs, ()
    if primitive == "View":
        return "view", inputs, ()
    if primitive == "Slice" and all(step > 0 for step in arguments[2]):
        return "slice", inputs, [arguments[0], arguments[2], node.shape]
    axes = range(len(nodes[inputs[0]].shape) if inputs else 0)
    if primitive == "Split":
        cuts, along = (0, *arguments[0]), arguments[1] % len(axes)
        starts = [cuts[node.part] if axis == along else 0 for axis in axes]
        return "slice", inputs, [starts, [1] * len(axes), node.shape]
    # Indexing with an integer.
    if primitive == "Gather" and all(nodes[i].primitive == "Constant" and not nodes[i].shape for i in inputs[1:]):
        chosen = dict(zip(arguments[0], (nodes[index].arguments[1] for index in inputs[1:]), strict=True))
        starts = [chosen.get(axis, 0) % nodes[inputs[0]].shape[axis] for axis in axes]
        return "slice", inputs[:1], [starts, [1] * len(axes), node.shape]
    return None


def _ancestry(nodes: Sequence[Node], output: int) -> list[int]:
    """The output and all that it is computed from, in an order that the rest of the graph does not affect."""
    found: dict[int, None] = {}
    pending = [output]
    while pending:
        if (index := pending.pop()) not in found:
            found[index] = None
            pending += nodes[index].inputs
    return list(found)


def _program(function: Function, sources: Arrays, own: Sequence[str], output: str, scratch: Path) -> str:
    """The function cut down to one output, and to the sources that it needs."""

    def alone(*arrays: mx.array) -> mx.array:
        return function({**sources, **dict(zip(own, arrays, strict=True))})[output]

    file = scratch / "program.mlxfn"
    mx.export_function(str(file), alone, [sources[name] for name in own])
    return b64encode(file.read_bytes()).decode()


def _digest(nodes: Sequence[Node], ancestry: Sequence[int]) -> str:
    """Stands for a program, whose own bytes hold addresses that differ from run to run."""
    place = {index: position for position, index in enumerate(ancestry)}
    graph = [
        node._replace(
            inputs=[place[i] for i in node.inputs], arguments=() if node.primitive == "Source" else node.arguments
        )
        for node in (nodes[index] for index in ancestry)
    ]
    return hashlib.sha256(repr((MLX_VERSION, graph)).encode()).hexdigest()
