"""One output folder on its way from what it holds to what its plan says."""

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from msgspec.structs import replace
from xxhash import xxh3_64_hexdigest

from convlib.artifact import Artifact, Plan
from convlib.engine import guards, provenance, receipts
from convlib.engine.executor import Executor
from convlib.engine.existing import ExistingFile, examine, published_files, staged_file_of, staged_files, staging_folder
from convlib.engine.folder import adopt, discard_staged
from convlib.engine.pieces import Piece, build_pieces, create_staged, pieces_of
from convlib.engine.provenance import PROVENANCE, Recipe
from convlib.engine.publish import publish
from convlib.engine.receipts import Receipt, SegmentRecord, state_files
from convlib.engine.recheck import check_sources, moved_meanwhile
from convlib.engine.staleness import Comparison, OutputFile, planned_file
from convlib.errors import some
from convlib.steps import Step


@dataclass(frozen=True)
class Changes:
    """What publishing did. Paths are relative to the folder."""

    built: list[str] = field(default_factory=list)
    replaced: list[str] = field(default_factory=list)
    """The files of weights, and the files that were not ours, that gave way to new ones of the same name."""
    removed: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(eq=False)
class Output:
    """The methods that write expect the folder to be locked."""

    folder: Path
    plan: Plan
    recipe: Recipe
    files: list[OutputFile]
    existing: dict[str, ExistingFile]
    """Our files in the folder, but for the siblings."""
    siblings: dict[str, ExistingFile]
    """Our files that hold other variants, and stay."""
    foreign: list[str]
    undecided: list[Step]
    """Steps that must run before it is known what is stale."""
    changes: Changes | None = None
    """None until it is published."""

    @property
    def closing_paths(self) -> list[str]:
        return _closing_paths(self.plan)

    @property
    def paths(self) -> list[str]:
        return [*(file.path for file in self.files), *self.closing_paths]

    @cached_property
    def pieces_by_file(self) -> dict[OutputFile, list[Piece]]:
        return {file: pieces_of(file) for file in self.files}

    @property
    def pieces(self) -> list[Piece]:
        return [piece for pieces in self.pieces_by_file.values() for piece in pieces]

    @property
    def stale(self) -> list[OutputFile]:
        return [file for file in self.files if not file.current]

    @property
    def obsolete(self) -> list[str]:
        return sorted(self.existing.keys() - set(self.paths))

    @property
    def outgoing(self) -> dict[str, ExistingFile]:
        """Our files, other than the closing ones, that publishing would replace or remove."""
        paths = [*(file.path for file in self.stale), *self.obsolete]
        return {path: self.existing[path] for path in paths if path in self.existing and (self.folder / path).exists()}

    @property
    def disk_needed(self) -> int:
        """The old files stay until the new ones are whole."""
        return sum(max(0, file.size - _allocated(file.staged)) for file in self.stale)

    def reason(self) -> str:
        """Why the folder is not the planned build, or nothing if it is."""
        if self.changes:
            return ""
        if stale := self.stale:
            return f"not yet published: {some([file.path for file in stale], 3)}"
        if extra := [*self.obsolete, *self.foreign]:
            return f"not part of the build: {some(extra, 3)}"
        if self.undecided or any(file.artifact.sha256 and not file.sha256 for file in self.files):
            return "its manifest awaits digests"
        changed = [file.path for file in self._closing_files if not file.current]
        return f"out of date: {some(changed)}" if changed else ""

    def prepare(self) -> None:
        """Record what the comparison learnt, drop leftovers of no use, and create the staged files."""
        adopt(self.folder, self.existing | self.siblings)
        self._refresh(self.files)
        wanted = {file.staged for file in self.stale}
        wanted |= {copy.file for file in self.stale for copy in file.copies.values()}
        for leftover in state_files(staging_folder(self.folder), "*"):
            if staged_file_of(leftover) not in wanted or leftover.suffix not in (".part", ".json"):
                leftover.unlink()
        for file in self.stale:
            create_staged(file)

    def finish(self, executor: Executor, before_publishing: Callable[[], None]) -> None:
        """Publish, once every piece is built. The last word goes to `before_publishing`, which may raise."""
        check_sources(self.files)
        for file in self.stale:
            self._keep_if_equal(file)
        files = [*self.files, *self._closing_files]
        arriving = [file for file in files if not file.current]
        for file in self._closing_files:
            if not file.current:
                create_staged(file)
                build_pieces(pieces_of(file), executor, lambda size: None)
        self._check_folder()
        before_publishing()
        self._refresh(files)
        if not (arriving or self.obsolete or self.foreign):
            discard_staged(self.folder)
            self.changes = Changes()
            return
        lost = [*(path for path, existing in self.outgoing.items() if existing.holds_weights), *self.foreign]
        notes = publish(self.folder, files, self.existing, self.foreign)
        built = [file.path for file in arriving]
        replaced = [path for path in lost if path in built]
        self.changes = Changes(built, replaced, [path for path in lost if path not in built], notes)

    @cached_property
    def _closing_files(self) -> list[OutputFile]:
        """The manifests and conversion.json. They describe the finished artifacts, and are built like them."""
        digests = {file.path: file.sha256 for file in self.files if file.sha256}
        texts = {manifest.path: manifest.render(digests) for manifest in self.plan.manifests}
        records = {path: each.receipt.segments for path, each in self.siblings.items() if each.receipt.segments}
        records |= {file.path: file.receipt().segments for file in self.files}
        records |= {path: (SegmentRecord("", 0, len(text), xxh3_64_hexdigest(text)),) for path, text in texts.items()}
        texts[PROVENANCE] = provenance.render(self.plan.provenance, self.recipe, records)
        artifacts = [Artifact(path, [text], last=path != PROVENANCE) for path, text in texts.items()]
        files = [planned_file(self.folder, artifact) for artifact in artifacts]
        Comparison({}).judge(files, {path: each for path, each in self.existing.items() if path in texts})
        return files

    def _keep_if_equal(self, file: OutputFile) -> None:
        """A file that came out the same stays as it is, so nothing that reads it is rebuilt."""
        existing = self.existing.get(file.path)
        if not existing or not all(record.formula for record in existing.receipt.segments):
            return
        if same_bytes(existing.receipt, file.receipt()):
            # The stamp is not trusted here, since damage that it hides is one reason to have built the file again.
            file.current = examine(existing.file, replace(existing.receipt, stamp=None)).whole

    def _refresh(self, files: list[OutputFile]) -> None:
        for file in files:
            if file.current:
                existing = self.existing[file.path]
                receipt = replace(file.receipt(), stamp=existing.receipt.stamp)
                if receipt != existing.saved:
                    # On a full disk the check is merely repeated next time.
                    with contextlib.suppress(OSError):
                        receipts.save(receipts.receipt_path(self.folder, file.path), receipt)

    def _check_folder(self) -> None:
        """A long build gives people time to change the folder."""
        for existing in self.existing.values():
            if existing.whole and not examine(existing.file, existing.receipt).whole:
                raise moved_meanwhile(existing.file)
        known = {*self.existing, *self.siblings, *self.foreign}
        if arrived := guards.foreign_files(self.folder, self.paths, self.plan, known):
            raise moved_meanwhile(self.folder / arrived[0])


def examine_output(
    folder: Path,
    plan: Plan,
    recipe: Recipe,
    comparison: Comparison,
    may_stay: Callable[[str], bool],
    other_variants: Callable[[], Iterable[Path]],
) -> Output:
    """Compare a folder with a plan, changing nothing. Tensors may be copied from the folders of `other_variants`."""
    paths = [*(artifact.path for artifact in plan.artifacts), *_closing_paths(plan)]
    guards.check_paths(paths)
    existing = published_files(folder)
    foreign = guards.foreign_files(folder, paths, plan, existing)
    files = [planned_file(folder, artifact) for artifact in plan.artifacts]

    def elsewhere() -> list[ExistingFile]:
        return [file for other in other_variants() for file in published_files(other).values()]

    comparison.judge(files, existing, staged_files(folder), elsewhere)
    undecided = list(comparison.undecided)
    if plan.manifests and all(file.current for file in files):
        undecided += [step for step in plan.steps if step.reason()]
    siblings = {}
    for path in existing.keys() - set(paths):
        if plan.is_sibling(path) and may_stay(path) and (folder / path).exists():
            siblings[path] = existing.pop(path)
    return Output(folder, plan, recipe, files, existing, siblings, foreign, undecided)


def same_bytes(first: Receipt, second: Receipt) -> bool:
    ours, theirs = ([(record.name, record.size, record.digest) for record in each.segments] for each in (first, second))
    return ours == theirs


def _closing_paths(plan: Plan) -> list[str]:
    return [*(manifest.path for manifest in plan.manifests), PROVENANCE]


def _allocated(path: Path) -> int:
    return path.stat().st_blocks * 512 if path.exists() else 0
