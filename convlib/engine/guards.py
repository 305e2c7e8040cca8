"""What a build refuses before it writes anything."""

import os
import shutil
import tempfile
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from convlib.artifact import Plan
from convlib.engine.receipts import LONGEST_NAME, is_inside
from convlib.errors import ConvlibError, some


def check_apart(folder: Path, sources: Iterable[Path]) -> None:
    """Refuse an output that is, contains or links to a source."""
    if os.path.lexists(folder) and not folder.is_dir():
        raise ConvlibError(f"The output {folder} is not a folder. Choose another output.")
    if not folder.is_dir():
        return
    around: dict[Path, Path] = {}
    for source in sources:
        for path in (source.resolve(), *source.resolve().parents, source.parent.resolve()):
            around.setdefault(path, source)
    for path, source in around.items():
        if _is_same_folder(folder.resolve(), path):
            raise ConvlibError(f"The output {folder} is or contains the source {source}. Choose another output.")


def check_spared(paths: Iterable[Path], sources: Sequence[Path]) -> None:
    """Refuse to replace or remove a file that the build reads."""
    for path in filter(Path.exists, paths):
        for source in filter(Path.exists, sources):
            same_name = folded(path.name) == folded(source.name)
            if path.samefile(source) or (same_name and _is_same_folder(path.parent.resolve(), source.parent.resolve())):
                raise ConvlibError(f"The output would replace the source {source}. Choose another output.")


def _is_same_folder(folder: Path, other: Path) -> bool:
    if not other.is_dir():
        return False
    if folder.samefile(other):
        return True
    if folded(str(folder)) != folded(str(other)):
        return False
    # Some file systems ignore case, and yet give each spelling an inode of its own.
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".convlib-") as probe:
        return (other / Path(probe.name).name).exists()


def folded(name: str) -> str:
    """Equal for the names that a Mac's disk, or an exFAT drive, takes for one."""
    return unicodedata.normalize("NFC", name).casefold()


def check_paths(paths: Sequence[str]) -> None:
    if outside := [path for path in paths if not is_inside(path)]:
        raise ConvlibError(f"The target plans to write {outside[0]!r}, which is not a plain path inside the output.")
    if long := [path for path in paths if len(path.encode()) + 2 * path.count("/") > LONGEST_NAME]:
        raise ConvlibError(f"The name {long[0]} takes over {LONGEST_NAME} bytes. Choose a shorter one.")
    times = Counter(map(folded, paths))
    if repeated := [path for path in paths if times[folded(path)] > 1]:
        raise ConvlibError(f"The target plans to write {repeated[0]} twice.")


def foreign_files(folder: Path, planned: Iterable[str], plan: Plan, ours: Collection[str]) -> list[str]:
    """Files that we did not write, and that the build would replace or a loader would mix with ours."""
    names = [name for name in (os.listdir(folder) if folder.is_dir() else ()) if not name.startswith(".")]
    claimed = (name for name in names if plan.is_claimed(name))
    return sorted(path for path in {*planned, *claimed} if path not in ours and os.path.lexists(folder / path))


def refuse_foreign(folder: Path, foreign: Sequence[str], force: bool) -> None:
    if folders := [path for path in foreign if (folder / path).is_dir()]:
        raise ConvlibError(f"{folder / folders[0]} is a folder, where the output has a file. Choose another output.")
    if foreign and not force:
        raise ConvlibError(
            f"{folder} holds {some(foreign, 3)}, which convlib did not write. "
            "Choose another output, or set `force` to replace what is there."
        )


def check_room(needs: Mapping[Path, int], remedy: str = "Make room, or choose another output.") -> None:
    """Refuse if a disk lacks the bytes that the folders on it need together."""
    disks: dict[int, tuple[Path, int]] = {}
    for folder, size in needs.items():
        device = nearest_existing(folder).stat().st_dev
        first, total = disks.get(device, (folder, 0))
        disks[device] = first, total + size
    for folder, size in disks.values():
        if size > (free := shutil.disk_usage(nearest_existing(folder)).free):
            raise ConvlibError(
                f"{folder} needs {size:,} bytes of disk, and {free:,} are free. {remedy} "
                "If the disk can free more by itself, as a Mac's can, set `check_disk` to false."
            )


def nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if folder.exists())
