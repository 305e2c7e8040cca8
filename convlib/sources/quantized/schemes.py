"""What a packed weight is, whichever program packed it."""

from collections.abc import Mapping
from dataclasses import dataclass

from msgspec import Struct

from convlib.tensor.base import Shape, Tensor

MLX = "MLX"
HUGGING_FACE = "Hugging Face"
FP8 = "FP8"
DECODED_FORMATS = (MLX, HUGGING_FACE, FP8)

Tensors = Mapping[str, Tensor]


@dataclass(frozen=True)
class Scheme:
    format: str
    """Whose layout it is: one of DECODED_FORMATS, or a name such as AWQ."""
    mode: str
    bits: int | None
    group_size: int | None
    """How many neighbours in a row share a scale. None where all do, or where the headers do not tell."""
    detail: str = ""
    """What shares a scale, where that is not a group in a row."""

    @property
    def name(self) -> str:
        return self.format if self.format.lower() == self.mode else f"{self.format} {self.mode}"

    def __str__(self) -> str:
        sharing = self.detail or (self.group_size and f"groups of {self.group_size}")
        return ", ".join(filter(None, [self.name, self.bits and f"{self.bits}-bit", sharing]))  # type: ignore[list-item]


class PackedWeight(Struct, frozen=True):
    name: str
    """What the weight is called once decoded."""
    scheme: Scheme
    shape: Shape
    """Decoded, with the axes in their stored order."""
    parts: tuple[str, ...]
    """The tensors that store it: codes, then scales, then any others."""
    block: tuple[int, int] = (1, 1)
    """For FP8, the rows and columns that share a scale."""
    problem: str | None = None
    """Why it cannot be trusted. The other fields are then a best guess."""

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")


def describe(tensor: Tensor) -> str:
    return f"{tensor.dtype}{list(tensor.shape)}"
