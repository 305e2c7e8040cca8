"""llama.cpp's importance matrices: the mean square of each input of each weight, over a calibration text.

Both forms are read, GGUF and the older `.dat`. The values stay in the file, since a large MoE's take hundreds of MB.
"""

import math
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from convlib.errors import ConvlibError, some
from convlib.files import LocalFile, SourceFile
from convlib.formats.gguf import MAGIC, read_header
from convlib.formats.safetensors import LFS_POINTER
from convlib.tensor.base import Box, Needs, Shape, Tensor, Tile, cut, whole
from convlib.tensor.layout import broadcast, reshape
from convlib.tensor.stored import Stored, constant

# Far above any real activation's square, and low enough that no encoder's sums overflow.
LARGEST = 1e20
MAX_ENTRIES = 100_000
MAX_TEXT = 4096


@dataclass(frozen=True, eq=False, repr=False)
class Importance(Tensor):
    """Sums over counts. An expert that the text never reached has equal importance everywhere."""

    sums: Tensor
    counts: Tensor
    """One for each row of the sums, with a last axis of 1."""

    def needs(self, box: Box) -> Needs:
        return [(self.sums, (*box[:-1], (0, self.shape[-1]))), (self.counts, (*box[:-1], (0, 1)))]

    def working_bytes(self, box: Box) -> int:
        return 3 * super().working_bytes((*box[:-1], (0, self.shape[-1])))

    def compute(self, box: Box, inputs: Sequence[Any], tile: Tile) -> np.ndarray:
        sums, counts = inputs
        with np.errstate(all="ignore"):
            # Weighted by zeros alone, the encoders would erase the weights.
            means = np.where((counts <= 0) | ~sums.any(axis=-1, keepdims=True), np.float32(1), sums / counts)
        if not (means.min() >= 0 and means.max() <= LARGEST):
            stored = self.sums.leaves[0]
            raise _damaged(stored.file, f"has a negative, huge or NaN value in {stored.name}")
        return cut(means, (*whole(means.shape[:-1]), box[-1]))


@dataclass(frozen=True)
class Imatrix:
    name: str
    """The file's name, without its folder."""
    importance: dict[str, Importance]
    """By GGUF tensor name: F32 [columns] or [experts, columns]. The older form joins the experts into one row."""
    dataset: str | None
    chunks: int

    def for_weight(self, name: str, shape: Shape) -> Tensor | None:
        """The importance of a weight of this shape, if it was measured: [columns], or [experts, columns]."""
        found, wanted = self.importance.get(name), (*shape[:-2], shape[-1])
        if found is None or found.shape == wanted:
            return found
        if len(found.shape) > 1 or found.size != math.prod(wanted):
            raise self.mismatch(f"its {name} has the shape {list(found.shape)}, not {list(wanted)}")
        counts = broadcast(found.counts, (*wanted[:-1], 1))
        return replace(found, shape=wanted, sums=reshape(found.sums, wanted), counts=counts)

    def check_covers(self, names: Iterable[str]) -> None:
        """Refuse an imatrix that has other layers than these weights, or none of them."""
        names = set(names)
        if names.isdisjoint(self.importance):
            raise self.mismatch(f"it has only {some(self.importance, 3)}")
        measured, wanted = _layers(self.importance), _layers(names)
        if measured != wanted:
            raise self.mismatch(f"it covers {len(measured)} layers, and the model has {len(wanted)}")

    def mismatch(self, reason: str) -> ConvlibError:
        return ConvlibError(f"{self.name} was made for another model: {reason}. Run llama-imatrix on this one.")


def read_imatrix(path: Path) -> Imatrix:
    if not path.is_file():
        raise ConvlibError(f"The imatrix {path} is not a file. Give the one that llama-imatrix wrote.")
    file = LocalFile.open(path)
    start = file.read(0, min(file.size, len(LFS_POINTER)))
    if start == LFS_POINTER:
        raise ConvlibError(f"{file.name} is a Git LFS pointer, not the imatrix. Run `git lfs pull`.")
    return _read_gguf(file) if start.startswith(MAGIC) else _read_legacy(file)


def _layers(names: Iterable[str]) -> set[str]:
    return {name.split(".")[1] for name in names if name.startswith("blk.")}


def _damaged(file: SourceFile, fault: str) -> ConvlibError:
    return ConvlibError(f"The imatrix {file.name} {fault}. Download it again, or make it with llama-imatrix.")


def _read_gguf(file: SourceFile) -> Imatrix:
    header = read_header(file)
    tensors = {name: tensor.data for name, tensor in header.tensors.items()}
    importance = {}
    for name in [name.rpartition(".")[0] for name in tensors if name.endswith((".in_sum2", ".counts"))]:
        sums, counts = tensors.get(f"{name}.in_sum2"), tensors.get(f"{name}.counts")
        if sums is None or counts is None:
            raise _damaged(file, f"has only one of the sums and the counts of {name}")
        if {sums.dtype, counts.dtype} != {"F32"} or not sums.size or math.prod(sums.shape[:-1]) != counts.size:
            raise _damaged(file, f"does not hold F32 sums for {name} with one count for each expert")
        experts = (counts.size,) if counts.size > 1 else ()
        shape = (*experts, sums.size // counts.size)
        importance[name] = Importance(shape, "F32", reshape(sums, shape), reshape(counts, (*experts, 1)))
    if not importance:
        raise ConvlibError(f"{file.name} is a GGUF file but no imatrix. Give the one that llama-imatrix wrote.")
    datasets, chunks = header.get("imatrix.datasets"), header.get("imatrix.chunk_count")
    dataset = str(datasets[0]) if isinstance(datasets, list) and datasets else None
    return Imatrix(file.name, importance, dataset, chunks if isinstance(chunks, int) else 0)


@dataclass
class _Cursor:
    file: SourceFile
    at: int = 0

    def skip(self, size: int) -> int:
        """Move on, and return where the skipped bytes start."""
        if self.at + size > self.file.size:
            raise _damaged(self.file, "is cut short")
        self.at += size
        return self.at - size

    def number(self, lowest: int = 0, highest: int = 2**31) -> int:
        (number,) = struct.unpack("<i", self.file.read(self.skip(4), 4))
        if not lowest <= number <= highest:
            raise _damaged(self.file, f"is neither GGUF nor llama.cpp's older form (at byte {self.at - 4:,})")
        return number

    def text(self) -> str:
        length = self.number(0, MAX_TEXT)
        return self.file.read(self.skip(length), length).decode(errors="replace")


def _read_legacy(file: SourceFile) -> Imatrix:
    cursor, importance = _Cursor(file), {}
    for _ in range(cursor.number(1, MAX_ENTRIES)):
        name, calls, size = cursor.text(), cursor.number(), cursor.number(1)
        if not name.isprintable():
            raise _damaged(file, f"has the malformed name {name!r:.60}")
        sums = Stored((size,), "F32", file, cursor.skip(4 * size), name)
        # With no count of calls, the values are means already.
        importance[name] = Importance((size,), "F32", sums, constant(np.array([calls or 1], np.float32)))
    if cursor.at == file.size:
        return Imatrix(file.name, importance, None, 0)
    chunks, dataset = cursor.number(), cursor.text()
    return Imatrix(file.name, importance, dataset, chunks)
