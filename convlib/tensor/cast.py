"""Changing a tensor's element type, and rounding a merged weight only once.

Targets go by types, so a merged weight keeps the model's. But its type is nominal: `cast`, arithmetic and `encode`
start from the values before that rounding, which happens only to a tensor that is written as it is.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from convlib.errors import BadValues
from convlib.kernels.native import WORTH_A_KERNEL, native
from convlib.tensor.base import Box, Needs, Tensor, Tile, extent
from convlib.tensor.dtypes import FLOATS, LONG_NAMES
from convlib.tensor.formula import UNTRACKED
from convlib.tensor.layout import Broadcast, Concatenate, Reshape, Slice, Transpose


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


@dataclass(frozen=True, eq=False, repr=False)
class Marked(Tensor):
    """Its source, with something for planning to find. It changes no value, and so no formula."""

    source: Tensor

    @property
    def formula(self) -> str:
        return self.source.formula

    def __repr__(self) -> str:
        return repr(self.source)

    def needs(self, box: Box) -> Needs:
        return [(self.source, box)]

    def working_bytes(self, box: Box) -> int:
        return 0

    def compute(self, box: Box, inputs: Sequence[Any], tile: Tile) -> np.ndarray:
        return inputs[0]


@dataclass(frozen=True, eq=False, repr=False)
class Nominal(Marked):
    exact: Tensor = field(metadata=UNTRACKED)
    """What the source is a rounding of."""


@dataclass(frozen=True, eq=False, repr=False)
class Rounded(Marked):
    """What follows starts from the source's values as they are, though their type was nominal."""


def cast(tensor: Tensor, dtype: str) -> Tensor:
    if tensor.dtype == dtype:
        return tensor
    if dtype in FLOATS and _is_nominal(tensor):
        return nominal(unrounded(tensor), dtype)
    return Cast(tensor.shape, dtype, tensor)


def cast_floats(tensors: Mapping[str, Tensor], dtype: str) -> dict[str, Tensor]:
    return {name: cast(tensor, dtype) if tensor.dtype in FLOATS else tensor for name, tensor in tensors.items()}


def nominal(exact: Tensor, dtype: str) -> Tensor:
    """The tensor as another type, without loss to whatever is computed from it."""
    return Nominal(exact.shape, dtype, _converted(exact, dtype), exact)


def round_to(tensor: Tensor, dtype: str) -> Tensor:
    """`cast`, for a format that calls for this rounding even if an encoding follows."""
    result = cast(tensor, dtype)
    return Rounded(result.shape, dtype, result) if _is_nominal(result) else result


def unrounded(tensor: Tensor) -> Tensor:
    """The values before they took a nominal type, in a type that holds them. Any other tensor is returned as it is."""
    if isinstance(tensor, Nominal):
        return tensor.exact
    if isinstance(tensor, Slice | Transpose | Reshape | Broadcast):
        source = unrounded(tensor.source)
        return tensor if source is tensor.source else replace(tensor, dtype=source.dtype, source=source)
    if isinstance(tensor, Concatenate):
        parts = tuple(map(unrounded, tensor.parts))
        if parts == tensor.parts:
            return tensor
        if len({part.dtype for part in parts}) > 1:
            parts = tuple(_converted(part, "F32") for part in parts)
        return replace(tensor, dtype=parts[0].dtype, parts=parts)
    return tensor


def before_rounding(tensor: Tensor) -> Tensor:
    """What a planned tensor is meant to hold, for measuring its error: `unrounded`, past a last cast too."""
    return unrounded(tensor.source if isinstance(tensor, Cast | Rounded) else tensor)


def _is_nominal(tensor: Tensor) -> bool:
    if isinstance(tensor, Nominal):
        return True
    if isinstance(tensor, Rounded) or tensor.dtype not in FLOATS:
        return False
    return any(map(_is_nominal, tensor.inputs))


def _converted(tensor: Tensor, dtype: str) -> Tensor:
    return tensor if tensor.dtype == dtype else Cast(tensor.shape, dtype, tensor)
