"""Acting on an output folder without a plan: locking it, and removing or forgetting what we put there."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator
from itertools import count
from pathlib import Path

from msgspec.structs import replace

from convlib.engine import receipts
from convlib.engine.existing import ExistingFile, published_files, staging_folder
from convlib.engine.receipts import STATE, Receipt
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


def retire(folder: Path, path: str, holding: ExistingFile) -> str | None:
    """Take a file of ours out of the folder. One that someone changed is kept, and the note returned says where."""
    if holding.disposable:
        holding.file.unlink(missing_ok=True)
        return None
    # The number also keeps loaders from taking it for weights.
    names = (folder / STATE / "kept" / f"{path}.{number}" for number in count(1))
    kept = next(name for name in names if not os.path.lexists(name))
    kept.parent.mkdir(parents=True, exist_ok=True)
    holding.file.rename(kept)
    return f"{path} had changed since it was built. That version is now {kept}."


def disown(folder: Path, path: str) -> None:
    """Drop the receipt of a file that is gone, and its folder if that is now empty."""
    receipts.receipt_path(folder, path).unlink(missing_ok=True)
    if "/" in path:
        with contextlib.suppress(OSError):
            (folder / path).parent.rmdir()


def adopt(folder: Path, holdings: dict[str, ExistingFile]) -> None:
    """Give each of our files a receipt, so that it stays ours once conversion.json is withdrawn."""
    for path, holding in holdings.items():
        if not receipts.load(receipts.receipt_path(folder, path)):
            receipts.save(receipts.receipt_path(folder, path), holding.receipt)


def clean(folder: Path, only: str | None = None) -> list[str]:
    """Remove our files, or one of them. Returns what the user should hear."""
    if not folder.is_dir():
        return []
    with locked(folder):
        holdings = published_files(folder)
        adopt(folder, holdings)
        notes = []
        for path in sorted(holdings, key=lambda path: not holdings[path].receipt.last):
            if only in (None, path):
                notes.append(retire(folder, path, holdings[path]))
                disown(folder, path)
        if only is None:
            shutil.rmtree(staging_folder(folder), ignore_errors=True)
            for leftover in [*(folder / STATE).glob("*.json"), *(folder / STATE).glob("receipts/*")]:
                leftover.unlink()
        return [note for note in notes if note]


def forget(folder: Path, only: str | None = None) -> None:
    """Make the next build compute every file, or one, again. The files stay, and stay ours."""

    def without_formulas(path: str, receipt: Receipt) -> Receipt:
        segments = tuple(replace(made, formula="", inputs=()) for made in receipt.segments)
        return replace(receipt, segments=segments) if only in (None, path) else receipt

    if (folder / STATE).is_dir():
        with locked(folder):
            receipts.amend(folder, without_formulas)
            if only is None:
                shutil.rmtree(staging_folder(folder), ignore_errors=True)
