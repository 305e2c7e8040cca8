"""Handing out working memory. What is in use and what is kept for reuse never exceed the budget together."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Condition

import numpy as np

from convlib.errors import ConvlibError
from convlib.steps import Computation

MIB = 1 << 20
DEFAULT_MEMORY = 512 * MIB
# Python, the plan, the process that compiles kernels, and read-ahead.
RESERVED = 320 * MIB
ORDINARY_PLAN = 32 * MIB
# Python, loaded kernels and a few tiles.
WITHOUT_COMPILER = 160 * MIB
LEAST_MEMORY = RESERVED + 64 * MIB
# Larger work mostly allocates for itself, so an arena would count twice.
LARGEST_ARENA = 64 * MIB


def tile_budget(memory: int) -> int:
    """What tiles may take of a cap on the whole process."""
    if memory < LEAST_MEMORY:
        raise ConvlibError(
            f"memory is {memory:,} bytes, but Python and the kernels need more. Give at least {LEAST_MEMORY // MIB}M."
        )
    return memory - RESERVED


def plan_size(leaves: int, uses: int, segments: int) -> int:
    """About what a plan and its receipts take: for stored tensors, their uses in variants, and segments."""
    return 900 * leaves + 200 * uses + 800 * segments


def beside_plan(memory: int, plan: int) -> int:
    """The cap to give an executor. RESERVED covers an ordinary plan, and the rest of a larger one is taken off."""
    if plan + WITHOUT_COMPILER > memory:
        needed = -(-(plan + WITHOUT_COMPILER) // MIB)
        raise ConvlibError(
            f"The plan for so many tensors does not fit. Set memory to {needed}M, or build fewer variants at once."
        )
    return max(LEAST_MEMORY, memory - max(0, plan - ORDINARY_PLAN))


def too_large(fault: str, size: int) -> ConvlibError:
    return needs_cap(fault, size + RESERVED)


def needs_cap(fault: str, cap: int) -> ConvlibError:
    return ConvlibError(f"{fault}. Set memory to {-(-cap // MIB)}M or more.")


def step_memory(step: Computation, budget: int) -> int:
    """What a Step takes, with the joined copy of its outputs. Raises if that is over the budget."""
    size = step.working_bytes + step.file.size
    if size > budget:
        raise too_large(f"The step {step.name} needs {size:,} bytes", size)
    return size


class MemoryPool:
    """Callers enter one at a time, in their own order, so that small tiles cannot starve a large one."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._used = 0
        self._idle: list[np.ndarray] = []
        self._changed = Condition()

    @contextmanager
    def hold(self, size: int, *, lend: bool = True) -> Iterator[np.ndarray | None]:
        """Wait for room, and lend an arena of at least that size. `size` must be within the budget."""
        with self._changed:
            self._changed.wait_for(lambda: self._used + size <= self._budget)
            arena = self._arena(size, lend)
            held = size if arena is None else len(arena)
            self._used += held
        try:
            yield arena
        finally:
            with self._changed:
                self._used -= held
                if arena is not None:
                    self._idle.append(arena)
                self._changed.notify_all()

    def _arena(self, size: int, lend: bool) -> np.ndarray | None:
        # The last one returned is likeliest to be in this core's cache.
        for index in reversed(range(len(self._idle))):
            if lend and len(self._idle[index]) >= size:
                return self._idle.pop(index)
        # All are too small. One gives way to the new arena, and more do if the budget demands it.
        del self._idle[:1]
        while self._used + size + sum(map(len, self._idle)) > self._budget:
            self._idle.pop()
        return np.empty(size, np.uint8) if lend and size <= LARGEST_ARENA else None
