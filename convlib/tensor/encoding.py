"""Packing rows of weights into a quantized encoding, and unpacking them. Each format supplies an Encoding."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from convlib.tensor.base import Box, Needs, Tensor, Tile, extent
from convlib.tensor.dtypes import ITEM_SIZES


class Encoding(ABC):
    """Subclasses are frozen dataclasses: their repr enters the formula. Rows are packed apart from each other."""

    version: ClassVar[int] = 1
    """Raise it when the kernels' bytes change."""

    @abstractmethod
    def parts(self, columns: int, dtype: str) -> Sequence[tuple[int, str]]:
        """The row length and type of each array that a row of weights is stored in."""

    @abstractmethod
    def encode(self, values: np.ndarray, importance: np.ndarray | None, parts: Sequence[np.ndarray]) -> None:
        """Fill the parts. All arrays are matrices in C order, but importance: F32, one for each column.

        Raises BadValues for weights that the encoding cannot hold.
        """

    @abstractmethod
    def decode(self, parts: Sequence[np.ndarray], values: np.ndarray) -> None:
        """Fill the values. All arrays are matrices in C order."""


def _whole_rows(tensor: Tensor, box: Box) -> tuple[Tensor, Box]:
    return tensor, (*box[:-1], (0, tensor.shape[-1]))


def _matrix(array: np.ndarray) -> np.ndarray:
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])


@dataclass(frozen=True, eq=False, repr=False)
class Encoded(Tensor):
    """The step that a weight's Parts share. It evaluates to one array for each of them."""

    source: Tensor
    encoding: Encoding
    encoding_version: int
    importance: Tensor | None
    """F32, of the source's shape without its row axis: [columns], or [experts, columns]."""

    def needs(self, box: Box) -> Needs:
        if self.importance is None:
            return [(self.source, box)]
        return [(self.source, box), (self.importance, (*box[:-2], box[-1]))]

    def working_bytes(self, box: Box) -> int:
        row = sum(length * ITEM_SIZES[dtype] for length, dtype in self.encoding.parts(self.shape[-1], self.dtype))
        return math.prod(extent(box)[:-1]) * row

    def compute(self, box: Box, inputs: Sequence[Any], tile: Tile) -> list[np.ndarray]:
        values = tile.contiguous(inputs[0])
        layout = self.encoding.parts(self.shape[-1], self.dtype)
        parts = [tile.empty((*values.shape[:-1], length), dtype) for length, dtype in layout]
        if self.importance is None:
            self.encoding.encode(_matrix(values), None, [_matrix(part) for part in parts])
        else:
            importance = tile.contiguous(inputs[1])
            for index in np.ndindex(values.shape[:-2]):
                self.encoding.encode(values[index], importance[index], [part[index] for part in parts])
        return parts


@dataclass(frozen=True, eq=False, repr=False)
class Part(Tensor):
    """One of the arrays that an encoded weight is stored in."""

    encoded: Encoded
    index: int

    @property
    def work(self) -> int:
        return self.encoded.size

    def needs(self, box: Box) -> Needs:
        return [_whole_rows(self.encoded, box)]

    def working_bytes(self, box: Box) -> int:
        return 0

    def compute(self, box: Box, inputs: Sequence[Any], tile: Tile) -> np.ndarray:
        return inputs[0][self.index][..., slice(*box[-1])]


def encode(tensor: Tensor, encoding: Encoding, importance: Tensor | None = None) -> tuple[Tensor, ...]:
    """The arrays that store the tensor, in the encoding's order."""
    encoded = Encoded(tensor.shape, tensor.dtype, tensor, encoding, encoding.version, importance)
    layout = enumerate(encoding.parts(tensor.shape[-1], tensor.dtype))
    return tuple(Part((*tensor.shape[:-1], length), dtype, encoded, index) for index, (length, dtype) in layout)


@dataclass(frozen=True, eq=False, repr=False)
class Decoded(Tensor):
    """A packed weight, seen as plain values."""

    parts: tuple[Tensor, ...]
    encoding: Encoding
    encoding_version: int

    def needs(self, box: Box) -> Needs:
        return [_whole_rows(part, box) for part in self.parts]

    def working_bytes(self, box: Box) -> int:
        return super().working_bytes(_whole_rows(self, box)[1])

    def compute(self, box: Box, inputs: Sequence[Any], tile: Tile) -> np.ndarray:
        values = tile.empty((*extent(box)[:-1], self.shape[-1]), self.dtype)
        self.encoding.decode([_matrix(tile.contiguous(part)) for part in inputs], _matrix(values))
        return values[..., slice(*box[-1])]


def decode(parts: Sequence[Tensor], encoding: Encoding, columns: int, dtype: str) -> Tensor:
    return Decoded((*parts[0].shape[:-1], columns), dtype, tuple(parts), encoding, encoding.version)
