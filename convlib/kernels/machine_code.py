"""Compiling a kernel to an object file that needs neither Numba nor Python, for `native` to cache and load.

Its one entry takes a frame of 64-bit words: a number for each scalar, and address, shape and strides for each array.
"""

import ctypes
from collections.abc import Iterator, Sequence
from functools import reduce
from importlib import import_module
from itertools import count
from typing import Any

import numba
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload

from convlib.kernels.native import ENTRY, RAISED, ArgumentType, target_machine

_SCALARS = {"int": types.int64, "float": types.float64, "none": types.none}
_CARRIERS = {"bfloat16": types.uint16, "float16": types.int16}
# Numba calls this when an array that it allocated dies. The arrays here are all borrowed.
_NO_OWNERS = "define void @NRT_MemInfo_call_dtor(ptr %owner) { unreachable }"


def compile_kernel(name: str, constants: Sequence[object], kinds: Sequence[ArgumentType]) -> bytes:
    """The object file of a kernel that is named as for `native`."""
    home, _, attribute = name.partition(":")
    function, machine = getattr(import_module(home), attribute), target_machine()
    kernel = function(*constants) if constants else function
    unpack = _unpacker([_numba_type(kind) for kind in kinds])

    def enter(frame: Any) -> int:
        # Left uncaught, an exception would bring in Python's own error reporting.
        try:
            return _status(kernel(*unpack(frame)))
        except Exception:
            return RAISED

    compiled = numba.cfunc(types.int64(types.CPointer(types.int64)), error_model="numpy")(enter)
    module = binding.parse_assembly(compiled.inspect_llvm())
    module.link_in(binding.parse_assembly(_NO_OWNERS))
    module.get_function(compiled.native_name).name = ENTRY
    _drop_unused(module, machine)
    process = ctypes.CDLL(None)
    needed = (symbol.name for symbol in (*module.functions, *module.global_variables) if symbol.is_declaration)
    if missing := [name for name in needed if not name.startswith("llvm.") and not hasattr(process, name)]:
        raise TypeError(f"{kernel.__name__} needs Numba's runtime ({', '.join(missing)}), so it cannot be native")
    return machine.emit_object(module)


def _drop_unused(module: Any, machine: Any) -> None:
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name != ENTRY:
            symbol.linkage = "internal"
    passes = binding.create_new_module_pass_manager()
    passes.add_ipsccp_pass()
    passes.add_simplify_cfg_pass()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))


def _status(result: Any) -> int:
    """A kernel's result as an integer, in compiled code."""
    raise NotImplementedError


@overload(_status, inline="always")
def _typed_status(result: Any) -> Any:
    def zero(result: Any) -> int:
        return 0

    def same(result: Any) -> int:
        return result

    return zero if result == types.none else same


def _numba_type(kind: ArgumentType) -> Any:
    if isinstance(kind, str):
        return _SCALARS[kind]
    dtype, axes, in_order = kind
    return types.Array(_CARRIERS.get(dtype.name) or numba.from_dtype(dtype), axes, "C" if in_order else "A")


def _unpacker(kinds: list[Any]) -> Any:
    """An intrinsic that turns a frame into a tuple of arguments."""
    arguments = types.Tuple(kinds)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        words = (builder.load(builder.gep(values[0], [cgutils.intp_t(index)])) for index in count())
        return context.make_tuple(builder, arguments, [_argument(context, builder, kind, words) for kind in kinds])

    return intrinsic(lambda typing, frame: (arguments(frame), lower))


def _argument(context: Any, builder: Any, kind: Any, words: Iterator[ir.Value]) -> Any:
    if kind == types.none:
        return context.get_dummy_value()
    if not isinstance(kind, types.Array):
        return builder.bitcast(next(words), context.get_value_type(kind))
    array = context.make_array(kind)(context, builder)
    array.data = builder.inttoptr(next(words), array.data.type)
    shape, strides = ([next(words) for _ in range(kind.ndim)] for _ in range(2))
    array.shape = cgutils.pack_array(builder, shape, cgutils.intp_t)
    array.strides = cgutils.pack_array(builder, strides, cgutils.intp_t)
    array.nitems = reduce(builder.mul, shape, cgutils.intp_t(1))
    array.itemsize = cgutils.intp_t(context.get_abi_sizeof(context.get_data_type(kind.dtype)))
    return array._getvalue()
