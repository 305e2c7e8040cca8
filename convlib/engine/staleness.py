"""Deciding, for each segment of a planned file, whether it is in place, can be copied, or must be computed, and why.

A survey changes nothing on disk.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from msgspec.structs import replace
from xxhash import xxh3_64_hexdigest

from convlib.artifact import Artifact
from convlib.engine.digests import range_digest
from convlib.engine.existing import ExistingFile, staging_folder
from convlib.engine.receipts import Input, Receipt, SegmentRecord
from convlib.engine.segments import Segment, lay_out
from convlib.errors import some
from convlib.tensor.stored import Stored


def place(leaf: Stored) -> str | None:
    return leaf.file.identity and f"{leaf.file.identity}@{leaf.offset}"


@dataclass(eq=False)
class OutputFile:
    folder: Path
    artifact: Artifact
    segments: list[Segment]
    current: bool = False
    """The published file is the planned one."""
    made: dict[Segment, SegmentRecord] = field(default_factory=dict)
    """What is in place: in the published file if that is current, else in the staged one."""
    copies: dict[Segment, tuple[Path, SegmentRecord]] = field(default_factory=dict)
    causes: dict[Segment, str] = field(default_factory=dict)
    """Why each of the other segments must be computed."""
    fault: str = ""
    """What is wrong with the published file as a whole."""
    sha256: str | None = None

    @cached_property
    def size(self) -> int:
        return self.artifact.size

    @cached_property
    def staged(self) -> Path:
        """Named after the layout, so that pieces of different plans never land in one file."""
        layout = [self.artifact.path, *((s.name, s.offset, s.tensor.formula) for s in self.segments)]
        return staging_folder(self.folder) / f"{xxh3_64_hexdigest(repr(layout).encode())}.part"

    @property
    def location(self) -> Path:
        return self.folder / self.artifact.path if self.current else self.staged

    @property
    def complete(self) -> bool:
        return len(self.made) == len(self.segments)

    def receipt(self) -> Receipt:
        return Receipt(tuple(self.made[segment] for segment in self.segments), None, self.sha256, self.artifact.last)

    def reason(self, segments: Sequence[Segment]) -> str:
        """Why these segments are not in place, or nothing if they are."""
        if all(segment in self.made for segment in segments):
            return ""
        causes = dict.fromkeys(self.causes[segment] for segment in segments if self.causes.get(segment))
        return self.fault or some(causes, 3) or "its unchanged tensors are copied into a new file"


class Staleness:
    """One for all the variants of a run, so that a doubtful source tensor is read once."""

    def __init__(self) -> None:
        self._digests: dict[Stored, str] = {}

    def files(
        self,
        folder: Path,
        artifacts: Sequence[Artifact],
        published: Mapping[str, ExistingFile],
        staged: Sequence[ExistingFile],
    ) -> list[OutputFile]:
        states = [OutputFile(folder, artifact, lay_out(artifact)) for artifact in artifacts]
        stale = [state for state in states if not self._is_current(state, published.get(state.artifact.path))]
        if stale:
            being_written = {state.staged for state in stale}
            donors: dict[str, list[tuple[Path, SegmentRecord]]] = {}
            for holding in [*published.values(), *(held for held in staged if held.file not in being_written)]:
                for made in holding.intact:
                    donors.setdefault(made.name, []).append((holding.file, made))
            for state in stale:
                state.fault = _fault(published.get(state.artifact.path))
                self._salvage(state, [made for held in staged if held.file == state.staged for made in held.intact])
                self._find_copies(state, donors)
        return states

    def _is_current(self, state: OutputFile, holding: ExistingFile | None) -> bool:
        if not holding or not holding.whole or len(holding.intact) != len(state.segments):
            return False
        pairs = list(zip(state.segments, holding.intact, strict=True))
        if any(segment.name != made.name or self._change(segment, made) for segment, made in pairs):
            return False
        state.current, state.sha256 = True, holding.receipt.sha256
        state.made = {segment: _refreshed(segment, made) for segment, made in pairs}
        return True

    def _salvage(self, state: OutputFile, finished: Sequence[SegmentRecord]) -> None:
        at = {(segment.name, segment.offset): segment for segment in state.segments}
        for made in finished:
            if (segment := at.get((made.name, made.offset))) and not self._change(segment, made):
                state.made[segment] = _refreshed(segment, made)

    def _find_copies(self, state: OutputFile, donors: Mapping[str, list[tuple[Path, SegmentRecord]]]) -> None:
        own = state.folder / state.artifact.path
        literals = {made.formula for _, made in donors.get("", ())}
        for segment in state.segments:
            if segment in state.made:
                continue
            if not segment.name:
                state.causes[segment] = "" if segment.tensor.formula in literals else "its header or text changed"
                continue
            # Several files may have a slot of one name. This file's old self gives the true cause.
            for file, made in sorted(donors.get(segment.name, ()), key=lambda donor: donor[0] != own):
                if not (cause := self._change(segment, made)):
                    state.copies[segment], state.causes[segment] = (file, _refreshed(segment, made)), ""
                    break
                state.causes.setdefault(segment, cause)
            state.causes.setdefault(segment, f"{segment.name} is new")

    def _change(self, segment: Segment, made: SegmentRecord) -> str:
        """What makes the segment differ from what was made, or nothing."""
        if not made.formula:
            return "its receipt was lost or forgotten"
        if made.formula != segment.tensor.formula:
            return f"the settings for {segment.name} changed"
        for leaf, before in zip(segment.tensor.leaves, made.inputs, strict=True):
            if not self._same(leaf, before):
                return f"{leaf.name} changed" + (f" in {leaf.file.name}" if leaf.name != leaf.file.name else "")
        return ""

    def _same(self, leaf: Stored, before: Input) -> bool:
        if before.place and before.place == place(leaf):
            return True
        if not before.digest or not leaf.file.at_hand:
            return False
        if leaf not in self._digests:
            self._digests[leaf] = range_digest(leaf.file, leaf.offset, leaf.nbytes)
        return self._digests[leaf] == before.digest


def _refreshed(segment: Segment, made: SegmentRecord) -> SegmentRecord:
    """The record, with the places that its unchanged inputs have now."""
    pairs = zip(segment.tensor.leaves, made.inputs, strict=True)
    return replace(made, inputs=tuple(Input(leaf.name, place(leaf), before.digest) for leaf, before in pairs))


def _fault(holding: ExistingFile | None) -> str:
    if holding is None:
        return "it has not been built"
    if holding.whole:
        return ""
    return "it was damaged or edited" if holding.file.exists() else "it is missing"
