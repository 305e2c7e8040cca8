"""Steps that change no value, and only steer the compiler."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from convlib.kernels.jit import step
from convlib.kernels.lanes import FLOATS, LANES, where


@intrinsic
def rolled(typing: Any, count: Any) -> Any:
    """A loop's count, hidden so that the loop is not unrolled. Copies of a long body only take longer to compile."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.asm(ir.FunctionType(cgutils.intp_t, [cgutils.intp_t]), "", "=r,0", values, side_effect=False)

    return types.intp(types.intp), lower


@intrinsic
def _fenced(typing: Any, lanes: Any) -> Any:
    """The same floats, from a source that the compiler cannot see."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.FunctionType(FLOATS.llvm, [FLOATS.llvm])
        fence = cgutils.get_or_insert_function(builder.module, kind, f"llvm.arithmetic.fence.v{LANES}f32")
        return builder.call(fence, values)

    return FLOATS(FLOATS), lower


@step
def update(array: Any, index: int, condition: Any, value: Any) -> None:
    """Store where the condition holds. Written plainly, this becomes a masked store, which is slow on AMD's CPUs."""
    array[index] = _fenced(where(condition, value, array[index]))
