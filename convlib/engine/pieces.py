"""Building the pieces of staged files. A piece's receipt is written only after its bytes."""

import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from threading import Lock

from msgspec.structs import replace
from xxhash import xxh3_64_hexdigest

from convlib.engine import receipts
from convlib.engine.executor import Digests, Executor
from convlib.engine.pages import release
from convlib.engine.receipts import Input, Receipt, SegmentRecord
from convlib.engine.segments import Segment
from convlib.engine.staleness import OutputFile, place
from convlib.files import CHUNK, LocalFile
from convlib.tensor.stored import Stored

_RECORDING = Lock()


@dataclass(frozen=True, eq=False)
class Piece:
    file: OutputFile
    label: str
    segments: Sequence[Segment]

    @property
    def name(self) -> str:
        return self.file.artifact.path + (f":{self.label}" if self.label else "")

    @property
    def pending(self) -> list[Segment]:
        return [segment for segment in self.segments if segment not in self.file.made]

    @property
    def pending_bytes(self) -> int:
        return sum(segment.tensor.nbytes for segment in self.pending)

    @property
    def reason(self) -> str:
        return self.file.reason(self.segments)

    @property
    def leaves(self) -> list[Stored]:
        """The source tensors that building it reads."""
        computed = (segment for segment in self.pending if segment not in self.file.copies)
        return list(dict.fromkeys(leaf for segment in computed for leaf in segment.tensor.leaves))

    def write(self, segment: Segment) -> Segment:
        tensor = segment.tensor
        if segment in self.file.copies:
            donor, made = self.file.copies[segment]
            tensor = Stored((made.size,), "U8", LocalFile.open(donor), made.offset, segment.name)
        return Segment(self.file.staged, segment.offset, segment.name, tensor)


def pieces_of(file: OutputFile) -> list[Piece]:
    labelled: dict[str, list[Segment]] = {"": []}
    for segment in file.segments:
        labelled.setdefault(segment.piece, []).append(segment)
    return [Piece(file, label, segments) for label, segments in labelled.items()]


def create_staged(file: OutputFile) -> None:
    file.staged.parent.mkdir(parents=True, exist_ok=True)
    file.staged.touch()
    os.truncate(file.staged, file.size)


def build_pieces(pieces: Sequence[Piece], executor: Executor, advance: Callable[[int], None]) -> None:
    """Build twins side by side. A second round computes any tensor whose copy turned out to be damaged."""
    results: dict[Segment, SegmentRecord] = {}
    while todo := [(piece, segment) for piece in pieces for segment in piece.pending if segment not in results]:
        outcomes = executor.run([piece.write(segment) for piece, segment in todo], advance)
        for (piece, segment), written in zip(todo, outcomes, strict=True):
            if segment not in piece.file.copies:
                results[segment] = _record(segment, written)
            elif (made := piece.file.copies.pop(segment)[1]).digest == written.digest:
                results[segment] = replace(made, offset=segment.offset)
    for piece in pieces:
        made_now = {segment: results.get(segment) or piece.file.made[segment] for segment in piece.segments}
        save_staged(piece.file, piece.label, list(made_now.values()))
        with _RECORDING:
            piece.file.made |= made_now
            finished = piece.file.complete
        if finished:
            take_sha256(piece.file)


def save_staged(file: OutputFile, label: str, made: Sequence[SegmentRecord]) -> None:
    receipts.save(file.staged.with_suffix(f".{xxh3_64_hexdigest(label.encode())}.json"), Receipt(tuple(made)))


def take_sha256(file: OutputFile) -> None:
    if file.artifact.sha256 and not file.sha256:
        hasher, buffer = hashlib.sha256(), memoryview(bytearray(CHUNK))
        with file.location.open("rb", buffering=0) as opened:
            while count := opened.readinto(buffer):
                hasher.update(buffer[:count])
                release(opened.fileno(), opened.tell())
        file.sha256 = hasher.hexdigest()


def _record(segment: Segment, written: Digests) -> SegmentRecord:
    tensor = segment.tensor
    pairs = zip(tensor.leaves, written.inputs, strict=True)
    inputs = tuple(Input(leaf.name, place(leaf), digest) for leaf, digest in pairs)
    return SegmentRecord(segment.name, segment.offset, tensor.nbytes, written.digest, tensor.formula, inputs)
