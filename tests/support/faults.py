"""Builds that meet a fault at a chosen step. A step is a call that changes the disk."""

import contextlib
import errno
import os
import signal
from itertools import count
from pathlib import Path
from unittest import mock

from convlib.engine import receipts

COMMITS = [(os, name) for name in ("replace", "rename", "unlink", "fsync", "truncate", "pwrite")]
NEED_ROOM = [(os, "pwrite"), (os, "fsync"), (Path, "write_bytes"), (receipts, "draft"), (Path, "touch")]


@contextlib.contextmanager
def _before_each(calls, hook):
    def wrap(original):
        def wrapped(*arguments, **keywords):
            hook()
            return original(*arguments, **keywords)

        return wrapped

    with contextlib.ExitStack() as patches:
        for owner, name in calls:
            patches.enter_context(mock.patch.object(owner, name, wrap(getattr(owner, name))))
        yield


def killed_at(step, build):
    """Run a build in a child that SIGKILL ends at that step. Returns whether it got so far."""
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL), f"the build failed by itself, with status {status}"
        return status != 0
    steps = count()
    try:
        with _before_each(COMMITS, lambda: next(steps) >= step and os.kill(os.getpid(), signal.SIGKILL)):
            build()
        os._exit(0)
    finally:
        os._exit(1)


def disk_full_from(step):
    steps = count()

    def fail():
        if next(steps) >= step:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    return _before_each(NEED_ROOM, fail)
