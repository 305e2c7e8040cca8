"""Keeping outputs out of the page cache.

The next writes then reuse the same pages, which is faster than fresh ones and evicts nobody's cache.
"""

import os


def flush(descriptor: int) -> None:
    os.fsync(descriptor)
    release(descriptor)


def release(descriptor: int) -> None:
    """Give back the file's pages. macOS has no such call."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
