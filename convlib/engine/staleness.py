"""Deciding, for each segment of a planned file, whether it is in place, can be copied, or must be computed, and why.

Nothing here changes the disk.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from convlib.artifact import Artifact
from convlib.engine.digests import range_digest
from convlib.engine.existing import ExistingFile, staging_folder
from convlib.engine.receipts import Receipt, SegmentRecord, recorded_inputs
from convlib.engine.segments import Segment, lay_out, layout_digest
from convlib.errors import some
from convlib.steps import Computation, Step
from convlib.tensor.stored import Stored


class Copy(NamedTuple):
    """Finished bytes in another file."""

    file: Path
    record: SegmentRecord


@dataclass(eq=False)
class OutputFile:
    folder: Path
    artifact: Artifact
    staged: Path
    """Named after the layout, so that pieces of different plans never land in one file."""
    segments: list[Segment]
    current: bool = False
    """The published file is the planned one."""
    records: dict[Segment, SegmentRecord] = field(default_factory=dict)
    """What is in place: in the published file if that is current, else in the staged one."""
    copies: dict[Segment, Copy] = field(default_factory=dict)
    causes: dict[Segment, str] = field(default_factory=dict)
    """Why each of the other segments must be computed."""
    fault: str = ""
    """What is wrong with the published file as a whole."""
    sha256: str | None = None

    @property
    def path(self) -> str:
        return self.artifact.path

    @cached_property
    def size(self) -> int:
        return self.artifact.size

    @property
    def location(self) -> Path:
        return self.folder / self.path if self.current else self.staged

    def receipt(self) -> Receipt:
        records = tuple(self.records[segment] for segment in self.segments)
        return Receipt(records, None, self.sha256, self.artifact.last)

    def reason(self, segments: Sequence[Segment]) -> str:
        """Why these segments are not in place, or nothing if they are."""
        if all(segment in self.records for segment in segments):
            return ""
        causes = dict.fromkeys(self.causes[segment] for segment in segments if segment in self.causes)
        return self.fault or some(causes, 3) or "its unchanged tensors are copied into a new file"


def planned_file(folder: Path, artifact: Artifact) -> OutputFile:
    staged = staging_folder(folder) / f"{layout_digest(artifact)}.part"
    return OutputFile(folder, artifact, staged, lay_out(artifact, staged))


@dataclass
class Comparison:
    """Compares one folder's planned files with what is there."""

    digests: dict[Stored, str]
    """Shared by the variants of a run, so that a doubtful source tensor is read once."""
    undecided: dict[Step, None] = field(default_factory=dict)
    """The Steps whose outputs may have changed. Until they have run, what reads them counts as stale."""

    def judge(
        self,
        files: Sequence[OutputFile],
        published: Mapping[str, ExistingFile],
        staged: Sequence[ExistingFile] = (),
        other_variants: Callable[[], Iterable[ExistingFile]] = tuple,
    ) -> None:
        """Fill in each file's state."""
        stale = [file for file in files if not self._is_current(file, published.get(file.path))]
        if not stale:
            return
        being_written = {file.staged for file in stale}
        earlier = _by_name([*published.values(), *(each for each in staged if each.file not in being_written)])
        resumable = {each.file: each.intact for each in staged}
        for file in stale:
            file.fault = _fault(published.get(file.path))
            self._resume(file, resumable.get(file.staged, ()))
            self._find_copies(file, earlier, explain=not file.fault)
        # Whoever made convlib forget an output wants it computed.
        forgotten = any(not record.formula for each in published.values() if each.saved for record in each.intact)
        elsewhere = {} if forgotten else _by_name(other_variants())
        for file in stale if elsewhere else ():
            self._find_copies(file, elsewhere, explain=False)

    def digest(self, leaf: Stored) -> str:
        if leaf not in self.digests:
            self.digests[leaf] = range_digest(leaf.file, leaf.offset, leaf.nbytes)
        return self.digests[leaf]

    def _is_current(self, file: OutputFile, existing: ExistingFile | None) -> bool:
        if not existing or not existing.whole or len(existing.intact) != len(file.segments):
            return False
        records = {}
        for segment, record in zip(file.segments, existing.intact, strict=True):
            verdict = self._reusable(segment, record)
            if segment.name != record.name or isinstance(verdict, str):
                return False
            records[segment] = verdict
        file.current, file.records, file.sha256 = True, records, existing.receipt.sha256
        return True

    def _resume(self, file: OutputFile, finished: Sequence[SegmentRecord]) -> None:
        segments = {(segment.name, segment.offset): segment for segment in file.segments} if finished else {}
        for record in finished:
            if segment := segments.get((record.name, record.offset)):
                verdict = self._reusable(segment, record)
                if not isinstance(verdict, str):
                    file.records[segment] = verdict

    def _find_copies(self, file: OutputFile, candidates: Mapping[str, list[Copy]], *, explain: bool) -> None:
        own = file.folder / file.path
        literals = {copy.record.formula for copy in candidates.get("", ())}
        for segment in file.segments:
            if segment in file.records or segment in file.copies:
                continue
            if not segment.name:
                if explain and segment.tensor.formula not in literals:
                    file.causes[segment] = "its header or text changed"
                continue
            causes = []
            # Several files may have a slot of one name. This file's old self gives the true cause.
            for copy in sorted(candidates.get(segment.name, ()), key=lambda copy: copy.file != own):
                verdict = self._reusable(segment, copy.record)
                if not isinstance(verdict, str):
                    file.copies[segment] = Copy(copy.file, verdict)
                    break
                causes.append(verdict)
            if explain and segment not in file.copies:
                file.causes[segment] = causes[0] if causes else f"{segment.name} is new"

    def _reusable(self, segment: Segment, record: SegmentRecord) -> SegmentRecord | str:
        """The record, with the places that its inputs have now; or what makes the segment differ from it."""
        if not record.formula:
            return "its receipt was lost or forgotten"
        if record.formula != segment.tensor.formula:
            return f"the settings for {segment.name} changed"
        leaves, inputs = segment.tensor.leaves, record.inputs
        if len(leaves) != len(inputs):
            return f"{segment.name} is made from other tensors"
        moved = False
        for leaf, before in zip(leaves, inputs, strict=True):
            if before.place and before.place == leaf.place:
                continue
            if not self._has_digest(leaf, before.digest):
                return f"{leaf.name} changed" + (f" in {leaf.file.name}" if leaf.name != leaf.file.name else "")
            moved = True
        if not moved:
            return record
        return replace(record, inputs_json=recorded_inputs(leaves, [before.digest for before in inputs]))

    def _has_digest(self, leaf: Stored, digest: str | None) -> bool:
        if not digest:
            return False
        if leaf.file.at_hand:
            return self.digest(leaf) == digest
        if isinstance(leaf.file.producer, Computation):
            self.undecided[leaf.file.producer] = None
        return False


def _by_name(files: Iterable[ExistingFile]) -> dict[str, list[Copy]]:
    copies: dict[str, list[Copy]] = {}
    for existing in files:
        for record in existing.intact:
            copies.setdefault(record.name, []).append(Copy(existing.file, record))
    return copies


def _fault(existing: ExistingFile | None) -> str:
    if existing is None:
        return "it has not been built"
    if existing.whole:
        return ""
    return "it was damaged or edited" if existing.file.exists() else "it is missing"
