"""Timing whole processes, and the reading and writing that no converter can avoid."""

import contextlib
import os
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from threading import Event, Thread

import psutil

from convlib.engine.pages import flush

Command = Sequence[object]
CHUNK = 4 << 20


@dataclass(frozen=True)
class Timing:
    seconds: float
    peak: int
    """The largest resident size of the process tree, in bytes."""
    steps: Sequence[float] = ()
    """The seconds of each command."""


def time_commands(commands: Sequence[Command], folder: Path, environment: Mapping[str, str]) -> Timing:
    """One after another, starting with nothing waiting to be written."""
    os.sync()
    timings = [_time_command(command, folder, environment) for command in commands]
    steps = [each.seconds for each in timings]
    return Timing(sum(steps), max(each.peak for each in timings), steps)


def _time_command(command: Command, folder: Path, environment: Mapping[str, str]) -> Timing:
    ended, peaks = Event(), [0]
    with tempfile.TemporaryFile("w+") as log:
        started = time.perf_counter()
        process = subprocess.Popen(
            list(map(str, command)), cwd=folder, env={**os.environ, **environment}, stdout=log, stderr=log
        )
        watcher = Thread(target=_watch, args=(process.pid, ended, peaks))
        watcher.start()
        process.wait()
        seconds = time.perf_counter() - started
        ended.set()
        watcher.join()
        if process.returncode:
            log.seek(0)
            raise SystemExit(f"{' '.join(map(str, command))} failed:\n{log.read()[-2000:]}")
    return Timing(seconds, max(peaks))


def _watch(pid: int, ended: Event, peaks: list[int]) -> None:
    tree: list[psutil.Process] = []
    while not ended.wait(0.02):
        with contextlib.suppress(psutil.Error):
            # Finding children costs more than reading their sizes.
            if len(peaks) % 5 == 1:
                root = psutil.Process(pid)
                tree = [root, *root.children(recursive=True)]
        peaks.append(sum(map(_resident, tree)))


def _resident(process: psutil.Process) -> int:
    try:
        return process.memory_info().rss
    except psutil.Error:
        return 0


def io_only(sources: Sequence[Path], written: int, scratch: Path) -> float:
    """Read the sources on one thread, while another writes as many bytes as the output has and flushes them."""
    os.sync()
    started = time.perf_counter()
    reader = Thread(target=read_all, args=(sources,))
    reader.start()
    data = memoryview(os.urandom(4096) * (CHUNK // 4096))
    with scratch.open("wb", buffering=0) as file:
        done = Event()
        flusher = Thread(target=_flush_until, args=(file.fileno(), done))
        flusher.start()
        for offset in range(0, written, CHUNK):
            file.write(data[: written - offset])
        done.set()
        flusher.join()
        os.fsync(file.fileno())
    reader.join()
    seconds = time.perf_counter() - started
    scratch.unlink()
    return seconds


def _flush_until(descriptor: int, done: Event) -> None:
    while not done.wait(0.01):
        flush(descriptor)


def read_all(paths: Sequence[Path]) -> None:
    buffer = bytearray(CHUNK)
    for path in paths:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def evict(paths: Sequence[Path]) -> None:
    """Drop files from the page cache. Linux alone can."""
    os.sync()
    for path in paths:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
