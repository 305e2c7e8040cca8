"""Operations that move elements and change none."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Any

import numpy as np

from convlib.errors import ConvlibError
from convlib.tensor.base import TILE_ELEMENTS, Box, Needs, Shape, Tensor, Tile, copy_into, cut, extent
from convlib.tensor.dtypes import ITEM_SIZES, numpy_dtype


@dataclass(frozen=True, eq=False, repr=False)
class Slice(Tensor):
    source: Tensor
    starts: tuple[int, ...]
    steps: tuple[int, ...]

    def needs(self, box: Box) -> Needs:
        axes = zip(box, self.starts, self.steps, strict=True)
        inner = tuple((at + low * step, at + max(low * step, (high - 1) * step + 1)) for (low, high), at, step in axes)
        return [(self.source, inner)]

    def compute(self, box: Box, inputs: Sequence[Any], tile: Tile) -> np.ndarray:
        return inputs[0][(*(slice(None, None, step) for step in self.steps), ...)]


def slice_axis(tensor: Tensor, axis: int, start: int, stop: int | None = None, step: int = 1) -> Tensor:
    """`tensor[..., start:stop:step, ...]`, with a positive step."""
    kept = range(tensor.shape[axis])[start:stop:step]
    if len(kept) == tensor.shape[axis]:
        return tensor
    shape, starts, steps = list(tensor.shape), [0] * len(tensor.shape), [1] * len(tensor.shape)
    shape[axis], starts[axis], steps[axis] = len(kept), kept.start, step
    return Slice(tuple(shape), tensor.dtype, tensor, tuple(starts), tuple(steps))


@dataclass(frozen=True, eq=False, repr=False)
class Transpose(Tensor):
    source: Tensor
    axes: tuple[int, ...]

    @cached_property
    def tile_elements(self) -> int:
        # A few rows of a transposed matrix touch every row of the source, so take many at once.
        moves_columns = self.axes[-1] != len(self.axes) - 1
        return max(self.source.tile_elements, 8 * TILE_ELEMENTS if moves_columns else 0)

    def needs(self, box: Box) -> Needs:
        return [(self.source, tuple(box[self.axes.index(axis)] for axis in range(len(box))))]

    def compute(self, box: Box, inputs: Sequence[Any], tile: Tile) -> np.ndarray:
        return inputs[0].transpose(self.axes)


def transpose(tensor: Tensor, axes: Sequence[int]) -> Tensor:
    axes = tuple(axis % len(tensor.shape) for axis in axes)
    if axes == tuple(range(len(axes))):
        return tensor
    return Transpose(tuple(tensor.shape[axis] for axis in axes), tensor.dtype, tensor, axes)


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Reshape(Tensor):
    """A stack of experts has one for each, so it keeps nothing that its source can tell."""

    source: Tensor

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return (self.source,)

    @property
    def leaves(self) -> tuple[Any, ...]:
        return self.source.leaves

    @property
    def _only_adds_an_axis(self) -> bool:
        return self.shape == (1, *self.source.shape)

    def working_bytes(self, box: Box) -> int:
        return 0 if self._only_adds_an_axis else Tensor.working_bytes(self, box)

    def _cover(self, box: Box) -> Iterator[tuple[Box, int, int, Box]]:
        """For each run: the source's box, the flat range of it to keep, and the new axes' box of which that is all."""
        for old, new in _equal_runs(self.source.shape, self.shape):
            outer, first, last = _enclose(self.shape[new], *_flat_range(self.shape[new], box[new]))
            inner, start, _ = _enclose(self.source.shape[old], first, last)
            yield inner, first - start, last - start, outer

    def needs(self, box: Box) -> Needs:
        if not math.prod(extent(box)):
            return ()
        if self._only_adds_an_axis:
            return [(self.source, box[1:])]
        return [(self.source, tuple(bounds for inner, *_ in self._cover(box) for bounds in inner))]

    def compute(self, box: Box, inputs: Sequence[Any], tile: Tile) -> np.ndarray:
        if not inputs:
            return tile.empty(extent(box), self.dtype)
        if self._only_adds_an_axis:
            return inputs[0][None]
        cover = list(self._cover(box))
        outer = tuple(bounds for *_, run in cover for bounds in run)
        flat = tile.contiguous(inputs[0]).reshape([math.prod(extent(inner)) for inner, *_ in cover])
        kept = cut(flat, tuple((first, last) for _, first, last, _ in cover)).reshape(extent(outer))
        return cut(kept, tuple((low - at, high - at) for (low, high), (at, _) in zip(box, outer, strict=True)))


@lru_cache(maxsize=256)
def _equal_runs(old: Shape, new: Shape) -> list[tuple[slice, slice]]:
    """Pair off the shortest runs of axes that hold equally many elements."""
    runs = []
    i = j = 0
    while i < len(old) or j < len(new):
        p, q = min(i + 1, len(old)), min(j + 1, len(new))
        while (difference := math.prod(old[i:p]) - math.prod(new[j:q])) != 0:
            p, q = (p + 1, q) if difference < 0 else (p, q + 1)
        runs.append((slice(i, p), slice(j, q)))
        i, j = p, q
    return runs


def _flat_range(shape: Shape, box: Box) -> tuple[int, int]:
    first = last = 0
    for length, (low, high) in zip(shape, box, strict=True):
        first, last = first * length + low, last * length + high - 1
    return first, last + 1


def _enclose(shape: Shape, first: int, last: int) -> tuple[Box, int, int]:
    """The smallest contiguous box around a flat range, and its own flat range."""
    box: list[tuple[int, int]] = []
    for axis, length in enumerate(shape):
        stride = math.prod(shape[axis + 1 :])
        low, high = first // stride % length, (last - 1) // stride % length + 1
        box.append((low, high))
        if high - low > 1:
            box += [(0, rest) for rest in shape[axis + 1 :]]
            break
    return tuple(box), *_flat_range(shape, tuple(box))


def reshape(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """One length may be -1."""
    known = math.prod(length for length in shape if length != -1)
    shape = tuple(tensor.size // known if length == -1 else length for length in shape)
    if math.prod(shape) != tensor.size:
        raise ConvlibError(f"A tensor of shape {list(tensor.shape)} cannot take the shape {list(shape)}.")
    return _reshaped(tensor, shape)


def _reshaped(tensor: Tensor, shape: Shape) -> Tensor:
    source = tensor.source if isinstance(tensor, Reshape) else tensor
    return source if source.shape == shape else Reshape(shape, tensor.dtype, source)


@dataclass(frozen=True, eq=False, repr=False)
class Concatenate(Tensor):
    parts: tuple[Tensor, ...]
    axis: int

    @cached_property
    def _starts(self) -> Sequence[int]:
        lengths = [part.shape[self.axis] for part in self.parts]
        if len(set(lengths)) == 1 and lengths[0]:
            return range(0, self.shape[self.axis] + 1, lengths[0])
        return list(accumulate(lengths, initial=0))

    def needs(self, box: Box) -> Needs:
        low, high = box[self.axis]
        needs = []
        for index in range(bisect_right(self._starts, low) - 1, len(self.parts)):
            start, stop = self._starts[index : index + 2]
            if start >= high:
                break
            bounds = (max(low, start) - start, min(high, stop) - start)
            needs.append((self.parts[index], (*box[: self.axis], bounds, *box[self.axis + 1 :])))
        return needs

    def compute(self, box: Box, inputs: Sequence[Any], tile: Tile) -> np.ndarray:
        if len(inputs) == 1:
            return inputs[0]
        result, at = tile.empty(extent(box), self.dtype), 0
        for array in inputs:
            length = array.shape[self.axis]
            copy_into(result[(*[slice(None)] * self.axis, slice(at, at + length))], array)
            at += length
        return result


def concatenate(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    first, axis = parts[0], axis % len(parts[0].shape)
    kinds = {(part.dtype, part.shape[:axis], part.shape[axis + 1 :]) for part in parts}
    if len(kinds) > 1:
        found = ", ".join(sorted({f"{part.dtype}{list(part.shape)}" for part in parts}))
        raise ConvlibError(f"Tensors of different types or shapes cannot be joined: {found}.")
    shape = (*first.shape[:axis], sum(part.shape[axis] for part in parts), *first.shape[axis + 1 :])
    return first if len(parts) == 1 else Concatenate(shape, first.dtype, tuple(parts), axis)


def stack(parts: Sequence[Tensor]) -> Tensor:
    """Join along a new first axis."""
    shapes = {part.shape: (1, *part.shape) for part in parts}
    return concatenate([_reshaped(part, shapes[part.shape]) for part in parts])


@dataclass(frozen=True, eq=False, repr=False)
class Broadcast(Tensor):
    source: Tensor

    def needs(self, box: Box) -> Needs:
        axes = zip(self.source.shape, box[len(box) - len(self.source.shape) :], strict=True)
        return [(self.source, tuple((0, 1) if length == 1 else bounds for length, bounds in axes))]

    def compute(self, box: Box, inputs: Sequence[Any], tile: Tile) -> np.ndarray:
        return np.broadcast_to(inputs[0], extent(box))


def broadcast(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    return tensor if tensor.shape == tuple(shape) else Broadcast(tuple(shape), tensor.dtype, tensor)


@dataclass(frozen=True, eq=False, repr=False)
class Reinterpret(Tensor):
    source: Tensor

    def needs(self, box: Box) -> Needs:
        if not box:
            return [(self.source, box)]
        new, old = ITEM_SIZES[self.dtype], ITEM_SIZES[self.source.dtype]
        return [(self.source, (*box[:-1], (box[-1][0] * new // old, -(-box[-1][1] * new // old))))]

    def compute(self, box: Box, inputs: Sequence[Any], tile: Tile) -> np.ndarray:
        viewed = tile.contiguous(inputs[0]).view(numpy_dtype(self.dtype))
        if not box:
            return viewed
        (low, high), size = box[-1], ITEM_SIZES[self.dtype]
        skip = low * size % ITEM_SIZES[self.source.dtype] // size
        return viewed[..., skip : skip + high - low]


def reinterpret(tensor: Tensor, dtype: str) -> Tensor:
    """The same bytes as another type. The last axis grows or shrinks to suit."""
    if dtype == tensor.dtype:
        return tensor
    last = [length * ITEM_SIZES[tensor.dtype] // ITEM_SIZES[dtype] for length in tensor.shape[-1:]]
    return Reinterpret((*tensor.shape[:-1], *last), dtype, tensor)


def swap_row_groups(tensor: Tensor, groups: Sequence[int], order: Sequence[int]) -> Tensor:
    """Split the first axis into `groups`, put those axes in `order`, and join them again."""
    split = reshape(tensor, (*groups, *tensor.shape[1:]))
    return reshape(transpose(split, (*order, *range(len(groups), len(split.shape)))), tensor.shape)
