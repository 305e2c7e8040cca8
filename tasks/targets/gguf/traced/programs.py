"""Tensors that torch computes, in a process of its own: NumPy's `exp`, for one, rounds otherwise."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from convlib.errors import ConvlibError
from convlib.steps import Computation, Output
from convlib.tensor.base import Box, Tensor, Tile, cut
from convlib.tensor.dtypes import LONG_NAMES, SHORT_NAMES, numpy_dtype
from convlib.tensor.whole import InOnePiece
from convlib.tracer.children import ChildFailed, run_child
from convlib.tracer.llama_cpp.messages import Program

# Beyond what the cap reserves for libraries.
TORCH_BYTES = 160 << 20
# Importing torch takes over a second, so programs up to this size share a process, and their results are kept.
BATCH_BYTES = 6 << 20
# A tensor is held here, in the request, and in the child.
COPIES = 3


@dataclass(frozen=True, eq=False, repr=False)
class ByTorch(InOnePiece):
    calls: str
    program_bytes: int

    def working_bytes(self, box: Box) -> int:
        return TORCH_BYTES + self.program_bytes + 2 * sum(tensor.nbytes for tensor in (self, *self.sources))

    def compute(self, box: Box, inputs: Sequence[Any], tile: Tile) -> np.ndarray:
        return cut(_run([self], inputs)[0], box)


@dataclass(frozen=True, eq=False, repr=False)
class Batch(Computation):
    tensors: tuple[ByTorch, ...]

    @property
    def name(self) -> str:
        return "torch"

    @property
    def outputs(self) -> Mapping[str, Output]:
        return {str(number): Output(tensor.shape, tensor.dtype) for number, tensor in enumerate(self.tensors)}

    @property
    def working_bytes(self) -> int:
        return TORCH_BYTES + COPIES * sum(tensor.program_bytes for tensor in self.tensors)

    def compute(self) -> Mapping[str, np.ndarray]:
        inputs = [source.numpy() for tensor in self.tensors for source in tensor.sources]
        return dict(zip(self.outputs, _run(self.tensors, inputs), strict=True))


def program_results(programs: Sequence[Program], inputs: Mapping[str, Tensor]) -> list[Tensor]:
    tensors = [
        ByTorch(shape, SHORT_NAMES[dtype], tuple(inputs[name] for name in names), calls, nbytes)
        for calls, names, dtype, shape, nbytes in programs
    ]
    batches: list[list[ByTorch]] = []
    room = 0
    for tensor in tensors:
        if tensor.program_bytes > BATCH_BYTES:
            continue
        if not batches or tensor.program_bytes > room:
            batches.append([])
            room = BATCH_BYTES
        batches[-1].append(tensor)
        room -= tensor.program_bytes
    kept: dict[Tensor, Tensor] = {}
    for members in batches:
        batch = Batch(tuple(members))
        kept |= {tensor: batch.output(str(number)) for number, tensor in enumerate(members)}
    return [kept.get(tensor, tensor) for tensor in tensors]


def _run(tensors: Sequence[ByTorch], inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    described = [
        (each.calls, [(source.shape, LONG_NAMES[source.dtype]) for source in each.sources]) for each in tensors
    ]
    request = b"".join([json.dumps(described).encode(), b"\n", *(array.tobytes() for array in inputs)])
    try:
        data = run_child("convlib.tracer.llama_cpp.compute", request)
    except ChildFailed as reason:
        raise ConvlibError(f"torch could not compute a weight ({reason}). Check that `import torch` works.") from None
    results, offset = [], 0
    for tensor in tensors:
        results.append(np.frombuffer(data, numpy_dtype(tensor.dtype), tensor.size, offset).reshape(tensor.shape))
        offset += tensor.nbytes
    return results
