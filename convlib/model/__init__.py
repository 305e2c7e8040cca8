"""A model as the targets see it: config, lazy tensors and side files."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from convlib.files import SourceFile
from convlib.tensor.base import Tensor

if TYPE_CHECKING:
    from convlib.formats.gguf import Header


@dataclass(frozen=True)
class Origin:
    """What outputs say of their source. It holds no local path, since outputs get published."""

    name: str
    """A Hub id, or the name of a folder or file."""
    revision: str | None = None
    on_hub: bool = False


@dataclass(frozen=True)
class Model:
    """Functions from Model to Model use `dataclasses.replace`, and copy a config before changing it."""

    origin: Origin
    config: Mapping[str, Any]
    """config.json, or empty if there is none."""
    tensors: Mapping[str, Tensor]
    files: Mapping[str, SourceFile]
    """The files that travel with the weights, such as the tokenizer's, by relative path. config.json is apart."""
    weight_files: tuple[SourceFile, ...] = ()
    metadata: Mapping[str, str] = field(default_factory=dict)
    """The safetensors headers' `__metadata__`."""
    notes: tuple[str, ...] = ()
    """What the user should hear about the source."""
    packed: Model | None = None
    """For a quantized source, the model as stored, while `tensors` is nothing more than its decoding."""
    adapters: tuple[Model, ...] = ()
    """The adapters merged into `tensors`, in order, as stored."""
    tied_in_config_alone: bool = False
    """The source's config said tied of a head that differs from the embedding. `config` has been corrected."""
    gguf: Header | None = None
    """For a GGUF source, its keys and tensors as stored, with its splits joined."""
