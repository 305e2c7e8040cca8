"""Adding a LoRA's change to a weight. All arithmetic is in F32, and the result is rounded once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from convlib.errors import BadValues
from convlib.kernels.native import native
from convlib.tensor.base import TILE_ELEMENTS, Box, Needs, Tensor, Tile, extent, visit, whole
from convlib.tensor.cast import Nominal, cast, nominal, unrounded
from convlib.tensor.dtypes import LONG_NAMES

# Every tile reads all of the right factor. With this many weights for each of its values, that costs little.
WEIGHTS_PER_FACTOR = 8
# As much of the right factor as fits any second-level cache.
PANEL_ELEMENTS = 1 << 15

_merge = native("convlib.kernels.lora.merge:merge")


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
    """DoRA: the merged F32 matrix, with each row rescaled to a trained length."""

    magnitude: Tensor
    axis: int
    """The axis that `magnitude` runs along."""

    @cached_property
    def _direction(self) -> Merged:
        return Merged(self.shape, self.dtype, self.weight, self.left, self.right, self.scale)

    def needs(self, box: Box) -> Needs:
        return [(self._direction, (box[0], (0, self.shape[1]))), (self.magnitude, (box[0],))]

    def working_bytes(self, box: Box) -> int:
        return 9 * math.prod(extent(self.needs(box)[0][1]))

    def compute(self, box: Box, inputs: Sequence[Any], tile: Tile) -> np.ndarray:
        rows, magnitude = inputs
        with np.errstate(all="ignore"):
            squares = np.square(rows, out=tile.empty(rows.shape, "F32"))
            norms = np.sqrt(squares.sum(axis=1, keepdims=True))
        return _rescaled(rows[:, slice(*box[1])], magnitude[:, None], norms, tile)


@dataclass(frozen=True, eq=False, repr=False)
class DecomposedByColumn(Decomposed):
    """A column crosses every tile, so the norms are an input."""

    norms: Tensor

    def needs(self, box: Box) -> Needs:
        return [(self._direction, box), (self.magnitude, (box[1],)), (self.norms, (box[1],))]

    def compute(self, box: Box, inputs: Sequence[Any], tile: Tile) -> np.ndarray:
        direction, magnitude, norms = inputs
        return _rescaled(direction, magnitude, norms, tile)


def _rescaled(direction: np.ndarray, magnitude: np.ndarray, norms: np.ndarray, tile: Tile) -> np.ndarray:
    with np.errstate(all="ignore"):
        factors = magnitude / np.where(norms == 0, np.float32(1), norms)
    if not (np.isfinite(factors).all() and np.isfinite(norms).all()):
        raise _not_finite("F32")
    return np.multiply(direction, factors, out=tile.empty(direction.shape, "F32"))


def _not_finite(dtype: str) -> BadValues:
    return BadValues(
        f"holds NaN, infinity or a value too large for {LONG_NAMES[dtype]} once its adapter is merged. "
        "Use a checkpoint from before the training diverged"
    )


def merge(weight: Tensor, left: Tensor, right: Tensor, scale: float) -> Tensor:
    """The result's type is the weight's, and is nominal."""
    exact = Merged(weight.shape, "F32", unrounded(weight), cast(left, "F32"), cast(right, "F32"), float(scale))
    # The kernel rounds as it stores, which saves a pass over a weight that is written in its own type.
    rounded = exact if weight.dtype == "F32" else replace(exact, dtype=weight.dtype)
    return Nominal(weight.shape, weight.dtype, rounded, exact)


def merge_decomposed(
    weight: Tensor, left: Tensor, right: Tensor, scale: float, magnitude: Tensor, column_norms: Tensor | None = None
) -> Tensor:
    """Rescales the rows or, given the norms of the merged matrix's columns, those."""
    wide, left, right, magnitude = (cast(tensor, "F32") for tensor in (weight, left, right, magnitude))
    fields = (weight.shape, "F32", wide, left, right, float(scale), magnitude)
    exact = Decomposed(*fields, 0) if column_norms is None else DecomposedByColumn(*fields, 1, column_norms)
    return nominal(exact, weight.dtype)
