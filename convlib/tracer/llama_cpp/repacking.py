"""MXFP4 experts, which the converter reorders bit by bit and gathers in a NumPy buffer.

Traced as they are, each expert would be a program for torch. convlib has an operation for the whole reordering.
"""

import sys
from typing import Any

import numpy as np
import torch

from convlib.tracer.llama_cpp import Untraceable
from convlib.tracer.llama_cpp.recording import Array, Node, node_of

CODE_BYTES, BLOCK_BYTES = 16, 17
UINT8 = np.dtype(np.uint8)


class Stack(Array):
    """A buffer that is filled one expert at a time."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        unset = Node("lost", torch.uint8, shape[1:], ["it leaves part of a buffer unset"], {})
        super().__init__(Node("stack.default", torch.uint8, shape, [[unset] * shape[0]], {}), shape, UINT8)

    def __setitem__(self, index: Any, value: Any) -> None:
        if not isinstance(index, int) or not isinstance(value, Array) or value.shape != self.shape[1:]:
            raise Untraceable("it writes a weight into a NumPy buffer")
        self.node.args[0][index] = value.node


def trace_repacking(base: Any) -> None:
    if not hasattr(base, "repack_mxfp4_blocks"):
        return
    package = base.__module__.partition(".")[0]

    def empty(shape: Any, *args: Any, original: Any = np.empty, **kwargs: Any) -> Any:
        is_converter = sys._getframe(1).f_globals.get("__package__") == package
        if is_converter and kwargs.get("dtype") == UINT8 and np.size(shape) == 3 and shape[-1] % BLOCK_BYTES == 0:
            return Stack(tuple(shape))
        return original(shape, *args, **kwargs)

    base.repack_mxfp4_blocks = staticmethod(_repacked)
    vars(np).update(empty=empty)


def _repacked(codes: torch.Tensor, scales: torch.Tensor) -> Array:
    codes, scales = codes.view(torch.uint8), scales.view(torch.uint8)
    rows, blocks = scales.shape
    if codes.shape != (rows, blocks * CODE_BYTES):
        raise ValueError(f"MXFP4 codes of shape {list(codes.shape)} do not fit scales of shape {list(scales.shape)}")
    shape = (rows, blocks * BLOCK_BYTES)
    return Array(Node("mxfp4", torch.uint8, shape, [node_of(codes), node_of(scales)], {}), shape, UINT8)
