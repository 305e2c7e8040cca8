"""Reading what can be read of a checkpoint that does not open."""

import json
from collections.abc import Mapping

from convlib.errors import ConvlibError
from convlib.files import SourceFile
from convlib.formats.safetensors import Header, Incomplete, header_text, parse_header
from convlib.model import Model, Origin
from convlib.sources.checkpoint import is_side_file, read_index
from convlib.tensor.base import Tensor


class Padded(SourceFile):
    """A file that was cut short, at a greater size, so that its header can be read."""

    def __init__(self, file: SourceFile, size: int) -> None:
        self.file, self.name, self.size, self.identity = file, file.name, size, None

    def read_into(self, offset: int, buffer: memoryview) -> None:
        held = max(0, min(len(buffer), self.file.size - offset))
        # A header that runs into the padding finds lengths too great to be true.
        buffer[:] = (self.file.read(offset, held) if held else b"").ljust(len(buffer), b"\xff")


def salvage(listing: Mapping[str, SourceFile], only: str | None, error: ConvlibError) -> tuple[Model, list[str]]:
    """The readable part of a folder, or of `only` one file in it, and every fault met. Raises `error` if none is."""
    faults = [str(error)]
    names = [only] if only else [name for name in listing if name.endswith(".safetensors")]
    config = {}
    try:
        config = listing["config.json"].read_json() if "config.json" in listing else {}
        indexed = set() if only else set(read_index(listing).values())
        names = [name for name in names if name in indexed] if indexed else names
    except ConvlibError as fault:
        faults.append(str(fault))
    files = tuple(listing[name] for name in names if name in listing)
    tensors: dict[str, Tensor] = {}
    for file in files:
        try:
            tensors |= _header(file, faults).tensors
        except ConvlibError as fault:
            faults.append(str(fault))
    if not tensors and not (config and files and not only):
        raise error
    side_files = {name: file for name, file in listing.items() if is_side_file(name)}
    return Model(Origin(""), config, tensors, side_files, files), list(dict.fromkeys(faults))


def _header(file: SourceFile, faults: list[str]) -> Header:
    text = header_text(file)
    try:
        return parse_header(file, text)
    except Incomplete as fault:
        faults.append(str(fault))
    ends = (entry["data_offsets"][1] for name, entry in json.loads(text).items() if name != "__metadata__")
    return parse_header(Padded(file, 8 + len(text) + max(ends)), text)
