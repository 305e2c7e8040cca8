"""Keeping outputs out of the page cache.

The next writes then reuse the same pages, which is faster than fresh ones and evicts nobody's cache.
"""

import os


def flush(descriptor: int) -> None:
    os.fsync(descriptor)
    release(descriptor)


def release(descriptor: int, length: int = 0) -> None:
    """Give back the pages of the file's start, or of all of it. macOS has no such call."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, 0, length, os.POSIX_FADV_DONTNEED)
