"""Acting on an output folder without a plan: locking it, and removing or forgetting what we put there."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path

from msgspec.structs import replace

from convlib.engine import receipts
from convlib.engine.existing import ExistingFile, published_files, staging_folder
from convlib.engine.receipts import STATE, Receipt, SegmentRecord, state_files
from convlib.errors import ConvlibError


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other runs out. The system drops the lock when a process dies. A folder left empty is removed."""
    lock = folder / STATE / "lock"
    lock.parent.mkdir(parents=True, exist_ok=True)
    with lock.open("a") as opened:
        try:
            fcntl.flock(opened, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # A run that ended meanwhile has removed the file that we locked.
            held = os.path.samestat(os.fstat(opened.fileno()), lock.stat())
        except (BlockingIOError, FileNotFoundError):
            held = False
        if not held:
            raise ConvlibError(f"Another run is building {folder}. Wait for it to end.")
        try:
            yield
        finally:
            lock.unlink(missing_ok=True)
            for empty in (staging_folder(folder), lock.parent / "receipts", lock.parent, folder):
                with contextlib.suppress(OSError):
                    empty.rmdir()


def retire(folder: Path, path: str, existing: ExistingFile) -> str | None:
    """Take a file of ours out of the folder. One that someone changed is kept, and the note returned says where."""
    if existing.disposable:
        existing.file.unlink(missing_ok=True)
        return None
    # The number also keeps loaders from taking it for weights.
    names = (folder / STATE / "kept" / f"{path}.{number}" for number in count(1))
    kept = next(name for name in names if not os.path.lexists(name))
    kept.parent.mkdir(parents=True, exist_ok=True)
    existing.file.rename(kept)
    return f"{path} had changed since it was built. That version is now {kept}."


def disown(folder: Path, path: str) -> None:
    """Drop the receipt of a file that is gone, and its folder if that is now empty."""
    receipts.receipt_path(folder, path).unlink(missing_ok=True)
    if "/" in path:
        with contextlib.suppress(OSError):
            (folder / path).parent.rmdir()


def adopt(folder: Path, files: dict[str, ExistingFile]) -> None:
    """Give each of our files a receipt, so that it stays ours once conversion.json is withdrawn."""
    for path, existing in files.items():
        if not existing.saved:
            receipts.save(receipts.receipt_path(folder, path), existing.receipt)


def discard_staged(folder: Path) -> None:
    shutil.rmtree(staging_folder(folder), ignore_errors=True)


def clean(folder: Path, only: str | None = None) -> list[str]:
    """Remove our files, or one of them. Returns what the user should hear."""
    if not folder.is_dir():
        return []
    with locked(folder):
        files = published_files(folder)
        adopt(folder, files)
        notes = []
        for path in sorted(files, key=lambda path: not files[path].receipt.last):
            if only in (None, path):
                notes.append(retire(folder, path, files[path]))
                disown(folder, path)
        if only is None:
            discard_staged(folder)
            for leftover in [*state_files(folder / STATE, "*.json"), *state_files(folder / STATE, "receipts/*")]:
                leftover.unlink()
        return [note for note in notes if note]


def forget(folder: Path, chosen: Callable[[str, SegmentRecord], bool] | None = None) -> None:
    """Make the next build compute every segment, or those chosen by path and record, again. The files stay ours."""

    def without_formulas(path: str, receipt: Receipt) -> Receipt:
        segments = tuple(
            record if chosen and not chosen(path, record) else replace(record, formula="")
            for record in receipt.segments
        )
        return replace(receipt, segments=segments)

    if (folder / STATE).is_dir():
        with locked(folder):
            receipts.amend(folder, without_formulas)
            discard_staged(folder)
