"""What an adapter does to one weight, whichever program trained it."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from convlib.errors import ConvlibError
from convlib.passes.adapters.dora import ColumnNorms
from convlib.tensor.base import Shape, Tensor
from convlib.tensor.cast import Marked, nominal, unrounded
from convlib.tensor.formula import UNTRACKED
from convlib.tensor.layout import concatenate, reshape, slice_axis
from convlib.tensor.merge import merge, merge_decomposed


@dataclass(frozen=True, eq=False, repr=False)
class Replacing(Marked):
    """An adapter's own values for a weight."""

    previous: Tensor = field(metadata=UNTRACKED)
    """What they take the place of, so that the change can be measured. It may have other rows."""


@dataclass(frozen=True, kw_only=True)
class Change(ABC):
    name: str
    """The model's tensor."""
    key: str
    """What the adapter calls it."""
    shared: bool = False
    """Whether a weight that is tied to this one changes with it."""

    @abstractmethod
    def apply(self, weight: Tensor) -> Tensor: ...

    def _misfit(self, shape: Shape, actual: Shape) -> ConvlibError:
        return ConvlibError(
            f"{self.key} is for a weight of shape {list(shape)}, but {self.name} has {list(actual)}. "
            "Use the model that the adapter was trained on."
        )


@dataclass(frozen=True, kw_only=True)
class Replacement(Change):
    value: Tensor
    resizes: bool = False
    """The first axis is the vocabulary, which training may have resized."""

    def apply(self, weight: Tensor) -> Tensor:
        if self.value.shape[self.resizes :] != weight.shape[self.resizes :] or not self.value.size:
            raise self._misfit(self.value.shape, weight.shape)
        return nominal(Replacing(self.value.shape, self.value.dtype, self.value, weight), weight.dtype)


@dataclass(frozen=True, kw_only=True)
class NewRows(Change):
    rows: Tensor
    indices: tuple[int, ...]

    def apply(self, weight: Tensor) -> Tensor:
        if self.rows.shape[1:] != weight.shape[1:] or max(self.indices) >= weight.shape[0]:
            raise self._misfit((max(self.indices) + 1, *self.rows.shape[1:]), weight.shape)
        rows = nominal(self.rows, weight.dtype)
        parts = []
        done = 0
        for index, row, length in self._runs():
            parts.append(slice_axis(weight, 0, done, index))
            parts.append(slice_axis(rows, 0, row, row + length))
            done = index + length
        parts.append(slice_axis(weight, 0, done))
        return concatenate([part for part in parts if part.size])

    def _runs(self) -> list[tuple[int, int, int]]:
        """Stretches that are consecutive in the weight and in `rows`: where each starts in both, and its length."""
        runs: list[tuple[int, int, int]] = []
        for index, row in sorted((index, row) for row, index in enumerate(self.indices)):
            if runs:
                first_index, first_row, length = runs[-1]
                if (index, row) == (first_index + length, first_row + length):
                    runs[-1] = (first_index, first_row, length + 1)
                    continue
            runs.append((index, row, 1))
        return runs


@dataclass(frozen=True, kw_only=True)
class LowRank(Change):
    """Adds `scale * (left @ right)`. A bias counts as one column, and a convolution as one row for each filter."""

    left: Tensor
    right: Tensor
    scale: float
    magnitude: Tensor | None = None
    """DoRA's lengths, of the rows or, when `axis` is 1, of the columns."""
    axis: int = 0

    def fitted(self, actual: Shape) -> Shape:
        """The shape of the product, if it fits a weight of this one."""
        shape = (*self.left.shape[:-1], self.right.shape[-1])
        if shape != (*actual[: len(shape) - 1], math.prod(actual[len(shape) - 1 :])):
            raise self._misfit(shape, actual)
        return shape

    def apply(self, weight: Tensor) -> Tensor:
        shape = self.fitted(weight.shape)
        matrix = reshape(weight, shape)
        if self.magnitude is None:
            return reshape(merge(matrix, self.left, self.right, self.scale), weight.shape)
        if len(shape) != 2 or self.magnitude.size != shape[self.axis]:
            raise ConvlibError(f"DoRA's magnitudes for {self.key} do not fit {self.name}. Save the adapter again.")
        magnitude = reshape(self.magnitude, (-1,))
        norms = None
        if self.axis == 1:
            direction = unrounded(merge(matrix, self.left, self.right, self.scale))
            norms = ColumnNorms(direction, self.name).output("norms")
        return reshape(merge_decomposed(matrix, self.left, self.right, self.scale, magnitude, norms), weight.shape)
