"""The likeliest model for a folder whose shards are still arriving, so that those which are there can be converted."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from convlib.errors import ConvlibError
from convlib.files import SourceFile
from convlib.formats.safetensors import Header
from convlib.model import Model
from convlib.model.config import text_config
from convlib.model.names import is_embedding, is_head
from convlib.steps import Step
from convlib.tensor.base import Shape
from convlib.tensor.stored import Stored


@dataclass(eq=False)
class Absent(SourceFile):
    """A shard that has not arrived. It can be planned with, and never read."""

    name: str
    awaited_by: Step
    size: int = 0
    identity: None = None

    @property
    def at_hand(self) -> bool:
        return False

    @property
    def producer(self) -> Step:
        return self.awaited_by

    def read_into(self, offset: int, buffer: memoryview) -> None:
        raise ConvlibError(f"{self.name} has not arrived.")


def guess_model(partial: Model, weight_map: Mapping[str, str], whole: Mapping[str, Header], step: Step) -> Model | None:
    """The model, if every missing tensor's shape can be told from another layer or from the config."""
    if not whole or not weight_map or not partial.config:
        return None
    tensors = {name: tensor for header in whole.values() for name, tensor in header.tensors.items()}
    # The last layer stands for the rest, since models that differ by layer mostly do so in the first few.
    known = {_without_numbers(name): tensor for name, tensor in tensors.items()}
    absent = {path: Absent(path, step) for path in sorted(set(weight_map.values()) - whole.keys())}
    for name, path in weight_map.items():
        if file := absent.get(path):
            like = known.get(_without_numbers(name))
            layout = (like.shape, like.dtype) if like else _from_config(name, partial.config, list(known.values()))
            if not layout:
                return None
            tensors[name] = Stored(*layout, file, file.size, name)
            file.size += tensors[name].nbytes
    files = dict.fromkeys(tensor.file for tensor in tensors.values())
    return replace(partial, tensors=tensors, weight_files=tuple(sorted(files, key=lambda file: file.name)))


def _without_numbers(name: str) -> str:
    return re.sub(r"\.[0-9]+\.", ".#.", name)


def _from_config(name: str, config: Mapping[str, Any], others: Sequence[Stored]) -> tuple[Shape, str] | None:
    """The shape and type of a tensor that a language model has only one of."""
    if is_embedding(name) or is_head(name):
        keys = ["vocab_size", "hidden_size"]
    elif name.split(".")[-2:] == ["norm", "weight"]:
        keys = ["hidden_size"]
    else:
        return None
    shape = tuple(text_config(config).get(key, 0) for key in keys)
    vectors = [tensor.dtype for tensor in others if len(tensor.shape) == 1]
    if not vectors or not all(type(length) is int and length > 0 for length in shape):
        return None
    return shape, max(vectors, key=vectors.count)
