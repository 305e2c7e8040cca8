"""Cutting a tensor into tiles that are contiguous in its file, in the order of their bytes."""

import math
from collections.abc import Iterator
from itertools import product

from convlib.tensor.base import Box, Shape, Tensor, whole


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


def tiles(tensor: Tensor) -> Iterator[Box]:
    """The tensor's boxes at the size that it prefers."""
    return boxes(tensor.shape, tensor.tile_elements * tensor.size // max(tensor.work, 1))
