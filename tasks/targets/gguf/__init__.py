"""The `gguf` target: a model for llama.cpp, quantized in the same pass."""

import re
from collections.abc import Mapping

from convlib.artifact import Plan
from convlib.formats.gguf import Value, f32, scalar, string
from convlib.model import Model
from convlib.passes.quantize.ggml import Quantizing, quantize, variants
from convlib.sources.layouts import hugging_face_layout
from convlib.tasks.target import Target
from convlib.tasks.targets.gguf.pooling import pooling_keys
from convlib.tasks.targets.gguf.splits import gguf_files
from convlib.tasks.targets.gguf.translate import translate
from convlib.tasks.targets.gguf.vocabulary import read_vocabulary, template_keys

PHI3_NAME = re.compile(r"(phi)-?(3)", re.IGNORECASE)
SAMPLING = {"top_p": "top_p", "min_p": "min_p", "temperature": "temp"}
# macOS lets a process open 256 files by default.
MANY_SPLITS = 250


class Gguf(Target):
    options = Quantizing

    def variants(self, options: Quantizing) -> Mapping[str, Quantizing]:
        return variants(options)

    def plan(self, model: Model, options: Quantizing) -> Plan:
        model = hugging_face_layout(model)
        translation = translate(model)
        vocabulary = read_vocabulary(model, translation.vocabulary_size)
        quantized = quantize(translation.weights, options, translation.traits, translation.source_names)
        pooling, pooling_notes = pooling_keys(model.files, translation.traits.architecture)
        name = model.origin.name.rpartition("/")[2].removesuffix(".safetensors")
        metadata = {
            "general.architecture": string(translation.traits.architecture),
            "general.type": string("model"),
            "general.name": string(_loader_name(name, vocabulary.strips_like_phi3)),
            **_sampling_keys(model),
            **quantized.metadata,
            **translation.metadata,
            **pooling,
            **vocabulary.metadata,
            **template_keys(model.files),
        }
        stem = (re.sub(r"[^\w.-]+", "-", name).strip(".-")[:100] or "model") + f"-{quantized.preset}"
        files = gguf_files(stem, metadata, quantized.tensors, translation.weights, options.shard_size)
        notes = [*translation.notes, *vocabulary.notes, *quantized.notes, *pooling_notes]
        if len(files) > MANY_SPLITS:
            notes.append(f"llama.cpp keeps all {len(files):,} splits open. Raise `shard_size`, or `ulimit -n`.")
        return Plan(
            files,
            provenance={"architecture": translation.traits.architecture, "quant": quantized.preset},
            notes=notes,
            usage=f"llama-cli -m {{output}}/{files[0].path}",
        )


def _loader_name(name: str, strips_like_phi3: bool) -> str:
    """llama.cpp strips white space after special tokens if the name holds `phi3`, so the tokenizer decides that."""
    if strips_like_phi3:
        return name if PHI3_NAME.search(name) else f"{name} (phi3)"
    return PHI3_NAME.sub(r"\1 \2", name)


def _sampling_keys(model: Model) -> dict[str, Value]:
    """The publisher's defaults for sampling, which llama.cpp's programs start from."""
    file = model.files.get("generation_config.json")
    config = file.read_json() if file else {}
    keys = {key: f32(config[name]) for name, key in SAMPLING.items() if type(config.get(name)) in (int, float)}
    if type(config.get("top_k")) is int:
        keys["top_k"] = scalar("i32", config["top_k"])
    return {f"general.sampling.{key}": value for key, value in keys.items()}
