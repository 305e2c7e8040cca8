"""The last look at the sources before a build is published."""

from collections.abc import Sequence
from pathlib import Path

from convlib.engine.digests import range_digest
from convlib.engine.staleness import OutputFile
from convlib.errors import ConvlibError
from convlib.files import SourceFile, Touched
from convlib.tensor.stored import Stored


def check_sources(files: Sequence[OutputFile]) -> None:
    """Raise unless each source still holds what the files were made from."""
    touched: dict[SourceFile, Touched] = {}
    for source in {leaf.file for file in files for segment in file.segments for leaf in segment.tensor.leaves}:
        try:
            source.check_unchanged()
        except Touched as doubt:
            touched[source] = doubt
    digests: dict[Stored, str] = {}
    for file in files if touched else ():
        for segment, record in file.records.items():
            for leaf, recorded in zip(segment.tensor.leaves, record.inputs, strict=True):
                if leaf.file not in touched:
                    continue
                if leaf not in digests:
                    digests[leaf] = range_digest(leaf.file, leaf.offset, leaf.nbytes)
                if digests[leaf] != recorded.digest:
                    raise touched[leaf.file]


def moved_meanwhile(path: Path) -> ConvlibError:
    return ConvlibError(f"{path} changed during the build, so nothing was published. Run again; finished work is kept.")
