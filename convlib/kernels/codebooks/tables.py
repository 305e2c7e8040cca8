"""What the search derives from gguf-py's grids. Distances are whole numbers, so every machine gets the same tables.

The levels of a grid are numbered from the lowest, and these digits divide the space of points into cells. The search
looks for a point's entry only among the candidates of its cell.
"""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from convlib.cache import remembered
from convlib.kernels.codebooks.layouts import INDEX_BIT

CANDIDATES = 16
_CACHE_LINE = 64
_CELLS_AT_ONCE = 256
# Distances are measured in these parts of a digit.
_FINENESS = 16


class Grid(NamedTuple):
    """The digit n stands for the level `lowest + n * step`, but the last digit stands for `highest`."""

    lowest: float
    step: float
    highest: float
    typical: float
    """The root mean square of all entries."""
    candidates: np.ndarray
    """For each cell, the words of the entries nearest to it, nearest first."""


@cache
def read_grid(type: str) -> Grid:
    key = (type, Path(__file__).read_bytes(), INDEX_BIT)
    stored = remembered("codebooks", key, lambda: _derive(type))
    levels = np.frombuffer(stored, np.float32, count=4)
    lowest, step, highest, typical = levels.tolist()
    candidates = _aligned(np.frombuffer(stored, np.uint8, offset=levels.nbytes))
    return Grid(lowest, step, highest, typical, candidates.view(np.uint32).reshape(-1, CANDIDATES))


def _aligned(data: np.ndarray) -> np.ndarray:
    """A copy in which the candidates of a cell fill one cache line."""
    room = np.empty(len(data) + _CACHE_LINE, np.uint8)
    copy = room[-room.ctypes.data % _CACHE_LINE :][: len(data)]
    copy[:] = data
    return copy


def _derive(type: str) -> bytes:
    from gguf import quants

    source = getattr(quants, type)
    source.init_grid()
    entries = source.grid.reshape(source.grid_shape).astype(np.float64)
    # The formats count in units of the lowest level, which is a power of two.
    entries /= abs(entries.min())
    levels = np.unique(entries)
    summary = [levels[0], levels[1] - levels[0], levels[-1], np.sqrt(np.square(entries).mean())]
    digits = np.searchsorted(levels, entries)
    count, width = digits.shape
    words = (digits << np.arange(0, INDEX_BIT, INDEX_BIT // width)).sum(axis=1) | np.arange(count) << INDEX_BIT
    candidates = words[_nearest_entries(digits)]
    return np.array(summary, np.float32).tobytes() + candidates.astype(np.uint32).tobytes()


def _nearest_entries(digits: np.ndarray) -> np.ndarray:
    """For each cell, the indices of the nearest entries. Of two that are equally near, the earlier comes first."""
    count, width = digits.shape
    centres = _FINENESS * np.arange(digits.max() + 1.0)
    # The lowest cell's values lie mostly above its level, and this decides many ties.
    centres[0] += _FINENESS // 8
    cells = centres[np.indices([len(centres)] * width).reshape(width, -1).T]
    entries = _FINENESS * digits.astype(np.float64)
    # A rank is the squared distance less the cell's own square, with the entry's index below it.
    own_part = np.square(entries).sum(axis=1) * count + np.arange(count)
    nearest = []
    for start in range(0, len(cells), _CELLS_AT_ONCE):
        ranks = (own_part - 2 * count * cells[start : start + _CELLS_AT_ONCE] @ entries.T).astype(np.int32)
        nearest.append(np.sort(np.partition(ranks, CANDIDATES)[:, :CANDIDATES]) % count)
    return np.concatenate(nearest)
