"""The `gguf` target: a model for llama.cpp, quantized in the same pass."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from convlib.artifact import Plan
from convlib.errors import ConvlibError
from convlib.formats.gguf import string
from convlib.formats.gguf.names import is_gguf, model_name, stem_of
from convlib.formats.gguf.sampling import sampling_keys
from convlib.model import Model
from convlib.model.config import Config, setting
from convlib.model.names import in_other_tower
from convlib.passes.quantize.ggml import Quantized, Quantizing, float_values, quantize, variants
from convlib.passes.quantize.ggml_options import COPY
from convlib.sources.layouts import hugging_face_layout
from convlib.steps import Awaiting, after
from convlib.tasks.target import Target
from convlib.tasks.targets.gguf.architectures import ARCHITECTURES
from convlib.tasks.targets.gguf.requantizing import quantize_file, requantize
from convlib.tasks.targets.gguf.splits import check_file_name, chosen_stem, gguf_files, own_files, safe_name
from convlib.tasks.targets.gguf.translate import translate
from convlib.tasks.targets.gguf.vocabulary import loader_name, read_vocabulary, template_keys
from convlib.tensor.base import Tensor

# macOS lets a process open 256 files by default.
MANY_SPLITS = 250


class GgufOptions(Quantizing, frozen=True, kw_only=True):
    file_name: Annotated[str | None, Meta(description="the file's name; {ftype} stands for the preset")] = None
    converter: Annotated[Path | None, Meta(description="a llama.cpp checkout, whose converter will be run")] = None
    mmproj: Annotated[bool, Meta(description="write the projector of a model that sees or hears")] = True
    inexact: Annotated[bool, Meta(description="accept a reranker whose scores llama.cpp cannot give")] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.file_name is not None:
            check_file_name(self.file_name)


class Gguf(Target):
    options = GgufOptions
    takes_gguf = True

    def variants(self, options: GgufOptions) -> Mapping[str, GgufOptions]:
        return variants(options)

    def planning_memory(self, model: Model, options: GgufOptions) -> int:
        if model.gguf:
            return 0
        is_own = _is_own(model.config, options)
        if is_own and not (options.mmproj and any(map(in_other_tower, model.tensors))):
            return 0
        from convlib.tasks.targets.gguf import traced

        return traced.tracing_memory(model, text=not is_own) if traced.find_converter(options.converter) else 0

    def plan(self, model: Model, options: GgufOptions) -> Plan | Awaiting[Plan]:
        if model.gguf:
            quantized = requantize(model, model.gguf, options)
            stored = {name: tensor.data for name, tensor in model.gguf.tensors.items()}
            plan = _plan(quantized, stored, _requantized_stem(model, quantized.preset), options)
            return replace(plan, may_join_source=True)
        name = model.origin.name.rpartition("/")[2].removesuffix(".safetensors")
        model = hugging_face_layout(model)
        if not model.config:
            raise ConvlibError(
                "The source has no config.json, which GGUF needs. Put the model's own beside its weights."
            )
        if not _is_own(model.config, options):
            return _traced_plan(model, name, options)
        towers = [tensor for tensor in model.tensors if in_other_tower(tensor)]
        quantized, weights = _translated(model, name, options)
        plan = _plan(quantized, weights, f"{safe_name(name)}-{quantized.preset}", options)
        return _with_vision(plan, model, name, options, len(towers)) if towers and options.mmproj else plan


def _is_own(config: Config, options: GgufOptions) -> bool:
    """Whether convlib writes, or refuses, the language model without the converter."""
    if str(config.get("model_type")) not in ARCHITECTURES:
        return False
    # EmbeddingGemma shares Gemma 3's model_type, and is another architecture to llama.cpp.
    if not config.get("use_bidirectional_attention"):
        return True
    from convlib.tasks.targets.gguf import traced

    return not traced.find_converter(options.converter)


def _plan(quantized: Quantized, weights: Mapping[str, Tensor], stem: str, options: GgufOptions) -> Plan:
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
        may_join_source=bool(options.file_name),
    )


def _traced_plan(model: Model, name: str, options: GgufOptions) -> Plan | Awaiting[Plan]:
    from convlib.tasks.targets.gguf import traced

    kind = setting(model.config, "model_type", str)
    checkout = traced.find_converter(options.converter)
    if not checkout:
        raise ConvlibError(f"GGUF for the model_type {kind!r:.60} needs llama.cpp's converter. Run {traced.INSTALL}.")

    def planned(converted: traced.Converted) -> Plan:
        assert converted.model
        if traced.scores_by_token_types(converted.model) and not options.inexact:
            raise ConvlibError(
                f"llama.cpp gives a passage the token type of the query, so {name} would give other scores than in "
                "transformers. Choose another target, or set inexact to accept that."
            )
        quantized = quantize_file(converted.model, options)
        if quantized.preset == COPY:
            quantized = replace(quantized, preset=converted.float_type)
        weights = {name: float_values(tensor) for name, tensor in converted.model.tensors.items()}
        plan = _plan(quantized, weights, f"{safe_name(name)}-{quantized.preset}", options)
        return traced.completed(plan, converted, name)

    return after(traced.convert(model, name, checkout, projector=options.mmproj), planned)


def _with_vision(plan: Plan, model: Model, name: str, options: GgufOptions, count: int) -> Plan | Awaiting[Plan]:
    """convlib writes Gemma 3's language model by itself, and its projector needs the converter."""
    from convlib.tasks.targets.gguf import traced

    if checkout := traced.find_converter(options.converter):
        converted = traced.convert(model, name, checkout, text=False)
        return after(converted, lambda known: traced.completed(plan, known, name))
    note = (
        f"llama.cpp keeps the vision tower ({count:,} tensors) in a file of its own, which needs its converter. "
        f"For images, run {traced.INSTALL}, and build again."
    )
    return replace(plan, notes=[note, *plan.notes])


def _translated(model: Model, name: str, options: Quantizing) -> tuple[Quantized, Mapping[str, Tensor]]:
    """The whole file's keys, tensors and notes, and the tensors before encoding."""
    translation = translate(model)
    vocabulary = read_vocabulary(model, translation.vocabulary_size)
    quantized = quantize(translation.weights, options, translation.traits, translation.source_names)
    metadata = {
        "general.architecture": string(translation.traits.architecture),
        "general.type": string("model"),
        "general.name": string(loader_name(name, vocabulary.strips_like_phi3)),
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
