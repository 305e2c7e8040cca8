"""Swapping staged files into an output folder.

Between any two steps the folder is the whole old build, the whole new one, or lacks the files that loaders open first.
Every old file that changes is gone before any new one arrives.
"""

import contextlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from convlib.engine import receipts
from convlib.engine.existing import ExistingFile
from convlib.engine.folder import discard_staged, disown, retire
from convlib.engine.pieces import save_staged
from convlib.engine.provenance import PROVENANCE
from convlib.engine.staleness import OutputFile
from convlib.files import stamp


def publish(
    folder: Path, files: Sequence[OutputFile], existing: Mapping[str, ExistingFile], foreign: Sequence[str]
) -> list[str]:
    """`files` are complete and flushed. Returns what the user should hear."""
    current = {file.path for file in files if file.current}
    leaving = {path: old for path, old in existing.items() if path not in current}
    changing = {*leaving, *foreign, *(file.path for file in files if not file.current)}
    # While the model changes, even an unchanged config is taken away, so that nothing loads the folder.
    model_changes = bool(changing - {PROVENANCE})
    aside = {file.path: file for file in files if file.current and file.artifact.last and model_changes}
    arriving = [file for file in files if not file.current or file.path in aside]
    arriving.sort(key=lambda file: file.artifact.last)

    # All that takes room on the disk comes first, so that a full one leaves the old build whole.
    for file in aside.values():
        save_staged(file, "aside", file.receipt().segments)
    drafts = {file: receipts.draft(_receipt_path(file), file.receipt()) for file in arriving}
    for file in arriving:
        (folder / file.path).parent.mkdir(parents=True, exist_ok=True)

    notes = []
    for path in _order_of_leaving([*aside, *foreign, *leaving], leaving, arriving):
        if path in aside:
            os.replace(folder / path, aside[path].staged)
        elif path in leaving:
            notes.append(retire(folder, path, leaving[path]))
        else:
            os.unlink(folder / path)
    for file in arriving:
        os.replace(drafts[file], _receipt_path(file))
    _flush_folders(folder, folder / receipts.STATE / "receipts")

    for file in arriving:
        if file.artifact.last:
            _flush_folders(folder)
        os.replace(file.staged, folder / file.path)
    _flush_folders(folder)

    for path in existing.keys() - {file.path for file in files}:
        disown(folder, path)
    discard_staged(folder)
    for file in arriving:
        # Without its stamp a file is merely checked again.
        with contextlib.suppress(OSError):
            stamped = replace(file.receipt(), stamp=stamp((folder / file.path).stat()))
            receipts.save(_receipt_path(file), stamped)
    return [note for note in notes if note]


def _order_of_leaving(
    paths: Sequence[str], leaving: Mapping[str, ExistingFile], arriving: Sequence[OutputFile]
) -> list[str]:
    """The files that loaders open first go first, in the reverse of the order in which they arrive."""
    opened_first = [file.path for file in reversed(arriving) if file.artifact.last]
    opened_first += [path for path, old in leaving.items() if old.receipt.last]
    return list(dict.fromkeys([*(path for path in opened_first if path in paths), *paths]))


def _receipt_path(file: OutputFile) -> Path:
    return receipts.receipt_path(file.folder, file.path)


def _flush_folders(*folders: Path) -> None:
    for folder in folders:
        descriptor = os.open(folder, os.O_RDONLY)
        # Some file systems refuse this. Stopping half way through the swap would be worse than going on.
        with contextlib.suppress(OSError):
            os.fsync(descriptor)
        os.close(descriptor)
