"""Forks of a process that has imported torch, which takes longer than all the work on a tiny checkpoint."""

import gc
import os
import runpy
import sys
import traceback
import warnings
from collections.abc import Callable
from importlib import import_module
from multiprocessing import get_context
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NoReturn, TypeVar

from convlib.tracer.children import ChildFailed

T = TypeVar("T")
TIME_LIMIT = 300
SLOW_IMPORTS = (
    "transformers.models.llama.modeling_llama",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.auto.modeling_auto",
    "convlib.tasks.api",
)


class Failed(Exception):
    pass


def preload() -> None:
    os.environ |= {"TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    for module in SLOW_IMPORTS:
        import_module(module)
    # Otherwise each fork's first collection copies every page.
    gc.freeze()


def forked(function: Callable[..., T], *arguments: Any) -> T:
    """The result of a call in a silent fork."""
    context = get_context("fork")
    ours, theirs = context.Pipe()
    process = context.Process(target=_answer, args=(theirs, function, arguments))
    process.start()
    theirs.close()
    try:
        result = ours.recv() if ours.poll(TIME_LIMIT) else Failed("out of time")
    except EOFError:
        result = Failed("the process died")
    finally:
        process.kill()
        process.join()
    if isinstance(result, Failed):
        raise result
    return result


def _answer(parent: Connection, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    warnings.simplefilter("ignore")
    silence = os.open(os.devnull, os.O_WRONLY)
    for descriptor in (1, 2):
        os.dup2(silence, descriptor)
    try:
        parent.send(function(*arguments))
    except Failed as failure:
        parent.send(failure)
    except BaseException as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        said = " ".join(str(error).split())
        parent.send(Failed(f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}: {said:.300}"))


def forget_gguf() -> None:
    """The converter needs the `gguf` package of its own checkout."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "gguf"]:
        del sys.modules[name]


def run_child(module: str, request: bytes, time_limit: float | None = None) -> bytes:
    """convlib's `run_child`, with a fork in place of a new interpreter. The child runs the same module."""
    with TemporaryFile() as given, TemporaryFile() as answer, TemporaryFile() as complaints:
        given.write(request)
        given.seek(0)
        if (child := os.fork()) == 0:
            for descriptor, file in enumerate((given, answer, complaints)):
                os.dup2(file.fileno(), descriptor)
            _run_as_main(module)
        status = os.waitpid(child, 0)[1]
        answer.seek(0)
        complaints.seek(0)
        if status:
            raise ChildFailed(complaints.read().decode(errors="replace").strip().rpartition("\n")[2])
        return answer.read()


def _run_as_main(module: str) -> NoReturn:
    sys.stdin, sys.stdout, sys.stderr = os.fdopen(0), os.fdopen(1, "w"), os.fdopen(2, "w", buffering=1)
    try:
        forget_gguf()
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    except BaseException:
        traceback.print_exc()
    # Both children end the process themselves when they succeed.
    os._exit(1)
