"""The tensors that need no others: a byte range of a file, and a constant."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest

from convlib.files import SourceFile
from convlib.tensor.base import Box, Shape, Tensor, Tile, copy_into, cut, extent, raw_bytes
from convlib.tensor.dtypes import ITEM_SIZES, SHORT_NAMES, numpy_dtype

# Reading through a gap this long costs about as much as another system call.
WORTH_SKIPPING = 32 << 10
SPAN_BYTES = 1 << 20


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Stored(Tensor):
    """A tensor in C order at an offset of a file."""

    file: SourceFile
    offset: int
    name: str

    @property
    def formula(self) -> str:
        # Where the bytes lie is left out, so a resharded source rebuilds nothing.
        return _formula(self.shape, self.dtype)

    @property
    def leaves(self) -> tuple[Any, ...]:
        return (self,)

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return ()

    @property
    def place(self) -> str | None:
        """While this stays the same, so do the bytes. None when only reading them can tell."""
        return self.file.identity and f"{self.file.identity}@{self.offset}"

    @property
    def strides(self) -> tuple[int, ...]:
        return _strides(self.shape, self.dtype)

    def span(self, box: Box) -> tuple[int, int]:
        """From the box's first byte to just past its last, counted from the start of the tensor."""
        first, last = 0, ITEM_SIZES[self.dtype]
        for (start, stop), stride in zip(box, self.strides, strict=True):
            first, last = first + start * stride, last + (stop - 1) * stride
        return first, last

    def working_bytes(self, box: Box) -> int:
        size, (first, last) = Tensor.working_bytes(self, box), self.span(box)
        return size if last - first == size else size + min(SPAN_BYTES, self.nbytes)

    def compute(self, box: Box, inputs: Sequence[Any], tile: Tile) -> np.ndarray:
        result = tile.empty(extent(box), self.dtype)
        if result.size:
            self._fill(result, box, tile, [])
        return result

    def _fill(self, result: np.ndarray, box: Box, tile: Tile, spare: list[np.ndarray]) -> None:
        first, last = self.span(box)
        if last - first == result.nbytes:
            self.file.read_into(self.offset + first, raw_bytes(result))
        elif last - first <= SPAN_BYTES:
            if not spare:
                spare.append(tile.empty((min(SPAN_BYTES, self.nbytes),), "U8"))
            self.file.read_into(self.offset + first, spare[0].data[: last - first])
            copy_into(result, np.ndarray(result.shape, result.dtype, spare[0], strides=self.strides))
        else:
            self._fill_slabs(result, box, tile, spare)

    def _fill_slabs(self, result: np.ndarray, box: Box, tile: Tile, spare: list[np.ndarray]) -> None:
        axis = next(axis for axis, length in enumerate(result.shape) if length > 1)
        (start, stop), stride = box[axis], self.strides[axis]
        first, last = self.span((*box[:axis], (start, start + 1), *box[axis + 1 :]))
        run = result.nbytes // (stop - start)
        if last - first == run and stride - run >= WORTH_SKIPPING:
            offsets = range(self.offset + first, self.offset + first + (stop - start) * stride, stride)
            self.file.read_runs(list(offsets), raw_bytes(result))
            return
        slabs = max(1, SPAN_BYTES // stride)
        for at in range(start, stop, slabs):
            end = min(at + slabs, stop)
            part = result[(*[slice(None)] * axis, slice(at - start, end - start))]
            self._fill(part, (*box[:axis], (at, end), *box[axis + 1 :]), tile, spare)


@lru_cache(maxsize=1024)
def _formula(shape: Shape, dtype: str) -> str:
    return xxh3_64_hexdigest(repr((shape, dtype)).encode())


@lru_cache(maxsize=1024)
def _strides(shape: Shape, dtype: str) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) * ITEM_SIZES[dtype] for axis in range(len(shape)))


@dataclass(frozen=True, eq=False, repr=False)
class Constant(Tensor):
    data: bytes

    @cached_property
    def formula(self) -> str:
        return xxh3_64_hexdigest(repr(("Constant", self.shape, self.dtype)).encode() + self.data)

    def working_bytes(self, box: Box) -> int:
        return 0

    def compute(self, box: Box, inputs: Sequence[Any], tile: Tile) -> np.ndarray:
        return cut(np.frombuffer(self.data, numpy_dtype(self.dtype)).reshape(self.shape), box)


def constant(array: np.ndarray) -> Constant:
    return Constant(array.shape, SHORT_NAMES[array.dtype.name], array.tobytes())


def file_bytes(file: SourceFile) -> Stored:
    """A whole file as a tensor of bytes."""
    return Stored((file.size,), "U8", file, 0, file.name)
