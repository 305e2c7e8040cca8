"""An artifact as the build sees it: tensors at offsets, literal bytes included."""

from dataclasses import dataclass
from itertools import accumulate

from convlib.artifact import Artifact, Slot
from convlib.tensor.base import Tensor
from convlib.tensor.stored import Constant


@dataclass(frozen=True, eq=False)
class Segment:
    name: str
    """Empty for literal bytes."""
    offset: int
    tensor: Tensor
    piece: str


def lay_out(artifact: Artifact) -> list[Segment]:
    slots = [
        part if isinstance(part, Slot) else Slot("", Constant((len(part),), "U8", part)) for part in artifact.parts
    ]
    slots = [slot for slot in slots if slot.name or slot.tensor.nbytes]
    offsets = accumulate((slot.tensor.nbytes for slot in slots), initial=0)
    return [Segment(slot.name, offset, slot.tensor, slot.piece) for slot, offset in zip(slots, offsets, strict=False)]
