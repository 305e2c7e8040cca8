"""Where faults become one line, and signals become an exit."""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn, TextIO

from convlib.errors import ConvlibError

before_exit: list[Callable[[], None]] = []
"""What a signal must undo, such as a hidden cursor."""


@contextmanager
def system_faults() -> Iterator[None]:
    """A full disk or a denied permission is the user's to mend, like any other ConvlibError."""
    try:
        yield
    except OSError as error:
        place = f": {error.filename}" if error.filename else ""
        raise ConvlibError(
            f"{error.strerror or error}{place}. Mend that and run again; finished work is kept."
        ) from error


def one_line(text: object) -> str:
    """Names from files may hold anything, and must not steer the terminal."""
    return "".join(letter if letter.isprintable() else " " for letter in str(text))


class _Unheard:
    """A stream that drops what nobody reads any more."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with suppress(BrokenPipeError):
            self._stream.write(text)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        with suppress(BrokenPipeError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def outlast_the_reader() -> None:
    """After `| head` has ended, a command still finishes its work and exits with its own status."""
    sys.stdout = _Unheard(sys.stdout)


def collect_rarely() -> None:
    """Modules and plans are many objects that live to the end, and looking among them for garbage takes seconds."""
    gc.set_threshold(200_000, 50)


def own_the_process() -> None:
    """For commands, not for a library call. A build survives a kill at any point, so signals exit at once."""
    collect_rarely()
    atexit.register(gc.freeze)

    def stop(number: int, _: object) -> None:
        for undo in before_exit:
            undo()
        os.write(2, b"Stopped. Finished work is kept; run the same command to go on.\n")
        exit_now(128 + number)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)


def exit_now(status: int) -> NoReturn:
    """Skip the interpreter's teardown, which takes long after a large plan."""
    for stream in (sys.stdout, sys.stderr):
        # A signal may arrive in the middle of a write, and a pipe may be closed.
        with suppress(OSError, RuntimeError):
            stream.flush()
    os._exit(status)
