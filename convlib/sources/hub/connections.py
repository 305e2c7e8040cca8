"""The threads that fetch, first come first served. They are daemons, so that a stop never waits for the network."""

from collections.abc import Callable
from concurrent.futures import Future, wait
from queue import SimpleQueue
from threading import Event, Lock, Thread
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


def settle(future: Future[T], job: Callable[[], T]) -> None:
    """Do the job, unless it was cancelled, and give the future its outcome."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)


def result(future: Future[T], cancelled: Event) -> T:
    while not cancelled.is_set():
        if future.done() or wait([future], timeout=0.05).done:
            return future.result()
    raise Cancelled


def _serve() -> None:
    while True:
        settle(*_jobs.get())
