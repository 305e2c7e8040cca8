"""Cutting tensors into tiles that are contiguous in their files, and going through them in the order of their bytes."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np

from convlib.tensor.base import Box, Shape, Tensor, Tile, extent, visit, whole
from convlib.tensor.dtypes import ITEM_SIZES

# Arrays in an arena start on cache lines.
PADDING = 128


def boxes(shape: Shape, limit: int) -> Iterator[Box]:
    """Contiguous boxes of at most `limit` elements, and at least one."""
    if math.prod(shape) <= max(limit, 1):
        yield from [whole(shape)] if math.prod(shape) else []
        return
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= max(limit, 1))
    step = max(1, limit // math.prod(shape[axis + 1 :]))
    # Heads and kernels' row blocks come in powers of two, so such steps rarely split one.
    step = 1 << step.bit_length() - 1
    for index in product(*map(range, shape[:axis])):
        for start in range(0, shape[axis], step):
            fixed = ((at, at + 1) for at in index)
            yield (*fixed, (start, min(start + step, shape[axis])), *whole(shape[axis + 1 :]))


@dataclass(frozen=True)
class Tiling:
    """Tensors that are cut alike, such as a weight's codes and scales. A tile computes what they share once.

    They agree in shape, or in all but the last axis, and then a tile is whole rows of each.
    """

    tensors: Sequence[Tensor]
    elements: int
    """How many weights a tile stands for."""

    @property
    def by_rows(self) -> bool:
        shape = self.tensors[0].shape
        return any(tensor.shape != shape or tensor.work != tensor.size for tensor in self.tensors)

    def __iter__(self) -> Iterator[list[Box]]:
        """For each tile, a box of each tensor."""
        first, by_rows = self.tensors[0], self.by_rows
        shape = first.shape[:-1] if by_rows else first.shape
        work = max(1, *(tensor.work for tensor in self.tensors))
        for box in boxes(shape, self.elements * math.prod(shape) // work):
            yield [(*box, (0, tensor.shape[-1])) if by_rows else box for tensor in self.tensors]

    @cached_property
    def memory(self) -> int:
        """What the first tile takes."""
        return self.weigh(next(iter(self), ()))

    def weigh(self, tile_boxes: Sequence[Box]) -> int:
        """The memory that one tile takes, with a contiguous copy of each result."""
        needs = list(zip(self.tensors, tile_boxes, strict=False))
        copies = sum(math.prod(extent(box)) * ITEM_SIZES[tensor.dtype] + PADDING for tensor, box in needs)
        return copies + sum(tensor.working_bytes(box) + PADDING for tensor, box in visit(needs))

    def evaluate(
        self, arena: np.ndarray | None = None, tiles: Iterable[Sequence[Box]] | None = None, *, contiguous: bool = False
    ) -> Iterator[tuple[Sequence[Box], list[np.ndarray]]]:
        """The boxes and arrays of every tile, or of those given. An array lasts until the next tile."""
        for tile_boxes in self if tiles is None else tiles:
            tile = Tile(arena)
            needs = zip(self.tensors, tile_boxes, strict=True)
            arrays = [np.asarray(tile.evaluate(tensor, box)) for tensor, box in needs]
            yield tile_boxes, list(map(tile.contiguous, arrays)) if contiguous else arrays


def tiling(tensors: Sequence[Tensor], memory: int | None = None) -> Tiling:
    """Tiles of the size that the tensors prefer, halved while they take more than `memory` and halving helps."""
    chosen = Tiling(tensors, max(tensor.tile_elements for tensor in tensors))
    while memory is not None and chosen.memory > memory:
        smaller = Tiling(tensors, min(chosen.elements, max(tensor.work for tensor in tensors)) // 2)
        if smaller.memory > 0.9 * chosen.memory:
            break
        chosen = smaller
    return chosen
