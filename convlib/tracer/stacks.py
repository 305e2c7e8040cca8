"""Tracing each stack of experts as one source. MLX's export takes 3 KB for each source, and a model may have 135,000.

The loader gets tokens in place of the experts. It may look at their shape and type, and stack them in order. Anything
else raises, and the checkpoint is then traced expert by expert.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from convlib.tracer.graph import Arrays, Function


class Stack(NamedTuple):
    before: str
    after: str
    """The parts of an expert's name around its number."""
    size: int

    @property
    def name(self) -> str:
        return f"{self.before}*{self.after}"

    @property
    def members(self) -> list[str]:
        return [f"{self.before}{number}{self.after}" for number in range(self.size)]


class _Expert:
    __slots__ = ("number", "stacked")

    def __init__(self, stacked: mx.array, number: int) -> None:
        self.stacked, self.number = stacked, number

    def __getattr__(self, name: str) -> Any:
        if name not in ("shape", "ndim", "dtype"):
            # Not AttributeError, which `hasattr` would take for an answer.
            raise RuntimeError(f"an expert's {name} is used")
        shape = self.stacked.shape[1:]
        return {"shape": shape, "ndim": len(shape), "dtype": self.stacked.dtype}[name]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # A loader that asks isinstance must not pass it over.
        return mx.array


def on_stacks(function: Function, stacks: Sequence[Stack]) -> Function:
    """The function, for sources that have each stack in place of its experts."""
    stack = mx.stack

    def restack(arrays: Sequence[Any], axis: int = 0, **options: Any) -> mx.array:
        if not arrays or type(arrays[0]) is not _Expert:
            return stack(list(arrays), axis, **options)
        stacked = arrays[0].stacked
        in_order = all(each.stacked is stacked and each.number == at for at, each in enumerate(arrays))
        if axis or not in_order or len(arrays) != stacked.shape[0]:
            raise RuntimeError("experts are stacked in another way")
        return mx.array(stacked)

    def wrapped(sources: Arrays) -> Arrays:
        weights: dict[str, Any] = dict(sources)
        for each in stacks:
            stacked = weights.pop(each.name)
            weights |= {name: _Expert(stacked, number) for number, name in enumerate(each.members)}
        vars(mx).update(stack=restack)
        try:
            return function(dict(sorted(weights.items())))
        finally:
            vars(mx).update(stack=stack)

    return wrapped
