"""Calling a kernel without importing Numba, whose import and first call cost most of a second and 100 MB.

The first call with each set of argument types compiles the kernel to self-contained machine code, which goes into
the cache. Every process hands that code to LLVM's loader. Kernels run without the GIL.
"""

import ctypes
import os
import struct
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
from xxhash import xxh3_128_hexdigest

from convlib.cache import remembered

WORTH_A_KERNEL = 1 << 16
"""With fewer elements than this, NumPy is done before a kernel is loaded."""

ENTRY = "convlib_entry"
RAISED = -(1 << 63)
"""What the entry returns when the kernel raised an exception."""

ArgumentType = str | tuple[np.dtype, int, bool]
"""Of an argument: "int", "float" or "none", or an array's dtype, its axes, and whether it is in C order."""

_LOADING = Lock()


class Native:
    """A kernel, named as "module:function". With constants, that function takes them and returns the kernel.

    It is a `step` that takes arrays, integers, floats or None, and returns an integer, a truth value or nothing.
    It cannot allocate arrays or reshape them: scratch space is on the stack, or an argument.
    """

    def __init__(self, name: str, *constants: int | str | None) -> None:
        self._name = name
        self._constants = constants
        self._entries: dict[tuple[ArgumentType, ...], Callable[[bytes], int]] = {}

    def __call__(self, *arguments: np.ndarray | float | None) -> int:
        kinds: list[ArgumentType] = []
        frame: list[int] = []
        for argument in arguments:
            if isinstance(argument, np.ndarray):
                kinds.append((argument.dtype, argument.ndim, argument.flags.c_contiguous))
                frame += (argument.ctypes.data, *argument.shape, *argument.strides)
            elif argument is None:
                kinds.append("none")
            elif isinstance(argument, float | np.floating):
                kinds.append("float")
                frame += struct.unpack("q", struct.pack("d", argument))
            else:
                kinds.append("int")
                frame.append(argument)
        entry = self._entries.get(tuple(kinds)) or self._load(tuple(kinds))
        result = entry(struct.pack(f"{len(frame)}q", *frame))
        if result == RAISED:
            raise RuntimeError(f"{self._name} raised an exception")
        return result

    def _load(self, kinds: tuple[ArgumentType, ...]) -> Callable[[bytes], int]:
        with _LOADING:
            if kinds not in self._entries:
                sources = _source_digest(self._name.partition(":")[0])
                key = (self._name, self._constants, kinds, sources, _host())
                self._entries[kinds] = _link(remembered("kernels", key, lambda: self._compile(kinds)))
            return self._entries[kinds]

    def _compile(self, kinds: tuple[ArgumentType, ...]) -> bytes:
        from convlib.kernels.compiler import COMPILER

        return COMPILER.compile(self._name, self._constants, kinds)


@cache
def native(name: str, *constants: int | str | None) -> Native:
    """The one Native for a name and constants. Nothing is imported or loaded until it is called."""
    return Native(name, *constants)


@cache
def _source_digest(module: str) -> str:
    """Covers the steps that a kernel may inline: those in its own folder, and the shared ones in this."""
    spec: Any = find_spec(module)
    paths = {*Path(spec.origin).parent.glob("*.py"), *Path(__file__).parent.glob("*.py")}
    return xxh3_128_hexdigest(b"".join(path.read_bytes() for path in sorted(paths)))


@cache
def _host() -> tuple[str, str, str, tuple[int, ...]]:
    """What code is compiled for. Numba's own two variables choose another CPU than this one, as they do for Numba."""
    from llvmlite import binding

    cpu = os.environ.get("NUMBA_CPU_NAME", binding.get_host_cpu_name())
    usual_features = "" if cpu == "generic" else binding.get_host_cpu_features().flatten()
    features = os.environ.get("NUMBA_CPU_FEATURES", usual_features)
    return binding.get_process_triple(), cpu, features, binding.llvm_version_info


def target_machine() -> Any:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    triple, cpu, features, _ = _host()
    # The models of relocation and addressing that Numba gives its own loader.
    relocation = "static" if triple.startswith("x86") else "default"
    target = binding.Target.from_triple(triple)
    return target.create_target_machine(cpu, features, opt=3, reloc=relocation, codemodel="jitdefault", jit=True)


def _link(code: bytes) -> Any:
    from llvmlite import binding

    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), target_machine())
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    entry: Any = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)(engine.get_function_address(ENTRY))
    # The engine owns the memory that the code runs from.
    entry.engine = engine
    return entry
