"""The contents of a safetensors checkpoint or adapter."""

import math
from typing import Any

from convlib.errors import ConvlibError, some
from convlib.formats.shards import layer_order
from convlib.model import Model
from convlib.model.config import text_config
from convlib.reports.inspect.adapter import adapter_facts, adapter_problems
from convlib.reports.inspect.checks import config_problems, index_notes, index_problems
from convlib.reports.inspect.contents import Contents, Module, TensorInfo
from convlib.sources.checkpoint import Reading
from convlib.sources.kinds import ADAPTER_CONFIG
from convlib.sources.quantized.packing import Packing, recognise

# What the report calls a setting, and its spellings in configs.
FACTS = {
    "layers": ("num_hidden_layers", "num_layers", "n_layer"),
    "hidden": ("hidden_size", "n_embd", "d_model"),
    "heads": ("num_attention_heads", "n_head"),
    "kv_heads": ("num_key_value_heads",),
    "experts": ("num_local_experts", "num_experts", "n_routed_experts"),
    "active_experts": ("num_experts_per_tok",),
    "vocabulary": ("vocab_size",),
    "context": ("max_position_embeddings", "n_positions"),
}


def checkpoint_contents(source: str, model: Model, reading: Reading, is_shard: bool) -> Contents:
    """After a fault in the files, or in a lone shard, it says nothing that a tensor is absent."""
    faults = list(dict.fromkeys(str(fault.error) for fault in reading.faults))
    # The reading's note on what is left out would repeat the rows on the folder.
    problems, notes = [], list(reading.listing.notes)
    packing, facts = Packing([], [], [], []), _facts(model)
    is_adapter = ADAPTER_CONFIG in model.files and any("lora_" in name for name in model.tensors)
    try:
        packing = recognise(model)
        problems += packing.problems
        if is_adapter:
            facts = adapter_facts(model)
            problems += adapter_problems(model)
        else:
            problems += config_problems(model, packing)
        if reading.weights and reading.weights.listed.weight_map:
            problems += index_problems(model, reading.weights.listed)
            notes += index_notes(model, reading.weights.listed)
    except ConvlibError as error:
        faults = list(dict.fromkeys([*faults, str(error)]))
    if packing.unreadable:
        notes.append(f"convlib does not decode {some(packing.unreadable)}, so it cannot convert this model.")
    if is_shard:
        notes.append("This is one shard, so it was not checked against the config. Inspect its folder for that.")
    if not reading.weights or len(reading.headers) < len(reading.weights.paths):
        notes.append("The counts cover only the headers that could be read.")
    format = "safetensors adapter" if is_adapter else "safetensors"
    return Contents(
        source,
        format + (", saved by MLX" if model.metadata.get("format") == "mlx" else ""),
        facts,
        {file.name: file.size for file in model.weight_files},
        _entries(model, packing),
        _modules(model, packing),
        faults if faults or is_shard else problems,
        notes,
    )


def _facts(model: Model) -> dict[str, Any]:
    config, classes = text_config(model.config), model.config.get("architectures")
    named = {"type": model.config.get("model_type"), "class": classes[0] if classes and type(classes) is list else None}
    sizes = {fact: next((config[key] for key in keys if key in config), None) for fact, keys in FACTS.items()}
    return {fact: value for fact, value in (named | sizes).items() if type(value) in (str, int)}


def _entries(model: Model, packing: Packing) -> list[TensorInfo]:
    counts = dict.fromkeys(packing.activation_scales, 0)
    for weight in packing.weights:
        counts |= {**dict.fromkeys(weight.parts, 0), weight.parts[0]: math.prod(weight.shape)}
    return [
        TensorInfo(
            name, tensor.shape, tensor.dtype, tensor.nbytes, tensor.leaves[0].file.name, counts.get(name, tensor.size)
        )
        for name, tensor in sorted(model.tensors.items(), key=lambda item: layer_order(item[0]))
    ]


def _modules(model: Model, packing: Packing) -> list[Module]:
    return [
        Module(
            weight.module, weight.scheme, math.prod(weight.shape), sum(model.tensors[p].nbytes for p in weight.parts)
        )
        for weight in sorted(packing.weights, key=lambda weight: layer_order(weight.name))
    ]
