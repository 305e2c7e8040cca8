"""Checking a checkpoint's index against its files, and its config against its tensors."""

import re
from collections.abc import Iterator
from typing import Any

from convlib.errors import some
from convlib.model import Model
from convlib.model.config import TIED, Config, text_config
from convlib.model.layout import ATTENTION, MLP, NORMS, Widths, layer_shapes
from convlib.model.names import embedding_and_head, in_layer
from convlib.sources.layouts import RESTORERS, SAME_IN_BOTH
from convlib.sources.quantized.packing import Packing
from convlib.sources.quantized.schemes import DECODED_FORMATS
from convlib.sources.weights import Index
from convlib.tensor.base import Shape

WRAPPERS = re.compile(r"^(model\.|language_model\.|text_model\.)+")
# What messages call them, whatever a model does.
EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"
# The meaning of the sizes in a config is known only for these.
KNOWN_TYPES = (*SAME_IN_BOTH, *RESTORERS)
MOST_LAYERS = 100_000
REMEDY = "Use the config.json that came with the weights."

Layers = dict[int | None, dict[str, tuple[str, Shape | None]]]
"""By layer, then by name within it: the whole name and the unpacked shape. None is for what lies outside the layers."""


def index_problems(model: Model, index: Index) -> Iterator[str]:
    for name, tensor in model.tensors.items():
        file, listed = tensor.leaves[0].file.name, index.weight_map.get(name)
        if not listed:
            yield f"{file} holds {name}, which the index does not list. Download both again."
        elif listed != file:
            yield f"The index puts {name} in {listed}, but it is in {file}. Download both again."


def index_notes(model: Model, index: Index) -> Iterator[str]:
    total = index.total_size
    actual = sum(tensor.nbytes for tensor in model.tensors.values())
    # No loader reads it, and some writers count the headers too.
    if total not in (None, actual, sum(file.size for file in model.weight_files)):
        yield f"The index gives a total_size of {total:,} bytes, but the tensors take {actual:,}."


def config_problems(model: Model, packing: Packing) -> list[str]:
    config, layers = text_config(model.config), _layers(model, packing)
    problems = list(_layer_count(config, layers))
    if config.get("model_type") in KNOWN_TYPES:
        problems += [*_absent(config, layers), *_wrong_shapes(config, layers)]
    return problems


def _layers(model: Model, packing: Packing) -> Layers:
    spent = packing.spent
    shapes: dict[str, Shape | None] = {
        name: tensor.shape for name, tensor in model.tensors.items() if name not in spent
    }
    for weight in packing.weights:
        shapes[weight.name] = weight.shape if weight.scheme.format in DECODED_FORMATS and not weight.problem else None
    layers: Layers = {None: {}}
    embedding, head = embedding_and_head(shapes)
    roles = {embedding: EMBEDDING, head: HEAD}
    for name, shape in shapes.items():
        short = WRAPPERS.sub("", name)
        # Other towers have layers too, under names of their own.
        place = in_layer(short) if short.startswith("layers.") else None
        number, key = place or (None, roles.get(name, short))
        layers.setdefault(number, {})[key] = name, shape
    return layers


def _size(config: Config, *keys: str) -> Any:
    return next((config[key] for key in keys if type(config.get(key)) is int), None)


def _layer_count(config: Config, layers: Layers) -> Iterator[str]:
    stated, found = _size(config, "num_hidden_layers"), sorted(layer for layer in layers if layer is not None)
    if stated is None or not found:
        return
    # Other architectures may share layers, or keep extra ones that predict further tokens.
    exact = config.get("model_type") in KNOWN_TYPES
    if exact and len(found) != stated:
        yield f"config.json has {stated:,} layers, but there are weights for {len(found):,}. {REMEDY}"
    elif gaps := sorted(set(range(min(found[-1], stated, MOST_LAYERS))) - set(found)):
        yield f"There are no weights for layer {some(map(str, gaps))}. Download the whole model again."


def _absent(config: Config, layers: Layers) -> Iterator[str]:
    absent = []
    if str(config.get("architectures")).endswith("ForCausalLM']") and len(layers) > 1:
        # Either one of a tied pair stands for both.
        missing = [name for name in (EMBEDDING, HEAD) if name not in layers[None]]
        if len(missing) == 2 or config.get(TIED) is False:
            absent += missing
    if not config.get("mlp_only_layers") and config.get("decoder_sparse_step", 1) == 1:
        numbered = {layer: held for layer, held in layers.items() if layer is not None}
        everywhere = sorted({name for held in numbered.values() for name in held})
        absent += [
            f"layers.{layer}.{name}" for layer, held in numbered.items() for name in everywhere if name not in held
        ]
    if absent:
        yield f"No file holds {some(absent, 3)}. Download the whole model again."


def _wrong_shapes(config: Config, layers: Layers) -> Iterator[str]:
    expected = _expected_shapes(config)
    for held in layers.values():
        for key, (name, shape) in held.items():
            if shape is not None and (wanted := expected.get(key)):
                filled = [stated or actual for stated, actual in zip(wanted, shape, strict=False)]
                if len(shape) != len(wanted) or filled != list(shape):
                    yield f"{name} has the shape {list(shape)}, but config.json gives {filled}. {REMEDY}"


def _expected_shapes(config: Config) -> dict[str, Shape]:
    """A length is 0 where the config leaves it to a default."""
    keys = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size")
    hidden, inner, heads, kv_heads, head_dim, vocabulary = (_size(config, key) or 0 for key in keys)
    if heads and not head_dim and config.get("model_type") in ("llama", "mistral", "qwen2"):
        head_dim = hidden // heads
    experts = _size(config, "num_local_experts", "num_experts") or 0
    layer = layer_shapes(Widths(hidden, inner, heads, kv_heads, head_dim))
    return {
        **{f"{module}.weight": layer[module] for module in (*NORMS, *ATTENTION, *MLP)},
        **dict.fromkeys((EMBEDDING, HEAD), (vocabulary, hidden)),
        **dict.fromkeys(("mlp.router.weight", "mlp.gate.weight", "block_sparse_moe.gate.weight"), (experts, hidden)),
        "norm.weight": (hidden,),
        "mlp.experts.gate_up_proj_bias": (experts, 2 * inner),
        "mlp.experts.gate_proj.bias": (experts, inner),
    }
