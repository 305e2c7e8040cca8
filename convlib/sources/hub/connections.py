"""The threads that fetch, first come first served. They are daemons, so that a stop never waits for the network."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from queue import SimpleQueue
from threading import Event, Lock, Thread, current_thread
from typing import Any, TypeVar

from convlib.errors import Cancelled

CONNECTIONS = 12
BLOCK = 4 << 20
"""The most that one request asks for."""
T = TypeVar("T")

_jobs: SimpleQueue[Any] = SimpleQueue()
_threads: list[Thread] = []
_lock = Lock()


def submit(job: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()
    _jobs.put((future, job))
    with _lock:
        # A forked child inherits the list, and none of the threads.
        _threads[:] = filter(Thread.is_alive, _threads)
        if len(_threads) < CONNECTIONS:
            _threads.append(Thread(target=_serve, name="convlib fetch", daemon=True))
            _threads[-1].start()
    return future


def run_all(jobs: Sequence[Callable[[], T]]) -> list[T]:
    """The jobs' results. They run side by side, unless the caller is itself a job and would wait for its own thread."""
    if len(jobs) == 1 or current_thread() in _threads:
        return [job() for job in jobs]
    futures = [submit(job) for job in jobs]
    try:
        return [future.result() for future in futures]
    finally:
        for future in futures:
            future.cancel()


def result(future: Future[T], cancelled: Event) -> T:
    while not cancelled.is_set():
        if future.done() or wait([future], timeout=0.05).done:
            return future.result()
    raise Cancelled


def _serve() -> None:
    while True:
        _settle(*_jobs.get())


def _settle(future: Future[T], job: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)
