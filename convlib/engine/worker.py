"""What runs on a Dask worker. It writes one new file for each attempt, and opens no other for writing."""

import os
import pickle
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from itertools import accumulate
from pathlib import Path
from threading import Lock
from uuid import uuid4

from xxhash import xxh3_64

import convlib
from convlib.engine.executor import Digests
from convlib.engine.local import LocalExecutor
from convlib.engine.segments import Segment
from convlib.errors import ConvlibError
from convlib.files import stamp

_lock = Lock()
_executors: dict[int, LocalExecutor] = {}
_users: Counter[int] = Counter()


@cache
def code_version() -> str:
    """The version, and a digest of the code that decides bytes. Checkouts share one version number."""
    hasher, package = xxh3_64(), Path(convlib.__file__).parent
    for path in sorted(
        path for part in ("kernels", "tensor", "steps", "passes") for path in (package / part).rglob("*.py")
    ):
        hasher.update(path.read_text("utf-8").encode())
    return f"{convlib.__version__}+{hasher.hexdigest()[:8]}"


def other_version(address: str, theirs: str | None, ours: str | None = None) -> ConvlibError:
    has = f"has convlib {theirs}" if theirs else "cannot import convlib"
    return ConvlibError(
        f"The worker {address} {has}, and the client has {ours or code_version()}. Install that and restart the worker."
    )


def stamps(paths: Sequence[Path]) -> list[tuple[int, ...] | None]:
    """How each file looks from here. Another file at the same path has another stamp."""

    def look(path: Path) -> tuple[int, ...] | None:
        with suppress(OSError), path.open("rb") as opened:
            return stamp(os.fstat(opened.fileno()))
        return None

    return [look(path) for path in paths]


def offsets(segments: Sequence[Segment]) -> list[int]:
    """Where each segment lies in the private file."""
    return list(accumulate((segment.tensor.nbytes for segment in segments[:-1]), initial=0))


def compute(version: str, order: bytes, prefix: Path, memory: int) -> tuple[Path, list[Digests]]:
    """Write the pickled segments, one after another, into a new file whose name starts with `prefix`."""
    private = prefix.with_suffix(f".{uuid4().hex}.private")
    try:
        with _shared_executor(version, memory) as executor:
            segments = pickle.loads(order)
            private.touch(exist_ok=False)
            placed = zip(segments, offsets(segments), strict=True)
            return private, executor.run(
                [replace(each, file=private, offset=at) for each, at in placed], lambda size: None
            )
    except BaseException:
        with suppress(OSError):
            private.unlink()
        raise


def compute_step(version: str, step: bytes, memory: int) -> bytes:
    with _shared_executor(version, memory) as executor:
        return executor.compute(pickle.loads(step))


@contextmanager
def _shared_executor(version: str, memory: int) -> Iterator[LocalExecutor]:
    """A worker's threads share one executor, so the cap holds for the process. An idle worker keeps none."""
    from distributed import get_worker

    worker = get_worker()
    # A worker may have joined since the client checked.
    if version != code_version():
        raise other_version(worker.address, code_version(), version)
    with _lock:
        if not _users[memory]:
            _executors[memory] = LocalExecutor(memory, worker.state.nthreads)
        _users[memory] += 1
    try:
        yield _executors[memory]
    except OSError as error:
        raise ConvlibError(
            f"The worker {worker.address} failed: {error}. Mend that and run again; finished work is kept."
        ) from None
    finally:
        with _lock:
            _users[memory] -= 1
            if not _users[memory]:
                _executors.pop(memory).close()
