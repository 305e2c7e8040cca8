"""A GGUF made from a GGUF, of any architecture. Keys and tensors stay as stored unless something changes them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

from convlib.formats.gguf import GgufTensor, Header, Value
from convlib.formats.gguf.sampling import sampling_keys
from convlib.model import Model
from convlib.passes.quantize.ggml import Quantized, Quantizing, Traits, quantize
from convlib.passes.quantize.ggml_options import COPY
from convlib.passes.quantize.ggml_roles import loading_order
from convlib.tasks.targets.gguf.translate import Translation, translate
from convlib.tasks.targets.gguf.vocabulary import read_vocabulary, template_keys
from convlib.tensor.base import Tensor

T = TypeVar("T")

ROPE = re.compile(r"rope_|[^.]+\.rope\.")
"""Starts the names of rope's tables and keys."""
IMATRIX_KEYS = "quantize.imatrix."
# llama-quantize writes these last, in this order.
TYPE_KEYS = ("general.quantization_version", "general.file_type")


@dataclass(frozen=True)
class Contents:
    """What a GGUF holds, or would hold."""

    metadata: dict[str, Value]
    tensors: Mapping[str, GgufTensor | Tensor]
    changed: Mapping[str, Tensor] = field(default_factory=dict)
    """The new values of some of the tensors."""
    source_names: Mapping[str, list[str]] = field(default_factory=dict)


def requantize(model: Model, header: Header, options: Quantizing) -> Quantized:
    """Its metadata is that of the whole file. `model` is the GGUF as stored, or restored and merged with adapters."""
    source = _merged(model, header) if model.adapters else Contents(header.metadata, header.tensors)
    return quantize_file(source, options)


def quantize_file(source: Contents, options: Quantizing) -> Quantized:
    """What llama-quantize makes of the file."""
    traits = Traits.from_metadata(source.metadata)
    quantized = quantize(source.tensors, options, traits, source.source_names, merged=source.changed)
    # New imatrix keys must not mix with old ones.
    outdated = (IMATRIX_KEYS,) if options.imatrix else ()
    metadata = {key: value for key, value in source.metadata.items() if not key.startswith(outdated)}
    if quantized.preset == COPY:
        return replace(quantized, metadata=metadata | quantized.metadata)
    for key in (*TYPE_KEYS, *quantized.metadata):
        metadata.pop(key, None)
    metadata |= {key: quantized.metadata[key] for key in TYPE_KEYS} | quantized.metadata
    tensors = {name: quantized.tensors[name] for name in sorted(quantized.tensors, key=loading_order)}
    return replace(quantized, metadata=metadata, tensors=tensors)


def _merged(model: Model, header: Header) -> Contents:
    """Write the model with its adapters and without them, and apply to the file only what differs."""
    from convlib.sources.gguf.restoring import restored

    base = restored(replace(model, files={}))
    before, after = translate(base), translate(model)
    if _rope(before) != _rope(after):
        # The file may spell its rope in another way than convlib does, so none of it can stay.
        header = replace(header, metadata=_without_rope(header.metadata), tensors=_without_rope(header.tensors))
        before = replace(before, metadata=_without_rope(before.metadata), weights=_without_rope(before.weights))
    old_keys, new_keys = dict(before.metadata), dict(after.metadata)
    if _contents(model) != _contents(base) or before.vocabulary_size != after.vocabulary_size:
        old_keys |= _keys_from_files(base, before)
        new_keys |= _keys_from_files(model, after)
    metadata = {key: value for key, value in header.metadata.items() if key in new_keys or key not in old_keys}
    metadata |= {key: value for key, value in new_keys.items() if value != old_keys.get(key)}

    changed = {name: tensor for name, tensor in after.weights.items() if not _same(tensor, before.weights.get(name))}
    tensors: dict[str, GgufTensor | Tensor] = dict(header.tensors)
    for name in sorted(changed.keys() - tensors.keys()):
        # A head that an adapter parts from the embedding starts out in the embedding's type.
        tensors[name] = tensors["token_embd.weight"] if name == "output.weight" else changed[name]
    return Contents(metadata, tensors, changed, after.source_names)


def _rope(translation: Translation) -> dict[str, object]:
    tables = {name: tensor.formula for name, tensor in translation.weights.items()}
    return {name: value for name, value in {**translation.metadata, **tables}.items() if ROPE.match(name)}


def _without_rope(named: Mapping[str, T]) -> dict[str, T]:
    return {name: value for name, value in named.items() if not ROPE.match(name)}


def _same(tensor: Tensor, other: Tensor | None) -> bool:
    return other is not None and tensor.formula == other.formula and tensor.leaves == other.leaves


def _contents(model: Model) -> dict[str, str]:
    return {path: file.content_key() for path, file in model.files.items()}


def _keys_from_files(model: Model, translation: Translation) -> dict[str, Value]:
    vocabulary = read_vocabulary(model, translation.vocabulary_size)
    return sampling_keys(model.files) | vocabulary.metadata | template_keys(model.files)
