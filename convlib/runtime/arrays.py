"""Turning Tensors into MLX arrays on every core, with no copy of a whole tensor on the way."""

import io
import json
import math
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import mlx.core as mx
import numpy as np

from convlib.tensor.base import Box, Shape, Tensor, copy_into, cut, raw_bytes
from convlib.tensor.dtypes import ITEM_SIZES, SHORT_NAMES, numpy_dtype
from convlib.tensor.stored import Constant, Stored
from convlib.tensor.tiling import tiling

THREADS = min(8, os.cpu_count() or 1)
# A shorter read costs less than handing it to another thread.
SHARE_BYTES = 4 << 20
# Copying this much from NumPy costs less than a call of mx.load.
COPY_BYTES = 512 << 10
ARENA_BYTES = 8 << 20
# MLX has no FP8 arrays, and mx.load gives their bytes. It has float64, but does not read it.
_READ_AS = {"F8_E4M3": "U8", "F8_E5M2": "U8", "F8_E8M0": "U8", "F64": "U64"}

_pool = ThreadPoolExecutor(THREADS, thread_name_prefix="convlib-read")
_spare_arenas: list[np.ndarray] = []


def dtype_name(dtype: mx.Dtype) -> str:
    return SHORT_NAMES[str(dtype).removeprefix("mlx.core.")]


class _OneTensorFile(io.BytesIO):
    """A safetensors file whose data is made on demand, in the memory that MLX asks to have it read into."""

    def __init__(self, shape: Shape, dtype: str, fill: Callable[[memoryview], None]) -> None:
        entry = {"dtype": dtype, "shape": shape, "data_offsets": [0, math.prod(shape) * ITEM_SIZES[dtype]]}
        header = json.dumps({"": entry}).encode()
        super().__init__(len(header).to_bytes(8, "little") + header)
        self._start, self._fill = 8 + len(header), fill
        self._end = self._start + math.prod(shape) * ITEM_SIZES[dtype]
        self.error: Exception | None = None

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        return super().seek(self._end + offset) if whence == os.SEEK_END else super().seek(offset, whence)

    def readinto(self, buffer: Any, /) -> int:
        if self.tell() < self._start:
            return super().readinto(buffer)
        try:
            self._fill(buffer)
        except Exception as error:
            # This runs on a thread of MLX's, which cannot pass the error on.
            self.error = error
        return len(buffer)


def filled(shape: Shape, dtype: str, fill: Callable[[memoryview], None]) -> mx.array:
    """An array whose bytes `fill` writes, in place unless it is small.

    Only mx.load hands out memory that nothing has touched. Zeroing it first, or copying from NumPy, would fault in
    every page on one core, which takes longer than the read.
    """
    read_as, size = _READ_AS.get(dtype, dtype), math.prod(shape) * ITEM_SIZES[dtype]
    if size <= COPY_BYTES:
        small = np.empty(shape, numpy_dtype(read_as))
        if size:
            fill(raw_bytes(small))
        array = mx.array(small)
    else:
        file = _OneTensorFile(shape, read_as, fill)
        (array,) = mx.load(file, format="safetensors").values()  # type: ignore[union-attr]
        if file.error:
            raise file.error
    if dtype == "F64":
        array = mx.view(array, mx.float64, stream=mx.cpu)
        mx.eval(array)
    return array


def _spread(work: Callable[[Any], None], items: Iterable[Any]) -> None:
    """Do the items on every core. Whatever happens, none is still running afterwards."""
    items = list(items)
    pending = iter(items)

    def drain() -> None:
        for item in pending:
            work(item)

    others = [_pool.submit(drain) for _ in range(min(THREADS, len(items)) - 1)]
    try:
        drain()
    finally:
        started = [future for future in others if not future.cancel()]
        wait(started)
    for future in started:
        future.result()


def _read(tensor: Stored, memory: memoryview) -> None:
    share = max(SHARE_BYTES, len(memory) // (4 * THREADS))
    _spread(lambda at: tensor.file.read_into(tensor.offset + at, memory[at : at + share]), range(0, len(memory), share))


def _compute(tensors: Sequence[Tensor], results: Sequence[np.ndarray]) -> None:
    tiles = tiling(tensors)

    def one_tile(boxes: Sequence[Box]) -> None:
        try:
            arena = _spare_arenas.pop()
        except IndexError:
            arena = np.empty(ARENA_BYTES, np.uint8)
        for _, arrays in tiles.evaluate(arena, [boxes]):
            for result, box, array in zip(results, boxes, arrays, strict=True):
                copy_into(cut(result, box), array)
        _spare_arenas.append(arena)

    _spread(one_tile, tiles)


def as_tensor(array: mx.array) -> Tensor:
    """A Tensor over the array's own memory."""
    memory = np.asarray(array.reshape(-1).view(mx.uint8))
    return Constant(tuple(array.shape), dtype_name(array.dtype), memory.data)  # type: ignore[arg-type]


def load(tensor: Tensor, *twins: Tensor) -> list[mx.array]:
    """The tensor, then any small ones that are computed with it row for row, as scales are with codes."""
    small = [np.empty(twin.shape, numpy_dtype(twin.dtype)) for twin in twins]

    def fill(memory: memoryview) -> None:
        if isinstance(tensor, Stored):
            _read(tensor, memory)
        else:
            _compute([tensor, *twins], [np.ndarray(tensor.shape, numpy_dtype(tensor.dtype), memory), *small])

    return [filled(tensor.shape, tensor.dtype, fill), *map(from_numpy, small)]


def from_numpy(array: np.ndarray) -> mx.array:
    """A copy of an array of any of our types."""

    def fill(memory: memoryview) -> None:
        memory[:] = raw_bytes(np.ascontiguousarray(array))

    return filled(array.shape, SHORT_NAMES[array.dtype.name], fill)
