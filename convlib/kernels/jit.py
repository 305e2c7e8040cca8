"""How kernels and their steps are compiled: inlined into their callers, and without fastmath."""

from collections.abc import Callable
from typing import Any

import numba


def step(function: Callable[..., Any]) -> Any:
    """A function for other steps to call. Python calls one through `native`, which also caches it."""
    return numba.njit(forceinline=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)(function)
