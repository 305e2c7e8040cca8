"""Packing rows of weights into a quantized encoding, and unpacking them. Each format supplies an Encoding.

A weight that is already stored in the encoding asked for keeps its codes: it is never quantized a second time.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from convlib.tensor.base import TILE_ELEMENTS, Box, Needs, Shape, Tensor, Tile, extent
from convlib.tensor.cast import Cast, cast, unrounded
from convlib.tensor.dtypes import FLOATS, ITEM_SIZES
from convlib.tensor.formula import UNTRACKED
from convlib.tensor.layout import Concatenate, Reshape, Slice, Transpose, concatenate, reshape, slice_axis, transpose


class Encoding(ABC):
    """Subclasses are frozen dataclasses: their repr enters the formula. Rows are packed apart from each other."""

    has_exact_repr: ClassVar[bool] = True
    version: ClassVar[int] = 1
    """Raise it when the kernels' bytes change."""
    run: ClassVar[int] = 256
    """A row can be cut after any multiple of this many columns, and each side decoded alone."""

    @abstractmethod
    def parts(self, columns: int, dtype: str) -> Sequence[tuple[int, str]]:
        """The row length and type of each array that a row of weights is stored in."""

    @abstractmethod
    def encode(self, values: np.ndarray, importance: np.ndarray | None, parts: Sequence[np.ndarray]) -> None:
        """Fill the parts. All arrays are matrices in C order, but importance: F32, one for each column.

        The values may be of a wider type than the one that `parts` was given, as those of a merged weight are.
        Raises BadValues for weights that the encoding cannot hold.
        """

    @abstractmethod
    def decode(self, parts: Sequence[np.ndarray], values: np.ndarray) -> None:
        """Fill the values. All arrays are matrices in C order."""

    def adopt(self, stored: "Encoding", parts: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        """This encoding's parts for a weight stored in another, if it can take the codes as they are."""
        return parts if stored == self else None


def _whole_rows(tensor: Tensor, box: Box) -> tuple[Tensor, Box]:
    return tensor, (*box[:-1], (0, tensor.shape[-1]))


def _matrix(array: np.ndarray) -> np.ndarray:
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])


@dataclass(frozen=True, eq=False, repr=False)
class Encoded(Tensor):
    """What a weight's Parts share. It evaluates to one array for each of them.

    Its type is the weight's, which scales may take. The source's is wider if the weight's is nominal.
    """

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
class Moved(Tensor):
    """Takes the place of Encoded when the source already holds the arrays."""

    parts: tuple[Tensor, ...]
    # What the arrays stand for, which is not read.
    source: Tensor = field(kw_only=True, metadata=UNTRACKED)
    encoding: Encoding = field(kw_only=True, metadata=UNTRACKED)

    @property
    def tile_elements(self) -> int:
        # Nothing is computed, so a tile of the usual count would be over before its overhead is paid.
        return 4 * TILE_ELEMENTS

    def needs(self, box: Box) -> Needs:
        return [_whole_rows(part, box) for part in self.parts]

    def working_bytes(self, box: Box) -> int:
        return 0

    def compute(self, box: Box, inputs: Sequence[Any], tile: Tile) -> Sequence[np.ndarray]:
        return inputs


@dataclass(frozen=True, eq=False, repr=False)
class Part(Tensor):
    """One of the arrays that an encoded weight is stored in."""

    encoded: Encoded | Moved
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
    encoded: Encoded | Moved
    if parts := _adopted(tensor, encoding):
        layout = encoding.parts(tensor.shape[-1], tensor.dtype)
        # Scales that are stored in the weight's own type follow a cast of it.
        typed = tuple(cast(part, dtype) for part, (_, dtype) in zip(parts, layout, strict=True))
        encoded = Moved(tensor.shape, tensor.dtype, typed, source=tensor, encoding=encoding)
    else:
        encoded = Encoded(tensor.shape, tensor.dtype, unrounded(tensor), encoding, encoding.version, importance)
    return parts_of(encoded)


def parts_of(encoded: Encoded | Moved) -> tuple[Tensor, ...]:
    *rows, columns = encoded.shape
    layout = encoded.encoding.parts(columns, encoded.dtype)
    return tuple(Part((*rows, length), dtype, encoded, index) for index, (length, dtype) in enumerate(layout))


@dataclass(frozen=True, eq=False, repr=False)
class Decoded(Tensor):
    """A packed weight, seen as plain values."""

    parts: tuple[Tensor, ...]
    encoding: Encoding
    encoding_version: int

    def _columns(self, box: Box) -> tuple[int, int]:
        """The whole runs around the box. A tile of a transposed weight needs only a few of each row's."""
        (low, high), run = box[-1], self.encoding.run
        return low - low % run, min(high + -high % run, self.shape[-1])

    def needs(self, box: Box) -> Needs:
        (low, high), columns = self._columns(box), max(self.shape[-1], 1)
        return [
            (part, (*box[:-1], (low * part.shape[-1] // columns, high * part.shape[-1] // columns)))
            for part in self.parts
        ]

    def working_bytes(self, box: Box) -> int:
        return super().working_bytes((*box[:-1], self._columns(box)))

    def compute(self, box: Box, inputs: Sequence[Any], tile: Tile) -> np.ndarray:
        low, high = self._columns(box)
        values = tile.empty((*extent(box)[:-1], high - low), self.dtype)
        self.encoding.decode([_matrix(tile.contiguous(part)) for part in inputs], _matrix(values))
        return values[..., box[-1][0] - low : box[-1][1] - low]


def decode(parts: Sequence[Tensor], encoding: Encoding, columns: int, dtype: str) -> Tensor:
    return Decoded((*parts[0].shape[:-1], columns), dtype, tuple(parts), encoding, encoding.version)


def stored_encoding(tensor: Tensor) -> Encoding | None:
    """The encoding in which the source holds the tensor's rows, if it does."""
    codes = _codes(tensor)
    return codes.encoding if codes and codes.axis == len(tensor.shape) - 1 else None


def moves(tensor: Tensor, encoding: Encoding) -> bool:
    """Whether `encode` would move the source's codes, and lose nothing."""
    return _adopted(tensor, encoding) is not None


def _adopted(tensor: Tensor, encoding: Encoding) -> tuple[Tensor, ...] | None:
    codes = _codes(tensor)
    return encoding.adopt(codes.encoding, codes.parts) if codes and codes.axis == len(tensor.shape) - 1 else None


@dataclass(frozen=True)
class _Codes:
    """A tensor as the packed rows that it was decoded from."""

    encoding: Encoding
    parts: tuple[Tensor, ...]
    """They have the tensor's other axes in order, then the packed row."""
    axis: int
    """The tensor's axis along which the packed rows run."""


def _codes(tensor: Tensor) -> _Codes | None:
    """Apply to the packed arrays every operation since decoding. None if one splits a row or changes a value."""
    if isinstance(tensor, Decoded):
        return _Codes(tensor.encoding, tensor.parts, len(tensor.shape) - 1)
    if isinstance(tensor, Concatenate):
        return _joined(tensor)
    if not isinstance(tensor, Cast | Slice | Transpose | Reshape) or tensor.dtype not in FLOATS:
        return None
    codes = _codes(tensor.source)
    if codes is None or isinstance(tensor, Cast):
        return codes
    if isinstance(tensor, Slice):
        return _sliced(codes, tensor)
    return _transposed(codes, tensor.axes) if isinstance(tensor, Transpose) else _reshaped(codes, tensor)


def _without(values: Shape, axis: int) -> Shape:
    return (*values[:axis], *values[axis + 1 :])


def _sliced(codes: _Codes, tensor: Slice) -> _Codes | None:
    if tensor.shape[codes.axis] != tensor.source.shape[codes.axis]:
        return None
    parts = codes.parts
    others = (_without(values, codes.axis) for values in (tensor.shape, tensor.starts, tensor.steps))
    for axis, (length, start, step) in enumerate(zip(*others, strict=True)):
        parts = tuple(slice_axis(part, axis, start, start + length * step, step) for part in parts)
    return replace(codes, parts=parts)


def _transposed(codes: _Codes, axes: Shape) -> _Codes:
    order = [axis - (axis > codes.axis) for axis in axes if axis != codes.axis]
    return _Codes(codes.encoding, tuple(transpose(part, (*order, -1)) for part in codes.parts), axes.index(codes.axis))


def _reshaped(codes: _Codes, tensor: Reshape) -> _Codes | None:
    old = tensor.source.shape
    for axis, length in enumerate(tensor.shape):
        if length == old[codes.axis] and math.prod(tensor.shape[:axis]) == math.prod(old[: codes.axis]):
            rows = _without(tensor.shape, axis)
            return _Codes(codes.encoding, tuple(reshape(part, (*rows, part.shape[-1])) for part in codes.parts), axis)
    return None


def _joined(tensor: Concatenate) -> _Codes | None:
    pieces: list[_Codes] = []
    for part in tensor.parts:
        codes = _codes(part)
        if codes is None or codes.axis == tensor.axis:
            return None
        pieces.append(codes)
    if len({(piece.encoding, piece.axis, *(part.dtype for part in piece.parts)) for piece in pieces}) > 1:
        return None
    axis = tensor.axis - (tensor.axis > pieces[0].axis)
    alike = zip(*(piece.parts for piece in pieces), strict=True)
    return replace(pieces[0], parts=tuple(concatenate(parts, axis) for parts in alike))
