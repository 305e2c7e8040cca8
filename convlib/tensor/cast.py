"""Changing a tensor's element type."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from convlib.errors import BadValues
from convlib.kernels.native import WORTH_A_KERNEL, native
from convlib.tensor.base import Box, Needs, Tensor, Tile, extent
from convlib.tensor.dtypes import FLOATS, LONG_NAMES


@dataclass(frozen=True, eq=False, repr=False)
class Cast(Tensor):
    """Rounds to nearest, ties to even. A finite value that becomes infinite is an error."""

    source: Tensor

    def needs(self, box: Box) -> Needs:
        return [(self.source, box)]

    def compute(self, box: Box, inputs: Sequence[Any], tile: Tile) -> np.ndarray:
        result = tile.empty(extent(box), self.dtype)
        # By the tensor's size and not the box's, since the two ways spell NaN differently.
        if self.size >= WORTH_A_KERNEL and self.dtype in FLOATS and self.source.dtype in FLOATS:
            overflowed = native("convlib.kernels.cast:cast")(result.reshape(-1), tile.contiguous(inputs[0]).reshape(-1))
        else:
            with np.errstate(all="ignore"):
                np.copyto(result, inputs[0], casting="unsafe")
                overflowed = bool((np.isinf(result) & np.isfinite(inputs[0])).any())
        if overflowed:
            raise BadValues(f"holds a value too large for {LONG_NAMES[self.dtype]}. Choose a wider dtype")
        return result


def cast(tensor: Tensor, dtype: str) -> Tensor:
    return tensor if tensor.dtype == dtype else Cast(tensor.shape, dtype, tensor)


def cast_floats(tensors: Mapping[str, Tensor], dtype: str) -> dict[str, Tensor]:
    return {name: cast(tensor, dtype) if tensor.dtype in FLOATS else tensor for name, tensor in tensors.items()}
