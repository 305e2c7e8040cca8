"""Tensors without storage, which record each of torch's operators that is applied to them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch
from xxhash import xxh3_128_hexdigest

from convlib.tracer.llama_cpp import Untraceable

aten = torch.ops.aten

# Values that the converter asks for travel as JSON, and both processes hold them.
MOST_ANSWERED = 32 << 20
PLACEMENT = ("device", "layout", "pin_memory", "memory_format", "non_blocking")


@dataclass(eq=False, slots=True)
class Node:
    operator: str
    """One of aten's with its overload, such as `add.Tensor`, or `source`, `constant`, `mxfp4` or `lost`."""
    dtype: torch.dtype
    shape: tuple[int, ...]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    part: int | None = None
    """Which result this is, of an operator that has several."""

    @property
    def inputs(self) -> list[Node]:
        return [value for value in flattened((self.args, self.kwargs)) if isinstance(value, Node)]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def flattened(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple | dict):
        for member in value.values() if isinstance(value, dict) else value:
            yield from flattened(member)
    else:
        yield value


def mapped(function: Any, value: Any) -> Any:
    if isinstance(value, dict):
        return {key: mapped(function, member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [mapped(function, member) for member in value]
    return function(value)


def raw(tensor: torch.Tensor) -> bytes:
    return tensor.detach().reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes()


def from_raw(data: bytes, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
    if not data:
        return torch.zeros(shape, dtype=dtype)
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).view(dtype).reshape(shape)


def node_of(value: Any) -> Any:
    """A tensor's node. Any other value stands for itself."""
    if isinstance(value, Traced):
        return value.node
    if isinstance(value, torch.Tensor):
        return Node("constant", value.dtype, tuple(value.shape), [raw(value)], {})
    return value


class Questions:
    """What the converter wants to know of the weights. It hears zeros until the parent has looked."""

    def __init__(self, answers: Mapping[str, bytes]) -> None:
        self.answers = answers
        self.open: dict[str, list[Node]] = {}
        self.asked: list[Node] = []
        self._total = 0

    def values(self, node: Node) -> torch.Tensor:
        self._total += node.nbytes
        if self._total > MOST_ANSWERED:
            raise Untraceable(
                f"it reads over {MOST_ANSWERED >> 20} MiB of weights, the last of shape {list(node.shape)}"
            )
        return from_raw(self._answer([node]), node.dtype, node.shape)

    def are_equal(self, first: Node, second: Node) -> bool:
        return first.shape == second.shape and any(self._answer([first, second]))

    def _answer(self, nodes: list[Node]) -> bytes:
        key = xxh3_128_hexdigest("".join(_digest(node, {}) for node in nodes).encode())
        self.asked += nodes
        if key not in self.answers:
            self.open[key] = nodes
        return self.answers.get(key, b"")


def _digest(value: Any, known: dict[Node, str]) -> str:
    if not isinstance(value, Node):
        return repr(value)
    if value not in known:
        arguments = mapped(lambda member: _digest(member, known), (value.args, value.kwargs))
        known[value] = xxh3_128_hexdigest(repr((value.operator, value.shape, value.part, arguments)).encode())
    return known[value]


@dataclass(slots=True)
class View:
    base: Traced
    seen: Node
    """The base's node when the view last looked. Another one means that the base has been written to."""
    call: Node
    """How the view is cut from the base."""


class Traced(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    questions: ClassVar[Questions]

    hollow: torch.Tensor
    """On the meta device, for its strides."""
    _node: Node
    _view: View | None

    def __new__(cls, hollow: torch.Tensor, node: Node, view: View | None = None) -> Traced:
        self: Any = cls._make_wrapper_subclass(
            cls, hollow.shape, hollow.stride(), hollow.storage_offset(), dtype=hollow.dtype
        )
        self.hollow, self._node, self._view = hollow, node, view
        return self

    @property
    def node(self) -> Node:
        view = self._view
        if view and view.base.node is not view.seen:
            view.seen = view.base.node
            self._node = replace(view.call, args=[view.seen, *view.call.args[1:]])
        return self._node

    def overwrite(self, node: Node) -> None:
        """A write to a view reaches the tensor that it was cut from, and so every other view of that."""
        self._node = node
        if view := self._view:
            view.base.overwrite(_written_back(view.base.node, view.call, node))
            view.seen = view.base.node

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func is aten.equal.default:
            return cls.questions.are_equal(*map(node_of, args))
        if func in (aten.view.dtype, aten.view.default, aten.reshape.default) and _changes_nothing(*args):
            return args[0]
        if (simpler := func.decompose(*args, **kwargs)) is not NotImplemented:
            return simpler
        if pieces := _as_slices(func, *args):
            return pieces
        if _needs_values(func, args):
            return func(*mapped(values_of, args), **mapped(values_of, kwargs))
        kwargs = {key: value for key, value in kwargs.items() if key not in PLACEMENT}
        if func._schema.is_mutable:
            return _in_place(func, args, kwargs)
        return _recorded(func, args, kwargs)

    def tolist(self) -> Any:
        return values_of(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return Array(self.node, tuple(self.shape), torch.empty(0, dtype=self.dtype).numpy().dtype)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Traced({self.dtype}, {list(self.shape)})"


@dataclass
class Array:
    """What `.numpy()` gives: enough of an array for the GGUF writer. Any other use asks for the values."""

    node: Node
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        return Traced.questions.values(self.node).numpy()

    def __getitem__(self, index: Any) -> Any:
        return self.__array__()[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.__array__(), name)


def source(number: int, dtype: torch.dtype, shape: Sequence[int]) -> Traced:
    return Traced(_hollow(shape, dtype), Node("source", dtype, tuple(shape), [number], {}))


def values_of(value: Any) -> Any:
    return Traced.questions.values(value.node) if isinstance(value, Traced) else value


def _hollow(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _changes_nothing(tensor: Traced, wanted: Any) -> bool:
    return wanted in (tensor.dtype, list(tensor.shape))


def _as_slices(func: Any, tensor: Any, *rest: Any) -> list[Traced]:
    """The results of an operator that cuts a tensor into several, each as a view of its own."""
    if func is aten.unbind.int:
        axis = rest[0] if rest else 0
        return [tensor.select(axis, index) for index in range(tensor.shape[axis])]
    if func not in (aten.split.Tensor, aten.split_with_sizes.default):
        return []
    axis = rest[1] if len(rest) > 1 else 0
    lengths = [piece.shape[axis] for piece in func(tensor.hollow, *rest)]
    return [tensor.narrow(axis, sum(lengths[:index]), length) for index, length in enumerate(lengths)]


def _needs_values(func: Any, args: Any) -> bool:
    if func is aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return torch.Tag.dynamic_output_shape in func.tags or torch.Tag.data_dependent_output in func.tags


def _recorded(func: Any, args: Any, kwargs: Any) -> Any:
    result = _hollow_result(func, args, kwargs)
    arguments = mapped(node_of, (args, kwargs))
    operator = f"{func.overloadpacket.__name__}.{func._overloadname}"

    def traced(hollow: torch.Tensor, part: int | None = None) -> Traced:
        node = Node(operator, hollow.dtype, tuple(hollow.shape), arguments[0], arguments[1], part)
        return Traced(hollow, node, View(args[0], node.args[0], node) if func.is_view else None)

    if isinstance(result, torch.Tensor):
        return traced(result)
    return tuple(traced(hollow, part) for part, hollow in enumerate(result))


def _hollow_result(func: Any, args: Any, kwargs: Any) -> Any:
    """For all but views, the meta device imports torch's compiler, which takes a second and 75 MB."""
    if func is aten._to_copy.default:
        return _hollow(args[0].shape, kwargs.get("dtype") or args[0].dtype)
    if func in (aten.cat.default, aten.stack.default):
        like = [_shrunk(tensor) for tensor in args[0]]
        return _hollow(_joined_shape(func, *args, **kwargs), func(like, *args[1:], **kwargs).dtype)
    if torch.Tag.pointwise in func.tags or func is aten.copy.default:
        like = func(*mapped(_shrunk, args), **mapped(_shrunk, kwargs))
        shapes = (value.shape for value in flattened((args, kwargs)) if isinstance(value, torch.Tensor))
        if isinstance(like, torch.Tensor):
            return _hollow(np.broadcast_shapes(*shapes), like.dtype)
    return func(*mapped(_on_meta, args), **mapped(_on_meta, kwargs))


def _joined_shape(func: Any, tensors: Sequence[torch.Tensor], dim: int = 0) -> list[int]:
    shapes = [list(tensor.shape) for tensor in tensors]
    if func is aten.stack.default:
        for shape in shapes:
            shape.insert(dim % (len(shape) + 1), 1)
    length = sum(shape[dim] for shape in shapes)
    for shape in shapes:
        shape[dim] = length
    if any(shape != shapes[0] for shape in shapes):
        raise RuntimeError(f"tensors of shapes {sorted({tuple(tensor.shape) for tensor in tensors})} cannot be joined")
    return shapes[0]


def _shrunk(value: Any) -> Any:
    return torch.ones([1] * value.ndim, dtype=value.dtype) if isinstance(value, torch.Tensor) else value


def _on_meta(value: Any) -> Any:
    if isinstance(value, Traced):
        return value.hollow
    return value.to("meta") if isinstance(value, torch.Tensor) and value.ndim else value


def _in_place(func: Any, args: Any, kwargs: Any) -> Traced:
    name, target = func.overloadpacket.__name__, args[0]
    functional = getattr(getattr(aten, name.removesuffix("_"), None), func._overloadname, None)
    if not isinstance(target, Traced) or not name.endswith("_"):
        raise Untraceable(f"it writes a weight into a buffer, with torch's {name}")
    if functional is None or torch.Tag.inplace_view in func.tags:
        raise Untraceable(f"it uses torch's {name} on a weight")
    target.overwrite(_recorded(functional, args, kwargs).to(target.dtype).node)
    return target


def _written_back(base: Node, call: Node, value: Node) -> Node:
    """The base, after the view that `call` cuts from it has taken new values."""
    name = call.operator.partition(".")[0]
    if name in ("slice", "select"):
        return Node(f"{name}_scatter.default", base.dtype, base.shape, [base, value, *call.args[1:]], call.kwargs)
    if name in ("view", "squeeze", "unsqueeze", "alias", "detach") and base.dtype == value.dtype:
        return Node("view.default", base.dtype, base.shape, [value, list(base.shape)], {})
    return Node("lost", base.dtype, base.shape, [f"it changes a weight through torch's {name}"], {})
