"""What an adapter does to one weight, whichever program trained it."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import groupby

from convlib.errors import ConvlibError
from convlib.tensor.base import Shape, Tensor
from convlib.tensor.cast import cast
from convlib.tensor.layout import concatenate, reshape, slice_axis
from convlib.tensor.merge import merge, merge_decomposed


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
        return cast(self.value, weight.dtype)


@dataclass(frozen=True, kw_only=True)
class NewRows(Change):
    rows: Tensor
    indices: tuple[int, ...]

    def apply(self, weight: Tensor) -> Tensor:
        if self.rows.shape[1:] != weight.shape[1:] or max(self.indices) >= weight.shape[0]:
            raise self._misfit((max(self.indices) + 1, *self.rows.shape[1:]), weight.shape)
        rows, parts, done = cast(self.rows, weight.dtype), [], 0
        placed = sorted((index, row) for row, index in enumerate(self.indices))
        for _, group in groupby(enumerate(placed), lambda item: (item[1][0] - item[0], item[1][1] - item[0])):
            run = [place for _, place in group]
            index, row = run[0]
            parts += [slice_axis(weight, 0, done, index), slice_axis(rows, 0, row, row + len(run))]
            done = index + len(run)
        return concatenate([part for part in (*parts, slice_axis(weight, 0, done)) if part.size])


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
        return reshape(merge_decomposed(matrix, self.left, self.right, self.scale, magnitude, self.axis), weight.shape)
