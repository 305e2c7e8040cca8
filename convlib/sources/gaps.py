"""Telling a file that a download has only made room for from one whose weights really are zero.

Real zeros, such as padding rows, fill whole rows. A download knows nothing of rows, and stops anywhere.
"""

import os
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from heapq import merge

from convlib.files import CHUNK, LocalFile
from convlib.tensor.stored import Stored

ZEROS = 32 << 10
PROBES = 2048
SHORTEST_ROW = 256
SLACK = 8
"""The value next to a run may begin or end with zero bytes of its own."""


def has_gap(file: LocalFile, tensors: Iterable[Stored]) -> bool:
    """Whether a hole, or a long run of zeros at one of many places, is not accounted for by the file's tensors."""
    ordered = sorted((tensor for tensor in tensors if tensor.nbytes), key=lambda tensor: tensor.offset)
    stop = 0
    for place in merge(_holes(file), _probed_zeros(file)):
        if place < stop or not ordered or place < ordered[0].offset:
            continue
        start = _run_start(file, place)
        if not _is_near_a_row(ordered, start + SLACK):
            return True
        stop = _run_stop(file, place)
        if not _is_near_a_row(ordered, stop):
            return True
        # A program that saves one tensor after another does stop between rows, and leaves all the rest empty.
        if stop == file.size and any(len(each.shape) > 1 and each.offset >= start for each in ordered):
            return True
    return False


def _holes(file: LocalFile) -> list[int]:
    """None on a file system that cannot tell. Compression and `cp` also make holes, of real zeros."""
    holes = []
    with suppress(OSError, AttributeError), file.path.open("rb", buffering=0) as opened:
        place = 0
        while (place := os.lseek(opened.fileno(), place, os.SEEK_HOLE)) < file.size:
            holes.append(place)
            place = os.lseek(opened.fileno(), place, os.SEEK_DATA)
    return holes


def _probed_zeros(file: LocalFile) -> Iterator[int]:
    for place in reversed(range(file.size - ZEROS, 0, -max(ZEROS // 2, file.size // PROBES))):
        if not any(file.read(place, 16)) and file.read(place, ZEROS) == bytes(ZEROS):
            yield place


def _run_start(file: LocalFile, place: int) -> int:
    while place:
        first = max(0, place - CHUNK)
        if before := file.read(first, place - first).rstrip(b"\0"):
            return first + len(before)
        place = first
    return 0


def _run_stop(file: LocalFile, place: int) -> int:
    for first in range(place, file.size, CHUNK):
        last = min(first + CHUNK, file.size)
        if after := file.read(first, last - first).lstrip(b"\0"):
            return last - len(after)
    return file.size


def _is_near_a_row(ordered: Sequence[Stored], place: int) -> bool:
    """Whether a row starts or a tensor ends at the place, or just before it."""
    tensor = ordered[max(0, bisect_right(ordered, place, key=lambda each: each.offset) - 1)]
    row = min((stride for stride in tensor.strides if stride >= SHORTEST_ROW), default=tensor.nbytes)
    within = place - tensor.offset
    return within >= tensor.nbytes or within % row <= SLACK
