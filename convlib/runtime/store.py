"""WeightStore: a checkpoint read one tensor at a time, for models larger than memory.

A store keeps its cache, which never exceeds `cache_gb`, and what its last two prefetches read that `get` has not taken.
"""

import gc
import hashlib
import json
import mmap
import os
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from threading import Lock
from typing import Any

import mlx.core as mx
import numpy as np

from convlib.errors import BadValues
from convlib.files import LocalFile
from convlib.runtime import arrays
from convlib.sources.checkpoint import Reading
from convlib.sources.folder import list_local
from convlib.sources.weights import every_file
from convlib.tensor.base import Tensor
from convlib.tensor.cast import cast as cast_tensor
from convlib.tensor.dtypes import FLOATS
from convlib.tensor.encoding import Encoding, encode
from convlib.tensor.layout import swap_row_groups
from convlib.tensor.stored import Stored

_prefetcher = ThreadPoolExecutor(1, thread_name_prefix="convlib-prefetch")


class MappedFile(LocalFile):
    """Reads through a map that lasts for one read, so that its pages do not stay resident."""

    def read_runs(self, offsets: list[int], buffer: memoryview) -> None:
        # Touching a mapped page that was cut off the file would kill the process.
        self.check_unchanged()
        runs = np.frombuffer(buffer, np.uint8).reshape(len(offsets), -1)
        with self.path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
            for run, offset in zip(runs, offsets, strict=True):
                np.copyto(run, np.frombuffer(mapped, np.uint8, len(run), offset))


READERS = ("mlx", "memmap")


class WeightStore:
    """The tensors of one safetensors file, or of every one in a folder. Use a store from one thread at a time.

    `loads` counts reads of a tensor or of some of its rows, and `bytes_read` their size in the file.
    """

    def __init__(
        self, path: str | os.PathLike[str], *, cache_gb: float = 0.0, cast: mx.Dtype | None = None, reader: str = "mlx"
    ) -> None:
        if reader not in READERS:
            raise ValueError(f"reader must be mlx or memmap, not {reader!r}")
        if cast is not None and cast not in (mx.bfloat16, mx.float16, mx.float32):
            raise ValueError(f"cast must be mx.bfloat16, mx.float16 or mx.float32, not {cast!r}")
        self.path, self.cast, self.reader = Path(path).expanduser(), cast, reader
        listing = list_local(self.path.absolute()) if self.path.exists() else None
        if not listing or not (weights := every_file(listing)).paths:
            raise FileNotFoundError(f"No safetensors weights at {self.path}")
        if reader == "memmap":
            local = {name: file for name, file in listing.files.items() if isinstance(file, LocalFile)}
            mapped = {name: MappedFile(**vars(file)) for name, file in local.items()}
            listing = replace(listing, files={**listing.files, **mapped})
        model = Reading(listing).read_weights(weights)
        self.files = [self.path] if listing.named else [self.path / name for name in weights.paths]
        paths = dict(zip(model.weight_files, self.files, strict=True))
        self._stored: dict[str, Stored] = {key: tensor.leaves[0] for key, tensor in model.tensors.items()}
        self.index: dict[str, Path] = {key: paths[tensor.file] for key, tensor in self._stored.items()}
        self.cache: OrderedDict[Any, Any] = OrderedDict()
        self.cache_limit = int(cache_gb * 1024**3)
        self.cached_bytes = self.loads = self.bytes_read = 0
        self._counting = Lock()
        # The group in use and the next one.
        self._ahead: deque[dict[str, Future[mx.array]]] = deque()

    def __contains__(self, key: object) -> bool:
        return key in self.index

    @cached_property
    def headers(self) -> dict[str, dict[str, Any]]:
        """Each tensor's `dtype` and `shape`, as stored."""
        return {key: {"dtype": tensor.dtype, "shape": list(tensor.shape)} for key, tensor in self._stored.items()}

    @cached_property
    def quantization(self) -> dict[str, Any]:
        """quantization.json, else the `quantization` of an MLX config.json, else nothing."""
        return self._settings("quantization.json") or self._settings("config.json").get("quantization") or {}

    def _settings(self, name: str) -> dict[str, Any]:
        path = self.files[0].with_name(name)
        return LocalFile.open(path).read_json() if path.is_file() else {}

    def fingerprint(self) -> str:
        """Changes when a file's path, size or modification time does. It is no checksum of the content."""
        files = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in self.files]
        return hashlib.sha256(json.dumps(files).encode()).hexdigest()

    def get(self, key: str, *, rows: Any = None, cache: bool = True) -> mx.array:
        """The evaluated tensor. With `rows`, what `tensor[rows]` would be: only those are read, and not cached."""
        if rows is not None:
            return self._read_rows(key, rows)
        if key in self.cache:
            self.cache.move_to_end(key)
            return self.cache[key]
        value = self._take_prefetched(key)
        value = self._read(key) if value is None else value
        if cache:
            self._keep(key, value)
        return value

    def group(self, prefix: str, *, exclude: Sequence[str] = ()) -> dict[str, mx.array]:
        """The tensors under a prefix, by the rest of their names, but for names that contain one of `exclude`."""
        return {key[len(prefix) :]: self.get(key) for key in self._under(prefix, exclude)}

    def prefetch(self, prefix: str, *, exclude: Sequence[str] = ()) -> None:
        """Start reading a group in the background. What was not taken is dropped by the second prefetch after it."""
        if len(self._ahead) == 2:
            self._drop_oldest_prefetch()
        held = {key if isinstance(key, str) else key[0] for key in self.cache}.union(*self._ahead)
        wanted = [key for key in self._under(prefix, exclude) if key not in held]
        self._ahead.append({key: _prefetcher.submit(self._read, key) for key in wanted})

    def prefetching(self, prefixes: Iterable[str], *, exclude: Sequence[str] = ()) -> Iterator[str]:
        """Each prefix in turn. While the caller works on one, the next one's group is read."""
        prefixes = list(prefixes)
        for position, prefix in enumerate(prefixes):
            for coming in prefixes[position + 1 if position else 0 : position + 2]:
                self.prefetch(coming, exclude=exclude)
            yield prefix

    def clear(self) -> None:
        """Drop everything held, and give the memory back."""
        while self._ahead:
            self._drop_oldest_prefetch()
        self.cache.clear()
        self.cached_bytes = 0
        gc.collect()
        mx.clear_cache()

    def tensor(self, key: str) -> Tensor:
        """What `get` would read, as a lazy Tensor."""
        if key not in self._stored:
            raise KeyError(f"Missing checkpoint tensor {key} in {self.path}")
        return self._with_cast(self._stored[key])

    def quantized(self, key: str, encoding: Encoding, grouped_heads: tuple[int, int] | None = None) -> list[mx.array]:
        """A weight's encoded parts, made tile by tile. The cache holds them in place of the weight."""
        label = (key, encoding, grouped_heads)
        if label in self.cache:
            self.cache.move_to_end(label)
            return self.cache[label]
        held = self.cache[key] if key in self.cache else self._take_prefetched(key)
        weight = self.tensor(key) if held is None else arrays.as_tensor(held)
        if grouped_heads:
            weight = swap_row_groups(weight, (grouped_heads[0], 3, grouped_heads[1]), (1, 0, 2))
        with _naming(key):
            parts = arrays.load(*encode(weight, encoding))
        if held is None:
            self._count(self._stored[key].nbytes)
        self._keep(label, parts)
        return parts

    def _under(self, prefix: str, exclude: Sequence[str]) -> list[str]:
        exclude = [exclude] if isinstance(exclude, str) else exclude
        return [key for key in self.index if key.startswith(prefix) and not any(text in key for text in exclude)]

    def _with_cast(self, tensor: Tensor) -> Tensor:
        castable = self.cast is not None and tensor.dtype in (*FLOATS, "F64")
        return cast_tensor(tensor, arrays.dtype_name(self.cast)) if castable else tensor  # type: ignore[arg-type]

    def _read(self, key: str) -> mx.array:
        with _naming(key):
            (value,) = arrays.load(self.tensor(key))
        self._count(self._stored[key].nbytes)
        return value

    def _read_rows(self, key: str, rows: Any) -> mx.array:
        stored = self.tensor(key).leaves[0]
        if not stored.shape:
            raise IndexError(f"{key} is a scalar, which has no rows")
        chosen = _row_numbers(rows, stored.shape[0])
        offsets = (stored.offset + chosen.reshape(-1) * stored.strides[0]).tolist()
        shape = (*chosen.shape, *stored.shape[1:])
        value = arrays.filled(shape, stored.dtype, lambda memory: stored.file.read_runs(offsets, memory))
        self._count(value.nbytes)
        if self.tensor(key) is not stored:
            with _naming(key):
                (value,) = arrays.load(self._with_cast(arrays.as_tensor(value)))
        return value

    def _count(self, size: int) -> None:
        with self._counting:
            self.loads += 1
            self.bytes_read += size

    def _keep(self, key: Any, value: Any) -> None:
        size = _size(value)
        if self.cache_limit > 0 and size <= self.cache_limit:
            while self.cached_bytes + size > self.cache_limit:
                self.cached_bytes -= _size(self.cache.popitem(last=False)[1])
            self.cache[key] = value
            self.cached_bytes += size

    def _take_prefetched(self, key: str) -> mx.array | None:
        return next((batch.pop(key).result() for batch in self._ahead if key in batch), None)

    def _drop_oldest_prefetch(self) -> None:
        for future in self._ahead.popleft().values():
            future.cancel()


def _size(value: mx.array | list[mx.array]) -> int:
    return sum(part.nbytes for part in value) if isinstance(value, list) else value.nbytes


def _row_numbers(rows: Any, count: int) -> np.ndarray:
    """What NumPy would take from `arange(count)`, at a cost that does not grow with the count."""
    if isinstance(rows, slice):
        return np.arange(*rows.indices(count))
    rows = np.asarray(rows)
    if rows.dtype == bool and rows.shape == (count,):
        return np.flatnonzero(rows)
    if rows.size and (rows.dtype.kind not in "iu" or int(rows.min()) < -count or int(rows.max()) >= count):
        raise IndexError(f"rows must be a slice, a mask, or whole numbers from {-count} to {count - 1}")
    return np.asarray(rows.astype(np.int64) % max(count, 1))


@contextmanager
def _naming(key: str) -> Iterator[None]:
    try:
        yield
    except BadValues as error:
        raise error.about(key) from None
