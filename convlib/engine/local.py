"""The executor on this machine's threads. All pieces share one pool, so a one-shard model still fills every core."""

import os
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from threading import Condition, Event, Lock, Semaphore, Thread

import numpy as np
from xxhash import xxh3_64

from convlib.engine.digests import InputDigests
from convlib.engine.executor import Digests
from convlib.engine.groups import Group, group_segments, share_equal_tensors
from convlib.engine.memory import MIB, MemoryPool, step_memory, tile_budget
from convlib.engine.pages import flush
from convlib.engine.segments import Segment
from convlib.errors import BadValues, Cancelled
from convlib.steps import Computation
from convlib.tensor.base import Box, Tile, raw_bytes
from convlib.tensor.finite import check_finite
from convlib.tensor.stored import Stored

# Flushing as we go keeps the disk busy during the arithmetic, and leaves little for a stop to wait on.
FLUSH_BYTES = 48 * MIB
# Each takes a few KiB, and a file may hold 100,000 tensors.
STREAMS_AT_ONCE = 2048
EMPTY_DIGEST = xxh3_64().hexdigest()


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Order:
    """The state of one call of `run`."""

    def __init__(self, descriptors: dict[Path, int], advance: Callable[[int], None]) -> None:
        self.descriptors = descriptors
        self.advance = advance
        self.outputs: dict[Segment, str] = {}
        """The digest of each segment that is finished."""
        self.inputs = InputDigests()
        self.open_streams = 0
        self.unflushed = 0
        self.error: BaseException | None = None
        self.attention = Event()

    def digests(self, segment: Segment) -> Digests:
        tensor = segment.tensor
        output = self.outputs.get(segment, EMPTY_DIGEST)
        # A tensor that is copied as it lies has the digest of its copy.
        return Digests(
            output, (output,) if isinstance(tensor, Stored) else tuple(map(self.inputs.finish, tensor.leaves))
        )


class _Stream:
    """A group under way. Its tiles are computed in any order, and take turns to be hashed."""

    def __init__(self, group: Group, order: _Order) -> None:
        self.group, self.order = group, order
        self.tiles = iter(group.tiling)
        self.upcoming = next(self.tiles, None)
        self.taken = self.finished = 0
        self.reserved = ExitStack()
        self._hashed = 0
        self._turn = Condition()
        self._offsets = [segment.offset for segment in group.segments]
        self._hashers = [xxh3_64() for _ in group.segments]
        self._only_copies = all(isinstance(segment.tensor, Stored) for segment in group.segments)

    def reserve(self, cancelled: Event) -> None:
        """Announce the reads, so that a streamed source is fetched ahead of them."""
        scratch = self.group.segments[0].file.parent
        leaves = dict.fromkeys(leaf for segment in self.group.segments for leaf in segment.tensor.leaves)
        remote = {file for file in {leaf.file for leaf in leaves} if not file.at_hand}
        for leaf in leaves if remote else ():
            if leaf.file in remote:
                self.reserved.enter_context(leaf.file.reserve(leaf.offset, leaf.nbytes, scratch, cancelled))

    def close(self) -> None:
        self.reserved.close()
        for segment, hasher in zip(self.group.segments, self._hashers, strict=True):
            self.order.outputs[segment] = hasher.hexdigest()

    def work(self, number: int, boxes: Sequence[Box], arena: np.ndarray | None) -> int:
        """Compute and write one tile. Returns its bytes."""
        tile = Tile(arena)
        try:
            results = [
                self._compute(tile, segment, box) for segment, box in zip(self.group.segments, boxes, strict=True)
            ]
        except BaseException:
            self.skip(number)
            raise
        with self._turn:
            self._turn.wait_for(lambda: self._hashed == number)
            try:
                offsets = self._hash(tile, results)
            finally:
                self._hashed += 1
                self._turn.notify_all()
        _read_ahead(tile)
        for segment, data, offset in zip(self.group.segments, results, offsets, strict=True):
            while data:
                count = os.pwrite(self.order.descriptors[segment.file], data, offset)
                data, offset = data[count:], offset + count
        return sum(map(len, results))

    def skip(self, number: int) -> None:
        """Give up a tile's turn, so that those behind it do not wait for ever."""
        with self._turn:
            self._turn.wait_for(lambda: self._hashed == number)
            self._hashed += 1
            self._turn.notify_all()

    def _compute(self, tile: Tile, segment: Segment, box: Box) -> memoryview:
        try:
            data = raw_bytes(tile.contiguous(np.asarray(tile.evaluate(segment.tensor, box))))
            check_finite(segment.name, segment.tensor, data)
            return data
        except BadValues as error:
            raise error.about(segment.name) from None

    def _hash(self, tile: Tile, results: list[memoryview]) -> list[int]:
        for (tensor, box), values in () if self._only_copies else tile.results.items():
            if isinstance(tensor, Stored):
                self.order.inputs.offer(tensor, box, values)
        for hasher, data in zip(self._hashers, results, strict=True):
            hasher.update(data)
        offsets = self._offsets
        self._offsets = [offset + len(data) for offset, data in zip(offsets, results, strict=True)]
        return offsets


def _read_ahead(tile: Tile) -> None:
    """Have the disk fetch the next tiles while this one is written."""
    for (leaf, box), values in tile.results.items():
        if isinstance(leaf, Stored) and values.nbytes >= MIB // 2:
            first, last = leaf.span(box)
            if last - first == values.nbytes and last < leaf.nbytes:
                leaf.file.read_ahead(leaf.offset + last, min(2 * values.nbytes, leaf.nbytes - last))


class LocalExecutor:
    def __init__(self, memory: int, jobs: int | None = None) -> None:
        self.cancelled = Event()
        # One piece is computed while another is flushed and recorded.
        self.parallel = 3
        self._budget = tile_budget(memory)
        self._pool = MemoryPool(self._budget)
        self._jobs = jobs or usable_cores()
        self._cores = Semaphore(self._jobs)
        self._workers: list[Thread] = []
        self._waiting: deque[_Stream] = deque()
        self._started: deque[_Stream] = deque()
        self._changed = Condition()
        # Tiles get memory in the order that they were taken. Else one could hold what its forerunner needs.
        self._admission = Lock()
        self._closed = False

    def run(self, segments: Sequence[Segment], advance: Callable[[int], None]) -> list[Digests]:
        segments = share_equal_tensors(segments)
        with ExitStack() as opened:
            descriptors = {}
            for file in {segment.file for segment in segments}:
                descriptors[file] = os.open(file, os.O_WRONLY)
                opened.callback(os.close, descriptors[file])
            order = _Order(descriptors, advance)
            groups = group_segments(segments, self._budget)
            while streams := [_Stream(group, order) for group in islice(groups, STREAMS_AT_ONCE)]:
                self._run_streams(order, streams)
        return [order.digests(segment) for segment in segments]

    def compute(self, step: Computation) -> bytes:
        size = step_memory(step, self._budget)
        with self._cores, ExitStack() as held:
            with self._admission:
                held.enter_context(self._pool.hold(size, lend=False))
            if self.cancelled.is_set():
                raise Cancelled
            try:
                return step.result_bytes(self.cancelled)
            except BadValues as error:
                raise error.about(f"A tensor that {step.name} reads") from None

    def check(self, paths: Sequence[Path]) -> None:
        pass

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _run_streams(self, order: _Order, streams: list[_Stream]) -> None:
        with ExitStack() as reserved:
            for stream in streams:
                reserved.enter_context(stream.reserved)
                stream.reserve(self.cancelled)
            self._submit(order, streams)
            self._flush_until_done(order)
        if order.error:
            raise order.error

    def _submit(self, order: _Order, streams: list[_Stream]) -> None:
        with self._changed:
            if self._closed or self.cancelled.is_set():
                raise Cancelled
            order.open_streams = len(streams)
            self._waiting.extend(streams)
            while len(self._workers) < self._jobs:
                self._workers.append(Thread(target=self._serve, name="convlib tiles", daemon=True))
                self._workers[-1].start()
            self._changed.notify_all()

    def _flush_until_done(self, order: _Order) -> None:
        done = False
        while not done:
            try:
                if order.open_streams:
                    order.attention.wait()
                order.attention.clear()
                done, order.unflushed = not order.open_streams, 0
                for descriptor in () if order.error else order.descriptors.values():
                    flush(descriptor)
            except BaseException as error:
                # The workers must be done with the descriptors before they are closed.
                order.error = order.error or error

    def _serve(self) -> None:
        stream = None
        while self._await_work():
            with ExitStack() as held:
                with self._admission:
                    if (taken := self._take(stream)) is None:
                        continue
                    stream, number, boxes = taken
                    arena, admitted = self._admit(stream, boxes, held)
                size = 0
                try:
                    if admitted:
                        size = stream.work(number, boxes, arena)
                        stream.order.advance(size)
                    else:
                        stream.skip(number)
                except BaseException as error:
                    stream.order.error = stream.order.error or error
            self._finish(stream, size)

    def _await_work(self) -> bool:
        """False once the executor is closed."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._started or self._closed)
            return bool(self._waiting or self._started)

    def _take(self, stream: _Stream | None) -> tuple[_Stream, int, Sequence[Box]] | None:
        """A worker keeps to its stream, which reads in order and never waits for a turn. With none left, it helps."""
        with self._changed:
            while stream is None or stream.upcoming is None:
                if self._waiting:
                    self._started.append(stream := self._waiting.popleft())
                elif self._started:
                    stream = self._started[0]
                else:
                    return None
            if self.cancelled.is_set():
                stream.order.error = stream.order.error or Cancelled()
            boxes = stream.upcoming
            stream.upcoming = None if stream.order.error else next(stream.tiles, None)
            if stream.upcoming is None:
                self._started.remove(stream)
            stream.taken += 1
            return stream, stream.taken - 1, boxes

    def _admit(self, stream: _Stream, boxes: Sequence[Box], held: ExitStack) -> tuple[np.ndarray | None, bool]:
        try:
            if not stream.order.error:
                if (size := stream.group.tiling.weigh(boxes)) > self._budget:
                    raise stream.group.too_large(size)
                return held.enter_context(self._pool.hold(size)), True
        except BaseException as error:
            stream.order.error = error
        return None, False

    def _finish(self, stream: _Stream, size: int) -> None:
        order = stream.order
        with self._changed:
            stream.finished += 1
            order.unflushed += size
            if stream.upcoming is None and stream.finished == stream.taken:
                stream.close()
                order.open_streams -= 1
            if not order.open_streams or order.unflushed >= FLUSH_BYTES:
                order.attention.set()
