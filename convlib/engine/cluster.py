"""The executor on an existing Dask cluster that shares a file system with this machine.

A worker writes only a private file of its own. The client moves those bytes into the staged file and checks their
digests, so no two hosts write one file, and a stale worker can reach nothing that gets published.
"""

import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any
from uuid import uuid4

from convlib.engine import worker
from convlib.engine.executor import Digests
from convlib.engine.groups import group_segments
from convlib.engine.local import LocalExecutor
from convlib.engine.memory import step_memory, tile_budget
from convlib.engine.segments import Segment
from convlib.errors import Cancelled, ConvlibError
from convlib.files import LocalFile
from convlib.steps import Computation
from convlib.tensor.stored import Stored

CONNECT_SECONDS = 3
WORKER_SECONDS = 10
MOST_PIECES = 64
SMALLEST_BATCH = 8 << 20
LARGEST_BATCH = 64 << 20
"""In weights. A smaller batch costs more to send than to compute, and a larger one is much to lose with a worker."""


class ClusterExecutor:
    def __init__(self, address: str, memory: int) -> None:
        try:
            from distributed import Client
        except ImportError:
            raise ConvlibError("`scheduler` needs Dask. In convlib's folder, run: pip install '.[cluster]'") from None
        # Every fault reaches the user as one line of ours. Dask would log it again, with a traceback.
        for name in ("distributed", "distributed.client"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
        self._address, self._memory = address, memory
        self._local = LocalExecutor(memory)
        self.cancelled = self._local.cancelled
        try:
            self._client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False, name="convlib")
        except Exception:
            raise ConvlibError(
                f"No Dask scheduler answers at {address}. Start one with `dask scheduler`, or leave out `scheduler`."
            ) from None
        try:
            self._client.wait_for_workers(1, timeout=WORKER_SECONDS)
            self._threads = sum(self._client.nthreads().values())
        except OSError:
            self.close()
            raise ConvlibError(f"{address} has no workers. Start some with `dask worker {address}`.") from None
        # A small piece is one batch, so each thread needs a piece in work and another on its way.
        self.parallel = min(2 * self._threads + 2, MOST_PIECES)

    def check(self, paths: Sequence[Path]) -> None:
        """Refuse workers that run other code, or do not see these very files."""
        with self._one_line():
            try:
                self._client.run_on_scheduler(worker.code_version)
            except ImportError:
                raise ConvlibError(f"The scheduler {self._address} lacks convlib. Install it there too.") from None
            for address, version in self._client.run(worker.code_version, on_error="return").items():
                if version != worker.code_version():
                    raise worker.other_version(address, version if isinstance(version, str) else None)
            ours = worker.stamps(paths)
            for address, theirs in self._client.run(worker.stamps, paths).items():
                if unseen := [path for path, our, their in zip(paths, ours, theirs, strict=True) if our != their]:
                    raise ConvlibError(
                        f"The worker {address} does not see {unseen[0]} as this machine does. "
                        "Keep source and output on a file system that every worker mounts at the same path."
                    )

    def run(self, segments: Sequence[Segment], advance: Callable[[int], None]) -> list[Digests]:
        if not segments:
            return []
        prefix = segments[0].file.with_name(uuid4().hex)
        futures: dict[Any, list[Segment]] = {}
        try:
            with self._one_line():
                for batch in self._batches([segment for segment in segments if _worth_sending(segment)]):
                    futures[self._submit(batch, prefix)] = batch
            here = [segment for segment in segments if not _worth_sending(segment)]
            outcomes = dict(zip(map(id, here), self._local.run(here, advance), strict=True))
            for future in self._as_finished(list(futures)):
                with self._one_line():
                    private, written = future.result()
                self._move(private, futures[future], written, advance)
                outcomes |= zip(map(id, futures[future]), written, strict=True)
            return [outcomes[id(segment)] for segment in segments]
        finally:
            for future in futures:
                future.release()
            for leftover in prefix.parent.glob(f"{prefix.name}.*"):
                leftover.unlink(missing_ok=True)

    def compute(self, step: Computation) -> bytes:
        step_memory(step, tile_budget(self._memory))
        self.check([path for file in {leaf.file for leaf in step.leaves} if (path := file.local_path)])
        with self._one_line():
            future = self._call(worker.compute_step, _pickled(step))
        try:
            (finished,) = self._as_finished([future])
            with self._one_line():
                return finished.result()
        finally:
            future.release()

    def close(self) -> None:
        self._local.close()
        self._client.close()

    def _batches(self, segments: Sequence[Segment]) -> Iterator[list[Segment]]:
        """Enough batches for one piece to fill the cluster. Segments that share a read stay together."""
        groups = list(group_segments(segments, tile_budget(self._memory)))
        sizes = [max(segment.tensor.work for segment in group.segments) for group in groups]
        limit = min(LARGEST_BATCH, max(SMALLEST_BATCH, sum(sizes) // (4 * self._threads)))
        batch: list[Segment] = []
        used = 0
        for group, size in zip(groups, sizes, strict=True):
            if batch and used + size > limit:
                yield batch
                batch, used = [], 0
            batch += group.segments
            used += size
        yield from [batch] if batch else []

    def _submit(self, batch: list[Segment], prefix: Path) -> Any:
        # As bytes, so that the worker compares versions before it unpickles, and is not told the staged files.
        order = _pickled([replace(segment, file=prefix) for segment in batch])
        return self._call(worker.compute, order, prefix)

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        key = f"convlib-{uuid4().hex}"
        return self._client.submit(function, worker.code_version(), *arguments, self._memory, key=key)

    def _as_finished(self, futures: Sequence[Any]) -> Iterator[Any]:
        finished: SimpleQueue[Any] = SimpleQueue()
        for future in futures:
            future.add_done_callback(finished.put)
        remaining = len(futures)
        while remaining:
            if self.cancelled.is_set():
                raise Cancelled
            try:
                future = finished.get(timeout=0.1)
            except Empty:
                if self._client.status != "running":
                    raise self._lost() from None
            else:
                remaining -= 1
                yield future

    def _move(
        self, private: Path, batch: Sequence[Segment], written: Sequence[Digests], advance: Callable[[int], None]
    ) -> None:
        # Opening makes a network file system look afresh.
        os.close(os.open(private, os.O_RDONLY))
        file = LocalFile.open(private)
        copies = [
            replace(segment, tensor=Stored((segment.tensor.nbytes,), "U8", file, offset, segment.name))
            for segment, offset in zip(batch, worker.offsets(batch), strict=True)
        ]
        for segment, sent, moved in zip(batch, written, self._local.run(copies, advance), strict=True):
            if moved.output != sent.output:
                raise ConvlibError(f"{segment.name} changed on its way from a worker. Check the shared file system.")
        private.unlink()

    @contextmanager
    def _one_line(self) -> Iterator[None]:
        from concurrent.futures import CancelledError

        from distributed import KilledWorker
        from distributed.client import ClosedClientError
        from distributed.comm import CommClosedError

        try:
            yield
        except KilledWorker:
            raise ConvlibError(
                "One worker after another died on the same tensors. Give them a --memory-limit above `memory`."
            ) from None
        except (CancelledError, ClosedClientError, CommClosedError):
            raise self._lost() from None

    def _lost(self) -> ConvlibError:
        return ConvlibError(f"The scheduler {self._address} was lost. Run again; finished work is kept.")


def _pickled(work: object) -> bytes:
    import cloudpickle

    # A target that was named by its file is installed on no worker, so its classes travel with the work.
    for name, module in list(sys.modules.items()):
        if name.startswith("convlib_plugin_"):
            cloudpickle.register_pickle_by_value(module)
    return cloudpickle.dumps(work)


def _worth_sending(segment: Segment) -> bool:
    """Headers and plain copies of local bytes would only cross the network twice."""
    tensor = segment.tensor
    is_local_copy = isinstance(tensor, Stored) and tensor.file.at_hand
    return bool(tensor.size and tensor.leaves) and not is_local_copy
