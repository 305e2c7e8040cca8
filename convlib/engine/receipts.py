"""Receipts: what each finished file or piece was made from, and what it is. A damaged one reads as none.

A published file's receipt also marks the file as ours, whatever the receipt holds.
"""

import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath
from urllib.parse import quote, unquote

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import force_setattr, replace
from xxhash import xxh3_64_hexdigest

from convlib.tensor.stored import Stored

FORMAT = 1
STATE = ".convlib"
# Of the usual 255 bytes, this leaves room for the endings of receipts and of kept files.
LONGEST_NAME = 240


class Input(Struct, frozen=True, array_like=True, gc=False):
    name: str
    place: str | None
    """The source file's identity and the tensor's offset. While it stays, the digest need not be taken again."""
    digest: str | None


class SegmentRecord(Struct, frozen=True, array_like=True, gc=False):
    """One segment of a file."""

    name: str
    offset: int
    size: int
    digest: str
    formula: str = ""
    """Empty when it is not known how the bytes were made, so they are never reused."""
    inputs_json: Raw = Raw(b"[]")
    """Stays text until it is needed: a stack of experts has hundreds of inputs, which its parts and variants share."""

    def __post_init__(self) -> None:
        force_setattr(self, "inputs_json", Raw(sys.intern(bytes(self.inputs_json).decode())))

    @property
    def inputs(self) -> list[Input]:
        return _INPUTS.decode(self.inputs_json)


_INPUTS = msgspec.json.Decoder(list[Input])


def recorded_inputs(leaves: Sequence[Stored], digests: Sequence[str | None]) -> Raw:
    inputs = [Input(leaf.name, leaf.place, digest) for leaf, digest in zip(leaves, digests, strict=True)]
    return Raw(msgspec.json.encode(inputs))


class Receipt(Struct, frozen=True):
    segments: tuple[SegmentRecord, ...]
    stamp: tuple[int, ...] | None = None
    """While the file has this stamp, its bytes are not read to check them."""
    sha256: str | None = None
    last: bool = False


class _Envelope(Struct):
    format: int
    checksum: str
    receipt: Raw


def load(path: Path) -> Receipt | None:
    try:
        envelope = msgspec.json.decode(path.read_bytes(), type=_Envelope)
        if envelope.format == FORMAT and envelope.checksum == xxh3_64_hexdigest(envelope.receipt):
            return msgspec.json.decode(envelope.receipt, type=Receipt)
    except (OSError, ValueError, RecursionError):
        pass
    return None


def draft(path: Path, receipt: Receipt) -> Path:
    """Write a receipt beside its place. A rename, which needs no room on the disk, then puts it in force."""
    body = msgspec.json.encode(receipt)
    path.parent.mkdir(parents=True, exist_ok=True)
    drafted = path.with_suffix(".draft")
    # In parts, since the body may take many megabytes.
    with drafted.open("wb") as file:
        file.writelines(
            (b'{"format":%d,"checksum":"%b","receipt":' % (FORMAT, xxh3_64_hexdigest(body).encode()), body, b"}")
        )
    return drafted


def save(path: Path, receipt: Receipt) -> None:
    os.replace(draft(path, receipt), path)


def is_inside(path: str) -> bool:
    """Whether a relative path names a file of an output folder, and none of our own state."""
    parts = PurePosixPath(path).parts
    plain = bool(parts) and "/".join(parts) == path and path.isprintable()
    return plain and parts[0] != STATE and ".." not in parts


def receipt_path(folder: Path, path: str) -> Path:
    name = quote(path, safe="")
    if len(name) > LONGEST_NAME:
        # Each CJK character would take nine bytes.
        name = path.replace("%", "%25").replace("/", "%2F")
    return folder / STATE / "receipts" / f"{name}.json"


def state_files(folder: Path, pattern: str) -> list[Path]:
    """Without the `._` files that macOS puts beside every file on exFAT and network drives."""
    return sorted(path for path in folder.glob(pattern) if not path.name.startswith("._"))


def published(folder: Path) -> dict[str, Receipt | None]:
    """The receipt of each file that we own, by relative path."""
    paths = {unquote(file.stem): file for file in state_files(folder / STATE / "receipts", "*.json")}
    return {path: load(file) for path, file in sorted(paths.items()) if is_inside(path)}


def distrust(folder: Path) -> None:
    """Make the next build check every byte of the folder."""
    amend(folder, lambda _, receipt: replace(receipt, stamp=None))


def amend(folder: Path, change: Callable[[str, Receipt], Receipt]) -> None:
    for path, receipt in published(folder).items():
        if receipt and (changed := change(path, receipt)) != receipt:
            save(receipt_path(folder, path), changed)
