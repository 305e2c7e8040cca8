"""Building the pieces of staged files. A piece's receipt is written only after its bytes."""

import os
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
from xxhash import xxh3_64_hexdigest

from convlib.engine import receipts
from convlib.engine.executor import Digests, Executor
from convlib.engine.groups import origin
from convlib.engine.receipts import Receipt, SegmentRecord, recorded_inputs
from convlib.engine.segments import Segment
from convlib.engine.staleness import OutputFile
from convlib.errors import ConvlibError
from convlib.files import LocalFile, stamp
from convlib.steps.base import producers
from convlib.tensor.stored import Stored

# How often a piece is built again because its source's stamp moved meanwhile.
ATTEMPTS = 3


@dataclass(frozen=True, eq=False)
class Piece:
    file: OutputFile
    label: str
    segments: Sequence[Segment]

    @property
    def name(self) -> str:
        return self.file.path + (f":{self.label}" if self.label else "")

    @property
    def pending(self) -> list[Segment]:
        return [segment for segment in self.segments if segment not in self.file.records]

    @property
    def pending_bytes(self) -> int:
        return sum(segment.tensor.nbytes for segment in self.pending)

    @property
    def reason(self) -> str:
        return self.file.reason(self.segments)

    @property
    def to_compute(self) -> list[Segment]:
        return [segment for segment in self.pending if segment not in self.file.copies]

    @property
    def leaves(self) -> list[Stored]:
        """The stored tensors that building it reads."""
        return list(dict.fromkeys(leaf for segment in self.to_compute for leaf in segment.tensor.leaves))

    @property
    def can_be_built(self) -> bool:
        return not any(step.reason() for step in producers(self.leaves))


def pieces_of(file: OutputFile) -> list[Piece]:
    labelled: dict[str, list[Segment]] = {"": []}
    for segment in file.segments:
        labelled.setdefault(segment.piece, []).append(segment)
    return [Piece(file, label, segments) for label, segments in labelled.items()]


def batches(pieces: Iterable[Piece]) -> list[list[Piece]]:
    """Gather the pieces of several variants that hold the same weights, so that those are read and encoded once."""
    by_weights: dict[Hashable, list[Piece]] = {}
    for piece in pieces:
        weights = frozenset(id(leaf) for segment in piece.segments for leaf in origin(segment.tensor).leaves)
        # A hash is enough: pieces that are built together by chance lose nothing.
        batch = by_weights.setdefault(hash(weights), []) if weights else None
        if batch is None or any(other.file.folder == piece.file.folder for other in batch):
            batch = by_weights[piece] = []
        batch.append(piece)
    return list(by_weights.values())


def create_staged(file: OutputFile) -> None:
    file.staged.parent.mkdir(parents=True, exist_ok=True)
    file.staged.touch()
    os.truncate(file.staged, file.size)


def build_pieces(pieces: Sequence[Piece], executor: Executor, advance: Callable[[int], None]) -> None:
    finished = _copy(pieces, executor, advance)
    remaining = [segment for piece in pieces for segment in piece.pending if segment not in finished]
    finished |= _compute(remaining, executor, advance)
    for piece in pieces:
        records = {segment: finished.get(segment) or piece.file.records[segment] for segment in piece.segments}
        save_staged(piece.file, piece.label, list(records.values()))
        piece.file.records.update(records)


def save_staged(file: OutputFile, label: str, records: Sequence[SegmentRecord]) -> None:
    receipts.save(file.staged.with_suffix(f".{xxh3_64_hexdigest(label.encode())}.json"), Receipt(tuple(records)))


def _copy(pieces: Sequence[Piece], executor: Executor, advance: Callable[[int], None]) -> dict[Segment, SegmentRecord]:
    """The segments that could be copied. One whose copy is damaged, or has gone since it was found, is left out."""
    wanted = {
        segment: piece.file.copies[segment]
        for piece in pieces
        for segment in piece.pending
        if segment in piece.file.copies
    }
    if not wanted:
        return {}
    try:
        files = {path: LocalFile.open(path) for path in {copy.file for copy in wanted.values()}}
        copying = [
            Segment(
                segment.file, segment.offset, segment.name, Stored((record.size,), "U8", files[path], record.offset, "")
            )
            for segment, (path, record) in wanted.items()
        ]
        outcomes = executor.run(copying, advance)
    except (FileNotFoundError, ConvlibError):
        return {}
    return {
        segment: msgspec.structs.replace(record, offset=segment.offset)
        for (segment, (_, record)), outcome in zip(wanted.items(), outcomes, strict=True)
        if outcome.output == record.digest
    }


def _compute(
    segments: Sequence[Segment], executor: Executor, advance: Callable[[int], None]
) -> dict[Segment, SegmentRecord]:
    """An input may be read twice, for its values and for its digest. Both must see the same file."""
    if not segments:
        return {}
    files = {leaf.file for segment in segments for leaf in segment.tensor.leaves}
    paths = [path for file in files if (path := file.local_path)]
    for _ in range(ATTEMPTS):
        before = _stamps(paths)
        outcomes = executor.run(segments, advance)
        moved = [path for path, now in _stamps(paths).items() if now != before[path]]
        if not moved:
            return {segment: _record(segment, digests) for segment, digests in zip(segments, outcomes, strict=True)}
    raise ConvlibError(f"{moved[0]} changed while it was being read. Run again once it is complete.")


def _stamps(paths: Sequence[Path]) -> dict[Path, tuple[int, ...]]:
    return {path: stamp(path.stat()) for path in paths}


def _record(segment: Segment, digests: Digests) -> SegmentRecord:
    tensor = segment.tensor
    inputs = recorded_inputs(tensor.leaves, digests.inputs)
    return SegmentRecord(segment.name, segment.offset, tensor.nbytes, digests.output, tensor.formula, inputs)
