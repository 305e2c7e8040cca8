"""What an output folder holds: which files are ours, and which of their segments are still as we wrote them."""

import os
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from convlib.engine import receipts
from convlib.engine.digests import range_digest
from convlib.engine.provenance import PROVENANCE, read_provenance
from convlib.engine.receipts import STATE, Receipt, SegmentRecord, state_files
from convlib.errors import ConvlibError
from convlib.files import LocalFile, stamp


class ExistingFile(Struct, frozen=True):
    file: Path
    receipt: Receipt
    """With the file's present stamp, if it is whole."""
    intact: tuple[SegmentRecord, ...]
    whole: bool
    """The file is exactly what the receipt describes."""
    disposable: bool
    """It holds nothing that someone else wrote: it is whole, cut short or gone."""
    saved: Receipt | None = None
    """The receipt as it is on the disk, if it is there."""

    @property
    def holds_weights(self) -> bool:
        """A copied file is one segment that is named after the file."""
        return any(record.name and not self.file.as_posix().endswith(record.name) for record in self.receipt.segments)


def published_files(folder: Path) -> dict[str, ExistingFile]:
    """Each file that we published. Where a receipt is lost, conversion.json still tells what we wrote."""
    saved = receipts.published(folder)
    listed = {} if PROVENANCE in saved and all(saved.values()) else _from_provenance(folder)
    files = {}
    for path in {**saved, **listed}:
        receipt = saved.get(path) or listed.get(path) or Receipt(())
        files[path] = examine(folder / path, receipt, saved.get(path))
    return files


def staging_folder(folder: Path) -> Path:
    return folder / STATE / "staged"


def staged_file_of(path: Path) -> Path:
    """The staged file that a piece's receipt, or any leftover, belongs to."""
    return path.with_name(path.name.partition(".")[0] + ".part")


def staged_files(folder: Path) -> list[ExistingFile]:
    """The finished pieces of each staged file. Their bytes are always checked, so no crash can have torn them."""
    pieces: dict[Path, list[SegmentRecord]] = {file: [] for file in state_files(staging_folder(folder), "*.part")}
    for path in state_files(staging_folder(folder), "*.json"):
        file = staged_file_of(path)
        if file in pieces and (receipt := receipts.load(path)):
            pieces[file] += receipt.segments
    return [examine(file, Receipt(tuple(records))) for file, records in pieces.items()]


def examine(path: Path, receipt: Receipt, saved: Receipt | None = None) -> ExistingFile:
    """Compare a file with its receipt. Its bytes are read unless it has the receipt's stamp."""
    if not path.is_file():
        return ExistingFile(path, receipt, (), whole=False, disposable=not os.path.lexists(path), saved=saved)
    if stamp(path.stat()) == receipt.stamp:
        return ExistingFile(path, receipt, receipt.segments, whole=True, disposable=True, saved=saved)
    file = LocalFile.open(path)
    present = [record for record in receipt.segments if record.offset + record.size <= file.size]
    intact = tuple(record for record in present if range_digest(file, record.offset, record.size) == record.digest)
    full_size = max((record.offset + record.size for record in receipt.segments), default=0)
    # A shorter file is ours, cut short, only if some of it shows that. An edited config may be shorter too.
    recognised = bool(intact) or not file.size
    ours = recognised and len(intact) == len(present) and file.size <= full_size
    whole = ours and file.size == full_size
    return ExistingFile(path, replace(receipt, stamp=file.seen) if whole else receipt, intact, whole, ours, saved)


def _from_provenance(folder: Path) -> dict[str, Receipt]:
    try:
        files = read_provenance(folder).files
    except ConvlibError:
        return {}
    itself = LocalFile.open(folder / PROVENANCE)
    own = Receipt((SegmentRecord("", 0, itself.size, range_digest(itself, 0, itself.size)),))
    return {PROVENANCE: own} | {path: Receipt(record.with_offsets()) for path, record in files.items()}
