"""conversion.json: where an output came from, and the digest of every part of it.

It travels with the model, so it holds no local path and no time. The target's own fields stand beside "convlib".
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from convlib.engine.receipts import SegmentRecord, is_inside
from convlib.errors import ConvlibError

FORMAT = 1
PROVENANCE = "conversion.json"


class Source(Struct, frozen=True):
    name: str
    revision: str | None = None
    on_hub: bool = False


class Recipe(Struct, frozen=True):
    target: str
    source: Source
    adapters: tuple[Source, ...] = ()
    keys: dict[str, Any] = {}
    """The target's keys that are not at their defaults. Paths are cut to their last part."""


class FileRecord(Struct, frozen=True):
    size: int
    segments: tuple[tuple[str, Annotated[int, Meta(ge=0)], str], ...]
    """Name, size and xxh3-64 of each run of bytes, in order. Headers and padding have an empty name."""

    def with_offsets(self) -> tuple[SegmentRecord, ...]:
        """The segments with their offsets."""
        offsets = accumulate((size for _, size, _ in self.segments), initial=0)
        return tuple(
            SegmentRecord(name, at, size, digest)
            for (name, size, digest), at in zip(self.segments, offsets, strict=False)
        )


class Provenance(Struct, frozen=True):
    format: int
    recipe: Recipe
    files: dict[str, FileRecord]
    """Every file of the output but conversion.json."""


class _Document(Struct):
    convlib: Provenance


def render(fields: Mapping[str, Any], recipe: Recipe, files: Mapping[str, Sequence[SegmentRecord]]) -> bytes:
    records = {
        path: FileRecord(sum(part.size for part in parts), tuple((part.name, part.size, part.digest) for part in parts))
        for path, parts in sorted(files.items())
    }
    document = msgspec.json.encode({**fields, "convlib": Provenance(FORMAT, recipe, records)})
    return msgspec.json.format(document, indent=1) + b"\n"


def read_provenance(folder: Path) -> Provenance:
    path = folder / PROVENANCE
    if not path.is_file():
        raise ConvlibError(f"{folder} has no {PROVENANCE}, so it is not a finished output of convlib.")
    try:
        provenance = msgspec.json.decode(path.read_text("utf-8-sig"), type=_Document).convlib
    except (ValueError, RecursionError) as error:
        raise ConvlibError(f"{path} is damaged, or was not written by convlib: {error}.") from None
    if provenance.format != FORMAT:
        raise ConvlibError(f"{path} has format {provenance.format}, which needs a newer convlib.")
    if outside := [name for name in provenance.files if not is_inside(name)]:
        raise ConvlibError(f"{path} lists {outside[0]!r}, which is outside its folder.")
    return provenance
