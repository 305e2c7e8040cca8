"""Converting between BF16, F16 and F32."""

from math import inf
from typing import Any

from convlib.kernels.floats import load, rounded, store
from convlib.kernels.jit import step


@step
def cast(target: Any, source: Any) -> bool:
    """Fill one flat array from another, and tell whether a finite value became infinite."""
    overflowed = False
    for index in range(len(source)):
        value = load(source, index)
        store(target, index, value)
        overflowed |= (abs(rounded(value, target)) == inf) & (abs(value) != inf)
    return overflowed
