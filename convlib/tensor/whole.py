"""A tensor that MLX computes in one piece, for the few operations that convlib cannot tile."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest

from convlib.tensor.base import Box, Needs, Tensor, Tile, cut, whole
from convlib.tensor.dtypes import LONG_NAMES, numpy_dtype


@dataclass(frozen=True, eq=False, repr=False)
class Whole(Tensor):
    sources: tuple[Tensor, ...]
    program: bytes
    """From `mx.export_function`: the sources in, this tensor out."""
    digest: str
    """Equal for programs that do the same, which their bytes are not."""
    elements: int
    """In all of the program's arrays together."""

    @cached_property
    def formula(self) -> str:
        return xxh3_64_hexdigest(repr(("Whole", self.version, self.digest, self.sources)).encode())

    @cached_property
    def tile_elements(self) -> int:
        return max(self.size, 1)

    def needs(self, box: Box) -> Needs:
        return [(source, whole(source.shape)) for source in self.sources]

    def working_bytes(self, box: Box) -> int:
        return 4 * self.elements

    def compute(self, box: Box, inputs: Sequence[Any], tile: Tile) -> np.ndarray:
        from tempfile import TemporaryDirectory

        import mlx.core as mx

        # Freed arrays must leave the process, or they would outlive the memory that was granted for them.
        mx.set_cache_limit(0)
        with mx.stream(mx.Device(mx.cpu)), TemporaryDirectory() as folder:
            file = Path(folder, "program.mlxfn")
            file.write_bytes(self.program)
            arrays = [
                mx.array(tile.contiguous(array).reshape(-1).view(np.uint8))
                .view(mx.bool_ if source.dtype == "BOOL" else getattr(mx, LONG_NAMES[source.dtype]))
                .reshape(source.shape)
                for source, array in zip(self.sources, inputs, strict=True)
            ]
            (result,) = mx.import_function(str(file))(arrays)
            data = np.asarray(mx.contiguous(result).reshape(-1).view(mx.uint8))
        return cut(data.view(numpy_dtype(self.dtype)).reshape(self.shape), box)
