"""Adding a LoRA's change to a weight. All arithmetic is in F32, and the result is rounded once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from threading import Lock
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from convlib.errors import BadValues
from convlib.kernels.native import native
from convlib.tensor.base import TILE_ELEMENTS, Box, Needs, Tensor, Tile, extent, visit, whole
from convlib.tensor.cast import cast
from convlib.tensor.dtypes import LONG_NAMES
from convlib.tensor.tiling import boxes

# Every tile reads all of the right factor. With this many weights for each of its values, that costs little.
WEIGHTS_PER_FACTOR = 8
# As much of the right factor as fits any second-level cache.
PANEL_ELEMENTS = 1 << 15
# The column norms are summed over boxes of this size, whatever the tiling.
NORM_BOX = 1 << 18

_merge = native("convlib.kernels.lora.merge:merge")
_column_norms: WeakKeyDictionary[Tensor, np.ndarray] = WeakKeyDictionary()
_column_norms_lock = Lock()


@dataclass(frozen=True, eq=False, repr=False)
class Merged(Tensor):
    """`weight + scale * (left @ right)`. Axes before the last two, such as experts, are on all three tensors."""

    weight: Tensor
    left: Tensor
    right: Tensor
    scale: float

    @cached_property
    def tile_elements(self) -> int:
        # One expert's factor may be scattered among all the others', which are then read with it.
        first = (*((0, 1) for _ in self.shape[:-2]), *whole(self.right.shape[-2:]))
        wanted = WEIGHTS_PER_FACTOR * max(math.prod(extent(box)) for _, box in visit([(self.right, first)]))
        return max(self.weight.tile_elements, min(wanted, 8 * TILE_ELEMENTS))

    @property
    def _panel_elements(self) -> int:
        return max(PANEL_ELEMENTS, 16 * self.left.shape[-1])

    def needs(self, box: Box) -> Needs:
        rank = (0, self.left.shape[-1])
        return [(self.weight, box), (self.left, (*box[:-1], rank)), (self.right, (*box[:-2], rank, box[-1]))]

    def working_bytes(self, box: Box) -> int:
        # A strided input is copied first.
        factors = sum(math.prod(extent(need)) for _, need in self.needs(box)[1:])
        return 2 * super().working_bytes(box) + 4 * (factors + self._panel_elements)

    def compute(self, box: Box, inputs: Sequence[Any], tile: Tile) -> np.ndarray:
        weight, left, right = map(tile.contiguous, inputs)
        result, panels = tile.empty(extent(box), self.dtype), tile.empty((self._panel_elements,), "F32")
        for index in np.ndindex(result.shape[:-2]):
            if not _merge(weight[index], left[index], right[index], self.scale, panels, result[index]):
                raise _not_finite(self.dtype)
        return result


@dataclass(frozen=True, eq=False, repr=False)
class Decomposed(Merged):
    """DoRA: the merged F32 matrix, with each row or each column rescaled to a trained length."""

    magnitude: Tensor
    axis: int
    """The axis that `magnitude` runs along."""

    @cached_property
    def _direction(self) -> Merged:
        return Merged(self.shape, self.dtype, self.weight, self.left, self.right, self.scale)

    def needs(self, box: Box) -> Needs:
        covered = box if self.axis else (box[0], (0, self.shape[1]))
        return [(self._direction, covered), (self.magnitude, (box[self.axis],))]

    def working_bytes(self, box: Box) -> int:
        streamed = 32 * NORM_BOX + 2 * self.right.nbytes if self.axis else 0
        return 9 * math.prod(extent(self.needs(box)[0][1])) + streamed

    def compute(self, box: Box, inputs: Sequence[Any], tile: Tile) -> np.ndarray:
        direction, magnitude = inputs
        columns = slice(*box[1])
        with np.errstate(all="ignore"):
            if self.axis:
                norms = self._norms_of_columns()[columns]
            else:
                squares = np.square(direction, out=tile.empty(direction.shape, "F32"))
                norms = np.sqrt(squares.sum(axis=1, keepdims=True))
                direction, magnitude = direction[:, columns], magnitude[:, None]
            factors = magnitude / np.where(norms == 0, np.float32(1), norms)
        if not (np.isfinite(factors).all() and np.isfinite(norms).all()):
            raise _not_finite(self.dtype)
        return np.multiply(direction, factors, out=tile.empty(extent(box), "F32"))

    def _norms_of_columns(self) -> np.ndarray:
        # A column crosses every tile, so its norm takes a pass of its own, made once in each process.
        with _column_norms_lock:
            if self not in _column_norms:
                sums = np.zeros(self.shape[1])
                for box in boxes(self.shape, NORM_BOX):
                    sums[slice(*box[1])] += np.square(self._direction.numpy(box), dtype=np.float64).sum(axis=0)
                _column_norms[self] = np.sqrt(sums).astype(np.float32)
            return _column_norms[self]


def _not_finite(dtype: str) -> BadValues:
    return BadValues(
        f"holds NaN, infinity or a value too large for {LONG_NAMES[dtype]} once its adapter is merged. "
        "Use a checkpoint from before the training diverged"
    )


def merge(weight: Tensor, left: Tensor, right: Tensor, scale: float) -> Tensor:
    return Merged(weight.shape, weight.dtype, weight, cast(left, "F32"), cast(right, "F32"), float(scale))


def merge_decomposed(weight: Tensor, left: Tensor, right: Tensor, scale: float, magnitude: Tensor, axis: int) -> Tensor:
    wide, left, right, magnitude = (cast(tensor, "F32") for tensor in (weight, left, right, magnitude))
    return cast(Decomposed(weight.shape, "F32", wide, left, right, float(scale), magnitude, axis), weight.dtype)
