"""The work that a build hands out, and what it gets back. Orders and outcomes pickle, so they can cross machines."""

from collections.abc import Callable, Sequence
from pathlib import Path
from threading import Event
from typing import Protocol

from msgspec import Struct

from convlib.engine.segments import Segment
from convlib.steps import Computation


class Digests(Struct, frozen=True):
    output: str
    """xxh3-64 of the bytes written."""
    inputs: tuple[str | None, ...]
    """xxh3-64 of each of the tensor's leaves. None where it would have cost a second download."""


class Executor(Protocol):
    """Several threads call `run` at once, each for one piece of a file, in every variant."""

    cancelled: Event
    parallel: int
    """How many calls of `run` keep it busy."""

    def run(self, segments: Sequence[Segment], advance: Callable[[int], None]) -> list[Digests]:
        """Write the segments into their files, which exist, and flush them to disk, reporting bytes as they are done.

        When it returns or raises, nothing writes to the files any more.
        """

    def compute(self, step: Computation) -> bytes:
        """The Step's outputs, joined."""

    def check(self, paths: Sequence[Path]) -> None:
        """Refuse unless whatever does the work sees these very files."""

    def close(self) -> None: ...
