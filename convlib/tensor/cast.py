"""Changing a tensor's element type."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from convlib.errors import BadValues
from convlib.tensor.base import Box, Needs, Tensor, Tile, extent
from convlib.tensor.dtypes import LONG_NAMES


@dataclass(frozen=True, eq=False, repr=False)
class Cast(Tensor):
    """Rounds to nearest, ties to even. A finite value that becomes infinite is an error."""

    source: Tensor

    def needs(self, box: Box) -> Needs:
        return [(self.source, box)]

    def compute(self, box: Box, inputs: Sequence[Any], tile: Tile) -> np.ndarray:
        result = tile.empty(extent(box), self.dtype)
        with np.errstate(all="ignore"):
            np.copyto(result, inputs[0], casting="unsafe")
            if (np.isinf(result) & np.isfinite(inputs[0])).any():
                raise BadValues(f"holds a value too large for {LONG_NAMES[self.dtype]}. Choose a wider dtype")
        return result


def cast(tensor: Tensor, dtype: str) -> Tensor:
    return tensor if tensor.dtype == dtype else Cast(tensor.shape, dtype, tensor)
