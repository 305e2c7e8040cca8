"""A tensor of one of ggml's types."""

import math
from dataclasses import dataclass

from convlib.tensor.base import Shape, Tensor
from convlib.tensor.ggml_types import TYPES, GgmlType

__all__ = ["TYPES", "GgmlType", "GgufTensor", "plain"]

ALIGNMENT = 32
ALIGNMENT_KEY = "general.alignment"
MAX_AXES = 4
MAX_NAME_BYTES = 63


@dataclass(frozen=True)
class GgufTensor:
    type: str
    """A key of TYPES."""
    shape: Shape
    """Of the weights, in NumPy's order: the file lists it backwards."""
    data: Tensor
    """The stored bytes: the values themselves for a plain type, else U8 with each row's blocks on the last axis."""

    def __post_init__(self) -> None:
        kind = TYPES[self.type]
        if self.data.nbytes * kind.block_size != math.prod(self.shape) * kind.block_bytes:
            raise ValueError(f"{self.data.nbytes} bytes are not {self.type}{list(self.shape)}")


def plain(tensor: Tensor) -> GgufTensor:
    """A tensor stored as it is. The plain types have the same names as in safetensors."""
    return GgufTensor(tensor.dtype, tensor.shape, tensor)
