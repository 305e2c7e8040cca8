"""What an output folder holds: which files are ours, and which of their segments are still as we wrote them."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from convlib.engine import receipts
from convlib.engine.digests import range_digest
from convlib.engine.provenance import PROVENANCE, read_provenance
from convlib.engine.receipts import STATE, Receipt, SegmentRecord
from convlib.errors import ConvlibError
from convlib.files import LocalFile, stamp


@dataclass(frozen=True)
class ExistingFile:
    file: Path
    receipt: Receipt
    intact: tuple[SegmentRecord, ...]
    whole: bool
    """The file is exactly what the receipt describes."""
    disposable: bool
    """It holds nothing that someone else wrote: it is whole, cut short or gone."""


def published_files(folder: Path) -> dict[str, ExistingFile]:
    """Each file that we published. Where a receipt is lost, conversion.json still tells what we wrote."""
    known = receipts.published(folder)
    if PROVENANCE not in known or not all(known.values()):
        known |= {path: receipt for path, receipt in _from_provenance(folder).items() if not known.get(path)}
    return {path: _examine(folder / path, receipt or Receipt(())) for path, receipt in known.items()}


def staging_folder(folder: Path) -> Path:
    return folder / STATE / "staged"


def staged_files(folder: Path) -> list[ExistingFile]:
    """The finished pieces of each staged file. Their bytes are always checked, so no crash can have torn them."""
    pieces: dict[Path, list[SegmentRecord]] = {file: [] for file in sorted(staging_folder(folder).glob("*.part"))}
    for path in sorted(staging_folder(folder).glob("*.json")):
        file = path.with_name(path.name.partition(".")[0] + ".part")
        if file in pieces and (receipt := receipts.load(path)):
            pieces[file] += receipt.segments
    return [_examine(file, Receipt(tuple(dict.fromkeys(segments)))) for file, segments in pieces.items()]


def _from_provenance(folder: Path) -> dict[str, Receipt]:
    try:
        files = read_provenance(folder).files
    except ConvlibError:
        return {}
    itself = LocalFile.open(folder / PROVENANCE)
    own = Receipt((SegmentRecord("", 0, itself.size, range_digest(itself, 0, itself.size)),))
    return {PROVENANCE: own} | {path: Receipt(record.with_offsets()) for path, record in files.items()}


def _examine(path: Path, receipt: Receipt) -> ExistingFile:
    if not path.is_file():
        return ExistingFile(path, receipt, (), whole=False, disposable=not os.path.lexists(path))
    if stamp(path.stat()) == receipt.stamp:
        return ExistingFile(path, receipt, receipt.segments, whole=True, disposable=True)
    file = LocalFile.open(path)
    present = [made for made in receipt.segments if made.offset + made.size <= file.size]
    intact = tuple(made for made in present if range_digest(file, made.offset, made.size) == made.digest)
    size = _end(receipt.segments)
    # A shorter file is ours, cut short, only if some of it shows that. An edited config may be shorter too.
    ours = len(intact) == len(present) and file.size <= size and (bool(intact) or not file.size)
    checked = Receipt(receipt.segments, file.seen, receipt.sha256, receipt.last)
    whole = ours and file.size == size
    return ExistingFile(path, checked if whole else receipt, intact, whole, disposable=ours)


def _end(segments: Iterable[SegmentRecord]) -> int:
    return max((made.offset + made.size for made in segments), default=0)
