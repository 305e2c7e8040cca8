"""A set of safetensors shards and its index.

Shards are cut by the weights' size before encoding. So a changed rule moves no boundary, and the variants of one
source have shards of the same tensors, which are built side by side from one read.
"""

import re
from collections.abc import Mapping
from typing import Any

from convlib.artifact import Artifact, json_artifact
from convlib.formats.safetensors import file_parts
from convlib.tensor.base import Tensor
from convlib.tensor.encoding import Part

INDEX = "model.safetensors.index.json"
SHARD_SIZE = 2 << 30


def layer_order(name: str) -> list[str | int]:
    """A sort key that puts layer 2 before layer 10."""
    return [int(run) if index % 2 else run for index, run in enumerate(re.split(r"([0-9]+)", name))]


def cut_shards(tensors: Mapping[str, Tensor], limit: int) -> list[list[str]]:
    """The names in each shard. A shard's file exceeds the limit only if one weight does."""
    weights: dict[Any, list[str]] = {}
    for name, tensor in tensors.items():
        weights.setdefault(tensor.encoded if isinstance(tensor, Part) else name, []).append(name)
    shards: list[list[str]] = [[]]
    used = 0
    # `weight` sorts after `scales` and `biases`, so a packed weight takes the place of the plain one.
    for weight, names in sorted(weights.items(), key=lambda item: layer_order(max(item[1]))):
        # The allowance for the header covers codes, scales and biases, whether or not this variant has them.
        size = (tensors[weight] if isinstance(weight, str) else weight).nbytes + 3 * (len(max(names)) + 100)
        if shards[-1] and used + size > limit:
            shards.append([])
            used = 0
        shards[-1] += names
        used += size
    return shards


def sharded(
    tensors: Mapping[str, Tensor],
    limit: int | None,
    metadata: Mapping[str, str],
    totals: Mapping[str, int] | None = None,
) -> list[Artifact]:
    """The shards, then the index. `totals` joins `total_size` in the index."""
    shards = cut_shards(tensors, limit or SHARD_SIZE)
    paths = [f"model-{number:05d}-of-{len(shards):05d}.safetensors" for number in range(1, len(shards) + 1)]
    files = dict(zip(paths if len(shards) > 1 else ["model.safetensors"], shards, strict=True))
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values()), **(totals or {})},
        "weight_map": dict(sorted((name, path) for path, names in files.items() for name in names)),
    }
    weights = [Artifact(path, file_parts({n: tensors[n] for n in names}, metadata)) for path, names in files.items()]
    return [*weights, json_artifact(INDEX, index)]
