"""Compiling kernels in a process of their own.

Numba never gives back the 15 MB or so that a kernel takes to compile, so the first run of many types would pass its
cap on memory. The process is replaced after a few kernels, and ends when its input closes.
"""

import atexit
import os
import pickle
import subprocess
import sys
import traceback
from typing import Any

KERNELS_PER_PROCESS = 6


class Compiler:
    """Callers take turns."""

    def __init__(self) -> None:
        self._process: Any = None
        self._compiled = 0

    def compile(self, name: str, *details: object) -> bytes:
        """`machine_code.compile_kernel`, in the other process."""
        path = [os.path.abspath(folder) for folder in sys.path]
        self._process = self._process or _start(path)
        try:
            pickle.dump((path, name, *details), self._process.stdin)
            self._process.stdin.flush()
            code, failure = pickle.load(self._process.stdout)
        except BaseException as error:
            self.stop()
            if isinstance(error, EOFError | BrokenPipeError):
                raise RuntimeError(f"The process that compiled {name} died, perhaps for lack of memory") from None
            raise
        self._compiled += 1
        if self._compiled == KERNELS_PER_PROCESS:
            self.stop()
        if failure:
            raise RuntimeError(f"{name} cannot be compiled:\n{failure}")
        return code

    def stop(self) -> None:
        process, self._process, self._compiled = self._process, None, 0
        if process:
            process.kill()
            process.communicate()


COMPILER = Compiler()
atexit.register(COMPILER.stop)


def _start(path: list[str]) -> Any:
    # Not in the current folder, which may be deleted or hold a model's code. Its own session keeps Ctrl-C away.
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(path)},
        cwd=os.sep,
        start_new_session=True,
    )


def _serve() -> None:
    replies, sys.stdout = sys.stdout.buffer, sys.stderr
    requests: Any = sys.stdin.buffer
    while requests.peek(1):
        sys.path[:], *request = pickle.load(requests)
        try:
            from convlib.kernels.machine_code import compile_kernel

            reply = compile_kernel(*request), ""
        except Exception:
            reply = b"", traceback.format_exc()
        pickle.dump(reply, replies)
        replies.flush()
    # Tearing Numba down takes time, and there is nothing to save.
    os._exit(0)


if __name__ == "__main__":
    _serve()
