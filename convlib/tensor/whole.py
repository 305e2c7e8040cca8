"""A tensor that MLX computes in one piece, for the few operations that convlib cannot tile."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest

from convlib.errors import BadValues
from convlib.tensor.base import Box, Needs, Tensor, Tile, cut, raw_bytes, whole
from convlib.tensor.dtypes import LONG_NAMES, numpy_dtype
from convlib.tracer.children import ChildFailed, run_child

PROCESS_BYTES = 40 << 20


@dataclass(frozen=True, eq=False, repr=False)
class InOnePiece(Tensor):
    """Any box of it needs all of every source."""

    sources: tuple[Tensor, ...]

    @cached_property
    def tile_elements(self) -> int:
        return max(self.size, 1)

    def needs(self, box: Box) -> Needs:
        return [(source, whole(source.shape)) for source in self.sources]


@dataclass(frozen=True, eq=False, repr=False)
class Whole(InOnePiece):
    program: str
    """From `mx.export_function`, in Base64: the sources in, this tensor out."""
    digest: str
    """Equal for programs that do the same, which their bytes are not."""
    elements: int
    """In all of the program's arrays together."""

    @cached_property
    def formula(self) -> str:
        return xxh3_64_hexdigest(repr(("Whole", self.version, self.digest, self.sources)).encode())

    def working_bytes(self, box: Box) -> int:
        return PROCESS_BYTES + 4 * self.elements + self.nbytes + 2 * sum(source.nbytes for source in self.sources)

    def compute(self, box: Box, inputs: Sequence[Any], tile: Tile) -> np.ndarray:
        sources = [(source.shape, LONG_NAMES[source.dtype], source.nbytes) for source in self.sources]
        header = json.dumps([self.program, sources]).encode() + b"\n"
        request = b"".join([header, *(raw_bytes(tile.contiguous(array)) for array in inputs)])
        # An imported program is bound to the process's first stream, which only one thread may use.
        try:
            result = run_child("convlib.tracer.compute", request)
        except ChildFailed as reason:
            raise BadValues(f"could not be computed by MLX ({reason}). Run again, with more memory free") from None
        return cut(np.frombuffer(result, numpy_dtype(self.dtype)).reshape(self.shape), box)
