"""The `gguf` target: a model for llama.cpp, quantized in the same pass."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated

from msgspec import Meta

from convlib.artifact import Plan
from convlib.formats.gguf import string
from convlib.formats.gguf.names import PHI3_NAME, is_gguf, model_name, stem_of
from convlib.formats.gguf.sampling import sampling_keys
from convlib.model import Model
from convlib.passes.quantize.ggml import Quantized, Quantizing, quantize, variants
from convlib.passes.quantize.ggml_options import COPY
from convlib.sources.layouts import hugging_face_layout
from convlib.tasks.target import Target
from convlib.tasks.targets.gguf.requantizing import requantize
from convlib.tasks.targets.gguf.splits import check_file_name, chosen_stem, gguf_files, own_files, safe_name
from convlib.tasks.targets.gguf.translate import translate
from convlib.tasks.targets.gguf.vocabulary import read_vocabulary, template_keys
from convlib.tensor.base import Tensor

# macOS lets a process open 256 files by default.
MANY_SPLITS = 250


class GgufOptions(Quantizing, frozen=True, kw_only=True):
    file_name: Annotated[str | None, Meta(description="the file's name; {ftype} stands for the preset")] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.file_name is not None:
            check_file_name(self.file_name)


class Gguf(Target):
    options = GgufOptions
    takes_gguf = True

    def variants(self, options: GgufOptions) -> Mapping[str, GgufOptions]:
        return variants(options)

    def plan(self, model: Model, options: GgufOptions) -> Plan:
        if model.gguf:
            quantized = requantize(model, model.gguf, options)
            weights: Mapping[str, Tensor] = {name: tensor.data for name, tensor in model.gguf.tensors.items()}
            stem = _requantized_stem(model, quantized.preset)
        else:
            name = model.origin.name.rpartition("/")[2].removesuffix(".safetensors")
            quantized, weights = _converted(hugging_face_layout(model), name, options)
            stem = f"{safe_name(name)}-{quantized.preset}"
        if options.file_name:
            stem = chosen_stem(options.file_name, quantized.preset)
        files = gguf_files(stem, quantized.metadata, quantized.tensors, weights, options.shard_size)
        notes = list(quantized.notes)
        if len(files) > MANY_SPLITS:
            notes.append(f"llama.cpp keeps all {len(files):,} splits open. Raise `shard_size`, or `ulimit -n`.")
        return Plan(
            files,
            provenance={"architecture": quantized.metadata["general.architecture"].decode(), "quant": quantized.preset},
            notes=notes,
            usage=f"llama-cli -m {{output}}/{shlex.quote(files[0].path)}",
            claims=own_files(stem),
            siblings=["*.gguf"],
            may_join_source=bool(model.gguf or options.file_name),
        )


def _converted(model: Model, name: str, options: Quantizing) -> tuple[Quantized, Mapping[str, Tensor]]:
    """The whole file's keys, tensors and notes, and the tensors before encoding."""
    translation = translate(model)
    vocabulary = read_vocabulary(model, translation.vocabulary_size)
    quantized = quantize(translation.weights, options, translation.traits, translation.source_names)
    metadata = {
        "general.architecture": string(translation.traits.architecture),
        "general.type": string("model"),
        "general.name": string(_loader_name(name, vocabulary.strips_like_phi3)),
        **sampling_keys(model.files),
        **quantized.metadata,
        **translation.metadata,
        **vocabulary.metadata,
        **template_keys(model.files),
    }
    return replace(quantized, metadata=metadata, notes=[*translation.notes, *quantized.notes]), translation.weights


def _requantized_stem(model: Model, preset: str) -> str:
    """The source's name, with the new type in place of the old. A file that keeps its types keeps its name."""
    source = model.origin.name if is_gguf(model.origin.name) else model.weight_files[0].name
    name = re.split("[/:]", source)[-1]
    return safe_name(stem_of(name)) if preset == COPY else f"{safe_name(model_name(name))}-{preset}"


def _loader_name(name: str, strips_like_phi3: bool) -> str:
    """llama.cpp strips white space after special tokens if the name holds `phi3`, so the tokenizer decides that."""
    if strips_like_phi3:
        return name if PHI3_NAME.search(name) else f"{name} (phi3)"
    return PHI3_NAME.sub(r"\1 \2", name)
