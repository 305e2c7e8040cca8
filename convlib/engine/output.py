"""One output folder on its way from what it holds to what its plan says."""

import contextlib
import os
from pathlib import Path

from msgspec.structs import replace
from xxhash import xxh3_64_hexdigest

from convlib.artifact import Artifact, Plan
from convlib.engine import guards, provenance, receipts
from convlib.engine.existing import published_files, staged_files, staging_folder
from convlib.engine.folder import adopt
from convlib.engine.pieces import create_staged, pieces_of, take_sha256
from convlib.engine.provenance import PROVENANCE, Recipe
from convlib.engine.publish import publish
from convlib.engine.receipts import SegmentRecord
from convlib.engine.staleness import OutputFile, Staleness
from convlib.errors import some
from convlib.files import SourceFile, stamp


class Output:
    """Making one surveys the folder and changes nothing. The methods that write expect the folder to be locked."""

    def __init__(self, folder: Path, plan: Plan, recipe: Recipe, survey: Staleness) -> None:
        self.folder, self.plan, self._recipe, self._survey = folder, plan, recipe, survey
        self.closing_paths = [*(manifest.path for manifest in plan.manifests), PROVENANCE]
        paths = [*(artifact.path for artifact in plan.artifacts), *self.closing_paths]
        guards.check_paths(paths)
        self._held = published_files(folder)
        self.obsolete = sorted(self._held.keys() - set(paths))
        self.foreign = guards.foreign_files(folder, paths, plan.claims, self._held)
        self.files = survey.files(folder, plan.artifacts, self._held, staged_files(folder))
        self.pieces = [piece for file in self.files for piece in pieces_of(file)]
        self.built: list[str] = []
        self.notes = list(plan.notes)
        self.published = False
        self._closing: list[OutputFile] = []

    @property
    def stale(self) -> list[OutputFile]:
        return [file for file in self.files if not file.current]

    @property
    def disk_needed(self) -> int:
        """The old files stay until the new ones are whole."""
        return sum(max(0, file.size - _allocated(file.staged)) for file in self.stale)

    def reason(self) -> str:
        """Why the folder is not the planned build, or nothing if it is."""
        if self.published:
            return ""
        if stale := self.stale:
            return f"not yet published: {some([file.artifact.path for file in stale], 3)}"
        if extra := [*self.obsolete, *self.foreign]:
            return f"not part of the build: {some(extra, 3)}"
        changed = [file.artifact.path for file in self._closing_files() if not file.current]
        return f"out of date: {some(changed)}" if changed else ""

    def prepare(self) -> None:
        """Record what the survey learnt, drop leftovers of no use, and create the staged files."""
        adopt(self.folder, self._held)
        self._refresh(self.files)
        wanted = {file.staged for file in self.stale} | {donor for f in self.stale for donor, _ in f.copies.values()}
        for leftover in staging_folder(self.folder).glob("*"):
            whose = leftover.with_name(leftover.name.partition(".")[0] + ".part")
            if whose not in wanted or (leftover != whose and leftover.suffix != ".json"):
                leftover.unlink()
        for file in self.stale:
            create_staged(file)

    def finish(self) -> None:
        """Publish, once every piece is built. With nothing to publish, only receipts are brought up to date."""
        if self.published:
            return
        closing = self._closing_files()
        if self.reason():
            for file in closing:
                if not file.current:
                    _stage_literal(file)
            for source in self.sources():
                source.check_unchanged()
            self._notice_edits()
            self.built = [file.artifact.path for file in [*self.files, *closing] if not file.current]
            self.notes += publish(self.folder, [*self.files, *closing], self._held, self.foreign)
        else:
            self._refresh([*self.files, *closing])
        self.published = True

    def sources(self) -> set[SourceFile]:
        return {leaf.file for file in self.files for segment in file.segments for leaf in segment.tensor.leaves}

    def _closing_files(self) -> list[OutputFile]:
        """The manifests and conversion.json, which describe the finished artifacts."""
        if not self._closing:
            for file in self.files:
                take_sha256(file)
            digests = {file.artifact.path: file.sha256 for file in self.files if file.sha256}
            texts = {manifest.path: manifest.render(digests) for manifest in self.plan.manifests}
            made = {file.artifact.path: file.receipt().segments for file in self.files}
            made |= {path: (SegmentRecord("", 0, len(text), xxh3_64_hexdigest(text)),) for path, text in texts.items()}
            texts[PROVENANCE] = provenance.render(self.plan.provenance, self._recipe, made)
            artifacts = [Artifact(path, [text], last=path != PROVENANCE) for path, text in texts.items()]
            self._closing = self._survey.files(self.folder, artifacts, self._held, [])
        return self._closing

    def _refresh(self, files: list[OutputFile]) -> None:
        for file in files:
            if file.current:
                path = receipts.receipt_path(self.folder, file.artifact.path)
                receipt = replace(file.receipt(), stamp=self._held[file.artifact.path].receipt.stamp)
                if receipt != receipts.load(path):
                    # On a full disk the check is merely repeated next time.
                    with contextlib.suppress(OSError):
                        receipts.save(path, receipt)

    def _notice_edits(self) -> None:
        """A long build gives people time to change the folder."""
        for path, holding in self._held.items():
            if holding.whole and (not holding.file.is_file() or stamp(holding.file.stat()) != holding.receipt.stamp):
                raise guards.changed_meanwhile(self.folder / path)
        paths = [*(file.artifact.path for file in self.files), *self.closing_paths]
        if arrived := guards.foreign_files(self.folder, paths, self.plan.claims, {*self._held, *self.foreign}):
            raise guards.changed_meanwhile(self.folder / arrived[0])


def _stage_literal(file: OutputFile) -> None:
    create_staged(file)
    with file.staged.open("r+b") as opened:
        for segment in file.segments:
            text = segment.tensor.numpy().tobytes()
            opened.write(text)
            file.made[segment] = SegmentRecord(
                "", segment.offset, len(text), xxh3_64_hexdigest(text), segment.tensor.formula
            )
        opened.flush()
        os.fsync(opened.fileno())


def _allocated(path: Path) -> int:
    return path.stat().st_blocks * 512 if path.exists() else 0
