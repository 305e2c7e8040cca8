"""The work that doit's threads do: pieces, Steps and digests. Once it is closed, nothing writes any more."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from threading import Condition, Lock, Semaphore

from convlib.engine.executor import Executor
from convlib.engine.pages import release
from convlib.engine.pieces import Piece, build_pieces
from convlib.engine.staleness import OutputFile
from convlib.errors import Cancelled
from convlib.files import LocalFile
from convlib.steps import Computation, Step
from convlib.steps.digest import Sha256
from convlib.tensor.stored import file_bytes


class Workers:
    def __init__(self, executor: Executor) -> None:
        self.executor = executor
        self._room = Semaphore(executor.parallel)
        self._locks: dict[object, Lock] = {}
        self._busy = 0
        self._idle = Condition()

    def build(self, batch: Sequence[Piece], advance: Callable[[int], None]) -> None:
        """Each piece of a batch has a task. The first to get here builds all whose inputs are there."""
        with self.working(), self._lock(batch[0]):
            if pending := [piece for piece in batch if piece.pending and piece.can_be_built]:
                with self._room:
                    self._check()
                    build_pieces(pending, self.executor, advance)

    def run(self, step: Step) -> None:
        with self.working():
            if not isinstance(step, Computation):
                step.run(self.executor.cancelled)
                return
            # Variants may each plan an equal Step. The second then finds the result of the first.
            with self._lock(step.file.identity or step):
                if step.reason():
                    step.file.keep(self.executor.compute(step))

    def take_sha256(self, file: OutputFile) -> None:
        with self.working(), self._room:
            file.sha256 = self.executor.compute(Sha256(file_bytes(LocalFile.open(file.location)))).decode()
            descriptor = os.open(file.location, os.O_RDONLY)
            release(descriptor)
            os.close(descriptor)

    @contextmanager
    def working(self) -> Iterator[None]:
        with self._idle:
            self._check()
            self._busy += 1
        try:
            yield
        finally:
            with self._idle:
                self._busy -= 1
                self._idle.notify_all()

    def stop(self) -> None:
        self.executor.cancelled.set()

    def close(self) -> None:
        self.stop()
        with self._idle:
            self._idle.wait_for(lambda: not self._busy)
        self.executor.close()

    def _lock(self, key: object) -> Lock:
        return self._locks.setdefault(key, Lock())

    def _check(self) -> None:
        if self.executor.cancelled.is_set():
            raise Cancelled
