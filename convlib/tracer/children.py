"""Running a child process, and keeping its reply for as long as the code that gave it stays the same."""

import os
import resource
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import TypeVar

import msgspec
from msgspec import Struct

from convlib.cache import recall, remember
from convlib.files import stamp

T = TypeVar("T")


class ChildFailed(Exception):
    """The message is the last line that the child printed."""


class ChildTimedOut(ChildFailed):
    pass


class _Entry(Struct):
    stamps: dict[str, tuple[int, ...]]
    reply: msgspec.Raw
    """Decoded only if the stamps hold, since another version of the tracer may have written it."""


def run_child(module: str, request: bytes, time_limit: float | None = None) -> bytes:
    """The standard output of a module that is given the request as its standard input."""
    import subprocess

    # -P keeps the working folder, which may be a model's with code in it, off the import path.
    command = [sys.executable, "-P", "-m", module]
    try:
        child = subprocess.run(command, input=request, capture_output=True, timeout=time_limit)
    except subprocess.TimeoutExpired:
        raise ChildTimedOut(f"no answer in {time_limit} s") from None
    if child.returncode:
        last_line = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ChildFailed(last_line or f"status {child.returncode}")
    return child.stdout


def peak_memory() -> int:
    """The most that this process has held."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def remember_reply(key: object, reply: bytes, files: Iterable[str]) -> None:
    """The reply is JSON, and `files` are the code that the child ran."""
    remember("traces", key, msgspec.json.encode(_Entry(_stamps(files), msgspec.Raw(reply))))


def recall_reply(key: object, kind: type[T]) -> T | None:
    """An earlier reply, unless any of the code that made it has changed since."""
    stored = recall("traces", key)
    if stored is None:
        return None
    entry = msgspec.json.decode(stored, type=_Entry)
    if _stamps(entry.stamps) != entry.stamps:
        return None
    return msgspec.json.decode(entry.reply, type=kind)


def _stamps(files: Iterable[str]) -> dict[str, tuple[int, ...]]:
    stamps = {}
    for file in files:
        with suppress(OSError):
            stamps[file] = stamp(os.stat(file))
    return stamps
