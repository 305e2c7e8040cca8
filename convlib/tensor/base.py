"""What a Tensor is, and how one tile of it is evaluated.

An operation says which boxes of its inputs a box needs, and computes the box from them. A value never depends on
the box that it was asked for in, so any tiling gives the same bytes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from convlib.kernels.native import WORTH_A_KERNEL, native
from convlib.tensor.dtypes import ITEM_SIZES, numpy_dtype
from convlib.tensor.formula import Node, formula_of, inputs_of, remembered_property

Shape = tuple[int, ...]
Box = tuple[tuple[int, int], ...]
"""A start and a stop on each axis."""
Needs = Sequence[tuple["Tensor", Box]]

TILE_ELEMENTS = 1 << 20


def whole(shape: Shape) -> Box:
    return tuple((0, length) for length in shape)


def extent(box: Box) -> Shape:
    return tuple([stop - start for start, stop in box])


def cut(array: np.ndarray, box: Box) -> np.ndarray:
    index: tuple[Any, ...] = (*(slice(start, stop) for start, stop in box), ...)
    return array[index]


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Tensor(Node):
    """Subclasses are frozen dataclasses. Every field enters the formula, and every tensor among them is an input."""

    shape: Shape
    dtype: str

    version: ClassVar[int] = 1
    """Raise it when the operation's bytes change, so that earlier outputs are rebuilt."""

    def needs(self, box: Box) -> Needs:
        """The boxes of other tensors that this box is computed from."""
        return ()

    def compute(self, box: Box, inputs: Sequence[Any], tile: Tile) -> Any:
        """The box, from the arrays that `needs` asked for. They may be strided, and must not be written to."""
        raise NotImplementedError

    def working_bytes(self, box: Box) -> int:
        """The memory that `compute` takes, its result included."""
        return math.prod(extent(box)) * ITEM_SIZES[self.dtype]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * ITEM_SIZES[self.dtype]

    @property
    def work(self) -> int:
        """How many weights the tensor stands for: more than its size when it is packed."""
        return self.size

    @remembered_property
    def inputs(self) -> tuple[Tensor, ...]:
        return tuple(inputs_of(self))

    @remembered_property
    def tile_elements(self) -> int:
        """How many weights a tile should stand for. Operations that waste work on small tiles ask for more."""
        return max((tensor.tile_elements for tensor in self.inputs), default=TILE_ELEMENTS)

    @remembered_property
    def formula(self) -> str:
        """A digest of the operations and their settings. With the bytes of `leaves`, it decides the value."""
        return formula_of(self)

    @remembered_property
    def leaves(self) -> tuple[Any, ...]:
        """The `Stored` tensors under this one, in the order that the formula uses them."""
        if len(self.inputs) == 1:
            return self.inputs[0].leaves
        return tuple(leaf for tensor in self.inputs for leaf in tensor.leaves)

    def __repr__(self) -> str:
        # A formula is the repr of its fields, so this is how inputs enter it.
        return f"<{type(self).__name__} {self.dtype}{list(self.shape)} {self.formula}>"

    def numpy(self, box: Box | None = None) -> np.ndarray:
        """Evaluate a box, or everything, into fresh memory."""
        return np.asarray(Tile().evaluate(self, whole(self.shape) if box is None else box), order="C")


class Tile:
    """One round of evaluation. Tensors evaluated in the same round share their common inputs.

    Arrays come from the arena while it lasts, since fresh pages cost more than the arithmetic.
    """

    def __init__(self, arena: np.ndarray | None = None) -> None:
        self.results: dict[tuple[Tensor, Box], Any] = {}
        self._arena = arena
        self._used = 0

    def evaluate(self, tensor: Tensor, box: Box) -> Any:
        result = self.results.get((tensor, box))
        if result is None:
            inputs = [self.evaluate(*need) for need in tensor.needs(box)]
            result = self.results[tensor, box] = tensor.compute(box, inputs, self)
        return result

    def empty(self, shape: Shape, dtype: str) -> np.ndarray:
        """An uninitialised array that lasts until the round ends."""
        start = self._used
        stop = start + math.prod(shape) * ITEM_SIZES[dtype]
        if self._arena is None or stop > len(self._arena):
            return np.empty(shape, numpy_dtype(dtype))
        self._used = (stop + 63) & ~63
        return self._arena[start:stop].view(numpy_dtype(dtype)).reshape(shape)

    def contiguous(self, array: np.ndarray) -> np.ndarray:
        """The array itself if it is in C order, else a copy that is."""
        if array.flags.c_contiguous:
            return array
        copy = self.empty((array.nbytes,), "U8").view(array.dtype).reshape(array.shape)
        copy_into(copy, array)
        return copy


def copy_into(target: np.ndarray, source: np.ndarray) -> None:
    # As integers, since NumPy's fast strided loops do not cover ml_dtypes.
    bits = f"u{source.itemsize}"
    target, source = target.view(bits), source.view(bits)
    if source.size >= WORTH_A_KERNEL and source.itemsize <= 4 and target.strides[-1] == target.itemsize:
        # NumPy reads a transposed source with a cache miss for each element. The kernel's squares are 16 wide.
        long_axes = [axis for axis, length in enumerate(source.shape) if length >= 16 and source.strides[axis]]
        densest = min(long_axes, key=lambda axis: abs(source.strides[axis]), default=-1)
        if source.ndim - 1 in long_axes and densest != source.ndim - 1:
            target, source = np.moveaxis(target, densest, -2), np.moveaxis(source, densest, -2)
            if math.prod(source.shape[-2:]) >= WORTH_A_KERNEL // 8:
                for index in np.ndindex(source.shape[:-2]):
                    native("convlib.kernels.transpose:copy_transposed")(target[index], source[index])
                return
    np.copyto(target, source)


def raw_bytes(array: np.ndarray) -> memoryview:
    """The memory of an array in C order."""
    return array.reshape(-1).view(np.uint8).data


def visit(roots: Needs) -> list[tuple[Tensor, Box]]:
    """Every box that evaluating the roots in one round would compute."""
    seen: dict[tuple[Tensor, Box], None] = {}
    pending = list(roots)
    while pending:
        need = pending.pop()
        if need not in seen:
            seen[need] = None
            pending.extend(need[0].needs(need[1]))
    return list(seen)
