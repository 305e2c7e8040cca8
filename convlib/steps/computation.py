"""A Step that computes arrays from tensors. Its result is kept in the cache, under its formula and its inputs."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from threading import Event
from typing import Any, ClassVar, NamedTuple
from uuid import uuid4

import numpy as np
from xxhash import xxh3_128_hexdigest

from convlib import cache
from convlib.errors import ConvlibError
from convlib.files import LocalFile, SourceFile
from convlib.steps.base import Step, complete, producers
from convlib.tensor.base import Shape
from convlib.tensor.dtypes import ITEM_SIZES, numpy_dtype
from convlib.tensor.formula import formula_of, inputs_of
from convlib.tensor.stored import Stored

RESULTS = "steps"
# A result this small stays in memory, so it needs no cache and travels to a cluster inside its tensors.
SMALL_RESULT = 1 << 20


class Output(NamedTuple):
    shape: Shape
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_SIZES[self.dtype]


@dataclass(frozen=True, eq=False, repr=False)
class Computation(Step):
    """As in a Tensor, the fields decide the result. It runs under the memory cap, and on any cluster."""

    version: ClassVar[int] = 1
    """Raise it when the result's bytes change."""
    samples: ClassVar[bool] = False
    """It reads only a little of its tensors, so a streamed source is not fetched ahead for it."""

    @property
    @abstractmethod
    def outputs(self) -> Mapping[str, Output]:
        """The shape and type of each array that `compute` returns."""

    @property
    @abstractmethod
    def working_bytes(self) -> int:
        """The memory that `compute` takes, its results included."""

    @abstractmethod
    def compute(self) -> Mapping[str, np.ndarray]:
        """The outputs. It reads its tensors with `numpy(box)`, in boxes that fit `working_bytes`."""

    def output(self, name: str) -> Stored:
        """An output as a tensor. Whatever is built from it waits for this Step."""
        return self._output_leaves[name]

    def result(self, name: str) -> np.ndarray:
        """An output's values, for `notes` and for the `then` of an Awaiting."""
        return self.output(name).numpy()

    @cached_property
    def formula(self) -> str:
        return formula_of(self)

    @cached_property
    def leaves(self) -> tuple[Stored, ...]:
        return tuple(dict.fromkeys(leaf for tensor in inputs_of(self) for leaf in tensor.leaves))

    @cached_property
    def file(self) -> Result:
        return Result(self)

    @property
    def disk_needed(self) -> Mapping[Path, int]:
        return {cache.cache_folder(): self.file.size} if self.file.size > SMALL_RESULT else {}

    @property
    def has_result(self) -> bool:
        return self.file.at_hand

    def reason(self) -> str:
        return "" if self.file.at_hand else "it has no result for these inputs"

    def run(self, cancelled: Event) -> None:
        self.file.keep(self.result_bytes(cancelled))

    def forget(self) -> None:
        self.file.discard()

    def result_bytes(self, cancelled: Event) -> bytes:
        """Compute the outputs, check them against what was declared, and join them."""
        with ExitStack() as reserved:
            for leaf in () if self.samples else self.leaves:
                reserved.enter_context(leaf.file.reserve(leaf.offset, leaf.nbytes, cache.cache_folder(), cancelled))
            arrays = self.compute()
        runs = []
        for name, (shape, dtype) in self.outputs.items():
            array = np.asarray(arrays[name], order="C")
            if array.shape != tuple(shape) or array.dtype != numpy_dtype(dtype):
                found = f"{array.dtype}{list(array.shape)}"
                raise ConvlibError(f"The step {self.name} gave {found} for {name}, but declares {dtype}{list(shape)}.")
            runs.append(array.reshape(-1).view(np.uint8).data)
        return b"".join(runs)

    @cached_property
    def _output_leaves(self) -> dict[str, Stored]:
        leaves = {}
        offset = 0
        for name, (shape, dtype) in self.outputs.items():
            leaves[name] = Stored(tuple(shape), dtype, self.file, offset, f"{name} of {self.name}")
            offset += leaves[name].nbytes
        return leaves


class Result(SourceFile):
    """A Computation's outputs, one after another. Its identity is known before its bytes are."""

    def __init__(self, step: Computation) -> None:
        self.name = step.name
        self.size = sum(Output(*output).nbytes for output in step.outputs.values())
        self._step: Computation | None = step
        self._content: bytes | None = None
        self._large: LocalFile | None = None
        self._digest: str | None = None
        self.entry: Path | None = None
        """Where the cache has it, once it is known to."""
        # The place of each use counts, since the formula does not tell one stored tensor from another of its shape.
        self._uses = [leaf for tensor in inputs_of(step) for leaf in tensor.leaves]
        places = [leaf.place for leaf in self._uses]
        self.identity = xxh3_128_hexdigest(repr((step.formula, places)).encode()) if all(places) else None

    def __getstate__(self) -> dict[str, Any]:
        # A worker needs the bytes, and not the means to make them.
        return vars(self) | {"_step": None, "_uses": []} if self._digest else vars(self)

    @property
    def producer(self) -> Computation | None:
        return self._step

    @property
    def local_path(self) -> Path | None:
        return self._large.path if self._large else None

    @property
    def at_hand(self) -> bool:
        if not self._digest and (key := self._key()):
            self._open(key)
        return bool(self._digest)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if self._step and not self.at_hand:
            complete(self._step)
        if self._large:
            self._large.read_into(cache.CHECKSUM_BYTES + offset, buffer)
        else:
            buffer[:] = (self._content or b"")[offset : offset + len(buffer)]

    def keep(self, content: bytes) -> None:
        key = self._key()
        if self.size <= SMALL_RESULT:
            if key:
                self.entry = cache.remember(RESULTS, key, content)
            self._content, self._digest = content, xxh3_128_hexdigest(content)
            return
        key = key or uuid4().hex
        cache.remember(RESULTS, key, content)
        self._open(key)
        if not self._digest:
            raise ConvlibError(
                f"The result of {self.name} cannot be saved in {cache.cache_folder()}. "
                "Make room, or set CONVLIB_CACHE to another folder."
            )

    def discard(self) -> None:
        if key := self._key():
            cache.discard(RESULTS, key)
        self.entry = self._content = self._large = self._digest = None

    def _open(self, key: object) -> None:
        if found := cache.find(RESULTS, key):
            path, digest = found
            if self.size <= SMALL_RESULT:
                self._content = path.read_bytes()[cache.CHECKSUM_BYTES :]
            else:
                self._large = LocalFile.open(path)
            self.entry, self._digest = path, digest

    def _key(self) -> object:
        """Another Step's output counts by its bytes, so one that comes out the same makes this one up to date."""
        assert self._step
        if any(isinstance(step, Computation) and step.reason() for step in producers(self._uses)):
            return None
        inputs = [
            (leaf.file._digest, leaf.offset) if isinstance(leaf.file, Result) else leaf.place for leaf in self._uses
        ]
        return (self._step.formula, inputs) if all(inputs) else None
