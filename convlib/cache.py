"""The cache folder. Anything in it may be deleted or damaged at any time, at the cost of time alone."""

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

from xxhash import xxh3_128, xxh3_128_digest, xxh3_128_hexdigest

CHECKSUM_BYTES = 16


def cache_folder() -> Path:
    """`CONVLIB_CACHE`, else the checkout's `cache/`, else the user's cache folder."""
    if chosen := os.environ.get("CONVLIB_CACHE"):
        return Path(chosen).expanduser().absolute()
    checkout = Path(__file__).parents[1] / "cache"
    if (checkout / ".gitignore").is_file():
        return checkout
    from platformdirs import user_cache_path

    return user_cache_path("convlib")


def recall(kind: str, key: object) -> bytes | None:
    """What `remember` stored under a key with the same repr, if it is still whole."""
    try:
        stored = _entry(kind, key).read_bytes()
    except OSError:
        return None
    checksum, value = stored[:CHECKSUM_BYTES], stored[CHECKSUM_BYTES:]
    return value if checksum == xxh3_128_digest(value) else None


def remember(kind: str, key: object, value: bytes) -> Path:
    """Store a value. A torn write fails its checksum, and a full or read-only cache is only slower."""
    entry = _entry(kind, key)
    with contextlib.suppress(OSError):
        entry.parent.mkdir(parents=True, exist_ok=True)
        with entry.open("wb") as file:
            file.writelines((xxh3_128_digest(value), value))
    return entry


def find(kind: str, key: object) -> tuple[Path, str] | None:
    """The file of a whole entry, and the digest of its value, which starts after the checksum."""
    entry = _entry(kind, key)
    with contextlib.suppress(OSError), entry.open("rb") as file:
        checksum = file.read(CHECKSUM_BYTES)
        if checksum == hashlib.file_digest(file, xxh3_128).digest():
            return entry, checksum.hex()
    return None


def discard(kind: str, key: object) -> None:
    with contextlib.suppress(OSError):
        _entry(kind, key).unlink()


def remembered(kind: str, key: object, compute: Callable[[], bytes]) -> bytes:
    """The stored value, computed first if there is none."""
    value = recall(kind, key)
    if value is None:
        value = compute()
        remember(kind, key, value)
    return value


def _entry(kind: str, key: object) -> Path:
    return cache_folder() / kind / xxh3_128_hexdigest(repr(key).encode())
