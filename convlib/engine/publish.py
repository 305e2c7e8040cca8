"""Swapping staged files into an output folder.

Between any two steps the folder is the whole old build, the whole new one, or lacks the files that loaders open first.
Every old file that changes is gone before any new one arrives.
"""

import contextlib
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from convlib.engine import receipts
from convlib.engine.existing import ExistingFile, staging_folder
from convlib.engine.folder import disown, retire
from convlib.engine.pieces import save_staged
from convlib.engine.provenance import PROVENANCE
from convlib.engine.staleness import OutputFile
from convlib.files import stamp


def publish(
    folder: Path, files: Sequence[OutputFile], held: Mapping[str, ExistingFile], foreign: Sequence[str]
) -> list[str]:
    """`files` are complete and flushed. Returns what the user should hear."""
    planned = {file.artifact.path: file for file in files}
    leaving = [path for path in held if path not in planned or not planned[path].current]
    model_changes = any(path != PROVENANCE for path in [*leaving, *foreign, *_paths(files, current=False)])
    aside = [file for file in files if file.current and file.artifact.last and model_changes]
    arriving = sorted((file for file in files if not file.current or file in aside), key=lambda f: f.artifact.last)

    # All that takes room on the disk comes first, so that a full one leaves the old build whole.
    for file in aside:
        save_staged(file, "aside", file.receipt().segments)
    drafts = {file: receipts.draft(_receipt_path(file), file.receipt()) for file in arriving}
    for file in arriving:
        (folder / file.artifact.path).parent.mkdir(parents=True, exist_ok=True)

    # Files leave in the reverse of the order in which they arrive.
    marks = {path: 0 for path in leaving if held[path].receipt.last}
    marks |= {file.artifact.path: number for number, file in enumerate(arriving) if file.artifact.last}
    notes = []
    for path in sorted([*_paths(aside, current=True), *foreign, *leaving], key=lambda path: -marks.get(path, -1)):
        if path in foreign:
            os.unlink(folder / path)
        elif path in leaving:
            notes.append(retire(folder, path, held[path]))
        else:
            os.replace(folder / path, planned[path].staged)
    for file in arriving:
        os.replace(drafts[file], _receipt_path(file))
    _flush_folders(folder, folder / receipts.STATE / "receipts")

    for file in arriving:
        if file.artifact.last:
            _flush_folders(folder)
        os.replace(file.staged, folder / file.artifact.path)
    _flush_folders(folder)

    for path in held.keys() - planned.keys():
        disown(folder, path)
    shutil.rmtree(staging_folder(folder), ignore_errors=True)
    for file in arriving:
        # Without its stamp a file is merely checked again.
        with contextlib.suppress(OSError):
            stamped = replace(file.receipt(), stamp=stamp((folder / file.artifact.path).stat()))
            receipts.save(_receipt_path(file), stamped)
    return [note for note in notes if note]


def _paths(files: Sequence[OutputFile], *, current: bool) -> list[str]:
    return [file.artifact.path for file in files if file.current == current]


def _receipt_path(file: OutputFile) -> Path:
    return receipts.receipt_path(file.folder, file.artifact.path)


def _flush_folders(*folders: Path) -> None:
    for folder in folders:
        descriptor = os.open(folder, os.O_RDONLY)
        # Some file systems refuse this. Stopping half way through the swap would be worse than going on.
        with contextlib.suppress(OSError):
            os.fsync(descriptor)
        os.close(descriptor)
