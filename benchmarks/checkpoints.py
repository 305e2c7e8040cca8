"""Writing generated checkpoints of any size without holding them in memory."""

import json
import math
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from convlib.tensor.dtypes import ITEM_SIZES, numpy_dtype

Shapes = Mapping[str, tuple[int, ...]]
# A prime, so that no two rows of a tensor repeat each other.
POOL = 16_777_213


def write_checkpoint(
    folder: Path,
    config: Mapping[str, Any],
    shapes: Shapes,
    dtype: Callable[[str], str] = lambda _: "BF16",
    *,
    shards: int = 4,
    sparse: bool = False,
) -> None:
    """Shards of about equal size. A sparse checkpoint has true headers, and zeros that take no disk."""
    sizes = {name: math.prod(shape) * ITEM_SIZES[dtype(name)] for name, shape in shapes.items()}
    total, before, weight_map = sum(sizes.values()), 0, {}
    for name, size in sizes.items():
        weight_map[name] = before * shards // total
        before += size
    numbers = {shard: number for number, shard in enumerate(sorted(set(weight_map.values())), 1)}
    paths = {
        shard: f"model-{number:05d}-of-{max(numbers.values()):05d}.safetensors" for shard, number in numbers.items()
    }
    folder.mkdir(parents=True, exist_ok=True)
    for shard, path in paths.items():
        held = {name: shape for name, shape in shapes.items() if weight_map[name] == shard}
        write_file(folder / path, held, dtype, sparse=sparse, seed=shard)
    index = {"metadata": {"total_size": total}, "weight_map": {name: paths[at] for name, at in weight_map.items()}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def write_file(path: Path, shapes: Shapes, dtype: Callable[[str], str], *, sparse: bool = False, seed: int = 0) -> None:
    header: dict[str, Any] = {}
    end = 0
    for name, shape in shapes.items():
        start, end = end, end + math.prod(shape) * ITEM_SIZES[dtype(name)]
        header[name] = {"dtype": dtype(name), "shape": shape, "data_offsets": [start, end]}
    text = json.dumps({"__metadata__": {"format": "pt"}, **header}).encode()
    text += b" " * (-len(text) % 8)
    random = np.random.default_rng(seed)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, shape in () if sparse else shapes.items():
            _write_values(file, _pool(dtype(name), name.endswith("_scales")), math.prod(shape), random)
        file.truncate(8 + len(text) + end)


def _write_values(file: BinaryIO, pool: np.ndarray, count: int, random: np.random.Generator) -> None:
    while count:
        run = pool[random.integers(POOL // 2) :][:count]
        file.write(run.view(np.uint8).data)
        count -= len(run)


@cache
def _pool(dtype: str, exponents: bool) -> np.ndarray:
    random = np.random.default_rng(0)
    if dtype == "U8":
        return random.integers(*((118, 123) if exponents else (0, 256)), POOL, np.uint8)
    return (random.standard_normal(POOL, np.float32) * 0.02).astype(numpy_dtype(dtype))
