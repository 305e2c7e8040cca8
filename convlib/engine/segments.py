"""An artifact as the build sees it: tensors at offsets, literal bytes included."""

from dataclasses import dataclass
from pathlib import Path

from convlib.artifact import Artifact, Slot
from convlib.tensor.base import Tensor
from convlib.tensor.stored import Constant


@dataclass(frozen=True, eq=False, slots=True)
class Segment:
    """One tensor's bytes, due at an offset of a file."""

    file: Path
    offset: int
    name: str
    """Empty for literal bytes."""
    tensor: Tensor
    piece: str = ""


def lay_out(artifact: Artifact, file: Path = Path()) -> list[Segment]:
    segments = []
    offset = 0
    for part in artifact.parts:
        slot = part if isinstance(part, Slot) else Slot("", Constant((len(part),), "U8", part))
        if slot.name or slot.tensor.nbytes:
            segments.append(Segment(file, offset, slot.name, slot.tensor, slot.piece))
            offset += slot.tensor.nbytes
    return segments
