"""Arithmetic on floats, element by element. Each step is done in F32 and rounded once, as MLX and PyTorch do."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from convlib.tensor.base import Box, Needs, Tensor, Tile, extent
from convlib.tensor.cast import cast
from convlib.tensor.layout import broadcast
from convlib.tensor.stored import constant

Operation = Literal["add", "subtract", "multiply", "divide", "negative"]


@dataclass(frozen=True, eq=False, repr=False)
class Arithmetic(Tensor):
    """Operands and result are F32, of one shape."""

    operation: Operation
    operands: tuple[Tensor, ...]

    def needs(self, box: Box) -> Needs:
        return [(operand, box) for operand in self.operands]

    def compute(self, box: Box, inputs: Sequence[Any], tile: Tile) -> np.ndarray:
        with np.errstate(all="ignore"):
            return getattr(np, self.operation)(*inputs, out=tile.empty(extent(box), "F32"))


def arithmetic(operation: Operation, first: Tensor, *others: Tensor | float) -> Tensor:
    """The result has the type of the first operand. Shapes broadcast, and a number counts as F32."""
    operands = [first, *(o if isinstance(o, Tensor) else constant(np.array(o, np.float32)) for o in others)]
    shape = np.broadcast_shapes(*(operand.shape for operand in operands))
    widened = tuple(broadcast(cast(operand, "F32"), shape) for operand in operands)
    return cast(Arithmetic(shape, "F32", operation, widened), first.dtype)


def add(first: Tensor, second: Tensor | float) -> Tensor:
    return arithmetic("add", first, second)


def multiply(first: Tensor, second: Tensor | float) -> Tensor:
    return arithmetic("multiply", first, second)
