"""The `gguf-lora` target: an adapter alone, for llama.cpp's --lora. The base lends its names and shapes."""

import shlex
from dataclasses import replace
from typing import Annotated

from msgspec import Meta

from convlib.artifact import Artifact, Plan
from convlib.errors import ConvlibError
from convlib.formats.gguf import f32, string
from convlib.model import Model
from convlib.model.config import chat_templates
from convlib.model.names import embedding_and_head
from convlib.options import Options
from convlib.passes.adapters import blamed_on, merge_adapters, other_base_notes, read_changes
from convlib.passes.adapters.names import Names
from convlib.passes.quantize.ggml import typed
from convlib.passes.tying import settle_tying
from convlib.sources.layouts import hugging_face_layout
from convlib.steps import Awaiting, Step, after
from convlib.tasks.target import Target
from convlib.tasks.targets.gguf.architectures import ARCHITECTURES
from convlib.tasks.targets.gguf.lora_factors import Factors, gguf_factors, lora_tensors
from convlib.tasks.targets.gguf.lora_limits import check_same_settings, check_same_tokenizer, low_ranks
from convlib.tasks.targets.gguf.splits import check_file_name, chosen_stem, gguf_files, own_files, safe_name
from convlib.tasks.targets.gguf.translate import translate
from convlib.tensor.dtypes import SHORT_NAMES


class GgufLoraOptions(Options, frozen=True, kw_only=True):
    file_name: Annotated[str | None, Meta(description="the file's name; {ftype} stands for its type")] = None

    def __post_init__(self) -> None:
        if self.shard_size is not None:
            raise ConvlibError("llama.cpp reads an adapter from one file. Leave out shard_size.")
        if self.file_name is not None:
            check_file_name(self.file_name)


class GgufLora(Target):
    options = GgufLoraOptions
    merges_adapters = False

    def plan(self, model: Model, options: GgufLoraOptions) -> Plan | Awaiting[Plan]:
        _check_source(model)
        embedding, _ = embedding_and_head(model.tensors)
        # Settling renames a tied weight that is stored as the head alone. With both stored, it would read them.
        return after(model if embedding else settle_tying(model), lambda base: self._plan(base, options))

    def _plan(self, model: Model, options: GgufLoraOptions) -> Plan:
        base = translate(hugging_face_layout(model))
        names = Names(model)
        factors: list[dict[str, Factors]] = []
        steps: list[Step] = []
        notes: list[str] = []
        for adapter in model.adapters:
            with blamed_on(adapter):
                pairs, checks = low_ranks(names, read_changes(names, adapter))
                factors.append(gguf_factors(pairs, names, base))
            steps += checks
            notes += [*adapter.notes, *other_base_notes(model, adapter)]
        # No weight of this is computed. It shows what the adapters do to the config and the tokenizer.
        merged = merge_adapters(replace(model, adapters=()), model.adapters)
        check_same_settings(base, translate(hugging_face_layout(merged)))
        check_same_tokenizer(model, merged, base.vocabulary_size)

        name = "+".join(adapter.origin.name.rpartition("/")[2] for adapter in model.adapters)
        metadata = {
            "general.architecture": string(base.traits.architecture),
            "general.type": string("adapter"),
            "general.name": string(name),
            "adapter.type": string("lora"),
            # Each module's scale is in its B. With any other alpha, llama.cpp would divide by the rank as well.
            "adapter.lora.alpha": f32(0),
        }
        dtype = SHORT_NAMES[options.dtype or "float32"]
        weights = lora_tensors(factors, base)
        stem = chosen_stem(options.file_name, dtype) if options.file_name else f"{safe_name(name)}-LoRA-{dtype}"
        tensors = {key: typed(weight, dtype) for key, weight in weights.items()}
        files = gguf_files(stem, metadata, tensors, weights, None)
        usage = f"llama-cli -m BASE.gguf --lora {{output}}/{shlex.quote(files[0].path)}"
        template = chat_templates(merged.files).get("default")
        if template and template != chat_templates(model.files).get("default"):
            files.append(Artifact(f"{stem}.jinja", [template.encode()]))
            usage += f" --chat-template-file {{output}}/{shlex.quote(files[-1].path)}"
            notes.append(f"The adapter has its own chat template. Give llama.cpp {files[-1].path} with it.")
        return Plan(
            files,
            steps=steps,
            provenance={"architecture": base.traits.architecture},
            notes=notes,
            usage=usage,
            claims=own_files(stem),
            siblings=["*.gguf", "*.jinja"],
            may_join_source=bool(options.file_name),
        )


def _check_source(model: Model) -> None:
    if not model.adapters:
        raise ConvlibError("gguf-lora writes an adapter. Give its base model as the source, and add --adapter FOLDER.")
    model_type = model.config.get("model_type")
    if isinstance(model_type, str) and model_type not in ARCHITECTURES:
        raise ConvlibError(
            f"gguf-lora does not write adapters for {model_type!r:.60} models, only for {', '.join(ARCHITECTURES)}. "
            "Use llama.cpp's convert_lora_to_gguf.py for this one."
        )
