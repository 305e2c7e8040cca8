"""The `gguf` target: a model for llama.cpp, quantized in the same pass."""

import re
import shlex
from collections.abc import Mapping
from typing import Annotated

from msgspec import Meta

from convlib.artifact import Plan
from convlib.formats.gguf import string
from convlib.formats.gguf.sampling import sampling_keys
from convlib.model import Model
from convlib.passes.quantize.ggml import Quantizing, quantize, variants
from convlib.sources.layouts import hugging_face_layout
from convlib.tasks.target import Target
from convlib.tasks.targets.gguf.pooling import pooling_keys
from convlib.tasks.targets.gguf.splits import check_file_name, file_stem, gguf_files, own_files
from convlib.tasks.targets.gguf.translate import translate
from convlib.tasks.targets.gguf.vocabulary import read_vocabulary, template_keys

PHI3_NAME = re.compile(r"(phi)-?(3)", re.IGNORECASE)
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

    def variants(self, options: GgufOptions) -> Mapping[str, GgufOptions]:
        return variants(options)

    def plan(self, model: Model, options: GgufOptions) -> Plan:
        model = hugging_face_layout(model)
        translation = translate(model)
        vocabulary = read_vocabulary(model, translation.vocabulary_size)
        quantized = quantize(translation.weights, options, translation.traits, translation.source_names)
        pooling, pooling_notes = pooling_keys(model.files, translation.traits.architecture)
        name = model.origin.name.rpartition("/")[2].removesuffix(".safetensors")
        generation = model.files.get("generation_config.json")
        metadata = {
            "general.architecture": string(translation.traits.architecture),
            "general.type": string("model"),
            "general.name": string(_loader_name(name, vocabulary.strips_like_phi3)),
            **sampling_keys(generation.read_json() if generation else {}),
            **quantized.metadata,
            **translation.metadata,
            **pooling,
            **vocabulary.metadata,
            **template_keys(model.files),
        }
        stem = file_stem(name, quantized.preset, options.file_name)
        files = gguf_files(stem, metadata, quantized.tensors, translation.weights, options.shard_size)
        notes = [*translation.notes, *vocabulary.notes, *quantized.notes, *pooling_notes]
        if len(files) > MANY_SPLITS:
            notes.append(f"llama.cpp keeps all {len(files):,} splits open. Raise `shard_size`, or `ulimit -n`.")
        return Plan(
            files,
            provenance={"architecture": translation.traits.architecture, "quant": quantized.preset},
            notes=notes,
            usage=f"llama-cli -m {{output}}/{shlex.quote(files[0].path)}",
            claims=own_files(stem),
            siblings=["*.gguf"],
        )


def _loader_name(name: str, strips_like_phi3: bool) -> str:
    """llama.cpp strips white space after special tokens if the name holds `phi3`, so the tokenizer decides that."""
    if strips_like_phi3:
        return name if PHI3_NAME.search(name) else f"{name} (phi3)"
    return PHI3_NAME.sub(r"\1 \2", name)
