"""From a checkpoint to llama.cpp's model: float tensors under its names, and its keys."""

from dataclasses import dataclass

from convlib.errors import ConvlibError
from convlib.formats.gguf import Value, u32
from convlib.model import Model
from convlib.model.config import TIED
from convlib.model.llama_cpp import tensor_names
from convlib.model.names import embedding_and_head
from convlib.model.tying import is_tied, predicts_tokens
from convlib.passes.quantize.ggml_presets import Traits
from convlib.tasks.targets.gguf.architectures import Architecture, read_architecture
from convlib.tasks.targets.gguf.checkpoint import EMBEDDING, Scope, Weights, backbone, check_all_taken
from convlib.tasks.targets.gguf.pooling import pooling_keys
from convlib.tasks.targets.gguf.rope import rope_settings
from convlib.tasks.targets.gguf.settings import Settings, common_settings, count
from convlib.tensor.base import Tensor

HEAD = "lm_head.weight"


@dataclass(frozen=True)
class Translation:
    traits: Traits
    vocabulary_size: int
    head_dim: int
    weights: Weights
    source_names: dict[str, list[str]]
    """What transformers calls each weight, for rules."""
    metadata: dict[str, Value]
    notes: list[str]


def translate(model: Model) -> Translation:
    architecture, sizes = read_architecture(model.config)
    scope = backbone(model.tensors)
    stored = model.tensors.get(scope.prefix + EMBEDDING)
    rows = count(sizes.config, "vocab_size", stored.shape[0] if stored and stored.shape else 1)
    embedding = scope.take(EMBEDDING, rows, sizes.hidden)
    layers = [architecture.layer(scope.under(f"layers.{number}."), sizes) for number in range(sizes.layers)]
    last = {"model.norm.weight": architecture.final_norm(scope.take("norm.weight", sizes.hidden))}
    last |= _head(model, Scope(scope.left), embedding, architecture)
    check_all_taken(scope, architecture.name, sees=model.config["model_type"] == "gemma3")

    in_layers = list(dict.fromkeys(f"model.layers.0.{name}" for layer in layers for name in layer))
    names = tensor_names(architecture.name, [f"model.{EMBEDDING}", *in_layers, *last])
    entries = [(names[f"model.{EMBEDDING}"], f"model.{EMBEDDING}", embedding)]
    for number, layer in enumerate(layers):
        for name, tensor in layer.items():
            renamed = names[f"model.layers.0.{name}"].replace("blk.0.", f"blk.{number}.")
            entries.append((renamed, f"model.layers.{number}.{name}", tensor))
    entries += [(names[name], name, tensor) for name, tensor in last.items()]

    settings = Settings({"vocab_size": u32(rows)} if architecture.name == "llama" else {})
    settings |= common_settings(sizes) | rope_settings(sizes, architecture.ropes) | architecture.settings(sizes)
    pooling = pooling_keys(model.files, architecture.name)
    return Translation(
        Traits(architecture.name, sizes.layers, sizes.heads, sizes.kv_heads, sizes.experts),
        rows,
        sizes.head_dim,
        {name: tensor for name, _, tensor in entries} | settings.tensors,
        {name: [source_name] for name, source_name, _ in entries},
        {f"{architecture.name}.{key}": value for key, value in settings.keys.items()} | pooling,
        list(settings.notes),
    )


def _head(model: Model, root: Scope, embedding: Tensor, architecture: Architecture) -> Weights:
    """A stored head is written even if it is a copy, as upstream does. Without one the embedding serves."""
    _, stored = embedding_and_head(model.tensors)
    if stored:
        return {HEAD: root.take(stored, *embedding.shape)}
    if predicts_tokens(model) and not is_tied(model):
        raise ConvlibError(
            f"The weights lack {HEAD}, and {TIED} in config.json is false. Check that both are complete."
        )
    return {HEAD: embedding} if architecture.needs_head else {}
