"""How kernels are compiled: without the GIL, without fastmath, and cached outside site-packages."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from threading import Lock
from typing import Any

import numba
from xxhash import xxh3_64_hexdigest

from convlib.cache import cache_folder

_CONFIG_LOCK = Lock()


@cache
def _compiled_folder(sources: Path) -> Path:
    # Numba notices edits to a kernel's own file alone, not to the steps that it inlines from its neighbours.
    paths = sorted({*sources.glob("*.py"), Path(__file__), *Path(__file__).parent.glob("floats.py")})
    return cache_folder() / "kernels" / xxh3_64_hexdigest(b"".join(path.read_bytes() for path in paths))


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a loop that Python calls. A closure is cached for each set of captured numbers and strings."""
    folder = _compiled_folder(Path(function.__code__.co_filename).parent)
    with _CONFIG_LOCK:
        # The folder is read at decoration, so the host program's own kernels keep theirs.
        previous, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
        try:
            return numba.njit(nogil=True, cache=True, error_model="numpy")(function)
        finally:
            numba.config.CACHE_DIR = previous


def step(function: Callable[..., Any]) -> Any:
    """Compile a small step that kernels inline."""
    return numba.njit(forceinline=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)(function)
