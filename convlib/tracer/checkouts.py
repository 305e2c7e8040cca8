"""A llama.cpp checkout, known by the content of its converter."""

import os
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_128

from convlib.cache import recall, remember
from convlib.errors import ConvlibError

SCRIPT = "convert_hf_to_gguf.py"
PACKAGES = ("conversion", "gguf-py/gguf")
TRUSTED = "converters"


class Checkout(NamedTuple):
    path: Path
    digest: str


def open_checkout(path: Path) -> Checkout:
    """The checkout that the user names, by its folder or its script. `verify` may run it from then on."""
    folder = path.parent if path.name == SCRIPT else path
    if not os.path.isfile(folder / SCRIPT) or not os.path.isdir(folder / "gguf-py"):
        raise ConvlibError(f"{folder} has no {SCRIPT} with gguf-py beside it. Set converter to a llama.cpp checkout.")
    checkout = Checkout(folder, _digest(folder))
    if recall(TRUSTED, checkout.digest) != os.fsencode(folder):
        remember(TRUSTED, checkout.digest, os.fsencode(folder))
    return checkout


def trusted_checkout(digest: object) -> Path | None:
    """Where a converter lies that this user has built with, if it still has this content."""
    stored = recall(TRUSTED, digest)
    folder = Path(os.fsdecode(stored)) if stored else None
    return folder if folder and os.path.isfile(folder / SCRIPT) and _digest(folder) == digest else None


def _digest(folder: Path) -> str:
    hasher = xxh3_128()
    modules = sorted(file for package in PACKAGES for file in (folder / package).rglob("*.py"))
    for file in (folder / SCRIPT, *modules):
        code = file.read_bytes()
        hasher.update(repr((file.relative_to(folder).as_posix(), len(code))).encode() + code)
    return hasher.hexdigest()
