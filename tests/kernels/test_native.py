import contextlib
import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest

from convlib.kernels.compiler import COMPILER, KERNELS_PER_PROCESS
from convlib.kernels.native import native

KERNELS = """
import os
import numpy as np
from convlib.kernels.jit import step
from probe.steps import combine

def filler(offset):
    @step
    def fill(target, source, factor, count, extra):
        for row in range(count):
            for column in range(source.shape[1]):
                target[row, column] = combine(source[row, column], factor) + offset + (0 if extra is None else extra[0])
        return source.size
    return fill

@step
def raises(count):
    if count > 1:
        raise ValueError("too many")

@step
def allocates(count):
    return int(np.ones(count).sum())

def process_id(_):
    number = os.getpid()
    return step(lambda: number)

def dies(_):
    os._exit(1)
"""
STEPS = "from convlib.kernels.jit import step\n\n@step\ndef combine(value, factor):\n    return value * factor\n"
# Eight threads ask at once. It prints what they got, and whether that took a compiler.
PROGRAM = """
    import sys
    from concurrent.futures import ThreadPoolExecutor
    import numpy as np
    from convlib.kernels.native import native

    def call(_):
        target = np.zeros((1, 1))
        native("probe.kernels:filler", 1)(target, np.full((1, 1), 3.0), 2.0, 1, None)
        return target.item()

    print(set(ThreadPoolExecutor(8).map(call, range(8))), "convlib.kernels.compiler" in sys.modules)
    assert "numba" not in sys.modules
"""


def write_probe(folder):
    (folder / "probe").mkdir()
    for name, text in {"__init__": "", "kernels": KERNELS, "steps": STEPS}.items():
        (folder / "probe" / f"{name}.py").write_text(text)


def run_probe(folder, **variables):
    environment = os.environ | {"CONVLIB_CACHE": str(folder / "cache"), "PYTHONDONTWRITEBYTECODE": "1"} | variables
    command = [sys.executable, "-c", textwrap.dedent(PROGRAM)]
    return subprocess.check_output(command, cwd=folder, env=environment, text=True).strip()


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("native")
    write_probe(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield


def test_arguments_arrive_with_their_types_and_strides(probe):
    source = np.arange(24, dtype=np.int32).reshape(4, 6)[::-1, ::2]
    target = np.zeros((4, 3), np.float32)
    assert native("probe.kernels:filler", 10)(target, source, 0.5, 3, np.array([100], np.uint8)) == 12
    assert (target[:3] == source[:3] * 0.5 + 110).all() and not target[3].any()


def test_an_exception_is_not_lost(probe):
    assert native("probe.kernels:raises")(1) == 0
    with pytest.raises(RuntimeError, match="raised an exception"):
        native("probe.kernels:raises")(2)


def test_a_kernel_that_needs_numbas_runtime_is_refused(probe):
    with pytest.raises(RuntimeError, match="needs Numba's runtime"):
        native("probe.kernels:allocates")(3)


def test_no_process_compiles_more_than_a_few_kernels(probe, tmp_path, monkeypatch):
    monkeypatch.setenv("CONVLIB_CACHE", str(tmp_path))
    compilers = {native("probe.kernels:process_id", number)() for number in range(KERNELS_PER_PROCESS + 1)}
    assert len(compilers) == 2 and os.getpid() not in compilers


def test_a_compiler_that_dies_is_named_and_replaced(probe, tmp_path, monkeypatch):
    monkeypatch.setenv("CONVLIB_CACHE", str(tmp_path))
    with pytest.raises(RuntimeError, match="kernels:dies died"):
        native("probe.kernels:dies", 0)()
    assert native("probe.kernels:filler", 2)(np.zeros((1, 1)), np.ones((1, 1)), 1.0, 1, None) == 1


def test_the_compiler_outlives_the_folder_that_it_was_started_in(probe, tmp_path, monkeypatch):
    monkeypatch.setenv("CONVLIB_CACHE", str(tmp_path))
    COMPILER.stop()
    (tmp_path / "gone").mkdir()
    with contextlib.chdir(tmp_path / "gone"):
        first = native("probe.kernels:process_id", -1)()
    (tmp_path / "gone").rmdir()
    assert native("probe.kernels:process_id", -2)() == first


def test_later_processes_compile_nothing_until_the_cache_or_a_source_changes(tmp_path):
    write_probe(tmp_path)
    assert [run_probe(tmp_path), run_probe(tmp_path)] == ["{7.0} True", "{7.0} False"]
    (entry,) = (tmp_path / "cache" / "kernels").iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert run_probe(tmp_path) == "{7.0} True"
    (tmp_path / "probe" / "steps.py").write_text(STEPS.replace("*", "+"))
    assert run_probe(tmp_path) == "{6.0} True"


def test_code_for_another_cpu_is_cached_apart(tmp_path):
    write_probe(tmp_path)
    runs = [run_probe(tmp_path, NUMBA_CPU_NAME="generic"), run_probe(tmp_path)]
    assert runs == ["{7.0} True", "{7.0} True"]
    assert len({entry.read_bytes() for entry in (tmp_path / "cache" / "kernels").iterdir()}) == 2
