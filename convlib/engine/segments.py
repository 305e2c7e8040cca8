"""An artifact as the engine sees it: tensors at offsets, literal bytes included."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from xxhash import xxh3_64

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
    return [Segment(file, offset, slot.name, slot.tensor, slot.piece) for offset, slot in _placed(artifact)]


def layout_digest(artifact: Artifact) -> str:
    hasher = xxh3_64(artifact.path.encode())
    for offset, slot in _placed(artifact):
        hasher.update(repr((slot.name, offset, slot.tensor.formula)).encode())
    return hasher.hexdigest()


def _placed(artifact: Artifact) -> Iterator[tuple[int, Slot]]:
    offset = 0
    for part in artifact.parts:
        slot = part if isinstance(part, Slot) else Slot("", Constant((len(part),), "U8", part))
        size = slot.tensor.nbytes
        if slot.name or size:
            yield offset, slot
        offset += size
