"""Weight files that are only headers, and the patches that make them read as traced tensors."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import safetensors.torch
import torch

from convlib.tensor.dtypes import LONG_NAMES
from convlib.tracer.llama_cpp.messages import WEIGHTS, Source
from convlib.tracer.llama_cpp.recording import Array, Traced, source


def show_sources(folder: Path, sources: Sequence[Source]) -> None:
    """A converter that reads such a file by other means fails, since it is shorter than its header says."""
    by_file: dict[Path, dict[str, int]] = {}
    for number, each in enumerate(sources):
        by_file.setdefault(folder / each.file, {})[each.name] = number
    starts = {path: _write_header(path, numbers, sources) for path, numbers in by_file.items()}
    index = {"weight_map": dict.fromkeys(by_file[folder / WEIGHTS], WEIGHTS)}
    (folder / f"{WEIGHTS}.index.json").write_text(json.dumps(index))

    def traced(number: int) -> Traced:
        return source(number, getattr(torch, LONG_NAMES[sources[number].dtype]), sources[number].shape)

    def mapped_bytes(local: Any) -> Traced:
        return traced(local.data_range.offset - starts[Path(local.data_range.filename)])

    def load_file(path: Any, *_: Any, **__: Any) -> dict[str, Traced]:
        if Path(path) not in by_file:
            raise FileNotFoundError(f"the source has no {path}")
        return {name: traced(number) for name, number in sorted(by_file[Path(path)].items())}

    def from_numpy(array: Any, original: Any = torch.from_numpy) -> torch.Tensor:
        if isinstance(array, Traced):
            return array
        return original(np.asarray(array) if isinstance(array, Array) else array)

    gguf.utility.LocalTensor.mmap_bytes = mapped_bytes  # type: ignore[assignment, method-assign]
    safetensors.torch.load_file = load_file  # type: ignore[assignment]
    torch.from_numpy = from_numpy  # type: ignore[assignment]


def _write_header(path: Path, numbers: dict[str, int], sources: Sequence[Source]) -> int:
    """Each tensor's offset is its number. Returns where the data would start."""
    table = {
        name: {"dtype": sources[number].dtype, "shape": sources[number].shape, "data_offsets": [number, number + 1]}
        for name, number in numbers.items()
    }
    text = json.dumps(table).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    return 8 + len(text)
