"""The buffer of a streamed source: the tensors being converted, and a bounded run of those that come next.

A reserved range is fetched once, however it is read: a transposed tensor is crossed once for each tile, which no
buffer in memory could hold. The buffer is a file with no name, so even a kill leaves nothing. Its slots are reused.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from threading import Event, RLock

from convlib.errors import ConvlibError
from convlib.sources.hub.connections import BLOCK, result, submit
from convlib.sources.hub.repository import Remote
from convlib.sources.hub.transport import fetch

AHEAD = 64
"""No further range is started while this many blocks wait for their first read."""


@dataclass(eq=False)
class _Range:
    remote: Remote
    start: int
    stop: int
    scratch: Path
    cancelled: Event
    holders: int = 0
    blocks: list[tuple[int, Future[None]]] = field(default_factory=list)
    """Each block's slot, and its arrival there."""


class Spool:
    def __init__(self) -> None:
        self._lock = RLock()
        # All in the order of their reservation, which is about the order of their reads.
        self._ranges: dict[tuple[str, int, int, Event], _Range] = {}
        self._unstarted: dict[_Range, None] = {}
        self._unread: set[_Range] = set()
        self._descriptor = -1
        self._slots = 0
        self._free: list[int] = []

    @contextmanager
    def reserve(self, remote: Remote, offset: int, size: int, scratch: Path, cancelled: Event) -> Iterator[None]:
        key = remote.digest, offset, size, cancelled
        with self._lock:
            if key not in self._ranges:
                self._ranges[key] = _Range(remote, offset, offset + size, scratch, cancelled)
                self._unstarted[self._ranges[key]] = None
            reserved = self._ranges[key]
            reserved.holders += 1
        try:
            self._read_ahead()
            yield
        finally:
            with self._lock:
                reserved.holders -= 1
                if not reserved.holders:
                    self._drop(self._ranges.pop(key))

    def read_into(self, remote: Remote, offset: int, buffer: memoryview) -> bool:
        """Fill the buffer, if it lies within a reserved range."""
        with self._lock:
            around = (held for held in self._ranges.values() if held.start <= offset <= held.stop - len(buffer))
            reserved = next((held for held in around if held.remote.digest == remote.digest), None)
            if reserved is None:
                return False
        # Held during the read, so that its slots cannot pass to another range.
        with self.reserve(remote, reserved.start, reserved.stop - reserved.start, reserved.scratch, reserved.cancelled):
            self._copy_out(self._begin_reading(reserved), offset, buffer)
        return True

    def _begin_reading(self, wanted: _Range) -> _Range:
        with self._lock:
            reserved = self._ranges[wanted.remote.digest, wanted.start, wanted.stop - wanted.start, wanted.cancelled]
            if reserved in self._unstarted:
                self._start(reserved)
            self._unread.discard(reserved)
            self._read_ahead()
            return reserved

    def _copy_out(self, reserved: _Range, offset: int, buffer: memoryview) -> None:
        while buffer:
            index, within = divmod(offset - reserved.start, BLOCK)
            slot, arrival = reserved.blocks[index]
            result(arrival, reserved.cancelled)
            count = os.preadv(self._descriptor, [buffer[: BLOCK - within]], slot * BLOCK + within)
            buffer, offset = buffer[count:], offset + count

    def _read_ahead(self) -> None:
        with self._lock:
            while self._unstarted and sum(len(waiting.blocks) for waiting in self._unread) < AHEAD:
                self._start(next(iter(self._unstarted)))

    def _start(self, reserved: _Range) -> None:
        for offset in range(reserved.start, reserved.stop, BLOCK):
            slot = self._take_slot(reserved.scratch)
            reserved.blocks.append((slot, submit(partial(self._fill, reserved, offset, slot))))
        del self._unstarted[reserved]
        self._unread.add(reserved)

    def _fill(self, reserved: _Range, offset: int, slot: int) -> None:
        def put(at: int, chunk: bytes) -> None:
            while chunk:
                count = os.pwrite(self._descriptor, chunk, slot * BLOCK + at)
                at, chunk = at + count, chunk[count:]

        try:
            fetch(reserved.remote, offset, min(BLOCK, reserved.stop - offset), put)
        except OSError as error:
            raise ConvlibError(
                f"{reserved.remote} cannot be buffered in {reserved.scratch}: {error.strerror}. "
                "Make room and run again; finished work is kept."
            ) from None

    def _drop(self, reserved: _Range) -> None:
        self._unstarted.pop(reserved, None)
        self._unread.discard(reserved)
        for slot, arrival in reserved.blocks:
            arrival.cancel()
            # A fetch under way still owns its slot.
            arrival.add_done_callback(partial(self._return_slot, slot))

    def _take_slot(self, scratch: Path) -> int:
        if not self._slots:
            with tempfile.TemporaryFile(dir=scratch) as file:
                self._descriptor = os.dup(file.fileno())
        if self._free:
            return self._free.pop()
        self._slots += 1
        return self._slots - 1

    def _return_slot(self, slot: int, _: Future[None]) -> None:
        with self._lock:
            self._free.append(slot)
            if len(self._free) == self._slots:
                os.close(self._descriptor)
                self._descriptor, self._slots, self._free = -1, 0, []


SPOOL = Spool()
